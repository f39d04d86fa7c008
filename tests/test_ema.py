import copy
import math

import pytest
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from semidet.ema import ema_update
from semidet.errors import UserError


def make_constant_model(value):
    model = nn.Sequential(nn.Conv2d(2, 2, 1, bias=False), nn.BatchNorm2d(2), FrozenBatchNorm2d(2))
    for tensor in model.state_dict().values():
        tensor.fill_(value)
    return model


def get_state_values(model):
    return {name: tensor.unique().item() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize(("decay", "expected"), [(0.75, 3), (0, 9), (1, 1)])
def test_floats_are_averaged_and_integers_copied(decay, expected):
    teacher, student = make_constant_model(1), make_constant_model(9)
    ema_update(teacher, student, decay)
    averaged = get_state_values(teacher)
    assert averaged.pop("1.num_batches_tracked") == 9
    assert set(averaged.values()) == {expected}
    assert set(get_state_values(student).values()) == {9}


def test_the_update_is_in_place_and_records_no_graph():
    teacher = make_constant_model(1)
    weight, address = teacher[0].weight, teacher[0].weight.data_ptr()
    ema_update(teacher, make_constant_model(9), 0.5)
    assert teacher[0].weight is weight and weight.data_ptr() == address and weight.grad_fn is None


def test_frozen_weights_are_unchanged():
    student = nn.Linear(20, 20)
    teacher = copy.deepcopy(student)
    for _ in range(20):
        ema_update(teacher, student, 0.999)
    assert torch.equal(teacher.weight, student.weight)


def test_tied_weight_is_updated_once():
    teacher, student = make_constant_model(1), make_constant_model(9)
    for model in teacher, student:
        model[1].bias = model[1].weight
    ema_update(teacher, student, 0.75)
    assert teacher[1].weight.tolist() == [3, 3]


def test_non_persistent_buffers_are_unchanged():
    teacher, student = make_constant_model(1), make_constant_model(9)
    teacher.register_buffer("attention_mask", torch.tensor(-math.inf), persistent=False)
    ema_update(teacher, student, 0.5)
    assert teacher.attention_mask == -math.inf


@pytest.mark.parametrize(
    "wrap", [nn.Module.bfloat16, nn.DataParallel, lambda model: torch.compile(model, backend="eager")]
)
def test_the_student_may_be_wrapped_or_in_half_precision(wrap):
    teacher = make_constant_model(1)
    ema_update(teacher, wrap(make_constant_model(9)), 0.75)
    assert get_state_values(teacher)["0.weight"] == 3 and teacher[0].weight.dtype == torch.float32


@pytest.mark.parametrize(
    ("teacher", "student", "decay", "message"),
    [
        (make_constant_model(1), make_constant_model(9), 999, "between 0 and 1"),
        (make_constant_model(1), make_constant_model(9)[:2], 0.5, "only the teacher has '2.bias'"),
        (
            make_constant_model(1)[:1],
            nn.Sequential(nn.Conv2d(2, 1, 1, bias=False)),
            0.5,
            r"'0.weight' has shape \(2, 2",
        ),
        (make_constant_model(1).bfloat16(), make_constant_model(9), 0.5, "Keep the teacher in float32"),
    ],
)
def test_invalid_argument_raises_and_leaves_teacher_unchanged(teacher, student, decay, message):
    with pytest.raises(UserError, match=message):
        ema_update(teacher, student, decay)
    assert set(get_state_values(teacher).values()) == {1}
