"""The options that users of other detection tools expect, and hints for those tools' names."""

import pytest

import semidet
from semidet.cli.train_options import COMMON_SETTINGS
from semidet.config.parsing import parse_overrides, validate_settings
from semidet.config.train_config import TrainConfig


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("train --labeled a --out o imgsz=640", "Use 'image_size'."),
        ("train --labeled a --out o epochs=9", "Use 'steps' or 'minutes'."),
        ("train --labeled a --out o batch=9", "Use 'batch_size'."),
        ("train --imgsz 640", "Use image_size=VALUE."),
        ("train --epochs=9", "Use --steps or --minutes."),
        ("predict --conf 0.25", "Use --threshold."),
        ("predict a conf=0.25", "Use --threshold."),
        ("predict --max-det 5", "Use --max-detections."),
        ("predict --imgsz 640", "is image_size, which predict does not take."),
    ],
)
def test_names_of_other_tools_get_a_hint(command, tmp_path, monkeypatch, line, expected):
    monkeypatch.chdir(tmp_path)
    status, _, message = command(*line.split())
    assert status == 2
    assert message.rstrip().endswith(expected)


def test_train_help_lists_valid_settings(command):
    assert all(f"\n    {example} " in command("train", "--help")[1] for example in COMMON_SETTINGS)
    assert validate_settings(TrainConfig, parse_overrides(COMMON_SETTINGS)).batch_size == 8


def test_train_takes_a_device(command, tmp_path):
    _, _, message = command("train", "--labeled", "a", "--out", tmp_path, "--device", "abacus")
    assert message.startswith("Error: device='abacus'")


def test_predict_passes_its_options_without_an_output_path(command, monkeypatch):
    calls = []
    monkeypatch.setattr(semidet, "predict", lambda **arguments: calls.append(arguments), raising=False)
    line = "predict a --model m --draw d --iou 0.3 --classes x,y --classes z --max-detections 4"
    assert command(*line.split())[0] == 0
    assert calls[0].items() >= {"out": None, "iou": 0.3, "classes": ["x,y", "z"], "max_detections": 4}.items()
