"""Preparation of the labeled, validation and unlabeled splits from the user's sources."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from semidet.data.annotations.loading import Annotations, AnnotationSource, load_annotations
from semidet.data.annotations.merging import (
    get_validation_roots,
    list_image_directories,
    load_labeled_sources,
)
from semidet.data.class_warnings import get_class_warnings
from semidet.data.classes import match_classes
from semidet.data.dedup.fingerprints import FingerprintedImages, compute_fingerprints
from semidet.data.dedup.groups import find_similarity_groups
from semidet.data.dedup.leaks import Leak, audit_leaks, audit_unlabeled_leaks
from semidet.data.dedup.sequences import describe_training_neighbors, find_training_neighbors
from semidet.data.dedup.timestamps import find_video_timestamps
from semidet.data.inventory import TEST, TRAIN, UNLABELED, VALIDATION, Inventory
from semidet.data.io.files import ImageDirectories, get_absolute_path, list_files
from semidet.data.io.sources import find_sources
from semidet.data.io.video_cache import Clip
from semidet.data.lineage.lineage import Lineage
from semidet.data.records import Records
from semidet.data.settings import DataSettings
from semidet.data.splits.holdout import MIN_VALIDATION_IMAGES, select_holdout
from semidet.data.unlabeled import load_unlabeled_images
from semidet.errors import UserError
from semidet.utils.text import escape_controls, format_count, format_repairs

LEAKED = "shows a validation image"
NO_HOLDOUT_NOTE = "With holdout=0 and no `val`, there will be no score."
_UNUSED_SPLIT = "shows an image of the export's test split, or of a validation split that `val` replaces"
_WITHHELD = "withheld from this run, for a fold, target_precision or pool_sample"

ExclusionFunction = Callable[[FingerprintedImages], NDArray[np.bool_]]


@dataclass(frozen=True)
class TrainingData:
    labeled: Records
    val: Records | None
    unlabeled: Records
    source_records: Records | None = None  # all records of the labeled source, before splitting
    leaks: tuple[Leak, ...] = ()  # the images dropped by the leak audit
    repairs: dict[str, int] = field(default_factory=dict)
    skipped: tuple[str, ...] = ()  # the error message of each unreadable file
    split_notes: tuple[str, ...] = ()  # how the images were split
    inventory: Inventory = field(default_factory=Inventory)  # the outcome of each input, unless it is in use
    val_neighbor_count: int = 0  # validation images that neighbor a labeled training image

    def resolve_outcomes(self) -> Inventory:
        """Return the outcome of every input. An image that is both labeled and unlabeled counts as train."""
        return self.inventory.resolve({UNLABELED: self.unlabeled, TRAIN: self.labeled, VALIDATION: self.val})

    def format_notes(self, max_examples: int = 3) -> list[str]:
        """Return the lines that describe the splits, repairs and warnings, with up to `max_examples` each."""
        outcomes = self.resolve_outcomes()
        notes = [
            f"{format_count(len(self.labeled), 'labeled image')} with "
            f"{format_count(self.labeled.object_counts.sum(), 'box')}, "
            f"{format_count(len(self.unlabeled), 'unlabeled image')} and "
            f"{format_count(len(self.val or ()), 'validation image')}.",
            outcomes.describe_totals(),
            *outcomes.describe_skipped(max_examples),
            *self.split_notes,
            *format_repairs(self.repairs),
            *(f"  {message}" for message in self.skipped[:max_examples]),
        ]
        if model_labeled_count := self.labeled.is_model_labeled.sum():
            notes.append(
                f"Model-labelled, and so never held out: "
                f"{format_count(model_labeled_count, 'training image')}. "
                "After correcting them, run `semidet mark-reviewed`."
            )
        if self.val and (model_labeled_count := self.val.is_model_labeled.sum()):
            notes.append(
                f"Model-labelled: {format_count(model_labeled_count, 'validation image')}. "
                "The score will show agreement with that model, not accuracy."
            )
        if self.val and self.val_neighbor_count:
            notes.append(describe_training_neighbors(self.val_neighbor_count, len(self.val)))
        if self.leaks:
            labeled_count = sum(leak.labeled for leak in self.leaks)
            notes.append(
                f"Left out for showing validation images: {format_count(labeled_count, 'labeled image')} and "
                f"{format_count(len(self.leaks) - labeled_count, 'unlabeled image')}."
            )
            notes += [f"  {leak}" for leak in self.leaks[:max_examples]]
        return list(map(escape_controls, notes + get_class_warnings(self.labeled, self.val, max_examples)))


def prepare_training_data(
    labeled: Any,
    unlabeled: Any = (),
    val: AnnotationSource | None = None,
    images: ImageDirectories = None,
    settings: DataSettings | None = None,
    avoid: ExclusionFunction | None = None,
) -> TrainingData:
    """Load, validate and split the sources, and remove leaks. docs/data.md gives the rules.

    Args:
        labeled: The annotations to train on: one source, or a list of them.
        unlabeled: Any number of image, video or Dataset sources.
        val: The validation annotations. By default, the validation split of `labeled`, or else a holdout.
        images: The directory in which to find the annotated images, or one for each source of `labeled`.
        settings: The data settings.
        avoid: Returns the mask of labeled images that a holdout must exclude, such as a teacher's lineage.

    Raises:
        UserError: If a source is unreadable, or no training box is left.
    """
    settings = settings or DataSettings()
    sources = find_sources(unlabeled)
    annotations = load_labeled_sources(labeled, images, settings.class_mapping)
    repairs = annotations.repairs.copy()
    notes = annotations.notes.copy()
    inventory = Inventory()
    for directory in list_image_directories(images):
        inventory.add_files(list_files(get_absolute_path(directory), skip_unreadable=True))
    val_images = annotations.select_split("val")
    if val is not None:
        training_paths = annotations.select_split("train").records.paths
        val_annotations = load_annotations(
            val, get_validation_roots(images), "val", for_evaluation=True, training_paths=training_paths
        )
        inventory.update(val_annotations.inventory)
        notes += val_annotations.notes
        val_records = match_classes(
            val_annotations.images.records,
            annotations.images.records.classes,
            val_annotations.source,
            annotations.source,
        )
        val_images = replace(val_annotations.images, records=val_records)
        repairs.update(
            {f"in --val, {reason}": repair_count for reason, repair_count in val_annotations.repairs.items()}
        )

    train_images, unannotated = _select_training_images(annotations, val_images, settings, repairs)
    unlabeled_source = load_unlabeled_images(sources, unannotated, settings)
    repairs.update(unlabeled_source.repairs)
    # Each stage labels its input with its own skip reason, and the next stage relabels what survived.
    inventory.update(annotations.inventory)
    inventory.assign_images(annotations.select_split("val").records, _UNUSED_SPLIT)
    inventory.update(unlabeled_source.inventory)
    inventory.assign_images(
        Records.concatenate([train_images.records, unlabeled_source.images.records]), LEAKED
    )
    if not len(val_images):
        train_images, val_images = _split_holdout(
            train_images, unlabeled_source.clips, settings, notes, avoid
        )
    train_images, unlabeled_images, leaks = remove_leaks(
        train_images, unlabeled_source.images, val_images, unlabeled_source.clips, settings, notes
    )
    inventory.assign_images(unlabeled_images.records, _UNUSED_SPLIT)
    unlabeled_images = _remove_unused_splits(unlabeled_images, annotations, val is not None, repairs, notes)
    used_records = Records.concatenate([train_images.records, val_images.records, unlabeled_images.records])
    inventory.assign_images(used_records, _WITHHELD)
    inventory.assign_images([*annotations.select_split("test").records.paths, *annotations.test_images], TEST)
    inventory.add_extra_pages(used_records.paths)

    if not train_images.records.not_ignored.any():
        raise UserError(
            f"Every training image of {annotations.source} with a box shows a validation image: {leaks[0]}. "
            "Pass other images as `val`, or omit it for an automatic holdout. leaks=keep trains anyway."
            if leaks and leaks[0].labeled
            else f"{annotations.source}: its training split has no boxes. Label some, or name another split."
        )
    if sources and not len(unlabeled_images):
        notes.append("No unlabeled image is left, so training will use the labels alone.")
    return TrainingData(
        train_images.records,
        val_images.records if len(val_images) else None,
        unlabeled_images.records,
        annotations.images.records,
        tuple(leaks),
        dict(+repairs),
        tuple(unlabeled_source.skipped),
        tuple(notes),
        inventory,
        int(find_training_neighbors(train_images.records, val_images.records).sum()),
    )


def _select_training_images(
    annotations: Annotations, val_images: FingerprintedImages, settings: DataSettings, repairs: Counter[str]
) -> tuple[FingerprintedImages, Records]:
    """Return the labeled training images, and the source's other images, which become unlabeled data."""
    records = annotations.images.records
    is_train = annotations.splits == "train"
    is_empty = is_train & annotations.get_unlabeled_mask(settings.empty_images)
    # These images contain objects, so they are never negatives.
    lost_all_boxes = is_train & (annotations.raw_box_counts > 0) & (records.box_counts == 0)
    # Separate validation annotations may refer to images in the same directory.
    val_paths = set(val_images.records.paths)
    unannotated_paths = [path for path in annotations.unlabeled if path not in val_paths]
    repairs["images without boxes used as unlabelled (empty_images=negative makes them negatives)"] += int(
        is_empty.sum()
    )
    repairs["images whose every box was dropped used as unlabelled"] += int(lost_all_boxes.sum())
    repairs["images without a label file used as unlabelled"] += len(unannotated_paths)
    unannotated = records.select(is_empty | lost_all_boxes)
    unannotated = replace(Records.from_paths(unannotated.paths), datasets=unannotated.datasets)
    return annotations.images.select(is_train & ~is_empty & ~lost_all_boxes), Records.concatenate(
        [unannotated, Records.from_paths(unannotated_paths)]
    )


def _split_holdout(
    images: FingerprintedImages,
    clips: list[Clip],
    settings: DataSettings,
    notes: list[str],
    avoid: ExclusionFunction | None,
) -> tuple[FingerprintedImages, FingerprintedImages]:
    """Split `images` into training and holdout images, and append the outcome to `notes`."""
    holdout_mask = np.zeros(len(images), bool)
    if not settings.holdout:
        notes.append(NO_HOLDOUT_NOTE)
    elif len(images):
        timestamps = [find_video_timestamps(images, clip) for clip in clips]
        groups = find_similarity_groups(images, timestamps, settings.leak_seconds)
        excluded_mask = images.records.is_model_labeled | (avoid or Lineage().get_exclusion_mask)(images)
        holdout_mask = select_holdout(
            images, groups, settings.holdout, timestamps, settings.leak_seconds, excluded_mask
        )
        exclusion_note = (
            f", and a model labeled or was trained on {excluded_mask.sum():,}" if excluded_mask.any() else ""
        )
        notes.append(
            f"There is no `val`, so {format_count(holdout_mask.sum(), 'labeled image')} "
            "are held out for validation."
            if holdout_mask.any()
            else f"Too few images to score on, so all are trained on and there will be no score. A holdout "
            f"needs {MIN_VALIDATION_IMAGES} images that are unlike the rest and leave every class in "
            "training; "
            f"the labels have {format_count(len(images), 'image')} in "
            f"{format_count(groups.max() + 1, 'group')} of "
            f"near-duplicates and neighboring frames{exclusion_note}. Label more varied images, "
            "or pass `val`."
        )
    return images.select(~holdout_mask), images.select(holdout_mask)


def remove_leaks(
    train_images: FingerprintedImages,
    unlabeled_images: FingerprintedImages,
    val_images: FingerprintedImages,
    clips: list[Clip],
    settings: DataSettings,
    notes: list[str],
) -> tuple[FingerprintedImages, FingerprintedImages, list[Leak]]:
    """Return `train_images` and `unlabeled_images` without leaks of `val_images`, and the leaks removed.

    With leaks=keep nothing is removed, and a warning is appended to `notes`.
    """
    labeled_audit = audit_leaks(train_images, val_images)
    unlabeled_audit = audit_unlabeled_leaks(unlabeled_images, val_images, clips, settings.leak_seconds)
    for clip in clips:
        if len((val_timestamps := find_video_timestamps(val_images, clip)).times):
            labeled_audit.flag_temporal_neighbors(
                find_video_timestamps(train_images, clip), val_timestamps, settings.leak_seconds
            )
    leaks = labeled_audit.get_leaks(labeled=True) + unlabeled_audit.get_leaks(labeled=False)
    if settings.leaks == "drop":
        return (
            train_images.select(labeled_audit.clean_mask),
            unlabeled_images.select(unlabeled_audit.clean_mask),
            leaks,
        )
    if leaks:
        notes.append(
            f"With leaks=keep, training sees validation images in {format_count(len(leaks), 'image')}, "
            f"so the score will be too high: {leaks[0]}."
        )
    return train_images, unlabeled_images, []


def _remove_unused_splits(
    unlabeled_images: FingerprintedImages,
    annotations: Annotations,
    has_separate_val: bool,
    repairs: Counter[str],
    notes: list[str],
) -> FingerprintedImages:
    """Return `unlabeled_images` without the export's test split, or a validation split that was replaced."""
    unused_splits = {
        "test": [annotations.select_split("test")],
        "validation": [annotations.select_split("val")] if has_separate_val else [],
    }
    if annotations.test_images and len(unlabeled_images):
        unused_splits["test"].append(compute_fingerprints(Records.from_paths(annotations.test_images))[0])
    if test_count := len(unused_splits["test"][0]) + len(annotations.test_images):
        notes.append(f"The export's test split ({format_count(test_count, 'image')}) is not used.")
    if any(map(len, unused_splits["validation"])):
        notes.append("The export's validation split is not trained on; the score comes from `val`.")
    for name, subsets in unused_splits.items():
        for subset in subsets:
            clean_mask = audit_leaks(unlabeled_images, subset).clean_mask
            repairs[f"pictures of the export's {name} part kept out of the pool"] += int((~clean_mask).sum())
            unlabeled_images = unlabeled_images.select(clean_mask)
    return unlabeled_images
