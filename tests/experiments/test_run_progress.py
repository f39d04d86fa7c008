import sys
from unittest import mock

import pytest

import semidet
from semidet.api import train
from semidet.engine import metrics, trainer
from semidet.experiments import run_progress, run_series, time_budget, training_run
from semidet.experiments.baseline_comparison import BaselineComparison
from semidet.experiments.series_position import SERIES_POSITION, SeriesPosition, enter_series_run
from tests.experiments.interrupts import SHORT_RUN_SETTINGS

STEP_SECONDS = 4


@pytest.mark.parametrize("budget", [{"steps": 5, "burn_in_share": 0.4}, {"steps": None, "minutes": 1}])
def test_countdown_covers_the_baseline_and_later_generations(scenes, tmp_path, monkeypatch, capsys, budget):
    now = [0.0]
    predicted_end_times = []
    next_batch = BaselineComparison._next_batch
    after_step = run_progress.RunProgress.after_step

    def advance_clock(comparison):
        now[0] += STEP_SECONDS
        return next_batch(comparison)

    def record_end_time(progress):
        after_step(progress)
        predicted_end_times.append(now[0] + progress.estimate_remaining_seconds())

    for module in (metrics, run_progress, run_series, time_budget, train, trainer, training_run):
        monkeypatch.setattr(module, "time", mock.Mock(monotonic=lambda: now[0]))
    monkeypatch.setattr(BaselineComparison, "_next_batch", advance_clock)
    monkeypatch.setattr(run_progress.RunProgress, "after_step", record_end_time)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    semidet.train(**scenes, **SHORT_RUN_SETTINGS | budget, generations=2, out=tmp_path)
    # A time budget also reserves time to evaluate and save, which take none on this clock.
    tolerance = 0.01 if budget["steps"] else 3 * STEP_SECONDS
    assert predicted_end_times == pytest.approx([now[0]] * round(now[0] / STEP_SECONDS), abs=tolerance)
    assert "left. generation-2, Saving and evaluating" in capsys.readouterr().err


def test_nested_series_include_the_later_folds():
    # Fold 2 of 4 began at 100 s. Its generation 2 of 3 began 30 s later, and takes 30 s.
    with enter_series_run("fold-2", 100, 1 / 3), enter_series_run("generation-2", 30, 1 / 2):
        position = SERIES_POSITION.get()
    assert (position.run_names, position.earlier_seconds) == (("fold-2", "generation-2"), 130)
    assert position.estimate_later_seconds(30) == pytest.approx(30 + 2 * 90)
    assert SERIES_POSITION.get() == SeriesPosition()
