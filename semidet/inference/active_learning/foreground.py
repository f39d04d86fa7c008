"""Background subtraction on patch features, which separates objects from an empty scene without labels.

A patch is foreground if it differs both from the rest of its image and from the same position in other
images of its scene. The first test rejects uniform ground, and the second a fixed camera's clutter. Both use
cosine distances, which unlike pixel differences barely change with a camera's exposure.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from math import ceil

import numpy as np
from numpy.typing import NDArray

REFERENCE_COUNT = 64  # the images that model the backgrounds
MIN_SCENE_FRACTION = 0.05  # of the references, whatever their distance
MAX_SCENE_DISTANCE = 0.1  # between two images of one scene, as the median over their patches
BACKGROUND_WEIGHT = 0.01  # above 0, so that empty images are still ranked among themselves
MIN_FOREGROUND_WEIGHT = 0.5  # an image with a lower weight counts as empty


def iterate_foreground_distances[Item](
    items: Iterable[Item], get_patches: Callable[[Item], NDArray[np.float32]]
) -> Iterator[tuple[Item, NDArray[np.float32]]]:
    """Yield each item with the (P,) distances of its patches from the background, in constant memory.

    Args:
        items: One per image, in random order, because the first `REFERENCE_COUNT` model the backgrounds.
        get_patches: Returns an item's (P, D) features, on the same grid for all items.
    """
    items = iter(items)
    first_items = list(islice(items, REFERENCE_COUNT))
    references = np.stack([normalize_rows(get_patches(item)) for item in first_items], 1)  # (P, R, D)
    for item in chain(first_items, items):
        patches = normalize_rows(get_patches(item))
        saliency = 1 - patches @ normalize_rows(patches.mean(0))
        novelty = _compute_novelty(patches, references) if len(first_items) > 1 else np.inf
        yield item, np.minimum(saliency, novelty)


def compute_foreground_weight(
    distance: float, max_background_distance: float, min_foreground_distance: float
) -> float:
    """Map an image's largest patch `distance` to a weight from `BACKGROUND_WEIGHT`, if it is empty, to 1."""
    limits = (max_background_distance, min_foreground_distance)
    return float(np.interp(distance, limits, (BACKGROUND_WEIGHT, 1)))


def normalize_rows(features: NDArray[np.float32]) -> NDArray[np.float32]:
    return features / (np.sqrt(np.vecdot(features, features))[..., None] + 1e-12)


def _compute_novelty(patches: NDArray[np.float32], references: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return (P,) each patch's median distance from the same position in the references of its scene."""
    distances = 1 - (references @ patches[:, :, None])[..., 0]  # (P, R)
    scene_distances = np.sort(distances, 0)[len(distances) // 2]
    # The nearest reference may be the image itself, so one more is taken.
    min_count = 1 + ceil(MIN_SCENE_FRACTION * len(scene_distances))
    count = max(min_count, np.count_nonzero(scene_distances <= MAX_SCENE_DISTANCE))
    distances = np.sort(distances[:, scene_distances.argsort()[:count]], 1)
    return distances[:, distances.shape[1] // 2]
