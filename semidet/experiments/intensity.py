"""Gives every image of a run the same intensity mapping."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from semidet.config.train_config import TrainConfig
from semidet.data import Records, TrainingData
from semidet.data.intensity import estimate_intensity_mapping
from semidet.deploy import is_external_weights_file, read_header
from semidet.engine.checkpoint import read_checkpoint
from semidet.engine.run_directory import CHECKPOINT_FILE
from semidet.experiments.reserved_splits import ReservedSplits
from semidet.utils.rgb import DEFAULT_INTENSITY, IntensityMapping


def apply_intensity_mapping(
    config: TrainConfig, data: TrainingData, reserved: ReservedSplits, run_directory: Path
) -> tuple[TrainingData, ReservedSplits]:
    """Estimate the mapping from the training images, and set it on all records. The model takes theirs."""
    intensity = _read_resumed_mapping(run_directory / CHECKPOINT_FILE) or estimate_intensity_mapping(
        data.labeled, data.unlabeled, _read_inherited_mapping(config)
    )

    def set_intensity[Holder: (TrainingData, ReservedSplits)](holder: Holder) -> Holder:
        changes: dict[str, Any] = {
            name: replace(value, intensity=intensity)
            for name, value in vars(holder).items()
            if isinstance(value, Records)
        }
        return replace(holder, **changes)

    if intensity.limits:
        black, white = intensity.limits
        remark = f"High-bit-depth images are mapped from {black:.6g} (black) to {white:.6g} (white)."
        data = replace(data, split_notes=(*data.split_notes, remark))
    return set_intensity(data), set_intensity(reserved)


def _read_resumed_mapping(checkpoint_path: Path) -> IntensityMapping | None:
    """Return the mapping with which the run has trained so far, or None if it has not begun."""
    checkpoint = read_checkpoint(checkpoint_path) if checkpoint_path.is_file() else {}
    if not checkpoint.get("state"):
        return None
    # Format version 1 has no such key, and scaled each image by its own extremes.
    return IntensityMapping(**checkpoint.get("intensity", {"is_robust": False}))


def _read_inherited_mapping(config: TrainConfig) -> IntensityMapping:
    if config.start_from and not is_external_weights_file(Path(config.start_from)):
        return read_header(Path(config.start_from)).spec.intensity
    return DEFAULT_INTENSITY
