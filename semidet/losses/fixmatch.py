"""FixMatch (Sohn et al., 2020): a weak view's confident prediction is the label for a strong view."""

from torch import Tensor

from semidet.losses._checks import check_logits, check_shape
from semidet.losses._numerics import safe_mean
from semidet.losses.objective import Objective, combine_losses, compute_labeled_loss
from semidet.losses.pseudo_label import compute_accepted_losses
from semidet.losses.threshold import Threshold


def fixmatch_unlabeled_loss(
    logits_weak: Tensor,
    logits_strong: Tensor,
    threshold: Threshold = 0.95,
    *,
    weights: Tensor | None = None,
    temperature: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute the strong view's cross-entropy with the weak view's pseudo-labels, divided by the batch size.

    Args:
        logits_weak: (N, C, ...). It gets no gradient.
        logits_strong: The same shape.
        threshold: The top probability that the weak view must reach, overall or for each class.
        weights: A mask or weights (N, ...) on each example's loss. A weight of 0 rejects the example.
        temperature: If given, the targets are soft: `softmax(logits_weak / temperature)`.

    Returns:
        The loss and the accepted fraction, as scalar tensors.
    """
    check_logits(logits_weak, "logits_weak")
    check_shape(logits_strong, logits_weak.shape, "logits_strong, like logits_weak,")
    losses, accepted = compute_accepted_losses(logits_strong, logits_weak, threshold, weights, temperature)
    return safe_mean(losses), safe_mean(accepted)


def fixmatch_loss(
    logits_labeled: Tensor,
    labels: Tensor,
    logits_weak: Tensor,
    logits_strong: Tensor,
    threshold: Threshold = 0.95,
    unlabeled_weight: float | Tensor = 1.0,
    *,
    labeled_weights: Tensor | None = None,
    weights: Tensor | None = None,
    temperature: float | None = None,
) -> Objective:
    """Compute the labeled cross-entropy plus `unlabeled_weight` times `fixmatch_unlabeled_loss`.

    Args:
        logits_labeled: (L, C, ...) predictions on labeled examples.
        labels: Class indices (L, ...), with -100 for no label, or probabilities (L, C, ...).
        logits_weak: (U, C, ...) predictions on the weak views, which give the pseudo-labels and get no
            gradient.
        logits_strong: (U, C, ...) predictions on the strong views of the same examples.
        threshold: The minimum top-class probability of a pseudo-label, as one number or (C,) per class.
        unlabeled_weight: The scalar multiplier of the unlabeled loss.
        labeled_weights: Per-example weights (L, ...) of the labeled examples.
        weights: Per-example weights (U, ...) of the unlabeled examples.
        temperature: The softmax temperature of soft pseudo-labels, or None for hard ones.

    Returns:
        An `Objective` of scalars: `total`, `labeled`, `unlabeled` and the `accepted` fraction.
    """
    unlabeled_loss, accepted = fixmatch_unlabeled_loss(
        logits_weak, logits_strong, threshold, weights=weights, temperature=temperature
    )
    labeled_loss = compute_labeled_loss(logits_labeled, labels, labeled_weights, logits_weak.shape[1])
    return combine_losses(labeled_loss, unlabeled_loss, accepted, unlabeled_weight)
