"""`semidet autolabel`: label images with the offline labeler, and write them for review."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from semidet.config.sections import MonitoringSettings, SelfTrainingSettings, SemiSupervisedSettings
from semidet.config.train_config import TrainConfig, load_config
from semidet.data import Records
from semidet.data.annotations.provenance import ModelProvenance
from semidet.data.io.files import ImageDirectories, PathLike, is_image_path
from semidet.data.io.image_stream import log_skipped_files
from semidet.data.io.sources import Sources, find_sources
from semidet.data.lineage.lineage import Lineage
from semidet.data.unlabeled import load_unlabeled_images
from semidet.errors import UserError
from semidet.experiments.standalone_labeler import BurnIn, detect_objects, select_labeler_thresholds
from semidet.inference.outputs import PredictionSummary, PredictionWriter
from semidet.inference.predictor import filter_detections
from semidet.inference.record_results import build_writer_result, list_source_paths
from semidet.structures.detections import Thresholds, validate_threshold
from semidet.teachers.offline.labeler import OfflineLabeler
from semidet.teachers.offline.part_selection import PartResult, can_filter_images, format_part_results
from semidet.teachers.store_builder import StoreBuilder
from semidet.utils.logger import setup_logging
from semidet.utils.output_staging import stage_output
from semidet.utils.signals import DeferredSignals

logger = logging.getLogger("semidet")

DEFAULT_MINUTES = 3.0
MAX_IMAGES = 100_000  # each keeps its fingerprint and its detections in memory until all are written
ANCESTOR_NAME = "autolabel"
# The settings that affect only validation or semi-supervised training.
UNUSED_SETTINGS = {
    *("unlabeled", "val", "holdout", "baseline"),
    *SemiSupervisedSettings.model_fields,
    *MonitoringSettings.model_fields,
    *SelfTrainingSettings.model_fields,
} - {"unflipped", "second_opinion", "ema_decay", "start_from"}


@dataclass
class AutolabelSummary(PredictionSummary):
    """What `autolabel` wrote."""

    parts: list[PartResult] = field(default_factory=list)  # each with its `name`, `status` and `ap`


def autolabel(
    labeled: Any,
    source: Any,
    *,
    out: PathLike,
    images: ImageDirectories = None,
    minutes: float | None = None,
    steps: int | None = None,
    format: str = "coco",
    draw: PathLike | None = None,
    threshold: float | None = None,
    video_fps: float | None = None,
    labels_only: bool = False,
    device: str = "auto",
    store: PathLike | None = None,
    **settings: Any,
) -> AutolabelSummary:
    """Fit the offline labeler to `labeled`, and write its boxes as annotations marked as model-labelled.

    They are written as by `predict`, whose `out`, `format`, `draw`, `labels_only` and `device` apply.

    Args:
        labeled: An annotation file, an export directory or a torch Dataset, or a list of sources.
        source: The images and videos to label.
        images: The directory that the annotations' file names are relative to.
        minutes: The training time of the burn-in detector, without the labeling. The default is 3.
        steps: The optimizer steps of the burn-in detector, in place of `minutes`.
        threshold: The minimum score. By default it maximizes F1 on the calibration images.
        video_fps: The frames to sample per second of video. The default is 2.
        store: A new directory for the boxes with their class probabilities, for `attach_pseudo_labels`.
            Images are then labeled whole, as a training loop loads them.
        **settings: The keys of docs/settings.md for the data, the detector and `second_opinion`.

    Returns:
        The output path, the image and box counts, the skipped files, and the result of each part.

    Raises:
        UserError: If an argument is invalid, too few images are labeled, or no foundation model loads.
    """
    setup_logging()
    validate_threshold(threshold)
    arguments = {
        "labeled": labeled,
        "images": images,
        "minutes": DEFAULT_MINUTES if minutes is None and steps is None else minutes,
        "steps": steps,
        "video_fps": video_fps,
        "device": device,
        "tile_size": None if store is None else "none",
    }
    config = _build_config({key: value for key, value in arguments.items() if value is not None} | settings)
    with (
        PredictionWriter(out, format, draw, labels_only) as writer,
        nullcontext() if store is None else stage_output(store, "`store`") as staged_store,
    ):
        sources = find_sources(source, "The source")
        _validate_image_count(_count_still_images(sources))
        with TemporaryDirectory(prefix="semidet-") as run_directory:
            burn_in = BurnIn(config, Path(run_directory))
            if staged_store and burn_in.tiler.tiling:
                raise UserError("`store` holds the labels of whole images. Omit tile_size.")
            unlabeled = load_unlabeled_images(sources, Records.from_paths([]), config)
            log_skipped_files(unlabeled.skipped)
            records = unlabeled.images.records
            if not records:
                raise UserError("There is nothing to label. Pass images, directories or videos.")
            _validate_image_count(len(records))
            source_paths = list_source_paths(records)
            writer.reserve_frame_directory(source_paths)
            with _suppress_resume_hints():
                selector = burn_in.train_detector()

        logger.info("Selecting the offline labeler's parts.")
        labeler, parts = selector.select_parts()
        logger.info("%s", format_part_results(parts, len(burn_in.calibration)))
        if threshold is None:
            thresholds = select_labeler_thresholds(selector, parts, burn_in.calibration, burn_in.tiler)
        else:
            thresholds = Thresholds(threshold)
        lineage = (
            Lineage().inherit(burn_in.lineage, ANCESTOR_NAME).with_external_sources(*labeler.model_names)
        )
        provenance = ModelProvenance.from_lineage(lineage.to_json())
        writer.open(source, source_paths, labeler.predictor.classes, provenance)
        can_filter = can_filter_images(parts)
        store_builder = StoreBuilder(labeler.predictor.classes, can_filter) if staged_store else None
        summary = _label_and_write(labeler, records, burn_in, thresholds, writer, store_builder)
        if staged_store and store_builder:
            store_builder.write(staged_store.staging_path)
            staged_store.commit()
    return AutolabelSummary(summary.path, thresholds, summary.images, summary.boxes, unlabeled.skipped, parts)


def _build_config(overrides: dict[str, Any]) -> TrainConfig:
    if unused_keys := sorted(overrides.keys() & UNUSED_SETTINGS):
        raise UserError(
            "autolabel trains only a supervised detector, without validation, and takes no "
            f"{', '.join(unused_keys)}. Omit it, or use `semidet train`."
        )
    return load_config(None, overrides)


def _count_still_images(sources: Sources) -> int:
    """Count the distinct image files and the in-memory images, without decoding any."""
    paths = {path for source in sources.values() if isinstance(source, list) for path in source}
    dataset_sizes = (len(source) for source in sources.values() if isinstance(source, Records))
    return sum(map(is_image_path, paths)) + sum(dataset_sizes)


def _validate_image_count(image_count: int) -> None:
    if image_count > MAX_IMAGES:
        raise UserError(
            f"The sources hold {image_count:,} images and video frames, and autolabel takes {MAX_IMAGES:,}. "
            "Split them, lower `video_fps`, or use `semidet train` and `semidet predict`."
        )


@contextmanager
def _suppress_resume_hints() -> Iterator[None]:
    """An interrupted run logs that it can be resumed, which one in a temporary directory cannot."""

    def is_applicable(record: logging.LogRecord) -> bool:
        return "`resume=True`" not in record.getMessage()

    logger.addFilter(is_applicable)
    try:
        yield
    finally:
        logger.removeFilter(is_applicable)


def _label_and_write(
    labeler: OfflineLabeler,
    records: Records,
    burn_in: BurnIn,
    thresholds: Thresholds,
    writer: PredictionWriter,
    store_builder: StoreBuilder | None,
) -> PredictionSummary:
    """After Ctrl-C or SIGTERM, the images that are labeled so far are written before the command exits."""
    labeled_frames, frames = burn_in.assign_timestamps(records)
    with DeferredSignals() as signals:
        detections = [
            filter_detections(image_detections, thresholds)
            for image_detections in detect_objects(
                labeler,
                frames,
                burn_in.tiler,
                lambda: bool(signals.signal_number),
                store_builder,
                labeled_frames,
            )
        ]
        labeled_paths = {image_detections.source for image_detections in detections}
        labeled_records = records.select([path in labeled_paths for path in records.paths])
        images = labeler.predictor.load_images(labeled_records)
        results = map(build_writer_result, labeled_records, images, detections, strict=True)
        summary = writer.write(results, thresholds)
        if signals.signal_number:
            logger.warning("Stopped early. %s", summary)
    return summary
