import math

import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import sigmoid_focal_loss as torchvision_focal_loss

from semidet.losses import binary_cross_entropy, cross_entropy, focal_loss, sigmoid_focal_loss

NAN = math.nan
INF = math.inf
SOFTMAX_HEADS = [cross_entropy, focal_loss]
SIGMOID_HEADS = [binary_cross_entropy, sigmoid_focal_loss]


@pytest.mark.parametrize("shape", [(5, 3), (130, 3), (40, 20), (2, 3, 4, 5)])
@pytest.mark.parametrize("soft", [False, True])
def test_loss_and_gradient_match_weighted_torch(shape, soft):
    logits = torch.randn(shape, requires_grad=True)
    targets = torch.randn(shape).softmax(1) if soft else torch.randn(shape).argmax(1)
    weights = torch.randn(shape).sum(1).relu()
    actual = cross_entropy(logits, targets, weights)
    expected = F.cross_entropy(logits, targets, reduction="none") * weights
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual.sum(), logits), torch.autograd.grad(expected.sum(), logits)
    )


def test_sigmoid_losses_match_torch():
    logits, targets, weights = 5 * torch.randn(6, 4), torch.rand(6, 4).round(), torch.rand(6, 1)
    expected = F.binary_cross_entropy_with_logits(logits, targets, weights, reduction="none")
    torch.testing.assert_close(binary_cross_entropy(logits, targets.bool(), weights), expected)
    expected = torchvision_focal_loss(logits, targets) * weights
    torch.testing.assert_close(sigmoid_focal_loss(logits, targets, weights), expected)
    torch.testing.assert_close(
        sigmoid_focal_loss(logits, targets, alpha=None), torchvision_focal_loss(logits, targets, alpha=-1)
    )


@pytest.mark.parametrize("loss", SOFTMAX_HEADS + SIGMOID_HEADS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("non_finite", [NAN, INF, -INF])
def test_zero_weight_masks_non_finite_logits(loss, dtype, non_finite):
    logits = torch.tensor([[non_finite, 1.0], [0.0, 1.0]], dtype=dtype, requires_grad=True)
    targets = torch.tensor([[NAN, NAN], [1.0, 0.0]])
    weights = torch.tensor([0.0, 1.0] if loss in SOFTMAX_HEADS else [[0.0], [1.0]])
    losses = loss(logits, targets, weights)
    losses.sum().backward()
    assert (losses[0] == 0).all() and (logits.grad[0] == 0).all()
    assert (losses[1] > 0).all() and (logits.grad[1] != 0).all()
    assert targets[0].isnan().all()


@pytest.mark.parametrize("loss", SOFTMAX_HEADS + SIGMOID_HEADS)
@pytest.mark.parametrize("non_finite", [NAN, INF])
def test_non_finite_logits_propagate_with_nonzero_weight(loss, non_finite):
    weights = torch.tensor([0.1] if loss in SOFTMAX_HEADS else [[0.1]])
    assert loss(torch.tensor([[non_finite, 1.0]]), torch.tensor([[1.0, 0.0]]), weights).sum().isnan()


@pytest.mark.parametrize("loss", SOFTMAX_HEADS + SIGMOID_HEADS)
def test_targets_and_weights_get_no_gradient(loss):
    targets = torch.full((2, 2), 0.5, requires_grad=True)
    weights = torch.ones(2 if loss in SOFTMAX_HEADS else (2, 2), requires_grad=True)
    assert not loss(torch.randn(2, 2), targets, weights).requires_grad


def test_masked_class_does_not_change_loss():
    logits = torch.tensor([[0.0, 0.0, -INF]])
    assert cross_entropy(logits, torch.tensor([0])).item() == pytest.approx(math.log(2))
    assert cross_entropy(logits, torch.tensor([[0.5, 0.5, 0.0]])).item() == pytest.approx(math.log(2))
    assert binary_cross_entropy(logits, torch.zeros(1, 3))[0, 2] == 0


def test_label_on_masked_class_has_large_finite_loss():
    assert cross_entropy(torch.tensor([[0.0, -INF]]), torch.tensor([1])).item() == 1e5


def test_focal_loss_at_one_half_is_a_quarter_of_the_cross_entropy():
    logits, label = torch.zeros(1, 2), torch.tensor([0])
    assert focal_loss(logits, label).item() == pytest.approx(math.log(2) / 4)
    assert focal_loss(logits, label, torch.tensor([3.0])).item() == pytest.approx(3 * math.log(2) / 4)
    assert focal_loss(logits, label, gamma=0).item() == pytest.approx(math.log(2))


def test_focal_loss_is_minimal_at_soft_target():
    targets = torch.tensor([[0.7, 0.2, 0.1]])
    logits = targets.log().requires_grad_()
    focal_loss(logits, targets).backward()
    torch.testing.assert_close(logits.grad, torch.zeros(1, 3))


@pytest.mark.parametrize("gamma", [0, 0.5, 1, 2])
def test_focal_loss_has_a_finite_gradient_on_a_perfect_prediction(gamma):
    logits = torch.tensor([[200.0, 0.0]], requires_grad=True)
    focal_loss(logits, torch.tensor([0]), gamma=gamma).backward()
    assert logits.grad.isfinite().all()
