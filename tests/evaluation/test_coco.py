"""Scores of results files, through `semidet.evaluate`."""

import contextlib
import copy
import io
import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import semidet
from semidet.evaluation import METRIC_NAMES


def make_ground_truth(boxes, images=(1,), categories=(1,)):
    """`boxes` are (image id, category id, xywh)."""
    return {
        "images": [
            {"id": image_id, "file_name": f"{image_id}.jpg", "width": 640, "height": 640}
            for image_id in images
        ],
        "categories": [{"id": category_id, "name": f"class {category_id}"} for category_id in categories],
        "annotations": [
            {"id": 0, "image_id": image_id, "category_id": category_id, "bbox": bbox}
            for image_id, category_id, bbox in boxes
        ],
    }


def make_perfect_results(ground_truth):
    return [{**box, "score": 0.9} for box in ground_truth["annotations"]]


@pytest.fixture
def evaluate(tmp_path):
    def run(ground_truth, results, encoding="utf-8"):
        for name, content in (("truth", ground_truth), ("results", results)):
            (tmp_path / f"{name}.json").write_text(json.dumps(content), encoding)
        return semidet.evaluate(tmp_path / "truth.json", detections=tmp_path / "results.json")

    return run


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("is_crowded", [False, True])
def test_metrics_equal_pycocotools(evaluate, seed, is_crowded):
    """Crowded boxes lie on a coarse grid, so that they compete, and their IoUs tie."""
    rng, images, categories = np.random.default_rng(seed), (9, 2, 5, 40), (3, 7, 11)

    def sample_box():
        return 8 * rng.integers([0, 0, 3, 3], [3, 3, 7, 7]) if is_crowded else rng.integers(4, 200, 4)

    boxes = [
        (int(rng.choice(images)), int(rng.choice(categories)), sample_box().tolist()) for _ in range(150)
    ]
    ground_truth = make_ground_truth(boxes, images, categories) | {"info": {}}
    for annotation_id, box in enumerate(ground_truth["annotations"], 1):
        box |= {
            "id": annotation_id,
            "area": 0.7 * box["bbox"][2] * box["bbox"][3],
            "iscrowd": int(annotation_id % 9 == 0),
        }
    results = [
        {
            "image_id": image_id,
            "category_id": category_id,
            "bbox": (sample_box() if is_crowded else bbox * rng.uniform(0.85, 1.15, 4)).round(1).tolist(),
            "score": score,
        }
        for image_id, category_id, bbox in boxes
        for score in rng.random(2).round(1).tolist()
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = copy.deepcopy(ground_truth)
        coco.createIndex()
        evaluator = COCOeval(coco, coco.loadRes(copy.deepcopy(results)), "bbox")
        evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    scores = evaluate(ground_truth, results)
    metrics = [-1 if scores[name] is None else scores[name] for name in METRIC_NAMES]
    assert metrics == pytest.approx(evaluator.stats.tolist(), abs=1e-12)
    assert np.mean(list(scores["per_class"].values())) == pytest.approx(scores["AP"])


@pytest.mark.parametrize("image", [0, "frame-é"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_unusual_ids_and_missing_keys_are_accepted(evaluate, capsys, image, encoding):
    ground_truth = make_ground_truth([(image, 1, [0, 0, 20, 20]), (image, 1, [50, 50, 20, 20])], [image])
    scores = evaluate(ground_truth, make_perfect_results(ground_truth), encoding)
    assert scores["AP"] == scores["APs"] == pytest.approx(1)
    assert scores["APm"] is scores["ARl"] is None
    assert not capsys.readouterr().out


def test_empty_results_score_zero(evaluate):
    assert evaluate(make_ground_truth([(1, 1, [0, 0, 20, 20])]), [])["AP"] == 0


def test_detection_limit_grows_for_dense_images(evaluate, caplog):
    ground_truth = make_ground_truth([(1, 1, [30 * (n % 15), 30 * (n // 15), 20, 20]) for n in range(150)])
    assert evaluate(ground_truth, make_perfect_results(ground_truth))["AP"] == pytest.approx(1)
    assert "150 objects" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"category_id": 0}, "category_id 0"),
        ({"image_id": 8}, "image_id 8"),
        ({"bbox": [0, 0, -1, 5]}, "negative side"),
        ({"score": None}, "entry 0"),
    ],
)
def test_invalid_results_are_rejected(evaluate, change, message):
    ground_truth = make_ground_truth([(1, 1, [0, 0, 20, 20])])
    with pytest.raises(semidet.UserError, match=message):
        evaluate(ground_truth, [make_perfect_results(ground_truth)[0] | change])


def test_full_coco_file_is_matched_by_name(evaluate):
    ground_truth = make_ground_truth(
        [(1, 1, [0, 0, 20, 20]), (2, 2, [90, 90, 20, 20])], images=(1, 2), categories=(1, 2)
    )
    results = {
        "images": [{"id": 1, "file_name": "val\\2.jpg"}, {"id": 2, "file_name": "/data/val/1.jpg"}],
        "categories": [{"id": 1, "name": "class 2"}, {"id": 2, "name": "class 1"}],
        "annotations": [
            box | {"image_id": 3 - box["image_id"], "category_id": 3 - box["category_id"]}
            for box in make_perfect_results(ground_truth)
        ],
    }
    assert evaluate(ground_truth, results)["AP"] == pytest.approx(1)
    for name, message in (("val/21.jpg", "matched by name"), ("other/1.jpg", "can't be distinguished")):
        results["images"][0]["file_name"] = name
        with pytest.raises(semidet.UserError, match=message):
            evaluate(ground_truth, results)


def test_full_coco_file_may_be_a_superset_or_subset(evaluate, caplog):
    ground_truth = make_ground_truth(
        [(1, 1, [0, 0, 20, 20]), (2, 2, [90, 90, 20, 20])], images=(1, 2), categories=(1, 2)
    )
    superset = make_ground_truth(
        [(3, 1, [0, 0, 20, 20]), (1, 3, [0, 0, 20, 20])], images=(1, 2, 3), categories=(1, 2, 3)
    )
    superset["annotations"] = make_perfect_results(superset) + make_perfect_results(ground_truth)
    with caplog.at_level("INFO", "semidet"):
        assert evaluate(ground_truth, superset) == evaluate(ground_truth, make_perfect_results(ground_truth))
    assert "1 image ('3.jpg')" in caplog.text and "1 class ('class 3')" in caplog.text
    subset = make_ground_truth([(1, 1, [0, 0, 20, 20])])
    assert evaluate(ground_truth, subset | {"annotations": make_perfect_results(subset)})[
        "AP"
    ] == pytest.approx(0.5)
    assert "count as false negatives: '2.jpg'" in caplog.text
    superset["categories"][0]["name"] = "Class 1"
    with pytest.raises(semidet.UserError, match=r"lacks 1 class .*'class 1'.*'Class 1'"):
        evaluate(ground_truth, superset)


def test_difficult_box_is_ignored_and_matches_one_detection(evaluate):
    ground_truth = make_ground_truth([(1, 1, [0, 0, 20, 20]), (1, 1, [50, 50, 20, 20])])
    ground_truth["annotations"][0]["ignore"] = 1
    difficult, regular = make_perfect_results(ground_truth)
    assert (
        evaluate(ground_truth, [regular])["AP"]
        == evaluate(ground_truth, [difficult, regular])["AP"]
        == pytest.approx(1)
    )
    assert evaluate(ground_truth, [difficult, difficult, regular])["AP"] == pytest.approx(0.5)
