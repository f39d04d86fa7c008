"""Reads images, and boxes if it has them, from a user's torchvision-style Dataset.

The Datasets that feed training are in `data/train_dataset.py`.
"""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from semidet.data.annotations.builder import AnnotationBuilder, ImageEntry
from semidet.data.records import Records
from semidet.errors import UserError
from semidet.utils.image_input import decode_image, to_numpy
from semidet.utils.progress import log_progress
from semidet.utils.text import format_value

# A Dataset may hold an open file or a decoder, and need not be thread-safe.
_LOCK = threading.RLock()
_DETERMINISM_CHECK_COUNT = 16  # items that are read twice to detect random transforms
_MAX_WRAPPER_DEPTH = 8  # nested wrappers, such as Subset, that are searched for class names


class Dataset(Protocol):
    """Items are an image, or (image, target) with the target's `boxes` in pixel xyxy and its `labels`."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


def is_image_object(value: object) -> bool:
    return isinstance(value, Image.Image) or len(getattr(value, "shape", ())) in (2, 3)


def is_image_item(value: object) -> bool:
    """Return whether `value` is a single Dataset item, as opposed to a collection of images."""
    if isinstance(value, tuple | list) and len(value) == 2:
        target = value[1]
        return is_image_object(value[0]) and (isinstance(target, Mapping | int) or target is None)
    return is_image_object(value)


def _decode_item(image: Any, name: str, raw_floats: bool = False) -> NDArray:
    if not is_image_object(image):
        raise UserError(f"{name} is {format_value(image)}. Return a PIL image, an array or a tensor.")
    return decode_image(image, name, raw_floats)


def build_dataset_records(dataset: Dataset, name: str, raw_floats: bool = False) -> Records:
    """Return records without boxes that load their pixels from `dataset` on demand.

    Args:
        dataset: A map-style Dataset.
        name: Identifies the Dataset in paths (`name[7]`) and messages.
        raw_floats: Passed to `decode_image`.
    """
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise UserError(
            f"{name} is {format_value(dataset)}. Give a path, or a Dataset with a length and indexing."
        )
    records = Records.from_paths([f"{name}[{index}]" for index in range(len(dataset))])
    return replace(records, datasets={name: _DatasetReader(dataset, name, raw_floats)})


def read_dataset_annotations(dataset: Dataset, name: str) -> AnnotationBuilder:
    """Collect the targets of every item of `dataset`.

    Raises:
        UserError: If a target is malformed, class names are ambiguous, or the images are randomized.
    """
    builder = AnnotationBuilder(name)
    builder.box_format = "x1, y1, x2, y2 in pixels"
    reader = _DatasetReader(dataset, name)
    targets = []
    for index in log_progress(range(len(dataset)), f"Reading {name}", len(dataset)):
        image, target = reader.read_item(index)
        image_id, rows = read_target(target, f"{name}[{index}]")
        # The image is loaded again at every use, so it must be deterministic to match these boxes.
        if index < _DETERMINISM_CHECK_COUNT and not np.array_equal(
            _decode_item(image, f"{name}[{index}]"), reader(index), equal_nan=True
        ):
            raise UserError(
                f"{name}[{index}] returns a different image each time. "
                "Remove the Dataset's random transforms: training applies its own augmentation."
            )
        builder.add_image(ImageEntry(name, (f"{name}[{index}]",), index if image_id is None else image_id))
        targets.append(rows)
    names = _get_class_names(dataset, {int(label) for rows in targets for label in rows[:, 0]}, name)
    labels = {
        class_id: builder.add_class(class_name, name, class_id) for class_id, class_name in names.items()
    }
    for index, rows in enumerate(targets):
        for label, *corners, area, crowd, difficult in rows.tolist():
            builder.add_box(index, labels[int(label)], corners, area, crowd, difficult)
    return builder


@dataclass(frozen=True)
class _DatasetReader:
    dataset: Dataset
    name: str
    raw_floats: bool = False

    def read_item(self, index: int) -> tuple[Any, Any]:
        """Return the item's image and its target, which is None if it has none."""
        with _LOCK:
            try:
                item = self.dataset[index]
            except OSError as error:
                raise UserError(f"{self.name}[{index}] can't be read ({error}). Fix or remove it.") from error
        if isinstance(item, Mapping) and "image" in item:
            return item["image"], item
        if isinstance(item, tuple | list) and item:
            return item[0], item[1] if len(item) > 1 else None
        return item, None

    def __call__(self, index: int) -> NDArray:
        location = f"{self.name}[{index}]"
        with _LOCK:  # a PIL image is decoded only when it is converted
            try:
                return _decode_item(self.read_item(index)[0], location, self.raw_floats)
            except OSError as error:
                raise UserError(f"{location} can't be read ({error}). Fix or remove it.") from error


def read_target(target: Any, location: str) -> tuple[int | str | None, NDArray[np.float64]]:
    """Return the image id and an (N, 8) array: label, x1, y1, x2, y2, area, is crowd, is difficult."""
    try:
        if isinstance(target, Sequence):  # CocoDetection's list of annotations
            box_format = "XYWH"
            image_id = target[0].get("image_id") if target else None
            coco_keys = {"boxes": "bbox", "labels": "category_id", "iscrowd": "iscrowd", "area": "area"}
            target = {
                target_key: [item[coco_key] for item in target]
                for target_key, coco_key in coco_keys.items()
                if all(coco_key in item for item in target)
            }
        else:
            if set(target) == {"image_id"}:  # torchvision's wrapper, for an image without boxes
                target = {**target, "boxes": [], "labels": []}
            box_format = getattr(getattr(target["boxes"], "format", None), "name", "XYXY")
            image_id = target.get("image_id")
        boxes = to_numpy(target["boxes"]).astype(float).reshape(-1, 4)
        position, size = np.hsplit(boxes, 2)
        boxes = {
            "XYXY": boxes,
            "XYWH": np.hstack([position, position + size]),
            "CXCYWH": np.hstack([position - size / 2, position + size / 2]),
        }[box_format]
        optional_columns = [
            to_numpy(target.get(key, np.zeros(len(boxes)))) for key in ("area", "iscrowd", "difficult")
        ]
        labels = to_numpy(target["labels"]).astype(np.int64)
        rows = np.column_stack(
            [labels.reshape(-1), boxes, *(column.reshape(-1) for column in optional_columns)]
        )
        return (image_id if image_id is None or isinstance(image_id, str) else int(image_id)), rows
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f'{location} has the target {format_value(target)}. Return (image, {{"boxes": N x 4 pixel xyxy, '
            '"labels": N integers}).'
        ) from error


def _get_class_names(dataset: Any, used_labels: set[int], location: str) -> dict[int, object]:
    """Return the name of each label, from `classes` or COCO categories, or else the label itself."""
    for _ in range(_MAX_WRAPPER_DEPTH):
        if hasattr(dataset, "classes") or hasattr(dataset, "coco"):
            break
        dataset = getattr(dataset, "dataset", dataset)
    names: Any = getattr(dataset, "classes", None)
    if names is None and hasattr(dataset, "coco"):
        names = {class_id: category["name"] for class_id, category in dataset.coco.cats.items()}
    if names is None:
        return {class_id: class_id for class_id in sorted(used_labels)}
    if not isinstance(names, Mapping):
        is_zero_based = 0 in used_labels or (len(names) > 0 and "background" in str(names[0]).lower())
        if used_labels and not is_zero_based and len(names) not in used_labels:
            raise UserError(
                f"{location}: its labels {format_value(sorted(used_labels))} could index its "
                f"{len(names)} classes from 0 or from 1. Make `classes` a dictionary from label to name."
            )
        names = dict(enumerate(names, 0 if is_zero_based else 1))
    if unnamed_labels := used_labels - set(names):
        raise UserError(
            f"{location}: `classes` has no name for the labels {format_value(sorted(unnamed_labels))}. "
            "Add them."
        )
    return dict(names)
