"""The offline labeler's real model classes, with tiny configurations and seeded random weights."""

from functools import cache

import torch
from timm.models import create_model

from semidet.config import build_foundation_models, resolve
from semidet.modeling import box_refiner, coco_proposer, crop_encoder
from semidet.modeling.frozen import FrozenModel
from semidet.teachers.offline import calibration_split, part_selection
from semidet.teachers.offline.foundation_models import (
    CachedBoxRefiner,
    CachedCocoProposer,
    CachedCropEncoder,
    FoundationModels,
)

QUERY_COUNT = 6


class TinyCropEncoder(crop_encoder.CropEncoder):
    def __init__(self):
        network = create_model(
            crop_encoder.MODEL_NAME,
            img_size=crop_encoder.CROP_SIZE,
            patch_size=crop_encoder.CROP_SIZE // crop_encoder.POOLED_GRID_SIZE,
            embed_dim=12,
            depth=crop_encoder.LAYOUT_BLOCK_INDEX + 2,
            num_heads=1,
            mlp_ratio=1,
        )
        FrozenModel.__init__(self, network)


@torch.random.fork_rng(devices=[])
def build_tiny_crop_encoder():
    torch.default_generator.manual_seed(0)
    return TinyCropEncoder()


@torch.random.fork_rng(devices=[])
def build_tiny_coco_proposer():
    from transformers import DetrConfig, DetrForObjectDetection

    torch.default_generator.manual_seed(0)
    backbone_config = {
        "model_type": "resnet",
        "embedding_size": 4,
        "hidden_sizes": [4] * 4,
        "depths": [1] * 4,
        "layer_type": "basic",
    }
    layer_sizes = {
        f"{stack}_{name}": size
        for stack in ("encoder", "decoder")
        for name, size in {"layers": 1, "ffn_dim": 8, "attention_heads": 1}.items()
    }
    # With the default `init_std`, all queries would give the same box.
    config = DetrConfig(
        backbone_config=backbone_config, num_queries=QUERY_COUNT, d_model=8, init_std=0.5, **layer_sizes
    )
    return coco_proposer.CocoProposer(DetrForObjectDetection(config))


@torch.random.fork_rng(devices=[])
def build_tiny_box_refiner():
    from transformers import Sam2Config, Sam2Model

    torch.default_generator.manual_seed(0)
    channel_counts = [2, 4, 8, 16]
    hidden_size = 16
    backbone_config = {
        "model_type": "sam2_hiera_det_model",
        "hidden_size": channel_counts[0],
        "embed_dim_per_stage": channel_counts,
        "blocks_per_stage": [1] * 4,
        "num_attention_heads_per_stage": [1] * 4,
        "global_attention_blocks": [],
        "mlp_ratio": 1.0,
    }
    config = Sam2Config(
        vision_config={
            "backbone_config": backbone_config,
            "backbone_channel_list": channel_counts[::-1],
            "fpn_hidden_size": hidden_size,
        },
        prompt_encoder_config={"hidden_size": hidden_size, "mask_input_channels": 4},
        mask_decoder_config={
            "hidden_size": hidden_size,
            "mlp_dim": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "iou_head_hidden_dim": 8,
        },
    )
    box_refiner.configure_for_mosaics(config)
    return box_refiner.BoxRefiner(Sam2Model(config))


@cache
def get_tiny_foundation_models():
    return FoundationModels(
        CachedCropEncoder(build_tiny_crop_encoder()),
        CachedCocoProposer(build_tiny_coco_proposer()),
        CachedBoxRefiner(build_tiny_box_refiner()),
    )


def use_tiny_foundation_models(monkeypatch, models=None):
    """Make `build_foundation_models` return `models`, by default the tiny ones, whatever its arguments.

    A run also needs `offline_labeler="auto"` and about 24 labeled images, to hold out 5 with boxes.
    """
    models = models or get_tiny_foundation_models()
    monkeypatch.setattr(build_foundation_models, "FoundationModels", lambda *_: models)
    monkeypatch.setattr(build_foundation_models, "load_crop_encoder", lambda *_: None)
    monkeypatch.setattr(build_foundation_models, "_load_hub_model", lambda *_: None)
    return models


def enable_offline_labeler(monkeypatch, models=None):
    """Make a run with random weights and 12 labeled images select every part of the offline labeler."""
    use_tiny_foundation_models(monkeypatch, models)
    resolve_labeler = resolve._resolve_offline_labeler
    monkeypatch.setattr(resolve, "_resolve_offline_labeler", lambda config, _: resolve_labeler(config, True))
    monkeypatch.setattr(calibration_split, "MIN_CALIBRATION_IMAGES", 2)
    monkeypatch.setattr(part_selection, "MIN_AP_GAINS", dict.fromkeys(part_selection.MIN_AP_GAINS, -1))
