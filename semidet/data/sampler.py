"""An infinite, resumable batch sampler whose order depends only on the seed."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Sampler

from semidet.data.tile_order import shuffle_tiles

STEPS_BETWEEN_VIEWS = 6


class SampleKey(NamedTuple):
    draw_index: int  # the position in the stream, over all ranks; it seeds the augmentation
    image_index: int


class TrainingSampler(Sampler[list[SampleKey]]):
    """Yields batches of keys without end. Each epoch is a new permutation of `image_indices`.

    Rank `r` takes the draws `r`, `r + world_size`, ..., so all ranks together see one larger batch.

    Attributes:
        start: The number of this rank's draws that a new iterator skips.
        image_indices: The images to sample from.
        batch_size: The size of the next batch. It may change during iteration without changing the order.
        repeat_count: How many times each block of draws is repeated (repeated augmentation).
        block_size: The number of draws in such a block, over all ranks.
        is_paused: While it is True, an iterator ends instead of yielding a batch.
    """

    def __init__(
        self, image_count: int, seed: int, stream_id: int, rank: int = 0, world_size: int = 1
    ) -> None:
        self.start = 0
        self.image_indices: NDArray[np.int64] = np.arange(image_count)
        self.batch_size = 1
        self.repeat_count = 1
        self.block_size = 1
        self.is_paused = False
        self._seed = seed
        self._stream_id = stream_id
        self._rank = rank
        self._world_size = world_size

    def __iter__(self) -> Iterator[list[SampleKey]]:
        position = self.start
        while not self.is_paused:
            batch = [self.get_key(position + offset) for offset in range(self.batch_size)]
            position += len(batch)
            yield batch

    def get_key(self, position: int) -> SampleKey:
        draw_index = position * self._world_size + self._rank
        block_index = draw_index // (self.block_size * self.repeat_count)
        unrepeated_index = block_index * self.block_size + draw_index % self.block_size
        epoch, epoch_offset = divmod(unrepeated_index, len(self.image_indices))
        return SampleKey(draw_index, int(self.image_indices[self._get_epoch_order(epoch)[epoch_offset]]))

    def _get_epoch_order(self, epoch: int) -> NDArray[np.int64]:
        return _get_permutation(self._seed, self._stream_id, epoch, len(self.image_indices))


class TileSampler(TrainingSampler):
    """Draws several tiles of an image close together, given the (n,) index of each tile's source image."""

    def __init__(
        self, source_indices: NDArray[np.int64], seed: int, stream_id: int, rank: int = 0, world_size: int = 1
    ) -> None:
        super().__init__(len(source_indices), seed, stream_id, rank, world_size)
        self._source_indices = source_indices
        self._shuffled_indices = self.image_indices
        self._shuffle_epoch = lru_cache(maxsize=2)(self._compute_epoch_order)

    def _get_epoch_order(self, epoch: int) -> NDArray[np.int64]:
        if self._shuffled_indices is not self.image_indices:
            self._shuffled_indices = self.image_indices
            self._shuffle_epoch.cache_clear()
        return self._shuffle_epoch(epoch)

    def _compute_epoch_order(self, epoch: int) -> NDArray[np.int64]:
        rng = np.random.default_rng([self._seed, self._stream_id, 0, epoch])
        return shuffle_tiles(self._source_indices[self.image_indices], rng)


@lru_cache(maxsize=4)
def _get_permutation(seed: int, stream_id: int, epoch: int, image_count: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, stream_id, 0, epoch]).permutation(image_count)
