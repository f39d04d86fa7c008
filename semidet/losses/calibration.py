"""Temperature scaling and expected calibration error (Guo et al., 2017)."""

import math

import torch
from torch import Tensor

from semidet.losses._checks import check_count
from semidet.losses._held_out import score_predictions, select_labeled_examples

MAX_TEMPERATURE = 100
BISECTION_STEPS = 30


def fit_temperature(logits: Tensor, labels: Tensor, *, weights: Tensor | None = None) -> float:
    """Find the temperature T that minimizes the cross-entropy of `logits / T`.

    Args:
        logits: (N, C, ...), of held-out examples. If every prediction is correct, the lowest T is optimal.
        labels: Class indices (N, ...) or class probabilities (N, C, ...).
        weights: A mask or per-example weights (N, ...).

    Returns:
        T in [0.01, 100], or 1 if the loss does not depend on T.
    """
    logits, targets, weights = select_labeled_examples(logits, labels, weights)
    logits = logits.cpu().double()
    # A target on a class whose logit is -inf has infinite loss at every temperature, so it is excluded.
    is_finite = logits > -math.inf
    targets = targets * is_finite * weights.unsqueeze(1)
    target_mass = targets.sum(1, keepdim=True)
    shifted_logits = torch.where(is_finite, logits - logits.amax(1, keepdim=True), 0.0)

    # The loss is convex in 1 / T, so bisection on its derivative always converges.
    low, high = -math.log(MAX_TEMPERATURE), math.log(MAX_TEMPERATURE)
    for _ in range(BISECTION_STEPS):
        log_temperature = (low + high) / 2
        probabilities = (logits / math.exp(log_temperature)).softmax(1).nan_to_num()
        slope = float(((target_mass * probabilities - targets) * shifted_logits).sum())
        if slope == 0:
            break
        low, high = (log_temperature, high) if slope > 0 else (low, log_temperature)
    return math.exp(log_temperature)


def expected_calibration_error(
    logits: Tensor, labels: Tensor, num_bins: int = 15, *, weights: Tensor | None = None
) -> float:
    """Compute `sum_b fraction_b * |accuracy_b - confidence_b|` over confidence bins `b`.

    Args:
        logits: (N, C, ...) predictions on held-out examples.
        labels: Class indices (N, ...) or probabilities (N, C, ...).
        num_bins: The number of equal-width bins between 0 and 1.
        weights: Per-example weights (N, ...).

    Returns:
        The error from 0 to 1, or 0 if there are no examples.
    """
    check_count(num_bins, "num_bins")
    scores, correct, weights = score_predictions(logits, labels, weights)
    if len(scores) == 0:
        return 0.0
    bins = ((scores * num_bins).ceil().long() - 1).clamp(0, num_bins - 1)
    bin_errors = weights.new_zeros(num_bins).index_add(0, bins, weights * (correct - scores))
    return float(bin_errors.abs().sum() / weights.sum())
