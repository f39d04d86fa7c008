"""TemporalEnsemble, SelfAdaptiveThreshold and DistributionAlignment."""

import io
import math

import pytest
import torch
from torch import nn

from semidet.losses import DistributionAlignment, SelfAdaptiveThreshold, TemporalEnsemble

CLASS_0_LOGITS = torch.tensor([[1.0, 0.0]]).log()
CLASS_1_LOGITS = torch.tensor([[0.0, 1.0]]).log()
parametrize_modules = pytest.mark.parametrize(
    "build_module",
    [lambda: TemporalEnsemble(4, 2), lambda: SelfAdaptiveThreshold(2), lambda: DistributionAlignment([1, 3])],
)


def update_module(module, logits):
    return (
        module.update(torch.arange(len(logits)), logits)
        if isinstance(module, TemporalEnsemble)
        else module(logits)
    )


def test_ensemble_bias_correction_is_per_example():
    ensemble = TemporalEnsemble(3, 2, decay=0.5)
    assert ensemble.update(torch.tensor([0]), CLASS_0_LOGITS).tolist() == [[1, 0]]
    ensemble.update(torch.tensor([0, 1]), CLASS_1_LOGITS.expand(2, 2))
    # The first example has Z = (0.25, 0.5) and a correction of 1 - 0.5^2.
    torch.testing.assert_close(ensemble(torch.arange(3)), torch.tensor([[1 / 3, 2 / 3], [0, 1], [0.5, 0.5]]))
    assert ensemble.seen(torch.arange(3)).tolist() == [True, True, False]


def test_repeated_index_accumulates_both_predictions():
    targets = TemporalEnsemble(3, 2).update(torch.tensor([1, 1]), torch.cat([CLASS_0_LOGITS, CLASS_1_LOGITS]))
    assert targets.tolist() == [[0.5, 0.5]] * 2


def test_ensemble_supports_dense_logits():
    logits = torch.randn(2, 3, 4, 5)
    torch.testing.assert_close(update_module(TemporalEnsemble(2, 3, size=(4, 5)), logits), logits.softmax(1))


def test_the_self_adaptive_threshold_follows_its_equation():
    threshold = SelfAdaptiveThreshold(2, decay=0.5)
    # Confidence goes from 0.5 to 0.7, and the marginal from (0.5, 0.5) to (0.7, 0.3).
    assert threshold(torch.tensor([[0.9, 0.1]]).log()).tolist() == pytest.approx([0.7, 0.3])
    assert threshold.eval()(CLASS_1_LOGITS).tolist() == pytest.approx([0.7, 0.3])


def test_running_alignment_removes_constant_bias():
    alignment, logits = DistributionAlignment([1, 3], decay=0.5), torch.tensor([[0.9, 0.1]]).log()
    torch.testing.assert_close(alignment.eval()(logits), logits)
    alignment.train()
    for _ in range(30):
        aligned = alignment(logits)
    torch.testing.assert_close(aligned.exp(), torch.tensor([[0.25, 0.75]]))


@parametrize_modules
def test_state_dict_round_trip_resumes_exactly(build_module):
    module, resumed = build_module(), build_module()
    file = io.BytesIO()
    logits = torch.randn(2, 4, 2)
    update_module(module, logits[0])
    torch.save(module.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    expected = update_module(module, logits[1])
    assert torch.equal(update_module(resumed, logits[1]), expected)
    assert not torch.equal(update_module(build_module(), logits[1]), expected)


@parametrize_modules
def test_buffers_follow_device_but_not_half_precision(build_module):
    module = build_module()
    nn.Sequential(module).to("meta", torch.bfloat16)
    assert {(buffer.device.type, buffer.dtype) for buffer in module.buffers()} == {("meta", torch.float32)}
    assert update_module(module, torch.zeros(4, 2, device="meta")).is_meta


@parametrize_modules
def test_state_is_detached_and_ignores_empty_or_non_finite_batches(build_module):
    module, untouched = build_module(), build_module()
    logits = torch.randn(4, 2, requires_grad=True)
    for invalid_logits in torch.zeros(0, 2), torch.full((4, 2), math.nan), torch.full((4, 2), -math.inf):
        update_module(module, invalid_logits)
    torch.testing.assert_close(module.state_dict(), untouched.state_dict())
    assert not update_module(module, logits).requires_grad
    assert not any(buffer.requires_grad for buffer in module.buffers())
