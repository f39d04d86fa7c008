from unittest import mock

import pytest
import timm
import torch
from safetensors.torch import save_file

import semidet
from semidet.config import build_crop_classifier, rot90
from semidet.experiments import run_context, training_run
from semidet.modeling import crop_encoder
from semidet.utils.device import select_device
from tests.experiments.interrupts import SHORT_RUN_SETTINGS, Killed, before_step, kill
from tests.support import TINY
from tests.teachers.offline.tiny_models import build_tiny_crop_encoder


def test_encoder_loads_from_a_file_and_is_not_saved(scenes, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(build_crop_classifier, "MIN_SKILL", 0)
    save_file(
        timm.create_model(crop_encoder.MODEL_NAME, img_size=28).state_dict(), tmp_path / "e.safetensors"
    )
    caplog.set_level("INFO", "semidet")
    settings = TINY | {"second_opinion": tmp_path / "e.safetensors", "threshold": 0.0}
    run = semidet.train(**scenes, **settings, steps=2, out=tmp_path / "run")
    assert "The crop classifier's accuracy" in caplog.text
    assert not any("network" in name for name in semidet.load(run).detector.state_dict())


@pytest.fixture
def encoder_path(tmp_path, monkeypatch):
    """The path of a weights file, from which `CropEncoder`, now a mock, builds a tiny encoder."""
    monkeypatch.setenv("SEMIDET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(crop_encoder, "CropEncoder", mock.Mock(return_value=build_tiny_crop_encoder()))
    save_file({"weight": torch.zeros(1)}, path := tmp_path / "encoder.safetensors")
    return path


def test_encoder_is_reloaded_only_for_other_weights_or_another_precision(encoder_path):
    def load_encoder(precision="float32"):
        return build_crop_classifier.load_crop_encoder(str(encoder_path), select_device("cpu", precision))

    first = load_encoder()
    assert load_encoder() is first
    save_file({"weight": torch.zeros(2)}, encoder_path)
    assert (second := load_encoder()) is not first
    assert load_encoder("bf16") is not second


def test_crossval_resolves_once_per_fold_and_encodes_no_labeled_crop_twice(
    scenes, tmp_path, monkeypatch, encoder_path
):
    monkeypatch.setattr(rot90, "MIN_IMAGES", 2)
    monkeypatch.setattr(build_crop_classifier, "MIN_SKILL", 2)  # so that the steps encode no crops
    monkeypatch.setattr(run_context, "resolve_config", mock.Mock(wraps=run_context.resolve_config))
    encoded_crops = []
    crop_encoder.CropEncoder.return_value.register_forward_pre_hook(
        lambda _, inputs: encoded_crops.extend(crop.numpy().tobytes() for crop in inputs[0])
    )
    settings = {key: scenes[key] for key in ("labeled", "unlabeled", "images")} | SHORT_RUN_SETTINGS
    settings |= {"second_opinion": encoder_path, "offline_labeler": "none", "unflipped": [], "looks": 0}
    semidet.crossval(**settings | {"steps": 1}, folds=3, out=tmp_path / "run")
    assert (run_context.resolve_config.call_count, crop_encoder.CropEncoder.call_count) == (3, 1)
    assert len(encoded_crops) == len(set(encoded_crops)) > 4 * 12


def fail_download(*_):
    raise build_crop_classifier.DownloadError("The download failed.")


def test_failed_download_is_recorded_and_not_repeated_on_resume(scenes, tmp_path, monkeypatch):
    settings = scenes | SHORT_RUN_SETTINGS | {"second_opinion": "pretrained", "turn": 0, "baseline": False}
    monkeypatch.setattr(build_crop_classifier, "load_crop_encoder", fail_download)
    with before_step("semi", 6), pytest.raises(Killed):
        semidet.train(**settings, out=tmp_path)
    message = "without a second opinion. The download failed."
    assert message in (tmp_path / "report.html").read_text()

    monkeypatch.setattr(
        build_crop_classifier, "load_crop_encoder", lambda *_: pytest.fail("The encoder was loaded.")
    )
    summary = semidet.train(**settings, out=tmp_path, resume=True).summary
    assert summary["second_opinion"] == "unavailable"
    assert sum(message in event for event in summary["events"]) == 1
    assert message in (tmp_path / "report.html").read_text()


def test_resumed_crossval_keeps_its_method_and_restores_a_missing_report(scenes, tmp_path, monkeypatch):
    settings = {key: scenes[key] for key in ("labeled", "unlabeled", "images")} | SHORT_RUN_SETTINGS
    settings |= {"second_opinion": "pretrained", "turn": 0, "steps": 2, "folds": 2}
    monkeypatch.setattr(build_crop_classifier, "load_crop_encoder", fail_download)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(training_run, "write_report", lambda *_: kill())
        semidet.crossval(**settings, out=tmp_path)

    monkeypatch.setattr(
        build_crop_classifier, "load_crop_encoder", lambda *_: pytest.fail("The encoder was loaded.")
    )
    summary = semidet.crossval(**settings, out=tmp_path).summary
    assert [fold["second_opinion"] for fold in summary["folds"]] == ["unavailable", "disabled"]
    assert "fold-1: The crop classifier is unavailable" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "fold-1/report.html").is_file()


def test_weights_of_another_architecture_are_rejected(scenes, tmp_path):
    save_file({"weight": torch.zeros(1)}, tmp_path / "e.safetensors")
    with pytest.raises(semidet.UserError, match="second_opinion"):
        semidet.train(
            **scenes, **TINY, second_opinion=tmp_path / "e.safetensors", steps=1, out=tmp_path / "run"
        )
