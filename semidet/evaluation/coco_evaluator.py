"""`CocoEvaluator`: the metrics of `semidet eval` for a detector in the user's own loop."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from semidet.data import Records
from semidet.data.io.datasets import read_target
from semidet.errors import UserError
from semidet.evaluation.coco import evaluate_detections
from semidet.evaluation.error_analysis import ErrorAnalysis
from semidet.evaluation.pseudo_labels import BoxDict
from semidet.structures.detections import Detections, Thresholds, validate_threshold
from semidet.structures.records import Classes
from semidet.utils.image_input import to_numpy
from semidet.utils.text import format_value

BACKGROUND_LABEL = 0
BACKGROUND_NAME = "__background__"
_LABEL_COLUMN = 0
_BOX_COLUMNS = slice(1, 5)


class _Image(NamedTuple):
    id: int | str
    target_rows: NDArray[np.float64]  # (G, 8), as from `read_target`
    prediction_rows: NDArray[np.float64]  # (D, 8)
    scores: NDArray[np.float64]  # (D,)


class CocoEvaluator:
    """Accumulates torchvision's predictions and targets, and computes the result of `semidet.eval`.

    Args:
        class_names: The names of the labels 1, 2, ..., or a mapping from label to name. A leading
            "__background__" is skipped. By default, the classes are the labels that occur.
        threshold: The score at which precision, recall and errors are counted. It defaults to the one with
            the best F1 on these images.

    Raises:
        UserError: If `class_names` is a string, or `threshold` is not from 0 to 1.
    """

    def __init__(
        self, class_names: Sequence[str] | Mapping[int, str] | None = None, threshold: float | None = None
    ) -> None:
        validate_threshold(threshold)
        self._thresholds = None if threshold is None else Thresholds(threshold)
        self._names = None if class_names is None else _index_class_names(class_names)
        self._images: dict[Hashable, _Image] = {}

    def update(self, predictions: Sequence[BoxDict], targets: Sequence[BoxDict]) -> None:
        """Add a batch. Its tensors may be on any device, and are copied.

        An image whose `image_id` and target were added before replaces the earlier entry, so the padding of
        a distributed sampler is scored once.

        Args:
            predictions: One dict per image, with xyxy `boxes`, `labels` and `scores`.
            targets: One dict per image, with `boxes` and `labels`, and optionally `area`, `iscrowd`,
                `difficult` and `image_id`.

        Raises:
            UserError: If a dict is malformed or has a label without a name. No image is added then.
        """
        if isinstance(predictions, Mapping) or isinstance(targets, Mapping):
            raise UserError(
                "`predictions` and `targets` must be lists with one dict per image. A torchvision detector "
                "returns such a list after `eval()`, and a dict of losses in training mode."
            )
        if len(predictions) != len(targets):
            raise UserError(
                f"`predictions` has {len(predictions)} images and `targets` has {len(targets)}. "
                "Pass one dict of each per image."
            )
        images: dict[Hashable, _Image] = {}
        for index, (prediction, target) in enumerate(zip(predictions, targets, strict=True)):
            _, prediction_rows = self._read_boxes(prediction, f"predictions[{index}]", BACKGROUND_LABEL)
            scores = _read_scores(prediction, len(prediction_rows), f"predictions[{index}]")
            image_id, target_rows = self._read_boxes(target, f"targets[{index}]")
            position = len(self._images) + index
            key = object() if image_id is None else (image_id, target_rows.tobytes())
            images[key] = _Image(
                position if image_id is None else image_id, target_rows, prediction_rows, scores
            )
        self._images |= images

    def compute(self) -> dict[str, Any]:
        """Return the COCO metrics and the error analysis of all images since the last `reset`.

        Raises:
            UserError: If no target has a box.
        """
        images = list(self._images.values())
        if not any(len(image.target_rows) for image in images):
            raise UserError("There is no target box to score. Call `update(predictions, targets)` first.")
        target_rows = np.concatenate([image.target_rows for image in images])
        names = self._names or _name_labels(target_rows, images)
        classes = Classes(tuple(names.values()), tuple(names))
        known_labels = np.array(list(names))
        boxes = target_rows[:, _BOX_COLUMNS].astype(np.float32)
        areas, crowd_flags, difficult_flags = target_rows[:, _BOX_COLUMNS.stop :].T
        image_ids = [image.id for image in images]
        ground_truth = replace(
            Records.from_paths(list(map(str, image_ids)), ids=image_ids),
            classes=classes,
            box_counts=np.array([len(image.target_rows) for image in images]),
            boxes=boxes,
            labels=1 + np.searchsorted(known_labels, target_rows[:, _LABEL_COLUMN]),
            areas=np.where(areas > 0, areas, (boxes[:, 2:] - boxes[:, :2]).prod(1, dtype=np.float64)),
            crowd=crowd_flags > 0,
            difficult=difficult_flags > 0,
        )
        detections = []
        for image in images:
            labels = image.prediction_rows[:, _LABEL_COLUMN]
            predicted_boxes = image.prediction_rows[:, _BOX_COLUMNS].astype(np.float32)
            # RetinaNet and FCOS also predict the background label.
            detections.append(
                Detections(
                    predicted_boxes, image.scores, 1 + np.searchsorted(known_labels, labels), classes
                ).select(np.isin(labels, known_labels))
            )
        evaluation = evaluate_detections(ground_truth, detections)
        return evaluation.scores | ErrorAnalysis(evaluation, self._thresholds).summarize()

    def reset(self) -> None:
        """Remove all images, as before each validation pass."""
        self._images.clear()

    def _read_boxes(
        self, box_dict: BoxDict, location: str, unnamed_label: int | None = None
    ) -> tuple[int | str | None, NDArray[np.float64]]:
        try:
            image_id, rows = read_target(box_dict, location)
        except UserError as error:
            raise UserError(
                f'{location} is {format_value(box_dict)}. It needs "boxes" (N x 4) and "labels" (N).'
            ) from error
        boxes = rows[:, _BOX_COLUMNS]
        is_valid = np.isfinite(boxes).all(1) & (boxes[:, 2:] >= boxes[:, :2]).all(1)
        if not is_valid.all():
            raise UserError(
                f"{location} has the box {boxes[is_valid.argmin()].tolist()}. "
                "Boxes must be finite, and x1, y1, x2, y2 in pixels."
            )
        labels = set(rows[:, _LABEL_COLUMN].astype(int).tolist()) - {unnamed_label}
        if self._names and (unknown_labels := sorted(label for label in labels if label not in self._names)):
            raise UserError(
                f"{location} has the labels {format_value(unknown_labels)}, but `class_names` names "
                f"{format_value(list(self._names))}. Add them, or pass a dict from label to name."
            )
        return image_id, rows


def _read_scores(prediction: BoxDict, box_count: int, location: str) -> NDArray[np.float64]:
    scores = to_numpy(prediction.get("scores", ())).astype(np.float64)
    if scores.shape != (box_count,) or not np.isfinite(scores).all():
        raise UserError(
            f'{location} needs one finite value of "scores" for each of its {box_count} boxes. '
            "Call `update(predictions, targets)` in this order."
        )
    return scores


def _index_class_names(class_names: Sequence[str] | Mapping[int, str]) -> dict[int, str]:
    """Return the name of each label, in ascending order of label."""
    if isinstance(class_names, str):
        raise UserError(
            f"`class_names` is {format_value(class_names)}. Pass a list, or a dict from label to name."
        )
    if not isinstance(class_names, Mapping):
        class_names = dict(enumerate(class_names, 0 if BACKGROUND_NAME in class_names[:1] else 1))
    name_counts = Counter(class_names.values())
    # torchvision's COCO categories repeat "N/A".
    return {
        label: str(name) if name_counts[name] == 1 else f"{name} {label}"
        for label, name in sorted(class_names.items())
        if name != BACKGROUND_NAME
    }


def _name_labels(target_rows: NDArray[np.float64], images: Sequence[_Image]) -> dict[int, str]:
    """Name each label that occurs after itself. Label 0 is a class only if a target has it."""
    predicted_labels = np.concatenate([image.prediction_rows[:, _LABEL_COLUMN] for image in images])
    labels = np.union1d(target_rows[:, _LABEL_COLUMN], predicted_labels[predicted_labels != BACKGROUND_LABEL])
    return {label: str(label) for label in labels.astype(int).tolist()}
