"""The model zoo: a preset for each value of the `model` setting."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from semidet.modeling.families.faster_rcnn import prepare_compact_model
from semidet.modeling.families.ssd import share_class_scores

Fields = dict[str, Any]


@dataclass(frozen=True)
class InputSizeRule:
    small_object_size: float  # the side, in pixels, that the 10th percentile of object sizes should reach
    min_side: int  # limits on the side of a square with the input's area
    max_side: int
    max_upscale: float = 2  # upscaling adds no detail, but gives small objects more feature map locations


@dataclass(frozen=True)
class CapacityRequirements:
    """The inputs from which a preset derives its layer widths and proposal limits."""

    is_tiny: bool  # whether the backbone is "tiny"
    rois: int
    max_objects: int  # per image
    max_detections: int


@dataclass(frozen=True)
class ModelPreset:
    spec: Fields  # the fields of `DetectorSpec` that define this model
    get_capacity_fields: Callable[[CapacityRequirements], Fields]  # the data-dependent fields
    input_size_rule: InputSizeRule
    lr: tuple[float, float]  # from pretrained weights, and from random ones
    gb_per_megapixel: float  # GPU memory in training
    settings: Fields  # the defaults of the config's keys
    data_dependent_keys: tuple[str, ...] = ()  # the keys whose defaults follow from the labels instead
    coco_spec: Fields | None = None  # spec overrides for COCO weights; None if it has no such weights
    # Modifies training behavior only, and nothing that is saved.
    prepare_for_training: Callable[[Any], None] | None = None
    has_fixed_input_size: bool = False  # whether every image is resized to one size
    has_1x1_feature_map: bool = False  # so that a live BatchNorm needs more than one image


def _get_faster_rcnn_capacity(requirements: CapacityRequirements) -> Fields:
    proposals = max(requirements.rois * 4 // 3, 2 * requirements.max_objects)
    return {
        "fpn_channels": 32 if requirements.is_tiny else 64,
        "head_width": 128 if requirements.is_tiny else 384,
        "train_proposals": 2 * proposals,
        "train_candidates": 3 * proposals,
        "test_proposals": proposals,
        "test_candidates": 2 * proposals,
    }


def _get_one_stage_capacity(requirements: CapacityRequirements) -> Fields:
    return {"fpn_channels": 64, "head_depth": 2, "test_candidates": 2 * requirements.max_detections}


def _make_capacity_rule(min_candidates: int) -> Callable[[CapacityRequirements], Fields]:
    keys = ("test_proposals", "test_candidates")
    return lambda requirements: dict.fromkeys(keys, max(min_candidates, 2 * requirements.max_detections))


ANCHOR_KEYS = ("stages", "anchor_sizes", "anchor_ratios")
COMPACT = ModelPreset(
    spec={"family": "faster_rcnn", "stock": None},
    get_capacity_fields=_get_faster_rcnn_capacity,
    input_size_rule=InputSizeRule(18, 192, 448, max_upscale=1.25),
    lr=(1.2e-3, 2e-3),
    gb_per_megapixel=0.5,
    settings={"backbone": "resnet18.tv_in1k"},
    data_dependent_keys=(*ANCHOR_KEYS, "rois"),
    prepare_for_training=prepare_compact_model,
)


def _make_compact_preset(family: str, **overrides: Any) -> ModelPreset:
    spec = {"family": family, "stock": None}
    preset = replace(
        COMPACT,
        spec=spec,
        get_capacity_fields=_get_one_stage_capacity,
        data_dependent_keys=ANCHOR_KEYS,
        prepare_for_training=None,
    )
    return replace(preset, **overrides)


# Equal to torchvision's model, but built from components so that its stages and anchors are configurable.
RESNET50_FPN = ModelPreset(
    spec={"family": "faster_rcnn", "stock": None, "fpn_channels": 256, "head_width": 1024},
    get_capacity_fields=_make_capacity_rule(1000),
    input_size_rule=InputSizeRule(32, 512, 1024),
    lr=(2e-4, 2e-4),
    gb_per_megapixel=1.5,
    # The COCO weights were trained with these anchors.
    settings={
        "backbone": "resnet50",
        "stages": (1, 2, 3, 4),
        "anchor_sizes": ((32,), (64,), (128,), (256,), (512,)),
        "anchor_ratios": (0.5, 1.0, 2.0),
        "rois": 512,
    },
    coco_spec={"norm_eps": 0.0},
)


def _make_torchvision_preset(
    name: str, family: str, backbone: str, spec: Fields, **overrides: Any
) -> dict[str, ModelPreset]:
    settings = {"backbone": backbone, **({"rois": 512} if family == "faster_rcnn" else {})}
    preset = replace(
        RESNET50_FPN, spec={"family": family, "stock": name, **spec}, settings=settings, coco_spec={}
    )
    return {name: replace(preset, **overrides)}


MOBILENET = "mobilenet_v3_large"
MOBILENET_SPEC = {"stages": (4, 4)}  # both of its levels have stride 32
SSD_PRESET: Fields = {"get_capacity_fields": _make_capacity_rule(300), "has_fixed_input_size": True}
SSD300 = {"fixed_size": (300, 300), "mean": (0.48235, 0.45882, 0.40784), "std": (1 / 255,) * 3}
SSDLITE320 = {"fixed_size": (320, 320), "mean": (0.5,) * 3, "std": (0.5,) * 3, "norm_eps": 1e-3}
LOW_RES_PRESET: Fields = {
    "get_capacity_fields": _make_capacity_rule(150),
    "input_size_rule": InputSizeRule(32, 320, 448),
}

MODEL_ZOO = {
    "compact": COMPACT,
    "compact_retinanet": _make_compact_preset("retinanet"),
    "compact_fcos": _make_compact_preset("fcos", data_dependent_keys=("stages",)),
    "compact_ssdlite": _make_compact_preset(
        "ssd", prepare_for_training=share_class_scores, has_fixed_input_size=True
    ),
    "fasterrcnn_resnet50_fpn": RESNET50_FPN,
    **_make_torchvision_preset(
        "fasterrcnn_resnet50_fpn_v2", "faster_rcnn", "resnet50", {}, gb_per_megapixel=2.5
    ),
    **_make_torchvision_preset("fasterrcnn_mobilenet_v3_large_fpn", "faster_rcnn", MOBILENET, MOBILENET_SPEC),
    **_make_torchvision_preset(
        "fasterrcnn_mobilenet_v3_large_320_fpn", "faster_rcnn", MOBILENET, MOBILENET_SPEC, **LOW_RES_PRESET
    ),
    **_make_torchvision_preset(
        "retinanet_resnet50_fpn", "retinanet", "resnet50", {}, coco_spec={"norm_eps": 0.0}
    ),
    **_make_torchvision_preset("retinanet_resnet50_fpn_v2", "retinanet", "resnet50", {}),
    **_make_torchvision_preset("fcos_resnet50_fpn", "fcos", "resnet50", {}),
    **_make_torchvision_preset("ssd300_vgg16", "ssd", "vgg16", SSD300, **SSD_PRESET),
    **_make_torchvision_preset(
        "ssdlite320_mobilenet_v3_large", "ssd", MOBILENET, SSDLITE320, **SSD_PRESET, has_1x1_feature_map=True
    ),
}
