"""Focal loss (Lin et al., 2017): cross-entropy that down-weights well-classified examples."""

import torch
from torch import Tensor

from semidet.losses._checks import check_fraction, check_not_negative
from semidet.losses._numerics import apply_weights
from semidet.losses.weighted_cross_entropy import binary_cross_entropy, cross_entropy


def focal_loss(
    logits: Tensor, targets: Tensor, weights: Tensor | None = None, *, gamma: float = 2.0
) -> Tensor:
    """Compute the focal loss `w * (1 - p_t)^gamma * CE` of a softmax head.

    Args:
        logits: (N, C, ...) predictions.
        targets: Class indices (N, ...), with -100 for no label, or probabilities (N, C, ...).
        weights: A mask or weights `w` (N, ...), as in `cross_entropy`.
        gamma: The focusing exponent. Larger values reduce the loss of well-classified examples more.

    Returns:
        The unreduced losses (N, ...).
    """
    losses = cross_entropy(logits, targets, None if weights is None else weights.bool())
    return apply_weights(_apply_focal_factor(losses, gamma), weights)


def sigmoid_focal_loss(
    logits: Tensor,
    targets: Tensor,
    weights: Tensor | None = None,
    *,
    alpha: float | None = 0.25,
    gamma: float = 2.0,
) -> Tensor:
    """Compute the focal loss of a sigmoid head. See `binary_cross_entropy` for shapes.

    Args:
        logits: Scores before the sigmoid.
        targets: Probabilities from 0 to 1, of the shape of `logits`.
        weights: Multipliers of the losses. An entry with weight 0 has loss 0, even if it is NaN.
        alpha: The weight of positives; negatives get `1 - alpha`. With None, both have weight 1.
        gamma: The focusing exponent. Larger values reduce the loss of well-classified entries more.

    Returns:
        The unreduced losses, of the shape of `logits`.
    """
    losses = _apply_focal_factor(
        binary_cross_entropy(logits, targets, None if weights is None else weights.bool()), gamma
    )
    if alpha is not None:
        check_fraction(alpha, "alpha")
        # An unmasked NaN target has already made the loss NaN. A masked one must not do so here.
        positive = targets.to(losses.dtype).nan_to_num()
        losses = apply_weights(losses, (1 - alpha) + (2 * alpha - 1) * positive)
    return apply_weights(losses, weights)


def _apply_focal_factor(losses: Tensor, gamma: float) -> Tensor:
    """Multiply by `(1 - p_t)^gamma`, where `p_t = exp(-CE)`.

    That is exact for hard targets, and keeps the minimum at p = t for soft targets.
    """
    check_not_negative(gamma, "gamma")
    error_probability = -torch.expm1(-losses)
    if gamma < 1:  # The derivative of the power is infinite at 0.
        error_probability = error_probability.clamp(min=1e-12)
    return error_probability**gamma * losses
