"""The report's tables and charts of the error analysis, which `ErrorAnalysis.summarize` provides."""

from typing import Any

import numpy as np

from semidet.evaluation.average_precision import RECALL_THRESHOLDS
from semidet.evaluation.confusion import build_confusion_matrix
from semidet.report.charts import PERCENT_AXIS, Line, build_chart
from semidet.report.figures import Json

MAX_MATRIX_CLASSES = 32
CLASS_LINE_STYLES = ("second", "third", "fourth", "fifth")
SPARKLINE_STRIDE = 4  # in points of recall


def build_error_figures(analysis: Json) -> dict[str, Any]:
    """Return the template context for `analysis`."""
    class_rows = _build_class_rows(analysis)
    return {
        "class_rows": class_rows,
        "pr_chart": _build_pr_chart(analysis, [row["name"] for row in class_rows]),
        "matrix": build_confusion_matrix(
            analysis["confusion"], analysis["class_metrics"], MAX_MATRIX_CLASSES
        ),
    }


def _build_class_rows(analysis: Json) -> list[dict[str, Any]]:
    """Return a row per class with validation boxes, by ascending AP50."""
    # The cells are sorted by descending count, so each label's largest one is written last.
    confusions = {
        cell["label"]: cell
        for cell in reversed(analysis["confusion"])
        if cell["predicted"] not in (None, cell["label"])
    }
    rows = [
        metrics
        | {
            "name": name,
            "confusion": confusions.get(name),
            "curve": _to_points(analysis["pr_curves"][name])[::SPARKLINE_STRIDE],
        }
        for name, metrics in analysis["class_metrics"].items()
        if metrics["boxes"]
    ]
    return sorted(rows, key=lambda row: row["AP50"])


def _build_pr_chart(analysis: Json, names: list[str]) -> dict[str, Any] | None:
    """Chart the mean curve of the classes `names`, and the curves of the first few."""
    curves = [analysis["pr_curves"][name] for name in names]
    lines = [
        Line(name, f"{style} thin", _to_points(curve))
        for style, name, curve in zip(CLASS_LINE_STYLES, names, curves, strict=False)
    ]
    if len(names) == 1:
        lines = [Line(names[0], "first", lines[0].points)]
    elif names:
        lines.insert(0, Line("Mean of all classes", "first", _to_points(np.mean(curves, 0).tolist())))
    return build_chart(lines, PERCENT_AXIS, PERCENT_AXIS)


def _to_points(precisions: list[float]) -> list[tuple[float, float]]:
    return list(zip(RECALL_THRESHOLDS.tolist(), precisions, strict=True))
