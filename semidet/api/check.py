"""`semidet check`: summarize the data that training would use."""

import hashlib
import logging
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from semidet.config.parsing import validate_settings
from semidet.config.resolution import describe_resolution, resolve_resolution
from semidet.config.sections import ResolutionSettings
from semidet.data import DataSettings, Records, TrainingData, prepare_training_data
from semidet.data.cache import get_cache_directory
from semidet.data.io.files import ImageDirectories
from semidet.data.summary import DataSummary
from semidet.data.training_data import LEAKED
from semidet.errors import UserError
from semidet.inference.visualization import draw_contact_sheet
from semidet.utils.device import DeviceName, select_device
from semidet.utils.logger import setup_logging
from semidet.utils.output_staging import StagedOutput, stage_output
from semidet.utils.text import escape_controls

log = logging.getLogger("semidet")

SAMPLE_COUNT = 16
CACHE_LOCK_TIMEOUT_SECONDS = 30  # For a concurrent check of the same data.
CONTACT_SHEET_FILE = "samples.png"
EXCLUDED_IMAGES_FILE = "left-out.txt"


class CheckSettings(ResolutionSettings, DataSettings):
    device: DeviceName = "auto"


def check(
    labeled: Any,
    unlabeled: Any = None,
    val: Any = None,
    images: ImageDirectories = None,
    *,
    out: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> DataSummary:
    """Load, repair and split the data as `train` does, which also describes the first four arguments.

    Args:
        out: A new or empty directory for a contact sheet of samples and the list of excluded images. The
            default is in the cache.
        **settings: The data settings of docs/settings.md, and those that the tiling depends on: `model`,
            `image_size`, `tile_size`, `tile_overlap` and `device`.

    Returns:
        The counts as a dict, which prints as a readable report.
    """
    setup_logging()
    config = validate_settings(CheckSettings, settings)
    device_config = select_device(config.device)

    def summarize_data() -> DataSummary:
        data = prepare_training_data(labeled, unlabeled, val, images, config)
        resolution = resolve_resolution(config, data.labeled, device_config)
        notes = (*data.split_notes, describe_resolution(resolution, data.labeled))
        summary = DataSummary(replace(data, split_notes=notes))
        summary["resolution"] = resolution.model_dump(mode="json")
        return summary

    # An earlier check's directory can be reused. It is recognized by having these files and no others.
    stage = partial(stage_output, replaceable_names=(CONTACT_SHEET_FILE, EXCLUDED_IMAGES_FILE))
    if out is not None:
        with stage(out, "`out`") as staged:
            return _commit_summary(summarize_data(), staged)
    summary = summarize_data()
    # The directory is keyed by the data, so that checks of different datasets do not overwrite each other.
    data_digest = hashlib.sha256(summary.data.labeled.packed_paths.tobytes()).hexdigest()[:12]
    cache_path = get_cache_directory() / "checks" / data_digest
    try:
        with stage(cache_path, "The cache", timeout=CACHE_LOCK_TIMEOUT_SECONDS) as staged:
            return _commit_summary(summary, staged)
    except (OSError, UserError) as error:
        log.warning("The contact sheet was not written. Pass `out` to get one. %s", error)
        return summary


def _commit_summary(summary: DataSummary, staged: StagedOutput) -> DataSummary:
    _write_outputs(summary.data, staged.staging_path)
    staged.commit()
    summary.sheet = staged.path / CONTACT_SHEET_FILE
    summary.left_out = staged.path / EXCLUDED_IMAGES_FILE
    return summary


def _write_outputs(data: TrainingData, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    skipped = [
        f"{path}: {reason}"
        for reason, paths in data.resolve_outcomes().group_skipped_paths().items()
        if reason != LEAKED  # `data.leaks` lists these, each with its validation image.
        for path in paths
    ]
    lines = (escape_controls(str(entry)) + "\n" for entry in (*data.leaks, *data.skipped, *skipped))
    (directory / EXCLUDED_IMAGES_FILE).write_text("".join(lines), "utf-8")
    samples = _select_samples(data.labeled)
    captions = [_format_captions(samples[index : index + 1]) for index in range(len(samples))]
    draw_contact_sheet(
        samples, [record.boxes for record in samples], captions, directory / CONTACT_SHEET_FILE
    )


def _format_captions(records: Records) -> list[str]:
    suffixes = np.select([records.crowd, records.difficult], ["\t(crowd)", "\t(difficult)"], "")
    return [
        "(ignored)" if is_classless else records.classes.names[label - 1] + suffix
        for label, suffix, is_classless in zip(
            records.labels.tolist(), suffixes.tolist(), records.is_classless.tolist(), strict=True
        )
    ]


def _select_samples(records: Records) -> Records:
    """Return one image of each class, rarest first, and then evenly spaced images."""
    objects = records.without_classless_boxes()
    labels, first_box_indices, box_counts = np.unique(objects.labels, return_index=True, return_counts=True)
    class_example_indices = objects.image_indices[first_box_indices[np.lexsort((labels, box_counts))]]
    spaced_indices = np.linspace(0, len(records) - 1, SAMPLE_COUNT).round().astype(int)
    return records.select(list(dict.fromkeys([*class_example_indices, *spaced_indices]))[:SAMPLE_COUNT])
