"""The arguments that override a model's NMS and select among its detections."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real

import numpy as np

from semidet.deploy import SavedModel
from semidet.errors import UserError
from semidet.modeling import build_adapter
from semidet.structures.detections import Detections
from semidet.structures.records import Classes
from semidet.utils.text import format_names, format_value

ClassSelection = str | int | Sequence[str | int]


@dataclass(frozen=True)
class DetectionFilter:
    """Keeps the first `max_count` detections that have one of `labels`. None imposes no restriction."""

    labels: tuple[int, ...] | None = None
    max_count: int | None = None

    def apply(self, detections: Detections) -> Detections:
        if self.labels is not None:
            detections = detections.select(np.isin(detections.labels, self.labels))
        return detections.select(np.arange(len(detections))[: self.max_count])


def override_detection_settings(
    model: SavedModel, iou: float | None, classes: ClassSelection | None, max_detections: int | None
) -> tuple[SavedModel, DetectionFilter]:
    """Return `model` with the NMS threshold and a sufficient limit, and the filter for its output.

    Args:
        model: Its detector may be modified.
        iou: The IoU threshold of the final, per-class NMS. None keeps the model's.
        classes: The names or ids of the classes to keep. A string may list several, separated by commas.
        max_detections: The most detections per image, after `classes` is applied.

    Raises:
        UserError: If an argument is out of range, or a class is unknown.
    """
    if iou is not None:
        if not (isinstance(iou, Real) and 0 <= iou <= 1):
            raise UserError(f"`iou` is {iou!r}. It must be from 0 to 1.")
        settings = {"nms_iou": float(iou)}
        build_adapter(model.detector).set_settings(settings)
        model = replace(model, spec=model.spec.model_copy(update=settings))
    if max_detections is not None:
        if not (isinstance(max_detections, Integral) and max_detections >= 1):
            raise UserError(f"`max_detections` is {max_detections!r}. It must be a positive integer.")
        model = model.with_max_detections(int(max_detections))
    labels = None if classes is None else tuple(_find_labels(classes, model.classes))
    if labels == ():
        raise UserError("`classes` is empty. Name at least one class, or omit it.")
    return model, DetectionFilter(labels, max_detections)


def _find_labels(selection: ClassSelection, classes: Classes) -> Iterator[int]:
    """Yield the label of each selected class. A name takes precedence over an id, unless given as an int."""
    labels_by_id = {str(class_id): label for label, class_id in enumerate(classes.ids, 1)}
    for item in [selection] if isinstance(selection, str | int) else selection:
        if item in classes.names:
            yield classes.names.index(item) + 1
        elif str(item) in labels_by_id:
            yield labels_by_id[str(item)]
        elif isinstance(item, str) and "," in item:
            yield from _find_labels([part.strip() for part in item.split(",")], classes)
        else:
            raise UserError(
                f"`classes` has {format_value(item)}, which is no class name or id of the model. "
                f"Choose from {format_names(classes.names)}."
            )
