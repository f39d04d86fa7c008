"""`model.safetensors`: torchvision's state dict, with a JSON header from which the detector is rebuilt."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import nn

from semidet.data.lineage.lineage import Lineage
from semidet.data.settings import ClassSettings
from semidet.errors import UserError, is_out_of_memory
from semidet.modeling import DetectorSpec, build_adapter, build_detector
from semidet.structures.detections import Thresholds
from semidet.structures.records import Classes
from semidet.utils.file_io import atomic_write
from semidet.utils.rgb import IntensityMapping

MODEL_FILE = "model.safetensors"
FORMAT_VERSION = 2
DETECTION_LIMIT_KEYS = {"max_detections", "test_proposals", "test_candidates"}


@dataclass(frozen=True)
class SavedModel:
    """A detector, with everything that its model file stores."""

    detector: nn.Module
    spec: DetectorSpec
    classes: Classes
    lineage: Lineage = field(default_factory=Lineage)
    thresholds: Thresholds = field(default_factory=Thresholds)  # the defaults for prediction

    def with_max_detections(self, max_detections: int) -> SavedModel:
        """Return this model, or a copy with higher caps if it cannot return `max_detections` per image."""
        if (spec := self.spec.with_max_detections(max_detections)) is self.spec:
            return self
        detector = copy.deepcopy(self.detector).eval()
        build_adapter(detector).set_settings(spec.model_dump(include=DETECTION_LIMIT_KEYS))
        return replace(self, detector=detector, spec=spec)


class ModelHeader(NamedTuple):
    """A saved model without its detector."""

    spec: DetectorSpec
    classes: Classes
    lineage: Lineage
    thresholds: Thresholds


def save_model(model: SavedModel, path: Path) -> None:
    """Write `model` atomically, so that `path` never contains a partial file."""
    header = {
        "version": FORMAT_VERSION,
        "spec": model.spec.model_dump(),
        "classes": asdict(model.classes),
        "score_threshold": float(model.thresholds.shared),
        "class_thresholds": model.thresholds.by_class,
        "lineage": model.lineage.to_json(),
    }
    state = {name: tensor.cpu().contiguous() for name, tensor in model.detector.state_dict().items()}
    with atomic_write(path) as file:
        file.write(save(state, {"semidet": json.dumps(header)}))


def load_model(source: Path) -> SavedModel:
    """Load a run directory or a model file, on the CPU and in evaluation mode."""
    path = get_model_path(source)
    header = read_header(source)
    with _translate_corruption_errors(path):
        return SavedModel(
            _build_detector_with_weights(header.spec, load_file(path, backend="pread")), *header
        )


def read_header(source: Path) -> ModelHeader:
    """Read and migrate the header of a run directory's model or of a model file, without its weights.

    Raises:
        UserError: If the file is missing or corrupt, or has a newer format version.
    """
    path = get_model_path(source)
    if not path.is_file():
        raise UserError(
            f"There is no model at {path}. Name the directory of a finished run, or its {MODEL_FILE}."
        )
    with _translate_corruption_errors(path):
        header = json.loads(_read_metadata(path)["semidet"])
        if header["version"] <= FORMAT_VERSION:
            header = _migrate_header(header)
            classes = _parse_classes(header["classes"])
            lineage = Lineage.from_json(header["lineage"])
            thresholds = Thresholds(header["score_threshold"], dict(header["class_thresholds"]))
            if not all(0 <= score <= 1 for score in (thresholds.shared, *thresholds.by_class.values())):
                raise ValueError(f"score_threshold or class_thresholds is out of range: {thresholds}")
            return ModelHeader(DetectorSpec(**header["spec"]), classes, lineage, thresholds)
    raise UserError(
        f"{path} has format version {header['version']}, and this semidet reads up to {FORMAT_VERSION}. "
        "Upgrade semidet."
    )


def is_external_weights_file(source: Path) -> bool:
    """Return whether this is a file that semidet did not save, such as a plain state dict."""
    try:
        return source.is_file() and "semidet" not in _read_metadata(source)
    except SafetensorError:  # a truncated model file is reported as corrupt instead
        return source.suffix != ".safetensors"


def get_model_path(source: Path) -> Path:
    return source / MODEL_FILE if source.is_dir() else source


def get_model_name(source: Path) -> str:
    """Return the model's name in lineages: that of its run directory, or of its file if renamed."""
    path = source.resolve()
    return (path.parent if path.name == MODEL_FILE else path).name


def _parse_classes(values: dict[str, Any]) -> Classes:
    mapping = ClassSettings.model_validate(values.get("mapping", {})).class_mapping
    return Classes(tuple(values["names"]), tuple(values["ids"]), mapping)


def _migrate_header(header: dict[str, Any]) -> dict[str, Any]:
    """Return a header of any earlier format version as one of `FORMAT_VERSION`."""
    if header["version"] == 1:
        # Version 1 scaled each high-bit-depth image by its own minimum and maximum.
        header = header | {"spec": header["spec"] | {"intensity": IntensityMapping(is_robust=False)}}
    return header


def _read_metadata(path: Path) -> dict[str, str]:
    # safetensors reports a file without read permission as missing. Its mmap backend requires a UTF-8 path.
    with path.open("rb"), safe_open(path, "pt", backend="pread") as file:
        return file.metadata() or {}


@contextmanager
def _translate_corruption_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        remedy = "Copy it again" if path.suffix == ".safetensors" else f"Name a run directory or {MODEL_FILE}"
        raise UserError(
            f"{path} is corrupt, or was not saved by semidet ({type(error).__name__}: {error!s:.100}). "
            f"{remedy}."
        ) from error


def _build_detector_with_weights(spec: DetectorSpec, state: dict[str, torch.Tensor]) -> nn.Module:
    # Weight initialization must not advance the caller's random number generator.
    with torch.random.fork_rng(devices=[]):
        detector = build_detector(spec)
    detector.load_state_dict(state)
    return detector.eval()
