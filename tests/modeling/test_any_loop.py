"""`TeacherStudent` in custom training loops, for every architecture."""

import copy

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from semidet import TeacherStudent
from semidet.modeling.families import FAMILIES
from tests.modeling.support import build_family_detector
from tests.support import compute_named_gradients, make_random_batch


@pytest.fixture(params=FAMILIES)
def model(request):
    return TeacherStudent(build_family_detector(request.param), burn_in=0, threshold=0.0)


def compute_loss(model, seed, counts=(2, 1), unlabeled_count=2):
    torch.manual_seed(seed)
    return sum(
        model(
            *make_random_batch(counts), unlabeled=[torch.rand(3, 70, 90) for _ in range(unlabeled_count)]
        ).values()
    )


def get_gradients(model):
    return {name: weight.grad for name, weight in model.student.named_parameters()}


def run_step(model, seed):
    compute_loss(model, seed).backward()
    torch.optim.SGD(model.student.parameters(), lr=0.01).step()
    model.zero_grad()
    model.update_teacher()


def test_gradient_accumulation_counts_as_one_step(model):
    reference = copy.deepcopy(model)
    for seed in (1, 2):
        compute_loss(model, seed).backward()
    assert_close(
        get_gradients(model),
        compute_named_gradients(compute_loss(reference, 1) + compute_loss(reference, 2), reference.student),
    )
    model.update_teacher()
    assert model.schedule.step == 1


def test_grad_scaler_skips_an_overflow_and_then_steps(model):
    optimizer, was_updated = torch.optim.SGD(model.student.parameters(), lr=0.01), []
    for scale in (2.0**60, 4.0):
        scaler, before = torch.amp.GradScaler("cpu", scale), next(model.teacher.parameters()).clone()
        with torch.autocast("cpu", torch.float16):
            total = compute_loss(model, 1)
        optimizer.zero_grad()
        scaler.scale(total).backward()
        scaler.step(optimizer)
        model.update_teacher()
        was_updated.append(not torch.equal(before, next(model.teacher.parameters())))
    assert was_updated == [False, True]


def test_deepcopy_and_state_dict_continue_identically(model):
    loaded = copy.deepcopy(model)
    run_step(model, 1)
    copied = copy.deepcopy(model)
    loaded.load_state_dict(copy.deepcopy(model.state_dict()))
    for replica in (model, copied, loaded):
        run_step(replica, 2)
    for replica in (copied, loaded):
        assert replica.schedule.step == 2
        assert_close(replica.teacher.state_dict(), model.teacher.state_dict(), atol=0, rtol=0)


def test_to_converts_a_trained_wrapper(model):
    run_step(model, 1)
    doubled = copy.deepcopy(model).to(torch.float64)
    assert_close(
        compute_loss(doubled, 2, unlabeled_count=0),
        compute_loss(model, 2, unlabeled_count=0),
        atol=1e-3,
        rtol=1e-3,
    )
    run_step(doubled, 3)
    assert {weight.dtype for weight in doubled.parameters()} == {torch.float64}
    assert all(tensor.is_meta for tensor in model.to("meta").teacher.state_dict().values())


def test_ddp_works_without_find_unused_parameters(model, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped, reference = DistributedDataParallel(model), copy.deepcopy(model)
        # DDP raises in the pass after one with an unused parameter.
        for counts, unlabeled_count in (((0,), 0), ((0, 0), 1), ((2, 1), 2)):
            model.zero_grad()
            compute_loss(wrapped, 1, counts, unlabeled_count).backward()
            assert_close(
                get_gradients(model),
                compute_named_gradients(
                    compute_loss(reference, 1, counts, unlabeled_count), reference.student
                ),
            )
    finally:
        distributed.destroy_process_group()
