"""Run a saved model on validation records, with enough detections per image for COCO evaluation."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from semidet.data import Records
from semidet.errors import UserError
from semidet.evaluation import Evaluation, evaluate_detections, get_max_detections
from semidet.evaluation.coco import COCO_MAX_DETECTIONS
from semidet.structures.detections import Detections

if TYPE_CHECKING:
    from semidet.deploy import SavedModel
    from semidet.structures.tiling import Tiling
    from semidet.utils.device import DeviceConfig

logger = logging.getLogger("semidet")


def evaluate_model(model: SavedModel, ground_truth: Records, device_config: DeviceConfig) -> Evaluation:
    """Predict on `ground_truth` and compute the COCO metrics."""
    return evaluate_detections(ground_truth, predict_for_evaluation(model, ground_truth, device_config))


def predict_for_evaluation(
    model: SavedModel, ground_truth: Records, device_config: DeviceConfig, shard: slice = slice(None)
) -> list[Detections]:
    """Predict on `ground_truth[shard]`, with the detection cap that all of `ground_truth` needs.

    Raises:
        UserError: If an image's size has changed since its annotations were read.
    """
    # Imported here so that evaluating a results file does not import torch.
    from semidet.inference.predictor import Predictor

    records = ground_truth[shard]
    predictor = Predictor.from_saved_model(raise_max_detections(model, ground_truth), device_config)
    predictions = list(predictor.detect(records))
    for (width, height), detections in zip(records.sizes.tolist(), predictions, strict=True):
        if detections.size != (width, height):
            raise UserError(
                f"The validation image {detections.source} was {width} x {height} when its labels were read, "
                f"and is now {detections.size[0]} x {detections.size[1]}. Restore it and run again, with "
                "`resume=True` if training."
            )
    return predictions


def raise_max_detections(model: SavedModel, ground_truth: Records) -> SavedModel:
    """Return the model with the cap on detections per image or tile at which `ground_truth` is evaluated."""
    return model.with_max_detections(get_max_detections(count_max_objects(ground_truth, model.spec.tiling)))


def count_max_objects(ground_truth: Records, tiling: Tiling | None) -> int:
    """Return the most objects in one image or, with `tiling`, the most that intersect one tile."""
    if tiling is not None:
        from semidet.data.tiles import Tiler  # imports torch

        tiler = Tiler(replace(tiling, include_whole_image=False), tiling.tile_size)
        ground_truth = tiler.cut_grid(ground_truth)
    return int(ground_truth.object_counts.max())


def log_max_detections(ground_truth: Records) -> None:
    """Warn if crowded images make the evaluation use a higher cap than COCO's."""
    max_box_count = int(ground_truth.object_counts.max())
    max_detections = get_max_detections(max_box_count)
    if max_detections > COCO_MAX_DETECTIONS:
        logger.warning(
            "An image has %d objects, so up to %d detections per image count, not COCO's %d, in AR100 too.",
            max_box_count,
            max_detections,
            COCO_MAX_DETECTIONS,
        )
