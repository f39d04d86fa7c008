"""Build the detector that a resolved config describes, and load its initial weights."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import ValidationError
from torch import nn

from semidet.config.model_defaults import ResolvedModelSettings
from semidet.config.resolution import build_tiler
from semidet.config.sections import ModelSettings
from semidet.data import Records
from semidet.deploy import SavedModel, is_external_weights_file
from semidet.engine.model_loading import load_run_model
from semidet.errors import UserError
from semidet.evaluation import get_max_detections
from semidet.inference.evaluator import count_max_objects
from semidet.modeling import DetectorSpec, build_detector, timm_backbone, weights
from semidet.modeling.build import freeze_stages
from semidet.modeling.model_zoo import ANCHOR_KEYS, MODEL_ZOO, CapacityRequirements, ModelPreset
from semidet.modeling.spec import BUILTIN_BACKBONES
from semidet.structures.records import Classes
from semidet.utils.events import log_event
from semidet.utils.text import format_names

if TYPE_CHECKING:
    from semidet.config.resolve import ResolvedConfig

# torchvision's default of 0.05 truncates the precision-recall curve, which costs about 1 AP.
SCORE_THRESHOLD = 0.001
# The settings that are copied into `DetectorSpec` unchanged, for the models that have them.
SPEC_KEYS = (*ANCHOR_KEYS, "rois")


def build_initial_model(
    config: ResolvedConfig, labeled: Records, resumed_spec: DetectorSpec | None = None
) -> SavedModel:
    """Build the detector and load its initial weights.

    Args:
        resumed_spec: The spec that a resumed run began with, whose normalization constants are kept.

    Raises:
        UserError: If the settings do not apply to `config.model`, or the weights cannot be loaded.
    """
    if MODEL_ZOO[config.model].has_1x1_feature_map and config.weights == "random" and config.batch_size == 1:
        raise UserError(
            f"batch_size=1 is too small for BatchNorm in model={config.model} from random weights. "
            "Set batch_size=2 or more."
        )
    parent = None
    if config.start_from and not is_external_weights_file(Path(config.start_from)):
        parent = load_run_model(Path(config.start_from))
    has_weights_file = not parent and config.weights not in ("pretrained", "random")
    file_state_dict = weights.read_state_dict(Path(config.weights)) if has_weights_file else {}
    if parent:
        spec = _adapt_parent_spec(parent.spec, config, labeled)
    else:
        spec = build_detector_spec(config, labeled, weights.is_coco_detector(file_state_dict))
    if resumed_spec:
        spec = spec.model_copy(update=resumed_spec.model_dump(include={"mean", "std", "norm_eps"}))
    unused_parameters = timm_backbone.find_unused_parameters(spec) if spec.uses_timm else []

    detector = build_detector(spec)
    if parent:
        _transfer_parent_weights(parent, detector, labeled.classes, str(config.start_from))
    elif config.weights == "pretrained":
        name = config.model if _starts_from_coco(config) else config.backbone
        weights.load_pretrained(detector, weights.download_weights(name), repr(name))
    elif has_weights_file:
        weights.load_pretrained(detector, file_state_dict, config.weights)
    # DDP would otherwise wait for gradients that these parameters never get.
    for name in unused_parameters:
        detector.backbone.get_parameter(name).requires_grad_(False)
    make_trainable(detector, config)
    return SavedModel(detector, spec, labeled.classes)


def make_trainable(detector: nn.Module, config: ResolvedModelSettings) -> None:
    """Freeze stages and apply the preset's training-only changes, neither of which a model file stores."""
    freeze_stages(detector, config.frozen_stages)
    if prepare_for_training := MODEL_ZOO[config.model].prepare_for_training:
        prepare_for_training(detector)


def get_settings_from_spec(spec: DetectorSpec, labeled: Records) -> dict[str, Any]:
    """Return the settings that rebuild `spec`. `image_size` is oriented like a tile or the median image."""
    matching_names = [
        name for name, preset in MODEL_ZOO.items() if preset.spec.items() <= spec.model_dump().items()
    ]
    name = spec.stock or max(matching_names, key=lambda name: len(MODEL_ZOO[name].spec))
    widths, heights = spec.tiling.tile_size if spec.tiling else labeled.sizes.T
    is_landscape = np.median(widths / heights) >= 1
    oriented_size = (spec.max_size, spec.min_size) if is_landscape else (spec.min_size, spec.max_size)
    spec_settings = {key: getattr(spec, key) for key in SPEC_KEYS if _has_setting(MODEL_ZOO[name], key)}
    try:
        ModelSettings.model_validate(spec_settings)
    except ValidationError:  # A user's detector may skip a stage, or have fractional anchor sizes.
        spec_settings = {}
    return {
        "model": name,
        "backbone": spec.backbone,
        "image_size": spec.fixed_size or oriented_size,
        **spec_settings,
    }


def build_detector_spec(
    config: ResolvedModelSettings, labeled: Records, is_coco_file: bool = False
) -> DetectorSpec:
    """Return the architecture for `config`, with capacities that fit the most crowded labeled image or tile.

    Args:
        is_coco_file: Whether `config.weights` names a file of torchvision's COCO weights.
    """
    _validate_model_settings(config)
    preset = MODEL_ZOO[config.model]
    tiling = build_tiler(config, labeled).tiling
    max_objects = count_max_objects(labeled, tiling)
    requirements = CapacityRequirements(
        config.backbone == "tiny", config.rois or 0, max_objects, get_max_detections(max_objects)
    )
    coco_fields = preset.coco_spec if is_coco_file or _starts_from_coco(config) else None
    return DetectorSpec.model_validate(
        {
            "num_classes": len(labeled.classes),
            "norm": "live" if config.weights == "random" else "frozen",
            "min_size": min(config.image_size),
            "max_size": max(config.image_size),
            "fixed_size": config.image_size if preset.has_fixed_input_size else None,
            "tiling": tiling,
            "training_image_size": _get_largest_size(labeled),
            "intensity": labeled.intensity,
            "score_floor": SCORE_THRESHOLD,
            "max_detections": requirements.max_detections,
            **_get_backbone_fields(config),
            **{key: getattr(config, key) for key in SPEC_KEYS if _has_setting(preset, key)},
            **preset.get_capacity_fields(requirements),
            **preset.spec,
            **(coco_fields or {}),
        }
    )


def _adapt_parent_spec(spec: DetectorSpec, config: ResolvedModelSettings, labeled: Records) -> DetectorSpec:
    """Update the classes and the resolution. Anchors and layer widths stay, since the weights need them."""
    _validate_model_settings(config)
    tiling = build_tiler(config, labeled).tiling
    spec = spec.model_copy(
        update={
            "num_classes": len(labeled.classes),
            "intensity": labeled.intensity,
            "score_floor": SCORE_THRESHOLD,
            "min_size": min(config.image_size),
            "max_size": max(config.image_size),
            "tiling": tiling,
            "training_image_size": _get_largest_size(labeled),
        }
    )
    return spec.with_max_detections(get_max_detections(count_max_objects(labeled, tiling)))


def _get_largest_size(labeled: Records) -> tuple[int, int]:
    width, height = labeled.sizes[labeled.sizes.prod(1).argmax()].tolist()
    return width, height


def _transfer_parent_weights(parent: SavedModel, detector: nn.Module, classes: Classes, source: str) -> None:
    """Copy the parent's weights into `detector`, matching the class layers by class name."""
    parent_labels = {name: label for label, name in enumerate(parent.classes.names, 1)}
    label_map = {
        parent_labels[name]: label for label, name in enumerate(classes.names, 1) if name in parent_labels
    }
    weights.transfer_weights(detector, parent.detector.state_dict(), label_map, source)
    if new_classes := [name for name in classes.names if name not in parent_labels]:
        log_event(f"These classes are new to the model: {format_names(new_classes)}.")


def _starts_from_coco(config: ResolvedModelSettings) -> bool:
    """Return whether to download COCO weights. A timm tag on `backbone` selects ImageNet weights instead."""
    has_coco_weights = MODEL_ZOO[config.model].coco_spec is not None
    return has_coco_weights and config.weights == "pretrained" and "." not in config.backbone


def _has_setting(preset: ModelPreset, key: str) -> bool:
    return key in preset.data_dependent_keys or key in preset.settings


def _get_backbone_fields(config: ResolvedModelSettings) -> dict[str, Any]:
    """Return the `DetectorSpec` fields for the backbone: its name, and for timm's its input normalization."""
    preset = MODEL_ZOO[config.model]
    name, _, tag = config.backbone.partition(".")
    is_builtin = name in BUILTIN_BACKBONES
    if preset.coco_spec is not None:
        if name != preset.settings["backbone"] or (tag and not is_builtin):
            raise UserError(
                f"backbone={config.backbone} conflicts with model={config.model}, which is built on "
                f"{preset.settings['backbone']}. Omit it, or choose a compact model."
            )
        return {"backbone": name, **(timm_backbone.get_normalization(config.backbone) if tag else {})}
    fields: dict[str, Any] = {"backbone": name if is_builtin else config.backbone}
    if tag or not is_builtin:
        fields |= timm_backbone.get_normalization(config.backbone)
    if config.weights == "pretrained" and not tag:
        raise UserError(
            f"backbone={name} names no pretrained weights. "
            "Add a timm tag, as in resnet50.a1_in1k, or set weights=FILE or weights=random."
        )
    return fields


def _validate_model_settings(config: ResolvedModelSettings) -> None:
    preset = MODEL_ZOO[config.model]
    for key in SPEC_KEYS:
        if (value := getattr(config, key)) is not None and not _has_setting(preset, key):
            raise UserError(f"{key}={value} does not apply to model={config.model}. Omit it.")
    if (fixed_size := preset.spec.get("fixed_size", config.image_size)) != config.image_size:
        raise UserError(
            f"image_size={config.image_size} does not apply to model={config.model}, whose input size is "
            f"{fixed_size}. Omit it, or set model=compact_ssdlite."
        )
    if config.anchor_sizes is None:
        return
    level_count = len(config.stages or ()) + 1
    anchor_counts = [len(sizes) for sizes in config.anchor_sizes]
    if len(anchor_counts) != level_count or len(set(anchor_counts)) != 1 or 0 in anchor_counts:
        raise UserError(
            f"anchor_sizes={config.anchor_sizes} does not fit stages={config.stages}. Give {level_count} "
            "lists of equal length: one for each stage, and one for the level above them."
        )
