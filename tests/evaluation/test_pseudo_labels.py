from dataclasses import replace

import numpy as np
import pytest
import torch

from semidet.evaluation import (
    PseudoLabelQuality,
    evaluate_detections,
    precision_coverage,
    pseudo_label_quality,
    reliability,
    select_default_thresholds,
    threshold_for_precision,
)
from semidet.experiments.monitoring.evaluation_subset import record_to_target
from semidet.structures.detections import Detections, Thresholds
from tests.evaluation.test_comparison import BOXES, CLASSES, make_ground_truth


def make_quality(scores, is_true_positive, ground_truth_count=4):
    return PseudoLabelQuality(
        np.array(scores, float),
        np.array(is_true_positive, bool),
        np.ones(len(scores), bool),
        ground_truth_count,
    )


def test_only_accepted_boxes_count_and_each_object_matches_once():
    first, second = torch.from_numpy(BOXES)
    detections = {
        "boxes": torch.stack([first, first, second, second]),
        "labels": torch.tensor([1, 1, 1, 2]),
        "scores": torch.tensor([0.9, 0.8, 0.7, 0.2]),
        "trusted": torch.tensor([True, True, True, False]),
    }
    empty = {key: values[:0] for key, values in detections.items()}
    target = {"boxes": torch.from_numpy(BOXES), "labels": torch.tensor([1, 2])}
    quality = pseudo_label_quality([detections, empty, empty], [target, target, empty])
    assert (quality.precision, quality.recall) == pytest.approx((1 / 3, 1 / 4))
    assert pseudo_label_quality([empty], [target]).precision is None


@pytest.mark.parametrize("seed", range(3))
def test_matches_equal_those_of_the_coco_evaluation(seed):
    rng = np.random.default_rng(seed)
    labels = replace(make_ground_truth(20), crowd=rng.random(40) < 0.2)
    boxes = np.tile(BOXES, (20, 4, 1)) + rng.uniform(-10, 10, (20, 8, 4))
    detections = [Detections(entry, rng.random(8), rng.integers(1, 3, 8), CLASSES) for entry in boxes]
    actual = pseudo_label_quality(
        [vars(entry) for entry in detections], [record_to_target(entry) for entry in labels]
    )
    expected = PseudoLabelQuality.from_evaluation(evaluate_detections(labels, detections))
    assert actual.ground_truth_count == expected.ground_truth_count
    assert sorted(zip(actual.scores, actual.is_true_positive, strict=True)) == sorted(
        zip(expected.scores, expected.is_true_positive, strict=True)
    )


def test_curves_and_thresholds_equal_known_values():
    quality = make_quality([1.0, 0.85, 0.8, 0.3, 0.0], [1, 0, 1, 1, 0])
    curve = precision_coverage(quality)
    assert curve["threshold"] == pytest.approx([0, 0.3, 0.8, 0.85, 1])
    assert curve["precision"] == pytest.approx([3 / 5, 3 / 4, 2 / 3, 1 / 2, 1])
    assert curve["coverage"] == pytest.approx([3 / 4, 3 / 4, 2 / 4, 1 / 4, 1 / 4])
    assert [threshold_for_precision(quality, precision) for precision in (0.5, 0.7, 0.9)] == [0, 0.3, 1]
    assert threshold_for_precision(make_quality([0.9], [0]), 0.5) is None
    assert threshold_for_precision(make_quality([], []), 0.5) is None
    assert reliability(quality) == {
        "score": [0, 0.3, 0.825, 1],
        "right": [0, 1, 0.5, 1],
        "boxes": [1, 1, 2, 1],
    }


def test_default_threshold_lies_between_true_and_false_positives():
    boxes, labels = np.tile(BOXES, (2, 1)), np.array([1, 2, 2, 1])
    detections = Detections(boxes, np.array([0.3, 0.3, 0.1, 0.1]), labels, CLASSES)
    assert select_default_thresholds(
        evaluate_detections(make_ground_truth(5), [detections] * 5)
    ) == Thresholds(0.21)
    assert (
        select_default_thresholds(evaluate_detections(make_ground_truth(1), [detections]))
        == select_default_thresholds(None)
        == Thresholds(0.5)
    )


def test_low_scoring_class_gets_a_separate_threshold():
    boxes, labels = BOXES[[0, 1, 1, 1, 1]], np.array([1, 2, 1, 1, 1])
    detections = Detections(boxes, np.array([0.9, 0.3, 0.7, 0.6, 0.5]), labels, CLASSES)
    thresholds = select_default_thresholds(evaluate_detections(make_ground_truth(5), [detections] * 5))
    assert thresholds.shared > 0.7 and list(thresholds.by_class) == [CLASSES.names[1]]
    assert detections.filter_by_score(thresholds).labels.tolist() == [1, 2]


def test_a_class_with_mostly_false_positives_keeps_the_shared_threshold():
    boxes, labels = BOXES[[0, 1, 0, 0, 0]], np.array([1, 2, 2, 2, 2])
    detections = Detections(boxes, np.array([0.9, 0.05, 0.06, 0.06, 0.06]), labels, CLASSES)
    thresholds = select_default_thresholds(evaluate_detections(make_ground_truth(5), [detections] * 5))
    assert detections.filter_by_score(thresholds).labels.tolist() == [1]
