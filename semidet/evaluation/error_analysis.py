"""The part of `eval`'s result that explains the COCO metrics, at IoU 0.5."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from semidet.evaluation.calibration import select_default_thresholds
from semidet.evaluation.coco import Evaluation
from semidet.evaluation.confusion import count_confusions
from semidet.evaluation.error_types import ErrorTable, ErrorType, count_labels
from semidet.evaluation.matching import NO_INDEX
from semidet.evaluation.suspect_labels import SuspectLabel, find_suspect_labels
from semidet.structures.detections import Thresholds

CURVE_DECIMALS = 4
BOX_DECIMALS = 1


class ErrorAnalysis:
    """Analyzes the errors of `evaluation`.

    Args:
        thresholds: The scores at which detections are counted. They default to those with the best F1.

    Attributes:
        table: The outcome of each of the D detections, whatever its score.
        is_accepted: (D,) mask of the detections that reach their threshold.
        suspect_labels: The labels that are probably wrong.
    """

    def __init__(self, evaluation: Evaluation, thresholds: Thresholds | None = None) -> None:
        thresholds = thresholds or select_default_thresholds(evaluation)
        self._class_thresholds = thresholds.get_per_class(evaluation.ground_truth.classes)
        self.table = ErrorTable.from_evaluation(evaluation)
        detections = self.table.detections
        self.is_accepted = detections.scores >= np.take(self._class_thresholds, detections.labels - 1)
        self.suspect_labels = find_suspect_labels(self.table, self.is_accepted)

    def summarize(self) -> dict[str, Any]:
        """Return the JSON-serializable entries that docs/evaluation.md lists under "Error analysis"."""
        table = self.table
        ground_truth = table.ground_truth
        curves = table.compute_precision_curves()
        labels = table.detections.labels
        count_columns = [
            count_labels(ground_truth.labels[ground_truth.not_ignored], ground_truth),
            count_labels(labels[self.is_accepted & table.is_true_positive], ground_truth),
            count_labels(labels[self.is_accepted & table.is_false_positive], ground_truth),
        ]
        class_metrics = {}
        pr_curves = {}
        for name, curve, threshold, box_count, *detection_counts in zip(
            ground_truth.classes.names, curves, self._class_thresholds, *count_columns, strict=True
        ):
            class_metrics[name] = {
                "AP50": float(curve.mean()) if box_count else None,
                **_compute_precision_and_recall(box_count, *detection_counts),
                "boxes": box_count,
                "threshold": threshold,
            }
            pr_curves[name] = curve.round(CURVE_DECIMALS).tolist() if box_count else None
        return _compute_precision_and_recall(*map(sum, count_columns)) | {
            "class_metrics": class_metrics,
            "pr_curves": pr_curves,
            "confusion": count_confusions(table, self.is_accepted),
            "errors": self._summarize_errors(_compute_map50(curves)),
            "suspect_labels": [self.describe_suspect(suspect) for suspect in self.suspect_labels],
        }

    def describe_suspect(self, suspect: SuspectLabel) -> dict[str, Any]:
        return {"issue": suspect.issue} | self.describe_pair(suspect.box_index, suspect.detection_index)

    def describe_pair(self, box_index: int, detection_index: int) -> dict[str, Any]:
        """Return the image, class names and xyxy boxes of a label and a detection. One may be `NO_INDEX`."""
        ground_truth = self.table.ground_truth
        detections = self.table.detections
        names = ground_truth.classes.names
        record = ground_truth[self.get_image_index(box_index, detection_index)]
        entry: dict[str, Any] = {"image": record.path, "image_id": record.id}
        entry |= dict.fromkeys(("label", "box", "predicted", "predicted_box", "score"))
        if box_index != NO_INDEX:
            entry["label"] = names[ground_truth.labels[box_index] - 1]
            entry["box"] = _round_box(ground_truth.boxes[box_index])
        if detection_index != NO_INDEX:
            entry["predicted"] = names[detections.labels[detection_index] - 1]
            entry["predicted_box"] = _round_box(detections.boxes[detection_index])
            entry["score"] = float(detections.scores[detection_index])
        return entry

    def get_image_index(self, box_index: int, detection_index: int) -> int:
        if box_index == NO_INDEX:
            return int(self.table.detections.image_indices[detection_index])
        return int(self.table.ground_truth.image_indices[box_index])

    def _summarize_errors(self, map50: float) -> dict[str, dict[str, Any]]:
        table = self.table
        errors: dict[str, dict[str, Any]] = {}
        for error_type in ErrorType:
            if error_type == ErrorType.MISSED:
                mask = table.find_missed_boxes(self.is_accepted)
            else:
                mask = self.is_accepted & (table.error_types == error_type)
            corrected_map50 = _compute_map50(table.compute_precision_curves(error_type))
            errors[error_type.key] = {
                "count": int(mask.sum()),
                "AP50_cost": max(0.0, corrected_map50 - map50),
            }
        # These count as missed, but their detections are on the precision-recall curve and add no such cost.
        missed = errors[ErrorType.MISSED.key]
        missed["below_threshold"] = missed["count"] - int(table.find_missed_boxes().sum())
        return errors


def _compute_map50(curves: NDArray[np.float64]) -> float:
    """Average over the classes with ground truth. Once the oracle has removed all of it, no error remains."""
    defined = curves[~np.isnan(curves)]
    return float(defined.mean()) if defined.size else 1.0


def _compute_precision_and_recall(
    box_count: int, true_positive_count: int, false_positive_count: int
) -> dict[str, Any]:
    detection_count = true_positive_count + false_positive_count
    return {
        "precision": true_positive_count / detection_count if detection_count else None,
        "recall": true_positive_count / box_count if box_count else None,
    }


def _round_box(box: NDArray[np.floating]) -> list[float]:
    return box.astype(float).round(BOX_DECIMALS).tolist()
