"""Parsing of a COCO results file, validated against the ground truth that it will be scored on."""

import logging
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from semidet.data import Records
from semidet.data.annotations.formats.coco import normalize_id
from semidet.data.io.files import get_stem, normalize_path
from semidet.errors import UserError
from semidet.evaluation.conventions import (
    Results,
    compute_sample_ap,
    is_clearly_higher,
    validate_box_convention,
)
from semidet.structures.detections import Detections
from semidet.utils.text import escape_controls, format_count, format_list, format_value, quote_text

log = logging.getLogger("semidet")

EXAMPLE_ENTRY = '{"image_id": 1, "category_id": 1, "bbox": [x, y, width, height], "score": 0.9}'
EXCLUDED = -1
IdTable = dict[str, int]  # for each of the file's ids, its image's index or its class's label, or EXCLUDED


class IdMapping(NamedTuple):
    rule: str  # the name in messages
    field: str  # the entry's key that holds the id
    ids: IdTable


def parse_results(content: Any, path: Path, ground_truth: Records) -> list[Detections]:
    """Convert a COCO results file to detections, matching its image and class ids to `ground_truth`.

    Args:
        content: The parsed JSON: a list of entries, or a dict with that list as `annotations`.
        path: The file that `content` was read from, which error messages name.
        ground_truth: The labeled images that the results refer to.

    Returns:
        One entry per image of `ground_truth`, in the same order, with (N, 4) xyxy boxes.

    Raises:
        UserError: If an entry is malformed or has an unknown id, or the boxes are not in COCO's convention.
    """
    entries = content.get("annotations") if isinstance(content, dict) else content
    if not isinstance(entries, list):
        raise UserError(
            f"{path} is not a COCO results file. It must be a list of entries like {EXAMPLE_ENTRY}."
        )
    table = np.frombuffer(array("d", chain.from_iterable(_parse_entries(entries, path)))).reshape(-1, 5)
    image_mappings, class_mappings = _list_mappings(content, entries, ground_truth, path)
    interpretations = []
    for (image_rule, image_indices), (class_rule, labels) in product(
        _apply_mappings(image_mappings, entries, path).items(),
        _apply_mappings(class_mappings, entries, path).items(),
    ):
        keep_mask = (image_indices != EXCLUDED) & (labels != EXCLUDED)
        columns: tuple[NDArray, ...] = (image_indices, labels, table[:, :4], table[:, 4])
        interpretations.append((image_rule, class_rule, Results(*(column[keep_mask] for column in columns))))
    image_rule, class_rule, results = interpretations[0]
    if len(interpretations) > 1:
        scores = [compute_sample_ap(candidate, ground_truth) for *_, candidate in interpretations]
        if is_clearly_higher(max(scores), scores[0]):
            image_rule, class_rule, results = interpretations[scores.index(max(scores))]
    if class_rule.startswith("position"):
        # Ids that merely fit the range are no evidence. Without matching objects, an unknown id is an error.
        if not is_clearly_higher(compute_sample_ap(results, ground_truth), 0):
            _apply_mappings(class_mappings[:1], entries, path)
        log.warning("%s does not use the labels' class ids. Its classes are matched by %s.", path, class_rule)
    if image_rule != image_mappings[0].rule:
        log.info("The images of %s are matched by %s.", path, image_rule)
    validate_box_convention(results, ground_truth, path)
    return results.split_by_image(ground_truth, np.arange(len(ground_truth)))


def _parse_entries(entries: list[Any], path: Path) -> Iterator[tuple[float, ...]]:
    """Yield each entry's corners and score."""
    for index, entry in enumerate(entries):
        try:
            x, y, width, height = map(float, entry["bbox"])
            values = (x, y, x + width, y + height, float(entry["score"]))
            _ = entry["image_id"], entry["category_id"]
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{path}: entry {index} is {entry!r:.200}. It must be like {EXAMPLE_ENTRY}."
            ) from error
        if not all(map(math.isfinite, values)) or min(width, height) < 0:
            raise UserError(
                f"{path}: entry {index} has bbox {entry['bbox']} and score {entry['score']}. "
                "Both must be finite, and the box [x, y, width, height] with no negative side."
            )
        yield values


def _apply_mappings(
    mappings: list[IdMapping], entries: list[Any], path: Path
) -> dict[str, NDArray[np.int64]]:
    """Return, by rule, each distinct result of the mappings that cover every entry. Ids match as text.

    Raises:
        UserError: If none does. It names the first entry that the first mapping lacks.
    """
    columns: dict[str, NDArray[np.int64]] = {}
    for rule, field, ids in mappings:
        with suppress(KeyError):
            column = np.fromiter((ids[normalize_id(entry[field])] for entry in entries), np.int64)
            if not any(np.array_equal(column, other) for other in columns.values()):
                columns[rule] = column
    if not columns:
        _, field, ids = mappings[0]
        index = next(
            index for index, entry in enumerate(entries) if normalize_id(entry.get(field)) not in ids
        )
        raise UserError(
            f"{path}: entry {index} has {field} {format_value(entries[index].get(field))}, "
            "which is not a known one. "
            f"Use one of {escape_controls(format_list(ids))}."
        )
    return columns


def _list_mappings(
    content: Any, entries: list[Any], ground_truth: Records, path: Path
) -> tuple[list[IdMapping], list[IdMapping]]:
    """Return the ways to identify an entry's image and its class, in order of preference.

    A whole COCO file has its own ids, and is matched by name. A list uses the labels' ids, unless its tool
    never saw them: Ultralytics and YOLOv5 write file stems, and class indices from 1 or from 0.
    """
    paths = dict(enumerate(map(ground_truth.get_path, range(len(ground_truth)))))
    labels = {name: label for label, name in enumerate(ground_truth.classes.names, 1)}
    class_ids = {normalize_id(class_id): label for label, class_id in enumerate(ground_truth.classes.ids, 1)}
    class_mappings = [IdMapping("id", "category_id", class_ids), IdMapping("name", "category_id", labels)]
    for start in (0, 1):
        positions = {str(label - 1 + start): label for label in labels.values()}
        class_mappings.append(IdMapping(f"position from {start}", "category_id", positions))
    if not isinstance(content, dict) or not content.get("images"):
        return _list_image_mappings(entries, ground_truth, paths, path), class_mappings
    try:
        files = {normalize_id(item["id"]): str(item["file_name"]) for item in content["images"]}
        names = {normalize_id(item["id"]): str(item["name"]) for item in content.get("categories") or []}
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(
            f"{path}: each image needs an id and a file_name, and each category an id and a name."
        ) from error
    images = _exclude_unmatched(files, match_file_names(files, paths, path), paths, "image", path)
    _validate_image_sizes(content["images"], images, ground_truth, path)
    if names:
        matched_ids = {key: labels[name] for key, name in names.items() if name in labels}
        expected_names = {
            labels[name]: name
            for name, box_count in ground_truth.count_boxes_by_class(exclude_ignored=True).items()
            if box_count
        }
        class_mappings = [
            IdMapping(
                "name", "category_id", _exclude_unmatched(names, matched_ids, expected_names, "class", path)
            )
        ]
    return [IdMapping("file name", "image_id", images)], class_mappings


def _list_image_mappings(
    entries: list[Any], ground_truth: Records, paths: dict[int, str], path: Path
) -> list[IdMapping]:
    mappings = [
        IdMapping(
            "id",
            "image_id",
            {normalize_id(image_id): index for index, image_id in enumerate(ground_truth.ids)},
        )
    ]
    for field in ("file_name", "image_id"):
        names = {name: name for entry in entries if isinstance(name := entry.get(field), str)}
        with suppress(UserError):  # the ids may still distinguish equal file names
            if names:
                mapping = IdMapping("file name", field, match_file_names(names, paths, path))
                mappings.insert(0 if field == "file_name" else len(mappings), mapping)
    indices_by_stem = defaultdict(set)
    for index, name in paths.items():
        indices_by_stem[stem := get_stem(name)].add(index)
        if stem.isdecimal():  # written as an integer, without its leading zeros
            indices_by_stem[str(int(stem))].add(index)
    stems = {stem: indices.pop() for stem, indices in indices_by_stem.items() if len(indices) == 1}
    return [*mappings, IdMapping("file stem", "image_id", stems)]


def _validate_image_sizes(
    images: list[dict[str, Any]], indices: IdTable, ground_truth: Records, path: Path
) -> None:
    """Reject results on resized copies of the images, whose pixel coordinates differ."""
    for image in images:
        index, size = indices[normalize_id(image["id"])], [image.get("width"), image.get("height")]
        if index == EXCLUDED or not all(isinstance(side, int | float) and side > 0 for side in size):
            continue
        width, height = ground_truth.sizes[index]
        if width and np.abs(ground_truth.sizes[index] - size).max() > 1:
            raise UserError(
                f"{path}: {image['file_name']} is {size[0]} x {size[1]}, but {width} x {height} in the "
                "labels. Predict on the images that were labeled."
            )


def _exclude_unmatched(
    listed_names: dict[str, str], matched_ids: IdTable, expected_names: dict[int, str], noun: str, path: Path
) -> IdTable:
    """Map each id of `listed_names` that is not in `matched_ids` to `EXCLUDED`.

    Raises:
        UserError: If there are both extra and missing names, which indicates different spellings.
    """
    matched = set(matched_ids.values())
    extra = [quote_text(name) for key, name in listed_names.items() if key not in matched_ids]
    missing = [quote_text(name) for index, name in expected_names.items() if index not in matched]
    if extra and missing:
        raise UserError(
            f"{path} is matched by name. It lacks {format_count(len(missing), noun)} of the labels "
            f"({format_list(missing, 3)}) and has {len(extra):,} that they don't ({format_list(extra, 3)}). "
            f"Give it every labeled {noun}, under the labels' name."
        )
    if extra:
        log.info(
            "Not scored, since the labels lack them: %s (%s).",
            format_count(len(extra), noun),
            format_list(extra, 3),
        )
    if missing:
        log.warning(
            "%s lacks %s of the labels, whose objects all count as false negatives: %s.",
            *(path, format_count(len(missing), noun), format_list(missing, 3)),
        )
    return dict.fromkeys(listed_names, EXCLUDED) | matched_ids


def match_file_names(files: dict[str, str], paths: dict[int, str], path: Path) -> IdTable:
    """Match two paths if one is a suffix of the other, and no other path shares a longer suffix."""
    keys_by_path, keys_by_suffix = defaultdict(list), defaultdict(list)
    for key, name in files.items():
        parts = _split_path(name)
        keys_by_path[parts].append(key)
        for start in range(len(parts)):
            keys_by_suffix[parts[start:]].append(key)
    keys_by_image = {}
    for index, name in paths.items():
        parts = _split_path(name)
        # In a flat directory, `predict` renames one of two equal names from cam1/0.jpg to cam1_0.jpg.
        suffixes = (
            suffix for start in range(len(parts)) for suffix in (parts[start:], ("_".join(parts[start:]),))
        )
        if (
            keys := keys_by_path.get(parts)
            or keys_by_suffix.get(parts)
            or next(filter(None, map(keys_by_path.get, suffixes)), None)
        ):
            keys_by_image[index] = keys
    use_counts = Counter(keys[0] for keys in keys_by_image.values())
    for keys in keys_by_image.values():
        if len(keys) > 1 or use_counts[keys[0]] > 1:
            raise UserError(
                f"{path}: the image {quote_text(files[keys[0]])} can't be distinguished from "
                "others of that name. "
                "Give both files the same directories in their file names."
            )
    return {keys[0]: index for index, keys in keys_by_image.items()}


def _split_path(name: str) -> tuple[str, ...]:
    return tuple(part for part in normalize_path(name).split("/") if part not in ("", "."))
