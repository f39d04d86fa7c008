"""Results over seeds as Markdown tables, verdicts and plots."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from scipy import stats


class Estimate(NamedTuple):
    """A mean over seeds and the half-width of its 95% t interval."""

    mean: float
    margin: float

    def __str__(self) -> str:
        return f"{self.mean:.1f} ± {self.margin:.1f}"

    @property
    def is_positive(self) -> bool:
        return self.mean > self.margin


def estimate_mean(values: ArrayLike) -> Estimate:
    """Estimate the mean of `values`. Differences between runs of one seed give a paired interval."""
    sample = np.asarray(values, dtype=float)
    return Estimate(float(sample.mean()), float(stats.t.ppf(0.975, len(sample) - 1) * stats.sem(sample)))


def format_table(header: Sequence[str], rows: Mapping[str, Sequence[ArrayLike]]) -> str:
    """Format a Markdown table of estimates. Each cell of `rows` holds one value per seed."""
    cells = [[name, *(str(estimate_mean(values)) for values in row)] for name, row in rows.items()]
    return (
        "\n".join("| " + " | ".join(line) + " |" for line in [header, ["---"] * len(header), *cells]) + "\n"
    )


def format_verdict(statement: str, is_supported: bool, evidence: object) -> str:
    return f"- {'Held' if is_supported else 'NOT SHOWN'}: {statement} ({evidence})"


def check_positive_mean(statement: str, differences: ArrayLike) -> str:
    difference = estimate_mean(differences)
    return format_verdict(statement, difference.is_positive, difference)


def plot_estimates(axes: Axes, rows: Mapping[str, np.ndarray], label: str, reference: float = 0.0) -> None:
    means, margins = zip(*(estimate_mean(values) for values in rows.values()), strict=True)
    axes.errorbar(means, list(rows), xerr=margins, fmt="o", capsize=2)
    axes.axvline(reference, color="gray", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel(label)
