"""Pseudo-labeling and FixMatch."""

import math

import pytest
import torch
from torch import nn

from semidet.losses import (
    confident_pseudo_labels,
    fixmatch_loss,
    fixmatch_unlabeled_loss,
    pseudo_label_loss,
    reaches_threshold,
    semi_supervised_loss,
)

# At a threshold of 0.8 only the first is accepted.
LOGITS = torch.tensor([[0.9, 0.1], [0.4, 0.6]]).log()
UNIFORM_LOGITS = torch.zeros(2, 2)
LOG_2 = math.log(2)


def test_labels_are_the_argmax_and_the_threshold_is_inclusive():
    labels, accepted = confident_pseudo_labels(LOGITS, 0.8)
    assert labels.tolist() == [0, 1] and accepted.tolist() == [True, False]
    assert confident_pseudo_labels(UNIFORM_LOGITS, 0.5)[1].all()


@pytest.mark.parametrize("threshold", [[0.95, 0.5], torch.tensor([math.inf, 0.5])])
def test_a_per_class_threshold_follows_the_predicted_class(threshold):
    assert confident_pseudo_labels(LOGITS, threshold)[1].tolist() == [False, True]


def test_per_class_threshold_applies_to_scores_of_any_shape():
    scores, labels = torch.tensor([[0.5, 0.5], [0.2, 0.9]]), torch.tensor([[0, 1], [0, 1]])
    assert reaches_threshold(scores, labels, torch.tensor([0.5, 0.6])).tolist() == [
        [True, False],
        [False, True],
    ]
    assert reaches_threshold(scores, labels, torch.tensor(0.5)).tolist() == [[True, True], [False, True]]


def test_half_precision_does_not_round_a_score_up_to_the_threshold():
    score = torch.tensor([0.95], dtype=torch.bfloat16)  # Stored as 0.949.
    assert not reaches_threshold(score, torch.tensor([0]), 0.95)


def test_an_example_with_no_prediction_is_never_accepted():
    logits = torch.tensor([[-math.inf, -math.inf], [math.nan, 0.0]])
    assert not confident_pseudo_labels(logits, 0.0)[1].any()


def test_pseudo_label_loss_divides_by_accepted_count():
    loss, accepted = pseudo_label_loss(LOGITS, 0.8)
    assert loss.item() == pytest.approx(-math.log(0.9)) and accepted == 0.5


def test_fixmatch_loss_divides_by_batch_size():
    loss, accepted = fixmatch_unlabeled_loss(LOGITS, UNIFORM_LOGITS, 0.8)
    assert loss.item() == pytest.approx(LOG_2 / 2) and accepted == 0.5


def test_no_accepted_examples_gives_differentiable_zero():
    logits = LOGITS.clone().requires_grad_()
    for loss, accepted in pseudo_label_loss(logits, 0.99), fixmatch_unlabeled_loss(logits, logits, 0.99):
        loss.backward()
        assert loss == 0 and accepted == 0 and not logits.grad.any()


@pytest.mark.parametrize("temperature", [None, 0.5])
def test_gradient_reaches_only_the_accepted_strong_views(temperature):
    weak, strong = LOGITS.clone().requires_grad_(), UNIFORM_LOGITS.clone().requires_grad_()
    fixmatch_unlabeled_loss(weak, strong, 0.8, temperature=temperature)[0].backward()
    pseudo_label_loss(strong, 0.8, logits_teacher=weak, temperature=temperature)[0].backward()
    assert weak.grad is None
    assert strong.grad[0, 0] < 0 < strong.grad[0, 1] and not strong.grad[1].any()


def test_soft_targets_are_the_sharpened_weak_view():
    strong = torch.tensor([[0.25, 0.75], [0.5, 0.5]]).log()
    loss, _ = fixmatch_unlabeled_loss(LOGITS, strong, 0.8, temperature=0.5)
    assert loss.item() == pytest.approx(-(81 * math.log(0.25) + 1 * math.log(0.75)) / 82 / 2)


def test_weights_scale_the_loss_and_a_weight_of_zero_rejects():
    weights = torch.tensor([0.25, 0.0])
    loss, accepted = pseudo_label_loss(LOGITS, 0.0, weights=weights)
    assert loss.item() == pytest.approx(-0.25 * math.log(0.9)) and accepted == 0.5
    loss, accepted = fixmatch_unlabeled_loss(LOGITS, UNIFORM_LOGITS, 0.0, weights=weights)
    assert loss.item() == pytest.approx(0.25 * LOG_2 / 2) and accepted == 0.5


def test_objectives_return_their_terms():
    labels = torch.tensor([0, 1])
    objective = semi_supervised_loss(UNIFORM_LOGITS, labels, LOGITS, 0.8, 2.0)
    assert torch.stack(objective).tolist() == pytest.approx(
        [LOG_2 - 2 * math.log(0.9), LOG_2, -math.log(0.9), 0.5]
    )
    objective = fixmatch_loss(UNIFORM_LOGITS, labels, LOGITS, UNIFORM_LOGITS, 0.8, 2.0)
    assert torch.stack(objective).tolist() == pytest.approx([2 * LOG_2, LOG_2, LOG_2 / 2, 0.5])


def test_labels_may_be_soft_weighted_or_ignored():
    def compute_labeled_term(labels, weights=None):
        return fixmatch_loss(
            LOGITS, labels, UNIFORM_LOGITS, UNIFORM_LOGITS, labeled_weights=weights
        ).labeled.item()

    assert compute_labeled_term(torch.eye(2)) == pytest.approx(-math.log(0.9 * 0.6) / 2)
    assert compute_labeled_term(torch.tensor([0, 1]), torch.tensor([3.0, 0.0])) == pytest.approx(
        -3 * math.log(0.9) / 2
    )
    assert compute_labeled_term(torch.tensor([0, -100])) == pytest.approx(-math.log(0.9))
    assert compute_labeled_term(torch.tensor([-100, -100])) == 0


def train_on_two_clusters(seed, unlabeled_weight):
    """Return the accuracy on two 10-D unit Gaussians with means 4 apart. The Bayes accuracy is 97.7%."""
    torch.manual_seed(seed)
    classes = torch.arange(1000) % 2
    points = torch.randn(1000, 10)
    points[:, 0] += 4 * classes - 2
    model = nn.Linear(10, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-2)
    for _ in range(150):
        weak, strong = (model(points + noise * torch.randn_like(points)) for noise in (0.1, 0.5))
        optimizer.zero_grad()
        fixmatch_loss(model(points[:2]), classes[:2], weak, strong, 0.8, unlabeled_weight).total.backward()
        optimizer.step()
    return (model(points).argmax(1) == classes).float().mean().item()


def test_fixmatch_beats_supervised_baseline_on_overlapping_clusters():
    baseline, semi = (torch.tensor([train_on_two_clusters(seed, w) for seed in range(6)]) for w in (0, 1))
    assert semi.mean() > baseline.mean() + 0.03
    assert semi.min() > 0.96
