"""Score calibration: reliability bins, precision-recall curves and score thresholds."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from semidet.evaluation.coco import Evaluation
from semidet.evaluation.pseudo_labels import PseudoLabelQuality
from semidet.structures.detections import Thresholds

if TYPE_CHECKING:
    from torch import Tensor

RELIABILITY_BIN_COUNT = 10
THRESHOLD_GRID = np.arange(1, 100) / 100
MIN_TRUE_POSITIVES = 5  # to select the shared threshold
MIN_CLASS_TRUE_POSITIVES = 2  # to select a class's threshold
MIN_CLASS_F1_RATIO = 0.75  # below this fraction of its best F1, a class gets a separate threshold
F1_PLATEAU_RATIO = 0.98
MIN_ADDED_PRECISION = 0.5  # of the boxes that a class's lower threshold adds


def reliability(quality: PseudoLabelQuality) -> dict[str, Sequence[float]]:
    """Compute a reliability diagram over ten equal score bins.

    Returns:
        For each non-empty bin, its mean `score`, its precision as `right`, and its count of `boxes`.
    """
    bins = np.minimum(quality.scores * RELIABILITY_BIN_COUNT, RELIABILITY_BIN_COUNT - 1).astype(np.int64)
    counts = np.bincount(bins)
    is_used = counts > 0
    return {
        "score": (np.bincount(bins, quality.scores)[is_used] / counts[is_used]).tolist(),
        "right": (np.bincount(bins, quality.is_true_positive)[is_used] / counts[is_used]).tolist(),
        "boxes": counts[is_used].tolist(),
    }


def precision_coverage(quality: PseudoLabelQuality) -> dict[str, NDArray[np.float64]]:
    """Compute the precision-recall curve.

    Returns:
        Each distinct score in ascending order as `threshold`, its `precision`, and its recall as `coverage`.
    """
    from semidet import losses  # deferred, so that scoring a results file does not import torch

    curve = losses.precision_coverage_curve(*_to_binary_classification(quality))
    precision = curve.precision.numpy()
    accepted_counts = curve.coverage.numpy() * len(quality.scores)
    return {
        "threshold": 2 * curve.thresholds.numpy() - 1,
        "precision": precision,
        "coverage": precision * accepted_counts / max(1, quality.ground_truth_count),
    }


def threshold_for_precision(quality: PseudoLabelQuality, precision: float) -> float | None:
    """Find the lowest score threshold at which the boxes reach `precision`.

    Args:
        quality: Boxes matched to the ground truth, from `pseudo_label_quality`.
        precision: The required fraction of true positives, from 0 to 1.

    Returns:
        One of `quality.scores`, or None if no threshold reaches `precision`.
    """
    from semidet import losses

    confidence = losses.threshold_for_precision(*_to_binary_classification(quality), precision)
    if confidence is None:
        return None
    # The nearest actual score removes the rounding error of the conversion.
    return float(quality.scores[np.abs(quality.scores - (2 * confidence - 1)).argmin()])


def select_default_thresholds(evaluation: Evaluation | None) -> Thresholds:
    """Select prediction thresholds that maximize F1 at IoU 0.5, or the default with too few matches."""
    if evaluation is None:
        return Thresholds()
    quality = PseudoLabelQuality.from_evaluation(evaluation)
    if quality.is_true_positive.sum() < MIN_TRUE_POSITIVES:
        return Thresholds()
    shared_index = _find_plateau_center(_compute_f1_curve(quality))
    shared_threshold = float(THRESHOLD_GRID[shared_index])
    class_thresholds = {}
    # A rare class is learned last and scores low, so the shared threshold could remove all of its boxes.
    for label, name in enumerate(evaluation.ground_truth.classes.names, 1):
        class_quality = PseudoLabelQuality.from_evaluation(evaluation, label)
        if class_quality.is_true_positive.sum() < MIN_CLASS_TRUE_POSITIVES:
            continue
        f1 = _compute_f1_curve(class_quality)
        threshold = float(THRESHOLD_GRID[_find_plateau_center(f1)])
        # An unlearned class also has its best F1 at a low score, but adds mostly false positives there.
        is_added = (class_quality.scores >= threshold) & (class_quality.scores < shared_threshold)
        min_true_positives = max(MIN_CLASS_TRUE_POSITIVES, MIN_ADDED_PRECISION * is_added.sum())
        is_precise = class_quality.is_true_positive[is_added].sum() >= min_true_positives
        if is_precise and f1[shared_index] < MIN_CLASS_F1_RATIO * f1.max():
            class_thresholds[name] = threshold
    return Thresholds(shared_threshold, class_thresholds)


def _compute_f1_curve(quality: PseudoLabelQuality) -> NDArray[np.float64]:
    """Return F1 at each threshold of `THRESHOLD_GRID`."""
    detection_counts, true_positive_counts = (
        len(scores) - np.searchsorted(np.sort(scores), THRESHOLD_GRID)
        for scores in (quality.scores, quality.scores[quality.is_true_positive])
    )
    return 2 * true_positive_counts / (detection_counts + quality.ground_truth_count)


def _find_plateau_center(f1: NDArray[np.float64]) -> int:
    """Return the median of the indices at which `f1` is near its maximum."""
    plateau = np.flatnonzero(f1 >= F1_PLATEAU_RATIO * f1.max())
    return int(plateau[len(plateau) // 2])


def _to_binary_classification(quality: PseudoLabelQuality) -> tuple[Tensor, Tensor]:
    """Return (N, 2) logits and (N,) labels, in which class 0 means a true positive.

    Scores are mapped to confidences in 0.5..1, so that class 0 is always the prediction.
    """
    import torch

    scores = torch.from_numpy(quality.scores).double()
    return torch.stack([1 + scores, 1 - scores], 1).log(), torch.from_numpy(~quality.is_true_positive).long()
