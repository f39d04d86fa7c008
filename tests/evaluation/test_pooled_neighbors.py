import numpy as np
import pytest

from semidet.evaluation import PairedMatches, evaluate_detections, gain
from semidet.evaluation.pooled_neighbors import score_folds_without_neighbors
from tests.evaluation.test_comparison import make_detections, make_ground_truth

FOLDS = np.arange(12).reshape(3, 4)


def evaluate_pair(indices):
    ground_truth = make_ground_truth(12).select(indices)
    return [
        evaluate_detections(ground_truth, [make_detections(12, error)[index] for index in indices])
        for error in (3, 9)
    ]


def score_without(neighbor_indices):
    folds = [PairedMatches.from_evaluations(*evaluate_pair(indices)) for indices in FOLDS]
    return score_folds_without_neighbors(folds, list(np.isin(FOLDS, neighbor_indices)))


def test_pooled_score_equals_score_of_remaining_images():
    neighbors = score_without([1, 4, 5, 6, 7, 8])
    semi, baseline = evaluate_pair([0, 2, 3, 9, 10, 11])
    assert (neighbors["images"], neighbors["of"]) == (6, 12)
    assert neighbors["val_without"]["AP"] == pytest.approx(semi.scores["AP"])
    assert neighbors["gain_without"] == pytest.approx(gain(semi, baseline))


def test_no_score_if_every_image_is_a_neighbor():
    neighbors = score_without(range(12))
    assert (neighbors["images"], neighbors["val_without"]) == (12, None)
