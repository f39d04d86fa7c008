"""Construction of a torchvision detector from a `DetectorSpec`, without pretrained weights or downloads."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from semidet.modeling.components import build_resnet_backbone, build_tiny_backbone, build_torchvision_detector
from semidet.modeling.families import FAMILIES, build_adapter
from semidet.modeling.spec import DetectorSpec
from semidet.modeling.timm_backbone import TimmBackbone

DISABLED_CLASS_LOGIT = -20.0  # below every score threshold, yet its gradient is not a denormal
PROBE_IMAGE_SIZE = 320


def get_builders(spec: DetectorSpec) -> tuple[Callable, Callable]:
    """Return two functions such that `first(spec, second(spec))` builds the detector.

    The second builds the backbone, or the keyword arguments of a torchvision builder.
    """
    family = FAMILIES[spec.family]
    if spec.stock:
        return build_torchvision_detector, family.get_constructor_kwargs
    if spec.uses_timm:
        return family.build_model, TimmBackbone
    return family.build_model, build_tiny_backbone if spec.backbone == "tiny" else build_resnet_backbone


def build_detector(spec: DetectorSpec) -> Any:
    """Return the randomly initialized torchvision detector that `spec` describes."""
    build_model, build_argument = get_builders(spec)
    detector = build_model(spec, build_argument(spec))
    disable_label_zero(detector)
    return detector


def disable_label_zero(detector: nn.Module) -> None:
    """Suppress a sigmoid head's output for label 0, which would be returned as an object of no class."""
    adapter = build_adapter(detector)
    if not adapter.has_background_logit and adapter.num_classes:
        for layer in adapter.class_layers:
            layer.get_parameter("bias").detach()[:: adapter.num_classes + 1] = DISABLED_CLASS_LOGIT


def freeze_stages(detector: Any, count: int) -> None:
    """Freeze the backbone's stem and its first `count` stages. A `count` of 0 freezes nothing."""
    if not count:
        return
    body = getattr(detector.backbone, "body", detector.backbone)
    if hasattr(body, "layer1"):
        for name, child in body.named_children():
            child.requires_grad_(False)
            if name == f"layer{count}":
                break
        return
    for layer in _find_layers_up_to_stride(body, stride=2 ** (count + 1)):
        for parameter in layer.parameters(recurse=False):
            parameter.requires_grad_(False)


@torch.no_grad()
def _find_layers_up_to_stride(body: nn.Module, stride: int) -> list[nn.Module]:
    """Trace `body`, and return the layers that run before the first feature map coarser than `stride`."""
    output_heights: dict[nn.Module, int] = {}

    def record_output_height(layer: nn.Module, _: Any, output: Any) -> None:
        is_feature_map = isinstance(output, Tensor) and output.ndim == 4
        output_heights.setdefault(layer, output.shape[2] if is_feature_map else 1)

    parameterized_layers = [layer for layer in body.modules() if list(layer.parameters(recurse=False))]
    hooks = [layer.register_forward_hook(record_output_height) for layer in parameterized_layers]
    was_training = body.training
    body.eval()(torch.zeros(1, 3, PROBE_IMAGE_SIZE, PROBE_IMAGE_SIZE, device=next(body.parameters()).device))
    body.train(was_training)
    for hook in hooks:
        hook.remove()
    # A height of 1 results from global pooling, as in squeeze-and-excitation, and implies no stride.
    return list(
        takewhile(
            lambda layer: not 1 < output_heights[layer] < 0.75 * PROBE_IMAGE_SIZE / stride, output_heights
        )
    )
