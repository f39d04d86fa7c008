"""Entropy minimization and temperature sharpening."""

from torch import Tensor

from semidet.losses._checks import check_all, check_logits, check_positive
from semidet.losses._kernels import log_softmax, softmax
from semidet.losses._numerics import reduce_class_terms, sanitize_logits, upcast


def sharpen(probabilities: Tensor, temperature: float = 0.5) -> Tensor:
    """Compute `p^(1/T) / sum_k p_k^(1/T)`.

    Args:
        probabilities: (N, C, ...) class probabilities `p`, not logits.
        temperature: `T`, which must be positive. Values below 1 lower the entropy.

    Returns:
        The probabilities (N, C, ...), with no gradient.
    """
    check_logits(probabilities, "probabilities")
    check_all(~(probabilities < 0), "sharpen takes probabilities, not logits: apply softmax first")
    # Computed in log space, because the powers underflow to 0 / 0 at a low temperature.
    return compute_soft_labels(upcast(probabilities.detach()).log(), temperature).contiguous()


def compute_soft_labels(logits: Tensor, temperature: float) -> Tensor:
    """Return `softmax(logits / temperature)` over dimension 1, with no gradient."""
    check_positive(temperature, "temperature")
    logits = upcast(logits.detach())
    # With the maximum shifted to 0, no temperature can scale it below MASKED_LOGIT.
    max_logits = logits.amax(1, keepdim=True).nan_to_num(neginf=0.0)
    return softmax(sanitize_logits((logits - max_logits) / temperature))


def entropy_minimization_loss(logits: Tensor, *, weights: Tensor | None = None) -> Tensor:
    """Compute the batch mean of `-w * sum_k p_k log p_k`, in nats.

    Args:
        logits: (N, C, ...).
        weights: A mask or per-example weights (N, ...).

    Returns:
        The scalar loss, which is 0 for an empty batch.
    """
    check_logits(logits)
    logits = sanitize_logits(logits, weights)
    return -reduce_class_terms(softmax(logits) * log_softmax(logits), weights)
