from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import yaml
from torch.nn.functional import adaptive_avg_pool2d

import semidet
from semidet.config import rot90
from semidet.modeling.crop_encoder import LabeledCrops
from tests.support import TINY


def encode_crops(crops):
    """Return spatial features, and semantic features that are mostly color."""
    spatial_features = adaptive_avg_pool2d(crops, 2).flatten(1)
    return spatial_features, torch.cat([spatial_features, 2 * crops.mean((2, 3))], 1)


def make_crops(get_quarter_turns, is_colored=True, count=64):
    """Return crops of four classes with one bright corner, rotated by `get_quarter_turns(index, label)`."""
    labels = torch.arange(count) % 4
    images = 0.05 * torch.rand(count, 4, 8, 8)
    for index, label in enumerate(labels.tolist()):
        images[index, label * is_colored, :4, :4] += 1
        images[index] = images[index].rot90(get_quarter_turns(index, label), (1, 2))
    return LabeledCrops(images, labels + 1, torch.arange(count))


def test_random_orientations_are_invariant_given_enough_images():
    assert rot90.is_rotation_invariant(encode_crops, make_crops(lambda index, _: index // 4))
    assert not rot90.is_rotation_invariant(encode_crops, make_crops(lambda index, _: index // 4, count=7))


def test_upright_objects_are_rejected_from_the_screening_sample():
    encoder = mock.Mock(wraps=encode_crops)
    assert not rot90.is_rotation_invariant(encoder, make_crops(lambda *_: 0, is_colored=False))
    assert sum(len(call.args[0]) for call in encoder.call_args_list) == 4 * rot90.SCREENING_CROP_COUNT


def test_upright_objects_are_not_invariant():
    assert not rot90.is_rotation_invariant(encode_crops, make_crops(lambda *_: 0))


def test_classes_that_differ_by_orientation_are_not_invariant():
    assert not rot90.is_rotation_invariant(encode_crops, make_crops(lambda _, label: label, is_colored=False))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, 0.5), ({"turn": 0}, 0), ({"flip": False}, 0), ({"second_opinion": "none"}, 0)],
)
def test_training_enables_rot90_unless_a_setting_prevents_it(
    scenes, tmp_path, monkeypatch, settings, expected
):
    encoder = SimpleNamespace(load_network_features=lambda crops: [torch.ones(len(crops), 1)] * 2)
    monkeypatch.setattr(rot90, "load_crop_encoder", lambda *_: encoder)
    settings = TINY | {"second_opinion": "pretrained"} | settings
    run = semidet.train(
        scenes["labeled"], images=scenes["images"], **settings, holdout=0, steps=1, out=tmp_path
    )
    assert yaml.safe_load((run.path / "config.yaml").read_text())["turn"] == expected
