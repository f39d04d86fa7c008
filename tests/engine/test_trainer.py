from itertools import repeat

import pytest
import torch
from torch.testing import assert_close

from semidet import TeacherStudent, UserError
from semidet.data.loader import LabeledSample
from semidet.engine.budget import Budget
from semidet.engine.hooks import LRScheduler
from semidet.engine.launch import launch
from semidet.engine.optimizer import build_optimizer
from semidet.engine.trainer import MAX_CONSECUTIVE_SKIPPED_STEPS, HookBase, Trainer
from semidet.utils.device import select_device
from tests.support import build_tiny_detector, make_random_batch


class RecordingHook(HookBase):
    def __init__(self):
        self.calls = []
        self.total_losses = []

    def before_train(self):
        self.calls.append("before_train")

    def before_step(self):
        self.calls.append("before_step")

    def after_step(self):
        self.calls.append("after_step")
        self.total_losses.append(sum(self.trainer.last_result.losses.values()))

    def after_train(self):
        self.calls.append("after_train")


class SeedHook(HookBase):
    def before_step(self):
        torch.manual_seed(0)


def make_batch(path, pixel_offset=0.0):
    (image,), (target,) = make_random_batch([2])
    return [LabeledSample(image + pixel_offset, target, path)], []


def build_trainer(steps, precision="float32"):
    model = TeacherStudent(build_tiny_detector(norm="live"), steps)
    device_config = select_device("cpu", precision)
    optimizer = build_optimizer(model.student, 2e-3, 2e-3, 0.05, device_config)
    return launch(lambda distributed: Trainer(model, optimizer, device_config, distributed), device_config, 1)


def test_loss_decreases():
    trainer = build_trainer(30)
    hook = RecordingHook()
    trainer.fit(repeat(make_batch("a.jpg")).__next__, Budget(30), [LRScheduler(), hook])
    assert len(hook.total_losses) == 30
    assert hook.total_losses[-1] < hook.total_losses[0] / 2


def test_stop_condition_ends_fit_and_next_fit_continues_the_budget():
    trainer = build_trainer(3)
    budget = Budget(3)
    next_batch = repeat(make_batch("a.jpg")).__next__
    trainer.fit(next_batch, budget, stop_condition=lambda: budget.completed_steps == 2)
    assert budget.completed_steps == 2
    hook = RecordingHook()
    trainer.fit(next_batch, budget, [hook])
    assert hook.calls == ["before_train", "before_step", "after_step", "after_train"]


def test_repeated_non_finite_steps_raise_and_change_no_weights():
    trainer = build_trainer(3)
    model = trainer.model
    hook = RecordingHook()
    initial_state = {name: tensor.clone() for name, tensor in model.teacher.state_dict().items()}
    with pytest.raises(UserError, match=r"loss_\w+ was not finite .* bad.jpg"):
        trainer.fit(repeat(make_batch("bad.jpg", torch.nan)).__next__, Budget(3), [LRScheduler(), hook])
    assert hook.calls == ["before_train", *["before_step"] * 5, "after_train"]
    assert not trainer.optimizer.state
    assert_close(dict(model.teacher.state_dict()), initial_state)
    assert all(torch.equal(weight, initial_state[name]) for name, weight in model.student.named_parameters())


def test_training_continues_after_one_non_finite_step(caplog):
    trainer = build_trainer(2)
    hook = RecordingHook()
    batches = [make_batch("a.jpg"), make_batch("bad.jpg", torch.nan), make_batch("b.jpg")]
    trainer.fit(iter(batches).__next__, Budget(2), [LRScheduler(), hook])
    assert len(hook.total_losses) == 2
    for detector in (trainer.model.student, trainer.model.teacher):
        assert all(buffer.isfinite().all() for buffer in detector.buffers())
    assert "bad.jpg" in caplog.text


def test_float16_overflow_lowers_the_loss_scale_which_a_checkpoint_restores(caplog):
    trainer = build_trainer(1, "float16")
    scaler_state = trainer.gradient_scaler.state_dict()
    trainer.gradient_scaler.load_state_dict(scaler_state | {"scale": 2.0**60, "backoff_factor": 2.0**-7})
    dtypes = set()
    trainer.model.student.rpn.head.register_forward_hook(lambda _, __, output: dtypes.add(output[0][0].dtype))
    hook = RecordingHook()
    trainer.fit(repeat(make_batch("a.jpg")).__next__, Budget(1), [LRScheduler(), hook])
    assert dtypes == {torch.float16}
    assert hook.calls.count("before_step") > MAX_CONSECUTIVE_SKIPPED_STEPS
    assert len(hook.total_losses) == 1
    assert "Skipped" not in caplog.text

    resumed = build_trainer(1, "float16")
    resumed.load_state_dict(trainer.state_dict())
    assert resumed.gradient_scaler.state_dict() == trainer.gradient_scaler.state_dict() != scaler_state


def test_float16_gradients_are_unscaled():
    gradients = []
    for precision in ("float32", "float16"):
        torch.manual_seed(0)
        trainer = build_trainer(1, precision)
        trainer.fit(repeat(make_batch("a.jpg")).__next__, Budget(1), [SeedHook(), LRScheduler()])
        gradients.append(trainer.model.student.rpn.head.cls_logits.bias.grad)
    assert_close(*gradients, rtol=0.1, atol=0.01)


def test_float16_gradient_that_is_not_finite_at_any_scale_raises():
    trainer = build_trainer(1, "float16")
    trainer.gradient_scaler.load_state_dict(trainer.gradient_scaler.state_dict() | {"scale": 2.0})
    trainer.model.student.rpn.head.cls_logits.bias.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(UserError, match="the gradient was not finite"):
        trainer.fit(repeat(make_batch("a.jpg")).__next__, Budget(1), [LRScheduler()])
