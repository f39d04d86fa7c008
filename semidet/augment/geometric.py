"""Geometric transforms as 3x3 affine matrices. Coordinates are continuous: pixel i spans i to i + 1."""

import math

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from semidet.augment.settings import AugmentSettings
from semidet.utils.box_ops import clip_boxes, compute_box_area, get_shorter_side
from semidet.utils.rgb import MEAN_COLOR

Size = tuple[int, int]  # width, height
Matrix = NDArray[np.float64]

HFLIP_PROBABILITY = 0.5
# Rotation and shear enlarge an axis-aligned box relative to its object, so most views have neither.
ROTATION_AND_SHEAR_PROBABILITY = 0.25
ROT90_MATRIX = np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]])
# A transformed box is dropped if clipping leaves less than this fraction of its area, or a shorter side.
MIN_VISIBLE_FRACTION = 0.25
MIN_BOX_SIDE_PIXELS = 1.0


def build_scale_matrix(source_size: Size, target_size: Size) -> Matrix:
    return np.diag([target_size[0] / source_size[0], target_size[1] / source_size[1], 1.0])


def build_translation_matrix(x: float, y: float) -> Matrix:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1.0]])


def build_hflip_matrix(width: int) -> Matrix:
    return np.array([[-1, 0, width], [0, 1, 0], [0, 0, 1.0]])


def sample_axis_aligned_matrix(
    settings: AugmentSettings, rng: np.random.Generator, allow_reorientation: bool
) -> Matrix:
    """Sample scale jitter, and hflip and rot90 if `allow_reorientation`, as one (3, 3) linear transform."""
    scale = math.exp(rng.uniform(math.log(min(settings.scale)), math.log(max(settings.scale))))
    is_flipped = allow_reorientation and settings.flip and rng.random() < HFLIP_PROBABILITY
    linear = np.diag([-scale if is_flipped else scale, scale, 1.0])
    if allow_reorientation and settings.turn and rng.random() < settings.turn:
        return np.linalg.matrix_power(ROT90_MATRIX, int(rng.integers(4))) @ linear
    return linear


def sample_affine_matrix(
    image_size: Size,
    output_size: Size,
    settings: AugmentSettings,
    rng: np.random.Generator,
    allow_reorientation: bool,
) -> Matrix:
    """Sample scale jitter, hflip, rot90, rotation, shear and translation as one (3, 3) matrix.

    Args:
        image_size: The width and height of the input.
        output_size: The width and height of the output.
        allow_reorientation: If False, hflip and rot90 are disabled.
    """
    linear = sample_axis_aligned_matrix(settings, rng, allow_reorientation)
    scaled_size = np.abs(linear[:2, :2]) @ image_size
    if rng.random() < ROTATION_AND_SHEAR_PROBABILITY:
        angle, shear_angle = np.radians(rng.uniform(-1, 1, 2) * (settings.rotation, settings.shear))
        cos, sin = math.cos(angle), math.sin(angle)
        rotation = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
        shear = np.array([[1, math.tan(shear_angle), 0], [0, 1, 0], [0, 0, 1]])
        linear = rotation @ shear @ linear
    max_offset = np.abs(np.subtract(output_size, scaled_size)) / 2 + np.multiply(output_size, settings.shift)
    center = np.divide(output_size, 2) + rng.uniform(-1, 1, 2) * max_offset
    to_origin = build_translation_matrix(-image_size[0] / 2, -image_size[1] / 2)
    return build_translation_matrix(*center) @ linear @ to_origin


def warp_image(image: NDArray[np.uint8], matrix: Matrix, output_size: Size) -> NDArray[np.uint8]:
    """Apply an affine transform to an image, and fill the uncovered output with `MEAN_COLOR`.

    Args:
        image: (H, W, 3) source image.
        matrix: (3, 3) transform from source to output coordinates, in which integers are pixel corners.
        output_size: The output's (width, height).

    Returns:
        The (height, width, 3) warped image.
    """
    # OpenCV's integer coordinates are pixel centers.
    opencv_matrix = build_translation_matrix(-0.5, -0.5) @ matrix @ build_translation_matrix(0.5, 0.5)
    return np.asarray(cv2.warpAffine(image, opencv_matrix[:2], output_size, borderValue=MEAN_COLOR), np.uint8)


def transform_points(points: Tensor, matrix: Tensor) -> Tensor:
    """Apply affine transforms to points.

    Args:
        points: (..., N, 2) floating-point (x, y) coordinates.
        matrix: (..., 3, 3) affine matrices, whose leading dimensions broadcast with those of `points`.

    Returns:
        The (..., N, 2) transformed points, in the dtype of `points`.
    """
    # This avoids a matrix product, which autocast would run in reduced precision.
    affine = matrix[..., None, :2, :].to(points.dtype)
    return affine[..., 0] * points[..., :1] + affine[..., 1] * points[..., 1:] + affine[..., 2]


def transform_boxes(boxes: Tensor, matrix: Tensor, output_size: Tensor) -> tuple[Tensor, Tensor]:
    """Transform boxes to the axis-aligned boxes that enclose their corners, clipped to the output.

    Args:
        boxes: (..., N, 4) xyxy.
        matrix: (..., 3, 3) affine matrices.
        output_size: (..., 2) width and height.

    Returns:
        The (..., N, 4) boxes, and the (..., N) mask of those that remain sufficiently visible.
    """
    x1, y1, x2, y2 = boxes.unbind(-1)
    corners = torch.stack([x1, y1, x2, y1, x1, y2, x2, y2], -1).unflatten(-1, (4, 2))
    transformed_corners = transform_points(corners.flatten(-3, -2), matrix).view_as(corners)
    box_min, box_max = transformed_corners.aminmax(dim=-2)
    enclosing_boxes = torch.cat([box_min, box_max], -1)
    clipped_boxes = clip_boxes(enclosing_boxes, output_size[..., None, :])
    is_visible = compute_box_area(clipped_boxes) >= MIN_VISIBLE_FRACTION * compute_box_area(enclosing_boxes)
    return clipped_boxes, is_visible & (get_shorter_side(clipped_boxes) >= MIN_BOX_SIDE_PIXELS)
