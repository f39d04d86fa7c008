import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from semidet.engine.shampoo import UPDATE_RMS, Shampoo

LEARNING_RATE = 0.02


def build_shampoo(layer, spatial_size=1, bf16=False, weight_decay=0.0):
    groups = [{"params": [layer.weight], "places": spatial_size}, {"params": [layer.bias], "places": 0}]
    return Shampoo([group | {"bf16": bf16} for group in groups], lr=LEARNING_RATE, weight_decay=weight_decay)


def run_steps(layer, optimizer, inputs, targets, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (layer(inputs) - targets).square().mean()
        loss.backward()
        optimizer.step()
    return loss.item()


@pytest.mark.parametrize("bf16", [False, True])
def test_converges_faster_than_adamw_on_correlated_inputs(bf16):
    inputs = torch.randn(256, 32) + 3 * torch.randn(256, 1)
    layer = nn.Linear(32, 32)
    targets = inputs @ torch.randn(32, 32) / 6
    layer_copy = copy.deepcopy(layer)
    adamw = torch.optim.AdamW(layer_copy.parameters(), lr=LEARNING_RATE * UPDATE_RMS, weight_decay=0)
    assert (
        run_steps(layer, build_shampoo(layer, bf16=bf16), inputs, targets, 80)
        < run_steps(layer_copy, adamw, inputs, targets, 80) / 2
    )


@pytest.mark.parametrize(
    ("layer", "shape", "spatial_size"),
    [
        (nn.Conv2d(3, 5, 3), (2, 3, 6, 6), 1),
        (nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last), (2, 3, 6, 6), 1),
        (nn.Conv2d(4, 4, 3, groups=4), (2, 4, 6, 6), 1),
        (nn.Linear(12, 5), (2, 12), 4),
        (nn.Linear(600, 1), (2, 600), 1),
    ],
)
def test_update_is_a_descent_direction_scaled_by_the_learning_rate(layer, shape, spatial_size):
    initial_weight = layer.weight.detach().clone()
    inputs = torch.randn(shape)
    (gradient,) = torch.autograd.grad((layer(inputs) - 1).square().mean(), layer.weight)
    run_steps(layer, build_shampoo(layer, spatial_size), inputs, 1, steps=1)
    update = layer.weight.detach() - initial_weight
    assert update.square().mean().sqrt() == pytest.approx(LEARNING_RATE * UPDATE_RMS, rel=1e-3)
    assert (update * gradient).sum() < 0


def test_zero_gradient_applies_only_weight_decay():
    layer = nn.Linear(4, 4)
    initial_weight = layer.weight.detach().clone()
    run_steps(layer, build_shampoo(layer, weight_decay=0.1), torch.zeros(2, 4), 1, steps=4)
    assert_close(layer.weight, initial_weight * (1 - 4 * LEARNING_RATE * 0.1))


def test_loaded_state_resumes_exactly():
    layer = nn.Conv2d(3, 5, 3)
    inputs = torch.randn(2, 3, 6, 6)
    original_optimizer = build_shampoo(layer)
    run_steps(layer, original_optimizer, inputs, 1, steps=6)
    layer_copy = copy.deepcopy(layer)
    restored_optimizer = build_shampoo(layer_copy)
    restored_optimizer.load_state_dict(copy.deepcopy(original_optimizer.state_dict()))
    assert run_steps(layer, original_optimizer, inputs, 1, steps=6) == run_steps(
        layer_copy, restored_optimizer, inputs, 1, steps=6
    )


def test_updates_vanish_when_the_gradient_vanishes():
    layer = nn.Linear(8, 8)
    optimizer = build_shampoo(layer)
    run_steps(layer, optimizer, torch.randn(4, 8), 1, steps=20)
    run_steps(layer, optimizer, torch.zeros(4, 8), 1, steps=100)
    initial_weight = layer.weight.detach().clone()
    run_steps(layer, optimizer, torch.zeros(4, 8), 1, steps=600)
    assert_close(layer.weight, initial_weight, atol=LEARNING_RATE * UPDATE_RMS, rtol=0)
