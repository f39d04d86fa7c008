from itertools import islice

import numpy as np
import pytest
import torch

from semidet.inference.active_learning import facility_location
from semidet.inference.active_learning.detector_embedding import (
    EMBEDDING_DIM,
    ImageEmbedding,
    compute_labeler_uncertainty,
    embed_objects,
)
from semidet.inference.active_learning.uncertainty_selection import combine_uncertainties, rank_by_uncertainty
from semidet.inference.pseudo_boxes import ImagePseudoBoxes

BALANCED_BOX_COUNTS = np.array([5, 5])
CLUSTER_SIZE = 10


def make_cluster(seed, uncertainty, count=CLUSTER_SIZE):
    """Return `count` similar embeddings, each with this uncertainty in two classes."""
    center = np.random.default_rng(seed).normal(size=EMBEDDING_DIM)
    points = center + np.random.default_rng([seed, count]).normal(0, 0.05, (count, EMBEDDING_DIM))
    return [ImageEmbedding(np.array(uncertainty, np.float32), point, point) for point in points]


def select_images(unlabeled, labeled, box_counts, count):
    ranking = rank_by_uncertainty(unlabeled, labeled, dict(zip("ab", box_counts, strict=True)), count)
    return [pick.image_index for pick in islice(ranking, count)]


def get_clusters(indices):
    return [index // CLUSTER_SIZE for index in indices]


def test_uncertain_images_are_selected_first_and_then_dissimilar_ones():
    unlabeled = make_cluster(0, [0.1, 0]) + make_cluster(1, [0.9, 0]) + make_cluster(2, [0.4, 0])
    assert get_clusters(select_images(unlabeled, [], BALANCED_BOX_COUNTS, 3)) == [1, 2, 0]


def test_images_similar_to_labeled_ones_are_selected_later():
    unlabeled = make_cluster(0, [0.4, 0]) + make_cluster(1, [0.6, 0])
    labeled = make_cluster(1, [0.6, 0], 3)
    assert get_clusters(select_images(unlabeled, [], BALANCED_BOX_COUNTS, 2)) == [1, 0]
    assert get_clusters(select_images(unlabeled, labeled, BALANCED_BOX_COUNTS, 2))[0] == 0


@pytest.mark.parametrize("box_counts, expected_cluster", [([50, 2], 1), ([2, 50], 0)])
def test_rare_classes_are_preferred(box_counts, expected_cluster):
    unlabeled = make_cluster(0, [0.5, 0]) + make_cluster(1, [0, 0.5])
    assert get_clusters(select_images(unlabeled, [], np.array(box_counts), 2))[0] == expected_cluster


def test_candidate_sampling_keeps_rare_uncertain_images(monkeypatch):
    monkeypatch.setattr(facility_location, "MAX_CANDIDATES", 100)
    unlabeled = make_cluster(0, [0.9, 0], 3) + make_cluster(1, [0, 0], 1000)
    indices = select_images(unlabeled, make_cluster(1, [0, 0]), BALANCED_BOX_COUNTS, 2)
    assert min(indices) < 3 and len(set(indices)) == 2


def test_uncertainty_is_highest_between_two_classes():
    def compute_uncertainty(scores):
        detections = {
            "boxes": torch.tensor([1.0, 1, 6, 6]).repeat(len(scores), 1),
            "scores": torch.tensor(scores),
            "labels": torch.arange(len(scores)) + 1,
        }
        return embed_objects(detections, torch.rand(4, 8, 8), torch.ones(4), 2, 0.5)["uncertainty"].sum()

    ambiguous, medium, high, low, empty = map(compute_uncertainty, ([0.5, 0.45], [0.5], [0.98], [0.02], []))
    assert ambiguous > medium > high > low > empty == 0


def test_labeler_uncertainty_grows_with_ambiguity_and_disagreement():
    def compute_uncertainty(objectness, probabilities, model_scores, model_offset=0.0):
        box = torch.tensor([[1.0, 1, 6, 6]])
        objectness = torch.tensor([objectness])
        stored = ImagePseudoBoxes(box, objectness, objectness, torch.tensor([probabilities]), torch.ones(1))
        return compute_labeler_uncertainty(stored, box + model_offset, torch.tensor([model_scores]))

    agreement = compute_uncertainty(1.0, [1.0, 0], [1.0, 0])
    assert agreement.tolist() == pytest.approx([0.1, 0])
    assert compute_uncertainty(1.0, [0.5, 0.5], [0.5, 0.5]).tolist() == pytest.approx([0.3, 0.3])
    assert compute_uncertainty(0.5, [1.0, 0], [0.5, 0]).tolist() == pytest.approx([0.3, 0])
    assert (compute_uncertainty(1.0, [1.0, 0], [0, 1.0]) - agreement).tolist() == pytest.approx([1, 1])
    assert (compute_uncertainty(1.0, [1.0, 0], [1.0, 0], 20) - agreement).tolist() == pytest.approx([2, 0])
    no_boxes = ImagePseudoBoxes.build_empty(2)
    assert compute_labeler_uncertainty(no_boxes, torch.zeros(0, 4), torch.zeros(0, 2)).tolist() == [0, 0]


@pytest.mark.parametrize("scale", [0, 0.01, 1, 100])
def test_labeler_uncertainty_preserves_each_class_total_and_the_other_images(scale):
    rng = np.random.default_rng(0)
    images = [make_cluster(seed, rng.random(2), 1)[0] for seed in range(20)]
    expected = combine_uncertainties(images)
    images[:8] = [image._replace(labeler_uncertainty=scale * rng.random(2)) for image in images[:8]]
    combined = combine_uncertainties(images)
    assert np.array_equal(combined[8:], expected[8:]) and not np.allclose(combined[:8], expected[:8])
    assert combined[:8].sum(0) == pytest.approx(expected[:8].sum(0), rel=1e-5)


def test_class_that_only_the_labeler_detects_is_selected():
    unlabeled = make_cluster(0, [0.5, 0]) + make_cluster(1, [0.4, 0])
    box_counts = np.array([50, 2])
    assert get_clusters(select_images(unlabeled, [], box_counts, 1)) == [0]
    unlabeled = [
        image._replace(labeler_uncertainty=np.array([0.5, index >= CLUSTER_SIZE]))
        for index, image in enumerate(unlabeled)
    ]
    assert get_clusters(select_images(unlabeled, [], box_counts, 1)) == [1]


def test_ranking_continues_past_the_first_sample(monkeypatch):
    monkeypatch.setattr(facility_location, "MAX_CANDIDATES", 4)
    ranking = rank_by_uncertainty(make_cluster(0, [0.5, 0]), [], {"a": 1, "b": 1}, 2)
    assert sorted(pick.image_index for pick in ranking) == list(range(CLUSTER_SIZE))


@pytest.mark.parametrize(
    "uncertainty, foreground_weight, expected_reason",
    [([0, 0], 1, "no likely detection"), ([0, 0.5], 0.01, "background only")],
)
def test_majority_of_empty_images_is_not_ranked_first(uncertainty, foreground_weight, expected_reason):
    confident = [make_cluster(seed, [0, 0.1], 1)[0] for seed in range(1, 11)]
    empty = [
        image._replace(foreground_weight=foreground_weight) for image in make_cluster(0, uncertainty, 40)
    ]
    picks = list(rank_by_uncertainty(confident + empty, [], {"a": 1, "b": 2}, 5))
    assert picks[0].reason.startswith("uncertainty 0.12, most about 'b' (2 labeled boxes); represents")
    assert next(pick for pick in picks if pick.image_index >= 10).reason.startswith(expected_reason)
