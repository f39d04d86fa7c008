"""The type of each error at IoU 0.5, and the mAP50 that each type costs, as in TIDE (Bolya et al., 2020)."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from semidet.data import Records
from semidet.evaluation.average_precision import compute_precision_curve
from semidet.evaluation.coco import Evaluation, group_by_class, rank_detections
from semidet.evaluation.matching import (
    IOU_THRESHOLDS,
    NO_INDEX,
    TRUE_POSITIVE,
    UNMATCHED,
    CocoMatcher,
    GroundTruthBoxes,
    RankedDetections,
    find_overlaps,
)

MATCH_IOU = IOU_THRESHOLDS[0]
BACKGROUND_IOU = 0.1
NO_ERROR = -1


class ErrorType(IntEnum):
    """`MISSED` applies to ground-truth boxes, and the others to false positives."""

    CLASS = 0
    LOCALIZATION = 1
    BOTH = 2
    DUPLICATE = 3
    BACKGROUND = 4
    MISSED = 5

    @property
    def key(self) -> str:
        """The name in JSON output."""
        return self.name.lower()


ERROR_TITLES = {
    "class": "Wrong class",
    "localization": "Poor localization",
    "both": "Wrong class and localization",
    "duplicate": "Duplicate",
    "background": "Background",
    "missed": "Missed",
}


@dataclass(frozen=True)
class ErrorTable:
    """The D detections of all images, each with its outcome against the G boxes of `ground_truth`."""

    ground_truth: Records
    detections: RankedDetections
    is_true_positive: NDArray[np.bool_]  # (D,)
    error_types: NDArray[np.int64]  # (D,) `NO_ERROR` for a true positive or an ignored detection
    box_indices: NDArray[np.int64]  # (D,) the box that a detection matches or errs on, or `NO_INDEX`
    overlaps_ignored_box: NDArray[np.bool_]  # (D,) a crowd or a difficult object of any class

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation) -> ErrorTable:
        ground_truth = evaluation.ground_truth
        boxes = GroundTruthBoxes.from_records(ground_truth)
        detections = rank_detections(ground_truth, evaluation.detections)
        detection_count = len(detections.scores)
        (outcomes,), (matched_detections,) = CocoMatcher(boxes, detections, IOU_THRESHOLDS[:1]).match(
            is_ignored=~ground_truth.not_ignored, is_reusable=ground_truth.crowd
        )
        pair_detections, pair_boxes, pair_ious = find_overlaps(boxes, detections, BACKGROUND_IOU)
        is_counted = ground_truth.not_ignored[pair_boxes]
        is_same_class = detections.labels[pair_detections] == boxes.labels[pair_boxes]

        def find_best_overlaps(pair_mask: NDArray[np.bool_]) -> tuple[NDArray, NDArray]:
            pairs = _select_group_maxima(np.flatnonzero(pair_mask), pair_detections, pair_ious)
            ious = np.zeros(detection_count)
            box_indices = np.full(detection_count, NO_INDEX)
            ious[pair_detections[pairs]] = pair_ious[pairs]
            box_indices[pair_detections[pairs]] = pair_boxes[pairs]
            return ious, box_indices

        same_ious, same_boxes = find_best_overlaps(is_counted & is_same_class)
        other_ious, other_boxes = find_best_overlaps(is_counted & ~is_same_class)
        error_types = np.full(detection_count, ErrorType.BACKGROUND)
        box_indices = np.full(detection_count, NO_INDEX)
        # The first rule that applies decides the error type and the box.
        rules = [
            (outcomes != UNMATCHED, NO_ERROR, box_indices.copy()),
            ((same_ious >= BACKGROUND_IOU) & (same_ious <= MATCH_IOU), ErrorType.LOCALIZATION, same_boxes),
            (other_ious >= MATCH_IOU, ErrorType.CLASS, other_boxes),
            (same_ious > MATCH_IOU, ErrorType.DUPLICATE, same_boxes),
            (other_ious > BACKGROUND_IOU, ErrorType.BOTH, other_boxes),
        ]
        for mask, error_type, rule_boxes in reversed(rules):
            error_types[mask] = error_type
            box_indices[mask] = rule_boxes[mask]
        detected_boxes = np.flatnonzero((matched_detections != NO_INDEX) & ground_truth.not_ignored)
        box_indices[matched_detections[detected_boxes]] = detected_boxes
        return cls(
            ground_truth,
            detections,
            outcomes == TRUE_POSITIVE,
            error_types,
            box_indices,
            np.isin(np.arange(detection_count), pair_detections[~is_counted]),
        )

    @property
    def is_false_positive(self) -> NDArray[np.bool_]:
        """(D,) mask."""
        return self.error_types != NO_ERROR

    @property
    def is_correctable(self) -> NDArray[np.bool_]:
        """(D,) mask of the false positives that only their class, or only their box, keeps from matching."""
        return np.isin(self.error_types, (ErrorType.CLASS, ErrorType.LOCALIZATION))

    def find_uncovered_boxes(self, detection_mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return the (G,) mask of the boxes, not ignored, that no detection in `detection_mask` refers to."""
        box_mask = self.ground_truth.not_ignored
        return box_mask & ~np.isin(np.arange(len(box_mask)), self.box_indices[detection_mask])

    def find_missed_boxes(self, is_accepted: NDArray[np.bool_] | bool = True) -> NDArray[np.bool_]:
        """Return the (G,) mask of the false negatives that no class or localization error explains."""
        return self.find_uncovered_boxes(is_accepted & (self.is_true_positive | self.is_correctable))

    def select_corrections(
        self, candidate_mask: NDArray[np.bool_], is_accepted: NDArray[np.bool_] | bool = True
    ) -> NDArray[np.int64]:
        """Return the index of the highest-scoring accepted candidate on each false negative that has one."""
        false_negatives = np.flatnonzero(self.find_uncovered_boxes(is_accepted & self.is_true_positive))
        candidates = np.flatnonzero(is_accepted & candidate_mask & np.isin(self.box_indices, false_negatives))
        return _select_group_maxima(candidates, self.box_indices, self.detections.scores)

    def compute_precision_curves(self, corrected_type: ErrorType | None = None) -> NDArray[np.float64]:
        """Return each class's precision at `RECALL_THRESHOLDS`, which is NaN without ground truth.

        Args:
            corrected_type: The errors that an oracle corrects first. It turns the best class or localization
                error on each false negative into a true positive, and removes other errors.
        """
        ground_truth = self.ground_truth
        labels = self.detections.labels.copy()
        is_true_positive = self.is_true_positive.copy()
        is_false_positive = self.is_false_positive
        box_mask = ground_truth.not_ignored
        if corrected_type == ErrorType.MISSED:
            box_mask = box_mask & ~self.find_missed_boxes()
        elif corrected_type is not None:
            corrections = self.select_corrections(self.is_correctable)
            corrections = corrections[self.error_types[corrections] == corrected_type]
            labels[corrections] = ground_truth.labels[self.box_indices[corrections]]
            is_true_positive[corrections] = True
            is_false_positive &= self.error_types != corrected_type
        box_counts = count_labels(ground_truth.labels[box_mask], ground_truth)
        indices_by_class = group_by_class(ground_truth, self.detections._replace(labels=labels))
        curves = [
            compute_precision_curve(is_true_positive[indices], is_false_positive[indices], box_count)
            for indices, box_count in zip(indices_by_class, box_counts, strict=True)
        ]
        return np.array(curves)


def count_labels(labels: NDArray, ground_truth: Records) -> list[int]:
    """Return how often each class of `ground_truth` occurs in `labels`."""
    return np.bincount(labels, minlength=len(ground_truth.classes) + 1)[1:].tolist()


def _select_group_maxima(
    indices: NDArray[np.int64], group_ids: NDArray, values: NDArray
) -> NDArray[np.int64]:
    """Return the first of `indices` that has the highest of `values`, for each of their `group_ids`."""
    order = indices[np.argsort(-values[indices], kind="stable")]
    return order[np.unique(group_ids[order], return_index=True)[1]]
