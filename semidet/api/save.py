"""`semidet.save`: write a detector from the user's own training loop as a model file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from semidet.data.annotations.merging import load_labeled_sources
from semidet.data.io.files import ImageDirectories, PathLike
from semidet.data.lineage.lineage import Lineage
from semidet.deploy import MODEL_FILE, SavedModel, read_header, save_model
from semidet.engine.model_loading import resolve_model
from semidet.errors import UserError
from semidet.modeling.rebuild import rebuild_detector
from semidet.structures.detections import Thresholds, validate_threshold
from semidet.utils.file_io import expand_user_path
from semidet.utils.logger import setup_logging
from semidet.utils.output_staging import stage_output
from semidet.utils.text import format_value


def save(
    detector: nn.Module,
    path: PathLike,
    class_names: Sequence[str],
    *,
    threshold: float = 0.5,
    labeled: Any = None,
    images: ImageDirectories = None,
    overwrite: bool = False,
) -> Path:
    """Write a model that `load` and every command accept. `detector` is not modified.

    Args:
        detector: The result of a torchvision detection builder, or a `FasterRCNN` on `resnet_fpn_backbone`.
            Of a `TeacherStudent`, the teacher is saved.
        path: A file, or else a directory for `model.safetensors` if it is one or has no suffix.
        class_names: The names of the labels 1..K. A leading "__background__" is skipped.
        threshold: The default minimum score of predictions.
        labeled: The annotations or Dataset that the detector was trained on. They become its lineage, so
            that evaluation rejects those images and `suggest` skips them.
        images: The image directory of `labeled`.
        overwrite: Replace a model file that exists at `path`.

    Returns:
        The path of the model file.

    Raises:
        UserError: If the file would not reproduce the detector's outputs. The message names the module.
    """
    setup_logging()
    if not isinstance(detector, nn.Module):
        raise UserError(f"`detector` is {format_value(detector)}. Pass the torchvision module itself.")
    validate_threshold(threshold)
    file_path = expand_user_path(path)
    if file_path.is_dir() or not file_path.suffix:
        file_path /= MODEL_FILE
    is_replacement = file_path.is_file()
    if is_replacement:
        if not overwrite:
            raise UserError(f"`path` {file_path} exists. Name a new file, or pass `overwrite=True`.")
        read_header(file_path)  # raises for any file that is not a model

    model = resolve_model(detector, class_names)
    rebuilt_detector, spec = rebuild_detector(model.detector.cpu(), model.spec)
    model = replace(model, detector=rebuilt_detector, spec=spec, thresholds=Thresholds(threshold))
    if labeled is not None:
        model = _record_training_labels(model, labeled, images)
    if is_replacement:
        save_model(model, file_path)
    else:
        with stage_output(file_path, "`path`", is_file=True) as staged:
            save_model(model, staged.staging_path)
            staged.commit()
    return file_path


def _record_training_labels(model: SavedModel, labeled: Any, images: ImageDirectories) -> SavedModel:
    """Return `model` with the lineage of `labeled`, and with its class ids if it has every class."""
    classes = model.classes
    records = load_labeled_sources(labeled, images, classes.mapping).select_split("train").records
    class_ids = dict(zip(records.classes.names, records.classes.ids, strict=True))
    if class_ids.keys() >= set(classes.names):
        classes = replace(classes, ids=tuple(class_ids[name] for name in classes.names))
    return replace(model, classes=classes, lineage=Lineage.from_records(records))
