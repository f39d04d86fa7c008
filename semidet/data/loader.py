"""The training data loader: one infinite stream of labeled samples and one of unlabeled view pairs."""

import atexit
import logging
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import DataLoader, default_convert

from semidet.augment import Paster, Patch, ViewPair, Views
from semidet.augment.object_bank import ObjectBank
from semidet.data.sampler import STEPS_BETWEEN_VIEWS, TileSampler, TrainingSampler
from semidet.data.train_dataset import (
    DatasetItem,
    ImageCache,
    LabeledDataset,
    LabeledSample,
    TrainDataset,
    UnlabeledDataset,
    paste_into_item,
)
from semidet.data.training_data import TrainingData
from semidet.data.workers import can_start_workers, collate_samples, hide_main_module, initialize_worker
from semidet.errors import UserError
from semidet.utils.prefetch import prefetch_map

log = logging.getLogger("semidet")

NUM_DECODE_THREADS = min(16, os.process_cpu_count() or 1)
MAX_BATCH_ATTEMPTS = 100
TILE_READ_AHEAD_BATCHES = 3
MAX_UNREADABLE_WARNINGS = 20


class TrainLoader:
    """Provides training batches of any size. Prefetching and caching never change the views.

    Copy-paste depends on the preceding samples. Each worker process pastes from those that it has loaded, so
    only a loader without workers reproduces the pastes from its `state_dict`.

    Each stream is a torch `DataLoader` over a `TrainDataset`, in the order of a `TrainingSampler`.
    `Trainer.run_step` consumes one batch of each.

    Args:
        views: The augmentation, and the size at which images are decoded.
        cache_bytes: The memory limit for decoded images, over all workers.
        num_workers: The number of worker processes for each stream. With 0, a batch is loaded on request.
            Threads replace the workers if processes cannot start, or if the images come from a user's
            `Dataset`, which need not be picklable.

    Attributes:
        unreadable: The paths of the unlabeled images that were skipped.
        unlabeled_indices: The indices in `data.unlabeled` of the last unlabeled batch.
    """

    def __init__(
        self,
        views: Views,
        data: TrainingData,
        seed: int,
        cache_bytes: int,
        num_workers: int,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.unreadable: set[str] = set()
        self.unlabeled_indices: list[int] = []
        self._world_size = world_size
        self._copy_paste = Paster.from_settings(views.settings)
        self._decode_executor = None if num_workers else ThreadPoolExecutor(NUM_DECODE_THREADS)
        has_user_dataset = bool(data.labeled.datasets or data.unlabeled.datasets)
        use_threads = num_workers > 0 and (has_user_dataset or not can_start_workers())
        if use_threads:
            num_workers = 0
        self._has_workers = num_workers > 0
        # Each worker process gets its own copy of the cache.
        total_workers = num_workers * (2 if len(data.unlabeled) else 1)
        cache = ImageCache(cache_bytes // max(1, total_workers))
        self._labeled, self._unlabeled = (
            _SampleStream(
                dataset,
                TileSampler(dataset.records.source_indices, seed, dataset.stream_id, rank, world_size)
                if dataset.records.is_tiled
                else TrainingSampler(len(dataset), seed, dataset.stream_id, rank, world_size),
                num_workers,
                use_threads,
            )
            for dataset in (
                LabeledDataset(data.labeled, views, seed, cache, self._decode_executor),
                UnlabeledDataset(data.unlabeled, views, seed, cache, self._decode_executor),
            )
        )

    def next_labeled_batch(self, size: int) -> list[LabeledSample]:
        """Return the next `size` labeled samples.

        Raises:
            UserError: If an image cannot be read.
        """
        samples = []
        for item in self._labeled.read_items(size):
            sample = (item if self._has_workers else paste_into_item(self._copy_paste, item)).sample
            if isinstance(sample, UserError):
                raise sample
            assert isinstance(sample, LabeledSample)
            samples.append(sample)
        return samples

    def next_unlabeled_batch(self, size: int, views: int = 1) -> list[ViewPair]:
        """Return exactly `size` view pairs, so that every rank computes the same losses.

        Args:
            size: The batch size. Further draws replace unreadable images.
            views: How many times each image occurs, `STEPS_BETWEEN_VIEWS` steps apart, so that one set of
                cached pseudo-labels serves several strong views.

        Raises:
            UserError: If the batch is still incomplete after `MAX_BATCH_ATTEMPTS` attempts.
        """
        self._unlabeled.set_repetition(views, block_size=STEPS_BETWEEN_VIEWS * size * self._world_size)
        pairs: list[ViewPair] = []
        image_indices = []
        for _ in range(MAX_BATCH_ATTEMPTS):
            for image_index, sample, _, patches in self._unlabeled.read_items(size - len(pairs)):
                if object_bank := self._copy_paste.object_bank:
                    object_bank.prefetched.extend(
                        Patch(image, objects.numpy(), tuple(center)) for image, objects, center in patches
                    )
                if isinstance(sample, UserError):
                    self._record_unreadable(image_index, sample)
                else:
                    assert isinstance(sample, ViewPair)
                    pairs.append(sample)
                    image_indices.append(image_index)
            if len(pairs) == size:
                self.unlabeled_indices = image_indices
                return pairs
        raise UserError(
            f"The unlabeled images can no longer be read, such as {min(self.unreadable)}. "
            "Restore them, then run again with `resume=True`."
        )

    def set_subsets(
        self, labeled_indices: ArrayLike | None = None, unlabeled_indices: ArrayLike | None = None
    ) -> None:
        """Restrict each stream to the records at these indices. None selects all of a stream's records.

        The following samples depend only on the seed, the subset and the current draw count. The subsets
        are not part of `state_dict`, so set them again on resume.

        Raises:
            ValueError: If a subset is empty.
            IndexError: If an index is out of range.
        """
        self._labeled.set_subset(labeled_indices)
        self._unlabeled.set_subset(unlabeled_indices)

    def set_object_bank(self, object_bank: ObjectBank | None) -> None:
        """Paste objects from `object_bank` into the labeled images, or with None only labeled objects.

        Workers restart with a copy of it, and also fill its `prefetched` for the unlabeled images.
        """
        if self._has_workers and object_bank is not self._copy_paste.object_bank:
            # Without a bank, `next_unlabeled_batch` ignores the workers' patches, so they need no restart.
            streams = [self._labeled]
            if object_bank and len(self._unlabeled.dataset):
                streams.append(self._unlabeled)
            for stream in streams:
                stream.close()
                stream.dataset.object_bank = object_bank
                stream.start_workers()
            for stream in streams:  # so that the next step is not charged for the startup
                stream.fill_buffer(1)
        self._copy_paste.object_bank = object_bank

    def state_dict(self) -> dict[str, Any]:
        draw_counts = [self._labeled.draw_count, self._unlabeled.draw_count]
        return {"drawn": draw_counts, "paster": self._copy_paste.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for stream, draw_count in zip((self._labeled, self._unlabeled), state["drawn"], strict=True):
            stream.draw_count = draw_count
            stream.discard_prefetched()
        self._copy_paste.load_state_dict(state["paster"])

    def close(self) -> None:
        """Stop all worker processes and threads."""
        self._labeled.close()
        self._unlabeled.close()
        if self._decode_executor:
            self._decode_executor.shutdown(cancel_futures=True)

    def _record_unreadable(self, image_index: int, error: UserError) -> None:
        path = self._unlabeled.dataset.records.get_source_path(image_index)
        if path not in self.unreadable and len(self.unreadable) < MAX_UNREADABLE_WARNINGS:
            log.warning("Skipped an unlabeled image: %s", error)
        self.unreadable.add(path)


class _SampleStream:
    """Reads any number of items at a time from a `DataLoader` that may have prefetched other batch sizes."""

    def __init__(
        self, dataset: TrainDataset, sampler: TrainingSampler, num_workers: int, use_threads: bool
    ) -> None:
        self.dataset = dataset
        self.draw_count = 0  # The items consumed by this rank, without the prefetched ones.
        self._sampler = sampler
        self._use_threads = use_threads
        self._buffer: deque[DatasetItem] = deque()
        self._batches: Iterator[list[DatasetItem]] | None = None
        self._data_loader = DataLoader(
            dataset,
            batch_sampler=sampler,
            num_workers=num_workers,
            collate_fn=collate_samples if num_workers else list,
            worker_init_fn=initialize_worker,
            # Forked workers could deadlock, and a fork server's workers would outlive a killed run.
            multiprocessing_context="spawn" if num_workers else None,
            persistent_workers=num_workers > 0,
            generator=torch.Generator(),  # Without it, each iterator would advance the global generator.
        )
        if num_workers and len(dataset):
            # Start now, so that the startup time does not count against a later stage's time budget.
            self.start_workers()

    def start_workers(self) -> None:
        """Start the workers without a draw, whose objects they would paste whatever subset is set next."""
        self._sampler.is_paused = True
        self._create_iterator()
        self._sampler.is_paused = False
        # Workers ignore the SIGTERM that `multiprocessing` sends at exit, before it waits for them.
        atexit.register(self.close)

    def fill_buffer(self, count: int) -> None:
        """Wait until `count` items are ready."""
        if self._batches is None:
            self._batches = self._create_iterator()
        while len(self._buffer) < count:
            batch = next(self._batches)
            self._buffer.extend(default_convert(batch) if self._data_loader.num_workers else batch)

    def read_items(self, count: int) -> list[DatasetItem]:
        self._sampler.batch_size = count
        self.fill_buffer(count)
        if self.dataset.records.is_tiled:  # so that a step does not wait for a large image to be decoded
            start = self.draw_count + TILE_READ_AHEAD_BATCHES * count
            self.dataset.preload_images(map(self._sampler.get_key, range(start, start + count)))
        self.draw_count += count
        return [self._buffer.popleft() for _ in range(count)]

    def set_repetition(self, repeat_count: int, block_size: int) -> None:
        if (repeat_count, block_size) != (self._sampler.repeat_count, self._sampler.block_size):
            self.discard_prefetched()
            self._sampler.repeat_count = repeat_count
            self._sampler.block_size = block_size

    def set_subset(self, indices: ArrayLike | None) -> None:
        image_indices = np.arange(len(self.dataset))
        if indices is not None:
            if np.size(indices) == 0:
                raise ValueError("A subset must contain at least one index. Pass None for all records.")
            image_indices = image_indices[np.asarray(indices)]
        self.discard_prefetched()
        self._sampler.image_indices = image_indices

    def discard_prefetched(self) -> None:
        """Make the next read restart the sampler at `draw_count`. Workers keep running, with their caches."""
        self._batches = None
        self._buffer.clear()

    def close(self) -> None:
        atexit.unregister(self.close)
        self.discard_prefetched()
        # `DataLoader` has no public `close`, and its finalizer does not run while the iterator is referenced.
        worker_iterator: Any = self._data_loader._iterator
        if worker_iterator is not None:
            worker_iterator._shutdown_workers()
            # For a worker that is slow to exit, torch's last resort is SIGTERM, which these workers ignore.
            for worker in worker_iterator._workers:
                worker.kill()
                worker.join()
            self._data_loader._iterator = None

    def _create_iterator(self) -> Iterator[list[DatasetItem]]:
        self._sampler.start = self.draw_count
        if self._use_threads:
            single_keys = ([key] for key in chain.from_iterable(self._sampler))
            return prefetch_map(self.dataset.__getitems__, single_keys)
        with hide_main_module():
            return iter(self._data_loader)
