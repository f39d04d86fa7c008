"""MixMatch (Berthelot et al., 2019): guess sharp labels from K views, then MixUp across both batches."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from semidet.errors import UserError
from semidet.losses._checks import check_logits, check_positive, check_shape
from semidet.losses._kernels import softmax
from semidet.losses._numerics import one_hot, reduce_class_terms, safe_mean, sanitize_logits, upcast
from semidet.losses.entropy import sharpen
from semidet.losses.objective import Objective, combine_losses, compute_labeled_loss


class MixedBatch(NamedTuple):
    """Mixed inputs and soft targets. Each row has a weight of at least 0.5 on its original example."""

    labeled: Tensor
    labeled_targets: Tensor
    unlabeled: Tensor
    unlabeled_targets: Tensor


def guess_labels(logits_views: Sequence[Tensor] | Tensor, temperature: float = 0.5) -> Tensor:
    """Compute the soft pseudo-labels `sharpen(mean_k softmax(logits_k))`.

    Args:
        logits_views: K logits (N, C, ...), as a sequence or stacked.
        temperature: The sharpening temperature.

    Returns:
        Class probabilities (N, C, ...), with no gradient.
    """
    if len(logits_views) == 0:
        raise UserError("logits_views must hold at least one view's logits")
    for logits in logits_views:
        check_logits(logits, "each of logits_views")
        check_shape(logits, logits_views[0].shape, "each of logits_views")
    average = torch.stack([softmax(sanitize_logits(logits.detach())) for logits in logits_views]).mean(0)
    return sharpen(average, temperature)


def mixup(inputs: Tensor, targets: Tensor, alpha: float = 0.75) -> tuple[Tensor, Tensor]:
    """Interpolate each input and its soft target with those of a random example of the batch.

    Args:
        inputs: (N, ...) floating-point inputs.
        targets: (N, C, ...) class probabilities.
        alpha: The original example has weight `max(l, 1 - l)`, with `l ~ Beta(alpha, alpha)` sampled per
            example.

    Returns:
        The mixed inputs (N, ...) and the mixed targets (N, C, ...). The targets have no gradient.
    """
    check_positive(alpha, "alpha")
    check_logits(targets, "targets, as class probabilities,", allow_single_class=True)
    if not inputs.is_floating_point() or len(inputs) != len(targets):
        raise UserError(
            f"inputs must be floating point, one for each of {len(targets)} targets; "
            f"got {inputs.dtype} of shape {tuple(inputs.shape)}"
        )
    # Sampled on the CPU, because not every device implements the Beta distribution.
    concentration = torch.full((len(inputs),), float(alpha))
    mix_ratio = torch.distributions.Beta(concentration, concentration, validate_args=False).sample()
    mix_ratio = torch.maximum(mix_ratio, 1 - mix_ratio).to(inputs.device, non_blocking=True)
    permutation = torch.randperm(len(inputs), device=inputs.device)

    def interpolate(values: Tensor) -> Tensor:
        return values[permutation].lerp(values, mix_ratio.view(-1, *[1] * (values.ndim - 1)).to(values.dtype))

    return interpolate(inputs), interpolate(upcast(targets.detach()))


def mixmatch_batch(
    labeled: Tensor, labels: Tensor, views: Sequence[Tensor] | Tensor, guesses: Tensor, alpha: float = 0.75
) -> MixedBatch:
    """Apply MixUp across a labeled batch and K augmented views of an unlabeled batch.

    Args:
        labeled: Labeled inputs (M, ...).
        labels: Class indices (M, ...) or class probabilities (M, C, ...).
        views: K batches (N, ...) of the same unlabeled examples.
        guesses: Class probabilities (N, C, ...), from `guess_labels`.
        alpha: The concentration of the Beta distribution.

    Returns:
        M labeled rows, and K * N unlabeled rows with the views concatenated.
    """
    check_logits(guesses, "guesses")
    if not labels.is_floating_point():
        labels = one_hot(labels, guesses.shape[1])
    labeled_count = len(labeled)
    check_shape(labels, (labeled_count, *guesses.shape[1:]), "labels, as class probabilities,")
    for view in views:
        check_shape(view, (len(guesses), *labeled.shape[1:]), "each of views")
    inputs, targets = mixup(torch.cat([labeled, *views]), torch.cat([labels, *[guesses] * len(views)]), alpha)
    return MixedBatch(
        inputs[:labeled_count], targets[:labeled_count], inputs[labeled_count:], targets[labeled_count:]
    )


def mixmatch_loss(
    logits_labeled: Tensor,
    labeled_targets: Tensor,
    logits_unlabeled: Tensor,
    unlabeled_targets: Tensor,
    unlabeled_weight: float | Tensor = 75.0,
    *,
    labeled_weights: Tensor | None = None,
    weights: Tensor | None = None,
) -> Objective:
    """Compute cross-entropy on a `MixedBatch`'s labeled rows plus weighted squared error on the others.

    Args:
        logits_labeled: (L, C, ...) predictions on the labeled rows.
        labeled_targets: (L, C, ...) mixed class probabilities of those rows.
        logits_unlabeled: (U, C, ...) predictions on the unlabeled rows.
        unlabeled_targets: (U, C, ...) mixed class probabilities of those rows.
        unlabeled_weight: The scalar multiplier of the squared error. That error is a mean over classes, not a
            sum, so that the paper's value applies.
        labeled_weights: Per-example weights (L, ...) of the labeled rows.
        weights: Per-example weights (U, ...) of the unlabeled rows.

    Returns:
        An `Objective` of scalars, whose `accepted` is the fraction of unlabeled examples with nonzero weight.
    """
    check_logits(logits_unlabeled, "logits_unlabeled")
    check_shape(unlabeled_targets, logits_unlabeled.shape, "unlabeled_targets, as class probabilities,")
    num_classes = logits_unlabeled.shape[1]
    probabilities = softmax(sanitize_logits(logits_unlabeled, weights))
    error = probabilities - sanitize_logits(unlabeled_targets.detach(), weights)
    unlabeled = reduce_class_terms(error * error, weights) / num_classes
    accepted = error.new_ones(len(error)) if weights is None else weights.bool().to(error.dtype)
    labeled = compute_labeled_loss(logits_labeled, labeled_targets, labeled_weights, num_classes)
    return combine_losses(labeled, unlabeled, safe_mean(accepted), unlabeled_weight)
