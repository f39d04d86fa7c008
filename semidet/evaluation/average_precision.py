"""COCO's 101-point interpolated average precision (AP), of a validation set or of resamples of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

RECALL_THRESHOLDS = np.linspace(0, 1, 101)
_MAX_TABLE_SIZE = 2**22  # elements of a (true positives, resamples) table, which bounds memory


@dataclass(frozen=True)
class ClassMatches:
    """One class's D detections in order of descending score, matched at T IoU thresholds."""

    image_indices: NDArray[np.int64]  # (D,)
    scores: NDArray[np.float64]  # (D,)
    true_positives: NDArray[np.bool_]  # (T, D)
    false_positives: NDArray[np.bool_]  # (T, D); a detection on an ignored box is neither
    ground_truth_counts: NDArray[np.int64]  # (images,)


def compute_class_ap(matches: ClassMatches) -> NDArray[np.float64]:
    """Return the (T,) AP at each IoU threshold, or NaN for a class without ground truth."""
    ground_truth_count = int(matches.ground_truth_counts.sum())
    if not ground_truth_count:
        return np.full(len(matches.true_positives), np.nan)
    return np.array(
        [
            _integrate_precision(*_count_at_true_positives(*masks), ground_truth_count)
            for masks in zip(matches.true_positives, matches.false_positives, strict=True)
        ]
    )


def compute_precision_curve(
    is_true_positive: NDArray[np.bool_], is_false_positive: NDArray[np.bool_], ground_truth_count: int
) -> NDArray[np.float64]:
    """Return one class's interpolated precision at each of `RECALL_THRESHOLDS`. Its mean is the AP.

    Args:
        is_true_positive: (D,) in order of descending score.
        is_false_positive: (D,) in the same order.
        ground_truth_count: The denominator of recall. If it is 0, the curve is NaN.
    """
    curve = np.full(len(RECALL_THRESHOLDS), 0.0 if ground_truth_count else np.nan)
    envelope, threshold_counts = _interpolate_precision(
        *_count_at_true_positives(is_true_positive, is_false_positive), ground_truth_count
    )
    curve[: threshold_counts.sum()] = np.repeat(envelope, threshold_counts)
    return curve


def compute_resampled_ap(matches: Sequence[ClassMatches], image_counts: NDArray) -> NDArray[np.float64]:
    """Return the (R,) mAP50-95 of R resamples, without matching again.

    Args:
        matches: One entry per class.
        image_counts: (R, images) how often each resample contains each image.
    """
    resample_count = len(image_counts)
    weights = np.ascontiguousarray(image_counts.T, np.float32)
    ap_sums = np.zeros(resample_count)
    class_counts = np.zeros(resample_count)
    for class_matches in matches:
        if ground_truth_count := int(class_matches.ground_truth_counts.sum()):
            chunk_size = max(1, _MAX_TABLE_SIZE // ground_truth_count)
            for start in range(0, resample_count, chunk_size):
                chunk = slice(start, start + chunk_size)
                ap_sums[chunk] += _compute_weighted_class_ap(class_matches, weights[:, chunk])
            class_counts += class_matches.ground_truth_counts @ weights > 0
    return ap_sums / np.where(class_counts, class_counts, np.nan)


def _compute_weighted_class_ap(matches: ClassMatches, weights: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return the (R,) mean AP over the IoU thresholds, for (images, R) image `weights`."""
    from scipy.sparse import csr_array  # SciPy is slow to import, and only resampling needs it

    ground_truth_counts = np.maximum(matches.ground_truth_counts @ weights, 1)
    ap_sums = np.zeros(weights.shape[1])
    for is_true_positive, is_false_positive in zip(
        matches.true_positives, matches.false_positives, strict=True
    ):
        if not is_true_positive.any():
            continue
        # Row i counts, per image, the detections after true positive i - 1 up to true positive i.
        is_counted = is_true_positive | is_false_positive
        row_bounds = np.append(0, np.flatnonzero(is_true_positive[is_counted]) + 1)
        columns = matches.image_indices[is_counted][: row_bounds[-1]]
        increments = csr_array(
            (np.ones(len(columns), np.float32), columns, row_bounds),
            shape=(len(row_bounds) - 1, len(weights)),
        )
        true_positive_counts = weights[matches.image_indices[is_true_positive]].cumsum(0, dtype=np.float64)
        detection_counts = (increments @ weights).cumsum(0)
        ap_sums += _integrate_precision(true_positive_counts, detection_counts, ground_truth_counts)
    return ap_sums / len(matches.true_positives)


def _count_at_true_positives(
    is_true_positive: NDArray[np.bool_], is_false_positive: NDArray[np.bool_]
) -> tuple[NDArray, NDArray]:
    """Return the cumulative counts of true positives and of detections, at each true positive."""
    is_counted = is_true_positive | is_false_positive
    return is_true_positive.cumsum()[is_true_positive], is_counted.cumsum()[is_true_positive]


def _integrate_precision(
    true_positive_counts: NDArray, detection_counts: NDArray, ground_truth_counts: NDArray | int
) -> NDArray[np.float64]:
    """Average the result of `_interpolate_precision` over `RECALL_THRESHOLDS`."""
    envelope, threshold_counts = _interpolate_precision(
        true_positive_counts, detection_counts, ground_truth_counts
    )
    return (envelope * threshold_counts).sum(0) / len(RECALL_THRESHOLDS)


def _interpolate_precision(
    true_positive_counts: NDArray, detection_counts: NDArray, ground_truth_counts: NDArray | int
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Return the (P, ...) precision envelope, and at how many of `RECALL_THRESHOLDS` each value applies.

    Recall rises only at a true positive, so the curve is sampled at each of the P true positives.

    Args:
        true_positive_counts: (P, ...) cumulative true positives.
        detection_counts: (P, ...) cumulative true and false positives.
        ground_truth_counts: (...) positive denominators of recall.
    """
    precision = true_positive_counts / np.maximum(detection_counts, 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    recall = true_positive_counts / ground_truth_counts
    reached_counts = np.searchsorted(RECALL_THRESHOLDS, recall, side="right")
    return envelope, np.diff(reached_counts, axis=0, prepend=0)
