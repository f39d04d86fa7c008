"""The settings of a training run as the user gives them, and their YAML files."""

import os
from pathlib import Path
from typing import Any

import yaml
from pydantic import ConfigDict

from semidet.augment import AugmentSettings
from semidet.config.parsing import read_config_file, validate_settings
from semidet.config.sections import (
    InputSettings,
    ModelSettings,
    MonitoringSettings,
    OptimizerSettings,
    RunSettings,
    SelfTrainingSettings,
    SemiSupervisedSettings,
)
from semidet.data import DataSettings
from semidet.errors import UserError
from semidet.utils.file_io import atomic_write, expand_user_path

DEFAULT_MINUTES = 10.0
SOURCE_KEYS = ("labeled", "unlabeled", "val", "images", "pool_sample", "start_from", "teacher")
# The values of `weights` and `second_opinion` that are not file paths.
WEIGHT_KEYWORDS = ("pretrained", "random", "none", None)
# A run's config.yaml holds all of these. That of format version 1 has no `tile_size`, and was not tiled.
RESOLVED_V1_KEYS = {"image_size", "stages", "frozen_stages", "anchor_sizes", "anchor_ratios", "rois", "looks"}


class TrainConfig(
    OptimizerSettings,
    RunSettings,
    InputSettings,
    DataSettings,
    AugmentSettings,
    SemiSupervisedSettings,
    ModelSettings,
    MonitoringSettings,
    SelfTrainingSettings,
):
    """All settings of a run, with flat keys. `resolve_config` derives those that the user leaves as None."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def load_config(
    config_path: Path | None,
    overrides: dict[str, Any],
    resumed_config_path: Path | None = None,
    schema: type[TrainConfig] = TrainConfig,
) -> TrainConfig:
    """Merge and validate the settings of a run.

    Args:
        config_path: A YAML file, which takes precedence over `resumed_config_path`.
        overrides: Settings that take precedence over both files.
        resumed_config_path: The config.yaml of the run that is being resumed.
        schema: `TrainConfig` or a subclass of it.

    Returns:
        The config, with absolute paths. A relative path is resolved against the directory of its file, or
        in `overrides` against the working directory.

    Raises:
        UserError: If a file is unreadable, a setting is unknown or invalid, or `labeled` is missing.
    """
    paths = [path for path in (resumed_config_path, config_path) if path]
    layers = [_make_paths_absolute(read_config_file(path), path.parent) for path in paths]
    layers.append(_make_paths_absolute(overrides, Path()))
    values: dict[str, Any] = {}
    for layer in layers:
        if layer.keys() >= RESOLVED_V1_KEYS:
            values["tile_size"] = "none"
        # The two are alternatives, so either one overrides both.
        if layer.keys() & {"minutes", "steps"}:
            values |= {"minutes": None, "steps": None}
        values |= layer
    if values.get("labeled") is None:
        raise UserError("No labels were given. Pass `labeled`, or a `config` file with a `labeled:` line.")
    if values.get("minutes") is None and values.get("steps") is None:
        values["minutes"] = DEFAULT_MINUTES
    return validate_settings(schema, values)


def override_config(config: TrainConfig, **overrides: Any) -> TrainConfig:
    """Return a plain `TrainConfig` with `overrides` applied. Keys that were never set remain unset."""
    explicit_keys = config.model_fields_set & TrainConfig.model_fields.keys()
    return validate_settings(TrainConfig, {key: getattr(config, key) for key in explicit_keys} | overrides)


def save_config(config: TrainConfig, path: Path, exclude_unset: bool = False) -> None:
    """Write `config` as a YAML file that `load_config` reads, with the input paths first."""
    values = config.model_dump(mode="json", exclude=set(SOURCE_KEYS), exclude_unset=exclude_unset)
    sources = {key: _serialize_source(getattr(config, key)) for key in SOURCE_KEYS}
    with atomic_write(path) as file:
        yaml.safe_dump(sources | values, file, sort_keys=False, allow_unicode=True, encoding="utf-8")


def _make_paths_absolute(values: dict[str, Any], base_directory: Path) -> dict[str, Any]:
    """Also wraps a single `unlabeled` or `teacher` source in a list."""

    def make_absolute(source: Any) -> Any:
        if isinstance(source, list | tuple):
            return [make_absolute(item) for item in source]
        is_path = isinstance(source, str | os.PathLike) and source != ""
        return str((base_directory / expand_user_path(source)).absolute()) if is_path else source

    weight_keys = [key for key in ("weights", "second_opinion") if values.get(key) not in WEIGHT_KEYWORDS]
    values = values | {
        key: make_absolute(values[key]) for key in (*SOURCE_KEYS, *weight_keys) if key in values
    }
    for key in ("unlabeled", "teacher"):
        if not isinstance(source := values.get(key, []), list):
            values[key] = [] if source is None else [source]
    if isinstance(student := values.get("student"), dict):
        values["student"] = _make_paths_absolute(student, base_directory)
    return values


def _serialize_source(source: Any) -> Any:
    if isinstance(source, list):
        return [_serialize_source(item) for item in source]
    # A Dataset has no YAML form. A rerun fails on this placeholder instead of silently omitting the source.
    return source if source is None or isinstance(source, str) else f"<a {type(source).__name__} in Python>"
