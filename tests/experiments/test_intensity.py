import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import semidet
from semidet.config.train_config import TrainConfig
from semidet.data import load_image, train_dataset
from semidet.data.io import image_stream
from semidet.deploy import read_header
from semidet.engine.checkpoint import read_checkpoint, write_tensors
from semidet.engine.run_directory import CHECKPOINT_FILE
from semidet.experiments.intensity import apply_intensity_mapping
from semidet.experiments.reserved_splits import ReservedSplits
from semidet.utils.rgb import IntensityMapping
from tests.data.samples import make_scene, prepare_data, save_image, write_labeled_images
from tests.support import TINY

VERSION_1_MODEL = Path(__file__).parents[1] / "deploy/saved/v1.safetensors"


def make_image(seed):
    """Each image has another range. All have the value 1200 in one corner, and a hot pixel."""
    values = make_scene(seed)[..., 0].astype(np.float32) * (1 + seed % 3) + 1000
    values[:16, :16] = 1200
    values[-1, -1] = 10**6
    return values


def record_corner_levels(monkeypatch):
    levels = []

    def load_and_record(*args, **options):
        pixels, size = load_image(*args, **options)
        levels.append(int(pixels[2, 2, 0]))
        return pixels, size

    for module in (train_dataset, image_stream):
        monkeypatch.setattr(module, "load_image", load_and_record)
    return levels


def test_training_commands_and_exports_share_one_mapping(tmp_path, monkeypatch):
    train, val = (
        write_labeled_images(tmp_path / name, {f"{name}{seed}.tif": make_image(seed) for seed in seeds})
        for name, seeds in (("train", range(6)), ("val", range(10, 13)))
    )
    paths = [save_image(tmp_path / f"pool/{seed}.tif", make_image(seed)) for seed in range(20, 24)]
    levels = record_corner_levels(monkeypatch)
    run = semidet.train(train, tmp_path / "pool", val=val, out=tmp_path / "run", steps=3, **TINY)
    black, white = read_header(run.path).spec.intensity.limits
    assert 900 < black < 1100 and 1500 < white < 1900
    expected = round((1200 - black) / (white - black) * 255)
    model = semidet.load(run)
    for command in (
        lambda: None,
        lambda: semidet.evaluate(model=run, data=val),
        lambda: semidet.predict(run, paths, out=tmp_path / "predicted"),
        lambda: semidet.suggest(run, tmp_path / "pool", count=1, out=tmp_path / "suggested"),
        lambda: model.predict([paths[0], make_image(0), torch.from_numpy(make_image(1))[None]]),
    ):
        command()
        assert set(levels) == {expected}
        levels.clear()

    assert IntensityMapping(**read_checkpoint(run.path / CHECKPOINT_FILE)["intensity"]) == model.intensity
    directory = semidet.export(run, format="torchvision", out=tmp_path / "exported").path
    assert json.loads((directory / "classes.json").read_text())["intensity_range"] == [black, white]
    with Image.open(paths[0]) as image:
        assert runpy.run_path(str(directory / "model.py"))["to_rgb"](image)[2, 2, 0] == expected


@pytest.mark.parametrize(("hot_value", "expected"), [(300, [75, 224]), (65535, [1, 4])])
def test_version_1_model_scales_each_image_by_its_extremes(tmp_path, monkeypatch, hot_value, expected):
    values = np.full((64, 96), 300, np.uint16)
    values[32:] = 900
    values[0, -1] = hot_value
    levels = record_corner_levels(monkeypatch)
    semidet.load(VERSION_1_MODEL).predict([save_image(tmp_path / "a.png", values), values[::-1]])
    assert sorted(levels) == expected


@pytest.mark.parametrize(
    ("checkpoint", "expected"),
    [
        ({"version": 1}, IntensityMapping(is_robust=False)),
        ({"version": 2, "intensity": {"limits": (5.0, 9.0)}}, IntensityMapping((5.0, 9.0))),
    ],
)
def test_resumed_run_keeps_its_mapping(tmp_path, checkpoint, expected):
    data = prepare_data(write_labeled_images(tmp_path, {"a.tif": make_image(0)}))
    write_tensors(tmp_path / CHECKPOINT_FILE, checkpoint | {"state": {"step": 1}})
    data, _ = apply_intensity_mapping(TrainConfig.model_construct(), data, ReservedSplits(), tmp_path)
    assert data.labeled[0].intensity == expected
