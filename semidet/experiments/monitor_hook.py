"""The hook that runs the pseudo-label monitor during training."""

from typing import Any

from semidet.engine.metrics import MetricsRecorder
from semidet.engine.trainer import HookBase
from semidet.experiments.monitoring.monitor import Monitor


class MonitorHook(HookBase):
    """Adds the monitor's metrics to each written record, and requests a record when an evaluation is due."""

    def __init__(self, monitor: Monitor, recorder: MetricsRecorder) -> None:
        self._monitor = monitor
        self._recorder = recorder

    def after_step(self) -> None:
        recorder = self._recorder
        if recorder.should_write or self._monitor.is_due(self.trainer.budget.progress):
            # The baseline is not monitored, so charging this time would bias the comparison.
            with self.trainer.pause_clock():
                recorder.record = self._monitor.extend_record(recorder.record)
            recorder.should_write = True

    def state_dict(self) -> dict[str, Any]:
        return self._monitor.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._monitor.load_state_dict(state)
