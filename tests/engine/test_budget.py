from semidet.engine.budget import Budget


def test_time_budget_stops_before_a_step_that_would_exceed_it():
    budget = Budget(seconds=10.0)
    while budget.progress < 1:
        budget.record_step(seconds=3, paused_seconds=0, image_count=1)
    assert budget.completed_steps == 3
