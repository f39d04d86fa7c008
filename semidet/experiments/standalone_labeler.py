"""The offline labeler outside a training run: its own burn-in detector, and its output as detections."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from semidet.config.build_foundation_models import build_foundation_models
from semidet.config.train_config import TrainConfig
from semidet.config.warm_start import inherit_class_settings
from semidet.data import Records, TrainingData, prepare_training_data
from semidet.data.temporal_order import SequencedRecords, assign_timestamps
from semidet.data.tiles import Tiler
from semidet.data.training_data import NO_HOLDOUT_NOTE
from semidet.deploy.tile_grid import build_tile_grid
from semidet.engine.model_loading import load_run_model
from semidet.engine.run_directory import lock_output_directory
from semidet.errors import UserError
from semidet.evaluation import evaluate_detections, select_default_thresholds
from semidet.experiments.run_context import build_run_context, validate_config
from semidet.experiments.training_run import train_model
from semidet.inference.predictor import Predictor
from semidet.inference.tiling import merge_outputs
from semidet.inference.tiling_options import override_tiling
from semidet.structures.detections import Detections, Thresholds
from semidet.structures.records import Record
from semidet.structures.tiling import Tiling
from semidet.teachers.offline.calibration_split import (
    CALIBRATION_FRACTION,
    MIN_CALIBRATION_IMAGES,
    cut_labeler_tiles,
    select_calibration_images,
)
from semidet.teachers.offline.labeler import OfflineLabeler
from semidet.teachers.offline.part_selection import PartResult, PartSelector
from semidet.teachers.offline.unlabeled_pass import LabeledImages, label_in_order
from semidet.teachers.store_builder import StoreBuilder
from semidet.utils.device import select_device
from semidet.utils.text import format_count

logger = logging.getLogger("semidet")

# `adapt_to_unlabeled` holds a 2 kB embedding for each box of a shard, and an image or tile has up to 200.
MAX_IMAGES_PER_SHARD = 1024


class BurnIn:
    """Validates the labels and loads the foundation models, and then trains the burn-in detector.

    Args:
        config: The detector's settings. Its `labeled` source's validation and test splits are not used.
        run_directory: Receives the detector's run. A run that it already holds is resumed or reused.

    Attributes:
        calibration: The labeled images that the detector does not train on.
        lineage: That of all labels, including `calibration`, and of the detector's initial weights.
        tiler: Cuts images as the detector sees them.

    Raises:
        UserError: If a setting or the labels are invalid, too few images are labeled, or no model loads.
    """

    def __init__(self, config: TrainConfig, run_directory: Path) -> None:
        validate_config(config)
        config = inherit_class_settings(config)
        settings = config.model_copy(update={"holdout": 0})
        data = prepare_training_data(config.labeled, (), None, config.images, settings)
        context = build_run_context(config, data, run_directory, time.monotonic())
        self.lineage = context.get_lineage()
        self.tiler = context.tiler
        labeled = context.data.labeled
        is_calibration = select_calibration_images(labeled, self.lineage.inherited)
        if not is_calibration.any():
            raise UserError(
                f"`labeled` has {format_count(len(labeled), 'training image')}, from which the offline "
                f"labeler can't hold out {MIN_CALIBRATION_IMAGES} with boxes to select its parts. Label at "
                f"least {math.ceil(MIN_CALIBRATION_IMAGES / CALIBRATION_FRACTION)} varied images; those "
                "that are model-labelled or in the lineage of `start_from` don't count. "
                "`semidet train` and `semidet predict` work with fewer."
            )
        self.calibration = labeled.select(is_calibration)
        self._labeled = labeled
        self._config = context.config
        self._run_directory = run_directory
        self._device_config = select_device(config.device, config.precision)
        self._models = build_foundation_models(
            self._config.weights, self._config.second_opinion, self._device_config
        )
        if not self._models.available_names:
            raise UserError(
                f"The offline labeler has no foundation model with weights={self._config.weights} and "
                f"second_opinion={self._config.second_opinion}. With both `pretrained`, the models are "
                "downloaded, which needs the network or the Hugging Face cache. "
                "`semidet train` and `semidet predict` work without them."
            )
        notes = [note for note in data.split_notes if note != NO_HOLDOUT_NOTE]
        notes.append(
            f"{format_count(len(self.calibration), 'more labeled image')} are held out of burn-in to "
            "calibrate the offline labeler."
        )
        self._data = TrainingData(
            labeled.select(~is_calibration),
            None,
            Records.from_paths([]),
            repairs=data.repairs,
            split_notes=tuple(notes),
        )

    def assign_timestamps(self, unlabeled: Records) -> SequencedRecords:
        """Return `unlabeled` with its sequences, and the labeled images that are frames of those."""
        return assign_timestamps(self._labeled, unlabeled, self._config)

    def train_detector(self) -> PartSelector:
        """Train the detector for the config's `minutes` or `steps`, and return the selector that uses it."""
        with lock_output_directory(self._run_directory, resume=True) as directory:
            train_model(self._config, self._data, directory, time.monotonic())
        # The labeler gets each tile as a record, so its detector must not cut that again.
        model = override_tiling(load_run_model(directory), "none", None)
        predictor = Predictor.from_saved_model(model, self._device_config)
        splits = cut_labeler_tiles(self.tiler, self._data.labeled, self.calibration)
        train, calibration = (_match_intensity(records, predictor) for records in splits)
        return PartSelector(predictor, self._models, train, calibration, bool(self._config.turn))


def detect_objects(
    labeler: OfflineLabeler,
    records: Records,
    tiler: Tiler,
    should_stop: Callable[[], bool] = lambda: False,
    store_builder: StoreBuilder | None = None,
    labeled_frames: Sequence[Record] = (),
) -> Iterator[Detections]:
    """Yield the detections of each readable image of `records` in order, until `should_stop` returns True.

    Args:
        store_builder: Receives the same boxes with their class probabilities.
        labeled_frames: The labeled images in the sequences of `records`, for temporal smoothing.
    """
    records = _match_intensity(records, labeler.predictor)
    input_count = sum(tiler.count_tiles((width, height)) for width, height in records.sizes.tolist())
    shard_count = min(len(records), math.ceil(input_count / MAX_IMAGES_PER_SHARD))
    for shard_index, indices in enumerate(np.array_split(np.arange(len(records)), shard_count)):
        if should_stop():
            return
        if shard_count > 1:
            logger.info("Labeling shard %d of %d.", shard_index + 1, shard_count)
        images = records.select(indices)
        tiles = tiler.cut_grid(images)
        if not (batches := label_in_order(labeler, tiles, np.arange(len(tiles)), should_stop=should_stop)):
            continue
        labeled = LabeledImages.concatenate(batches)
        labeled_tiles = tiles.select(labeled.record_indices)
        boxes = labeler.adapt_to_unlabeled(labeled.boxes, labeled_tiles, labeled_frames)
        if store_builder:
            store_builder.add_shard(tiles, labeled._replace(boxes=boxes))
        detections = boxes.to_detections(labeled_tiles, labeler.predictor.classes)
        if tiler.tiling:
            detections = _merge_tile_detections(images, tiles, detections, tiler.tiling)
        yield from detections


def select_labeler_thresholds(
    selector: PartSelector, results: Sequence[PartResult], calibration: Records, tiler: Tiler
) -> Thresholds:
    """Return the default thresholds for `detect_objects`, with the parts that `results` mark as used."""
    # `select_parts` refits its labeler to `calibration`, and `results` hold scores before the adaptation.
    labeler, *_ = selector.fit_labeler([result.name for result in results if result.status == "used"])
    detections = list(detect_objects(labeler, calibration, tiler))
    return select_default_thresholds(evaluate_detections(calibration, detections))


def _merge_tile_detections(
    images: Records, tiles: Records, tile_detections: list[Detections], tiling: Tiling
) -> list[Detections]:
    """Return the detections of each of `images` whose `tiles` are all among `tile_detections`."""
    grid = build_tile_grid(tiling, tiling.tile_size)
    detections_by_path = {detections.source: detections for detections in tile_detections}
    merged = []
    for image in images:
        image_tiles = tiles.select(tiles.packed_source_paths == os.fsencode(image.path))
        views = [detections_by_path[path] for path in image_tiles.paths if path in detections_by_path]
        if len(views) == len(image_tiles):
            size = (image.width, image.height)
            # The labeler gives an object one class, so its boxes are merged whatever their classes.
            outputs = [{"boxes": view.boxes, "scores": view.scores, "classes": view.labels} for view in views]
            output = merge_outputs(grid, grid.compute_windows(torch.tensor(size)), outputs)
            columns = (output["boxes"], output["scores"], output["classes"])
            merged.append(Detections(*columns, views[0].classes, image.path, size))
    return merged


def _match_intensity(records: Records, predictor: Predictor) -> Records:
    """Make the foundation models decode high-bit-depth images as the detector does."""
    return replace(records, intensity=predictor.intensity or records.intensity)
