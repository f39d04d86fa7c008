"""Arithmetic on batches of xyxy boxes."""

import torch
from torch import Tensor


def compute_box_area(boxes: Tensor) -> Tensor:
    """Return the (...) areas of (..., 4) xyxy `boxes`."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def get_shorter_side(boxes: Tensor) -> Tensor:
    """Return the (...) minimum of width and height of (..., 4) xyxy `boxes`."""
    return torch.minimum(boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1])


def clip_boxes(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip (..., 4) boxes to images whose (width, height) are the broadcastable (..., 2) `sizes`."""
    return torch.minimum(boxes.clamp(min=0), torch.cat([sizes, sizes], -1))


def compute_pairwise_intersection(first: Tensor, second: Tensor) -> Tensor:
    """Return the (..., M, N) intersection areas of (..., M, 4) and (..., N, 4) boxes."""
    # Per-coordinate operations on contiguous rows are several times faster on a CPU than on corner pairs.
    first_coordinates = first.movedim(-1, 0)[..., :, None]
    second_coordinates = second.movedim(-1, 0).contiguous()[..., None, :]
    width = (
        torch.minimum(first_coordinates[2], second_coordinates[2])
        .sub_(torch.maximum(first_coordinates[0], second_coordinates[0]))
        .clamp_(min=0)
    )
    height = (
        torch.minimum(first_coordinates[3], second_coordinates[3])
        .sub_(torch.maximum(first_coordinates[1], second_coordinates[1]))
        .clamp_(min=0)
    )
    return width.mul_(height)


def compute_pairwise_iou(first: Tensor, second: Tensor, intersection: Tensor | None = None) -> Tensor:
    """Compute the IoU of every pair of boxes.

    Args:
        first: (..., M, 4) xyxy boxes.
        second: (..., N, 4) xyxy boxes.
        intersection: Their `compute_pairwise_intersection`, if it is already computed.

    Returns:
        The (..., M, N) IoU, which is 0 between empty boxes.
    """
    if intersection is None:
        intersection = compute_pairwise_intersection(first, second)
    union = (
        (compute_box_area(first)[..., :, None] + compute_box_area(second)[..., None, :])
        .sub_(intersection)
        .clamp_(min=1e-12)
    )
    return torch.div(intersection, union, out=union)
