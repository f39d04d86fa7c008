"""Consistency regularization between two forward passes: Mean Teacher and the Pi model."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from semidet.errors import UserError
from semidet.losses._checks import check_logits, check_shape
from semidet.losses._kernels import log_softmax, softmax
from semidet.losses._numerics import reduce_class_terms, sanitize_logits

Divergence = Literal["mse", "kl"]


def mean_teacher_consistency(
    logits_student: Tensor,
    logits_teacher: Tensor,
    *,
    weights: Tensor | None = None,
    divergence: Divergence = "mse",
) -> Tensor:
    """Compute the batch mean of `sum_k (p_k - q_k)^2`, at most 2 (Tarvainen and Valpola, 2017).

    Args:
        logits_student: (N, C, ...).
        logits_teacher: (N, C, ...). It gets no gradient.
        weights: A mask or per-example weights (N, ...).
        divergence: "kl" uses KL(teacher || student) instead of the squared difference.

    Returns:
        A scalar loss.
    """
    _check_arguments(logits_student, logits_teacher, divergence)
    student = sanitize_logits(logits_student, weights)
    teacher = sanitize_logits(logits_teacher.detach(), weights)
    if divergence == "mse":
        return _compute_softmax_mse(student, teacher, weights)
    return reduce_class_terms(softmax(teacher) * (log_softmax(teacher) - log_softmax(student)), weights)


def pi_model_consistency(
    logits_a: Tensor, logits_b: Tensor, *, weights: Tensor | None = None, divergence: Divergence = "mse"
) -> Tensor:
    """Compute the consistency loss between two stochastic passes of one model (Laine and Aila, 2017).

    Args:
        logits_a: (N, C, ...) predictions of the first pass.
        logits_b: (N, C, ...) predictions of the second pass.
        weights: Per-example weights (N, ...), not normalized.
        divergence: "mse" for the squared error of the probabilities, summed over classes, or "kl" for the
            mean KL divergence of both directions.

    Returns:
        The scalar mean over examples. Unlike in `mean_teacher_consistency`, both logits get gradient.
    """
    _check_arguments(logits_a, logits_b, divergence)
    a, b = sanitize_logits(logits_a, weights), sanitize_logits(logits_b, weights)
    if divergence == "mse":
        return _compute_softmax_mse(a, b, weights)
    return reduce_class_terms((softmax(a) - softmax(b)) * (log_softmax(a) - log_softmax(b)), weights) / 2


def _compute_softmax_mse(a: Tensor, b: Tensor, weights: Tensor | None) -> Tensor:
    return reduce_class_terms(F.mse_loss(softmax(a), softmax(b), reduction="none"), weights)


def _check_arguments(a: Tensor, b: Tensor, divergence: str) -> None:
    check_logits(a)
    check_shape(b, a.shape, "the second logits, like the first,")
    if divergence not in ("mse", "kl"):
        raise UserError(f"divergence must be 'mse' or 'kl'; got {divergence!r}")
