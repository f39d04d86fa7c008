"""Properties of the crop classifier's self-training."""

import pytest
import torch
from torch.nn.functional import normalize, one_hot
from torch.testing import assert_close

from semidet.semisup.crop_classifier import RIDGE_PENALTY, append_intercept
from semidet.teachers.offline import crop_self_training
from semidet.teachers.offline.crop_self_training import CropSelfTrainer, compress_embeddings
from tests.support import CLASSES


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shard_size", [1000, 50])
def test_corrects_the_minority_of_each_cluster(seed, shard_size, monkeypatch):
    monkeypatch.setattr(crop_self_training, "MAX_CROPS_PER_SHARD", shard_size)
    torch.manual_seed(seed)
    centers = torch.randn(CLASSES, 32)
    labels = torch.arange(100) % CLASSES
    noisy_labels = torch.where(torch.arange(100) % 5 == 0, (labels + 1) % CLASSES, labels)
    embeddings = normalize(centers[labels] + 0.3 * torch.randn(100, 32), dim=1)
    trainer = CropSelfTrainer(normalize(centers, dim=1), torch.eye(CLASSES), 10.0)
    refined = trainer.refine_probabilities(
        embeddings, (3.0 * one_hot(noisy_labels)).softmax(1), torch.ones(100)
    )
    assert torch.equal(refined.argmax(1), labels)
    assert_close(refined.sum(1), torch.ones(100))


def test_each_prediction_equals_a_refit_without_that_crop(monkeypatch):
    monkeypatch.setattr(crop_self_training, "NUM_ITERATIONS", 1)
    monkeypatch.setattr(crop_self_training, "INITIAL_WEIGHT", 0.0)
    torch.manual_seed(0)
    embeddings = normalize(torch.randn(12, 8), dim=1)
    targets = one_hot(torch.arange(12) % CLASSES).float()
    weights = torch.cat([torch.full((4,), 1 / RIDGE_PENALTY), torch.rand(8)])
    trainer = CropSelfTrainer(embeddings[:4], targets[:4], 1.0)
    refined = trainer.refine_probabilities(embeddings[4:], targets[4:], weights[4:])
    inputs = append_intercept(embeddings)
    for index in range(4, 12):
        weighted_inputs = inputs.T * weights * (torch.arange(12) != index)
        coefficients = torch.linalg.solve(weighted_inputs @ inputs + torch.eye(9), weighted_inputs @ targets)
        assert_close(refined[index - 4], (inputs[index] @ coefficients).softmax(0))


def test_keeps_confident_classes_that_the_embeddings_do_not_separate():
    torch.manual_seed(0)
    labels = (torch.arange(100) % 4 == 0).long()
    embeddings = normalize(1 + torch.randn(102, 32), dim=1)
    trainer = CropSelfTrainer(embeddings[100:], torch.eye(2), 1.0)
    refined = trainer.refine_probabilities(
        embeddings[:100], (5.0 * one_hot(labels)).softmax(1), torch.ones(100)
    )
    assert torch.equal(refined.argmax(1), labels)


def test_accepts_no_crops():
    trainer = CropSelfTrainer(torch.eye(2), torch.eye(2), 1.0)
    assert trainer.refine_probabilities(torch.zeros(0, 2), torch.zeros(0, 2), torch.zeros(0)).shape == (0, 2)


def test_compression_preserves_similarities():
    torch.manual_seed(0)
    embeddings = normalize(torch.randn(20, 3) @ torch.randn(3, 200), dim=1)
    compressed = compress_embeddings(embeddings).float()
    assert_close(compressed @ compressed.T, embeddings @ embeddings.T, atol=0.1, rtol=0)
