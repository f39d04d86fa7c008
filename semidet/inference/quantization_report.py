"""The accuracy and speed of an int8 export against the float32 one, on the user's labeled images."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np
from torch import Tensor

from semidet.data import Records, load_image
from semidet.deploy import SavedModel
from semidet.deploy.onnx_export import OnnxDetector
from semidet.evaluation import evaluate_detections
from semidet.inference.export_verification import to_float_tensor
from semidet.structures.detections import Detections
from semidet.utils.progress import log_progress
from semidet.utils.rgb import IntensityMapping
from semidet.utils.text import AGREEMENT_CAVEAT, format_count

MAX_CALIBRATION_IMAGES = 32
MAX_SCORED_IMAGES = 500


@dataclass(frozen=True)
class QuantizationReport:
    """The AP, as a fraction, and the median seconds per image of both graphs in onnxruntime on this CPU."""

    image_count: int
    float_ap: float
    int8_ap: float
    float_seconds: float
    int8_seconds: float
    training_image_count: int  # of `image_count`, those whose labels the model was trained on
    model_labeled_count: int  # of `image_count`, those whose labels a model made

    def __str__(self) -> str:
        text = (
            f"On {format_count(self.image_count, 'image')}, int8 changes mAP50-95 from "
            f"{100 * self.float_ap:.1f} to {100 * self.int8_ap:.1f}, and the time per image on this CPU from "
            f"{1000 * self.float_seconds:.0f} to {1000 * self.int8_seconds:.0f} ms "
            f"({self.float_seconds / self.int8_seconds:.1f}x)."
        )
        if count := self.training_image_count:
            text += f" These are training-set scores: the model learned from {format_count(count, 'image')}."
        if count := self.model_labeled_count:
            text += " " + AGREEMENT_CAVEAT.format(images=count, of=self.image_count)
        return text


def load_calibration_images(records: Records, intensity: IntensityMapping) -> Iterator[Tensor]:
    """Yield a sample of `records` as (3, H, W) floats from 0 to 1."""
    for record in _sample_records(records, MAX_CALIBRATION_IMAGES):
        yield to_float_tensor(load_image(record, intensity=intensity)[0])


def compare_graphs(
    float_detector: OnnxDetector, int8_detector: OnnxDetector, records: Records, model: SavedModel
) -> QuantizationReport:
    """Score and time both detectors. They take turns, so that a change in load affects them equally."""
    records = _sample_records(records, MAX_SCORED_IMAGES)
    predictions: dict[OnnxDetector, list[Detections]] = {float_detector: [], int8_detector: []}
    durations: dict[OnnxDetector, list[float]] = {float_detector: [], int8_detector: []}
    for record in log_progress(records, "Scoring the int8 model", len(records)):
        image = to_float_tensor(load_image(record, intensity=model.spec.intensity)[0])
        for detector in predictions:
            start_time = time.perf_counter()
            boxes, labels, scores = (column.numpy() for column in detector(image))
            durations[detector].append((time.perf_counter() - start_time) / (detector.batch_size or 1))
            predictions[detector].append(Detections(boxes, scores, labels, records.classes))
    float_ap, int8_ap = (evaluate_detections(records, rows).scores["AP"] for rows in predictions.values())
    float_seconds, int8_seconds = map(median, durations.values())
    training_image_count = len(model.lineage.find_images(records))
    model_labeled_count = int(records.is_model_labeled.sum())
    return QuantizationReport(
        len(records),
        float_ap,
        int8_ap,
        float_seconds,
        int8_seconds,
        training_image_count,
        model_labeled_count,
    )


def _sample_records(records: Records, max_count: int) -> Records:
    """Return at most `max_count` random images. At least one has an object, so that the AP is defined."""
    indices = np.random.default_rng(0).permutation(len(records))
    first_with_objects = np.isin(indices, records.image_indices[records.not_ignored]).argmax()
    return records.select(np.sort(np.roll(indices, -first_with_objects)[:max_count]))
