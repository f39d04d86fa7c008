"""Settings for a short run, and helpers that interrupt it at a given step."""

import json
from unittest import mock

from semidet.experiments.baseline_comparison import BaselineComparison
from tests.support import TINY

# Burn-in ends after step 4.
SHORT_RUN_SETTINGS = TINY | {
    "steps": 10,
    "burn_in_share": 0.35,
    "batch_size": 2,
    "threshold": 0.0,
    "looks": 0,
}


class Killed(BaseException):
    """Simulates SIGKILL: no checkpoint is written after it."""


def kill():
    raise Killed


def before_step(stage, step, callback=kill):
    """Return a patch that calls `callback` before the 1-based `step`, if that step is in `stage`."""
    next_batch = BaselineComparison._next_batch

    def patched_next_batch(comparison):
        if (comparison.stage, comparison.budgets[comparison.arm].completed_steps + 1) == (stage, step):
            callback()
        return next_batch(comparison)

    return mock.patch.object(BaselineComparison, "_next_batch", patched_next_batch)


def read_metrics(directory):
    """Return the records of metrics.jsonl, without their timestamps."""
    lines = (directory / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) | {"seconds": None} for line in lines]
