"""Distribution alignment (Berthelot et al., 2020): rescale predictions to match a class prior."""

from collections.abc import Sequence

import torch
from torch import Tensor

from semidet.errors import UserError
from semidet.losses._checks import check_all, check_logits, check_shape
from semidet.losses._numerics import RunningAverages, flatten_examples, sanitize_logits, upcast


def align_distribution(
    logits: Tensor, prior: Sequence[float] | Tensor, marginal: Tensor | None = None
) -> Tensor:
    """Compute the log of the renormalized `p * prior / marginal`, for use as weak-view or teacher logits.

    Args:
        logits: (N, C, ...).
        prior: The target class frequencies or counts (C,).
        marginal: The model's mean probabilities (C,). Defaults to those of this batch.

    Returns:
        Aligned logits (N, C, ...), with no gradient.
    """
    check_logits(logits)
    logits = upcast(logits.detach())
    prior = _normalize_prior(prior)
    check_shape(prior, (logits.shape[1],), "prior")
    if marginal is None:
        marginal = flatten_examples(logits.softmax(1)).nanmean(0).nan_to_num()
    check_shape(marginal, prior.shape, "marginal")
    prior = prior.to(logits.device, non_blocking=prior.is_cpu)
    log_ratio = prior.log() - upcast(marginal.detach()).clamp(min=1e-12).log()
    return sanitize_logits(logits + log_ratio.view(-1, *[1] * (logits.ndim - 2))).log_softmax(1)


class DistributionAlignment(RunningAverages):
    """Applies `align_distribution` with a moving average of the predictions, initialized to `prior`."""

    prior: Tensor
    marginal: Tensor

    def __init__(self, prior: Sequence[float] | Tensor, decay: float = 0.99) -> None:
        super().__init__(decay)
        self.register_buffer("prior", _normalize_prior(prior))
        self.register_buffer("marginal", self.prior.clone())

    def forward(self, logits: Tensor) -> Tensor:
        """Update the marginal with `logits` (N, C, ...) in training mode, and return the aligned logits."""
        check_logits(logits, num_classes=len(self.prior))
        self._update_average(self.marginal, flatten_examples(upcast(logits.detach()).softmax(1)))
        return align_distribution(logits, self.prior, self.marginal)


def _normalize_prior(prior: Sequence[float] | Tensor) -> Tensor:
    counts = upcast(torch.as_tensor(prior).detach())
    if counts.ndim != 1 or len(counts) == 0:
        raise UserError(f"prior must hold one number for each class; got shape {tuple(counts.shape)}")
    frequencies = counts / counts.sum()
    check_all((counts >= 0) & (frequencies >= 0), "prior must be finite, not negative and not all zero")
    return frequencies
