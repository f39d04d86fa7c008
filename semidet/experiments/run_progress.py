"""One progress bar for all stages of a run, which counts down to the end of its series."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from semidet.engine.metrics import MetricsRecord
from semidet.engine.trainer import HookBase
from semidet.experiments.baseline_comparison import BASELINE, SEMI, STAGE_TITLES, BaselineComparison

log = logging.getLogger("semidet")

LOG_INTERVAL_SECONDS = 15.0  # used when standard error is not a terminal
BAR_WIDTH = 16


@contextmanager
def show_progress(comparison: BaselineComparison) -> Iterator[None]:
    """Show a progress bar if standard error is a terminal, and log periodic status lines otherwise."""
    has_bar = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
    progress = RunProgress(comparison, has_bar)
    comparison.progress_hooks = [progress]
    with ExitStack() as stack:
        stack.callback(comparison.progress_hooks.clear)  # the reference cycle would keep the models alive
        if has_bar:
            # A thread draws the bar, so it also counts down during labeling and evaluation.
            console = Console(stderr=True)
            stack.enter_context(
                Live(console=console, get_renderable=progress.render, refresh_per_second=2, transient=True)
            )
        yield


class RunProgress(HookBase):
    """Measures the step time, and describes the stage that `comparison` is in."""

    def __init__(self, comparison: BaselineComparison, has_bar: bool) -> None:
        self._comparison = comparison
        self._series = comparison.context.series_position
        self._has_bar = has_bar
        self._last_log_time = time.monotonic()
        self._step_seconds = 0.0  # the mean of the latest stage that has taken a step

    def before_train(self) -> None:
        self._stage_start_time = time.monotonic()
        self._stage_start_step = self.trainer.budget.completed_steps

    def after_step(self) -> None:
        budget = self.trainer.budget
        now = time.monotonic()
        self._step_seconds = (now - self._stage_start_time) / (
            budget.completed_steps - self._stage_start_step
        )
        if budget.progress >= 1 or (not self._has_bar and now - self._last_log_time >= LOG_INTERVAL_SECONDS):
            log.info("%s", self._format_step_status())
            self._last_log_time = now

    def estimate_remaining_seconds(self) -> float:
        """Return the time to the end of the series. With a step budget, it covers training only."""
        comparison = self._comparison
        budget = comparison.budgets[comparison.arm]
        run_seconds = comparison.metrics.run_seconds
        if budget.seconds is None:
            remaining_seconds = self._estimate_remaining_step_seconds()
        else:
            # A resumed run ends after its deadline, since loading again does not shorten its budget.
            remaining_seconds = max(
                60 * (comparison.context.config.minutes or 0) - run_seconds,
                budget.seconds - budget.elapsed_seconds - comparison.trainer.uncharged_seconds,
                0,
            )
        return remaining_seconds + self._series.estimate_later_seconds(run_seconds + remaining_seconds)

    def _estimate_remaining_step_seconds(self) -> float:
        comparison = self._comparison
        budget = comparison.budgets[comparison.arm]
        assert budget.steps
        seconds = (budget.steps - budget.completed_steps) * self._step_seconds
        if comparison.context.has_baseline and comparison.stage != BASELINE:
            # The baseline continues from the end of burn-in, whose steps cost the same as its own.
            if (baseline := comparison.budgets.get(BASELINE)) and baseline.completed_steps:
                return seconds + baseline.elapsed_seconds * (1 / baseline.progress - 1)
            burn_in_fraction = comparison.trainer.model.schedule.burn_in_fraction
            return seconds + budget.steps * (1 - burn_in_fraction) * self._step_seconds
        return seconds

    @property
    def _is_labeling_pending(self) -> bool:
        return self._comparison.offline_labeling.state.status == "pending"

    def render(self) -> Table:
        comparison = self._comparison
        if comparison.stage == SEMI and self._is_labeling_pending:
            status = self._format_status("Offline labeling")
        elif comparison.budgets[comparison.arm].progress >= 1:
            status = self._format_status("Saving and evaluating")
        else:
            status = self._format_step_status()
        elapsed_seconds = self._series.earlier_seconds + comparison.metrics.run_seconds
        total_seconds = elapsed_seconds + self.estimate_remaining_seconds()
        grid = Table.grid(Column(width=BAR_WIDTH), Column(), padding=(0, 1))
        grid.add_row(
            ProgressBar(total_seconds, elapsed_seconds if self._step_seconds else 0, BAR_WIDTH),
            Text(status, no_wrap=True, overflow="ellipsis"),
        )
        return grid

    def _format_step_status(self) -> str:
        status = self._format_status(STAGE_TITLES[self._comparison.stage])
        record = self._comparison.metrics.record
        return f"{status}, {_format_record(record)}" if record else status

    def _format_status(self, title: str) -> str:
        comparison = self._comparison
        title = ", ".join([*self._series.run_names, title])
        has_step_budget = comparison.budgets[comparison.arm].seconds is None
        if has_step_budget and not self._step_seconds:
            return title
        # Only a time budget limits the offline labeler.
        qualifier = "over " if has_step_budget and self._is_labeling_pending else ""
        minutes, seconds = divmod(round(self.estimate_remaining_seconds()), 60)
        return f"{qualifier}{minutes}:{seconds:02} left. {title}"


def _format_record(record: MetricsRecord) -> str:
    def sum_losses(prefix: str) -> float:
        return sum(value for name, value in record.items() if name.startswith(prefix))

    status = f"step {record['step']}, loss {sum_losses('loss_'):.2f}"
    if (box_count := record["pseudo_boxes_per_image"]) is not None:
        status += f" + {sum_losses('unlabeled_'):.2f}, {box_count:.1f} pseudo-boxes/image"
    return status
