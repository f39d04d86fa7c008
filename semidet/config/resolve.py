"""`resolve_config`: from the user's `TrainConfig` to the `ResolvedConfig` that a run trains with."""

from typing import Literal

import numpy as np

from semidet.config.hflip import resolve_unflipped_classes
from semidet.config.model_defaults import ResolvedModelSettings, resolve_model_settings
from semidet.config.positional_classes import resolve_position_settings
from semidet.config.resolution import build_tiler, resolve_resolution
from semidet.config.rot90 import select_rot90_probability
from semidet.config.train_config import TrainConfig
from semidet.config.warm_start import apply_warm_start, resolve_burn_in_fraction
from semidet.data import Records
from semidet.engine.launch import resolve_world_size
from semidet.modeling.model_zoo import MODEL_ZOO
from semidet.utils.device import DeviceConfig
from semidet.utils.events import log_event

PRETRAINED_BACKBONE_LR_FACTOR = 0.25
MIN_BATCH_SIZE = 2
MAX_GPU_BATCH_SIZE = 16
SMALL_INPUT_BATCH_SIZE = 4
SMALL_INPUT_MEGAPIXELS = 0.12
GPU_MEMORY_FRACTION = 0.6
BASE_GB_PER_IMAGE = 0.1


class ResolvedConfig(ResolvedModelSettings, TrainConfig):
    """A config in which every setting that depends on the data or the device has a value.

    A setting stays None only where None is a choice of its own: an absent input, the unused one of `minutes`
    and `steps`, a key that the architecture lacks, or a value that adapts during training (`threshold`,
    `min_score`, `soft_targets`, `ema_decay`, `looks` and `look_images`).
    """

    unflipped: tuple[str, ...]
    offline_labeler: Literal["auto", "none"] = "none"  # A version 1 config.yaml lacks this key too.
    second_opinion: str
    turn: float
    keep_positions: bool = False  # The config.yaml of a format version 1 run lacks this key.
    devices: int
    batch_size: int
    lr: float
    backbone_lr: float


def resolve_config(config: TrainConfig, labeled: Records, device_config: DeviceConfig) -> ResolvedConfig:
    """Derive the settings that `config` leaves as None, so that the result reruns identically anywhere.

    Args:
        config: The user's settings, which take precedence over every derived value.
        labeled: The training split. Validation labels must not influence the settings.
        device_config: The device that the run trains on.

    Raises:
        UserError: If a setting contradicts `start_from`, the classes or the available devices.
    """
    requested_model = apply_warm_start(config, labeled, device_config)
    is_pretrained = requested_model.weights == "pretrained"
    is_random_init = requested_model.weights == "random"
    # A run that downloads no backbone downloads no crop encoder either, unless the user asks for it.
    encoder_source = config.second_opinion or ("pretrained" if is_pretrained else "none")

    # Augmentation must not change an object's class. Rotation is only considered where any flip is safe.
    geometry = resolve_position_settings(config, labeled)
    can_flip = geometry.get("flip", config.flip)
    resolution = resolve_resolution(requested_model, labeled, device_config)
    tiles = build_tiler(resolution, labeled).cut_grid(labeled)
    unflipped = resolve_unflipped_classes(config.unflipped, tiles, can_flip=can_flip)
    rot90_probability = geometry.get("turn", config.turn)
    if rot90_probability is None:
        can_rotate = can_flip and not unflipped
        rot90_probability = select_rot90_probability(tiles, encoder_source) if can_rotate else 0.0

    model = resolve_model_settings(requested_model, labeled, device_config, uses_rot90=rot90_probability > 0)
    lr = config.lr or MODEL_ZOO[model.model].lr[is_random_init]
    backbone_lr = config.backbone_lr
    if backbone_lr is None:
        backbone_lr = lr if is_random_init else lr * PRETRAINED_BACKBONE_LR_FACTOR

    derived = {
        "unflipped": unflipped,
        "turn": rot90_probability,
        "offline_labeler": _resolve_offline_labeler(config, is_pretrained or encoder_source != "none"),
        "second_opinion": encoder_source,
        "burn_in_share": resolve_burn_in_fraction(config, labeled, model.tile_size),
        "batch_size": config.batch_size or _select_batch_size(model, device_config),
        "lr": lr,
        "backbone_lr": backbone_lr,
        "device": device_config.device.type,
        "devices": resolve_world_size(config.devices, device_config),
        "precision": device_config.precision,
    }
    return ResolvedConfig.model_validate(dict(config) | dict(model) | geometry | derived)


def _resolve_offline_labeler(config: TrainConfig, has_foundation_models: bool) -> str:
    """Fixed teachers fill the store themselves, and `target_precision` calibrates the EMA teacher alone."""
    if config.teacher:
        reason = "`teacher` labels the unlabeled images"
    elif config.target_precision is not None:
        reason = "`target_precision` calibrates the EMA teacher alone"
    elif not has_foundation_models:
        reason = "neither `weights` nor `second_opinion` allows a pretrained model"
    else:
        return config.offline_labeler or "auto"
    if config.offline_labeler == "auto":
        log_event(f"offline_labeler=auto has no effect, because {reason}.")
    return "none"


def _select_batch_size(model: ResolvedModelSettings, device_config: DeviceConfig) -> int:
    """Return the images per step. A CPU gains nothing from a large batch, and a GPU takes what fits."""
    width, height = model.image_size
    megapixels = width * height / 1e6
    if device_config.memory_gb is None:
        return SMALL_INPUT_BATCH_SIZE if megapixels < SMALL_INPUT_MEGAPIXELS else MIN_BATCH_SIZE
    gb_per_image = BASE_GB_PER_IMAGE + megapixels * MODEL_ZOO[model.model].gb_per_megapixel
    capacity = GPU_MEMORY_FRACTION * device_config.memory_gb / gb_per_image
    return int(np.clip(capacity, MIN_BATCH_SIZE, MAX_GPU_BATCH_SIZE))
