"""`semidet.load` and `semidet predict`: inference with a saved model or a detector in memory."""

from collections.abc import Sequence
from typing import Any

from semidet.data.annotations.provenance import ModelProvenance
from semidet.data.io.files import PathLike
from semidet.data.io.image_stream import ImageStream, iterate_source_items
from semidet.data.lineage.lineage import Lineage
from semidet.engine.model_loading import ModelSource, get_source_name, resolve_model
from semidet.errors import UserError
from semidet.inference.detection_options import ClassSelection, override_detection_settings
from semidet.inference.outputs import PredictionSummary, PredictionWriter
from semidet.inference.predictor import Predictor, filter_detections
from semidet.inference.tiling_options import override_tiling
from semidet.utils.device import select_device
from semidet.utils.logger import setup_logging


def load(
    run: ModelSource,
    device: str = "auto",
    *,
    tile_size: int | str = "auto",
    tile_overlap: float | None = None,
    iou: float | None = None,
    classes: ClassSelection | None = None,
    max_detections: int | None = None,
    class_names: Sequence[str] | None = None,
) -> Predictor:
    """Load a saved model. It needs no other file and no network.

    Args:
        run: A run directory, a model file, or a detector or `TeacherStudent`, which is copied.
        device: "auto", "cpu", "cuda" or "mps".
        tile_size: A tile's longer side in pixels, "none", or "auto" for the model's tiling.
        tile_overlap: The fraction of a tile's side that neighbors share. It defaults to the model's.
        iou: The IoU threshold of the per-class NMS. It defaults to the model's.
        classes: The names or ids of the classes to return. The default is all.
        max_detections: The most detections to return for an image.
        class_names: The names of a detector object's labels 1..K. The default is their numbers.

    Returns:
        A predictor on `device`, with `predict` and `stream`.
    """
    model = override_tiling(resolve_model(run, class_names), tile_size, tile_overlap)
    model, detection_filter = override_detection_settings(model, iou, classes, max_detections)
    predictor = Predictor.from_saved_model(model, select_device(device))
    predictor.detection_filter = detection_filter
    return predictor


def predict(
    model: ModelSource,
    source: Any,
    *,
    out: PathLike | None = None,
    format: str = "coco",
    draw: PathLike | None = None,
    threshold: float | None = None,
    video_fps: float | None = None,
    labels_only: bool = False,
    ids_from: PathLike | None = None,
    device: str = "auto",
    tile_size: int | str = "auto",
    tile_overlap: float | None = None,
    iou: float | None = None,
    classes: ClassSelection | None = None,
    max_detections: int | None = None,
    class_names: Sequence[str] | None = None,
) -> PredictionSummary:
    """Write a model's detections as annotations that are marked as model-labelled.

    `iou`, `classes`, `max_detections` and `class_names` are those of `load`.

    Args:
        model: A run directory, a model file, a detector or `TeacherStudent`, or the result of `load`.
        source: Any mix of images, directories, globs, videos and in-memory images.
        out: A new directory, which also receives the images, or a new `.json` file.
            Without it, only `draw` is written.
        format: The annotation format.
        draw: A new directory for the images and videos with their boxes drawn.
        threshold: The minimum score. It defaults to the model's thresholds.
        video_fps: The frames to sample per second of video. None takes every frame.
        labels_only: Write the annotations without the images.
        ids_from: For "coco-results", the COCO file whose image and category ids to use.
        device: "auto", "cpu", "cuda" or "mps".
        tile_size: A tile's longer side in pixels, "none", or "auto" for the model's tiling.
        tile_overlap: The fraction of a tile's side that neighbors share. It defaults to the model's.

    Returns:
        The output path, the image and box counts, and the files that were skipped.
    """
    setup_logging()
    with PredictionWriter(out, format, draw, labels_only, ids_from) as writer:
        predictor = load(
            model,
            device,
            tile_size=tile_size,
            tile_overlap=tile_overlap,
            iou=iou,
            classes=classes,
            max_detections=max_detections,
            class_names=class_names,
        )
        items_by_path = {
            item if isinstance(item, str) else item.path: item
            for item in iterate_source_items(source, predictor.accepts_raw_floats)
        }
        if not items_by_path:
            raise UserError("There is nothing to predict on. Pass images, directories or videos.")
        stream = ImageStream(list(items_by_path.values()), video_fps, intensity=predictor.intensity)
        thresholds = predictor.get_thresholds(threshold)
        writer.open(source, list(items_by_path), predictor.classes, build_provenance(predictor, model))
        images = stream.load_images(predictor.get_resized_size, writer.needs_original_frames)
        results = (
            (image, predictor.detection_filter.apply(filter_detections(detections, thresholds)))
            for image, detections in predictor.detect_with_adaptive_cap(images)
        )
        summary = writer.write(results, thresholds)
    summary.skipped = stream.skipped
    return summary


def build_provenance(predictor: Predictor, model: ModelSource) -> ModelProvenance:
    """Return the provenance of this model's predictions: the lineage that a student of them inherits."""
    lineage = Lineage().inherit(predictor.lineage, get_source_name(model))
    return ModelProvenance.from_lineage(lineage.to_json())
