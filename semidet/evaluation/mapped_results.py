"""Applies `class_map` and `ignore_classes` to a results file and to its ground truth alike."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from semidet.data import Records
from semidet.data.annotations.formats.coco import CLASS_MAPPING_KEY
from semidet.data.classes import build_label_map, match_classes, merge_classes, validate_spellings
from semidet.data.settings import ClassSettings
from semidet.errors import UserError
from semidet.evaluation.coco_results import parse_results
from semidet.structures.detections import Detections
from semidet.structures.records import ClassMapping


def parse_mapped_results(
    content: Any, path: Path, ground_truth: Records, settings: ClassSettings
) -> tuple[Records, list[Detections]]:
    """Return `ground_truth` and the result of `parse_results`, both with mapped classes.

    `settings` default to the mapping that the file records. Detections of an ignored class are dropped.
    """
    document = content if isinstance(content, dict) else {}
    mapping = settings.inherit_class_mapping(_read_class_mapping(document, path)).class_mapping
    validate_spellings([ground_truth.classes], ["`data`"], mapping)
    classes = merge_classes([ground_truth.classes], mapping)
    mapped_ground_truth = match_classes(ground_truth, classes, "`data`", "`data`")
    if document.get("images") and isinstance(categories := document.get("categories"), list):
        # Such a file is matched by name, and may use the names from before or after the mapping.
        document = document | {"categories": [_rename_category(item, mapping) for item in categories]}
        return mapped_ground_truth, parse_results(document, path, mapped_ground_truth)
    label_map = build_label_map(ground_truth.classes, classes)
    relabeled = (
        replace(detections, labels=label_map[detections.labels], classes=classes)
        for detections in parse_results(content, path, ground_truth)
    )
    return mapped_ground_truth, [detections.select(detections.labels > 0) for detections in relabeled]


def _read_class_mapping(document: dict[str, Any], path: Path) -> ClassMapping:
    info = document.get("info")
    values = info.get(CLASS_MAPPING_KEY, {}) if isinstance(info, dict) else {}
    try:
        return ClassSettings.model_validate(values).class_mapping
    except ValueError as error:
        raise UserError(
            f'The "{CLASS_MAPPING_KEY}" in {path} is corrupt. Write the file again with `semidet predict`.'
        ) from error


def _rename_category(category: Any, mapping: ClassMapping) -> Any:
    """A malformed `category` is returned as it is, for `parse_results` to report."""
    if isinstance(category, dict) and (name := str(category.get("name"))) in mapping.class_map:
        return category | {"name": mapping.class_map[name]}
    return category
