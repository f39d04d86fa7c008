"""Loads the labeled sources of a run as one set of annotations, with classes matched by name."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask

from semidet.data.annotations.loading import (
    Annotations,
    AnnotationSource,
    load_annotations,
    validate_has_objects,
)
from semidet.data.classes import build_label_map, match_classes, merge_classes, validate_spellings
from semidet.data.dedup.fingerprints import FingerprintedImages
from semidet.data.inventory import Inventory
from semidet.data.io.files import ImageDirectories, PathLike
from semidet.data.records import Records
from semidet.errors import UserError
from semidet.structures.records import Classes, ClassMapping
from semidet.utils.text import format_count, format_names

SAME_OBJECT_IOU = 0.5
IGNORED_BOX_REPAIR = "boxes of ignored classes read as ignore regions"
SHARED_IMAGE_REPAIR = "images that two sources list read once"
RETAINED_BOX_REPAIR = "boxes kept from an earlier source, as the later one lacks their class"
_REPLACED_OUTCOME = "another source labels the same image"
_SPLIT_PRECEDENCE = ("train", "val", "test")  # an image of several splits joins the last


class _Priority(IntEnum):
    """Of two sources' entries for one image, that of higher priority is used, or else the later one."""

    UNLABELED = 0
    MODEL_LABELED = 1
    ASSUMED_NEGATIVE = 2  # a validation or test image without boxes
    LABELED = 3


def list_image_directories(images: ImageDirectories) -> list[PathLike]:
    if isinstance(images, str | os.PathLike):
        return [images]
    return list(images or ())


def get_validation_roots(images: ImageDirectories) -> list[PathLike | None]:
    """Return the `roots` of a source other than `labeled`: the first of `images`, and near its labels."""
    return [*list_image_directories(images)[:1], None]


def load_labeled_sources(labeled: Any, images: ImageDirectories, mapping: ClassMapping) -> Annotations:
    """Load and merge the sources of training labels. docs/data.md gives the rules.

    Args:
        labeled: A label file, an export directory or a Dataset, or a list of paths that may hold Datasets.
        images: One image directory for all sources, or one for each.
        mapping: Renames and ignores the classes of every source.

    Raises:
        UserError: If a source is invalid, class names are ambiguous, or no source has an object.
    """
    sources: list[Annotations] = []
    labeled_paths: set[str] = set()
    for labels, roots, argument in _pair_sources_with_roots(labeled, images):
        sources.append(load_annotations(labels, roots, argument, training_paths=labeled_paths))
        labeled_paths.update(sources[-1].images.records.paths)
    class_lists = [source.images.records.classes for source in sources]
    validate_spellings(class_lists, [source.source for source in sources], mapping)
    classes = merge_classes(class_lists, mapping)

    merged, *later_sources = (_map_classes(source, classes) for source in sources)
    for source, source_classes in zip(later_sources, class_lists[1:], strict=True):
        merged = _merge_sources(merged, source, build_label_map(source_classes, classes))
    validate_has_objects(merged.images.records, merged.source)
    return replace(merged, notes=[*merged.notes, *_describe_missing_classes(sources, merged.images.records)])


def _pair_sources_with_roots(
    labeled: Any, images: ImageDirectories
) -> Iterator[tuple[AnnotationSource, list[PathLike | None], str]]:
    """Yield the first three arguments of `load_annotations` for each source."""
    # A list of (image, target) pairs is one Dataset.
    is_source_list = isinstance(labeled, list | tuple) and any(map(_is_path, labeled))
    sources = labeled if is_source_list else [labeled]
    directories = list_image_directories(images)
    if len(directories) not in (0, 1, len(sources)):
        raise UserError(
            f"`images` has {len(directories)} directories, and `labeled` has "
            f"{format_count(len(sources), 'source')}. Give one directory for all sources, or one for each in "
            "the same order."
        )
    for index, source in enumerate(sources):
        # A directory that is shared need not hold the images of a source that has its own.
        roots: list[PathLike | None] = (
            [directories[index]] if len(directories) == len(sources) else [*directories, None]
        )
        # A Dataset's items are named after its argument, so that must be unique.
        yield source, roots, "labeled" if _is_path(source) or len(sources) == 1 else f"labeled[{index}]"


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _map_classes(source: Annotations, classes: Classes) -> Annotations:
    records = source.images.records
    repairs = source.repairs.copy()
    repairs[IGNORED_BOX_REPAIR] += int((build_label_map(records.classes, classes)[records.labels] == 0).sum())
    records = match_classes(records, classes, source.source, "`labeled`")
    return replace(source, images=replace(source.images, records=records), repairs=+repairs)


def _merge_sources(earlier: Annotations, later: Annotations, later_labels: NDArray[np.int64]) -> Annotations:
    """Return both sources with each shared image once. `later_labels` are the classes that `later` has."""
    images = _concatenate_images(earlier.images, later.images)
    records = images.records
    splits = np.concatenate([earlier.splits, later.splits])
    is_verified = np.concatenate([earlier.is_verified, later.is_verified])
    priorities = np.select(
        [
            records.is_model_labeled & (records.box_counts > 0),
            (records.box_counts > 0) | is_verified,
            splits != "train",
        ],
        [_Priority.MODEL_LABELED, _Priority.LABELED, _Priority.ASSUMED_NEGATIVE],
        _Priority.UNLABELED,
    )
    replacements = _find_replacements(images.digests[:, 0], priorities, len(earlier.images))
    is_replaced = replacements != np.arange(len(images))
    for index in np.flatnonzero(is_replaced):
        replacement = replacements[index]
        splits[replacement] = max(splits[index], splits[replacement], key=_SPLIT_PRECEDENCE.index)

    # The later source says nothing about the classes that it lacks.
    is_unknown_class = np.where(
        records.is_classless,
        not later.images.records.is_classless.any(),
        ~np.isin(records.labels, later_labels),
    )
    is_candidate = is_unknown_class & (is_replaced & (priorities == _Priority.LABELED))[records.image_indices]
    is_retained = _exclude_relabeled_boxes(records, is_candidate, replacements)
    owner_indices = np.where(is_retained, replacements[records.image_indices], records.image_indices)
    box_order = np.argsort(owner_indices, kind="stable")
    images = replace(images, records=records.select_boxes(box_order, owner_indices[box_order]))

    repairs = earlier.repairs + later.repairs
    repairs[SHARED_IMAGE_REPAIR] += int(is_replaced.sum())
    repairs[RETAINED_BOX_REPAIR] += int((is_retained & ~records.is_classless).sum())
    inventory = Inventory()
    inventory.update(earlier.inventory)
    inventory.update(later.inventory)
    inventory.assign_images(records.select(is_replaced), _REPLACED_OUTCOME)
    listed_paths = set(records.paths)
    return Annotations(
        f"{earlier.source} and {later.source}",
        images.select(~is_replaced),
        splits[~is_replaced],
        np.concatenate([earlier.raw_box_counts, later.raw_box_counts])[~is_replaced],
        is_verified[~is_replaced],
        [path for path in dict.fromkeys(earlier.unlabeled + later.unlabeled) if path not in listed_paths],
        [path for path in dict.fromkeys(earlier.test_images + later.test_images) if path not in listed_paths],
        +repairs,
        inventory,
        earlier.notes + later.notes,
    )


def _concatenate_images(earlier: FingerprintedImages, later: FingerprintedImages) -> FingerprintedImages:
    """An image of `later` whose id `earlier` uses gets its path as its id."""
    used_ids = set(earlier.records.ids)
    pairs = zip(later.records.ids, later.records.paths, strict=True)
    later_records = later.records.with_ids(
        path if image_id in used_ids else image_id for image_id, path in pairs
    )
    table = np.concatenate([earlier.table[earlier.rows], later.table[later.rows]])
    records = Records.concatenate([earlier.records, later_records])
    return FingerprintedImages(records, table, np.arange(len(table)))


def _find_replacements(
    digests: NDArray[np.uint64], priorities: NDArray[np.int64], earlier_count: int
) -> NDArray[np.int64]:
    """Return for each image the index of the other source's entry that replaces it, or else its own."""
    shared_digests = np.intersect1d(digests[:earlier_count], digests[earlier_count:])
    groups = defaultdict(list)
    for index in np.flatnonzero(np.isin(digests, shared_digests)).tolist():
        groups[digests[index]].append(index)
    replacements = np.arange(len(digests))
    for indices in groups.values():
        best_index = max(indices, key=lambda index: (priorities[index], index))
        for index in indices:
            if (index < earlier_count) != (best_index < earlier_count):
                replacements[index] = best_index
    return replacements


def _exclude_relabeled_boxes(
    records: Records, is_candidate: NDArray[np.bool_], replacements: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """Return the (N,) mask `is_candidate` without the objects that the replacing entry has a box on."""
    keep_mask = is_candidate.copy()
    for index in np.flatnonzero(is_candidate):
        replacement = records[int(replacements[records.image_indices[index]])]
        boxes = np.vstack([records.boxes[index], replacement.boxes]).astype(np.float64)
        boxes[:, 2:] -= boxes[:, :2]
        keep_mask[index] = np.max(mask.iou(boxes[1:], boxes[:1], [0]), initial=0) < SAME_OBJECT_IOU
    return keep_mask


def _describe_missing_classes(sources: list[Annotations], merged: Records) -> Iterator[str]:
    """Yield a note for the names of the mapping that no source has, and for each source's missing classes."""
    mapping = merged.classes.mapping
    source_names = {name for source in sources for name in source.images.records.classes.names}
    source_names |= {mapping.class_map.get(name, name) for name in source_names}
    for key, names in (("class_map", mapping.class_map), ("ignore_classes", mapping.ignore_classes)):
        if unused_names := [name for name in names if name not in source_names]:
            yield (
                f"{key} names classes that `labeled` lacks: {format_names(unused_names)}. Check the spelling."
            )
    used_names = [name for name, box_count in merged.count_boxes_by_class().items() if box_count]
    for source in sources:
        records = source.images.records
        known_names = set(map(mapping.map_name, records.classes.names))
        if len(records.boxes) and (missing_names := [name for name in used_names if name not in known_names]):
            yield (
                f"{source.source} lacks classes that another source has: {format_names(missing_names)}. "
                "If its images show such objects, label them, or they are treated as background."
            )
