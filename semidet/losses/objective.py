"""The combined objective, and the ramp-up schedule of its unlabeled weight."""

import math
from typing import Literal, NamedTuple

from torch import Tensor

from semidet.errors import UserError
from semidet.losses._checks import check_logits, check_not_negative, check_shape
from semidet.losses._numerics import IGNORE_INDEX, safe_mean
from semidet.losses.weighted_cross_entropy import cross_entropy


class Objective(NamedTuple):
    """Scalar tensors, with `total = labeled + unlabeled_weight * unlabeled`."""

    total: Tensor
    labeled: Tensor
    unlabeled: Tensor
    accepted: Tensor
    """The fraction of unlabeled examples that contribute to the loss."""


def compute_labeled_loss(logits: Tensor, labels: Tensor, weights: Tensor | None, num_classes: int) -> Tensor:
    """Return the mean cross-entropy over the examples that have a label, or 0 if there are none."""
    check_logits(logits, "logits_labeled, like the unlabeled logits,", num_classes)
    losses = cross_entropy(logits, labels, weights)
    if labels.is_floating_point():
        return safe_mean(losses)
    return losses.sum() / (labels.long() != IGNORE_INDEX).sum().clamp(min=1)


def combine_losses(
    labeled: Tensor, unlabeled: Tensor, accepted: Tensor, unlabeled_weight: float | Tensor
) -> Objective:
    if isinstance(unlabeled_weight, Tensor):
        check_shape(unlabeled_weight, (), "unlabeled_weight is one number, unlike `weights`, so it")
    else:
        check_not_negative(unlabeled_weight, "unlabeled_weight")
    return Objective(labeled + unlabeled_weight * unlabeled, labeled, unlabeled, accepted)


def ramp_up_weight(
    step: float, length: float, maximum: float = 1.0, *, shape: Literal["sigmoid", "linear"] = "sigmoid"
) -> float:
    """Compute a loss weight that rises to `maximum`, as a function of `t = min(step / length, 1)`.

    Args:
        step: The current step or epoch.
        length: The duration of the ramp-up, in the unit of `step`. 0 disables the ramp-up.
        maximum: The weight from `length` on.
        shape: "sigmoid" for `exp(-5 (1 - t)^2)`, or "linear" for `t`.

    Returns:
        `maximum` times the value of `shape` at `t`.
    """
    check_not_negative(step, "step")
    check_not_negative(length, "length")
    check_not_negative(maximum, "maximum")
    if shape not in ("sigmoid", "linear"):
        raise UserError(f"shape must be 'sigmoid' or 'linear'; got {shape!r}")
    progress = step / length if step < length else 1.0
    return maximum * (progress if shape == "linear" else math.exp(-5 * (1 - progress) ** 2))
