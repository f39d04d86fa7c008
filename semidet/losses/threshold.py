"""Confidence thresholding of pseudo-labels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from semidet.errors import UserError
from semidet.losses._checks import check_all, check_fraction, check_logits, check_shape
from semidet.losses._kernels import max_
from semidet.losses._numerics import upcast

Threshold = float | Sequence[float] | Tensor
"""One probability, or one for each class. A class whose threshold is `inf` accepts nothing."""


def get_top_class(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the top probability and its class, each (N, ...), with no gradient.

    Where logits hold NaN or are all -inf the probability is NaN, which reaches no threshold.
    """
    check_logits(logits)
    # PyTorch's own softmax, so that a threshold read from the caller's probabilities ties exactly.
    return max_(upcast(logits.detach()).softmax(1))


def reaches_threshold(scores: Tensor, labels: Tensor, threshold: Threshold) -> Tensor:
    """Compare each score with the threshold of its class.

    Args:
        scores: Confidences of any shape.
        labels: Zero-based class indices, of the shape of `scores`.
        threshold: One number from 0 to 1, or (C,) per class, where inf rejects the whole class.

    Returns:
        The boolean mask of `scores >= threshold`, of the shape of `scores`.
    """
    check_shape(labels, scores.shape, "labels")
    if isinstance(threshold, (int, float)):
        check_fraction(threshold, "threshold")
        return upcast(scores) >= threshold
    thresholds = _threshold_to_tensor(threshold)
    if thresholds.ndim > 1:
        raise UserError(
            f"threshold must be one number or one for each class; got shape {tuple(thresholds.shape)}"
        )
    check_all(
        ((thresholds >= 0) & (thresholds <= 1)) | (thresholds == math.inf),
        "threshold must be between 0 and 1 (0.95, not 95), or inf for a class that accepts nothing",
    )
    thresholds = thresholds.to(scores.device, non_blocking=thresholds.is_cpu)
    return upcast(scores) >= (thresholds[labels.long()] if thresholds.ndim else thresholds)


def confident_pseudo_labels(logits: Tensor, threshold: Threshold = 0.95) -> tuple[Tensor, Tensor]:
    """Compute hard pseudo-labels and select those whose confidence reaches `threshold`.

    Args:
        logits: (N, C, ...).
        threshold: One probability, or one per class.

    Returns:
        The argmax labels and the boolean acceptance mask, each (N, ...).
    """
    scores, labels = get_top_class(logits)
    if not isinstance(threshold, (int, float)):
        threshold = _threshold_to_tensor(threshold)
        if threshold.ndim:
            check_shape(threshold, (logits.shape[1],), "a per-class threshold")
    return labels, reaches_threshold(scores, labels, threshold)


def _threshold_to_tensor(threshold: Sequence[float] | Tensor) -> Tensor:
    if threshold is None or isinstance(threshold, str) or callable(threshold):
        raise UserError(f"threshold must be a number, or one for each class; got {threshold!r}")
    return torch.as_tensor(threshold)
