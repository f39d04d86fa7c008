from dataclasses import replace

import numpy as np
import pytest

from semidet.data import Records
from semidet.evaluation import PairedMatches, compute_pooled_gain, evaluate_detections, gain, verdict
from semidet.evaluation.average_precision import compute_resampled_ap
from semidet.evaluation.coco import compute_ap_and_ap50
from semidet.structures.detections import Detections
from semidet.structures.records import Classes
from tools.interval_coverage import Case, estimate_coverage

CLASSES = Classes(("a", "b"), (1, 2))
BOXES = np.array([[0, 0, 40, 40], [60, 60, 90, 100]], np.float32)


def make_ground_truth(image_count):
    return replace(
        Records.from_paths(
            [f"{image_count - index:03}" for index in range(image_count)], [(128, 128)] * image_count
        ),
        classes=CLASSES,
        box_counts=np.full(image_count, 2),
        boxes=np.tile(BOXES, (image_count, 1)),
        labels=np.tile([1, 2], image_count),
        areas=np.full(2 * image_count, 1500.0),
        crowd=np.zeros(2 * image_count, bool),
        difficult=np.zeros(2 * image_count, bool),
    )


def make_detections(image_count, error):
    rng = np.random.default_rng(error)
    return [
        Detections(BOXES + rng.uniform(-error, error, (2, 4)), rng.random(2), np.array([1, 2]), CLASSES)
        for _ in range(image_count)
    ]


def test_resampled_ap_equals_ap_of_repeated_images():
    detections, counts = make_detections(8, 8), np.array([0, 3, 1, 0, 2, 1, 0, 1])
    repeated = evaluate_detections(
        make_ground_truth(8), [detections[index] for index in np.repeat(range(8), counts)]
    )
    assert compute_resampled_ap(
        evaluate_detections(make_ground_truth(8), detections).matches, counts[None]
    ) == pytest.approx([repeated.scores["AP"]])


def test_interval_is_paired_and_contains_the_gain():
    good, poor = (evaluate_detections(make_ground_truth(40), make_detections(40, error)) for error in (3, 9))
    result = gain(good, poor)
    assert 0 < result["low"] < result["AP"] < result["high"]
    assert gain(good, good) == {"AP": 0, "low": 0, "high": 0}


def test_duplicates_within_groups_do_not_narrow_the_interval():
    def compute_interval_width(repeats, groups):
        pair = ([entry for entry in make_detections(10, error) for _ in range(repeats)] for error in (3, 9))
        result = gain(
            *(evaluate_detections(make_ground_truth(10 * repeats), detections) for detections in pair), groups
        )
        return result["high"] - result["low"]

    assert compute_interval_width(5, np.arange(50) // 5) == pytest.approx(compute_interval_width(1, None))
    assert compute_interval_width(5, None) < 0.6 * compute_interval_width(1, None)
    assert compute_interval_width(5, np.zeros(50)) == 2


@pytest.mark.parametrize(
    "case", [Case(8, 1), Case(15, 8), Case(12, 2, frames=8), Case(8, 2, folds=3)], ids=str
)
def test_interval_has_nominal_coverage(case):
    assert 0.87 <= estimate_coverage(case, trials=80)[0] < 1


def test_pooled_folds_score_as_one_set(tmp_path):
    good, poor = make_detections(12, 3), make_detections(12, 9)
    folds = []
    for fold in (slice(0, 5), slice(5, 12)):
        pair = (
            evaluate_detections(make_ground_truth(12)[fold], detections[fold]) for detections in (good, poor)
        )
        PairedMatches.from_evaluations(*pair).save(tmp_path / "fold.npz")
        folds.append(PairedMatches.load(tmp_path / "fold.npz"))
    semi, baseline = (evaluate_detections(make_ground_truth(12), detections) for detections in (good, poor))
    scores = {"semi": semi.scores["AP"], "baseline": baseline.scores["AP"]}
    assert compute_pooled_gain(folds) == pytest.approx(gain(semi, baseline) | scores)


def test_false_positive_counts_in_pooled_ap_when_its_fold_lacks_the_class():
    exact = Detections(BOXES, np.array([0.5, 0.5]), np.array([1, 2]), CLASSES)
    only_a = replace(make_ground_truth(1), labels=np.array([1, 1]))
    confident = replace(exact, scores=np.array([0.9, 0.9]))
    pair = evaluate_detections(make_ground_truth(1), [exact]), evaluate_detections(only_a, [confident])
    combined = evaluate_detections(Records.concatenate([make_ground_truth(1), only_a]), [exact, confident])
    assert combined.scores["per_class"]["b"] == pytest.approx(0.5)
    assert compute_pooled_gain([PairedMatches.from_evaluations(entry, entry) for entry in pair])[
        "semi"
    ] == pytest.approx(combined.scores["AP"])


@pytest.mark.parametrize(
    ("low", "high", "outcome", "words"),
    [
        (0.01, 0.05, "helped", "helped: +3.0 mAP50-95 (95% interval +1.0 to +5.0) on 40 validation images."),
        (-0.05, -0.01, "hurt", "hurt: -3.0 mAP50-95"),
        (0, 0.05, "unclear", "too close to tell with 40 validation images"),
        (0.0001, 0.0003, "unclear", "too close to tell"),
        (-0.0003, -0.0001, "unclear", "too close to tell"),
        (-1, 1, "unclear", "too few of them are independent"),
    ],
)
def test_verdict_follows_the_interval(low, high, outcome, words):
    result = verdict({"AP": (low + high) / 2, "low": low, "high": high}, 40)
    assert result.outcome == outcome
    assert words in result.sentence


def test_ap_and_ap50_equal_the_full_evaluation():
    scores = evaluate_detections(make_ground_truth(9), make_detections(9, 9)).scores
    assert compute_ap_and_ap50(make_ground_truth(9), make_detections(9, 9)) == pytest.approx(
        (scores["AP"], scores["AP50"])
    )


def test_difficult_box_is_ignored():
    labels = replace(make_ground_truth(2), difficult=np.array([False, False, True, True]))
    exact = Detections(BOXES, np.ones(2), np.array([1, 2]), CLASSES)
    for second in (exact, exact.filter_by_score(2)):
        assert evaluate_detections(labels, [exact, second]).scores["AP"] == pytest.approx(1)
