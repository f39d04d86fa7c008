"""Suppression of boxes around a part or a group of objects, which overlap too little for NMS."""

from itertools import islice

import torch
from torch import Tensor

from semidet.data import Records
from semidet.utils.box_ops import compute_box_area, compute_pairwise_intersection

MIN_CONTAINED_FRACTION = 0.8  # of the smaller box
NESTED_OBJECTNESS_FACTOR = 0.3
# If more of the labeled boxes are nested, as helmets are in persons, nesting is no evidence of an error.
MAX_NESTED_LABEL_FRACTION = 0.05
MAX_INSPECTED_IMAGES = 500


def has_nested_objects(labeled: Records) -> bool:
    """Return whether the labeled boxes often contain one another."""
    is_nested = torch.cat(
        [
            _find_nested_pairs(torch.from_numpy(record.boxes)).tril(-1).any(1)
            for record in islice(labeled.without_classless_boxes(), MAX_INSPECTED_IMAGES)
        ]
    )
    return bool(is_nested.float().mean() > MAX_NESTED_LABEL_FRACTION)


def suppress_nested_boxes(boxes: Tensor, objectness: Tensor, image_indices: Tensor) -> Tensor:
    """Return the (N,) `objectness`, lowered for each box that contains, or lies in, a more likely one.

    Args:
        boxes: (N, 4) xyxy.
        image_indices: (N,) in ascending order.
    """
    counts = image_indices.bincount(minlength=1).tolist()
    is_suppressed = [
        (_find_nested_pairs(image_boxes) & (scores > scores[:, None])).any(1)
        for image_boxes, scores in zip(boxes.split(counts), objectness.split(counts), strict=True)
    ]
    return torch.where(torch.cat(is_suppressed), NESTED_OBJECTNESS_FACTOR * objectness, objectness)


def _find_nested_pairs(boxes: Tensor) -> Tensor:
    """Return the symmetric (N, N) mask of the pairs in which one box contains the other."""
    areas = compute_box_area(boxes)
    return compute_pairwise_intersection(boxes, boxes) > MIN_CONTAINED_FRACTION * areas.minimum(
        areas[:, None]
    )
