"""Distributed training in two real processes, over gloo on the loopback address."""

import pytest
import torch
from torch.testing import assert_close

from semidet.engine.launch import launch
from tests.engine.two_ranks import CPU, compute_gradients, run_scenarios
from tests.loopback import LOOPBACK


@pytest.fixture(scope="module")
def rank_results():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in LOOPBACK.items():
            patch.setenv(name, value)
        return launch(run_scenarios, CPU, 2)


def test_two_ranks_compute_the_gradient_of_the_combined_batch(rank_results):
    expected = launch(compute_gradients, CPU, 1)
    assert not any("layer1" in name for name in expected)
    for result in rank_results:
        assert_close(result["gradients"], expected, rtol=1e-3, atol=1e-5)


def test_teachers_and_thresholds_are_identical_with_unfrozen_batch_norm(rank_results):
    first, second = rank_results
    assert torch.equal(first["teacher_weights"], second["teacher_weights"])
    assert not torch.equal(*first["teacher_weights"][-2:])
    assert first["thresholds"] == second["thresholds"]


def test_box_regression_stays_class_agnostic(rank_results):
    class_weights = rank_results[0]["regression_weight"].unflatten(0, (-1, 4))
    assert torch.equal(class_weights, class_weights[:1].expand_as(class_weights))


def test_rank_without_pseudo_boxes_does_not_block(rank_results):
    assert min(rank_results[0]["box_counts"]) > 0
    assert rank_results[1]["box_counts"] == [0] * 4


def test_all_ranks_skip_a_step_that_is_non_finite_on_one(rank_results):
    assert [result["batch_count"] for result in rank_results] == [5, 5]
    assert rank_results[0]["teacher_weights"].isfinite().all()


def test_main_rank_clock_ends_the_time_budget(rank_results):
    assert [result["timed_steps"] for result in rank_results] == [4, 4]
