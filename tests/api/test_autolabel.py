import json
import os
import shutil
import signal
import tempfile

import numpy as np
import pytest

import semidet
from semidet.api import autolabel as autolabel_module
from semidet.config import build_crop_classifier
from semidet.data import load_image, load_validation_records
from semidet.data.lineage.lineage import Lineage
from semidet.data.synthetic import SHAPES, write_labeled_scenes
from semidet.experiments import standalone_labeler
from semidet.modeling import crop_encoder
from semidet.structures.detections import Thresholds
from semidet.teachers.offline import labeler as labeler_module
from semidet.teachers.offline import part_selection, unlabeled_pass
from semidet.teachers.offline.foundation_models import FoundationModels
from semidet.teachers.offline.labeler import OfflineLabeler
from tests.data.samples import get_file_names, write_file, write_video
from tests.support import TINY, build_tiny_detector
from tests.teachers.offline.tiny_models import get_tiny_foundation_models, use_tiny_foundation_models

LABELED_IMAGE_COUNT = 24


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    directory = tmp_path_factory.mktemp("autolabel") / "labeled"
    return write_labeled_scenes(directory, LABELED_IMAGE_COUNT, np.random.default_rng(1))


@pytest.fixture
def crop_classifier_only(monkeypatch):
    """Offer the tiny crop encoder alone, and select it whatever its gain."""
    encoder = get_tiny_foundation_models().crop_encoder
    use_tiny_foundation_models(monkeypatch, FoundationModels(encoder, None, None))
    monkeypatch.setitem(part_selection.MIN_AP_GAINS, "crop_classifier", -1.0)


@pytest.fixture
def forbid_training(monkeypatch):
    monkeypatch.setattr(standalone_labeler, "train_model", lambda *_: pytest.fail("Training has started."))


def record_calls(monkeypatch, module, name):
    calls = []
    function = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


def test_every_source_is_labeled_with_the_lineage_of_all_labels(
    labels, scenes, tmp_path, monkeypatch, caplog, crop_classifier_only
):
    monkeypatch.setattr(standalone_labeler, "MAX_IMAGES_PER_SHARD", 3)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    training_calls = record_calls(monkeypatch, standalone_labeler, "train_model")
    stills = [load_image(scenes["unlabeled"] / f"{index}.png")[0] for index in range(3)]
    clip = write_video(tmp_path / "clip.avi", stills * 2, rate=4)
    sources = [scenes["unlabeled"] / "7.png", clip, write_file(tmp_path / "broken.png", "x"), stills[0][:70]]

    summary = semidet.autolabel(
        labels,
        sources,
        out=tmp_path / "out",
        draw=tmp_path / "drawn",
        threshold=0,
        steps=4,
        store=tmp_path / "store",
        **TINY,
    )

    model = semidet.TeacherStudent(build_tiny_detector(num_classes=len(SHAPES)))
    unlabeled, _ = semidet.attach_pseudo_labels(model, tmp_path / "store", sources, SHAPES)
    stored_boxes, is_covered = model.stored_labels.load_pseudo_boxes(list(unlabeled))
    assert is_covered == [True] * 5 and stored_boxes.valid_mask.sum() == summary.boxes
    records = load_validation_records(summary)
    expected_names = ["7.png", "clip_000000.jpg", "clip_000002.jpg", "clip_000004.jpg"]
    assert get_file_names(records)[:4] == expected_names and len(records) == summary.images == 5
    assert np.array_equal(load_image(records[4])[0], stills[0][:70])
    assert len(list((tmp_path / "drawn").iterdir())) == 5 and len(summary.skipped) == 1
    assert records.is_model_labeled.all() and len(records.boxes) == summary.boxes > 0
    assert [part.status for part in summary.parts] == ["used", "used", "unavailable", "unavailable"]
    assert f"crop classifier {100 * summary.parts[1].ap:.1f} (used)" in caplog.text

    lineage = Lineage.from_label_provenance(records)
    assert len(lineage.find_images(load_validation_records(labels))) == LABELED_IMAGE_COUNT
    assert lineage.external_sources == (crop_encoder.MODEL_NAME,)
    ((_, burn_in_data, run_directory, _),) = training_calls
    calibration_paths = {detections.source for detections in summary.parts[0].detections}
    assert calibration_paths.isdisjoint(burn_in_data.labeled.paths)
    assert len(calibration_paths) + len(burn_in_data.labeled) == LABELED_IMAGE_COUNT
    assert not run_directory.exists()


@pytest.mark.parametrize("ordered", [True, False])
def test_ordered_images_are_smoothed_with_the_labeled_ones(
    labels, tmp_path, monkeypatch, crop_classifier_only, ordered
):
    calls = record_calls(monkeypatch, labeler_module, "smooth_classes")
    source = load_validation_records(labels, labels.parent).paths[:3]
    semidet.autolabel(labels, source, out=tmp_path / "out", threshold=0, steps=1, ordered=ordered, **TINY)
    ((_, frames, labeled_frames),) = calls
    assert [frame.sequence is not None for frame in frames] == [ordered] * 3
    assert len(labeled_frames) == LABELED_IMAGE_COUNT * ordered


def test_default_threshold_is_selected_on_the_calibration_images(
    labels, scenes, tmp_path, monkeypatch, crop_classifier_only
):
    evaluations = []

    def select_median_score(evaluation):
        evaluations.append(evaluation)
        return Thresholds(float(np.median(np.hstack([rows.scores for rows in evaluation.detections]))))

    monkeypatch.setattr(standalone_labeler, "select_default_thresholds", select_median_score)
    summary = semidet.autolabel(labels, scenes["unlabeled"], out=tmp_path / "out.json", steps=4, **TINY)

    (evaluation,) = evaluations
    assert evaluation.ground_truth.paths == [rows.source for rows in summary.parts[0].detections]
    assert summary.thresholds == select_median_score(evaluation)
    scores = [box["score"] for box in json.loads(summary.path.read_text())["annotations"]]
    assert min(scores) >= summary.thresholds.shared - 1e-4


def test_suggest_reads_the_store_of_a_run(labels, scenes, tmp_path, caplog, crop_classifier_only):
    settings = TINY | {"second_opinion": "pretrained", "steps": 8, "holdout": 0, "looks": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            build_crop_classifier, "load_crop_encoder", lambda *_: get_tiny_foundation_models().crop_encoder
        )
        run = semidet.train(labels, scenes["unlabeled"], out=tmp_path / "run", turn=0, **settings)
    (run.path / "checkpoint.pt").unlink()
    moved = shutil.copytree(scenes["unlabeled"], tmp_path / "moved")
    semidet.suggest(run, moved, count=1, out=tmp_path / "out")
    assert "offline labeler's uncertainty for 12 of 12 images" in caplog.text


def test_interrupt_keeps_the_images_labeled_so_far(
    labels, scenes, tmp_path, monkeypatch, crop_classifier_only
):
    label_images = OfflineLabeler.label_images

    def label_and_interrupt(labeler, records):
        os.kill(os.getpid(), signal.SIGINT)
        return label_images(labeler, records)

    monkeypatch.setattr(OfflineLabeler, "label_images", label_and_interrupt)
    monkeypatch.setattr(unlabeled_pass, "IMAGES_PER_BATCH", 2)
    with pytest.raises(KeyboardInterrupt):
        semidet.autolabel(labels, scenes["unlabeled"], out=tmp_path, threshold=0, steps=1, **TINY)
    assert get_file_names(load_validation_records(tmp_path)) == ["0.png", "1.png"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"out": "occupied"}, "`out`"),
        ({"draw": "occupied"}, "`draw`"),
        ({"out": "video.json", "source": "clip.avi"}, "The frame directory"),
        ({"format": "csv"}, "`format` is 'csv'"),
        ({"threshold": 2}, "`threshold` is 2"),
        ({"video_fps": 0}, "video_fps=0"),
        ({"steps": 1, "minutes": 1}, "Keep one"),
        ({"flpi": False}, "The nearest is 'flip'"),
        ({"generations": 2}, "takes no generations"),
        ({"source": "absent"}, "does not exist"),
        ({"source": []}, "nothing to label"),
        ({"source": "occupied"}, "Nothing in occupied can be read"),
    ],
)
def test_invalid_arguments_fail_before_training(
    labels, scenes, tmp_path, monkeypatch, crop_classifier_only, forbid_training, arguments, expected
):
    monkeypatch.chdir(tmp_path)
    for name in ("occupied/a.png", "video-frames/a.png"):
        write_file(tmp_path / name, "x")
    write_video(tmp_path / "clip.avi", [np.zeros((32, 32, 3), np.uint8)])
    with pytest.raises(semidet.UserError, match=expected):
        semidet.autolabel(labels, **{"source": scenes["unlabeled"], "out": "out"} | TINY | arguments)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clip.avi", "occupied", "video-frames"]


def test_too_few_labels_are_rejected(scenes, tmp_path, forbid_training):
    with pytest.raises(semidet.UserError, match=r"has 12 training images.*at least 20"):
        semidet.autolabel(scenes["labeled"], scenes["unlabeled"], out=tmp_path, **TINY)


def test_missing_foundation_models_are_rejected(labels, scenes, tmp_path, forbid_training):
    with pytest.raises(semidet.UserError, match="no foundation model with weights=random"):
        semidet.autolabel(labels, scenes["unlabeled"], out=tmp_path, **TINY)


def test_image_limit_counts_files_and_video_frames(
    labels, scenes, tmp_path, monkeypatch, crop_classifier_only, forbid_training
):
    monkeypatch.setattr(autolabel_module, "MAX_IMAGES", 2)
    with pytest.raises(semidet.UserError, match="hold 12 images"):  # before the labels are read
        semidet.autolabel("absent.json", scenes["unlabeled"], out=tmp_path / "out", **TINY)
    clip = write_video(tmp_path / "clip.avi", [np.zeros((32, 32, 3), np.uint8)] * 3, rate=2)
    with pytest.raises(semidet.UserError, match="hold 3 images"):
        semidet.autolabel(labels, clip, out=tmp_path / "out", **TINY)
