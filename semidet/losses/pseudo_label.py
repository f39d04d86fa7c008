"""Pseudo-labeling (Lee, 2013): train on the model's own confident predictions."""

from torch import Tensor

from semidet.losses._checks import check_logits, check_per_example, check_shape
from semidet.losses._numerics import safe_mean
from semidet.losses.entropy import compute_soft_labels
from semidet.losses.objective import Objective, combine_losses, compute_labeled_loss
from semidet.losses.threshold import Threshold, confident_pseudo_labels
from semidet.losses.weighted_cross_entropy import cross_entropy


def pseudo_label_loss(
    logits: Tensor,
    threshold: Threshold = 0.95,
    *,
    weights: Tensor | None = None,
    temperature: float | None = None,
    logits_teacher: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute the mean cross-entropy over the accepted pseudo-labels, or 0 if there are none.

    Args:
        logits: (N, C, ...).
        threshold: The top probability that a prediction must reach, overall or for each class.
        weights: A mask or weights (N, ...) on each example's loss. A weight of 0 rejects the example.
        temperature: If given, the targets are soft: `softmax(logits / temperature)`.
        logits_teacher: The source of the pseudo-labels, by default `logits`. It gets no gradient.

    Returns:
        The loss and the accepted fraction, as scalar tensors.
    """
    check_logits(logits)
    if logits_teacher is None:
        logits_teacher = logits
    else:
        check_shape(logits_teacher, logits.shape, "logits_teacher")
    losses, accepted = compute_accepted_losses(logits, logits_teacher, threshold, weights, temperature)
    return losses.sum() / accepted.sum().clamp(min=1), safe_mean(accepted)


def semi_supervised_loss(
    logits_labeled: Tensor,
    labels: Tensor,
    logits_unlabeled: Tensor,
    threshold: Threshold = 0.95,
    unlabeled_weight: float | Tensor = 1.0,
    *,
    labeled_weights: Tensor | None = None,
    weights: Tensor | None = None,
    temperature: float | None = None,
    logits_teacher: Tensor | None = None,
) -> Objective:
    """Compute the labeled cross-entropy plus `unlabeled_weight` times `pseudo_label_loss`.

    Args:
        logits_labeled: (L, C, ...) predictions on labeled examples.
        labels: Class indices (L, ...), with -100 for no label, or probabilities (L, C, ...).
        logits_unlabeled: (U, C, ...) predictions on unlabeled examples.
        threshold: The minimum top-class probability of a pseudo-label, as one number or (C,) per class.
        unlabeled_weight: The scalar multiplier of the unlabeled loss.
        labeled_weights: Per-example weights (L, ...) of the labeled examples.
        weights: Per-example weights (U, ...) of the unlabeled examples.
        temperature: The softmax temperature of soft pseudo-labels, or None for hard ones.
        logits_teacher: (U, C, ...) source of the pseudo-labels. Defaults to `logits_unlabeled`.

    Returns:
        An `Objective` of scalars: `total`, `labeled`, `unlabeled` and the `accepted` fraction.
    """
    unlabeled_loss, accepted = pseudo_label_loss(
        logits_unlabeled, threshold, weights=weights, temperature=temperature, logits_teacher=logits_teacher
    )
    labeled_loss = compute_labeled_loss(logits_labeled, labels, labeled_weights, logits_unlabeled.shape[1])
    return combine_losses(labeled_loss, unlabeled_loss, accepted, unlabeled_weight)


def compute_accepted_losses(
    logits: Tensor,
    logits_teacher: Tensor,
    threshold: Threshold,
    weights: Tensor | None,
    temperature: float | None,
) -> tuple[Tensor, Tensor]:
    """Return the per-example losses, 0 where rejected, and the float acceptance mask, each (N, ...)."""
    labels, accepted = confident_pseudo_labels(logits_teacher, threshold)
    targets = labels if temperature is None else compute_soft_labels(logits_teacher, temperature)
    if weights is None:
        weights = accepted
    else:
        check_per_example(weights, logits, "weights")
        weights = weights * accepted
        accepted = weights.bool()
    losses = cross_entropy(logits, targets, weights)
    return losses, accepted.to(losses.dtype)
