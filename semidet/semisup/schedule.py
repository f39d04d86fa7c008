"""The burn-in length and the teacher's EMA decay, both scaled to the length of the run."""

from dataclasses import dataclass

BURN_IN_FRACTION = 0.25
# The EMA window, 1 / (1 - decay), as a fraction of the total steps.
EMA_WINDOW_FRACTION = 0.04
MIN_EMA_WINDOW_STEPS = 4.0
# The student changes quickly during burn-in, so the window is at most this fraction of the elapsed steps.
BURN_IN_EMA_WINDOW_FRACTION = 0.1
DEFAULT_TOTAL_STEPS = 2000


@dataclass
class TeacherSchedule:
    total_steps: float
    burn_in: int | None  # in steps; None means `burn_in_fraction * total_steps`
    burn_in_fraction: float = BURN_IN_FRACTION
    step: int = 0

    @property
    def is_burn_in_over(self) -> bool:
        burn_in_steps = self.burn_in_fraction * self.total_steps if self.burn_in is None else self.burn_in
        return self.step >= burn_in_steps

    def update_total_steps(self, progress: float) -> None:
        """Estimate `total_steps` of a time-limited run from `progress`, the elapsed fraction."""
        if progress > 0:
            self.total_steps = self.step / progress

    def get_ema_decay(self, fixed_decay: float | None) -> float:
        """Return the decay of the next EMA update.

        Burn-in also caps `fixed_decay`, so that the teacher does not retain the random initialization.
        """
        window_steps = max(MIN_EMA_WINDOW_STEPS, EMA_WINDOW_FRACTION * self.total_steps)
        decay = 1 - 1 / window_steps if fixed_decay is None else fixed_decay
        if self.is_burn_in_over:
            return decay
        return min(decay, 1 - 1 / max(1, BURN_IN_EMA_WINDOW_FRACTION * self.step))
