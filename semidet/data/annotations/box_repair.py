"""Box validation for all formats: repair unambiguous errors, and reject a wrong box convention."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from semidet.data.annotations.builder import BOX_COLUMN_COUNT, AnnotationBuilder
from semidet.data.records import Records
from semidet.errors import UserError

OVERFLOW_TOLERANCE = 0.01  # pixels; a smaller overflow is clipped without being counted as a repair
MIN_INVALID_BOX_COUNT = 3  # fewer invalid boxes never indicate a wrong convention
MAX_INVALID_FRACTION = 0.5
MAX_INVALID_FRACTION_IF_XYXY = 0.1  # applies if every xywh size is also plausible as a second corner
MIN_BOX_COUNT_TO_INFER_XYXY = 10


def attach_repaired_boxes(
    images: Records, entry_indices: NDArray[np.int64], builder: AnnotationBuilder
) -> tuple[Records, NDArray[np.int64]]:
    """Clip, reorder and filter the boxes of `builder`, and attach them to `images`.

    Args:
        images: n records without boxes. A size of 0 is unknown and disables clipping.
        entry_indices: (n,) the index of each image in `builder.entries`.
        builder: The parsed annotations. Repairs are counted in `builder.repairs`.

    Returns:
        The records with their boxes, and (n,) the box count of each image before the repairs.

    Raises:
        UserError: If the boxes as a whole appear to follow another convention.
    """
    rows = np.frombuffer(builder.box_rows).reshape(-1, BOX_COLUMN_COUNT)
    classes, builder_labels = builder.build_classes(set(np.unique(rows[:, 1]).astype(int).tolist()))
    label_map = np.zeros(len(builder.class_ids) + 1, np.int64)
    label_map[builder_labels] = np.arange(1, len(classes) + 1)
    image_index_by_entry = np.full(len(builder.entries), -1)
    image_index_by_entry[entry_indices] = np.arange(len(entry_indices))
    image_indices = image_index_by_entry[rows[:, 0].astype(np.int64)]
    row_indices = np.argsort(image_indices, kind="stable")[np.count_nonzero(image_indices < 0) :]
    image_indices = image_indices[row_indices]
    raw_boxes = rows[row_indices, 2:6]

    limits = np.tile(images.sizes[image_indices], 2).astype(np.float32)
    if builder.has_normalized_boxes:
        raw_boxes *= limits
    limits[limits == 0] = np.inf
    with np.errstate(over="ignore"):
        raw_boxes = raw_boxes.astype(np.float32)
    is_finite = np.isfinite(raw_boxes).all(1)
    raw_boxes[~is_finite] = 0
    boxes, keep_mask, is_swapped, overflow = _clip_boxes(raw_boxes, limits)
    if (convention_error := find_convention_error(raw_boxes, limits)) is not None:
        reason, box_index = convention_error
        image = images[int(image_indices[box_index])]
        entry = builder.entries[entry_indices[image_indices[box_index]]]
        values = rows[row_indices[box_index], 2:6]
        raise UserError(
            f"{entry.annotation_path}: {reason}, such as the one from "
            f"({values[0]:g}, {values[1]:g}) to ({values[2]:g}, {values[3]:g}) in {image.path}, which is "
            f"{image.width} x {image.height}. The box convention is probably wrong: "
            f"write {builder.box_format}."
        )
    for reason, repair_mask in {
        "boxes with missing or non-finite corners dropped": ~is_finite,
        "boxes with no area inside their image dropped": is_finite & ~keep_mask,
        "boxes clipped to their image": keep_mask & (overflow > OVERFLOW_TOLERANCE),
        "boxes with their corners swapped put in order": keep_mask & is_swapped,
    }.items():
        builder.repairs[reason] += int(repair_mask.sum())

    row_indices = row_indices[keep_mask]
    boxes = boxes[keep_mask]
    areas = rows[row_indices, 6]
    has_area = np.isfinite(areas) & (areas > 0)
    box_areas = (boxes[:, 2:] - boxes[:, :2]).prod(1, dtype=np.float64)
    records = replace(
        images,
        classes=classes,
        box_counts=np.bincount(image_indices[keep_mask], minlength=len(images)),
        boxes=boxes,
        labels=label_map[rows[row_indices, 1].astype(np.int64)],
        areas=np.where(has_area, areas, box_areas),
        crowd=rows[row_indices, 7] > 0,
        difficult=rows[row_indices, 8] > 0,
    )
    return records, np.bincount(image_indices, minlength=len(images))


def _clip_boxes(raw_boxes: NDArray[np.floating], limits: NDArray[np.floating]) -> tuple[NDArray, ...]:
    """Return the (N, 4) clipped boxes, and (N,) each: keep mask, swapped-corner mask, overflow in pixels."""
    first_corners = raw_boxes[:, :2]
    second_corners = raw_boxes[:, 2:]
    is_swapped = (first_corners > second_corners).any(1)
    top_left = np.minimum(first_corners, second_corners)
    bottom_right = np.maximum(first_corners, second_corners)
    boxes = np.hstack([top_left, bottom_right])
    overflow = np.maximum(-boxes, boxes - limits).max(1, initial=0)
    boxes = boxes.clip(0, limits)
    return boxes, (boxes[:, 2:] > boxes[:, :2]).all(1), is_swapped, overflow


def find_convention_error(
    raw_boxes: NDArray[np.floating], limits: NDArray[np.floating]
) -> tuple[str, int] | None:
    """Detect boxes that follow another convention, such as normalized or xyxy values read as xywh.

    Args:
        raw_boxes: (N, 4) the boxes as parsed, in xyxy pixels.
        limits: (N, 4) the width, height, width and height of each box's image.

    Returns:
        The evidence and the index of an example box, or None if the boxes are plausible.
    """
    _, keep_mask, is_swapped, overflow = _clip_boxes(raw_boxes, limits)
    long_sides = limits.max(1, initial=0)
    max_overflow = np.maximum(2, 0.01 * long_sides)
    is_invalid = ~keep_mask | is_swapped | (overflow > max_overflow)
    extents = raw_boxes[:, 2:].astype(np.float64) - raw_boxes[:, :2]
    if (
        len(raw_boxes)
        and not is_invalid.all()
        and max(raw_boxes[:, :2].max(), extents.max()) <= 1
        and limits.min() > 8
    ):
        return "every box lies within a pixel of its image's corner", int(is_invalid.argmin())
    if is_invalid.sum() < MIN_INVALID_BOX_COUNT:
        return None
    # An xyxy box read as xywh overflows only about half of the time, but then every size is a position
    # inside the image and past the first corner.
    resembles_xyxy = (
        len(is_invalid) >= MIN_BOX_COUNT_TO_INFER_XYXY
        and ((extents >= raw_boxes[:, :2]) & (extents <= limits[:, :2] + 1)).all()
    )
    if is_invalid.mean() > (MAX_INVALID_FRACTION_IF_XYXY if resembles_xyxy else MAX_INVALID_FRACTION):
        reason = f"{is_invalid.sum():,} of {len(is_invalid):,} boxes are empty or stick out of their image"
        return reason, int(is_invalid.argmax())
    return None
