"""Matching of class lists by name, after `class_map` and `ignore_classes`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import numpy as np
from numpy.typing import NDArray

from semidet.data.records import Records
from semidet.errors import UserError
from semidet.structures.records import Classes, ClassMapping
from semidet.utils.text import format_list, format_names, quote_text


def merge_classes(class_lists: Sequence[Classes], mapping: ClassMapping) -> Classes:
    """Return the union of `class_lists` after `mapping`, in order of first occurrence.

    A class keeps its id in the first list that has it, unless an earlier class has that id. Merged classes
    take the id of the one whose name they get, or else of the first.
    """
    preferred_ids: dict[str, int | str] = {}
    for classes in class_lists:
        ids_by_name = dict(zip(classes.names, classes.ids, strict=True))
        for name, class_id in ids_by_name.items():
            if (mapped_name := mapping.map_name(name)) is not None:
                preferred_ids.setdefault(mapped_name, ids_by_name.get(mapped_name, class_id))
    return Classes(tuple(preferred_ids), assign_unique_ids(list(preferred_ids.values())), mapping)


def assign_unique_ids(preferred_ids: Sequence[int | str | None]) -> tuple[int | str, ...]:
    """Return `preferred_ids`, with each None and each repeated id replaced by an unused integer."""
    unused_ids = count(1 + max((value for value in preferred_ids if isinstance(value, int)), default=0))
    ids: dict[int | str, None] = {}
    for value in preferred_ids:
        ids[next(unused_ids) if value is None or value in ids else value] = None
    return tuple(ids)


def build_label_map(source_classes: Classes, classes: Classes) -> NDArray[np.int64]:
    """Return the label in `classes` of each label of `source_classes`, or 0 if it is ignored or missing."""
    label_by_name = {name: label for label, name in enumerate(classes.names, 1)}
    mapped_names = map(classes.mapping.map_name, source_classes.names)
    return np.array([0, *(label_by_name.get(name or "", 0) for name in mapped_names)], np.int64)


def match_classes(records: Records, classes: Classes, source: str, owner: str) -> Records:
    """Return `records` with their labels mapped to `classes`, through the mapping that `classes` holds.

    Args:
        records: The annotations as they were read.
        classes: The target classes.
        source: Names `records` in the error message.
        owner: Names the origin of `classes` in the error message, such as "the model".

    Raises:
        UserError: If a class that has boxes is neither ignored nor in `classes`.
    """
    label_map = build_label_map(records.classes, classes)
    spellings = {_normalize_name(name): name for name in classes.names}
    unknown_classes = [
        f"{quote_text(name)} (spelled {quote_text(spellings[_normalize_name(name)])} there)"
        if _normalize_name(name) in spellings
        else quote_text(name)
        for label, (source_name, box_count) in enumerate(records.count_boxes_by_class().items(), 1)
        if box_count and not label_map[label] and (name := classes.mapping.map_name(source_name))
    ]
    if unknown_classes:
        raise UserError(
            f"{source} has boxes of classes that {owner} lacks: {format_list(unknown_classes, 20)}. "
            f"Rename them to one of {format_names(classes.names)} with class_map, or list them in "
            "ignore_classes."
        )
    return _expand_ignore_regions(replace(records, classes=classes, labels=label_map[records.labels]))


def _expand_ignore_regions(records: Records) -> Records:
    """Replace each box of label 0 with a crowd box of every class. COCO ignores a crowd in one class only."""
    if records.labels.all():
        return records
    class_count = len(records.classes)
    box_indices = np.repeat(np.arange(len(records.labels)), np.where(records.labels, 1, class_count))
    records = records.select_boxes(box_indices)
    is_region = records.labels == 0
    records.labels[is_region] = np.resize(np.arange(1, class_count + 1), is_region.sum())
    return replace(records, crowd=records.crowd | is_region, areas=np.where(is_region, 0, records.areas))


def validate_spellings(class_lists: Sequence[Classes], sources: Sequence[str], mapping: ClassMapping) -> None:
    """Reject a class that differs only by case or spacing from one of another source or of `mapping`."""
    spellings = {
        _normalize_name(name): (name, key)
        for key, names in (("class_map", mapping.class_map), ("ignore_classes", mapping.ignore_classes))
        for name in names
    }
    # The user has spelled these names, so they are distinct on purpose.
    known_names = set(mapping.class_map.values())
    for classes, source in zip(class_lists, sources, strict=True):
        names = merge_classes([classes], mapping).names
        for name in names:
            other_name, owner = spellings.get(_normalize_name(name), (name, source))
            if name not in known_names and other_name not in names:
                raise UserError(
                    f"{source} has the class {quote_text(name)}, and {owner} has {quote_text(other_name)}. "
                    "Spell them alike, or give each its final name in class_map."
                )
        known_names.update(names)
        spellings = {_normalize_name(name): (name, source) for name in names} | spellings


def find_similar_class_names(classes: Classes) -> list[list[str]]:
    """Return the groups of names that differ only by case or spacing."""
    spellings = defaultdict(list)
    for name in classes.names:
        spellings[_normalize_name(name)].append(name)
    return [names for names in spellings.values() if len(names) > 1]


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_]", "", name).casefold()
