"""Write a run's checkpoints, and resume only with the settings and data that the run started with."""

import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from semidet.config.build_crop_classifier import ClassifierStatus
from semidet.config.parsing import validate_settings
from semidet.config.train_config import SOURCE_KEYS, TrainConfig, load_config
from semidet.data import Records, compute_fingerprints
from semidet.engine.checkpoint import make_corrupt_checkpoint_error, read_checkpoint, write_checkpoint
from semidet.engine.checkpoint_migration import V1_SETTINGS, migrate_checkpoint
from semidet.engine.run_directory import CHECKPOINT_FILE, CONFIG_FILE, is_finished, read_run
from semidet.errors import UserError
from semidet.experiments.parent_models import START_ROLE, TEACHER_ROLE
from semidet.experiments.run_context import RunInputs
from semidet.utils.text import format_count

# Data and parent models are compared by content, so their paths may change. The cache affects no result.
UNCHECKED_SETTINGS = {*SOURCE_KEYS, "cache_gb"}
MAX_HASHED_IMAGES = 1000  # per split
ROLE_TITLES = {START_ROLE: "The initial model (`start_from`)", TEACHER_ROLE: "A teacher (`teacher`)"}
SPLIT_TITLES = {
    "labeled": "The labels (`labeled`)",
    "unlabeled": "The unlabeled images (`unlabeled`)",
    "val": "The validation labels",
    "calibration": "The labels withheld for target_precision",
}

log = logging.getLogger("semidet")


class RunCheckpointer:
    """Writes a run's checkpoints, and validates its settings and inputs against the saved checkpoint.

    Attributes:
        inputs: Counts and digests of the data and the parent models. `summary.json` repeats them, since a
            finished run's checkpoint may be deleted.
        events: The messages of the checkpoint that was read.
        classifier_status: None until the model has been built or a checkpoint has been read.
    """

    def __init__(self, context: RunInputs, is_series: bool = False) -> None:
        self.path = context.output_directory / CHECKPOINT_FILE
        self._schema = type(context.config)
        self._is_series = is_series
        self._intensity = asdict(context.data.labeled.intensity)
        self._settings = context.config.model_dump(mode="json", exclude=UNCHECKED_SETTINGS)
        splits = {
            "labeled": context.data.labeled,
            "unlabeled": context.data.unlabeled,
            "val": context.data.val,
            "calibration": context.reserved.calibration,
        }
        self.inputs: dict[str, Any] = {
            "data": {split: _summarize_records(records) for split, records in splits.items()},
            "parents": {
                role: sorted({parent.digest for parent in context.all_parents if parent.role == role})
                for role in ROLE_TITLES
            },
        }
        self.events: list[str] = []
        self.classifier_status: ClassifierStatus | None = None

    def write(self, state: dict[str, Any] | None, events: Sequence[str] = ()) -> None:
        """Write the checkpoint. A `state` of None makes the directory resumable before the first step."""
        record = {"events": list(events), "second_opinion": self.classifier_status, "state": state}
        write_checkpoint(
            self.path, {"settings": self._settings, "intensity": self._intensity} | self.inputs | record
        )

    def read(self) -> dict[str, Any] | None:
        """Return the state to resume from, if there is one.

        Raises:
            UserError: If the settings or inputs differ from those that the run started with.
        """
        directory = self.path.parent
        saved = load_checkpoint(directory)
        if saved is None:
            if is_finished(directory):
                self._validate_finished_run(directory)
            return None
        try:
            state = saved["state"]
            # Without a state, no time has been allocated yet.
            changes = self._diff_settings(saved["settings"], state is None) + self._diff_inputs(saved)
            self.events = saved["events"]
            self.classifier_status = saved["second_opinion"]
        except (KeyError, TypeError, AttributeError) as error:
            raise make_corrupt_checkpoint_error(self.path, error) from error
        self._reject_changes(changes)
        return state

    def _validate_finished_run(self, directory: Path) -> None:
        inputs = read_run(directory).summary.get("inputs")
        config = load_config(None, {}, directory / CONFIG_FILE, self._schema)
        settings = config.model_dump(mode="json", exclude=set() if inputs else set(V1_SETTINGS))
        changes = self._diff_settings(settings, self._is_series)
        self._reject_changes(changes + (self._diff_inputs(inputs) if inputs else []))
        if not inputs:
            log.warning(
                "%s has no %s and its summary has no `inputs`, so the data was not compared. The scores are "
                "those of the data that the run started with.",
                directory,
                CHECKPOINT_FILE,
            )

    def _reject_changes(self, changes: list[str]) -> None:
        if changes:
            raise UserError(
                f"The run in {self.path.parent} cannot be resumed: it started with other settings or data. "
                "Revert these changes, or train in a new directory:",
                *changes,
            )

    def _diff_settings(self, saved: dict[str, Any], ignore_minutes: bool) -> list[str]:
        return [
            f"  {key} was {saved[key]}, and is now {value}."
            for key, value in self._settings.items()
            if saved.get(key, value) != value and not (ignore_minutes and key == "minutes")
        ]

    def _diff_inputs(self, saved: dict[str, Any]) -> list[str]:
        changes = []
        for split, title in SPLIT_TITLES.items():
            saved_split = saved["data"][split]
            current_split = self.inputs["data"][split]
            if _format_size(saved_split) != _format_size(current_split):
                changes.append(
                    f"  {title} were {_format_size(saved_split)}, and are now {_format_size(current_split)}."
                )
            elif saved_split["digest"] != current_split["digest"]:
                changes.append(
                    f"  {title} are still {_format_size(current_split)}, "
                    "but their images, boxes or classes differ."
                )
        return changes + [
            f"  {title} has changed."
            for role, title in ROLE_TITLES.items()
            if saved["parents"][role] != self.inputs["parents"][role]
        ]


def load_checkpoint(directory: Path) -> dict[str, Any] | None:
    """Return the checkpoint of the run in `directory` in the current format, or None if it has none."""
    path = directory / CHECKPOINT_FILE
    if not path.is_file():
        return None
    checkpoint = read_checkpoint(path)
    try:
        return migrate_checkpoint(checkpoint)
    except (KeyError, IndexError, TypeError) as error:
        raise make_corrupt_checkpoint_error(path, error) from error


def restore_settings[Schema: TrainConfig](
    config: Schema, directory: Path, *, keep_minutes: bool = False
) -> Schema:
    """Fill the unset settings of `config` with the values that the run in `directory` started with.

    Deriving them again could give other values, since they depend on the device, the network and the version.

    Args:
        keep_minutes: Also restore `minutes` if the run has started training.
    """
    checkpoint = load_checkpoint(directory) or {}
    saved = checkpoint.get("settings", {})
    restored = {
        key: saved[key]
        for key in type(config).model_fields.keys() - config.model_fields_set - {"minutes", "steps"}
        if getattr(config, key) is None and saved.get(key) is not None
    }
    if keep_minutes and checkpoint.get("state"):
        restored["minutes"] = saved["minutes"]
    overrides = {key: getattr(config, key) for key in config.model_fields_set}
    return validate_settings(type(config), overrides | restored)


def _summarize_records(records: Records | None) -> dict[str, Any]:
    """Return the counts, and a digest of all labels and of an evenly spaced sample of the images."""
    if not records:
        return {"images": 0, "boxes": 0, "digest": ""}
    digest = hashlib.sha256(repr((records.classes.names, records.classes.ids)).encode())
    fingerprints = compute_fingerprints(records[:: math.ceil(len(records) / MAX_HASHED_IMAGES)])[0]
    labels = (records.box_counts, records.boxes, records.labels, records.crowd, records.difficult)
    for column in (*labels, records.sizes, fingerprints.digests):
        digest.update(column.tobytes())
    return {"images": len(records), "boxes": len(records.boxes), "digest": digest.hexdigest()}


def _format_size(split_summary: dict[str, Any]) -> str:
    boxes = f" with {format_count(split_summary['boxes'], 'box')}" if split_summary["boxes"] else ""
    return format_count(split_summary["images"], "image") + boxes if split_summary["images"] else "none"
