import numpy as np
import pytest
import torch

from semidet.config.resolve import ResolvedConfig, resolve_config
from semidet.config.train_config import TrainConfig, load_config
from semidet.data import load_validation_records
from semidet.utils.device import DeviceConfig
from tests.data.box_records import make_box_records

CPU = DeviceConfig(torch.device("cpu"), "float32")
# These defaults are derived from pixels, which the records of `make_records` do not have.
AUGMENTATION = {"keep_positions": False, "unflipped": (), "turn": 0}


def make_records(image_size, box_size, box_count=1):
    return make_box_records([image_size], [np.tile([0, 0, *box_size], (box_count, 1))])


def resolve_settings(labeled, device_config=CPU, **settings):
    return resolve_config(
        load_config(None, {"labeled": "x", **AUGMENTATION, **settings}), labeled, device_config
    )


def test_only_settings_for_which_none_is_a_choice_stay_none(scenes):
    labeled = load_validation_records(scenes["labeled"], scenes["images"])
    config = resolve_config(load_config(None, scenes | {"weights": "random"}), labeled, CPU)
    assert {key for key, value in config if value is None} == {
        *("start_from", "pool_sample", "steps", "target_precision"),
        *("threshold", "min_score", "soft_targets", "ema_decay", "looks", "look_images"),
    }
    assert list(ResolvedConfig.model_fields) == list(TrainConfig.model_fields)
    assert resolve_config(config, labeled, CPU) == config


def test_explicit_zeros_are_not_replaced_by_defaults():
    config = resolve_settings(make_records((640, 480), (60, 60)), backbone_lr=0, frozen_stages=0)
    assert (config.backbone_lr, config.frozen_stages, config.turn) == (0, 0, 0)


def test_small_objects_get_more_pixels_and_smaller_anchors():
    large, small = (
        resolve_settings(make_records((1920, 1080), (side, side)), tile_size="none") for side in (400, 30)
    )
    assert large.image_size[0] < small.image_size[0]
    assert large.anchor_sizes[0] > small.anchor_sizes[0]
    assert small.image_size[0] / small.image_size[1] == pytest.approx(16 / 9, rel=0.1)


def test_crowded_tall_objects_get_tall_anchors_and_more_rois():
    sparse = resolve_settings(make_records((500, 500), (80, 80)))
    crowded = resolve_settings(make_records((500, 500), (20, 80), 40))
    assert (sparse.anchor_ratios[1], crowded.anchor_ratios[1]) == (1, 4)
    assert sparse.rois < crowded.rois


def test_rot90_gives_both_wide_and_tall_anchors():
    config = resolve_settings(make_records((500, 500), (20, 80), 40), turn=0.5)
    assert config.anchor_ratios[::2] == (0.25, 4)


def test_default_model_depends_on_the_device(monkeypatch):
    labeled = make_records((640, 480), (60, 60))
    cuda = DeviceConfig(torch.device("cuda"), "bf16")
    assert resolve_settings(labeled).backbone.startswith("resnet18")
    monkeypatch.setattr(DeviceConfig, "memory_gb", 8)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert resolve_settings(labeled, cuda).model == "fasterrcnn_resnet50_fpn"
    assert resolve_settings(labeled, cuda, model="compact").model == "compact"
