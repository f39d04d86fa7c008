"""The labeled images that a run measures with and never trains on."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from semidet.config.train_config import TrainConfig
from semidet.data import FingerprintedImages, Records, TrainingData
from semidet.data.annotations.loading import load_annotations
from semidet.data.annotations.merging import get_validation_roots
from semidet.data.classes import match_classes
from semidet.data.dedup.fingerprints import compute_fingerprints_strict
from semidet.data.dedup.groups import find_similarity_groups
from semidet.data.dedup.leaks import audit_leaks
from semidet.data.dedup.sequences import find_training_neighbors, get_source_clips, merge_consecutive_groups
from semidet.data.dedup.timestamps import find_video_timestamps
from semidet.data.splits.holdout import MIN_VALIDATION_IMAGES, select_holdout
from semidet.errors import UserError
from semidet.utils.text import format_count

CALIBRATION_FRACTION = 0.2
MAX_CALIBRATION_IMAGES = 200


@dataclass(frozen=True)
class ReservedSplits:
    """The splits for monitoring pseudo-labels, and the structure of the N validation images.

    Attributes:
        calibration: Training images that are withheld to calibrate `target_precision`.
        pool_sample: The images of the `pool_sample` setting.
        val_groups: (N,) group IDs. Similar images and consecutive frames share an ID.
        val_neighbor_mask: (N,) mask of the validation images that are adjacent frames to training images.
    """

    calibration: Records | None = None
    pool_sample: Records | None = None
    val_groups: NDArray[np.int64] | None = None
    val_neighbor_mask: NDArray[np.bool_] | None = None


def reserve_splits(config: TrainConfig, data: TrainingData) -> tuple[TrainingData, ReservedSplits]:
    """Return the data that remains for training, and the splits that were removed from it.

    Raises:
        UserError: If the data is too small for `target_precision` or `pool_sample`.
    """
    neighbor_mask = None if data.val is None else find_training_neighbors(data.labeled, data.val)
    if not len(data.unlabeled):
        if config.target_precision is not None or config.pool_sample is not None:
            data = _add_note(
                data, "Without unlabeled images, target_precision and pool_sample have no effect."
            )
        return data, ReservedSplits(val_neighbor_mask=neighbor_mask)
    calibration = pool_sample = val_groups = None
    if config.pool_sample is not None:
        data, pool_sample = _reserve_pool_sample(config, data)
    if config.target_precision is not None:
        data, calibration = _reserve_calibration_split(config, data)
    if data.val is not None:
        val_images = compute_fingerprints_strict(data.val)
        val_groups = merge_consecutive_groups(val_images, _group_similar_images(val_images, config, data))
    return data, ReservedSplits(calibration, pool_sample, val_groups, neighbor_mask)


def _group_similar_images(
    images: FingerprintedImages, config: TrainConfig, data: TrainingData
) -> NDArray[np.int64]:
    timestamps = [find_video_timestamps(images, clip) for clip in get_source_clips(data.unlabeled, config)]
    return find_similarity_groups(images, timestamps, config.leak_seconds)


def _reserve_calibration_split(config: TrainConfig, data: TrainingData) -> tuple[TrainingData, Records]:
    images = compute_fingerprints_strict(data.labeled)
    groups = _group_similar_images(images, config, data)
    fraction = min(CALIBRATION_FRACTION, MAX_CALIBRATION_IMAGES / len(images))
    holdout_mask = select_holdout(images, groups, fraction, excluded_mask=data.labeled.is_model_labeled)
    if not holdout_mask.any():
        exclusion = "Model-labelled images are not eligible. " if data.labeled.is_model_labeled.any() else ""
        raise UserError(
            f"target_precision needs {MIN_VALIDATION_IMAGES} labeled images that have no near-duplicates in "
            f"training and leave every class in it, and the {format_count(len(images), 'training image')} "
            f"cannot provide them. {exclusion}Label more images, or set threshold= instead."
        )
    note = (
        f"{format_count(holdout_mask.sum(), 'labeled image')} are withheld from training to measure "
        "target_precision."
    )
    remaining = replace(data, labeled=data.labeled.select(~holdout_mask))
    return _add_note(remaining, note), data.labeled.select(holdout_mask)


def _reserve_pool_sample(config: TrainConfig, data: TrainingData) -> tuple[TrainingData, Records]:
    annotations = load_annotations(
        config.pool_sample, get_validation_roots(config.images), "pool_sample", for_evaluation=True
    )
    records = match_classes(annotations.images.records, data.labeled.classes, annotations.source, "`labeled`")
    sample = replace(annotations.images, records=records)
    # The teacher has memorized the training images, so they would inflate its precision.
    sample = sample.select(audit_leaks(sample, compute_fingerprints_strict(data.labeled)).clean_mask)
    if not sample.records.not_ignored.any():
        raise UserError(
            f"Every image with a box in pool_sample={annotations.source} is also a training image. "
            "Label other unlabeled images for it."
        )
    keep_mask = audit_leaks(compute_fingerprints_strict(data.unlabeled), sample).clean_mask
    if not keep_mask.any():
        raise UserError(
            f"pool_sample={annotations.source} covers every unlabeled image, and its images are never "
            "trained on. Give a subset of the unlabeled images, or pass these labels as `labeled`."
        )
    note = (
        f"Precision is also measured on {format_count(len(sample), 'image')} of pool_sample, which keeps "
        f"{format_count((~keep_mask).sum(), 'unlabeled image')} out of training."
    )
    if training_image_count := len(records) - len(sample):
        note += f" Excluded as training images: {training_image_count:,}."
    return _add_note(replace(data, unlabeled=data.unlabeled.select(keep_mask)), note), sample.records


def _add_note(data: TrainingData, note: str) -> TrainingData:
    return replace(data, split_notes=(*data.split_notes, note))
