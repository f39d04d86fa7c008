"""The hooks that average the training metrics and write `metrics.jsonl`."""

import json
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from semidet.engine.trainer import HookBase
from semidet.utils.file_io import atomic_write

type MetricsRecord = dict[str, Any]


class MetricsRecorder(HookBase):
    """Averages the metrics since the last written record. It must precede the hooks that read `record`.

    Attributes:
        arm: The name of the arm that is being trained.
        record: The line of `metrics.jsonl` for the latest step. Later hooks may extend it.
        should_write: Whether `MetricsWriter` writes `record`. Later hooks may set it.
    """

    def __init__(self, start_time: float, interval_steps: int) -> None:
        self.arm = ""
        self.record: MetricsRecord = {}
        self.should_write = False
        self._start_time = start_time
        self._interval_steps = interval_steps
        self._window: list[tuple[dict[str, float], float | None]] = []

    @property
    def run_seconds(self) -> float:
        """The wall time since the run started, excluding the time between a stop and its resume."""
        return time.monotonic() - self._start_time

    def after_step(self) -> None:
        result = self.trainer.last_result
        budget = self.trainer.budget
        # Readers sum the losses by prefix, and the loss names of one-stage detectors have none.
        losses = {
            name if name.startswith(("loss_", "unlabeled_")) else f"loss_{name}": value
            for name, value in result.losses.items()
        }
        self._window.append((losses, result.pseudo_boxes_per_image))
        mean_losses = {
            name: fmean(step_losses[name] for step_losses, _ in self._window if name in step_losses)
            for name in losses
        }
        box_counts = [box_count for _, box_count in self._window if box_count is not None]
        self.record = {
            "arm": self.arm,
            "step": budget.completed_steps,
            "seconds": round(self.run_seconds, 2),
            "progress": round(budget.progress, 4),
            **mean_losses,
            "pseudo_boxes_per_image": fmean(box_counts) if box_counts else None,
        }
        self.should_write = self.trainer.is_done or budget.completed_steps % self._interval_steps == 0

    def clear_window(self) -> None:
        self._window.clear()

    def state_dict(self) -> dict[str, Any]:
        return {"window": list(self._window), "seconds": self.run_seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._window = list(state["window"])
        self._start_time -= state["seconds"]


class MetricsWriter(HookBase):
    """Appends records to `metrics.jsonl`. A checkpoint stores the lines, so a resumed run repeats none.

    Args:
        path: None on a rank that writes no files.
    """

    def __init__(self, recorder: MetricsRecorder, path: Path | None) -> None:
        self._recorder = recorder
        self._path = path
        self._lines: list[str] = []

    def before_train(self) -> None:
        """Remove the lines that an interrupted run wrote after its last checkpoint."""
        if self._path:
            with atomic_write(self._path) as file:
                file.write("".join(self._lines).encode())

    def after_step(self) -> None:
        if not self._recorder.should_write:
            return
        self._recorder.clear_window()
        if self._path:
            self._lines.append(json.dumps(self._recorder.record) + "\n")
            with self._path.open("a", encoding="utf-8") as file:
                file.write(self._lines[-1])

    def state_dict(self) -> dict[str, Any]:
        return {"lines": list(self._lines)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._lines = list(state["lines"])
