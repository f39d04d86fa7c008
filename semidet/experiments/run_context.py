"""The validated inputs and the resolved config of a run, which are identical on every rank."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from semidet.config.resolution import build_tiler
from semidet.config.resolve import ResolvedConfig, resolve_config
from semidet.config.train_config import WEIGHT_KEYWORDS, TrainConfig
from semidet.data import Records, TrainingData
from semidet.data.lineage.lineage import Lineage
from semidet.data.temporal_order import SequencedRecords, assign_timestamps
from semidet.data.tile_order import shuffle_tiles
from semidet.data.tiles import Tiler
from semidet.engine.launch import resolve_world_size
from semidet.errors import UserError
from semidet.experiments.intensity import apply_intensity_mapping
from semidet.experiments.parent_models import (
    TEACHER_ROLE,
    ParentModel,
    add_lineage_overlap_notes,
    add_pretrained_source,
    build_run_lineage,
    merge_parent_lineages,
    read_parents,
)
from semidet.experiments.reserved_splits import ReservedSplits, reserve_splits
from semidet.experiments.series_position import SERIES_POSITION, SeriesPosition
from semidet.utils.device import select_device
from semidet.utils.text import escape_controls, format_count

# Generous estimates of the distinct unlabeled tiles that one process trains on.
CPU_TILES_PER_MINUTE = 100
GPU_TILES_PER_MINUTE = 2000


@dataclass(frozen=True)
class RunInputs:
    """The validated inputs of a run, or of a series in which each run resolves the config for itself.

    Attributes:
        data: The splits that remain after `reserved` is withheld.
        direct_lineage: The labels that this run trains on, excluding those inherited from `all_parents`.
        start_time: The `time.monotonic` value from which `config.minutes` are counted.
        series_position: Stored here, since spawned ranks do not inherit context variables.
    """

    config: TrainConfig
    data: TrainingData
    reserved: ReservedSplits
    direct_lineage: Lineage
    all_parents: tuple[ParentModel, ...]
    output_directory: Path
    start_time: float
    series_position: SeriesPosition = field(default_factory=SERIES_POSITION.get)

    @property
    def has_unlabeled(self) -> bool:
        return len(self.data.unlabeled) > 0

    @property
    def has_baseline(self) -> bool:
        """Whether a baseline is trained. A comparison needs unlabeled images and a validation set."""
        return self.config.baseline and self.has_unlabeled and self.data.val is not None

    def get_parents(self, with_unlabeled: bool = True) -> list[ParentModel]:
        """Return the models that influence the result. A teacher does so only through unlabeled images."""
        return [parent for parent in self.all_parents if with_unlabeled or parent.role != TEACHER_ROLE]

    def get_lineage(self, with_unlabeled: bool = True) -> Lineage:
        """Return the lineage of the model that this run trains."""
        return self.direct_lineage.merge(merge_parent_lineages(self.get_parents(with_unlabeled)))


@dataclass(frozen=True)
class RunContext(RunInputs):
    """The inputs of a single run, with its resolved config. `data` holds whole images, never tiles."""

    config: ResolvedConfig

    @cached_property
    def tiler(self) -> Tiler:
        return build_tiler(self.config, self.data.labeled, self.config.seed)

    @cached_property
    def labeled_samples(self) -> Records:
        """The labeled images or tiles that the loader draws from."""
        return self.tiler.cut_training_tiles(self.data.labeled)

    @cached_property
    def sequenced_records(self) -> SequencedRecords:
        """The records with their timestamps. `unlabeled` holds the images or tiles for the loader."""
        config = self.config
        labeled, unlabeled = assign_timestamps(self.data.labeled, self.data.unlabeled, config)
        unlabeled = self.tiler.cut_grid(unlabeled)
        if config.teacher and unlabeled.is_tiled:
            # Fixed teachers label every record before the first step, so keep no more than the run can use.
            if config.steps:
                tile_count = config.steps * config.batch_size / config.views_a_frame
            else:
                tiles_per_minute = CPU_TILES_PER_MINUTE if config.device == "cpu" else GPU_TILES_PER_MINUTE
                tile_count = tiles_per_minute * (config.minutes or 0)
            order = shuffle_tiles(unlabeled.source_indices, np.random.default_rng(config.seed))
            unlabeled = unlabeled.select(order[: math.ceil(tile_count * config.devices)])
        return SequencedRecords(labeled, unlabeled)

    def get_sample_indices(self, image_indices: list[int]) -> list[int]:
        """Map indices of `data.labeled` to those of `labeled_samples` that show these images."""
        if not self.labeled_samples.is_tiled:
            return image_indices
        paths = self.data.labeled.packed_paths[image_indices]
        return np.flatnonzero(np.isin(self.labeled_samples.packed_source_paths, paths)).tolist()


def validate_config(config: TrainConfig) -> None:
    """Reject unavailable devices and missing weight files before the data is read, which can take minutes."""
    resolve_world_size(config.devices, select_device(config.device))
    weight_keys = ("second_opinion",) if config.start_from else ("weights", "second_opinion")
    for key in weight_keys:
        if (source := getattr(config, key)) not in WEIGHT_KEYWORDS and not Path(source).is_file():
            raise UserError(f"{key}={source} is not a file. Check the path.")


def build_run_inputs(
    config: TrainConfig, data: TrainingData, output_directory: Path, start_time: float
) -> RunInputs:
    """Reserve the monitoring splits and validate the inputs. This builds no model and writes no file.

    Raises:
        UserError: If `config` does not fit `data`, or a parent model has trained on validation labels.
    """
    _validate_data(config, data)
    parents = read_parents(config)
    data, reserved = reserve_splits(config, data)
    data, reserved = apply_intensity_mapping(config, data, reserved, output_directory)
    lineage = build_run_lineage(data, reserved, parents)
    data = add_lineage_overlap_notes(data, reserved, parents)
    return RunInputs(config, data, reserved, lineage, parents, output_directory, start_time)


def build_run_context(
    config: TrainConfig, data: TrainingData, output_directory: Path, start_time: float
) -> RunContext:
    """Call `build_run_inputs`, and resolve `config` against the resulting training split."""
    inputs = build_run_inputs(config, data, output_directory, start_time)
    resolved = resolve_config(config, inputs.data.labeled, select_device(config.device, config.precision))
    lineage = add_pretrained_source(inputs.direct_lineage, resolved, inputs.all_parents)
    return RunContext(
        resolved, inputs.data, inputs.reserved, lineage, inputs.all_parents, output_directory, start_time
    )


def _validate_data(config: TrainConfig, data: TrainingData) -> None:
    if (config.teacher or config.generations > 1) and not len(data.unlabeled):
        argument = "`teacher`" if config.teacher else f"`generations={config.generations}`"
        raise UserError(f"{argument} needs unlabeled images, and there are none. Pass `unlabeled`.")
    if config.student and config.generations == 1:
        raise UserError(f"student={config.student} is for later generations. Pass `generations=2` or more.")
    if data.val is not None and not data.val.not_ignored.any():
        raise UserError(
            f"There is no box to score in the {format_count(len(data.val), 'validation image')}, such as "
            f"{escape_controls(data.val.get_path(0))}. Label some of them, or pass other images as `val`."
        )
