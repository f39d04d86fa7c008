"""Rendering of `report.html`."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import ChainableUndefined, Environment, PackageLoader

from semidet.engine.run_directory import REPORT_FILE
from semidet.evaluation.error_types import ERROR_TITLES
from semidet.evaluation.suspect_labels import ISSUE_TITLES
from semidet.report import figures
from semidet.report.error_figures import build_error_figures
from semidet.report.report_data import load_report_data
from semidet.utils.file_io import atomic_write
from semidet.utils.text import escape_controls, format_count

MAX_CONFIG_LINES = 400  # the config may list every unlabeled file
MAX_SUSPECT_ROWS = 200


def write_report(run_directory: str | os.PathLike[str], events: Sequence[str] = ()) -> Path:
    """Write `report.html` from the run's files and return its path. Without summary.json, it is partial.

    Args:
        events: The messages of an unfinished run. A finished run's are read from summary.json.
    """
    run_directory = Path(run_directory)
    summary = json.loads(_read_text(run_directory / "summary.json") or "{}")
    data, monitoring, validation, labeler = (
        load_report_data(run_directory, name)
        for name in ("data", "teaching", "validation", "offline_labeler")
    )
    records = [
        record for record in _read_metrics(run_directory / "metrics.jsonl") if record.get("arm") != "baseline"
    ]
    template = _build_environment().get_template("report.html.jinja")
    html = template.render(
        name=run_directory.absolute().name,
        summary=summary,
        data=data,
        events=[event for event in summary.get("events", events) if event not in data.get("notes", ())],
        monitoring=monitoring,
        validation=validation,
        labeler=labeler,
        last_step=records[-1]["step"] if records else 0,
        settings=_read_text(run_directory / "config.yaml").splitlines()[:MAX_CONFIG_LINES],
        charts=figures.build_training_charts(records, data)
        | figures.build_calibration_charts(validation, monitoring),
        class_scores=figures.build_class_ap_rows(summary, data),
        class_distribution=figures.build_class_distribution_rows(records),
        error_figures=build_error_figures(validation["analysis"]) if "analysis" in validation else None,
        error_titles=ERROR_TITLES,
        issue_titles=ISSUE_TITLES,
        max_suspect_rows=MAX_SUSPECT_ROWS,
        gain_axis=figures.build_gain_axis(summary["gain"]) if summary.get("gain") else None,
    )
    with atomic_write(run_directory / REPORT_FILE) as file:
        file.write(html.encode())
    return run_directory / REPORT_FILE


def _build_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("semidet.report"),
        autoescape=True,
        undefined=ChainableUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # A plain str may come from the user, whereas template markup is a subclass of str.
        finalize=lambda value: escape_controls(value) if type(value) is str else value,
    )
    environment.filters.update(
        format_count=format_count,
        format_points=lambda fraction: f"{100 * fraction:.1f}",
        format_change=lambda fraction: f"{round(100 * fraction, 1) + 0:+.1f}".replace("-", "\N{MINUS SIGN}"),
        format_integer=lambda number: f"{number:,}",
    )
    return environment


def _read_text(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.exists() else ""


def _read_metrics(path: Path) -> list[dict[str, Any]]:
    records = []
    for line in _read_text(path).split("\n"):
        with suppress(ValueError):  # a killed run may leave a truncated line
            records.append(json.loads(line))
    return records
