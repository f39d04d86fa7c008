"""Vectorized equivalents of operations whose CPU kernels are scalar.

They offset the cost of the guards in `_numerics`. On other devices and under `torch.compile`, each one
calls the standard operation.
"""

import torch
from torch import Tensor

SIMD_WIDTH = 16
MIN_ROWS_TO_TRANSPOSE = 128
MIN_ELEMENTS_FOR_VECTORIZED_MAX = 50_000


def _is_eager_cpu(values: Tensor) -> bool:
    return values.is_cpu and not torch.compiler.is_compiling()


def _has_short_rows(logits: Tensor) -> bool:
    """Return whether a row is shorter than a SIMD register, which makes a transposed softmax faster."""
    return (
        _is_eager_cpu(logits)
        and logits.ndim == 2
        and logits.shape[1] < SIMD_WIDTH
        and logits.shape[0] >= MIN_ROWS_TO_TRANSPOSE
    )


def softmax(logits: Tensor) -> Tensor:
    return logits.t().softmax(0).t() if _has_short_rows(logits) else logits.softmax(1)


def log_softmax(logits: Tensor) -> Tensor:
    return logits.t().log_softmax(0).t() if _has_short_rows(logits) else logits.log_softmax(1)


def max_(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return `values.max(1)`. `values` may be overwritten."""
    if not _is_eager_cpu(values) or values.numel() < MIN_ELEMENTS_FOR_VECTORIZED_MAX:
        return values.max(1)
    num_classes = values.shape[1]
    max_values = values.amax(1, keepdim=True)
    # Descending ranks resolve a tie to the lowest class index. The remainder maps a NaN row to class 0.
    descending_ranks = torch.arange(num_classes, 0, -1, dtype=values.dtype, device=values.device)
    descending_ranks = descending_ranks.view(-1, *[1] * (values.ndim - 2))
    argmax = num_classes - values.eq_(max_values).mul_(descending_ranks).amax(1)
    return max_values.squeeze(1), argmax.remainder_(num_classes).long()


def keep_(values: Tensor, mask: Tensor) -> Tensor:
    """Return `where(mask, values, 0)`. `values` may be overwritten; the caller must mask the gradient."""
    if not _is_eager_cpu(values):
        return torch.where(mask, values, 0.0)
    # As an integer, even the bit pattern of NaN becomes 0.0 when multiplied by 0.
    integer_dtype = torch.int64 if values.dtype == torch.float64 else torch.int32
    values.detach().view(integer_dtype).mul_(mask)
    return values
