"""The labeled images that the burn-in detector does not train on, so that the labeler can be measured."""

import numpy as np
from numpy.typing import NDArray

from semidet.data import Records
from semidet.data.dedup.fingerprints import compute_fingerprints_strict
from semidet.data.dedup.groups import find_similarity_groups
from semidet.data.lineage.lineage import Lineage
from semidet.data.tiles import Tiler

CALIBRATION_FRACTION = 0.25
MIN_CALIBRATION_IMAGES = 5
MAX_CALIBRATION_IMAGES = 40


def select_calibration_images(labeled: Records, initial_lineage: Lineage) -> NDArray[np.bool_]:
    """Return a mask of `labeled`, which is all False if too few images can be spared.

    The split is small, so it is stratified: a systematic sample of the groups of near-duplicates, ordered by
    their rarest class. Training keeps at least half of each class's boxes.

    Args:
        initial_lineage: The images that the initial weights were trained on, which are not eligible.
    """
    images = compute_fingerprints_strict(labeled)
    groups = find_similarity_groups(images)
    group_sizes = np.bincount(groups)
    box_counts = np.zeros((len(group_sizes), len(labeled.classes) + 1), np.int64)
    np.add.at(box_counts, (groups[labeled.image_indices], labeled.labels), labeled.not_ignored)
    class_totals = box_counts.sum(0)
    target_count = min(CALIBRATION_FRACTION * len(labeled), MAX_CALIBRATION_IMAGES)

    # One large group, such as a run of video frames, would fill the split with a single scene.
    is_eligible = group_sizes <= max(1, target_count / MIN_CALIBRATION_IMAGES)
    is_eligible[groups[labeled.is_model_labeled | initial_lineage.contains(images)]] = False
    candidates = np.random.default_rng(0).permutation(np.flatnonzero(is_eligible))
    rarest_classes = np.where(box_counts > 0, class_totals, np.inf).argmin(1)
    candidates = candidates[np.argsort(rarest_classes[candidates], kind="stable")]
    sampling_rate = target_count / max(1, group_sizes[candidates].sum())

    is_selected = np.zeros(len(group_sizes), bool)
    spare_boxes = class_totals // 2
    image_quota = 0.0
    for group in candidates:
        image_quota += sampling_rate * group_sizes[group]
        if image_quota >= group_sizes[group] / 2 and (box_counts[group] <= spare_boxes).all():
            is_selected[group] = True
            image_quota -= group_sizes[group]
            spare_boxes -= box_counts[group]
    is_calibration = is_selected[groups]
    images_with_boxes = np.unique(labeled.image_indices[labeled.not_ignored])
    return is_calibration & (is_calibration[images_with_boxes].sum() >= MIN_CALIBRATION_IMAGES)


def cut_labeler_tiles(tiler: Tiler, train: Records, calibration: Records) -> tuple[Records, Records]:
    """Return the tiles of the two splits on which the labeler is fitted and measured."""
    return tiler.sample_grid(train), tiler.sample_grid(calibration, MAX_CALIBRATION_IMAGES)
