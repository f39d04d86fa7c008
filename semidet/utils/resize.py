"""The resize shared by training, evaluation and prediction, so that all see the same pixels."""

import cv2
import numpy as np
from numpy.typing import NDArray


def compute_resized_size(width: int, height: int, min_size: int, max_size: int) -> tuple[int, int]:
    """Return the (width, height) that a torchvision detector with these limits leaves unchanged."""
    scale = min(min_size / min(width, height), max_size / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def resize_image(image: NDArray[np.uint8], size: tuple[int, int]) -> NDArray[np.uint8]:
    """Resize an (H, W) or (H, W, 3) `image` to `size`, given as (width, height), with antialiasing.

    An image that already has that size is returned without a copy.
    """
    height, width = image.shape[:2]
    # INTER_AREA averages only if neither side grows, so an image that does both takes two steps.
    downscaled_size = (min(size[0], width), min(size[1], height))
    if downscaled_size != (width, height):
        image = np.asarray(cv2.resize(image, downscaled_size, interpolation=cv2.INTER_AREA), np.uint8)
    if downscaled_size != tuple(size):
        image = np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_LINEAR), np.uint8)
    return image


def resize_boxes(boxes: NDArray, source: tuple[int, ...], target: tuple[int, ...]) -> NDArray[np.float64]:
    """Scale (N, 4) xyxy `boxes` from an image of (width, height) `source` to one of `target`."""
    return boxes * np.tile(np.divide(target, source), 2)
