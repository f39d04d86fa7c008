"""Mean Teacher, the Pi model, entropy minimization and the ramp-up schedule."""

import math

import pytest
import torch

from semidet.losses import (
    entropy_minimization_loss,
    mean_teacher_consistency,
    pi_model_consistency,
    ramp_up_weight,
)

P = torch.tensor([[0.5, 0.5]]).log()
Q = torch.tensor([[0.9, 0.1]]).log()
KL_QP = 0.9 * math.log(0.9 / 0.5) + 0.1 * math.log(0.1 / 0.5)
KL_PQ = 0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(0.5 / 0.1)


@pytest.mark.parametrize("loss", [mean_teacher_consistency, pi_model_consistency])
def test_opposite_one_hots_have_consistency_two_and_equal_ones_zero(loss):
    one_hots = torch.eye(2).log()
    assert loss(one_hots, one_hots.flip(0)) == 2
    assert loss(one_hots, one_hots.flip(0), weights=torch.tensor([True, False])) == 1
    assert loss(one_hots, one_hots) == 0 == loss(one_hots, one_hots, divergence="kl")


def test_kl_direction_and_pi_model_symmetry():
    assert mean_teacher_consistency(P, Q, divergence="kl").item() == pytest.approx(KL_QP)
    assert pi_model_consistency(P, Q, divergence="kl").item() == pytest.approx((KL_QP + KL_PQ) / 2)


@pytest.mark.parametrize("divergence", ["mse", "kl"])
def test_teacher_is_detached_and_second_pass_is_not(divergence):
    first, second = P.clone().requires_grad_(), Q.clone().requires_grad_()
    mean_teacher_consistency(first, second, divergence=divergence).backward()
    assert first.grad[0, 0] < 0 and second.grad is None
    first.grad = None
    pi_model_consistency(first, second, divergence=divergence).backward()
    assert first.grad[0, 0] < 0 < second.grad[0, 0]


@pytest.mark.parametrize("classes", [2, 10])
def test_entropy_of_uniform_and_one_hot_predictions(classes):
    assert entropy_minimization_loss(torch.zeros(3, classes)).item() == pytest.approx(math.log(classes))
    assert entropy_minimization_loss(torch.eye(classes).log()) == 0


def test_entropy_minimization_increases_top_logit():
    logits = Q.clone().requires_grad_()
    entropy_minimization_loss(logits).backward()
    assert logits.grad[0, 0] < 0 < logits.grad[0, 1]


def test_ramp_up_saturates_at_maximum():
    weights = [ramp_up_weight(step, 10, 3.0) for step in (0, 5, 10, 99)]
    assert weights == pytest.approx([3 * math.exp(-5), 3 * math.exp(-1.25), 3, 3])
    assert [ramp_up_weight(step, 10, shape="linear") for step in (0, 5, 99)] == [0, 0.5, 1]
    assert ramp_up_weight(0, 0) == 1
