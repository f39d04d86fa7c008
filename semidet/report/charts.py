"""Chart layout in percent of the plot area. The templates render it, so labels stay HTML text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_POINTS_PER_LINE = 120
MAX_POINTS_WITH_MARKERS = 12


@dataclass(frozen=True)
class Line:
    name: str
    style: str  # a CSS class in report.css
    points: Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    step: float
    unit: str = ""  # "%" shows fractions as percentages, and "AP" as points

    @classmethod
    def from_range(cls, low: float, high: float, unit: str = "", is_rounded: bool = True) -> Axis:
        """Return an axis of about five ticks that covers the range, extended to a tick if `is_rounded`."""
        span = (high - low) or 1
        power = 10 ** math.floor(math.log10(span / 5))
        step = next(power * multiple for multiple in (1, 2, 5, 10) if span / (power * multiple) <= 5 + 1e-9)
        axis_max = math.ceil((low + span) / step - 1e-9) * step if is_rounded else low + span
        return cls(math.floor(low / step + 1e-9) * step, axis_max, step, unit)

    def get_position(self, value: float) -> float:
        """Return the position of `value` in percent of the axis length."""
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        values = np.arange(self.low, self.high + self.step / 1e6, self.step)
        scale = 100 if self.unit else 1
        suffix = "%" if self.unit == "%" else ""
        return [
            (self.get_position(value), f"{round(scale * value, 6) + 0:,.10g}{suffix}")
            for value in values.tolist()
        ]


PERCENT_AXIS = Axis(0, 1, 0.25, "%")


def build_chart(lines: Sequence[Line], x: Axis, y: Axis | str = "") -> dict[str, Any] | None:
    """Return the template context of a line chart, or None if only guide lines have points.

    Args:
        y: An axis, or the unit of an axis from 0 to the highest value.
    """
    if not any(line.points and line.style != "guide" for line in lines):
        return None
    series = [(line, _downsample(line.points)) for line in lines if line.points]
    if isinstance(y, str):
        y = Axis.from_range(0, max(value for _, points in series for _, value in points), y)
    return {
        "x": x,
        "y": y,
        "lines": [
            {
                "name": line.name,
                "style": line.style,
                "points": [
                    (x.get_position(x_value), round(100 - y.get_position(y_value), 2))
                    for x_value, y_value in points
                ],
                "has_markers": len(points) <= MAX_POINTS_WITH_MARKERS and line.style != "guide",
            }
            for line, points in series
        ],
    }


def _downsample(points: Sequence[tuple[float, float]]) -> list[list[float]]:
    chunks = np.array_split(np.array(points, float), min(len(points), MAX_POINTS_PER_LINE))
    return [chunk.mean(0).tolist() for chunk in chunks]
