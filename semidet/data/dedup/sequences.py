"""Correlated validation images: neighbors of each other, or of training images."""

import math

import numpy as np
from numpy.typing import NDArray

from semidet.data.dedup.file_names import find_consecutive_pairs
from semidet.data.dedup.fingerprints import FingerprintedImages, compute_fingerprints_strict
from semidet.data.dedup.groups import find_neighbor_links
from semidet.data.io.video_cache import Clip, VideoCache
from semidet.data.records import Records
from semidet.data.settings import DataSettings
from semidet.utils.text import format_count

_MAX_BACKGROUND_DIFFERENCE = 12  # between the median gray levels of two images


def get_source_clips(frames: Records, settings: DataSettings) -> list[Clip]:
    """Return the decoded videos that `frames` were sampled from."""
    cache = VideoCache(settings.video_fps, settings.video_cache_gb)
    first_indices = np.unique(frames.packed_sequences, return_index=True)[1]
    return [cache.get_clip(video) for index in first_indices if (video := frames[int(index)].sequence)]


def find_training_neighbors(labeled: Records, val: Records) -> NDArray[np.bool_]:
    """Return a mask of the images of `val` that are near-copies or neighboring frames of one in `labeled`."""
    if not len(val):
        return np.zeros(0, bool)
    links = np.sort(
        find_neighbor_links(compute_fingerprints_strict(Records.concatenate([val, labeled]))), axis=1
    )
    return np.isin(np.arange(len(val)), links[links[:, 1] >= len(val), 0])


def describe_training_neighbors(neighbor_count: int, val_count: int) -> str:
    return (
        f"Near-copies or neighboring frames of labeled training images make up {neighbor_count:,} of the "
        f"{format_count(val_count, 'validation image')}, so the score may be too high for new scenes."
    )


def merge_consecutive_groups(images: FingerprintedImages, groups: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return `groups`, merged where consecutive files have the same classes and a similar background.

    A moving camera's frames look different, but a model's errors on them are correlated. Merging unrelated
    images keeps a confidence interval valid, so the criterion is loose. As in a block bootstrap, a block is
    limited to the square root of the image count.
    """
    from scipy.cluster.hierarchy import DisjointSet  # SciPy is slow to import

    image_count = len(images)
    records = images.records.without_classless_boxes()
    classes = [set(labels.tolist()) for labels in np.split(records.labels, records.box_counts.cumsum()[:-1])]
    background_levels = [np.median(images.thumbnails[index]) for index in range(image_count)]
    disjoint_set = DisjointSet(range(image_count))
    _, first_indices, inverse = np.unique(groups, return_index=True, return_inverse=True)
    for index, first in enumerate(first_indices[inverse].tolist()):
        disjoint_set.merge(index, first)
    for previous, current in find_consecutive_pairs(records):
        is_similar = (
            classes[previous] == classes[current]
            and abs(background_levels[previous] - background_levels[current]) <= _MAX_BACKGROUND_DIFFERENCE
        )
        if is_similar and disjoint_set.subset_size(previous) + disjoint_set.subset_size(
            current
        ) <= math.isqrt(image_count):
            disjoint_set.merge(previous, current)
    return np.unique([disjoint_set[index] for index in range(image_count)], return_inverse=True)[1]
