"""Weighted cross-entropy for softmax and sigmoid heads, which every classification loss calls."""

import torch.nn.functional as F
from torch import Tensor

from semidet.errors import UserError
from semidet.losses._checks import check_logits, check_shape, check_targets
from semidet.losses._kernels import keep_, log_softmax
from semidet.losses._numerics import apply_weights, sanitize_logits


def cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    """Compute `-w * sum_k t_k log p_k` for each example, unreduced.

    Args:
        logits: (N, C, ...). Half precision is computed and returned in float32.
        targets: Class indices (N, ...), or class probabilities (N, C, ...). They get no gradient.
            As in PyTorch, the index -100 gives a loss of 0.
        weights: A mask or weights (N, ...), which get no gradient. A weight of 0 gives exactly 0 loss
            and 0 gradient whatever the logits hold; under any other weight, NaN logits give NaN.

    Returns:
        Losses (N, ...).
    """
    check_logits(logits)
    check_targets(targets, logits)
    log_probabilities = log_softmax(sanitize_logits(logits, weights))
    if targets.is_floating_point():
        losses = -(sanitize_logits(targets.detach(), weights) * log_probabilities).sum(1)
    else:
        losses = F.nll_loss(log_probabilities, targets.long(), reduction="none")
    return apply_weights(losses, weights)


def binary_cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    """Compute `-w * (t log p + (1 - t) log(1 - p))` per element, with the guarantees of `cross_entropy`.

    Args:
        logits: Any shape.
        targets: Booleans or probabilities of the same shape.
        weights: The same shape, except that any dimension may be 1, as in (N, 1) for logits (N, C).

    Returns:
        The unreduced losses, of the shape of `logits`.
    """
    check_shape(targets, logits.shape, "targets")
    logits = sanitize_logits(logits)
    targets = targets.detach().to(logits.dtype)
    if weights is not None:
        sizes = zip(weights.shape, logits.shape, strict=True)
        if weights.ndim != logits.ndim or any(size not in (1, logits_size) for size, logits_size in sizes):
            raise UserError(
                f"weights must have shape {tuple(logits.shape)}, or 1 in place of any of those sizes; "
                f"got {tuple(weights.shape)}"
            )
        keep_mask = weights.bool()
        logits, targets = keep_(logits, keep_mask), keep_(targets.clone(), keep_mask)
    return apply_weights(F.binary_cross_entropy_with_logits(logits, targets, reduction="none"), weights)
