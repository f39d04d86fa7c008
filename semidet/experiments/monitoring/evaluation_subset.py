"""A fixed sample of images, on which a model is evaluated without affecting its training."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

from semidet.data import Records
from semidet.data.io.image_stream import LoadedImage
from semidet.errors import UserError
from semidet.evaluation import PseudoLabelQuality, pseudo_label_quality
from semidet.evaluation.coco import compute_ap_and_ap50
from semidet.inference.predictor import ArrayDict, Predictor
from semidet.semisup import TeacherStudent
from semidet.structures.detections import Detections
from semidet.structures.records import Record
from semidet.utils.device import DeviceConfig
from semidet.utils.prefetch import prefetch_map

MAX_CACHED_PIXELS = 2**26


class EvaluationSubset:
    """A deterministic sample of at most `max_images` of `records`, cached at the input size of `model`.

    Attributes:
        records: The sampled records that are readable.
        images: Their images.
    """

    def __init__(
        self, records: Records, max_images: int, model: TeacherStudent, device_config: DeviceConfig
    ) -> None:
        self._model = model
        self._classes = records.classes
        self._device_config = device_config
        predictor = self._build_predictor(model.teacher)

        def try_load_image(record: Record) -> LoadedImage | None:
            try:
                return predictor.load_image(record)
            except UserError:  # a deleted file must not stop training
                return None

        pixels_per_image = model.views.min_size * model.views.max_size
        image_count = min(max_images, max(1, MAX_CACHED_PIXELS // pixels_per_image))
        sample = records.select(np.random.default_rng(0).permutation(len(records))[:image_count])
        images = list(prefetch_map(try_load_image, sample))
        self.records = sample.select(np.array([image is not None for image in images], bool))
        self.images = [image for image in images if image is not None]

    def predict_pseudo_labels(self, images: Sequence[LoadedImage] | None = None) -> list[ArrayDict]:
        """Return `TeacherStudent.pseudo_label` for `images` (default `self.images`), in original pixels."""
        predictor = self._build_predictor(self._model.teacher)
        results = predictor.run(self.images if images is None else images, self._model.pseudo_label)
        return [pseudo_labels for _, pseudo_labels in results]

    def compute_quality(self, pseudo_labels: list[ArrayDict]) -> PseudoLabelQuality:
        """Match the output of `predict_pseudo_labels` to the ground truth."""
        return pseudo_label_quality(pseudo_labels, [record_to_target(record) for record in self.records])

    def evaluate_detector(self, detector: nn.Module) -> tuple[float, float]:
        """Return the mAP50-95 and mAP50 of `detector`."""
        results = self._build_predictor(detector).detect_images(self.images)
        return compute_ap_and_ap50(self.records, [detections for _, detections in results])

    def evaluate_pseudo_labels(self) -> tuple[float, float]:
        """Return the mAP50-95 and mAP50 of the pseudo-labels, accepted or not."""
        predictions = [
            Detections(output["boxes"], output["scores"], output["labels"], self._classes)
            for output in self.predict_pseudo_labels()
        ]
        return compute_ap_and_ap50(self.records, predictions)

    def _build_predictor(self, detector: nn.Module) -> Predictor:
        return Predictor(detector, self._classes, self._model.views.get_resized_size, self._device_config)


def record_to_target(record: Record) -> dict[str, Any]:
    """Return the record's annotations as a torchvision target."""
    return {
        "boxes": record.boxes,
        "labels": record.labels,
        "iscrowd": record.crowd,
        "difficult": record.difficult,
    }
