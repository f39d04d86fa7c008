"""What `TeacherStudent` does to the detector, and what can be done with its teacher."""

import copy
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from semidet import TeacherStudent, UserError
from tests.semisup.test_online_crop_classifier import PoolingEncoder, build_online_classifier
from tests.support import build_tiny_detector, make_random_batch


def run_step(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    sum(model.train()(*make_random_batch()).values()).backward()
    optimizer.step()


def get_trainable_names(detector):
    return [name for name, weight in detector.named_parameters() if weight.requires_grad]


@pytest.mark.parametrize("name", ["teacher", "student"])
def test_state_dict_is_accepted_by_safetensors(name, tmp_path):
    model = TeacherStudent(build_tiny_detector())
    run_step(model)
    model.update_teacher()
    state = dict(getattr(model, name).state_dict())
    save_file(state, tmp_path / "weights.safetensors")
    assert_close(load_file(tmp_path / "weights.safetensors"), state)


@pytest.mark.parametrize("wrap", [TeacherStudent, lambda teacher: teacher], ids=["wrapped", "plain"])
def test_teacher_can_be_trained_further(wrap):
    detector = build_tiny_detector()
    detector.backbone.body.stem.requires_grad_(False)
    teacher = TeacherStudent(detector).teacher
    assert get_trainable_names(teacher) == get_trainable_names(detector)
    initial_bias = teacher.rpn.head.cls_logits.bias.clone()
    run_step(wrap(teacher))
    assert not torch.equal(teacher.rpn.head.cls_logits.bias, initial_bias)


def test_parameters_of_a_parent_module_exclude_the_teacher():
    detector = build_tiny_detector()
    parent = torch.nn.ModuleList([TeacherStudent(detector)])
    assert set(parent.parameters()) == set(detector.parameters())


@pytest.mark.parametrize("first_use", ["attribute", "state_dict", "step"])
def test_weights_loaded_before_the_first_step_reach_the_teacher(first_use):
    detector, state = build_tiny_detector(), build_tiny_detector().state_dict()
    model = copy.deepcopy(TeacherStudent(detector, burn_in=0, ema_decay=1.0))
    model.student.load_state_dict(state)
    if first_use == "step":
        run_step(model)
        model.update_teacher()
    if first_use == "state_dict":
        saved_state = model.state_dict()
        assert_close({key: saved_state[f"teacher.{key}"] for key in state}, dict(state))
    else:
        assert_close(model.teacher.state_dict(), state)


def test_weights_loaded_into_the_teacher_are_kept():
    model = TeacherStudent(build_tiny_detector(), burn_in=0, ema_decay=1.0)
    state = build_tiny_detector().state_dict()
    model.teacher.load_state_dict(state)
    run_step(model)
    model.update_teacher()
    assert_close(model.teacher.state_dict(), state)


@pytest.mark.parametrize("name", ["second_opinion", "fixed_teacher", "views"])
@pytest.mark.parametrize("value", ["pretrained", False, torch.nn.ReLU()])
def test_component_of_the_wrong_type_is_rejected_by_name(name, value):
    with pytest.raises(UserError, match=f"^{name} is "):
        TeacherStudent(build_tiny_detector(), **{name: value})


def test_crop_classifier_for_other_classes_is_rejected():
    with pytest.raises(UserError, match="second_opinion has 2 classes, and the detector has 3"):
        TeacherStudent(build_tiny_detector(), second_opinion=build_online_classifier(PoolingEncoder()))


@pytest.mark.parametrize(
    ("step_count", "kwargs", "warning_count"),
    [(8, {}, 0), (20, {}, 1), (20, {"burn_in": 1, "ema_decay": 0.9}, 0)],
)
def test_running_far_past_total_steps_warns_once(step_count, kwargs, warning_count):
    model = TeacherStudent(build_tiny_detector(), total_steps=4, **kwargs)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(step_count):
            model.update_teacher()
    assert [warning.filename for warning in caught] == [__file__] * warning_count
    assert all("total_steps is 4" in str(warning.message) for warning in caught)
