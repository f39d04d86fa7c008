"""Read a `DetectorSpec` from a detector that semidet did not build."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

from semidet.errors import UserError
from semidet.modeling.adapter import DetectorAdapter
from semidet.modeling.families import FAMILIES
from semidet.modeling.model_zoo import MODEL_ZOO
from semidet.modeling.spec import DetectorSpec
from semidet.modeling.timm_backbone import TimmBackbone

# The names that torchvision's `resnet_fpn_backbone` accepts.
RESNET_NAMES = (
    *("resnet18", "resnet50", "resnet34", "resnet101", "resnet152"),
    *("resnext50_32x4d", "resnext101_32x8d", "resnext101_64x4d", "wide_resnet50_2", "wide_resnet101_2"),
)
STAGE_NAMES = ("layer1", "layer2", "layer3", "layer4")
SSDLITE_NAME = "ssdlite320_mobilenet_v3_large"


def read_inference_spec(adapter: DetectorAdapter, num_classes: int) -> DetectorSpec:
    """Return the detector's preprocessing, thresholds and limits. The other fields have their defaults.

    Raises:
        UserError: If the detector does not take RGB images.
    """
    transform = adapter.detector.transform
    if (channel_count := len(transform.image_mean)) != 3:
        raise UserError(
            f"detector.transform normalizes {channel_count} channels, but semidet reads images as RGB. "
            "Build the detector for 3 channels."
        )
    min_size, max_size = adapter.image_size
    return DetectorSpec(
        num_classes=num_classes,
        family=next(name for name, family in FAMILIES.items() if isinstance(adapter, family.ADAPTER)),
        min_size=min_size,
        max_size=max_size,
        fixed_size=adapter.fixed_size,
        mean=transform.image_mean,
        std=transform.image_std,
        **adapter.get_settings(),
    )


def read_norm_fields(detector: nn.Module) -> dict[str, Any]:
    """Return `norm` and `norm_eps`. A mix of frozen and live BatchNorm counts as frozen."""
    norm_types = (FrozenBatchNorm2d, nn.BatchNorm2d, nn.SyncBatchNorm)
    norms = [module for module in detector.modules() if isinstance(module, norm_types)]
    if not norms:
        return {"norm": "frozen"}
    is_frozen = any(isinstance(norm, FrozenBatchNorm2d) for norm in norms)
    return {"norm": "frozen" if is_frozen else "live", "norm_eps": norms[0].eps}


def iterate_architectures(detector: Any, family: str) -> Iterator[dict[str, Any]]:
    """Yield the `DetectorSpec` fields of each architecture that `detector` may have, likeliest first."""
    backbone = detector.backbone
    if isinstance(backbone, TimmBackbone):
        stages = tuple(stride.bit_length() - 2 for stride in backbone.strides)
        yield _read_component_fields(detector, stages) | {"backbone": backbone.name}
        return
    for name, preset in MODEL_ZOO.items():
        if preset.spec["stock"] and preset.spec["family"] == family:
            fields = {key: value for key, value in preset.spec.items() if key in ("stock", "stages")}
            fields["backbone"] = preset.settings["backbone"]
            yield fields
            if name == SSDLITE_NAME:
                yield fields | {"has_full_tail": True}
    return_layers = getattr(getattr(backbone, "body", None), "return_layers", ())
    stages = tuple(stage for stage, name in enumerate(STAGE_NAMES, 1) if name in return_layers)
    if stages:
        fields = _read_component_fields(detector, stages)
        yield fields | {"backbone": "tiny"}
        yield from (fields | {"backbone": name, "has_torchvision_backbone": True} for name in RESNET_NAMES)


def _read_component_fields(detector: Any, stages: tuple[int, ...]) -> dict[str, Any]:
    """Return the arguments of a family's `build_model`. Those of a custom module keep their defaults."""
    fields: dict[str, Any] = {"stock": None, "stages": stages, "fpn_channels": detector.backbone.out_channels}
    for name, module in detector.named_modules():
        if isinstance(module, AnchorGenerator):
            fields |= {"anchor_sizes": module.sizes, "anchor_ratios": module.aspect_ratios[0]}
        elif isinstance(module, MultiScaleRoIAlign):
            level_count = sum(str(level) in module.featmap_names for level in range(len(stages)))
            fields["pooled_level_count"] = level_count or None
        elif name == "roi_heads.box_head.fc7" and isinstance(module, nn.Linear):
            fields["head_width"] = module.out_features
        elif name == "head.classification_head.conv":
            fields["head_depth"] = sum(isinstance(layer, nn.Conv2d) for layer in module.modules())
    return fields
