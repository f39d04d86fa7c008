"""The error analysis of `eval` as console text."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from semidet.cli.formatting import format_percent, format_table
from semidet.evaluation.confusion import build_confusion_matrix
from semidet.evaluation.error_types import ERROR_TITLES
from semidet.evaluation.suspect_labels import ISSUE_TITLES
from semidet.utils.text import escape_controls, format_count, quote_text

MAX_MATRIX_CLASSES = 12
MAX_SUSPECT_LABELS = 10
CURVE_RECALL_PERCENTS = range(10, 101, 10)


def format_error_analysis(scores: dict[str, Any]) -> str:
    """Return the tables for the entries that `ErrorAnalysis.summarize` adds to `scores`."""
    sections = [
        _format_mean_curve(scores["pr_curves"]),
        _format_errors(scores["errors"]),
        _format_confusion_matrix(scores),
        _format_suspect_labels(scores["suspect_labels"]),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _format_mean_curve(pr_curves: dict[str, list[float] | None]) -> list[str]:
    if not (curves := [curve for curve in pr_curves.values() if curve]):
        return []
    precisions = [fmean(curve[percent] for curve in curves) for percent in CURVE_RECALL_PERCENTS]
    rows = [
        [*map(str, CURVE_RECALL_PERCENTS), "recall"],
        [*map(format_percent, precisions), "precision"],
    ]
    return ["Precision-recall curve, as the mean of the classes:", *format_table(rows)]


def _format_errors(errors: dict[str, dict[str, Any]]) -> list[str]:
    rows = [
        [f"{entry['count']:,}", format_percent(entry["AP50_cost"]), ERROR_TITLES[key]]
        for key, entry in errors.items()
    ]
    if below_threshold_count := errors["missed"]["below_threshold"]:
        rows[-1][-1] += (
            f" ({below_threshold_count:,} have a detection below the threshold, and cost nothing here)"
        )
    return [
        "Errors at the score threshold, and the mAP50 that correcting each type at all scores would add:",
        *format_table([["count", "mAP50", "type"], *rows]),
    ]


def _format_confusion_matrix(scores: dict[str, Any]) -> list[str]:
    matrix = build_confusion_matrix(scores["confusion"], scores["per_class"], MAX_MATRIX_CLASSES)
    headings = [f"#{number}" for number in range(1, len(matrix.names) + 1)]
    titles = [f"{heading} {name}" for heading, name in zip(headings, matrix.names, strict=True)]
    extra_titles = ["other"] * matrix.has_others + ["none"]
    rows = [
        [*(f"{count:,}" if count else "." for count in counts), title]
        for counts, title in zip(matrix.counts, titles + extra_titles, strict=True)
    ]
    subset = f" of the {len(matrix.names)} most confused classes" if matrix.has_others else ""
    return [
        f"Confusion matrix{subset}, with a row per label and a column per prediction:",
        *format_table([[*headings, *extra_titles, "label"], *rows]),
    ]


def _format_suspect_labels(suspects: Sequence[dict[str, Any]]) -> list[str]:
    if not suspects:
        return []
    lines = [f"{format_count(len(suspects), 'label')} to check, by xyxy box:"]
    for suspect in suspects[:MAX_SUSPECT_LABELS]:
        box = [round(value) for value in suspect["box"] or suspect["predicted_box"]]
        details = []
        if suspect["label"] is not None:
            details.append(f"labeled {quote_text(suspect['label'])}")
        if suspect["predicted"] is not None:
            details.append(f"predicted {quote_text(suspect['predicted'])} at {suspect['score']:.2f}")
        lines += [
            f"  {ISSUE_TITLES[suspect['issue']]}: {', '.join(details)}",
            f"    {escape_controls(suspect['image'])} {box}",
        ]
    if len(suspects) > MAX_SUSPECT_LABELS:
        lines.append(f"  --json lists the other {len(suspects) - MAX_SUSPECT_LABELS:,}.")
    return lines
