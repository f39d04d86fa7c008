"""The error analysis, through `semidet.evaluate` on results files."""

import json

import numpy as np
import pytest

import semidet
from semidet.api.evaluate import PUBLIC_WEIGHTS
from semidet.evaluation.confusion import build_confusion_matrix
from semidet.modeling import box_refiner, coco_proposer, crop_encoder
from tests.evaluation.test_coco import make_ground_truth

BOX = [100, 100, 40, 40]
SHIFTED_BOX = [120, 100, 40, 40]  # IoU 1/3
DISTANT_BOX = [400, 400, 40, 40]


@pytest.fixture
def evaluate(tmp_path):
    def run(boxes, detections, class_count=2, threshold=0.5, crowd_indices=()):
        """`boxes` are (image id, category id, xywh), and `detections` also have a score."""
        image_ids = sorted({row[0] for row in [*boxes, *detections]})
        ground_truth = make_ground_truth(boxes, image_ids, range(1, class_count + 1))
        for index in crowd_indices:
            ground_truth["annotations"][index]["iscrowd"] = 1
        keys = ("image_id", "category_id", "bbox", "score")
        results = [dict(zip(keys, row, strict=True)) for row in detections]
        for name, content in (("truth", ground_truth), ("results", results)):
            (tmp_path / f"{name}.json").write_text(json.dumps(content))
        scores = semidet.evaluate(
            tmp_path / "truth.json", detections=tmp_path / "results.json", threshold=threshold
        )
        return json.loads(json.dumps(scores, allow_nan=False))

    return run


def get_nonzero(scores, field):
    return {key: entry[field] for key, entry in scores["errors"].items() if entry[field] > 1e-9}


def get_confusions(scores):
    return {(cell["label"], cell["predicted"]): cell["count"] for cell in scores["confusion"]}


@pytest.mark.parametrize(
    ("detection", "expected_counts", "expected_costs"),
    [
        ((2, 2, BOX, 0.8), {"class": 1}, {"class": 50 / 101}),
        ((2, 1, SHIFTED_BOX, 0.8), {"localization": 1}, {"localization": 50 / 101}),
        ((2, 2, SHIFTED_BOX, 0.8), {"both": 1, "missed": 1}, {"missed": 50 / 101}),
        ((1, 1, BOX, 0.8), {"duplicate": 1, "missed": 1}, {"missed": 50 / 101}),
        (
            (2, 1, DISTANT_BOX, 0.95),
            {"background": 1, "missed": 1},
            {"background": 25.5 / 101, "missed": 25 / 101},
        ),
        ((2, 1, BOX, 0.2), {"missed": 1}, {}),
    ],
)
def test_each_error_has_its_type_and_cost(evaluate, detection, expected_counts, expected_costs):
    scores = evaluate([(1, 1, BOX), (2, 1, BOX)], [(1, 1, BOX, 0.9), detection])
    assert get_nonzero(scores, "count") == expected_counts
    assert get_nonzero(scores, "AP50_cost") == pytest.approx(expected_costs)


def test_only_the_best_error_on_a_box_becomes_a_true_positive(evaluate):
    scores = evaluate([(1, 1, BOX)], [(1, 2, BOX, 0.9), (1, 3, BOX, 0.8), (1, 1, SHIFTED_BOX, 0.7)], 3)
    assert get_nonzero(scores, "AP50_cost") == {"class": 1}
    assert get_confusions(scores) == {("class 1", "class 2"): 1, (None, "class 3"): 1, (None, "class 1"): 1}


def test_a_class_without_detections_costs_its_ap(evaluate):
    boxes = [(1, 1, BOX), (1, 2, DISTANT_BOX)]
    scores = evaluate(boxes, [(1, 1, BOX, 0.9)], class_count=3)
    assert get_nonzero(scores, "AP50_cost") == {"missed": 0.5}
    assert scores["class_metrics"]["class 2"] == {
        "AP50": 0,
        "precision": None,
        "recall": 0,
        "boxes": 1,
        "threshold": 0.5,
    }
    assert scores["class_metrics"]["class 3"]["AP50"] is scores["pr_curves"]["class 3"] is None
    assert get_nonzero(evaluate(boxes, []), "AP50_cost") == {"missed": 1}


def test_detections_on_a_crowd_are_no_errors(evaluate):
    boxes = [(1, 1, [0, 0, 300, 300]), (1, 1, DISTANT_BOX)]
    scores = evaluate(boxes, [(1, 1, BOX, 0.9), (1, 1, DISTANT_BOX, 0.8)], crowd_indices=[0])
    assert not get_nonzero(scores, "count")
    assert get_confusions(scores) == {("class 1", "class 1"): 1}


@pytest.mark.parametrize("seed", range(3))
def test_all_tables_agree(evaluate, seed):
    rng = np.random.default_rng(seed)

    def sample_row():
        return (*rng.integers(1, 5, 2).tolist(), (8 * rng.integers([0, 0, 3, 3], [14, 14, 6, 6])).tolist())

    boxes = list({str(row): row for row in (sample_row() for _ in range(80))}.values())
    detections = [(*row, round(rng.random(), 1)) for row in boxes[20:] + [sample_row() for _ in range(300)]]
    scores = evaluate(boxes, detections, class_count=4)
    metrics = scores["class_metrics"]
    counts = np.array(build_confusion_matrix(scores["confusion"], metrics, 4).counts)
    true_positives = counts.diagonal()[:4]
    accepted_count = sum(row[3] >= 0.5 for row in detections)
    assert counts[:, :4].sum() == accepted_count
    assert counts[:4].sum(1).tolist() == [entry["boxes"] for entry in metrics.values()]
    assert true_positives / counts[:4].sum(1) == pytest.approx([row["recall"] for row in metrics.values()])
    assert true_positives / counts.sum(0)[:4] == pytest.approx([row["precision"] for row in metrics.values()])
    error_counts = get_nonzero(scores, "count")
    assert sum(error_counts.values()) - error_counts.get("missed", 0) == accepted_count - true_positives.sum()
    assert np.mean([entry["AP50"] for entry in metrics.values()]) == pytest.approx(scores["AP50"])
    assert np.mean(list(scores["pr_curves"].values())) == pytest.approx(scores["AP50"], abs=1e-4)
    reduced = build_confusion_matrix(scores["confusion"], metrics, 2)
    assert (
        reduced.has_others and np.shape(reduced.counts) == (4, 4) and np.sum(reduced.counts) == counts.sum()
    )


def make_reliable_rows(count):
    boxes = [(image_id, 1, BOX) for image_id in range(100, 100 + count)]
    return boxes, [(*row, 0.6) for row in boxes]


def test_labels_that_a_reliable_model_contradicts_are_listed(evaluate):
    boxes, detections = make_reliable_rows(12)
    boxes += [
        (1, 2, BOX),
        (2, 1, SHIFTED_BOX),
        (4, 2, BOX),
        (4, 2, [101, 100, 40, 40]),
        (5, 2, [0, 0, 300, 300]),
    ]
    detections += [(1, 1, BOX, 0.9), (2, 1, BOX, 0.8), (3, 1, BOX, 0.7), (5, 1, BOX, 0.99)]
    suspects = evaluate(boxes, detections, crowd_indices=[-1])["suspect_labels"]
    assert [(entry["image_id"], entry["issue"], entry["label"], entry["score"]) for entry in suspects] == [
        (1, "class", "class 2", pytest.approx(0.9)),
        (2, "localization", "class 1", pytest.approx(0.8)),
        (3, "unlabeled", None, pytest.approx(0.7)),
        (4, "duplicate", "class 2", None),
    ]
    assert (suspects[1]["box"], suspects[1]["predicted_box"]) == ([120, 100, 160, 140], [100, 100, 140, 140])


def test_a_systematic_confusion_is_not_blamed_on_the_labels(evaluate):
    boxes, detections = make_reliable_rows(12)
    boxes += [(image_id, 2, BOX) for image_id in range(12)]
    detections = [(*row[:3], 0.99 - 0.02 * index) for index, row in enumerate(detections)]
    detections += [(image_id, 1, BOX, 0.98 - 0.02 * image_id) for image_id in range(12)]
    assert evaluate(boxes, detections)["suspect_labels"] == []


def test_invalid_threshold_is_rejected(evaluate):
    with pytest.raises(semidet.UserError, match="`threshold` is 50"):
        evaluate([(1, 1, BOX)], [], threshold=50)


def test_only_the_users_weights_have_an_unknown_lineage():
    names = [module.MODEL_NAME for module in (box_refiner, coco_proposer, crop_encoder)]
    assert all(map(PUBLIC_WEIGHTS.fullmatch, [*names, "compact (resnet18.tv_in1k)"]))
    assert not any(map(PUBLIC_WEIGHTS.fullmatch, ["best (1).pth", "model-labelled labels"]))
