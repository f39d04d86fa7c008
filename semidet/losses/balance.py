"""The class distribution of accepted pseudo-labels, and class-balanced subsampling."""

import torch
from torch import Tensor

from semidet.losses._checks import check_classes, check_count, check_not_negative, check_shape
from semidet.losses._numerics import count_by_class, sort_by_class
from semidet.losses.threshold import Threshold, confident_pseudo_labels


def class_balance_of_pseudo_labels(logits: Tensor, threshold: Threshold = 0.95) -> Tensor:
    """Compute the class distribution of the accepted pseudo-labels.

    Args:
        logits: (N, C, ...) predictions on unlabeled examples.
        threshold: The minimum top-class probability, as one number or (C,) per class.

    Returns:
        Each class's fraction (C,), or zeros if no example is accepted.
    """
    counts = count_by_class(*confident_pseudo_labels(logits, threshold), logits.shape[1])
    return counts / counts.sum().clamp(min=1)


def class_balanced_mask(
    labels: Tensor,
    accepted: Tensor,
    num_classes: int,
    per_class: int | None = None,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Randomly subsample `accepted` to at most `per_class` examples of each class.

    Args:
        labels: Class indices (N, ...), from `confident_pseudo_labels`.
        accepted: The mask (N, ...) from `confident_pseudo_labels`.
        num_classes: The number of classes.
        per_class: Defaults to the smallest nonzero class count.
        generator: A random generator on the device of `labels`.

    Returns:
        A mask (N, ...) to pass as a loss's `weights`.
    """
    check_shape(accepted, labels.shape, "accepted")
    check_count(num_classes, "num_classes")
    if per_class is not None:
        check_not_negative(per_class, "per_class")
    check_classes(labels, num_classes)
    labels, accepted = labels.long(), accepted.bool()
    random_keys = torch.rand(labels.shape, device=labels.device, generator=generator)
    order, starts, counts = sort_by_class(random_keys, labels, accepted, num_classes)
    ranks = order.argsort().view(labels.shape) - starts[labels]
    limit = torch.where(counts > 0, counts, labels.numel()).min() if per_class is None else per_class
    return accepted & (ranks < limit)
