"""The trainer's hooks for the learning rate, checkpoints and signals. `metrics.py` has those for logging."""

import logging
from collections.abc import Callable

from semidet.engine.optimizer import set_learning_rate
from semidet.engine.trainer import HookBase
from semidet.utils.signals import raise_for_signal

log = logging.getLogger("semidet")


class LRScheduler(HookBase):
    """Sets the learning rate from the budget's progress."""

    def before_step(self) -> None:
        set_learning_rate(self.trainer.optimizer, self.trainer.budget.progress)


class PeriodicCheckpointer(HookBase):
    """Calls `save_checkpoint` every `interval_seconds` of training, on a signal and when the budget ends."""

    def __init__(self, save_checkpoint: Callable[[], None], interval_seconds: float) -> None:
        self._save_checkpoint = save_checkpoint
        self._interval_seconds = interval_seconds

    def before_train(self) -> None:
        self._last_save_seconds = self.trainer.budget.elapsed_seconds

    def after_step(self) -> None:
        budget = self.trainer.budget
        is_due = budget.elapsed_seconds - self._last_save_seconds >= self._interval_seconds
        if is_due or budget.progress >= 1 or self.trainer.last_result.signal_number:
            self._save_checkpoint()
            self._last_save_seconds = budget.elapsed_seconds


class StopOnSignal(HookBase):
    """Raises on every rank when any rank has received a signal. It must follow `PeriodicCheckpointer`."""

    def after_step(self) -> None:
        if signal_number := self.trainer.last_result.signal_number:
            log.info(
                "Stopped and saved at step %d. Run again with `resume=True` to continue.",
                self.trainer.budget.completed_steps,
            )
            raise_for_signal(signal_number)
