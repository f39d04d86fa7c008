"""Complete runs on tiles."""

import signal
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import yaml

import semidet
from semidet.data import load_validation_records
from semidet.data.loader import TrainLoader
from semidet.data.tiles import Tiler
from semidet.deploy import read_header
from semidet.experiments.standalone_labeler import detect_objects
from semidet.structures.tiling import Tiling
from semidet.teachers.offline.part_selection import PartSelector
from semidet.teachers.store_reader import StoreReader
from tests.experiments.interrupts import SHORT_RUN_SETTINGS, before_step
from tests.experiments.test_offline_labeling import NO_MODELS, add_callback, enable_crop_classifier
from tests.teachers.offline import fakes

# Burn-in ends after step 2.
SETTINGS = SHORT_RUN_SETTINGS | {"steps": 5, "baseline": False}
TILED_SETTINGS = SETTINGS | {"tile_size": 80, "tile_overlap": 0.25, "looks": 1, "look_images": 4}
TILING = Tiling((80, 80), 0.25)


def get_source_paths(tile_paths):
    return {path.rpartition("#xywh=")[0] for path in tile_paths}


@pytest.fixture(scope="module")
def scenes(scenes):
    """Every tile is pseudo-labeled, so fewer unlabeled images keep these tests fast."""
    return scenes | {"unlabeled": scenes["unlabeled"] / "[0-2].png"}


@pytest.fixture(scope="module")
def observed(scenes, tmp_path_factory):
    """An uninterrupted run with the offline labeler, and the data that its stages received."""
    seen = SimpleNamespace(selectors=[], labeled_paths=[], stored_paths=[])
    callbacks = {
        (PartSelector, "__init__"): lambda _, *arguments: seen.selectors.append(arguments),
        (TrainLoader, "next_labeled_batch"): lambda batch, *_: seen.labeled_paths.append(
            [sample.path for sample in batch]
        ),
        (StoreReader, "load_in_weak_view"): lambda _, reader, pair: seen.stored_paths.append(pair.id),
    }
    with pytest.MonkeyPatch.context() as patch:
        enable_crop_classifier(patch)
        for (owner, name), callback in callbacks.items():
            add_callback(patch, owner, name, callback)
        seen.run = semidet.train(**scenes, **TILED_SETTINGS, out=tmp_path_factory.mktemp("tiled"))
    return seen


def test_the_model_keeps_its_tiling_and_is_scored_on_whole_images(observed, scenes):
    run = observed.run
    assert read_header(run.path).spec.tiling == TILING
    assert any("tiles of 80 x 80" in event for event in run.summary["events"])
    assert run.summary["unlabeled_images"]["available"] == 3
    assert run.summary["lineage"]["images"] == 12
    assert semidet.evaluate(scenes["val"], scenes["images"], run.path)["AP"] == run.summary["val"]["AP"]


def test_no_image_has_tiles_on_both_sides_of_the_calibration_split(observed):
    ((*_, train, calibration, _),) = observed.selectors
    burn_in_paths = [path for batch in observed.labeled_paths[:2] for path in batch]
    assert calibration.is_tiled
    assert get_source_paths(calibration.paths).isdisjoint(get_source_paths(train.paths))
    assert get_source_paths(burn_in_paths) <= get_source_paths(train.paths)


def test_the_student_trains_on_the_stored_boxes_of_tiles(observed):
    assert observed.stored_paths
    assert all("#xywh=" in path for path in observed.stored_paths)


def test_a_resumed_run_equals_an_uninterrupted_one(observed, scenes, tmp_path, monkeypatch):
    enable_crop_classifier(monkeypatch)
    with (
        before_step("semi", 3, partial(signal.raise_signal, signal.SIGINT)),
        pytest.raises(KeyboardInterrupt),
    ):
        semidet.train(**scenes, **TILED_SETTINGS, out=tmp_path / "run")
    monkeypatch.setenv("SEMIDET_CACHE", str(tmp_path / "empty cache"))
    run = semidet.train(out=tmp_path / "run", resume=True)
    assert (run.path / "model.safetensors").read_bytes() == (
        observed.run.path / "model.safetensors"
    ).read_bytes()


def test_start_from_inherits_the_tiling_and_a_teacher_labels_tiles(observed, scenes, tmp_path, monkeypatch):
    stored_paths = []
    add_callback(
        monkeypatch, StoreReader, "load_in_weak_view", lambda _, __, pair: stored_paths.append(pair.id)
    )
    parent = observed.run.path
    run = semidet.train(**scenes, **SETTINGS, start_from=parent, teacher=parent, out=tmp_path)
    assert read_header(run.path).spec.tiling == TILING
    assert yaml.safe_load((run.path / "config.yaml").read_text())["tile_size"] == 80
    assert stored_paths
    assert all("#xywh=" in path for path in stored_paths)


def test_check_prints_the_choice(scenes):
    summary = semidet.check(**scenes, tile_size=80, image_size=64)
    assert "tiles of 80 x 80" in str(summary)
    assert summary["resolution"]["tile_size"] == 80
    assert "not tiled" in str(semidet.check(**scenes))


def test_the_standalone_labeler_reports_each_object_once_in_whole_images(scenes):
    labeled = load_validation_records(scenes["labeled"], scenes["images"])
    tiler = Tiler(TILING, (80, 80))
    tiles = tiler.cut_grid(labeled)
    # Without noise or a foundation model, the labeler returns each tile's boxes, including the cut ones.
    with mock.patch.object(fakes, "JITTER_FRACTION", 0):
        selector = PartSelector(fakes.JitteredPredictor(tiles), NO_MODELS, tiles, tiles, False)
        labeler, *_ = selector.fit_labeler([])
        labeler.predictor.intensity = None
        detections = list(detect_objects(labeler, labeled, tiler))
        stop_decisions = iter([False, False, True])
        partial_detections = list(detect_objects(labeler, labeled, tiler, lambda: next(stop_decisions)))
    assert [image_detections.source for image_detections in detections] == labeled.paths
    for record, image_detections in zip(labeled, detections, strict=True):
        assert sorted(image_detections.boxes.tolist()) == sorted(record.boxes.tolist())
    # One batch of 32 tiles completes 6 images of 5 tiles each.
    assert len(partial_detections) == 6
