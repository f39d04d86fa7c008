"""Preparation of held-out examples for metrics. Unlike the losses, this synchronizes with the device."""

import torch
from torch import Tensor

from semidet.errors import UserError
from semidet.losses._checks import check_all, check_logits, check_per_example, check_targets
from semidet.losses._numerics import flatten_examples, one_hot, upcast
from semidet.losses.threshold import get_top_class


def select_labeled_examples(
    logits: Tensor, labels: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Select the M examples that have a label and a nonzero weight.

    Returns:
        Logits (M, C), soft targets (M, C) and weights (M,). Targets and weights are float64 on the CPU,
        for exact sums. Logits keep the device and the precision in which the losses use them.
    """
    check_logits(logits)
    check_targets(labels, logits)
    labels = labels.detach().cpu()
    if not labels.is_floating_point():
        labels = one_hot(labels, logits.shape[1])
    targets = flatten_examples(labels).double()
    if weights is None:
        weights = torch.ones(len(targets))
    else:
        check_per_example(weights, logits, "weights")
    weights = weights.detach().cpu().double().flatten()
    check_all(weights.isfinite() & (weights >= 0), "weights must be finite and at least 0")
    keep_mask = (weights != 0) & targets.any(1)
    logits = flatten_examples(upcast(logits.detach()))[keep_mask]
    if not (logits < torch.inf).all():
        raise UserError("logits hold NaN or +inf, so the model has diverged and cannot be measured")
    return logits, targets[keep_mask], weights[keep_mask]


def score_predictions(
    logits: Tensor, labels: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each example's confidence, target probability of the predicted class and weight, each (M,)."""
    logits, targets, weights = select_labeled_examples(logits, labels, weights)
    scores, predicted_labels = (values.cpu() for values in get_top_class(logits))
    # An example whose logits are all -inf has no prediction: it counts as incorrect, with confidence 0.
    correct = targets.gather(1, predicted_labels.unsqueeze(1)).squeeze(1) * ~scores.isnan()
    return scores.nan_to_num(), correct, weights
