"""Loads any annotation source as validated records, with the split of each image."""

import logging
import os
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from semidet.data.annotations.accounting import (
    build_inventory,
    describe_outside_files,
)
from semidet.data.annotations.box_repair import attach_repaired_boxes
from semidet.data.annotations.builder import AnnotationBuilder, ImageEntry
from semidet.data.annotations.formats import parse_annotations
from semidet.data.annotations.image_checks import (
    find_superseded_labels,
    reject_unreadable_images,
    validate_image_sizes,
)
from semidet.data.annotations.image_matching import (
    find_unannotated_images,
    find_unlisted_images,
    match_images,
)
from semidet.data.annotations.split_names import Split
from semidet.data.classes import match_classes, merge_classes
from semidet.data.dedup.fingerprints import FingerprintedImages, compute_fingerprints, get_readable_mask
from semidet.data.inventory import TEST, UNREADABLE, VALIDATION, Inventory
from semidet.data.io.datasets import Dataset, build_dataset_records, read_dataset_annotations
from semidet.data.io.files import PathLike, get_absolute_path, get_stem
from semidet.data.records import Records
from semidet.errors import UserError
from semidet.structures.records import Classes, ClassMapping
from semidet.utils.text import escape_controls, format_count, format_repairs, quote_text

logger = logging.getLogger("semidet")

_NEGATIVE_REPAIR = "validation images without a label file scored as negatives"
_SUPERSEDED_OUTCOME = "model-labelled copy of an image that has other labels"

AnnotationSource = PathLike | Dataset


@dataclass(frozen=True)
class Annotations:
    """The n validated images of one source or of several merged ones, with the files that have no labels."""

    source: str
    images: FingerprintedImages
    splits: NDArray[np.str_]  # (n,) "train", "val" or "test"
    raw_box_counts: NDArray[np.int64]  # (n,) before repairs
    is_verified: NDArray[np.bool_]  # (n,) whether an image without boxes is a verified negative
    unlabeled: list[str]  # the export's train and validation images that have no label file
    test_images: list[str]  # its test images that have no label file
    repairs: Counter[str]
    inventory: Inventory
    notes: list[str]

    def select_split(self, split: Split) -> FingerprintedImages:
        return self.images.select(self.splits == split)

    def get_unlabeled_mask(self, empty_images: str) -> NDArray[np.bool_]:
        """Return the (n,) mask of images without boxes that are not verified negatives."""
        return (self.raw_box_counts == 0) & ~self.is_verified & (empty_images != "negative")


def load_validation_records(
    source: AnnotationSource,
    images: PathLike | None = None,
    classes: Classes | None = None,
    need_images: bool = True,
) -> Records:
    """Load the images to evaluate on: all of `source`, or its validation split if it has several splits.

    An image without boxes is a negative.

    Args:
        source: A label file, an export directory or a Dataset.
        images: The image directory, if the images are not near the labels.
        classes: A model's classes, to which the labels are matched by name after `classes.mapping`.
        need_images: If False, images are opened only if the labels do not record their size.
    """
    annotations = load_annotations(source, [images], "data", for_evaluation=True, need_images=need_images)
    records = annotations.images.records
    annotations.inventory.add_extra_pages(records.paths if need_images else ())
    skip_notes = annotations.inventory.resolve({VALIDATION: records}).describe_skipped()
    for note in (*annotations.notes, *format_repairs(annotations.repairs), *skip_notes):
        logger.info("%s", escape_controls(note))
    if classes is None:
        classes = merge_classes([records.classes], ClassMapping())
    records = match_classes(records, classes, annotations.source, "the model")
    validate_has_objects(records, annotations.source)
    return records


def validate_has_objects(records: Records, source: str) -> None:
    """Raise unless `records` have a box that is not ignored."""
    if records.not_ignored.any():
        return
    if records.classes.mapping.ignore_classes:
        raise UserError(f"{source} has no object outside ignore_classes. Remove a class from that setting.")
    reason = "every box is a crowd or marked difficult" if len(records.boxes) else "there are no boxes"
    raise UserError(
        f"{source}: {reason} in its {format_count(len(records), 'image')}. "
        "Label some single objects, with iscrowd and difficult 0."
    )


def load_annotations(
    source: AnnotationSource,
    roots: Sequence[PathLike | None],
    argument: str,
    for_evaluation: bool = False,
    need_images: bool = True,
    training_paths: Collection[str] = (),
) -> Annotations:
    """Parse `source`, locate and validate its images, and repair its boxes. Its classes are not mapped.

    Args:
        source: A label file, an export directory or a Dataset.
        roots: The directories to search for images. None stands for a search near the labels.
        argument: The name of the argument that `source` was passed as, for messages.
        for_evaluation: Whether to load only the split to evaluate on.
        need_images: If False, images are opened only if the labels do not record their size.
        training_paths: Images that another source labels. They are never negatives of this source.

    Raises:
        UserError: If the source is malformed or ambiguous, lacks images, or has no box to evaluate on.
    """
    if isinstance(source, str | os.PathLike):
        located = _locate_files(source, roots, argument, for_evaluation, need_images, training_paths)
    else:
        located = _locate_dataset_items(source, argument, for_evaluation)
    builder, images, entry_indices, splits, inventory, unlisted, notes, need_images = located

    images = images.with_provenance(
        (builder.entries[index].model_id for index in entry_indices), builder.provenance.lineages
    )
    recorded_sizes = np.nan_to_num(
        np.array([builder.entries[index].size for index in entry_indices]).reshape(-1, 2)
    ).clip(0, 2**31)
    if need_images:
        fingerprinted, errors = compute_fingerprints(images)
        reject_unreadable_images(errors, images, splits[entry_indices], builder)
        inventory.assign_images(map(images.get_path, errors), UNREADABLE)
        is_readable = get_readable_mask(len(entry_indices), errors)
        entry_indices = entry_indices[is_readable]
        validate_image_sizes(fingerprinted.records, recorded_sizes[is_readable], entry_indices, builder)
        is_superseded = find_superseded_labels(fingerprinted, entry_indices, builder)
        inventory.assign_images(fingerprinted.records.select(is_superseded), _SUPERSEDED_OUTCOME)
        fingerprinted = fingerprinted.select(~is_superseded)
        entry_indices = entry_indices[~is_superseded]
    else:
        sized_images = replace(images, sizes=np.rint(recorded_sizes).astype(np.int64))
        fingerprinted = FingerprintedImages(sized_images, np.zeros(0, "V1"), np.arange(len(sized_images)))
    records, raw_box_counts = attach_repaired_boxes(fingerprinted.records, entry_indices, builder)
    if for_evaluation:
        validate_has_objects(records, builder.source)
    test_images = [path for path, split in unlisted.items() if split == "test"]
    inventory.assign_images(test_images, TEST)
    return Annotations(
        builder.source,
        replace(fingerprinted, records=records),
        splits[entry_indices],
        raw_box_counts,
        builder.get_verified_mask(entry_indices),
        [path for path, split in unlisted.items() if split != "test"],
        test_images,
        +builder.repairs,
        inventory,
        notes,
    )


class _LocatedImages(NamedTuple):
    """The n images of a source, before they are opened."""

    builder: AnnotationBuilder
    images: Records
    entry_indices: NDArray[np.int64]  # (n,) into `builder.entries`
    splits: NDArray[np.str_]  # one for each of `builder.entries`
    inventory: Inventory
    unlisted: dict[str, Split | None]  # the split of each image that has no entry
    notes: list[str]
    need_images: bool  # False if the paths are only the labels' file names


def _locate_files(
    source: PathLike,
    roots: Sequence[PathLike | None],
    argument: str,
    for_evaluation: bool,
    need_images: bool,
    training_paths: Collection[str],
) -> _LocatedImages:
    builder = parse_annotations(resolve_existing_path(source, argument))
    image_roots = [None if root is None else resolve_existing_path(root, "images") for root in roots]
    splits = _assign_splits(builder, for_evaluation)
    required = splits == "val" if for_evaluation else splits != "test"
    need_images |= not all(min(builder.entries[index].size) > 0 for index in np.flatnonzero(required))
    if need_images:
        paths = match_images(builder, splits, required, image_roots, training_paths)
    else:
        paths = {index: entry.file_names[0] for index, entry in enumerate(builder.entries)}
        has_mixed_provenance = len({bool(entry.model_id) for entry in builder.entries}) > 1
        # Only the image files show which negatives exist, and which model-labelled entries are superseded.
        if builder.has_file_per_image or has_mixed_provenance:
            with suppress(UserError):
                paths = match_images(builder, splits, required, image_roots, training_paths)
                need_images = True
    inventory = build_inventory(builder, paths, splits, need_images)
    unlisted: dict[str, Split | None] = {}
    if need_images:
        unlisted = find_unlisted_images(builder, list(paths.values()), "val" if for_evaluation else "train")
        inventory.add_files(unlisted)
        for path in _select_negatives(unlisted, paths, splits, training_paths):
            paths[builder.add_image(ImageEntry(path, (path,), split="val"))] = path
            builder.repairs[_NEGATIVE_REPAIR] += 1
            del unlisted[path]
        unlisted |= find_unannotated_images(builder, set(paths.values()), image_roots)
        splits = np.append(splits, np.full(len(builder.entries) - len(splits), "val"))
    if for_evaluation:
        paths = {index: path for index, path in paths.items() if splits[index] == "val"}
    notes = describe_outside_files(builder, paths if need_images else {}, image_roots, argument)
    images = Records.from_paths(list(paths.values()), ids=_assign_image_ids(builder, paths, splits))
    entry_indices = np.array(list(paths), np.int64)
    return _LocatedImages(builder, images, entry_indices, splits, inventory, unlisted, notes, need_images)


def _locate_dataset_items(dataset: Dataset, argument: str, for_evaluation: bool) -> _LocatedImages:
    items = build_dataset_records(dataset, argument)
    builder = read_dataset_annotations(dataset, argument)
    splits = _assign_splits(builder, for_evaluation)
    image_ids = _assign_image_ids(builder, dict(enumerate(items.paths)), splits)
    images = replace(Records.from_paths(items.paths, ids=image_ids), datasets=items.datasets)
    return _LocatedImages(builder, images, np.arange(len(items)), splits, Inventory(), {}, [], True)


def resolve_existing_path(path: PathLike, argument: str) -> str:
    if not os.fspath(path).strip() or not os.path.exists(get_absolute_path(path)):
        raise UserError(
            f"`{argument}` is {quote_text(os.fspath(path))}, which does not exist. Check the path."
        )
    return get_absolute_path(path)


def _assign_splits(builder: AnnotationBuilder, for_evaluation: bool) -> NDArray[np.str_]:
    """Return each entry's split. A source with a single split is used as requested, whatever its name."""
    splits = np.array([entry.split or "train" for entry in builder.entries], "U5")
    split_names = set(splits.tolist())
    if len(split_names) == 1:
        splits[:] = "val" if for_evaluation else "train"
    elif for_evaluation and split_names and "val" not in split_names:
        raise UserError(
            f"{builder.source} has a train and a test split, but no validation split. "
            "Pass the file or directory of the split to evaluate on."
        )
    elif not for_evaluation and "train" not in split_names:
        splits[splits == "val"] = "train"
    return splits


def _select_negatives(
    unlisted: dict[str, Split | None],
    paths: dict[int, str],
    splits: NDArray[np.str_],
    training_paths: Collection[str],
) -> list[str]:
    """Return the validation images without a label file: tools write none for an image without objects."""
    if "val" not in splits:
        return []
    # A file that differs from a labeled image only by its suffix is a mask or a conversion of it.
    labeled_stems = {os.path.splitext(path)[0] for path in (*paths.values(), *training_paths)}
    return [
        path
        for path, split in unlisted.items()
        if split == "val" and os.path.splitext(path)[0] not in labeled_stems
    ]


def _assign_image_ids(
    builder: AnnotationBuilder, paths: dict[int, str], splits: NDArray[np.str_]
) -> list[int | str]:
    """Return each entry's id, else its image's stem. A split with duplicate ids uses relative paths."""
    image_ids = {
        index: get_stem(path) if (entry_id := builder.entries[index].id) is None else entry_id
        for index, path in paths.items()
    }
    for split in set(splits.tolist()):
        indices = [index for index in paths if splits[index] == split]
        if len({image_ids[index] for index in indices}) < len(indices):
            prefix_length = len(os.path.commonpath([os.path.dirname(paths[index]) for index in indices]))
            image_ids |= {index: paths[index][prefix_length:].lstrip(os.sep) for index in indices}
    return list(image_ids.values())
