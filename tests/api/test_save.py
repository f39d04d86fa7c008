"""A detector from the user's own loop: `save`, and the functions that take the object itself."""

import copy
import json
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator

import semidet
from semidet import TeacherStudent, UserError
from semidet.data import load_validation_records
from semidet.data.synthetic import SHAPES
from semidet.deploy import load_model
from semidet.inference.detector_model import adopt_class_names, build_detector_model
from semidet.structures.records import Classes, ClassMapping
from tests.api.trained_model import trained
from tests.modeling.support import build_family_detector
from tests.support import CLASSES, build_tiny_detector

CLASS_NAMES = ["ant", "bee", "cow"]


@pytest.fixture
def trained_model(scenes):
    return load_model(trained(scenes).path)


def test_saved_detector_scores_as_the_object_and_the_run(scenes, trained_model, tmp_path):
    path = semidet.save(trained_model.detector, tmp_path / "saved", list(trained_model.classes.names))
    sources = (trained(scenes).path, path.parent, trained_model.detector, semidet.load(path))
    scores = [semidet.eval(scenes["val"], model=source, device="cpu")["AP"] for source in sources]
    assert scores[0] > 0
    assert scores == pytest.approx([scores[0]] * len(sources))


def test_saved_detector_is_exported_and_initializes_training(scenes, tmp_path):
    detector = build_tiny_detector(nms_iou=0.2, pooled_level_count=1, anchor_sizes=((12.5,), (32,), (48,)))
    path = semidet.save(detector, tmp_path / "model.safetensors", CLASS_NAMES)
    summary = semidet.export(path, format="torchvision", out=tmp_path / "exported")
    assert summary.agreed == summary.compared > 0
    run = semidet.train(scenes["labeled"], val=scenes["val"], start_from=path, steps=1, out=tmp_path / "run")
    assert load_model(run.path).spec.nms_iou == 0.2


def test_labeled_becomes_the_lineage(scenes, trained_model, tmp_path):
    names = list(trained_model.classes.names)
    path = semidet.save(
        trained_model.detector, tmp_path / "m", names, labeled=scenes["labeled"], threshold=0.3
    )
    assert semidet.load(path).thresholds.shared == 0.3
    with pytest.raises(UserError, match="would be too high"):
        semidet.eval(scenes["labeled"], model=path)


def test_teacher_of_a_wrapper_is_saved(tmp_path):
    model = TeacherStudent(build_tiny_detector())
    model.update_teacher()
    model.student.load_state_dict(build_tiny_detector().state_dict())
    path = semidet.save(nn.DataParallel(model), tmp_path / "m", CLASS_NAMES)
    assert_close(load_model(path).detector.state_dict(), model.teacher.state_dict())


def test_only_a_model_file_is_overwritten_and_only_on_request(tmp_path):
    detector, other_file = build_tiny_detector(), tmp_path / "notes.txt"
    other_file.write_text("notes")
    path = semidet.save(detector, tmp_path / "m.safetensors", CLASS_NAMES)
    with pytest.raises(UserError, match="overwrite=True"):
        semidet.save(detector, path, CLASS_NAMES)
    with pytest.raises(UserError, match="not saved by semidet"):
        semidet.save(detector, other_file, CLASS_NAMES, overwrite=True)
    semidet.save(detector, path, ["x", "y", "z"], overwrite=True)
    assert load_model(path).classes.names == ("x", "y", "z")
    assert other_file.read_text() == "notes"


@pytest.mark.parametrize(
    ("class_names", "expected"),
    [
        (None, ("1", "2", "3")),
        (["__background__", *CLASS_NAMES], tuple(CLASS_NAMES)),
        (["background noise", "N/A", "N/A"], ("background noise", "N/A 2", "N/A 3")),
    ],
)
def test_class_names_follow_the_labels(class_names, expected):
    assert semidet.load(build_tiny_detector(), class_names=class_names).classes.names == expected


@pytest.mark.parametrize("class_names", ["abc", ["a", "b"], ["a", "b", "c", "d"], ["a", "a", "b"], [1, 2, 3]])
def test_invalid_class_names_are_rejected(class_names, tmp_path):
    with pytest.raises(UserError, match="`class_names`"):
        semidet.save(build_tiny_detector(), tmp_path / "m", class_names)
    assert not list(tmp_path.iterdir())


def test_eval_asks_for_class_names_if_the_ids_do_not_fit(scenes):
    with pytest.raises(UserError, match="Pass `class_names` in the order"):
        semidet.eval(scenes["val"], model=build_tiny_detector(num_classes=1))


def test_label_zero_of_a_sigmoid_head_is_never_returned():
    detector = build_family_detector("fcos", score_floor=0, max_detections=1000, test_candidates=1000)
    detector.head.classification_head.cls_logits.bias.data[:: CLASSES + 1] = 5
    labels = semidet.load(detector).predict(torch.rand(3, 64, 96), threshold=0).labels
    assert labels.min() >= 1


def test_detector_with_a_custom_backbone_is_used_without_being_modified(scenes, tmp_path):
    backbone = nn.Sequential(nn.Conv2d(3, 4, 16, 16), nn.BatchNorm2d(4))
    backbone.out_channels = 4
    anchors = AnchorGenerator(((16, 32),))
    detector = FasterRCNN(
        backbone, len(SHAPES) + 1, 64, 96, rpn_anchor_generator=anchors, box_detections_per_img=3
    )
    state, rng_state = copy.deepcopy(detector.state_dict()), torch.get_rng_state()
    options = {"class_names": SHAPES, "threshold": 0}
    summary = semidet.predict(
        detector, scenes["unlabeled"], out=tmp_path / "p.json", max_detections=5, **options
    )
    assert summary.boxes == 5 * summary.images
    assert [entry["name"] for entry in json.loads(summary.path.read_text())["categories"]] == list(SHAPES)
    assert semidet.eval(scenes["val"], model=detector)["per_class"].keys() == set(SHAPES)
    assert semidet.suggest(detector, scenes["unlabeled"], count=2, out=tmp_path / "s", **options).images == 2
    assert all(module.training for module in detector.modules())
    assert all(weight.is_contiguous() for weight in detector.parameters())
    assert detector.roi_heads.detections_per_img == 3
    assert_close(detector.state_dict(), state, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize(
    ("class_ids", "expected"),
    [((2, 1, 3), ("b", "a", "c")), ((0, 1, 2), ("a", "b", "c")), ((1, 3, 9), ("a", "N/A 2", "b"))],
)
def test_unnamed_labels_follow_the_class_ids(scenes, class_ids, expected):
    records = load_validation_records(scenes["val"])
    records = replace(records, classes=Classes(("a", "b", "c"), class_ids), labels=records.labels % 2 + 1)
    model = build_detector_model(build_tiny_detector(), None)
    named_model, matched = adopt_class_names(model, records, ClassMapping())
    assert named_model.classes.names == expected
    assert [expected[label - 1] for label in matched.labels] == ["ab"[label - 1] for label in records.labels]
