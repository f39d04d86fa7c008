"""The optimizer, and the warmup-stable-decay schedule of its learning rate."""

import torch
from torch import nn

from semidet.engine.shampoo import Shampoo
from semidet.modeling.parameter_groups import get_hidden_weights, is_backbone_body_weight
from semidet.utils.device import DeviceConfig

WARMUP_FRACTION = 0.03
DECAY_FRACTION = 0.3
MIN_LR_FACTOR = 0.02


def build_optimizer(
    detector: nn.Module, lr: float, backbone_lr: float, weight_decay: float, device_config: DeviceConfig
) -> torch.optim.Optimizer:
    """Return an optimizer that uses Shampoo for the hidden weights on a CPU, and AdamW otherwise.

    Args:
        lr: The peak learning rate outside the backbone.
        backbone_lr: The peak learning rate of the backbone's body.
        weight_decay: Not applied to biases and normalization parameters.
    """
    # On a GPU, Shampoo's many small kernels might cost more than the rest of the step. That is unmeasured.
    spatial_sizes = get_hidden_weights(detector) if device_config.device.type == "cpu" else {}
    groups: dict[tuple[float, float, int], list[nn.Parameter]] = {}
    for name, parameter in detector.named_parameters():
        if parameter.requires_grad:
            peak_lr = backbone_lr if is_backbone_body_weight(name) else lr
            decay = weight_decay if parameter.ndim > 1 else 0.0
            groups.setdefault((peak_lr, decay, spatial_sizes.get(name, 0)), []).append(parameter)
    is_bf16 = device_config.precision == "bf16"
    parameter_groups = [
        {"params": parameters, "bf16": is_bf16, "peak_lr": peak_lr, "weight_decay": decay, "places": size}
        for (peak_lr, decay, size), parameters in groups.items()
    ]
    return Shampoo(parameter_groups, fused=True)


def set_learning_rate(optimizer: torch.optim.Optimizer, progress: float) -> None:
    """Set each parameter group's learning rate for the completed fraction `progress` of the run."""
    factor = max(MIN_LR_FACTOR, min(progress / WARMUP_FRACTION, 1.0, (1 - progress) / DECAY_FRACTION))
    for group in optimizer.param_groups:
        group["lr"] = factor * group["peak_lr"]
