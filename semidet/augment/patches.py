"""Crops of objects with their labels, which copy-paste augmentation moves between images."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

# The columns of `Patch.objects` after the xyxy box. Soft labels, if any, fill the remaining columns.
LABEL_COLUMN = 4
CLS_WEIGHT_COLUMN = 5
REG_WEIGHT_COLUMN = 6
SOFT_LABELS_COLUMN = 7

# The context around an object, relative to its size. It is random, so that the seam does not reveal the box.
MARGIN_RANGE = (0.05, 0.5)
MIN_MARGIN_PIXELS = 2
MAX_PATCH_AREA_FRACTION = 0.35
MIN_CONTAINED_FRACTION = 0.8  # An object with less of its area in a patch becomes an ignore region there.


class Patch(NamedTuple):
    """An image or a crop of one, with its objects."""

    image: Tensor  # (3, H, W)
    objects: NDArray[np.float32]  # (N, 7), or (N, 7 + K) with soft labels
    center: tuple[float, float] = (0.5, 0.5)  # as fractions of the source image's width and height


def get_image_size(image: Tensor) -> NDArray:
    """Return the width and height of a (3, H, W) image."""
    return np.array(image.shape[:0:-1])


def compute_crop_window(box: NDArray, image_size: NDArray, margins: NDArray | float) -> NDArray:
    """Return the integer xyxy window around `box`, with the (4,) `margins` as fractions of its size."""
    mean_side = np.sqrt((box[2:] - box[:2]).prod())
    padded_box = box + (MIN_MARGIN_PIXELS + margins * mean_side) * np.array([-1, -1, 1, 1])
    return padded_box.clip(0, np.tile(image_size, 2)).round().astype(int)


def sample_crop_window(box: NDArray, image_size: NDArray, rng: np.random.Generator) -> NDArray:
    """Return an xyxy window with random margins around `box`."""
    return compute_crop_window(box, image_size, rng.uniform(*MARGIN_RANGE, 4))


def can_paste(patch_size: NDArray, image_size: NDArray) -> bool:
    """Return whether a patch is small enough to paste into an image. Both sizes are (width, height)."""
    return bool(patch_size.prod() <= MAX_PATCH_AREA_FRACTION * image_size.prod())


def crop_patch(image: Tensor, objects: NDArray[np.float32], window: NDArray) -> Patch:
    """Return the crop at the xyxy `window`, with every object that intersects it."""
    fractions = compute_contained_fractions(objects, window)
    patch_objects = objects[fractions > 0]
    window_min = np.tile(window[:2], 2)
    window_max = np.tile(window[2:], 2)
    patch_objects[:, :4] = patch_objects[:, :4].clip(window_min, window_max) - window_min
    is_truncated = fractions[fractions > 0] < MIN_CONTAINED_FRACTION
    patch_objects[is_truncated, CLS_WEIGHT_COLUMN:SOFT_LABELS_COLUMN] = 0
    center_x, center_y = ((window[:2] + window[2:]) / 2 / get_image_size(image)).tolist()
    left, top, right, bottom = window
    return Patch(image[:, top:bottom, left:right].clone(), patch_objects, (center_x, center_y))


def compute_contained_fractions(objects: NDArray[np.float32], windows: NDArray) -> NDArray:
    """Return the (..., N) fractions of the objects' areas that lie in (..., 4) `windows`."""
    box_min = objects[:, :2]
    box_max = objects[:, 2:4]
    top_left = np.maximum(box_min, windows[..., :2])
    bottom_right = np.minimum(box_max, windows[..., 2:])
    return ((bottom_right - top_left).clip(min=0) / (box_max - box_min)).prod(-1)
