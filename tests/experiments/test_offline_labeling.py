"""The offline labeling stage in complete runs, with tiny foundation models."""

import shutil
import signal
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import semidet
from semidet.data.annotations.loading import load_validation_records
from semidet.data.loader import TrainLoader
from semidet.engine.budget import Budget
from semidet.engine.checkpoint import read_checkpoint
from semidet.experiments import offline_labeling, training_run
from semidet.experiments.baseline_comparison import BaselineComparison
from semidet.modeling import box_refiner, coco_proposer, crop_encoder
from semidet.teachers.offline import labeler as labeler_module
from semidet.teachers.offline import part_selection
from semidet.teachers.offline.foundation_models import FoundationModels
from semidet.teachers.offline.labeler import OfflineLabeler
from semidet.teachers.offline.part_selection import PartSelector
from semidet.teachers.store_reader import StoreReader
from tests.experiments.interrupts import SHORT_RUN_SETTINGS, Killed, before_step
from tests.teachers.offline.fakes import JitteredPredictor
from tests.teachers.offline.tiny_models import (
    enable_offline_labeler,
    get_tiny_foundation_models,
    use_tiny_foundation_models,
)

# Burn-in ends after step 2.
SETTINGS = SHORT_RUN_SETTINGS | {"steps": 5}
NO_MODELS = FoundationModels(None, None, None)
MODEL_NAMES = {module.MODEL_NAME for module in (crop_encoder, coco_proposer, box_refiner)}
send_sigint = partial(signal.raise_signal, signal.SIGINT)


def add_callback(monkeypatch, owner, name, callback):
    """Call `callback(result, *arguments)` after each call of `owner.name`."""
    function = getattr(owner, name)

    def call_both(*arguments):
        callback(result := function(*arguments), *arguments)
        return result

    monkeypatch.setattr(owner, name, call_both)


def enable_crop_classifier(monkeypatch):
    enable_offline_labeler(monkeypatch, get_tiny_foundation_models().select(["crop_encoder"]))


def read_state(directory):
    return read_checkpoint(directory / "checkpoint.pt")["state"]


@pytest.fixture(scope="module")
def observed(scenes, tmp_path_factory):
    """An uninterrupted run, and the data that its stages received."""
    seen = SimpleNamespace(selectors=[], labeled_paths=[], stored_counts=[], comparisons=[], smoothed=[])
    callbacks = {
        (PartSelector, "__init__"): lambda _, *arguments: seen.selectors.append(arguments),
        (TrainLoader, "next_labeled_batch"): lambda batch, *_: seen.labeled_paths.append(
            {sample.path for sample in batch}
        ),
        (StoreReader, "load_in_weak_view"): lambda boxes, *_: seen.stored_counts.append(len(boxes.boxes)),
        (labeler_module, "smooth_classes"): lambda *arguments: seen.smoothed.append(arguments),
        (BaselineComparison, "close"): lambda _, comparison: seen.comparisons.append(comparison),
    }
    with pytest.MonkeyPatch.context() as patch:
        enable_offline_labeler(patch)
        for (owner, name), callback in callbacks.items():
            add_callback(patch, owner, name, callback)
        seen.run = semidet.train(**scenes, **SETTINGS, out=tmp_path_factory.mktemp("uninterrupted"))
    return seen


@pytest.fixture(scope="module")
def stopped(scenes, tmp_path_factory):
    """A run that was stopped during burn-in."""
    directory = tmp_path_factory.mktemp("stopped")
    with pytest.MonkeyPatch.context() as patch, before_step("burn-in", 1, send_sigint):
        enable_offline_labeler(patch)
        with pytest.raises(KeyboardInterrupt):
            semidet.train(**scenes, **SETTINGS, out=directory)
    return directory


def test_student_trains_on_the_stored_boxes(observed):
    assert observed.run.summary["offline_labeler"]["status"] == "used"
    assert sum(observed.stored_counts) > 0


def test_stored_boxes_are_smoothed_along_the_file_order(observed):
    ((_, boxes, frames, _),) = observed.smoothed
    assert len({(frame.sequence, frame.time) for frame in frames}) == len(frames) > boxes.image_indices.max()


def test_only_the_semi_supervised_lineage_names_the_models(observed):
    (comparison,) = observed.comparisons
    assert set(comparison.get_lineage("semi").external_sources) == MODEL_NAMES
    assert not comparison.get_lineage("baseline").external_sources


def test_calibration_images_are_training_labels_that_only_burn_in_omits(observed, scenes):
    ((*_, train, calibration, _),) = observed.selectors
    labeled = load_validation_records(scenes["labeled"], scenes["images"])
    assert sorted(train.paths + calibration.paths) == sorted(labeled.paths)
    assert set.union(*observed.labeled_paths[:2]) <= set(train.paths)
    assert set.union(*observed.labeled_paths[2:]) & set(calibration.paths)


def test_run_stopped_before_during_and_after_labeling_gives_identical_weights(
    observed, stopped, tmp_path, monkeypatch
):
    directory = shutil.copytree(stopped, tmp_path / "run")
    enable_offline_labeler(monkeypatch)
    for owner, name in [(PartSelector, "__init__"), (OfflineLabeler, "label_images")]:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            add_callback(patch, owner, name, lambda *_: send_sigint())
            semidet.train(out=directory, resume=True)
        assert read_state(directory)["offline_labeling"]["status"] == "pending"
    for stage in ("semi", "baseline"):
        with before_step(stage, 3, send_sigint), pytest.raises(KeyboardInterrupt):
            semidet.train(out=directory, resume=True)
        use_tiny_foundation_models(monkeypatch, NO_MODELS)  # The store makes them unnecessary.
    run = semidet.train(out=directory, resume=True)
    actual, expected = read_state(directory), read_state(observed.run.path)
    assert_close(actual["finished"], expected["finished"], rtol=0, atol=0)
    assert_close(actual["shared"]["now"]["models"], expected["shared"]["now"]["models"], rtol=0, atol=0)
    assert run.summary["offline_labeler"]["parts"] == observed.run.summary["offline_labeler"]["parts"]


def test_crash_after_labeling_does_not_repeat_it(stopped, tmp_path, monkeypatch):
    directory = shutil.copytree(stopped, tmp_path / "run")
    enable_offline_labeler(monkeypatch)
    add_callback(monkeypatch, offline_labeling.TrainLoader, "next_unlabeled_batch", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        semidet.train(out=directory, resume=True)
    assert read_state(directory)["offline_labeling"]["status"] == "used"


def test_resume_without_a_planned_model_is_refused(stopped, tmp_path, monkeypatch):
    enable_crop_classifier(monkeypatch)
    with pytest.raises(semidet.UserError, match="cannot be downloaded now"):
        semidet.train(out=shutil.copytree(stopped, tmp_path / "run"), resume=True)


def test_resume_ignores_new_models_and_labels_a_dataset(scenes, tmp_path, monkeypatch):
    dataset = [np.asarray(Image.open(path)) for path in sorted(Path(scenes["unlabeled"]).iterdir())[:3]]
    arguments = SETTINGS | scenes | {"unlabeled": ArrayDataset(dataset), "baseline": False, "out": tmp_path}
    enable_crop_classifier(monkeypatch)
    with before_step("burn-in", 1, send_sigint), pytest.raises(KeyboardInterrupt):
        semidet.train(**arguments)
    use_tiny_foundation_models(monkeypatch)
    summary = semidet.train(**arguments, resume=True).summary["offline_labeler"]
    assert (summary["models"], summary["labeled_images"]) == ([crop_encoder.MODEL_NAME], 3)


class ArrayDataset(torch.utils.data.Dataset):
    def __init__(self, images):
        self._images = images

    def __len__(self):
        return len(self._images)

    def __getitem__(self, index):
        return self._images[index]


@pytest.mark.parametrize(("is_accurate", "expected_batch_sizes"), [(True, [4, 4]), (False, [2, 2])])
def test_only_an_accurate_labeler_gives_the_batch_back_to_the_labels(
    scenes, tmp_path, monkeypatch, is_accurate, expected_batch_sizes
):
    """The detector finds nothing in the unlabeled images, and in the labeled ones only if `is_accurate`."""
    labeled = load_validation_records(scenes["labeled"], scenes["images"])
    predictor = JitteredPredictor(labeled if is_accurate else labeled[:0])
    enable_crop_classifier(monkeypatch)
    monkeypatch.setattr(offline_labeling, "Predictor", lambda *_: predictor)
    monkeypatch.setitem(part_selection.MIN_AP_GAINS, "crop_classifier", 1)
    batch_sizes = []
    add_callback(monkeypatch, TrainLoader, "next_labeled_batch", lambda _, __, size: batch_sizes.append(size))
    settings = SETTINGS | {"steps": 4, "batch_size": 4, "unlabeled_ratio": 1, "baseline": False}
    summary = semidet.train(**scenes, **settings, out=tmp_path).summary
    assert batch_sizes[2:] == expected_batch_sizes
    assert summary["offline_labeler"]["sampled_images"] == (0 if is_accurate else 12)
    assert summary["lineage"]["unknown"] == []


def test_loading_and_labeling_time_is_taken_from_the_arm_and_given_to_the_baseline(
    scenes, tmp_path, monkeypatch
):
    clock = SimpleNamespace(seconds=0)
    clock.monotonic = lambda: clock.seconds

    def advance_clock(seconds):
        return lambda *_: setattr(clock, "seconds", clock.seconds + seconds)

    enable_offline_labeler(monkeypatch)
    monkeypatch.setattr(offline_labeling, "time", clock)
    monkeypatch.setattr("semidet.engine.trainer.time", clock)
    add_callback(monkeypatch, BaselineComparison, "save_checkpoint", advance_clock(4))
    add_callback(monkeypatch, offline_labeling, "build_foundation_models", advance_clock(30))
    add_callback(monkeypatch, PartSelector, "__init__", advance_clock(251))
    monkeypatch.setattr(training_run, "compute_initial_budget", lambda *_: Budget(seconds=1000))
    comparisons = []
    add_callback(
        monkeypatch, BaselineComparison, "close", lambda _, comparison: comparisons.append(comparison)
    )
    with before_step("semi", 1), pytest.raises(Killed):
        semidet.train(**scenes, **SETTINGS | {"burn_in_share": 0}, out=tmp_path)
    (comparison,) = comparisons
    summary = comparison.offline_labeling.get_summary()
    assert [part["status"] for part in summary["parts"]] == ["used"] + ["timeout"] * 3
    assert (summary["labeled_images"], summary["sampled_images"]) == (0, 12)
    semi, baseline = comparison.budgets["semi"], comparison.budgets["baseline"]
    assert (semi.seconds, semi.setup_seconds) == (715, 285)
    semi.elapsed_seconds = semi.seconds
    baseline.match_duration(semi)
    assert baseline.seconds == 1000


def test_labeler_is_skipped_if_burn_in_shows_that_the_time_budget_allows_few_steps(
    scenes, tmp_path, monkeypatch
):
    clock = SimpleNamespace(seconds=0)
    clock.monotonic = lambda: clock.seconds
    enable_offline_labeler(monkeypatch)
    monkeypatch.setattr("semidet.engine.trainer.time", clock)
    add_callback(
        monkeypatch,
        TrainLoader,
        "next_labeled_batch",
        lambda *_: setattr(clock, "seconds", clock.seconds + 200),
    )
    monkeypatch.setattr(training_run, "compute_initial_budget", lambda *_: Budget(seconds=1000))
    summary = semidet.train(**scenes, **SETTINGS | {"baseline": False}, out=tmp_path).summary
    assert summary["offline_labeler"]["status"] == "too_little_time"


def test_missing_weights_are_recorded_and_no_later_fold_uses_the_labeler(scenes, tmp_path, monkeypatch):
    enable_offline_labeler(monkeypatch, NO_MODELS)
    monkeypatch.setattr("semidet.teachers.offline.calibration_split.MIN_CALIBRATION_IMAGES", 1)
    add_callback(monkeypatch, BaselineComparison, "close", lambda *_: use_tiny_foundation_models(monkeypatch))
    sources = {key: scenes[key] for key in ("labeled", "unlabeled", "images")}
    summary = semidet.crossval(**sources, **SETTINGS | {"steps": 2}, folds=2, out=tmp_path).summary
    assert summary["offline_labeler"]["status"] == "unavailable"
    assert [fold["offline_labeler"]["status"] for fold in summary["folds"]] == ["unavailable", "disabled"]
    assert any("none of its models could be loaded" in event for event in summary["events"])
    assert all(fold["unlabeled_images"]["trained_on"] for fold in summary["folds"])


def test_explicit_auto_without_effect_is_recorded(scenes, tmp_path):
    settings = SETTINGS | {"steps": 1, "baseline": False, "offline_labeler": "auto"}
    summary = semidet.train(**scenes, **settings, out=tmp_path).summary
    assert summary["offline_labeler"] == {"status": "disabled"}
    assert any(event.startswith("offline_labeler=auto has no effect") for event in summary["events"])
