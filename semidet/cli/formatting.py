"""COCO metrics and run summaries as console text."""

from collections.abc import Sequence
from typing import Any

from semidet.cli.option_names import translate_argument_names
from semidet.utils.text import escape_controls, escape_lines

# The summary keeps pycocotools' keys. The console spells these as mean values over the classes.
METRIC_TITLES = {"AP": "mAP50-95", "AP50": "mAP50", "AP75": "mAP75"}
ARM_TITLES = {"baseline": "Labels only", "semi": "Semi-supervised"}
MIN_COLUMN_WIDTH = 5
MAX_CLASS_ROWS = 40


def format_percent(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:.1f}"


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a table whose columns are right-aligned, except the last, which holds names."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([*map(str.rjust, cells, widths[:-1], strict=True), escape_controls(name)])
        for *cells, name in rows
    ]


def format_scores(scores: dict[str, Any]) -> str:
    """Return a table of the COCO metrics, and one of each class's AP and any `class_metrics`."""
    cells = {
        METRIC_TITLES.get(key, key).rjust(MIN_COLUMN_WIDTH): format_percent(value)
        for key, value in scores.items()
        if key.startswith(("AP", "AR"))
    }
    lines = [" ".join(cells), " ".join(value.rjust(len(title)) for title, value in cells.items())]
    return "\n".join([*lines, "", *_format_class_table(scores)])


def _format_class_table(scores: dict[str, Any]) -> list[str]:
    class_aps = scores["per_class"]
    names = list(class_aps)
    notes = []
    if len(names) > MAX_CLASS_ROWS:
        names = sorted((name for name in names if class_aps[name] is not None), key=class_aps.get)
        names = names[:MAX_CLASS_ROWS]
        notes.append(f"These {len(names)} of {len(class_aps):,} classes score lowest. The JSON has all.")
    columns = [[" AP50-95", *(format_percent(class_aps[name]) for name in names)]]
    if "class_metrics" in scores:
        metrics = [scores["class_metrics"][name] for name in names]
        columns += [
            [key, *(format_percent(entry[key]) for entry in metrics)]
            for key in ("AP50", "precision", "recall")
        ]
        columns.append(["threshold", *(f"{entry['threshold']:.3g}" for entry in metrics)])
        columns.append(["boxes", *(f"{entry['boxes']:,}" for entry in metrics)])
        precision, recall = (format_percent(scores[key]) for key in ("precision", "recall"))
        notes.append(f"Over all boxes, precision is {precision} and recall is {recall}, at IoU 0.5.")
    return [*format_table(list(zip(*columns, ["class", *names], strict=True))), *notes]


def format_run(summary: dict[str, Any], output_paths: str) -> str:
    """Return the saved model's metrics, the baseline comparison, `output_paths`, and last the verdict."""
    lines = []
    if refit := summary.get("refit"):
        lines.append(
            f"These scores are the earlier model's, in {refit['scored']}. The saved model was then refitted "
            f"on all {refit['images']:,} labeled images, and has no validation score."
        )
    saved_marker = "   refitted" if refit else "   saved"
    if summary["val"]:
        lines += [format_scores(summary["val"]), ""]
        saved_marker += ", chosen on validation"
    if "generations" in summary:
        for generation in summary["generations"]:
            title = f"Generation {generation['generation']}"
            marker = saved_marker if generation["saved"] else ""
            lines.append(f"{title:<16} mAP50-95 {format_percent(generation['AP']):>5}{marker}")
        lines.append("")
    if "gain" in summary:
        for arm, title in ARM_TITLES.items():
            ap, ap50 = (format_percent(summary[arm][key]) for key in ("AP", "AP50"))
            steps = summary["arms"][arm]["steps"]
            marker = saved_marker if arm == summary.get("saved") else ""
            lines.append(f"{title:<16} mAP50-95 {ap:>5}   mAP50 {ap50:>5} {steps:>7} steps{marker}")
        lines += ["", f"The run took {summary['seconds']:.0f} s."]
    else:
        lines.append(f"Trained for {summary['steps']} steps in {summary['seconds']:.0f} s.")
    neighbors_note = summary.get("neighbors", {}).get("note", "")  # A verdict already includes it.
    notes = [*summary.get("notes", ()), summary.get("verdict", neighbors_note)]
    lines += [output_paths, *map(translate_argument_names, notes)]
    return escape_lines("\n".join(lines).rstrip())


def format_crossval(summary: dict[str, Any], output_paths: str) -> str:
    """Return a table of each fold's mAP50-95 and the pooled one, `output_paths`, and last the verdict."""
    lines = ["  Fold  Images  Labels only  Semi-supervised   Gain  95% interval  (mAP50-95)"]
    rows: list[dict[str, Any]] = [*summary["folds"], {**summary, "fold": "Pooled"}]
    for row in rows:
        baseline, semi = (format_percent(row[arm]["AP"]) for arm in ARM_TITLES)
        gain, low, high = (f"{100 * row['gain'][key]:+.1f}" for key in ("AP", "low", "high"))
        lines.append(
            f"{row['fold']:>6} {row['images']:>7} {baseline:>12} {semi:>16} {gain:>6}  {low} to {high}"
        )
    lines.append("")
    for generation in summary.get("generations", ()):
        mean_ap = format_percent(generation["AP"])
        lines.append(f"Generation {generation['generation']}: mAP50-95 {mean_ap}, as the mean of the folds.")
    lines += [output_paths, *map(translate_argument_names, [*summary["notes"], summary["verdict"]])]
    return escape_lines("\n".join(lines))
