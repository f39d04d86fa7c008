"""Dataset statistics, as `check` reports them."""

from pathlib import Path
from typing import Any

import numpy as np

from semidet.data import Records, TrainingData
from semidet.utils.text import escape_controls

_QUANTILES = {"min": 0, "5%": 0.05, "median": 0.5, "95%": 0.95, "max": 1}
_COCO_AREA_LIMITS = {"small": 32**2, "medium": 96**2, "large": np.inf}  # the upper limit of each size range


class DataSummary(dict[str, Any]):
    """The object that `check --json` prints. Its string form is the command's text output.

    `data` holds the records and the leaks. `sheet` and `left_out` are the paths of the files written.
    """

    def __init__(self, data: TrainingData, sheet: Path | None = None, left_out: Path | None = None) -> None:
        self.data = data
        self.sheet = sheet
        self.left_out = left_out
        super().__init__(
            read=_count_records(data.source_records),
            labeled=_count_records(data.labeled),
            val=_count_records(data.val),
            unlabeled={"images": len(data.unlabeled)},
            leaks=len(data.leaks),
            neighbors=data.val_neighbor_count,
            repairs=dict(data.repairs),
            outcomes=data.resolve_outcomes().count_outcomes(),
        )

    def __str__(self) -> str:
        notes = self.data.format_notes(max_examples=10)
        if self.left_out and any(counts["skipped"] for counts in self["outcomes"].values()):
            notes.append(f"Every input that was skipped: {self.left_out}")
        if self.sheet:
            notes.append(f"Samples with their boxes: {self.sheet}")
        return "\n\n".join(
            [
                self._format_class_table(),
                _format_size_table(self.data.labeled),
                "\n".join(map(escape_controls, notes)),
            ]
        )

    def _format_class_table(self) -> str:
        splits = (self.data.source_records, self.data.labeled, self.data.val)
        totals = [
            f"{records.object_counts.sum():,} / {len(records):,}" if records else "-" for records in splits
        ]
        columns = [
            _format_class_cells(records) if records else ["-"] * len(self.data.labeled.classes)
            for records in splits
        ]
        rows = zip(*columns, map(escape_controls, self.data.labeled.classes.names), strict=True)
        return _format_table(("read", "training", "validation", "boxes / images"), (*totals, "total"), *rows)


def _count_records(records: Records | None) -> dict[str, Any]:
    if records is None:
        return {"images": 0, "boxes": 0, "classes": {}}
    return {
        "images": len(records),
        "boxes": int(records.object_counts.sum()),
        "classes": records.count_boxes_by_class(),
    }


def _format_class_cells(records: Records) -> list[str]:
    label_count = len(records.classes) + 1
    image_label_keys = np.unique(
        (records.image_indices * label_count + records.labels)[~records.is_classless]
    )
    image_counts = np.bincount(image_label_keys % label_count, minlength=label_count)[1:]
    return [
        f"{box_count:,} / {image_count:,}"
        for box_count, image_count in zip(records.count_boxes_by_class().values(), image_counts, strict=True)
    ]


def _format_size_table(records: Records) -> str:
    box_sizes = (records.boxes[:, 2:] - records.boxes[:, :2])[records.not_ignored]
    measurements: dict[str, np.ndarray] = {
        "image width": records.sizes[:, 0],
        "image height": records.sizes[:, 1],
        "box width": box_sizes[:, 0],
        "box height": box_sizes[:, 1],
        "boxes per image": records.object_counts,
    }
    rows = [
        (*(f"{value:,.0f}" for value in np.quantile(values, list(_QUANTILES.values()))), name)
        for name, values in measurements.items()
    ]
    box_counts = np.histogram(records.areas[records.not_ignored], [0, *_COCO_AREA_LIMITS.values()])[0]
    size_counts = ", ".join(
        f"{box_count:,} {name}" for name, box_count in zip(_COCO_AREA_LIMITS, box_counts, strict=True)
    )
    return (
        _format_table((*_QUANTILES, "in training"), *rows)
        + f"\n\nTraining boxes by COCO's sizes: {size_counts}."
    )


def _format_table(*rows: tuple[str, ...]) -> str:
    """Right-align all columns but the last, which holds names whose display width is unknown."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
    return "\n".join("  ".join([*map(str.rjust, row[:-1], widths, strict=True), row[-1]]) for row in rows)
