"""Load a user-specified model from a path or from an object in memory."""

import copy
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from semidet.data.io.files import PathLike
from semidet.deploy import MODEL_FILE, SavedModel, get_model_name, get_model_path, load_model
from semidet.engine.run_directory import CHECKPOINT_FILE, SUMMARY_FILE
from semidet.errors import UserError
from semidet.inference.detector_model import build_detector_model, unwrap_detector
from semidet.inference.predictor import Predictor
from semidet.utils.file_io import expand_user_path
from semidet.utils.text import format_value

log = logging.getLogger("semidet")

# A run directory or model file, a detector or its `TeacherStudent`, or the result of `semidet.load`.
type ModelSource = PathLike | nn.Module | Predictor


def resolve_model(source: ModelSource, class_names: Sequence[str] | None = None) -> SavedModel:
    """Load a path, or copy an object, so that the caller may modify the result.

    Args:
        source: The model.
        class_names: The names of a detector's labels 1..K. The default is their numbers.

    Raises:
        UserError: If `source` is not a supported model, or `class_names` does not fit it.
    """
    if isinstance(source, nn.Module):
        return build_detector_model(source, class_names)
    if class_names is not None:
        raise UserError("`class_names` applies only to a detector object. A saved model has its own names.")
    if isinstance(source, str | os.PathLike):
        return load_run_model(expand_user_path(source))
    if isinstance(source, Predictor) and (model := source.saved_model):
        return replace(model, detector=copy.deepcopy(model.detector), thresholds=source.thresholds)
    raise UserError(
        f"`model` is {format_value(source)}. Pass a run directory, a model file or a torchvision detector."
    )


def get_source_name(source: ModelSource) -> str:
    """Return the model's name in lineages and messages. That of an object is its detector's class."""
    if isinstance(source, str | os.PathLike):
        return get_model_name(expand_user_path(source))
    return type(unwrap_detector(source.detector if isinstance(source, Predictor) else source)).__name__


def load_run_model(source: Path) -> SavedModel:
    """Load the model of a run directory or a model file, with a warning if its run has not finished."""
    model = load_model(source)
    path = get_model_path(source).resolve()
    directory = path.parent
    is_run_model = path.name == MODEL_FILE and (directory / CHECKPOINT_FILE).is_file()
    if is_run_model and not (directory / SUMMARY_FILE).is_file():
        log.warning(
            "The run in %s has not finished (it has no %s), so its model is an intermediate one. "
            "To finish it, repeat its command with `resume=True`.",
            directory,
            SUMMARY_FILE,
        )
    return model
