"""Precision and recall of a teacher's pseudo-boxes on held-out labeled images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from semidet.evaluation.coco import Evaluation
from semidet.evaluation.matching import (
    IGNORED,
    IOU_THRESHOLDS,
    NO_INDEX,
    TRUE_POSITIVE,
    CocoMatcher,
    GroundTruthBoxes,
    RankedDetections,
)

BoxDict = Mapping[str, Any]  # torchvision's dict for one image, of tensors or arrays


@dataclass(frozen=True)
class PseudoLabelQuality:
    """N boxes matched to ground truth at IoU 0.5, excluding those on a crowd or a difficult object."""

    scores: NDArray[np.float64]  # (N,)
    is_true_positive: NDArray[np.bool_]  # (N,)
    is_accepted: NDArray[np.bool_]  # (N,)
    ground_truth_count: int

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation, label: int | None = None) -> PseudoLabelQuality:
        """Collect a model's detections, all marked as accepted, of class `label` or of every class."""
        matches = evaluation.matches if label is None else [evaluation.matches[label - 1]]
        scores = np.hstack([class_matches.scores for class_matches in matches])
        is_true_positive = np.hstack([class_matches.true_positives[0] for class_matches in matches])
        is_false_positive = np.hstack([class_matches.false_positives[0] for class_matches in matches])
        ground_truth_count = sum(int(class_matches.ground_truth_counts.sum()) for class_matches in matches)
        keep_mask = is_true_positive | is_false_positive
        return cls(scores[keep_mask], is_true_positive[keep_mask], keep_mask[keep_mask], ground_truth_count)

    @property
    def accepted(self) -> int:
        """The number of accepted boxes."""
        return int(self.is_accepted.sum())

    @property
    def precision(self) -> float | None:
        """The precision of the accepted boxes, or None if there are none."""
        return float(self.is_true_positive[self.is_accepted].mean()) if self.accepted else None

    @property
    def recall(self) -> float | None:
        """The recall of the accepted boxes, or None without ground truth."""
        if not self.ground_truth_count:
            return None
        return int(self.is_true_positive[self.is_accepted].sum()) / self.ground_truth_count


def pseudo_label_quality(pseudo_labels: Sequence[BoxDict], targets: Sequence[BoxDict]) -> PseudoLabelQuality:
    """Match pseudo-labels to the ground truth of the same images.

    Args:
        pseudo_labels: The result of `TeacherStudent.pseudo_label`, one dict per image.
        targets: torchvision targets, one dict per image.

    Returns:
        The (N,) scores, true-positive mask and accepted mask of all images' pseudo-labels, and the
        ground-truth count. Unmatched boxes on a crowd or a difficult object are excluded.
    """
    tables = [np.zeros((3, 0))]
    ground_truth_count = 0
    for detections, target in zip(pseudo_labels, targets, strict=True):
        is_true_positive, is_ignored, is_false_negative = match_to_ground_truth(detections, target)
        ground_truth_count += int(is_true_positive.sum() + is_false_negative.sum())
        columns = [_to_array(detections["scores"]), is_true_positive, _get_flags(detections, "trusted", True)]
        tables.append(np.stack(columns)[:, ~is_ignored])
    scores, true_positive_flags, accepted_flags = np.hstack(tables)
    return PseudoLabelQuality(scores, true_positive_flags > 0, accepted_flags > 0, ground_truth_count)


def match_to_ground_truth(detections: BoxDict, target: BoxDict) -> tuple[NDArray[np.bool_], ...]:
    """Match one image's D detections to its G boxes at IoU 0.5, accepted ones first and then by score.

    Every unmatched detection on a crowd or a difficult object is ignored.

    Returns:
        The (D,) true-positive mask, the (D,) mask of ignored detections and the (G,) false-negative mask.
    """
    is_crowd = _get_flags(target, "iscrowd", False)
    is_ignored = is_crowd | _get_flags(target, "difficult", False)
    scores = _to_array(detections["scores"])
    ranks = np.argsort(np.lexsort([-scores, ~_get_flags(detections, "trusted", True)]))
    matcher = CocoMatcher(
        GroundTruthBoxes(*_get_box_columns(target), is_crowd),
        RankedDetections(*_get_box_columns(detections), scores, ranks),
        IOU_THRESHOLDS[:1],
    )
    (outcomes,), (matched_detections,) = matcher.match(is_ignored, is_reusable=is_ignored)
    return outcomes == TRUE_POSITIVE, outcomes == IGNORED, (matched_detections == NO_INDEX) & ~is_ignored


def _get_box_columns(box_dict: BoxDict) -> tuple[NDArray[np.int64], NDArray, NDArray]:
    """Return the image indices, labels and (N, 4) boxes of a single image."""
    labels = _to_array(box_dict["labels"])
    return np.zeros(len(labels), np.int64), labels, _to_array(box_dict["boxes"]).reshape(-1, 4)


def _get_flags(box_dict: BoxDict, key: str, default: bool) -> NDArray[np.bool_]:
    return _to_array(box_dict[key]) > 0 if key in box_dict else np.full(len(box_dict["labels"]), default)


def _to_array(values: Any) -> NDArray[np.float64]:
    return np.array(values.tolist() if hasattr(values, "tolist") else values, np.float64)
