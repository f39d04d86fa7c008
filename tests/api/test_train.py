import json
import shutil

import pytest
import torch
from PIL import Image

import semidet
from semidet.deploy import load_model
from semidet.evaluation import METRIC_NAMES
from tests.support import TINY


@pytest.fixture(scope="module")
def run(scenes, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return semidet.train(
        **scenes, **TINY, steps=160, threshold=0.2, burn_in_share=0.7, no_baseline=True, out=out
    )


def read_model_bytes(run):
    return (run.path / "model.safetensors").read_bytes()


def test_run_directory_has_the_expected_files(run):
    names = {path.name for path in run.path.iterdir()}
    expected_names = {
        "model.safetensors",
        "checkpoint.pt",
        "config.yaml",
        "metrics.jsonl",
        "summary.json",
        "report.html",
    }
    assert names - {"evidence", "tensorboard"} == expected_names
    assert json.loads((run.path / "summary.json").read_text()) == run.summary
    assert run.summary["steps"] == 160
    assert set(run.summary["val"]) == {*METRIC_NAMES, "per_class"}
    lines = {
        line["step"]: line for line in map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines())
    }
    assert lines[20]["pseudo_boxes_per_image"] is None
    assert lines[140]["pseudo_boxes_per_image"] > 0 < lines[140]["unlabeled_loss_classifier"]
    assert "unlabeled_loss_classifier" not in lines[160]


def test_model_learns_and_eval_reproduces_its_scores(run, scenes):
    assert run.summary["val"]["AP50"] > 0.02  # untrained: under 0.005; trained: 0.04 to 0.13 by seed and CPU
    assert run.summary["val"].items() <= semidet.eval(scenes["val"], scenes["images"], model=run).items()


def test_model_file_stores_its_threshold_and_lineage(run, scenes):
    saved = load_model(run.path)
    assert saved.thresholds.shared == run.summary["thresholds"]["shared"] != 0.5
    assert run.summary["lineage"] == {"images": 12, "unknown": [], "parents": []}
    with pytest.raises(semidet.UserError, match="has learned from the labels of 12"):
        semidet.eval(scenes["labeled"], scenes["images"], model=run)


def test_labels_from_a_model_trained_on_validation_images_are_rejected(run, scenes, tmp_path):
    labels = tmp_path / "predicted.json"
    semidet.predict(run, scenes["unlabeled"], out=labels, threshold=0.05)
    with pytest.raises(semidet.UserError, match="`labeled` holds labels from a model that has learned"):
        semidet.train(labels, val=scenes["labeled"], **TINY, steps=1, out=tmp_path / "run")


def test_predictions_are_in_original_image_coordinates(run, scenes, tmp_path):
    model = semidet.load(run)
    image_path = scenes["images"] / "val/0.png"
    with Image.open(image_path) as image:
        image.resize((3 * image.width, 3 * image.height), Image.Resampling.NEAREST).save(
            tmp_path / "large.png"
        )
    detections = model.predict(image_path, threshold=0)
    enlarged = model.predict(tmp_path / "large.png", threshold=0)
    assert set(detections.names) <= {"disc", "square", "triangle", "star"}
    assert enlarged.boxes[0] == pytest.approx(3 * detections.boxes[0], abs=3)


def test_saved_config_reproduces_the_run_exactly(scenes, tmp_path):
    first = semidet.train(**scenes, **TINY, steps=4, threshold=0.0, seed=5, out=tmp_path / "a")
    torch.manual_seed(9)
    rerun = semidet.train(config=first.path / "config.yaml", out=tmp_path / "b")
    reseeded = semidet.train(config=first.path / "config.yaml", seed=6, out=tmp_path / "c")
    assert read_model_bytes(first) == read_model_bytes(rerun) != read_model_bytes(reseeded)


def test_corrupt_unlabeled_image_is_skipped(scenes, tmp_path, caplog):
    unlabeled = shutil.copytree(scenes["unlabeled"], tmp_path / "frames")
    (unlabeled / "3.png").write_bytes((unlabeled / "3.png").read_bytes()[:200])
    caplog.set_level("INFO", "semidet")
    run = semidet.train(**scenes | {"unlabeled": unlabeled}, **TINY, steps=6, out=tmp_path / "run")
    assert run.summary["steps"] == 6
    assert "3.png" in caplog.text


def test_nonempty_output_directory_is_rejected_and_unchanged(scenes, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(semidet.UserError, match="already holds files"):
        semidet.train(**scenes, **TINY, steps=1, out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"unlabeled": "empty"}, "empty"),
        ({"weights": "none.pth"}, "none.pth"),
        ({"unlabeled_wieght": 2}, "nearest is 'unlabeled_weight'"),
        ({"threshold": 70}, "threshold=70"),
        ({"minutes": 1}, "Both minutes=1 and steps=1"),
        ({"steps": None, "minutes": 0.001}, "no time to train"),
        ({"labeled": None}, "No labels"),
    ],
)
def test_invalid_input_is_rejected_before_anything_is_written(
    scenes, tmp_path, monkeypatch, overrides, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    with pytest.raises(semidet.UserError, match=message):
        semidet.train(**scenes | TINY | {"steps": 1} | overrides, out="run")
    assert not (tmp_path / "run").exists()
