"""Noisy Student's model noise, as hooks, so that the modules and their state dict stay torchvision's."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torchvision import ops
from torchvision.models.mobilenetv3 import InvertedResidual
from torchvision.models.resnet import BasicBlock, Bottleneck

from semidet.modeling.families import build_adapter

# The last layer of each block type's residual branch.
RESIDUAL_OUTPUT_LAYERS = {BasicBlock: "bn2", Bottleneck: "bn3", InvertedResidual: "block"}
TIMM_DROP_PATH_NAMES = ("drop_path", "drop_path1", "drop_path2")


def add_model_noise(detector: Any, dropout: float, stochastic_depth: float) -> None:
    """Add regularization that is active in training mode.

    Args:
        dropout: Dropout probability on the inputs of the classification layers.
        stochastic_depth: Drop probability of the backbone's last trainable residual block. It rises linearly
            with depth.
    """
    for layer, outputs_per_class in build_adapter(detector).class_layers.items():
        if dropout and outputs_per_class == 1:
            layer.register_forward_pre_hook(partial(_apply_dropout, dropout))
    blocks = [
        block
        for block in detector.backbone.modules()
        if stochastic_depth and _supports_stochastic_depth(block)
    ]
    for depth, block in enumerate(blocks, 1):
        probability = stochastic_depth * depth / len(blocks)
        if type(block) in RESIDUAL_OUTPUT_LAYERS:
            getattr(block, RESIDUAL_OUTPUT_LAYERS[type(block)]).register_forward_hook(
                partial(_apply_stochastic_depth, probability)
            )
        for name in TIMM_DROP_PATH_NAMES:
            if hasattr(block, name):
                setattr(block, name, ops.StochasticDepth(probability, "row").train(block.training))


def _supports_stochastic_depth(block: nn.Module) -> bool:
    is_supported = type(block) in RESIDUAL_OUTPUT_LAYERS or any(
        hasattr(block, name) for name in TIMM_DROP_PATH_NAMES
    )
    is_trainable = is_supported and any(parameter.requires_grad for parameter in block.parameters())
    return is_trainable and getattr(block, "use_res_connect", True)


def _apply_dropout(probability: float, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return nn.functional.dropout(inputs[0], probability, layer.training)


def _apply_stochastic_depth(probability: float, layer: nn.Module, _: Any, output: Tensor) -> Tensor:
    return ops.stochastic_depth(output, probability, "row", layer.training)
