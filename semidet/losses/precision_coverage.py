"""The precision and coverage of pseudo-labels as functions of the confidence threshold."""

from typing import NamedTuple

from torch import Tensor

from semidet.losses._checks import check_fraction
from semidet.losses._held_out import score_predictions


class PrecisionCoverage(NamedTuple):
    """One point for each distinct confidence, in ascending order, on the CPU."""

    thresholds: Tensor
    precision: Tensor
    """The fraction of accepted labels that are correct."""
    coverage: Tensor
    """The fraction of examples that are accepted."""


def precision_coverage_curve(
    logits: Tensor, labels: Tensor, *, weights: Tensor | None = None
) -> PrecisionCoverage:
    """Compute the precision and the accepted fraction of pseudo-labels at every confidence threshold.

    Args:
        logits: (N, C, ...) predictions on held-out examples.
        labels: Class indices (N, ...) or probabilities (N, C, ...).
        weights: Per-example weights (N, ...).

    Returns:
        `thresholds`, `precision` and `coverage`, each (T,), for the T distinct confidences in ascending
        order.
    """
    scores, correct, weights = score_predictions(logits, labels, weights)
    thresholds, threshold_indices = scores.unique(return_inverse=True)

    def sum_at_or_above(values: Tensor) -> Tensor:
        return (
            values.new_zeros(len(thresholds))
            .index_add(0, threshold_indices, values)
            .flip(0)
            .cumsum(0)
            .flip(0)
        )

    accepted = sum_at_or_above(weights)
    precision = sum_at_or_above(weights * correct) / accepted
    coverage = accepted / accepted[:1]
    reachable = thresholds > 0  # No threshold accepts an example whose logits are all -inf.
    return PrecisionCoverage(thresholds[reachable], precision[reachable], coverage[reachable])


def threshold_for_precision(
    logits: Tensor, labels: Tensor, precision: float, *, weights: Tensor | None = None
) -> float | None:
    """Find the lowest confidence threshold whose accepted pseudo-labels reach `precision`.

    Args:
        logits: (N, C, ...) predictions on held-out examples.
        labels: Class indices (N, ...) or probabilities (N, C, ...).
        precision: The required fraction of correct pseudo-labels, from 0 to 1.
        weights: Per-example weights (N, ...).

    Returns:
        The threshold, or None if no threshold reaches `precision`.
    """
    check_fraction(precision, "precision")
    curve = precision_coverage_curve(logits, labels, weights=weights)
    valid_thresholds = curve.thresholds[curve.precision >= precision]
    return float(valid_thresholds[0]) if len(valid_thresholds) else None
