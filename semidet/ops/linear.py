"""Linear layers through oneDNN on an x86 CPU in float32.

torch dispatches float32 matrix products to MKL, which has under half of oneDNN's throughput on AMD CPUs.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.faster_rcnn import TwoMLPHead

from semidet.ops import dispatch
from semidet.ops.dispatch import is_unmodified_module

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith(
    "AVX"
)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `torch.nn.functional.linear`, with oneDNN for float32 on a CPU.

    Args:
        inputs: (N, in_features).
        weight: (out_features, in_features).
        bias: (out_features,), or None.

    Returns:
        The (N, out_features) outputs.
    """
    is_float32 = inputs.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if _HAS_ONEDNN and dispatch.is_cpu(inputs) and is_float32 and len(inputs):
        return _OneDnnLinear.apply(inputs, weight, bias)
    return nn.functional.linear(inputs, weight, bias)


def run_box_head(head: TwoMLPHead, pooled: Tensor) -> Tensor:
    """Return `head(pooled)` for (R, C, h, w) RoI features."""
    # A compiler selects its own kernels, and warns about the cache in `is_unmodified_module`.
    if torch.compiler.is_compiling() or not (
        is_unmodified_module(head, TwoMLPHead)
        and is_unmodified_module(head.fc6, nn.Linear)
        and is_unmodified_module(head.fc7, nn.Linear)
    ):
        return head(pooled.contiguous())
    weight = head.fc6.weight
    # Flattening copies channels-last features. Reordering the weight instead is cheaper if it is smaller.
    if len(pooled) > len(weight) and pooled.is_contiguous(memory_format=torch.channels_last):
        weight = weight.view(-1, *pooled.shape[1:]).permute(0, 2, 3, 1).flatten(1)
        pooled = pooled.permute(0, 2, 3, 1)
    hidden = linear(pooled.flatten(1), weight, head.fc6.bias).relu()
    return linear(hidden, head.fc7.weight, head.fc7.bias).relu()


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        needs_input_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        return (  # `linear` keeps the gradients differentiable, for `create_graph`.
            linear(grad_output, weight.t(), None) if needs_input_grad else None,
            linear(grad_output.t(), inputs.t(), None) if needs_weight_grad else None,
            grad_output.sum(0) if needs_bias_grad else None,
        )
