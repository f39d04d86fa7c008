"""`semidet suggest`: select the images to label next, and write them with any predicted boxes."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.ops import nms

from semidet.api.predict import build_provenance, load
from semidet.config.parsing import read_config_file, validate_settings
from semidet.data import DataSettings, FingerprintedImages, Records
from semidet.data.annotations.loading import Annotations, load_annotations
from semidet.data.annotations.merging import get_validation_roots, load_labeled_sources
from semidet.data.annotations.provenance import ModelProvenance
from semidet.data.io.files import ImageDirectories, PathLike
from semidet.data.io.image_stream import LoadedImage, log_skipped_files
from semidet.data.io.sources import find_sources
from semidet.data.lineage.lineage import Lineage
from semidet.data.records import NO_CLASSES
from semidet.data.unlabeled import load_unlabeled_images
from semidet.engine.model_loading import ModelSource
from semidet.engine.run_directory import CONFIG_FILE, PSEUDO_LABEL_DIRECTORY
from semidet.errors import UserError
from semidet.inference.active_learning.cold_start import encode_patches, rank_by_diversity
from semidet.inference.active_learning.detector_embedding import compute_embeddings
from semidet.inference.active_learning.exclusion import Exclusions
from semidet.inference.active_learning.facility_location import MAX_CANDIDATES, Pick
from semidet.inference.active_learning.uncertainty_selection import rank_by_uncertainty
from semidet.inference.outputs import PredictionSummary, PredictionWriter
from semidet.inference.predictor import Predictor
from semidet.inference.pseudo_boxes import ImagePseudoBoxes
from semidet.inference.record_results import build_writer_result, list_source_paths
from semidet.modeling.patch_encoder import load_patch_encoder
from semidet.structures.detections import Detections, Thresholds
from semidet.structures.records import Classes, ClassMapping, Record
from semidet.teachers.store import PseudoLabelStore
from semidet.teachers.store_index import open_indexed_store
from semidet.utils.device import select_device
from semidet.utils.file_io import expand_user_path
from semidet.utils.logger import setup_logging
from semidet.utils.rgb import IntensityMapping
from semidet.utils.text import escape_controls, format_count

logger = logging.getLogger("semidet")

MAX_COUNT = 10_000
DUPLICATE_IOU_THRESHOLD = 0.7
# Per candidate. The uncertainty already reflects the run's labels, so a sample of their embeddings suffices.
MAX_RUN_IMAGE_RATIO = 0.1
INHERITED_SETTINGS = ("empty_images", "leak_seconds", "video_cache_gb")  # read from the run's config
# With generations or a refit, the offline labeler runs in a subdirectory of the run.
STORE_PARENT_DIRECTORIES = ("", "refit", "before-refit", "generation-1")
NO_PROVENANCE = ModelProvenance("", None)
NO_IMAGES_MESSAGE = (
    "No image of the sources is left to label: each has labels already, or duplicates one of the run's "
    "validation images. Pass other images or videos."
)


@dataclass
class SuggestionSummary(PredictionSummary):
    """What `suggest` wrote."""

    frames: list[Detections] = field(default_factory=list)  # the selected images, most valuable first
    reasons: list[str] = field(default_factory=list)  # why each was selected

    def __str__(self) -> str:
        lines = []
        for rank, (detections, reason) in enumerate(zip(self.frames, self.reasons, strict=True), 1):
            frame = "" if detections.frame is None else f", frame {detections.frame}"
            lines.append(escape_controls(f"{rank}. {detections.source}{frame}: {reason}"))
        if self.frames and not self.frames[0].classes:
            total = escape_controls(f"Wrote {format_count(self.images, 'image')} to label to {self.path}.")
        else:
            total = super().__str__()
        return "\n".join([*lines, total])


def suggest(
    model: ModelSource | None = None,
    source: Any = None,
    *,
    count: int,
    out: PathLike,
    format: str = "coco",
    draw: PathLike | None = None,
    labeled: Any = None,
    images: ImageDirectories = None,
    threshold: float | None = None,
    video_fps: float | None = None,
    weights: PathLike | None = None,
    device: str = "auto",
    class_names: Sequence[str] | None = None,
    tile_size: int | str = "auto",
    tile_overlap: float | None = None,
) -> SuggestionSummary:
    """Select images that differ from each other and from the labeled images, and are seldom empty.

    They are written as by `predict`, whose `out`, `format`, `draw`, `threshold`, `device` and `class_names`
    apply.

    Args:
        model: Any model of `predict`, whose uncertain images are preferred. A run's config locates its
            annotations, and its offline labeler's output adds to the uncertainty. With None, a pretrained
            ResNet-18 embeds the images, and they are written without annotations.
        source: The unlabeled images and videos to select from.
        count: The number of images to select.
        labeled: Annotations in addition to the run's: one source, or a list.
        images: The image directory of `labeled`.
        video_fps: The frames to sample per second of video.
        weights: A file with that ResNet-18's state dict, instead of a download.
        tile_size: A tile's longer side in pixels, "none", or "auto" for the model's tiling.
        tile_overlap: The fraction of a tile's side that neighbors share. It defaults to the model's.

    Returns:
        The output path, the thresholds, the image and box counts, the skipped files, the selected images
        as `frames`, and their `reasons`.
    """
    setup_logging()
    _validate_arguments(model, source, count, threshold, weights)
    if model is None and (tile_size != "auto" or tile_overlap is not None):
        raise UserError("`tile_size` and `tile_overlap` need `model`. Pass one, or remove them.")
    with PredictionWriter(out, format, draw) as writer:
        sources = find_sources(source, "The source")
        run_directory = _get_run_directory(model)
        config_path = run_directory and run_directory / CONFIG_FILE
        config = read_config_file(config_path) if config_path and config_path.is_file() else {}
        overrides = {key: config[key] for key in INHERITED_SETTINGS if key in config}
        if video_fps is not None:
            overrides["video_fps"] = video_fps
        settings = validate_settings(DataSettings, overrides)
        if model is None:
            device_config = select_device(device)
            encoder = load_patch_encoder(expand_user_path(weights) if weights else None)
            get_patches = partial(encode_patches, encoder.to(device_config.device), device_config)
            predictor = None
            classes, lineage, thresholds, provenance = NO_CLASSES, Lineage(), Thresholds(), NO_PROVENANCE
        else:
            predictor = load(
                model, device, tile_size=tile_size, tile_overlap=tile_overlap, class_names=class_names
            )
            classes, lineage = predictor.classes, predictor.lineage
            thresholds = predictor.get_thresholds(threshold)
            provenance = build_provenance(predictor, model)

        run_sets = [
            _select_annotated_images(annotations, settings)
            for annotations in _load_run_annotations(config, "labeled", classes.mapping)
        ]
        val_sets = [
            annotations.images for annotations in _load_run_annotations(config, "val", classes.mapping)
        ]
        # The run's labeled images that the model was not trained on are its holdout, or other splits.
        val_sets += [subset.select(~lineage.contains(subset)) for subset in run_sets]
        new_sets = []
        if labeled is not None:
            annotations = load_labeled_sources(labeled, images, classes.mapping)
            new_sets.append(_select_annotated_images(annotations, settings))

        unlabeled = load_unlabeled_images(sources, Records.from_paths([]), settings)
        log_skipped_files(unlabeled.skipped)
        exclusions = Exclusions(run_sets + new_sets, val_sets, unlabeled.clips, settings.leak_seconds)
        candidates = exclusions.drop_identical_files(unlabeled.images)
        # With the labeled images at hand, the leak audit separates a fixed camera's frames more reliably.
        trained_mask = (lineage.inherited if run_sets else lineage).contains(candidates)
        run_images = run_sets[0] if run_sets else candidates.select(trained_mask)
        candidates = candidates.select(~trained_mask)
        if not candidates:
            raise UserError(NO_IMAGES_MESSAGE)
        writer.open(source, list_source_paths(candidates.records), classes, provenance)

        labeled_sample = _sample_evenly(run_images.records, ceil(MAX_RUN_IMAGE_RATIO * len(candidates)))
        labeled_sample += [record for subset in new_sets for record in _sample_evenly(subset.records)]
        predictions = None
        if predictor is None:
            ranking = rank_by_diversity(get_patches, candidates, labeled_sample, count)
        else:
            box_counts = _count_boxes([run_images, *new_sets], classes)
            ranking, predictions = _rank_with_model(
                predictor, thresholds, run_directory, candidates.records, labeled_sample, box_counts, count
            )
        picks = exclusions.take_clean_picks(candidates, ranking, count)
        if not picks:
            raise UserError(NO_IMAGES_MESSAGE)
        if len(picks) < count:
            logger.warning("Only %s are left to label.", format_count(len(picks), "distinct image"))

        frames: list[Detections] = []
        intensity = predictor.intensity if predictor else None
        summary = writer.write(
            _iterate_results(candidates.records, picks, predictions, intensity, frames), thresholds
        )
    reasons = [pick.reason for pick in picks]
    return SuggestionSummary(
        summary.path, thresholds, summary.images, summary.boxes, unlabeled.skipped, frames, reasons
    )


def _validate_arguments(
    model: ModelSource | None, source: Any, count: int, threshold: float | None, weights: PathLike | None
) -> None:
    if source is None:
        raise UserError("`source` is missing. Without a model, pass it by name: suggest(source=..., ...).")
    if not 1 <= count <= MAX_COUNT:
        raise UserError(f"`count` is {count}. It must be from 1 to {MAX_COUNT:,}.")
    if model is None and threshold is not None:
        raise UserError("`threshold` filters a model's boxes. Pass `model`, or omit `threshold`.")
    if model is not None and weights is not None:
        raise UserError("`weights` is used only without `model`. Omit one of them.")


def _get_run_directory(model: ModelSource | None) -> Path | None:
    if not isinstance(model, str | os.PathLike):
        return None
    model_path = expand_user_path(model)
    return model_path if model_path.is_dir() else model_path.parent


def _open_store(run_directory: Path, candidates: Records, classes: Classes) -> PseudoLabelStore | None:
    """Return the run's output of the offline labeler, if that includes any of `candidates`."""
    for name in STORE_PARENT_DIRECTORIES:
        store = open_indexed_store(run_directory / name / PSEUDO_LABEL_DIRECTORY, candidates, classes)
        if store and (stored_count := sum(path in store for path in candidates.paths)):
            images = format_count(len(candidates), "image")
            logger.info("Using the offline labeler's uncertainty for %s of %s.", f"{stored_count:,}", images)
            return store
    return None


def _load_run_annotations(config: dict[str, Any], key: str, mapping: ClassMapping) -> list[Annotations]:
    """Return the annotations of `config[key]` as a list, which is empty if they are unset or unreadable."""
    if not config.get(key):
        return []
    try:
        if key == "val":
            return [load_annotations(config[key], get_validation_roots(config.get("images")), key)]
        return [load_labeled_sources(config[key], config.get("images"), mapping)]
    except UserError as error:
        logger.warning("Continuing without the run's own labels. Pass them as `labeled`. %s", error)
        return []


def _select_annotated_images(annotations: Annotations, settings: DataSettings) -> FingerprintedImages:
    """Drop the images that an annotation tool's export lists although they are not labeled yet."""
    unlabeled_mask = annotations.get_unlabeled_mask(settings.empty_images)
    return annotations.images.select(~unlabeled_mask | (annotations.splits != "train"))


def _sample_evenly(records: Records, max_count: int = MAX_CANDIDATES) -> list[Record]:
    return list(records[:: max(1, ceil(len(records) / min(max_count, MAX_CANDIDATES)))])


def _count_boxes(labeled_sets: list[FingerprintedImages], classes: Classes) -> dict[str, int]:
    counts_per_set = [subset.records.count_boxes_by_class() for subset in labeled_sets]
    return {name: sum(counts.get(name, 0) for counts in counts_per_set) for name in classes.names}


def _rank_with_model(
    predictor: Predictor,
    thresholds: Thresholds,
    run_directory: Path | None,
    candidates: Records,
    labeled: list[Record],
    box_counts: dict[str, int],
    count: int,
) -> tuple[Iterator[Pick], Sequence[Detections]]:
    """Return the ranking of `candidates`, and their detections."""
    store = _open_store(run_directory, candidates, predictor.classes) if run_directory else None

    def load_stored_boxes(path: str) -> ImagePseudoBoxes | None:
        return store.load_pseudo_boxes(path) if store and path in store else None

    embeddings, predictions = compute_embeddings(
        predictor, [*candidates, *labeled], thresholds, load_stored_boxes
    )
    ranking = rank_by_uncertainty(
        embeddings[: len(candidates)], embeddings[len(candidates) :], box_counts, count
    )
    return ranking, predictions


def _iterate_results(
    candidates: Records,
    picks: list[Pick],
    predictions: Sequence[Detections] | None,
    intensity: IntensityMapping | None,
    frames: list[Detections],
) -> Iterator[tuple[LoadedImage, Detections]]:
    """Yield each pick for `PredictionWriter.write`, and append its detections to `frames`."""
    for index, _ in picks:
        record = candidates[index]
        size = (record.width, record.height)
        if predictions is None:
            no_scores = np.zeros(0, np.float32)
            detections = Detections(
                record.boxes[:0], no_scores, record.labels[:0], NO_CLASSES, record.path, size
            )
        else:
            # An uncertain object has a box for each likely class. Class-agnostic NMS leaves one to correct.
            detections = predictions[index]
            boxes, scores = map(torch.from_numpy, (detections.boxes, detections.scores))
            detections = detections.select(nms(boxes, scores, DUPLICATE_IOU_THRESHOLD).numpy())
        # The writer reads only the original, so no resized image is decoded.
        image = LoadedImage(record.path, np.zeros((0, 0, 3), np.uint8), size, intensity=intensity)
        image, detections = build_writer_result(record, image, detections)
        frames.append(detections)
        yield image, detections
