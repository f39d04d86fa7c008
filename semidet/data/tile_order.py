"""Orders in which several tiles of an image are close together, so that one decode serves them all."""

import numpy as np
from numpy.typing import NDArray

TILES_PER_GROUP = 6
INTERLEAVED_GROUP_COUNT = 16  # so that a batch holds tiles of different images


def shuffle_tiles(source_indices: NDArray[np.int64], rng: np.random.Generator) -> NDArray[np.int64]:
    """Return a random permutation of the tiles, given the (n,) index of each one's source image."""
    keys = _assign_groups(source_indices, rng) * (source_indices.max() + 1) + source_indices
    unique_keys, group_indices = np.unique(keys, return_inverse=True)
    positions = rng.permutation(len(unique_keys))[group_indices]
    return np.argsort(positions + rng.uniform(0, INTERLEAVED_GROUP_COUNT, len(positions)))


def order_tiles(source_indices: NDArray[np.int64], source_order: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return tile indices: one group from each image of `source_order`, then a second one, and so on."""
    source_positions = np.full(source_indices.max() + 1, -1)
    source_positions[source_order] = np.arange(len(source_order))
    positions = source_positions[source_indices]
    order = np.lexsort((positions, _assign_groups(source_indices, np.random.default_rng(0))))
    return order[positions[order] >= 0]


def _assign_groups(source_indices: NDArray[np.int64], rng: np.random.Generator) -> NDArray[np.int64]:
    """Divide each image's tiles into random groups, and return each tile's group index within its image."""
    order = np.lexsort((rng.random(len(source_indices)), source_indices))
    first_positions = np.searchsorted(source_indices[order], source_indices)
    return (np.argsort(order) - first_positions) // TILES_PER_GROUP
