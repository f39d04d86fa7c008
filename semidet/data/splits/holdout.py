"""Group-aware selection of a validation holdout from the labeled images."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from semidet.data.dedup.fingerprints import FingerprintedImages
from semidet.data.dedup.timestamps import VideoTimestamps

MIN_VALIDATION_IMAGES = 5  # images with boxes


def select_holdout(
    images: FingerprintedImages,
    groups: NDArray[np.int64],
    fraction: float,
    timestamps: Sequence[VideoTimestamps] = (),
    leak_seconds: float = 0,
    excluded_mask: NDArray[np.bool_] | None = None,
) -> NDArray[np.bool_]:
    """Return an (n,) mask of about `fraction` of `images` in whole groups, or all False if too few qualify.

    Each group has a random key derived from its content, and is held out if the key is below `fraction`, so
    adding other images does not move it. Groups with larger keys are used only if the holdout is too small.

    Args:
        images: The labeled images.
        groups: (n,) ids from `find_similarity_groups`.
        fraction: The target fraction of images.
        timestamps: The video timestamps that `groups` were computed with.
        leak_seconds: The time window that `groups` were computed with.
        excluded_mask: (n,) images whose groups must stay in training.
    """
    records = images.records
    group_members = np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1])
    digests = images.digests[:, 0]
    random_keys = np.array([_compute_random_key(int(digests[indices].min())) for indices in group_members])
    image_indices = records.image_indices[records.not_ignored]
    labels = records.labels[records.not_ignored]
    group_order = np.argsort(groups[image_indices], kind="stable")
    group_labels = np.split(
        labels[group_order], np.bincount(groups[image_indices], minlength=len(group_members)).cumsum()[:-1]
    )
    train_box_counts = np.bincount(labels, minlength=len(records.classes) + 1)
    min_box_counts = (train_box_counts + 1) // 2  # training keeps at least half of each class's boxes
    has_boxes = np.bincount(image_indices, minlength=len(records)) > 0
    is_group_excluded = np.isin(
        np.arange(len(group_members)), [] if excluded_mask is None else groups[excluded_mask]
    )
    target_count = max(MIN_VALIDATION_IMAGES, fraction * (has_boxes & ~is_group_excluded[groups]).sum() / 2)
    capacity = max(0.4, fraction + 0.1) * len(records)
    holdout_mask = np.zeros(len(records), bool)
    scorable_count = 0
    for group in np.argsort(random_keys):
        if random_keys[group] >= fraction and scorable_count >= target_count:
            break
        remaining_counts = train_box_counts - np.bincount(
            group_labels[group], minlength=len(train_box_counts)
        )
        if (
            not is_group_excluded[group]
            and len(group_members[group]) <= capacity
            and (remaining_counts >= min_box_counts).all()
        ):
            holdout_mask[group_members[group]] = True
            train_box_counts = remaining_counts
            capacity -= len(group_members[group])
            scorable_count += int(has_boxes[group_members[group]].sum())
    # The leak audit removes a held-out frame's neighbors from training, which must not remove a whole class.
    while True:
        neighbor_indices = _find_holdout_neighbors(holdout_mask, timestamps, leak_seconds)
        is_box_retained = (~holdout_mask & (neighbor_indices < 0))[image_indices]
        conflicting_indices = neighbor_indices[image_indices[~np.isin(labels, labels[is_box_retained])]]
        if not (conflicting_indices >= 0).any():
            return holdout_mask & (has_boxes[holdout_mask].sum() >= MIN_VALIDATION_IMAGES)
        holdout_mask &= ~np.isin(groups, groups[conflicting_indices[conflicting_indices >= 0]])


def _find_holdout_neighbors(
    holdout_mask: NDArray[np.bool_], timestamps: Sequence[VideoTimestamps], leak_seconds: float
) -> NDArray[np.int64]:
    """Return for each image the index of a held-out image within `leak_seconds` in a video, or -1."""
    neighbors = np.full(len(holdout_mask), -1)
    for image_indices, times in timestamps:
        neighbor_indices = VideoTimestamps(
            image_indices[holdout_mask[image_indices]], times[holdout_mask[image_indices]]
        ).find_images_near(times, leak_seconds)
        np.maximum.at(neighbors, image_indices, neighbor_indices)
    return neighbors


def _compute_random_key(digest: int) -> float:
    """Return a uniform key in [0, 1). `digest` is hashed again because a minimum of digests is biased low."""
    return int.from_bytes(hashlib.sha256(digest.to_bytes(8)).digest()[:8]) / 2**64
