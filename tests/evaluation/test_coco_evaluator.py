import json

import pytest
import torch
from torchvision.ops import box_convert

import semidet
from semidet.evaluation import CocoEvaluator
from tests.evaluation.test_coco import make_ground_truth
from tests.support import build_tiny_detector, make_random_batch

TARGET = {"boxes": torch.tensor([[0.0, 0, 20, 20]]), "labels": torch.tensor([1])}
PREDICTION = TARGET | {"scores": torch.tensor([0.9])}
EMPTY = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64), "scores": torch.zeros(0)}


def to_coco_rows(box_dicts):
    return [
        (image_id, label, box)
        for image_id, box_dict in enumerate(box_dicts)
        for label, box in zip(
            box_dict["labels"].tolist(), box_convert(box_dict["boxes"], "xyxy", "xywh").tolist(), strict=True
        )
    ]


def test_result_equals_that_of_eval(tmp_path):
    torch.manual_seed(0)
    images, targets = make_random_batch((3, 0, 4))
    predictions = [
        {
            key: torch.cat([value, (target | {"scores": 0.4 * torch.rand(len(target["labels"]))})[key]])
            for key, value in output.items()
        }
        for output, target in zip(build_tiny_detector().eval()(images), targets, strict=True)
    ]
    evaluator = CocoEvaluator(["class 1", "class 2", "class 3"])
    evaluator.update(predictions[:2], tuple(targets[:2]))
    evaluator.update(predictions[2:], targets[2:])
    scores = torch.cat([prediction["scores"] for prediction in predictions]).tolist()
    results = [
        {"image_id": image_id, "category_id": label, "bbox": box, "score": score}
        for (image_id, label, box), score in zip(to_coco_rows(predictions), scores, strict=True)
    ]
    ground_truth = make_ground_truth(to_coco_rows(targets), range(3), (1, 2, 3))
    for name, content in (("truth", ground_truth), ("results", results)):
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    expected = semidet.evaluate(tmp_path / "truth.json", detections=tmp_path / "results.json")
    assert 0 < expected["AP"] < 1
    assert evaluator.compute() == expected


@pytest.mark.parametrize(("label", "expected"), [(7, {"7": 1}), (0, {"0": 1})])
def test_label_zero_is_a_class_only_if_a_target_has_it(label, expected):
    evaluator = CocoEvaluator()
    prediction = {"boxes": [[0, 0, 20, 20], [40, 40, 60, 60]], "labels": [label, 0], "scores": [0.9, 0.1]}
    evaluator.update([prediction], [TARGET | {"labels": [label]}])
    assert evaluator.compute()["per_class"] == expected


def test_torchvision_categories_are_accepted():
    evaluator = CocoEvaluator(["__background__", "car", "N/A", "N/A"])
    evaluator.update([PREDICTION], [TARGET])
    assert evaluator.compute()["per_class"] == {"car": 1, "N/A 2": None, "N/A 3": None}


def test_optional_target_keys_apply():
    evaluator = CocoEvaluator({5: "crowd", 1: "car"})
    large = TARGET | {"area": torch.tensor([1e5]), "image_id": torch.tensor([3])}
    crowd = TARGET | {"labels": [5], "iscrowd": [1], "image_id": 4}
    evaluator.update([PREDICTION, EMPTY, PREDICTION], [large, crowd, large])
    scores = evaluator.compute()
    assert (scores["APl"], scores["APs"], scores["per_class"]) == (1, None, {"car": 1, "crowd": None})
    assert scores["class_metrics"]["car"]["boxes"] == 1


def test_inputs_are_copied_and_reset_removes_them():
    evaluator = CocoEvaluator()
    prediction = {key: value.clone() for key, value in PREDICTION.items()}
    evaluator.update([prediction], [TARGET])
    prediction["boxes"] += 100
    assert evaluator.compute()["AP"] == 1
    evaluator.reset()
    with pytest.raises(semidet.UserError, match="no target box"):
        evaluator.compute()


@pytest.mark.parametrize(
    ("predictions", "targets", "message"),
    [
        ({"loss_classifier": 1.0}, [TARGET], "training mode"),
        ([PREDICTION], [TARGET, TARGET], "has 1 images"),
        ([TARGET], [PREDICTION], "in this order"),
        ([PREDICTION, PREDICTION], [TARGET, {"labels": [1]}], r"targets\[1\] is"),
        ([PREDICTION], [TARGET | {"boxes": [[30, 30, 10, 10]]}], "x1, y1, x2, y2"),
        ([PREDICTION | {"boxes": [[0, 0, 9, float("nan")]]}], [TARGET], "finite"),
        ([PREDICTION], [TARGET | {"labels": [0]}], r"labels \[0\]"),
        ([PREDICTION | {"labels": [2]}], [TARGET], r"labels \[2\]"),
    ],
)
def test_invalid_batch_is_rejected_whole(predictions, targets, message):
    evaluator = CocoEvaluator(["car"])
    evaluator.update([EMPTY], [TARGET])
    with pytest.raises(semidet.UserError, match=message):
        evaluator.update(predictions, targets)
    assert evaluator.compute()["AP"] == 0
