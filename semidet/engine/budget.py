"""The training budget of one arm of a run, in steps or in wall time."""

from dataclasses import dataclass

MIN_SECONDS = 1e-3  # keeps `progress` finite


@dataclass
class Budget:
    """A limit of either `steps` or `seconds`, and the amount consumed. Field names are checkpoint keys.

    Attributes:
        setup_seconds: The time outside of steps that only this arm required.
        pause_fraction: The fraction of each pause that is subtracted from `seconds`. The baseline matches
            this arm's duration, and so absorbs the remainder.
        elapsed_seconds: The training time, excluding pauses.
        image_count: The number of images that the student has trained on, summed over ranks.
    """

    steps: int | None = None
    seconds: float | None = None
    setup_seconds: float = 0.0
    pause_fraction: float = 1.0
    completed_steps: int = 0
    elapsed_seconds: float = 0.0
    image_count: int = 0

    @property
    def progress(self) -> float:
        """The consumed fraction, from 0 to 1."""
        if self.seconds is None:
            assert self.steps
            return self.completed_steps / self.steps
        # A time budget is exhausted when another step of mean duration would exceed it.
        is_exhausted = (
            self.completed_steps > 0
            and self.elapsed_seconds + self.elapsed_seconds / self.completed_steps >= self.seconds
        )
        return 1.0 if is_exhausted else self.elapsed_seconds / self.seconds

    def record_step(self, seconds: float, paused_seconds: float, image_count: int) -> None:
        """Count a step that ended `seconds` after the previous one, including `paused_seconds`."""
        self.completed_steps += 1
        self.elapsed_seconds += seconds - paused_seconds
        self.image_count += image_count
        if self.seconds is not None:
            self.seconds -= self.pause_fraction * paused_seconds

    def record_setup(self, seconds: float) -> None:
        """Count `seconds` of work between steps that only this arm requires. They shorten a time budget."""
        self.setup_seconds += seconds
        if self.seconds is not None:
            self.seconds = max(self.seconds - seconds, self.elapsed_seconds, MIN_SECONDS)

    def match_duration(self, finished: Budget) -> None:
        """Set a time budget to the duration of the `finished` arm. A step budget is unchanged."""
        if self.seconds is not None:
            self.seconds = finished.setup_seconds + finished.elapsed_seconds
