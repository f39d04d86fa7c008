"""The position of a run within its generations and folds, from which the total remaining time follows."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class SeriesPosition(NamedTuple):
    """The time of the later runs is estimated as a linear function of the current run's duration."""

    run_names: tuple[str, ...] = ()  # outermost first
    earlier_seconds: float = 0.0
    later_offset_seconds: float = 0.0
    later_ratio: float = 0.0

    def estimate_later_seconds(self, run_seconds: float) -> float:
        return self.later_offset_seconds + self.later_ratio * run_seconds


SINGLE_RUN = SeriesPosition()
SERIES_POSITION = ContextVar("series_position", default=SINGLE_RUN)


@contextmanager
def enter_series_run(name: str, earlier_seconds: float, time_fraction: float) -> Iterator[None]:
    """Set `SERIES_POSITION` for one run of a series, which may itself be one run of an outer series.

    Args:
        earlier_seconds: The time that the series has taken so far.
        time_fraction: This run's part of the series' remaining time.
    """
    outer = SERIES_POSITION.get()
    position = SeriesPosition(
        (*outer.run_names, name),
        outer.earlier_seconds + earlier_seconds,
        outer.estimate_later_seconds(earlier_seconds),
        (1 + outer.later_ratio) / time_fraction - 1,
    )
    with SERIES_POSITION.set(position):
        yield
