"""The report's crops of the worst validation errors, and of the labels that are probably wrong."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from semidet.data import Records, load_image
from semidet.errors import UserError
from semidet.evaluation.error_analysis import ErrorAnalysis
from semidet.evaluation.error_types import ErrorType
from semidet.evaluation.matching import NO_INDEX
from semidet.report import encode_crop, get_crop_scale
from semidet.utils.prefetch import NUM_THREADS, prefetch_map

EXAMPLES_PER_TYPE = 4
SUSPECT_EXAMPLE_COUNT = 8
MAX_EXAMPLE_COUNT = EXAMPLES_PER_TYPE * len(ErrorType) + SUSPECT_EXAMPLE_COUNT
MAX_CANDIDATES_PER_TYPE = 1000
SUSPECT_KEY = "suspect"
DECODED_PIXELS_PER_SECOND = 80e6  # per thread


class _Example(NamedTuple):
    box_index: int
    detection_index: int
    issue: str | None = None  # of a suspect label


def render_error_examples(
    analysis: ErrorAnalysis, groups: NDArray[np.int64] | None
) -> dict[str, list[dict[str, Any]]]:
    """Return the examples of each `ErrorType.key` and of `SUSPECT_KEY`. Each image is decoded once.

    Args:
        groups: (images,) equal for near-duplicates and neighboring frames.

    Returns:
        For each example the result of `ErrorAnalysis.describe_pair`, its `issue`, the file `name` and the
        encoded `crop`.
    """
    suspects = [
        _Example(suspect.box_index, suspect.detection_index, suspect.issue)
        for suspect in analysis.suspect_labels[:MAX_CANDIDATES_PER_TYPE]
    ]
    selected = {
        error_type.key: _select_varied(analysis, _rank_errors(analysis, error_type), groups)[
            :EXAMPLES_PER_TYPE
        ]
        for error_type in ErrorType
    }
    selected[SUSPECT_KEY] = _select_varied(analysis, suspects, groups)[:SUSPECT_EXAMPLE_COUNT]
    examples_by_image = defaultdict(list)
    for examples in selected.values():
        for example in examples:
            examples_by_image[_get_image_index(analysis, example)].append(example)
    rendered: dict[_Example, dict[str, Any]] = {}
    for entries in prefetch_map(lambda item: _render_image(analysis, *item), examples_by_image.items()):
        rendered |= entries
    return {
        key: [rendered[example] for example in examples if example in rendered]
        for key, examples in selected.items()
    }


def estimate_render_seconds(records: Records) -> float:
    """Return the time of `render_error_examples` if it decodes the largest of `records` at full size."""
    pixel_count = np.sort(records.sizes.prod(1))[-MAX_EXAMPLE_COUNT:].sum()
    return float(pixel_count / (DECODED_PIXELS_PER_SECOND * NUM_THREADS))


def _get_image_index(analysis: ErrorAnalysis, example: _Example) -> int:
    return analysis.get_image_index(example.box_index, example.detection_index)


def _rank_errors(analysis: ErrorAnalysis, error_type: ErrorType) -> list[_Example]:
    """Return the errors of one type, worst first, without those that are probably the label's."""
    table = analysis.table
    scores = table.detections.scores
    if error_type == ErrorType.MISSED:
        # The worst have no detection even below the threshold, and are large.
        box_indices = np.flatnonzero(table.find_missed_boxes(analysis.is_accepted))
        true_positives = np.flatnonzero(table.is_true_positive)
        detection_indices = np.full(len(table.ground_truth.labels), NO_INDEX)
        detection_indices[table.box_indices[true_positives]] = true_positives
        detection_indices = detection_indices[box_indices]
        match_scores = np.hstack([scores, [-np.inf]])[detection_indices]  # `NO_INDEX` selects the last
        order = np.lexsort([-table.ground_truth.areas[box_indices], match_scores])
    else:
        suspect_indices = [suspect.detection_index for suspect in analysis.suspect_labels]
        is_error = analysis.is_accepted & (table.error_types == error_type)
        detection_indices = np.setdiff1d(np.flatnonzero(is_error), suspect_indices)
        box_indices = table.box_indices[detection_indices]
        order = np.argsort(-scores[detection_indices], kind="stable")
    order = order[:MAX_CANDIDATES_PER_TYPE]
    return list(map(_Example, box_indices[order].tolist(), detection_indices[order].tolist(), strict=True))


def _select_varied(
    analysis: ErrorAnalysis, examples: Sequence[_Example], groups: NDArray[np.int64] | None
) -> list[_Example]:
    """Reorder `examples` so that a group of images repeats last, and a class only after all others."""
    table = analysis.table
    group_counts: Counter[int] = Counter()
    class_counts: Counter[tuple[int, int]] = Counter()
    repeat_counts = {}
    for example in examples:
        image_index = _get_image_index(analysis, example)
        group = image_index if groups is None else groups[image_index]
        if example.box_index == NO_INDEX:
            label = table.detections.labels[example.detection_index]
        else:
            label = table.ground_truth.labels[example.box_index]
        group_counts[group] += 1
        class_counts[group_counts[group], label] += 1
        repeat_counts[example] = (group_counts[group], class_counts[group_counts[group], label])
    return sorted(examples, key=repeat_counts.__getitem__)


def _render_image(
    analysis: ErrorAnalysis, image_index: int, examples: Sequence[_Example]
) -> dict[_Example, dict[str, Any]]:
    record = analysis.table.ground_truth[image_index]
    entries = [analysis.describe_pair(example.box_index, example.detection_index) for example in examples]
    focus_boxes = [_enclose([entry["box"], entry["predicted_box"]]) for entry in entries]
    scale = max(map(get_crop_scale, focus_boxes))
    try:
        image, size = load_image(
            record, lambda width, height: (max(1, round(scale * width)), max(1, round(scale * height)))
        )
    except UserError:  # the file was deleted after the evaluation
        return {}
    rendered = {}
    for example, entry, focus_box in zip(examples, entries, focus_boxes, strict=True):
        boxes, annotations = _collect_boxes(analysis, image_index, example)
        crop = encode_crop(image, size, focus_box, boxes, annotations)
        rendered[example] = entry | {"issue": example.issue, "name": PurePath(record.path).name, "crop": crop}
    return rendered


def _enclose(boxes: Sequence[list[float] | None]) -> NDArray[np.float64]:
    corners = np.reshape([box for box in boxes if box], (-1, 2))
    return np.hstack([corners.min(0), corners.max(0)])


def _collect_boxes(
    analysis: ErrorAnalysis, image_index: int, example: _Example
) -> tuple[NDArray, list[tuple[str, str, float | None]]]:
    """Return the image's labels, the example's detection, and any true positive on the example's label."""
    table = analysis.table
    ground_truth = table.ground_truth
    detections = table.detections
    names = ground_truth.classes.names
    box_indices = np.flatnonzero((ground_truth.image_indices == image_index) & ~ground_truth.is_classless)
    annotations: list[tuple[str, str, float | None]] = [
        ("missed" if index == example.box_index else "context", names[ground_truth.labels[index] - 1], None)
        for index in box_indices
    ]
    is_match = analysis.is_accepted & table.is_true_positive & (table.box_indices == example.box_index)
    styles = dict.fromkeys(np.flatnonzero(is_match).tolist(), "right")
    if example.detection_index != NO_INDEX:
        styles[example.detection_index] = "wrong"
    annotations += [
        (style, names[detections.labels[index] - 1], float(detections.scores[index]))
        for index, style in styles.items()
    ]
    return np.vstack([ground_truth.boxes[box_indices], detections.boxes[list(styles)]]), annotations
