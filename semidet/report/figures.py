"""The report's charts and tables, built from a run's metrics and summary."""

from collections.abc import Mapping, Sequence
from typing import Any

from semidet.report.charts import PERCENT_AXIS, Axis, Line, build_chart

Json = Mapping[str, Any]
MIN_BOXES_PER_BIN = 3  # the precision of a smaller reliability bin is noise


def build_training_charts(records: Sequence[Json], data: Json) -> dict[str, Any]:
    def build_line(name: str, style: str, key: str) -> Line:
        return Line(
            name, style, [(record["step"], record[key]) for record in records if record.get(key) is not None]
        )

    def build_sum_line(name: str, style: str, prefix: str) -> Line:
        terms = [
            (record["step"], [value for key, value in record.items() if key.startswith(prefix)])
            for record in records
        ]
        return Line(name, style, [(step, sum(values)) for step, values in terms if values])

    if not records:
        return {}
    step_axis = Axis.from_range(0, max(record["step"] for record in records), is_rounded=False)
    labeled = data.get("labeled", {})
    labeled_rate = [(step, labeled["boxes"] / labeled["images"]) for step in (0, step_axis.high) if labeled]
    lines: dict[str, tuple[Axis | str, *tuple[Line, ...]]] = {
        "accuracy": (
            "AP",
            build_line("Teacher", "first", "teacher_ap"),
            build_line("Student", "second", "student_ap"),
        ),
        "quality": (
            PERCENT_AXIS,
            build_line("Precision", "first", "pseudo_precision"),
            build_line("Recall", "second", "pseudo_recall"),
            build_line("Precision, unlabeled sample", "first dashed", "pool_precision"),
            build_line("Recall, unlabeled sample", "second dashed", "pool_recall"),
        ),
        "boxes": (
            "",
            build_line("Per unlabeled image", "first", "pseudo_boxes_per_image"),
            Line("Per labeled image", "guide", labeled_rate),
        ),
        "accepted": (
            PERCENT_AXIS,
            build_line("Accepted fraction", "first", "accepted_fraction"),
            build_line("Score threshold (class mean)", "second", "mean_threshold"),
        ),
        "loss": (
            "",
            build_sum_line("Supervised", "first", "loss"),
            build_sum_line("Unsupervised", "second", "unlabeled_"),
        ),
    }
    return {name: build_chart(series, step_axis, y) for name, (y, *series) in lines.items()}


def build_calibration_charts(validation: Json, monitoring: Json) -> dict[str, Any]:
    last_evaluation = (monitoring.get("looks") or [{}])[-1]
    sources = [("Saved model", "first", validation), ("Teacher's pseudo-labels", "second", last_evaluation)]
    reliability = [Line("Perfect calibration", "guide", [(0, 0), (1, 1)])]
    precision_recall = []
    for name, style, source in sources:
        if curves := source.get("curves"):
            bins = curves["reliability"]
            rows = zip(bins["score"], bins["right"], bins["boxes"], strict=True)
            points = [(score, precision) for score, precision, count in rows if count >= MIN_BOXES_PER_BIN]
            reliability.append(Line(name, style, points))
            precision_recall.append(
                Line(name, style, list(zip(curves["coverage"], curves["precision"], strict=True)))
            )
    return {
        "reliability": build_chart(reliability, Axis(0, 1, 0.25), PERCENT_AXIS),
        "precision_recall": build_chart(precision_recall, PERCENT_AXIS, PERCENT_AXIS),
    }


def build_class_ap_rows(summary: Json, data: Json) -> list[dict[str, Any]]:
    """Return a row per class with validation boxes, by descending gain, or by AP without a baseline."""
    model_ap = (summary.get("semi") or summary.get("val") or {}).get("per_class", {})
    baseline_ap = (summary.get("baseline") or {}).get("per_class", {})
    box_counts = data.get("val", {}).get("classes", {})
    rows = [
        {"name": name, "ap": ap, "baseline": baseline_ap.get(name), "boxes": box_counts.get(name)}
        for name, ap in model_ap.items()
        if ap is not None
    ]
    return sorted(rows, key=lambda row: (row["baseline"] or 0) - row["ap"])


def build_class_distribution_rows(records: Sequence[Json]) -> list[dict[str, Any]]:
    """Return each class's fraction of the latest pseudo-boxes and of the labels, by descending excess."""
    last_record = next((record for record in reversed(records) if "class_shares" in record), None)
    if last_record is None:
        return []
    rows = [
        {
            "name": name,
            "fraction": fraction,
            "labeled": last_record["labeled_shares"][name],
            "threshold": last_record["thresholds"][name],
        }
        for name, fraction in last_record["class_shares"].items()
    ]
    return sorted(rows, key=lambda row: row["labeled"] - row["fraction"])


def build_gain_axis(gain: Json) -> Axis:
    """Return an axis that is symmetric about 0 and covers the confidence interval."""
    span_axis = Axis.from_range(0, 2 * max(0.01, -gain["low"], gain["high"]))
    limit = -(-span_axis.high // (2 * span_axis.step)) * span_axis.step
    return Axis(-limit, limit, span_axis.step, "AP")
