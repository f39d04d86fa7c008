import json

import pytest

import semidet
from semidet import UserError
from semidet.cli.evaluate import evaluate as command
from semidet.data import load_validation_records
from semidet.data.annotations.provenance import PROVENANCE_KEY
from semidet.data.lineage.leak_check import check_no_validation_leak
from semidet.data.lineage.lineage import Lineage
from semidet.deploy import MODEL_FILE, SavedModel, get_model_name, load_model, save_model
from tests.data.samples import make_coco_document, make_scene, make_scenes, write_file, write_labeled_images
from tests.support import SPEC, build_tiny_detector


@pytest.fixture
def labels(tmp_path):
    return load_validation_records(write_labeled_images(tmp_path / "labels", make_scenes(range(6))))


def save_run(directory, labeled, *parents):
    lineage = Lineage.from_records(labeled)
    for parent in parents:
        lineage = lineage.inherit(load_model(parent).lineage, get_model_name(parent / MODEL_FILE))
    directory.mkdir()
    spec = SPEC.model_copy(update={"num_classes": 1})
    save_model(
        SavedModel(build_tiny_detector(num_classes=1), spec, labeled.classes, lineage), directory / MODEL_FILE
    )
    return directory


def test_eval_rejects_training_images_unless_training_score_is_set(tmp_path, labels, capsys):
    model = save_run(tmp_path / "student", labels[:1], save_run(tmp_path / "teacher", labels[1:3]))
    val = write_labeled_images(
        tmp_path / "val", {f"renamed{seed}.jpg": make_scene(seed) for seed in (0, 1, 2, 9)}
    )
    expected_message = (
        r"3 of the 4 validation images \(2 through 'teacher'; 1 in its own training\).*`training_score=True`"
    )
    with pytest.raises(UserError, match=expected_message):
        semidet.eval(val, model=model)
    assert semidet.eval(val, model=model, training_score=True)["training_set"] == {"images": 3, "of": 4}
    command(str(val), model=str(model), training_score=True)
    assert capsys.readouterr().out.startswith(
        "Training-set score: the model learned from the labels of 3 of 4"
    )


def test_score_on_held_out_images_has_no_caveat(tmp_path, labels):
    val = write_labeled_images(tmp_path / "val", make_scenes([8, 9]))
    scores = semidet.eval(val, model=save_run(tmp_path / "model", labels), training_score=True)
    assert not {"training_set", "agreement"} & set(scores)


def test_score_against_model_labeled_ground_truth_is_reported_as_agreement(tmp_path, capsys):
    ground_truth = make_coco_document({name: [("cat", (1, 2, 30, 40))] for name in ("a.png", "b.png")})
    for image in ground_truth["images"]:
        image |= {"width": 96, "height": 64}
    ground_truth["images"][0][PROVENANCE_KEY] = "m"
    data, results = write_file(tmp_path / "val.json", ground_truth), write_file(tmp_path / "results.json", [])
    command(str(data), detections=str(results), as_json=True)
    assert json.loads(capsys.readouterr().out)["agreement"] == {"images": 1, "of": 2}
    command(str(data), detections=str(results))
    assert capsys.readouterr().out.startswith("Agreement, not accuracy: 1 of 2")


def test_other_folds_model_and_its_descendants_are_rejected_as_teachers(tmp_path, labels):
    val, train_records = labels[:2], labels[2:]
    other_fold = save_run(tmp_path / "fold-2", labels[:4])
    student = save_run(tmp_path / "student", train_records, other_fold)
    expected_origins = {
        other_fold: "2 in its own training",
        student: "2 through 'fold-2'",
        save_run(
            tmp_path / "last", train_records, student
        ): "2 through 'student', which had them from 'fold-2'",
    }
    for teacher, origin in expected_origins.items():
        with pytest.raises(UserError, match=f"--teacher .*{teacher.name} has learned .*{origin}"):
            check_no_validation_leak(load_model(teacher).lineage, val, "--teacher", teacher)
    check_no_validation_leak(
        load_model(save_run(tmp_path / "fold-1", train_records)).lineage, val, "--teacher", "fold-1"
    )
    check_no_validation_leak(load_model(other_fold).lineage, None, "--teacher", other_fold)
