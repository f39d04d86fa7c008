import math

import pytest
import torch

from semidet.losses import guess_labels, mixmatch_batch, mixmatch_loss, mixup, sharpen


def test_sharpening_at_one_half_squares_and_renormalizes():
    probabilities = torch.tensor([[0.75, 0.25, 0.0]], requires_grad=True)
    torch.testing.assert_close(sharpen(probabilities, 0.5), torch.tensor([[0.9, 0.1, 0.0]]))
    torch.testing.assert_close(sharpen(probabilities, 1.0), probabilities)
    assert not sharpen(probabilities, 0.5).requires_grad


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_near_zero_temperature_gives_one_hot(dtype):
    assert sharpen(torch.tensor([[0.3, 0.0, 0.4, 0.3]], dtype=dtype), 1e-8).tolist() == [[0, 0, 1, 0]]


def test_sharpened_targets_are_contiguous():
    assert sharpen(torch.rand(200, 10)).view(-1).sum().item() == pytest.approx(200)


def test_guesses_average_probabilities_and_then_sharpen():
    views = torch.tensor([[[1.0, 0.0]], [[0.5, 0.5]]]).log().requires_grad_()
    for logits_views in views, list(views):
        torch.testing.assert_close(guess_labels(logits_views), torch.tensor([[0.9, 0.1]]))
    assert not guess_labels(views).requires_grad


def test_mixup_uses_one_ratio_of_at_least_half_for_input_and_target():
    inputs, targets = mixup(torch.eye(50).view(50, 2, 5, 5), torch.eye(50))
    torch.testing.assert_close(inputs.flatten(1), targets)
    torch.testing.assert_close(targets.sum(1), torch.ones(50))
    assert (targets.diagonal() >= 0.5).all() and len(targets.diagonal().unique()) > 25


def test_both_batches_are_mixed_with_each_other():
    # Labeled inputs are 0 with class 0, unlabeled inputs 1 with class 1.
    views, guesses = [torch.ones(20, 1)] * 2, torch.tensor([[0.0, 1.0]]).expand(20, 2)
    mixed = mixmatch_batch(torch.zeros(30, 1), torch.zeros(30, dtype=torch.long), views, guesses)
    assert len(mixed.labeled) == 30 and len(mixed.unlabeled) == 40
    assert 0 < mixed.labeled.max() <= 0.5 <= mixed.unlabeled.min() < 1
    torch.testing.assert_close(mixed.labeled_targets[:, 1:], mixed.labeled)
    torch.testing.assert_close(mixed.unlabeled_targets[:, 1:], mixed.unlabeled)


def test_views_stay_paired_with_their_guessed_labels():
    images = torch.eye(4)
    mixed = mixmatch_batch(images[:0], torch.zeros(0, dtype=torch.long), [images, images], guesses=images)
    torch.testing.assert_close(mixed.unlabeled, mixed.unlabeled_targets)


def test_the_loss_is_cross_entropy_plus_the_mean_squared_error():
    logits, targets = torch.zeros(2, 2, requires_grad=True), torch.eye(2).requires_grad_()
    objective = mixmatch_loss(logits, targets, logits, targets, 4.0)
    assert torch.stack(objective).tolist() == pytest.approx([math.log(2) + 1, math.log(2), 0.25, 1])
    objective.total.backward()
    assert targets.grad is None and logits.grad.all()
    masked = mixmatch_loss(logits, targets, logits, targets, weights=torch.tensor([True, False]))
    assert masked.unlabeled == 0.125 and masked.accepted == 0.5
