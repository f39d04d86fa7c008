"""The settings that `start_from` and `teacher` imply."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from semidet.config.build_detector import build_detector_spec, get_settings_from_spec
from semidet.config.model_defaults import resolve_model_settings
from semidet.config.sections import ModelSettings
from semidet.config.train_config import TrainConfig
from semidet.data import Records
from semidet.deploy import is_external_weights_file, read_header
from semidet.errors import UserError
from semidet.modeling import DetectorSpec, build_detector, weights
from semidet.modeling.model_zoo import MODEL_ZOO
from semidet.utils.device import DeviceConfig

# The Jaccard index of two state dicts. Class layers differ, and torchvision has renamed a few tensors.
MIN_STATE_DICT_SIMILARITY = 0.8


def apply_warm_start(config: TrainConfig, labeled: Records, device_config: DeviceConfig) -> ModelSettings:
    """Return the model settings of `config`, with the architecture and weights that `start_from` dictates.

    Raises:
        UserError: If `config` asks for a different architecture than the saved model has.
    """
    if not config.start_from:
        return config
    path = Path(config.start_from)
    if not is_external_weights_file(path):
        return config.model_copy(update=_get_saved_architecture(read_header(path).spec, config, labeled))
    state_dict = weights.read_state_dict(path, "start_from")
    name = config.model or _identify_torchvision_model(state_dict, config, labeled, device_config)
    return config.model_copy(update={"model": name, "weights": config.start_from})


def inherit_class_settings[Schema: TrainConfig](config: Schema) -> Schema:
    """Return `config` with `class_map` and `ignore_classes` defaulting to those of `start_from`."""
    if not config.start_from or is_external_weights_file(path := Path(config.start_from)):
        return config
    return config.inherit_class_mapping(read_header(path).classes.mapping)


def resolve_burn_in_fraction(
    config: TrainConfig, labeled: Records, tile_size: int | str | None = None
) -> float:
    """Return `burn_in_share`, which defaults to 0 if the teacher is usable from the first step.

    Args:
        tile_size: The resolved setting, if it is known. With another tiling than its own, the `start_from`
            model sees objects at an unfamiliar scale.
    """
    if "burn_in_share" in config.model_fields_set:
        return config.burn_in_share
    # With a fixed decay, the EMA needs the burn-in to forget the random initialization.
    is_teacher_ready = bool(config.teacher) and config.ema_decay is None
    if config.start_from and not is_external_weights_file(path := Path(config.start_from)):
        header = read_header(path)
        has_same_scale = tile_size in (None, _get_tile_size(header.spec))
        is_teacher_ready |= has_same_scale and set(labeled.classes.names) <= set(header.classes.names)
    return 0.0 if is_teacher_ready else config.burn_in_share


def _get_saved_architecture(spec: DetectorSpec, config: TrainConfig, labeled: Records) -> dict[str, Any]:
    settings = get_settings_from_spec(spec, labeled)
    if config.image_size and not spec.fixed_size:
        settings["image_size"] = config.image_size
    for key, saved_value in settings.items():
        requested_value = getattr(config, key)
        # A timm tag only names the weights that initialized the backbone.
        if requested_value is not None and _strip_tag(requested_value) != _strip_tag(saved_value):
            raise UserError(
                f"{key}={requested_value} conflicts with `start_from` {config.start_from}, which has "
                f"{key}={saved_value}. Omit it, or pass that model as `teacher` to train another "
                "architecture."
            )
    if spec.tiling:
        if config.tile_size in (None, "auto"):
            settings["tile_size"] = _get_tile_size(spec)
        if config.tile_overlap is None:
            settings["tile_overlap"] = spec.tiling.overlap
    # This value loads nothing, but the learning rates and frozen stages follow the original initialization.
    pretrained_source = "pretrained" if config.weights == "random" else config.weights
    return settings | {"weights": "random" if spec.norm == "live" else pretrained_source}


def _get_tile_size(spec: DetectorSpec) -> int | str:
    return max(spec.tiling.tile_size) if spec.tiling else "none"


def _strip_tag(value: Any) -> Any:
    return value.partition(".")[0] if isinstance(value, str) else value


def _identify_torchvision_model(
    state_dict: dict[str, Tensor], config: TrainConfig, labeled: Records, device_config: DeviceConfig
) -> str | None:
    """Return the torchvision detector whose tensor names and shapes match `state_dict`, if there is one."""
    file_shapes = _get_named_shapes(state_dict)
    similarities = {}
    for name, preset in MODEL_ZOO.items():
        if preset.coco_spec is None:
            continue
        requested = config.model_copy(update={"model": name, "weights": "file"})
        with suppress(UserError):  # The other settings may rule this model out.
            spec = build_detector_spec(resolve_model_settings(requested, labeled, device_config), labeled)
            with torch.device("meta"):
                model_shapes = _get_named_shapes(build_detector(spec).state_dict())
            similarities[name] = len(model_shapes & file_shapes) / len(model_shapes | file_shapes)
    best_name = max(similarities, key=similarities.__getitem__, default=None)
    return best_name if best_name and similarities[best_name] >= MIN_STATE_DICT_SIMILARITY else None


def _get_named_shapes(state_dict: dict[str, Tensor]) -> set[tuple[str, torch.Size]]:
    return {(name, tensor.shape) for name, tensor in state_dict.items() if tensor.ndim}
