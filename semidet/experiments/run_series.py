"""Runs that share a directory, its settings and its time budget: generations, a refit or folds."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from semidet.config.train_config import TrainConfig, override_config, save_config
from semidet.data import TrainingData
from semidet.engine.run_directory import CHECKPOINT_FILE, CONFIG_FILE, Run, is_finished, lock_output_directory
from semidet.errors import UserError
from semidet.experiments.checkpointer import RunCheckpointer, restore_settings
from semidet.experiments.run_context import RunInputs
from semidet.experiments.series_position import enter_series_run
from semidet.experiments.time_budget import TimeBudgetError
from semidet.experiments.training_run import load_finished_run
from semidet.utils.cluster import is_main_process

log = logging.getLogger("semidet")

# Takes the config, the data, the output directory and the start time.
TrainFunction = Callable[[TrainConfig, TrainingData, Path, float], Run]

SUMMARY_RESERVE_SECONDS = 2.0
MIN_RUN_MINUTES = 0.001


class RunSeries:
    """A context manager that trains runs in sequence, and divides the remaining time by their weights.

    Args:
        inputs: The series' inputs, with the unresolved config.
        total_time_weight: The sum of `time_weight` over all calls of `run`.

    Raises:
        UserError: If the directory holds a series that began with other settings or data.
    """

    def __init__(self, inputs: RunInputs, total_time_weight: float) -> None:
        self._config = inputs.config
        self._output_directory = inputs.output_directory
        self._start_time = inputs.start_time
        self._remaining_time_weight = total_time_weight
        self._runs: dict[str, Run] = {}
        self._checkpointer = RunCheckpointer(inputs, is_series=True)
        self._checkpointer.read()

    def __enter__(self) -> Self:
        if is_main_process():
            self._checkpointer.write(None)
            save_config(self._config, self._output_directory / CONFIG_FILE, exclude_unset=True)
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        # A `UserError` before the first run leaves the directory empty, so that it can be reused.
        if isinstance(error, UserError) and is_main_process() and not self._has_started():
            for name in (CONFIG_FILE, CHECKPOINT_FILE):
                (self._output_directory / name).unlink()

    @property
    def elapsed_seconds(self) -> float:
        """The wall time of the series over all resumes, excluding the time between them."""
        return time.monotonic() - self._start_time

    def run(
        self, name: str, train: TrainFunction, config: TrainConfig, data: TrainingData, time_weight: float = 1
    ) -> Run:
        """Return the run in the subdirectory `name`, after training or resuming it if it is unfinished."""
        run_directory = self._output_directory / name
        call_time = time.monotonic()
        if is_finished(run_directory):
            log.info("%s has already finished.", name)
            run = load_finished_run(run_directory)
        else:
            # The runs are compared or pooled, so a download that succeeds later must not change the method.
            if self._is_classifier_unavailable():
                config = override_config(config, second_opinion="none")
            if self._get_labeler_skip():
                config = override_config(config, offline_labeler="none")
            run = self._train_run(
                run_directory, train, config, data, time_weight / self._remaining_time_weight
            )
        self._runs[name] = run
        self._remaining_time_weight -= time_weight
        # Time that the run spent before this process started counts against the budget too.
        self._start_time -= max(0, run.summary["seconds"] - (time.monotonic() - call_time))
        return run

    def get_record(self) -> dict[str, Any]:
        """Return the series' `inputs` and all its runs' `events`, for `summary.json`.

        An event that not every run logged is prefixed with the run's name.
        """
        events_by_run = {name: run.summary.get("events", []) for name, run in self._runs.items()}
        common_events = set.intersection(*map(set, events_by_run.values()))
        merged_events = (
            event if event in common_events else f"{name}: {event.strip()}"
            for name, events in events_by_run.items()
            for event in events
        )
        record = {"inputs": self._checkpointer.inputs, "events": list(dict.fromkeys(merged_events))}
        if labeler_skip := self._get_labeler_skip():
            record["offline_labeler"] = labeler_skip
        return record | ({"second_opinion": "unavailable"} if self._is_classifier_unavailable() else {})

    def _is_classifier_unavailable(self) -> bool:
        first_run = next(iter(self._runs.values()), None)
        return first_run is not None and first_run.summary.get("second_opinion") == "unavailable"

    def _get_labeler_skip(self) -> dict[str, Any] | None:
        """Return the first run's `offline_labeler` entry, if the network or the clock caused a skip."""
        first_run = next(iter(self._runs.values()), None)
        entry = first_run.summary.get("offline_labeler", {}) if first_run else {}
        return entry if entry.get("status") in ("unavailable", "too_little_time") else None

    def _train_run(
        self,
        run_directory: Path,
        train: TrainFunction,
        config: TrainConfig,
        data: TrainingData,
        time_fraction: float,
    ) -> Run:
        if total_minutes := self._config.minutes:
            remaining_minutes = total_minutes - (self.elapsed_seconds + SUMMARY_RESERVE_SECONDS) / 60
            minutes = max(MIN_RUN_MINUTES, round(time_fraction * remaining_minutes, 3))
            config = override_config(config, minutes=minutes)
        config = restore_settings(config, run_directory, keep_minutes=True)
        duration = f" for {config.minutes:.1f} minutes" if total_minutes else ""
        log.info("Training %s%s.", run_directory.name, duration)
        try:
            with (
                lock_output_directory(run_directory, resume=True),
                enter_series_run(run_directory.name, self.elapsed_seconds, time_fraction),
            ):
                return train(config, data, run_directory, time.monotonic())
        except TimeBudgetError as error:
            resume_hint = ", and add `resume=True` to keep the finished runs" if self._has_started() else ""
            raise TimeBudgetError(
                f"`minutes={total_minutes:g}` is for all the runs together, and leaves too little time for "
                f"{run_directory.name}. Increase it{resume_hint}."
            ) from error

    def _has_started(self) -> bool:
        return any(path.is_dir() for path in self._output_directory.iterdir())
