"""Finds ground-truth labels that are probably wrong."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from semidet.data import Records
from semidet.evaluation.coco import group_by_class
from semidet.evaluation.error_types import ErrorTable, ErrorType
from semidet.evaluation.matching import NO_INDEX, GroundTruthBoxes, RankedDetections, find_overlaps

# A high score is weak evidence: a model trained on few labels is confidently wrong about whole classes. A
# false positive counts against a label only if the next lower-scoring detections are mostly true positives,
# either those of its class or, for a class with few boxes, those of all classes.
CLASS_WINDOW_SIZE = 10
MIN_CLASS_PRECISION = 0.8
POOLED_WINDOW_SIZE = 50
MIN_POOLED_PRECISION = 0.9
DUPLICATE_LABEL_IOU = 0.9

ISSUE_TITLES = {
    "class": "Wrong class",
    "localization": "Misplaced box",
    "unlabeled": "Missing label",
    "duplicate": "Labeled twice",
}
_ISSUES_BY_ERROR_TYPE: dict[int, str] = {
    ErrorType.CLASS: "class",
    ErrorType.LOCALIZATION: "localization",
    ErrorType.BACKGROUND: "unlabeled",
}


class SuspectLabel(NamedTuple):
    issue: str  # a key of `ISSUE_TITLES`
    box_index: int  # `NO_INDEX` for an unlabeled object
    detection_index: int  # the row of the `ErrorTable`, or `NO_INDEX` for a duplicate label


def find_suspect_labels(table: ErrorTable, is_accepted: NDArray[np.bool_]) -> list[SuspectLabel]:
    """Return the labels that a reliable detection contradicts, by descending score, and then duplicates.

    Args:
        is_accepted: (D,) mask of the detections that reach their score threshold.
    """
    scores = table.detections.scores
    is_candidate = is_accepted & (table.error_types == ErrorType.BACKGROUND) & ~table.overlaps_ignored_box
    is_candidate[table.select_corrections(table.is_correctable, is_accepted)] = True
    pooled_order = np.argsort(-scores, kind="stable")
    class_orders = group_by_class(table.ground_truth, table.detections)
    is_candidate &= (
        _compute_following_precision(table, class_orders, CLASS_WINDOW_SIZE) >= MIN_CLASS_PRECISION
    ) | (_compute_following_precision(table, [pooled_order], POOLED_WINDOW_SIZE) >= MIN_POOLED_PRECISION)
    suspects = [
        SuspectLabel(_ISSUES_BY_ERROR_TYPE[table.error_types[index]], int(table.box_indices[index]), index)
        for index in pooled_order[is_candidate[pooled_order]].tolist()
    ]
    duplicate_indices = _find_duplicate_boxes(table.ground_truth)
    return suspects + [SuspectLabel("duplicate", index, NO_INDEX) for index in duplicate_indices]


def _compute_following_precision(
    table: ErrorTable, orders: list[NDArray[np.int64]], window_size: int
) -> NDArray[np.float64]:
    """Return the (D,) precision of the `window_size` detections that follow each one in its order.

    A window past the end of its order is padded with false positives.
    """
    precision = np.zeros(len(table.error_types))
    is_counted = table.is_true_positive | table.is_false_positive
    for order in orders:
        indices = order[is_counted[order]]
        counts = table.is_true_positive[indices].cumsum()
        window_ends = np.minimum(np.arange(len(indices)) + window_size, len(indices) - 1)
        precision[indices] = (counts[window_ends] - counts) / window_size
    return precision


def _find_duplicate_boxes(ground_truth: Records) -> list[int]:
    """Return the index of each box that nearly equals an earlier one of its image and class."""
    box_indices = np.flatnonzero(ground_truth.not_ignored)
    boxes = GroundTruthBoxes.from_records(ground_truth.select_boxes(box_indices))
    as_detections = RankedDetections(
        boxes.image_indices, boxes.labels, boxes.boxes, scores=np.ones(len(box_indices)), ranks=box_indices
    )
    later, earlier, _ = find_overlaps(boxes, as_detections, DUPLICATE_LABEL_IOU)
    is_duplicate = (earlier < later) & (boxes.labels[earlier] == boxes.labels[later])
    return box_indices[np.unique(later[is_duplicate])].tolist()
