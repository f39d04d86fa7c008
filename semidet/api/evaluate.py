"""`semidet eval`: COCO metrics of a model or of a results file."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from semidet.config.parsing import validate_settings
from semidet.data import Records, load_validation_records
from semidet.data.annotations.provenance import PROVENANCE_KEY
from semidet.data.io.documents import read_json
from semidet.data.io.files import PathLike
from semidet.data.lineage.leak_check import format_lineage_overlap
from semidet.data.lineage.lineage import Lineage
from semidet.data.settings import ClassSettings
from semidet.errors import UserError
from semidet.evaluation import evaluate_detections
from semidet.evaluation.error_analysis import ErrorAnalysis
from semidet.evaluation.mapped_results import parse_mapped_results
from semidet.inference.evaluator import count_max_objects, evaluate_model, log_max_detections
from semidet.structures.detections import Detections, Thresholds, validate_threshold
from semidet.utils.file_io import expand_user_path
from semidet.utils.logger import setup_logging
from semidet.utils.text import escape_controls, format_list

if TYPE_CHECKING:
    from semidet.engine.model_loading import ModelSource

logger = logging.getLogger("semidet")

THRESHOLDED_MIN_SCORE = 0.1  # a results file with no lower score was written with a threshold
# A lineage's names for the public weights that semidet downloads: "model (backbone)", a hub repository, and
# DINOv2. Nearly every model has them, so only the report lists them.
PUBLIC_WEIGHTS = re.compile(r"\S+ \(\S+\)|\S+/\S+|\w+_dinov2\.lvd142m")


def evaluate(
    data: Any,
    images: PathLike | None = None,
    model: "ModelSource | None" = None,  # noqa: UP037 (inspect.signature would evaluate it)
    detections: PathLike | None = None,
    device: str = "auto",
    training_score: bool = False,
    threshold: float | None = None,
    tile_size: int | str = "auto",
    tile_overlap: float | None = None,
    class_names: Sequence[str] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Evaluate exactly one of `model` and `detections` against ground truth.

    Args:
        data: The ground-truth annotations.
        images: Their image directory.
        model: A run directory, a model file, a detector or `TeacherStudent`, or the result of `load`.
        detections: A COCO results file, or the output of `predict`.
        device: "auto", "cpu", "cuda" or "mps".
        training_score: Allow images whose labels the model was trained on.
        threshold: The score at which precision, recall and errors are counted. It defaults to the model's,
            and for `detections` to the one with the best F1.
        tile_size: A tile's longer side in pixels, "none", or "auto" for the model's tiling.
        tile_overlap: The fraction of a tile's side that neighbors share. It defaults to the model's.
        class_names: The names of a detector object's labels 1..K. By default its labels are `data`'s ids.
        **settings: `class_map` and `ignore_classes`, which default to the model's.

    Returns:
        The twelve COCO metrics as fractions (None where undefined), and "per_class" with each class's AP.
        The error analysis is in "precision", "recall", "class_metrics", "pr_curves", "confusion", "errors"
        and "suspect_labels".
        If the metrics do not measure accuracy, "training_set" or "agreement" (model-labelled ground truth)
        has the affected images as {"images": count, "of": total}.

    Raises:
        UserError: If the model was trained on any of the images and `training_score` is not set.
    """
    setup_logging()
    class_settings = validate_settings(ClassSettings, settings)
    validate_threshold(threshold)
    thresholds = None if threshold is None else Thresholds(threshold)
    if detections is not None and model is None:
        if tile_size != "auto" or tile_overlap is not None:
            raise UserError("`tile_size` and `tile_overlap` need `model`. Remove them for `detections`.")
        ground_truth, predictions, trained_count = _read_results(
            expand_user_path(detections), data, images, training_score, class_settings
        )
        evaluation = evaluate_detections(ground_truth, predictions)
    elif model is not None and detections is None:
        # Imported here so that evaluating a results file does not import torch.
        from torch import nn

        from semidet.engine.model_loading import get_source_name, resolve_model
        from semidet.inference.detector_model import adopt_class_names
        from semidet.inference.tiling_options import override_tiling
        from semidet.utils.device import select_device

        saved_model = override_tiling(resolve_model(model, class_names), tile_size, tile_overlap)
        mapping = class_settings.inherit_class_mapping(saved_model.classes.mapping).class_mapping
        if isinstance(model, nn.Module) and class_names is None:
            ground_truth = load_validation_records(data, images)
            saved_model, ground_truth = adopt_class_names(saved_model, ground_truth, mapping)
        else:
            classes = replace(saved_model.classes, mapping=mapping)
            ground_truth = load_validation_records(data, images, classes)
        device_config = select_device(device)
        model_name = model if isinstance(model, str | os.PathLike) else get_source_name(model)
        trained_count = _count_training_images(saved_model.lineage, model_name, ground_truth, training_score)
        evaluation = evaluate_model(saved_model, ground_truth, device_config)
        thresholds = thresholds or saved_model.thresholds
        spec = saved_model.spec
        if spec.max_detections < count_max_objects(ground_truth, spec.tiling):
            logger.warning(
                "An export of this model returns at most %d boxes per %s, so it scores lower here.",
                spec.max_detections,
                "tile" if spec.tiling else "image",
            )
    else:
        raise UserError(
            "Pass exactly one of `model` (a run directory) and `detections` (a COCO results file)."
        )
    log_max_detections(ground_truth)
    image_counts = {"training_set": trained_count, "agreement": int(ground_truth.is_model_labeled.sum())}
    caveats = {
        key: {"images": count, "of": len(ground_truth)} for key, count in image_counts.items() if count
    }
    return evaluation.scores | ErrorAnalysis(evaluation, thresholds).summarize() | caveats


def _read_results(
    path: Path, data: Any, images: PathLike | None, allow_training_images: bool, settings: ClassSettings
) -> tuple[Records, list[Detections], int]:
    """Return the ground truth, the predictions, and how many images are in the file's lineage, if any."""
    content = read_json(str(path))
    if not isinstance(content, dict) or PROVENANCE_KEY not in content:
        ground_truth = load_validation_records(data, images, need_images=False)
        return *parse_mapped_results(content, path, ground_truth, settings), 0
    try:
        lineage = reduce(Lineage.merge, map(Lineage.from_json, content[PROVENANCE_KEY].values()), Lineage())
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"The lineage in {path} is corrupt ({error!r:.100}). Write it again with `semidet predict`."
        ) from error
    try:
        ground_truth = load_validation_records(data, images)
    except UserError as error:
        # If the annotations themselves are invalid, this raises their error instead.
        load_validation_records(data, images, need_images=False)
        raise UserError(
            f"{path} lists its model's training images, and checking them needs the image files. {error}"
        ) from error
    ground_truth, predictions = parse_mapped_results(content, path, ground_truth, settings)
    trained_count = _count_training_images(
        lineage, f"The model that made {path}", ground_truth, allow_training_images
    )
    if min(detections.scores.min(initial=1) for detections in predictions) >= THRESHOLDED_MIN_SCORE:
        logger.warning(
            "%s has no low-score detections, which lowers AP. Run `semidet predict --threshold 0`.", path
        )
    return ground_truth, predictions, trained_count


def _count_training_images(
    lineage: Lineage, model: PathLike, ground_truth: Records, allow_training_images: bool
) -> int:
    overlap = lineage.find_images(ground_truth)
    if overlap and not allow_training_images:
        raise UserError(
            f"{format_lineage_overlap(model, overlap, ground_truth)} A score on them would be too high. Pass "
            "other images as `data`, or `training_score=True` for a score marked as a training-set score."
        )
    if unknown_sources := [name for name in lineage.external_sources if not PUBLIC_WEIGHTS.fullmatch(name)]:
        logger.info(
            "The training data of these models is unknown, so it was not checked: %s.",
            escape_controls(format_list(unknown_sources)),
        )
    return len(overlap)
