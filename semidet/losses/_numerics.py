"""Tensor helpers that keep losses finite and exact in half precision, without device synchronization."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from semidet.losses._checks import check_classes, check_fraction, check_per_example
from semidet.losses._kernels import keep_

# Replaces -inf. It is below every float16 and its exponential is 0, but its product with 0 is not NaN.
MASKED_LOGIT = -1e5
# Logits below this count as -inf: masks made with `torch.finfo(dtype).min` would overflow a sum.
MIN_FINITE_LOGIT = -1e30
# The label of an unlabeled example, as in torch.nn.functional.cross_entropy.
IGNORE_INDEX = -100


def upcast(values: Tensor) -> Tensor:
    """Return `values` in float32, unless they are float64."""
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def sanitize_logits(logits: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return an upcast copy of `logits` with -inf replaced. NaN and +inf indicate divergence and propagate.

    Examples whose `weights` (N, ...) are 0 are zeroed, because 0 * NaN is NaN. The caller must multiply
    their losses by those weights.
    """
    sanitized = torch.threshold(upcast(logits), MIN_FINITE_LOGIT, MASKED_LOGIT)
    if weights is None:
        return sanitized
    check_per_example(weights, logits, "weights")
    return keep_(sanitized, weights.bool().unsqueeze(1))


def apply_weights(losses: Tensor, weights: Tensor | None) -> Tensor:
    return losses if weights is None else losses * weights.detach().to(losses.dtype)


def safe_mean(values: Tensor) -> Tensor:
    """Return the mean, or a differentiable 0 if `values` is empty."""
    return values.mean() if values.numel() else values.sum()


def reduce_class_terms(terms: Tensor, weights: Tensor | None) -> Tensor:
    """Sum `terms` (N, C, ...) over classes, weight each example, and take the mean."""
    if weights is not None:
        return safe_mean(apply_weights(terms.sum(1), weights))
    return terms.sum() / max(terms.numel() // terms.shape[1], 1)


def flatten_examples(values: Tensor) -> Tensor:
    """Reshape (N, C, ...) to (examples, C)."""
    return values.movedim(1, -1).flatten(0, -2)


def one_hot(labels: Tensor, num_classes: int) -> Tensor:
    """Convert class indices (N, ...) to probabilities (N, C, ...). `IGNORE_INDEX` becomes all zeros."""
    index = labels.long().unsqueeze(1)
    has_label = index != IGNORE_INDEX
    check_classes(index * has_label, num_classes)
    zeros = torch.zeros(len(labels), num_classes, *labels.shape[1:], device=labels.device)
    return zeros.scatter(1, index * has_label, has_label.to(zeros.dtype))


def count_by_class(labels: Tensor, mask: Tensor, num_classes: int) -> Tensor:
    """Return the per-class counts (C,) of the `labels` where `mask` is true."""
    counts = torch.zeros(num_classes, dtype=torch.long, device=labels.device)
    return counts.index_add(0, labels.flatten(), mask.flatten().long())


def sort_by_class(
    keys: Tensor, labels: Tensor, mask: Tensor, num_classes: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the flattened examples by class and then by ascending key, with those outside `mask` last.

    Returns:
        The sorting indices, each class's start offset in them (C,), and each class's count (C,).
    """
    key_order = keys.flatten().argsort()
    groups = torch.where(mask, labels, num_classes).flatten()
    counts = count_by_class(labels, mask, num_classes)
    return key_order[groups[key_order].argsort(stable=True)], counts.cumsum(0) - counts, counts


class FullPrecisionBuffers(nn.Module):
    """A module whose buffers follow `.to()`, except into half precision, where small updates round to 0."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def convert_buffer(buffer: Tensor) -> Tensor:
            converted = fn(buffer)
            return (
                buffer.to(converted.device)
                if converted.dtype in (torch.float16, torch.bfloat16)
                else converted
            )

        return super()._apply(convert_buffer, recurse)


class RunningAverages(FullPrecisionBuffers):
    """A module that stores exponential moving averages as buffers, so that they are in the state dict."""

    def __init__(self, decay: float) -> None:
        super().__init__()
        check_fraction(decay, "decay")
        self.decay = decay

    def extra_repr(self) -> str:
        return f"decay={self.decay}"

    def _update_average(self, average: Tensor, values: Tensor) -> None:
        """In training mode, update `average` with the mean of the non-NaN rows of `values`."""
        if self.training:
            batch_mean = values.nanmean(0).to(average.dtype)
            average.lerp_(torch.where(batch_mean.isnan(), average, batch_mean), 1 - self.decay)
