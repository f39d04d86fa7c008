"""`start_from` and `teacher`, through `semidet.train`."""

import json
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from torch.testing import assert_close

import semidet
from semidet import UserError
from semidet.config.build_detector import build_detector_spec
from semidet.config.model_defaults import resolve_model_settings
from semidet.config.train_config import load_config
from semidet.config.warm_start import apply_warm_start
from semidet.data import load_validation_records
from semidet.data.synthetic import write_labeled_scenes
from semidet.deploy import MODEL_FILE, load_model, save_model
from semidet.modeling import build_detector
from semidet.structures.detections import Thresholds
from semidet.teachers import store
from semidet.utils.device import select_device
from tests.api.trained_model import trained
from tests.experiments.interrupts import Killed, before_step, read_metrics
from tests.support import TINY

SHORT_RUN = {"steps": 2, "batch_size": 2, "looks": 0, "device": "cpu"}
STUDENT_SETTINGS = TINY | SHORT_RUN | {"threshold": 0.1}


@pytest.fixture
def teacher(scenes):
    return trained(scenes).path


def read_settings(run):
    return yaml.safe_load((run.path / "config.yaml").read_text())


def read_model_bytes(directory):
    return (directory / MODEL_FILE).read_bytes()


def write_renamed_labels(scenes, directory, names):
    """Write a copy of the labels with the classes in `names` renamed."""
    coco = json.loads(scenes["labeled"].read_text())
    for category in coco["categories"]:
        category["name"] = names.get(category["name"], category["name"])
    (directory / "renamed.json").write_text(json.dumps(coco))
    return {"labeled": directory / "renamed.json", "images": scenes["images"]}


def test_warm_start_keeps_accuracy_and_skips_burn_in(scenes, teacher, tmp_path):
    run = semidet.train(**scenes, **SHORT_RUN, lr=1e-9, start_from=teacher, out=tmp_path)
    assert load_model(run.path).spec == load_model(teacher).spec
    assert run.summary["val"]["AP50"] == pytest.approx(trained(scenes).summary["val"]["AP50"], abs=0.03)
    assert (read_settings(run)["burn_in_share"], read_settings(run)["second_opinion"]) == (0, "none")
    assert run.summary["lineage"]["parents"] == [{"role": "start", "name": "trained", "images": 12}]
    assert "only this run's unlabeled images" in run.summary["notes"][0]
    assert semidet.train(out=tmp_path, resume=True).summary == run.summary


def test_warm_start_transfers_classes_by_name(scenes, teacher, tmp_path):
    labels = write_renamed_labels(scenes, tmp_path, {"disc": "star", "star": "ring"})
    run = semidet.train(
        **labels, **SHORT_RUN, lr=1e-9, image_size=96, start_from=teacher, out=tmp_path / "run"
    )
    parent_rows, student_rows = (
        dict(
            zip(model.classes.names, model.detector.roi_heads.box_predictor.cls_score.weight[1:], strict=True)
        )
        for model in map(load_model, (teacher, run.path))
    )
    for name in ("star", "square", "triangle"):
        assert_close(student_rows[name], parent_rows[name])
    assert not any(torch.allclose(student_rows["ring"], row) for row in parent_rows.values())
    assert read_settings(run)["burn_in_share"] > 0
    assert load_model(run.path).spec.min_size == 96


def test_torchvision_model_is_identified_from_its_state_dict(scenes, tmp_path):
    labeled = load_validation_records(scenes["labeled"], scenes["images"])
    cpu = select_device("cpu")
    arguments = {
        "labeled": "x",
        "image_size": 64,
        "model": "fasterrcnn_mobilenet_v3_large_fpn",
        "weights": "file",
    }
    spec = build_detector_spec(resolve_model_settings(load_config(None, arguments), labeled, cpu), labeled)
    state = build_detector(spec.model_copy(update={"num_classes": 90})).state_dict()
    torch.save(state, tmp_path / "mine.pth")
    config = load_config(None, {"labeled": "x", "start_from": tmp_path / "mine.pth"})
    assert apply_warm_start(config, labeled, cpu).model == arguments["model"]


def test_plain_state_dict_has_unknown_lineage(scenes, teacher, tmp_path):
    state = load_model(teacher).detector.state_dict()
    torch.save(state, tmp_path / "mine.pth")
    run = semidet.train(
        **scenes, **STUDENT_SETTINGS, lr=1e-9, start_from=tmp_path / "mine.pth", out=tmp_path / "run"
    )
    assert run.summary["lineage"] == {"images": 12, "unknown": ["mine.pth"], "parents": []}
    name = "roi_heads.box_head.fc6.weight"
    assert_close(load_model(run.path).detector.state_dict()[name], state[name])
    assert "mine.pth</code> have an unknown lineage" in (run.path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("argument", ["teacher", "start_from", "weights"])
def test_parent_trained_on_validation_images_is_rejected(scenes, teacher, tmp_path, argument):
    swapped = scenes | {"labeled": scenes["val"], "val": scenes["labeled"], argument: teacher / MODEL_FILE}
    with pytest.raises(UserError, match=r"has learned from the labels of 12 of the 12 validation images"):
        semidet.train(**STUDENT_SETTINGS | swapped, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("argument", ["teacher", "start_from"])
def test_indirect_validation_leak_is_rejected(scenes, teacher, tmp_path, argument):
    """`teacher` is another fold's model, which trained on this fold's validation labels."""
    fold = scenes | {"labeled": scenes["val"], "val": scenes["labeled"]}
    student = semidet.train(
        **fold | {"val": None, argument: teacher}, **STUDENT_SETTINGS, holdout=0, out=tmp_path / "student"
    )
    assert student.summary["lineage"]["images"] == 24
    for source, route in ((teacher, "12 in its own training"), (student, "12 through 'trained'")):
        with pytest.raises(UserError, match=f"`teacher` .*{route}"):
            semidet.train(**fold, **STUDENT_SETTINGS, teacher=source, out=tmp_path / "run")
    with pytest.raises(UserError, match="12 through 'trained'"):
        semidet.eval(fold["val"], fold["images"], model=student)


def test_holdout_excludes_the_teachers_training_images(scenes, tmp_path):
    labeled = write_labeled_scenes(tmp_path / "labels", 40, np.random.default_rng(1))
    coco = json.loads(labeled.read_text())
    coco["images"] = coco["images"][:24]
    ids = {image["id"] for image in coco["images"]}
    coco["annotations"] = [annotation for annotation in coco["annotations"] if annotation["image_id"] in ids]
    (subset_path := tmp_path / "subset.json").write_text(json.dumps(coco))
    first = semidet.train(subset_path, **STUDENT_SETTINGS, holdout=0, out=tmp_path / "first")
    run = semidet.train(labeled, scenes["unlabeled"], **STUDENT_SETTINGS, teacher=first, out=tmp_path / "run")
    learned = load_model(run.path).lineage.find_images(load_validation_records(labeled))
    assert run.summary["val"] is not None
    assert set(range(24)) <= set(learned) < set(range(40))


@pytest.mark.parametrize("soft_targets", [False, True])
def test_fixed_teachers_pseudo_label_from_the_first_step(scenes, teacher, tmp_path, soft_targets):
    other = load_model(teacher)
    other.detector.roi_heads.box_predictor.cls_score.bias.detach()[0] -= 1
    save_model(replace(other, lineage=other.lineage.with_external_sources("web")), tmp_path / "other")
    teachers = [teacher, tmp_path / "other"]
    arguments = STUDENT_SETTINGS | {"soft_targets": soft_targets, "looks": 1, "no_baseline": True}
    run = semidet.train(**scenes, **arguments, teacher=teachers, out=tmp_path / "run")
    assert read_metrics(run.path)[0]["step"] == 1
    assert (
        read_metrics(run.path)[0]["unlabeled_loss_classifier"]
        > 0
        < read_metrics(run.path)[0]["pseudo_boxes_per_image"]
    )
    assert [parent["name"] for parent in run.summary["lineage"]["parents"]] == ["trained", "other"]
    assert load_model(run.path).lineage.external_sources == ("web",)
    assert any(record.get("pseudo_recall") for record in read_metrics(run.path))
    assert "an earlier model predicts the boxes" in (run.path / "report.html").read_text("utf-8")


def test_baseline_is_independent_of_the_teacher(scenes, teacher, tmp_path):
    marked = load_model(teacher)
    marked.detector.roi_heads.box_predictor.cls_score.bias.detach()[0] -= 3
    save_model(replace(marked, lineage=marked.lineage.with_external_sources("web")), tmp_path / "marked")
    runs = [
        semidet.train(**scenes, **STUDENT_SETTINGS, teacher=source, out=tmp_path / f"{source.name}-student")
        for source in (teacher, tmp_path / "marked")
    ]
    first, second = ({line["arm"]: line for line in read_metrics(run.path)} for run in runs)
    assert first["baseline"] == second["baseline"]
    assert first["semi"] != second["semi"]
    summary = runs[1].summary
    assert summary["lineage"]["unknown"] == ["web"] * (summary["saved"] == "semi")
    assert "all that the teachers brought" in summary["notes"][0]


def test_run_resumes_during_and_after_offline_labeling(scenes, teacher, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "IMAGES_PER_SHARD", 5)
    write_shard = store.write_shard
    teacher_copy = shutil.copytree(teacher, tmp_path / "own")
    arguments = scenes | STUDENT_SETTINGS | {"teacher": teacher_copy}
    out = tmp_path / "run"
    written_names = []

    def write_shard_then_fail_once(path, rows):
        written_names.append(path.name)
        write_shard(path, rows)
        if len(written_names) == 1:
            raise Killed

    with mock.patch.object(store, "write_shard", write_shard_then_fail_once):
        with pytest.raises(Killed):
            semidet.train(**arguments, out=out)
        with before_step("baseline", 1), pytest.raises(Killed):
            semidet.train(out=out, resume=True)
    assert len(written_names) == len(set(written_names)) == 3
    save_model(replace(load_model(teacher_copy), thresholds=Thresholds(0.123)), tmp_path / "another")
    with pytest.raises(UserError, match=r"A teacher \(`teacher`\) has changed"):
        semidet.train(out=out, resume=True, teacher=tmp_path / "another")
    semidet.train(out=out, resume=True)
    assert read_model_bytes(out) == read_model_bytes(
        semidet.train(**arguments, out=tmp_path / "unbroken").path
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"teacher": "nowhere"}, "no model at .*nowhere"),
        ({"start_from": "nowhere"}, "no model at .*nowhere"),
        ({"start_from": "notes.txt"}, "start_from=.*notes.txt can't be read"),
        ({"teacher": "notes.txt"}, "not saved by semidet"),
        ({"teacher": ..., "unlabeled": None}, "`teacher` needs unlabeled images"),
        ({"start_from": ..., "backbone": "resnet18"}, "backbone=resnet18 conflicts with `start_from`"),
        ({"teacher": ..., "labeled": "renamed.json", "val": None}, "shares no class"),
    ],
)
def test_invalid_input_is_rejected_before_anything_is_written(
    scenes, teacher, tmp_path, monkeypatch, overrides, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    write_renamed_labels(scenes, tmp_path, {name: name.upper() for name in load_model(teacher).classes.names})
    overrides = {key: teacher if value is ... else value for key, value in overrides.items()}
    with pytest.raises(UserError, match=message):
        semidet.train(**scenes | STUDENT_SETTINGS | overrides, out="run")
    assert not (tmp_path / "run").exists()


def test_eval_checks_the_lineage_of_predictions(scenes, teacher, tmp_path):
    for split in ("labeled", "val"):
        semidet.predict(teacher, scenes["images"] / split, out=tmp_path / f"{split}.json", threshold=0.05)
    assert "training_set" not in semidet.eval(
        scenes["val"], scenes["images"], detections=tmp_path / "val.json"
    )
    arguments = {
        "data": scenes["labeled"],
        "images": scenes["images"],
        "detections": tmp_path / "labeled.json",
    }
    with pytest.raises(UserError, match=r"The model that made .* \(12 through 'trained'\)"):
        semidet.eval(**arguments)
    assert semidet.eval(**arguments, training_score=True)["training_set"] == {"images": 12, "of": 12}
    with pytest.raises(UserError, match=r"checking them needs the image files.*`images`"):
        semidet.eval(
            shutil.copy(scenes["labeled"], tmp_path / "far.json"),
            detections=arguments["detections"],
            images=tmp_path,
        )
