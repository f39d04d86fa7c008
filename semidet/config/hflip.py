"""Detect the classes that a horizontal flip turns into each other, by their names or their appearance."""

import re

import numpy as np
from numpy.typing import NDArray

from semidet.data import Records
from semidet.errors import UserError
from semidet.semisup.labeled_crops import sample_labeled_boxes
from semidet.utils.events import log_event
from semidet.utils.resize import resize_image
from semidet.utils.text import format_names

OPPOSITE_DIRECTIONS = {"left": "right", "right": "left", "east": "west", "west": "east", "l": "r", "r": "l"}
# A single letter matches only as a separate word.
DIRECTION_PATTERN = re.compile(r"left|right|east|west|(?<![a-z])[lr](?![a-z])")
MAX_SAMPLED_BOXES = 100
CROP_SIZE = 12
# The cosine similarity between one class's flipped mean crop and another's mean crop.
MIN_FLIPPED_SIMILARITY = 0.75
MIN_SIMILARITY_GAIN_FROM_FLIP = 0.1
# With fewer boxes, any two elongated objects that happen to lean in opposite directions would match.
MIN_BOXES_PER_CLASS = 3


def resolve_unflipped_classes(
    requested: tuple[str, ...] | None, labeled: Records, *, can_flip: bool
) -> tuple[str, ...]:
    """Return the classes that are never flipped: `requested`, or if it is None, the mirrored classes.

    Raises:
        UserError: If `requested` holds a name that is not a class.
    """
    class_names = labeled.classes.names
    if requested is not None:
        if unknown_names := [name for name in requested if name not in class_names]:
            raise UserError(
                f"unflipped names {format_names(unknown_names)}, but the classes are "
                f"{format_names(class_names)}. Use those names."
            )
        return requested
    mirrored_names = find_mirrored_classes(labeled) if can_flip else ()
    if mirrored_names:
        log_event(
            "These classes look like each other's mirror images, and are never flipped: "
            f"{format_names(mirrored_names)}."
        )
    return mirrored_names


def find_mirrored_classes(labeled: Records) -> tuple[str, ...]:
    """Return the names of the classes that are the mirror image of another class."""
    class_names = labeled.classes.names
    if len(class_names) == 1:
        return ()
    mirrored_mask = _match_by_name(class_names) | _match_by_appearance(labeled)
    return tuple(class_names[index] for index in np.flatnonzero(mirrored_mask))


def _match_by_name(class_names: tuple[str, ...]) -> NDArray[np.bool_]:
    """Return a (C,) mask of the classes whose name becomes another's when its directions are swapped."""
    names = [re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower() for name in class_names]  # splits camelCase
    swapped_names = [
        DIRECTION_PATTERN.sub(lambda match: OPPOSITE_DIRECTIONS[match[0]], name) for name in names
    ]
    known_names = set(names)
    return np.array(
        [
            swapped != name and swapped in known_names
            for name, swapped in zip(names, swapped_names, strict=True)
        ]
    )


def _match_by_appearance(labeled: Records) -> NDArray[np.bool_]:
    """Return a (C,) mask of the classes whose mean crops are mutual nearest neighbors after a flip."""
    mean_crops = np.zeros((len(labeled.classes), CROP_SIZE, CROP_SIZE, 3))
    for image, boxes, labels in sample_labeled_boxes(labeled, MAX_SAMPLED_BOXES):
        for (left, top, right, bottom), label in zip(boxes.round().astype(int), labels, strict=True):
            if (crop := image[top:bottom, left:right]).size:
                crop = resize_image(crop, (CROP_SIZE, CROP_SIZE))
                mean_crops[label - 1] += _normalize_crops(crop[None] - crop.mean((0, 1))).reshape(crop.shape)
    box_counts = np.array(list(labeled.count_boxes_by_class(exclude_ignored=True).values()))
    mean_crops[box_counts < MIN_BOXES_PER_CLASS] = 0

    templates = _normalize_crops(mean_crops)
    similarity = _normalize_crops(mean_crops[:, :, ::-1]) @ templates.T
    nearest_indices = similarity.argmax(1)
    is_mutual = nearest_indices[nearest_indices] == np.arange(len(templates))
    flipped_similarity = similarity.max(1)
    gain = flipped_similarity - (templates * templates[nearest_indices]).sum(1)
    return (
        is_mutual & (flipped_similarity >= MIN_FLIPPED_SIMILARITY) & (gain >= MIN_SIMILARITY_GAIN_FROM_FLIP)
    )


def _normalize_crops(crops: NDArray) -> NDArray:
    """Flatten (N, H, W, 3) crops to rows of unit L2 norm."""
    rows = crops.reshape(len(crops), -1)
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-6)
