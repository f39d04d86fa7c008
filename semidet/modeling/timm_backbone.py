"""An FPN backbone on any timm model that supports `features_only`."""

import logging
import math
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool

from semidet.errors import UserError
from semidet.modeling.spec import DetectorSpec


class TimmBackbone(nn.Module):
    """Each FPN level reads the feature map with the nearest stride, resized if it differs, as in a ViT."""

    def __init__(self, spec: DetectorSpec) -> None:
        import timm

        super().__init__()
        self.name = spec.backbone
        full_model: Any = timm.create_model(spec.backbone, features_only=True)
        feature_info = full_model.feature_info.info
        self.strides = [2 ** (stage + 1) for stage in spec.stages]
        deepest_first = range(len(feature_info) - 1, -1, -1)
        feature_indices = [
            min(deepest_first, key=lambda index: abs(math.log(feature_info[index]["reduction"] / stride)))
            for stride in self.strides
        ]
        self.timm_kwargs: dict[str, Any] = {
            "features_only": True,
            "out_indices": sorted(set(feature_indices)),
        }
        # Transformers accept only one image size by default.
        if any(hasattr(module, "dynamic_img_size") for module in full_model.modules()):
            self.timm_kwargs |= {"dynamic_img_size": True, "dynamic_img_pad": True}
        elif any(hasattr(module, "strict_img_size") for module in full_model.modules()):
            self.timm_kwargs |= {"strict_img_size": False}
        body: Any = timm.create_model(spec.backbone, **self.timm_kwargs)
        if hasattr(body, "_stage_out_idx"):  # MobileNets and EfficientNets would run their unused blocks too
            del body.blocks[max(body._stage_out_idx) :]
        self.body = timm.layers.freeze_batch_norm_2d(body) if spec.norm == "frozen" else body
        self.level_sources = [
            (self.timm_kwargs["out_indices"].index(index), feature_info[index]["reduction"])
            for index in feature_indices
        ]
        in_channels = [feature_info[index]["num_chs"] for index in feature_indices]
        self.out_channels = spec.fpn_channels
        self.fpn = FeaturePyramidNetwork(in_channels, spec.fpn_channels, LastLevelMaxPool())

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Return the FPN's (B, C, h, w) feature maps by level name, for normalized (B, 3, H, W) `images`."""
        maps = self.body(images)
        levels = {}
        for level_index, (stride, (index, reduction)) in enumerate(
            zip(self.strides, self.level_sources, strict=True)
        ):
            level = maps[index]
            if getattr(self.body, "output_fmt", None) == "NHWC":
                level = level.permute(0, 3, 1, 2)
            if reduction != stride:
                level = nn.functional.interpolate(level, scale_factor=reduction / stride, mode="bilinear")
                level = level[:, :, : images.shape[2] // stride, : images.shape[3] // stride]
            levels[str(level_index)] = level
        return self.fpn(levels)


def get_normalization(name: str) -> dict[str, Any]:
    """Return the input `mean` and `std` of a timm model's pretraining."""
    config = get_pretrained_config(name)
    return {"mean": config.mean, "std": config.std}


def get_pretrained_config(name: str) -> Any:
    """Return timm's `PretrainedCfg` for a model name with an optional tag."""
    import timm

    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        config = None
    if config is None:
        raise UserError(
            f"backbone={name} is not a model and tag that timm {timm.__version__} knows. "
            "See timm.list_models(pretrained=True) for names such as mobilenetv3_large_100.ra_in1k."
        )
    return config


def find_unused_parameters(spec: DetectorSpec) -> list[str]:
    """Return the names of the backbone's parameters on which no FPN level depends.

    Raises:
        UserError: If the backbone cannot produce feature maps for an arbitrary image size.
    """
    try:
        backbone = TimmBackbone(spec).eval()
        maps = backbone(torch.zeros(1, 3, 128, 192))
    except Exception as error:  # timm's models raise many exception types, including AssertionError.
        raise UserError(
            f"backbone={spec.backbone} gives no feature maps for images of any size "
            f"({type(error).__name__}: {error!s:.100}). Choose another, such as convnext_tiny.fb_in1k."
        ) from error
    torch.stack([level.sum() for level in maps.values()]).sum().backward()
    return [name for name, weight in backbone.named_parameters() if weight.grad is None]


def convert_classifier_weights(backbone: TimmBackbone, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert a timm classifier's `state_dict` to the keys of `backbone.body`."""
    import timm

    log = logging.getLogger("timm.models._builder")
    was_disabled = log.disabled
    log.disabled = True  # it reports the classifier's layers as unexpected keys
    try:
        with torch.random.fork_rng(devices=[]):
            initial_state = timm.create_model(backbone.name, **backbone.timm_kwargs).state_dict()
        overlay = {"state_dict": dict(state_dict), "custom_load": False}
        loaded_state = timm.create_model(
            backbone.name, True, pretrained_cfg_overlay=overlay, **backbone.timm_kwargs
        ).state_dict()
    finally:
        log.disabled = was_disabled
    # timm silently skips missing keys. Those weights still equal their random initialization.
    skipped_keys = {
        key
        for key, initial in initial_state.items()
        if initial.ndim > 1 and torch.equal(initial, loaded_state[key])
    }
    return {key: loaded_state[key] for key in backbone.body.state_dict() if key not in skipped_keys}
