"""Model components shared by the builders.

Standalone scripts copy this source, so it uses only `DetectorSpec` from semidet.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torchvision
from torch import nn
from torchvision.models.detection import ssdlite
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.resnet import BasicBlock
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d, MultiScaleRoIAlign
from torchvision.ops.poolers import LevelMapper

from semidet.modeling.spec import DetectorSpec

TINY_STAGE_CHANNELS = (32, 48, 64, 96)


def get_transform_kwargs(spec: DetectorSpec) -> dict[str, Any]:
    sizes = {"min_size": spec.min_size, "max_size": spec.max_size, "fixed_size": spec.fixed_size}
    return sizes | {"image_mean": list(spec.mean), "image_std": list(spec.std)}


def get_one_stage_kwargs(spec: DetectorSpec) -> dict[str, Any]:
    return {
        "score_thresh": spec.score_floor,
        "topk_candidates": spec.test_candidates,
        "detections_per_img": spec.max_detections,
    } | omit_unset(nms_thresh=spec.nms_iou)


def omit_unset(**kwargs: Any) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if value is not None}


def build_anchor_generator(spec: DetectorSpec) -> AnchorGenerator:
    return AnchorGenerator(spec.anchor_sizes, (spec.anchor_ratios,) * len(spec.anchor_sizes))


def set_pooler_scales(spec: DetectorSpec, pooler: MultiScaleRoIAlign) -> MultiScaleRoIAlign:
    """Set the scales explicitly. torchvision infers them from the first image, wrongly if it is thin."""
    stages = spec.stages[: spec.pooled_level_count]
    pooler.scales = [0.5 ** (stage + 1) for stage in stages]
    pooler.map_levels = LevelMapper(stages[0] + 1, stages[-1] + 1)
    return pooler


def build_resnet_backbone(spec: DetectorSpec) -> BackboneWithFPN:
    body = torchvision.models.get_model(spec.backbone, weights=None, norm_layer=_get_norm_layer(spec))
    return _add_fpn(spec, body, tuple(body.fc.in_features // divisor for divisor in (8, 4, 2, 1)))


def build_tiny_backbone(spec: DetectorSpec) -> BackboneWithFPN:
    build_downsample = partial(Conv2dNormActivation, stride=2, norm_layer=_get_norm_layer(spec))
    layers = OrderedDict(stem=build_downsample(3, 16), layer1=build_downsample(16, TINY_STAGE_CHANNELS[0]))
    for stage in (2, 3, 4):
        in_channels, out_channels = TINY_STAGE_CHANNELS[stage - 2 : stage]
        layers[f"layer{stage}"] = nn.Sequential(
            build_downsample(in_channels, out_channels),
            BasicBlock(out_channels, out_channels, norm_layer=_get_norm_layer(spec)),
        )
    return _add_fpn(spec, nn.Sequential(layers), TINY_STAGE_CHANNELS)


def build_torchvision_detector(spec: DetectorSpec, kwargs: dict[str, Any]) -> nn.Module:
    """Call torchvision's builder, then freeze BatchNorm, which it does only for pretrained weights."""
    detector = torchvision.models.get_model(
        spec.stock, weights=None, weights_backbone=None, num_classes=spec.num_classes + 1, **kwargs
    )
    if spec.has_full_tail:
        _replace_reduced_tail(spec, detector)
    for name, module in list(detector.named_modules()):
        if isinstance(module, nn.BatchNorm2d) and spec.norm == "frozen":
            detector.set_submodule(name, FrozenBatchNorm2d(module.num_features, spec.norm_eps))
        elif isinstance(module, MultiScaleRoIAlign):
            set_pooler_scales(spec, module)
    return detector


def _replace_reduced_tail(spec: DetectorSpec, detector: Any) -> None:
    """Give SSDlite the layers that its builder creates only along with a download of ImageNet weights."""
    norm_layer = partial(nn.BatchNorm2d, eps=0.001, momentum=0.03)
    body = torchvision.models.mobilenet_v3_large(norm_layer=norm_layer)
    detector.backbone = ssdlite._mobilenet_extractor(body, trainable_layers=6, norm_layer=norm_layer)
    channels = ssdlite.det_utils.retrieve_out_channels(detector.backbone, detector.transform.fixed_size)
    anchor_counts = detector.anchor_generator.num_anchors_per_location()
    detector.head = ssdlite.SSDLiteHead(channels, anchor_counts, spec.num_classes + 1, norm_layer)


def _get_norm_layer(spec: DetectorSpec) -> Callable[[int], nn.Module]:
    return partial(FrozenBatchNorm2d if spec.norm == "frozen" else nn.BatchNorm2d, eps=spec.norm_eps)


def _add_fpn(spec: DetectorSpec, body: nn.Module, stage_channels: tuple[int, ...]) -> BackboneWithFPN:
    """Add an FPN to `body`, whose children `layer1` to `layer4` output `stage_channels`."""
    return_layers = {f"layer{stage}": str(index) for index, stage in enumerate(spec.stages)}
    return BackboneWithFPN(
        body, return_layers, [stage_channels[stage - 1] for stage in spec.stages], spec.fpn_channels
    )
