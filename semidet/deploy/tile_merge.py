"""Merge the boxes of an image's views. Exports embed and trace this source, so it uses only torch.

NMS is not enough, because the part of an object in one tile has a low IoU with the whole object. Here, two
boxes are compared only in the region that both views show. Each view is merged on its own against the boxes
in its window, so the pairs grow linearly with the image.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from semidet.deploy.tile_grid import TileGrid
from semidet.utils.box_ops import compute_box_area

BORDER_MARGIN = 0.01  # a box that ends within this fraction of a tile's side from its border is truncated
# A truncated box that spans less than this fraction of the overlap is inside the neighboring tile.
# It is below 1 so that two tiles can never both leave an object to the other.
MAX_REDUNDANT_FRACTION = 0.75
MATCH_IOU = 0.5
TRUNCATED_PRIORITY = 0.5  # multiplies a truncated box's score, so that a complete box usually replaces it
UNBOUNDED = 1e9


class ViewBoxes(NamedTuple):
    """N boxes of one view, or the concatenation of all views in order. All are on the CPU."""

    boxes: Tensor  # (N, 4) xyxy in the scaled image
    bounds: Tensor  # (N, 4) the tile's border on each side that truncates the box, and UNBOUNDED on the rest
    scores: Tensor  # (N,)
    labels: Tensor  # (N,) only boxes with equal labels are merged
    priorities: Tensor  # (N,) the highest of an object's boxes is kept; negative if the box is redundant
    view_indices: Tensor  # (N,)


def locate_view_boxes(
    grid: TileGrid, windows: Tensor, view_index: Tensor, boxes: Tensor, scores: Tensor, labels: Tensor
) -> ViewBoxes:
    """Translate one view's boxes to the scaled image, and find those that are truncated or redundant.

    Args:
        grid: The tiling.
        windows: The (V, 4) result of `grid.compute_windows`.
        view_index: A scalar index into `windows`.
        boxes: (N, 4) xyxy, relative to the window's top left corner.
        scores: (N,)
        labels: (N,)
    """
    window = windows[view_index].float()
    boxes = _clip_to_bounds(boxes + window[:2].repeat(2), window)
    margins = torch.tensor([BORDER_MARGIN * side for side in grid.tile_size * 2], dtype=torch.float32)
    image_window = torch.cat([windows[0, :2], windows[-1, 2:]]).float()
    is_truncated = ((boxes - window).abs() <= margins) & (window != image_window)
    bounds = torch.where(is_truncated, window, torch.tensor([-UNBOUNDED, -UNBOUNDED, UNBOUNDED, UNBOUNDED]))

    overlap_size = grid.get_overlap_size()
    depths = (boxes[:, [2, 3, 0, 1]] - window).abs()  # from each border to the box's opposite side
    is_inside_neighbor = (is_truncated & (depths < MAX_REDUNDANT_FRACTION * overlap_size.repeat(2))).any(1)
    # The whole image is seen at a far smaller scale, so it adds only the boxes that no tile contains.
    tiles = windows[grid.is_whole_image(window) & ~grid.is_whole_image(windows)].float()
    is_left_to_tiles = (
        ((boxes[:, None, :2] >= tiles[:, :2]) & (boxes[:, None, 2:] <= tiles[:, 2:])).all(2).any(1)
    )
    is_redundant = is_inside_neighbor | is_left_to_tiles | (boxes[:, 2:] <= boxes[:, :2]).any(1)
    priorities = torch.where(is_truncated.any(1), TRUNCATED_PRIORITY * scores, scores)
    priorities = priorities.masked_fill(is_redundant, -1)
    return ViewBoxes(boxes, bounds, scores, labels, priorities, torch.zeros_like(labels) + view_index)


def merge_view(
    grid: TileGrid, windows: Tensor, view_index: Tensor, rows: ViewBoxes, keep_duplicates: bool = False
) -> tuple[Tensor, Tensor]:
    """Drop one view's boxes that another view has with a higher priority, and complete its truncated boxes.

    Args:
        grid: The tiling.
        windows: The (V, 4) result of `grid.compute_windows`.
        view_index: A scalar index into `windows`.
        rows: The boxes of all views.
        keep_duplicates: Drop only truncated boxes that another view has complete, for candidates before NMS.

    Returns:
        The (M,) indices in `rows` of the view's remaining boxes, and those (M, 4) boxes. Each truncated side
        is moved out to the end of the object's other parts.
    """
    window = windows[view_index].float()
    is_usable = rows.priorities >= 0
    is_in_window = ((rows.boxes[:, :2] < window[2:]) & (rows.boxes[:, 2:] > window[:2])).all(1)
    # No smaller box can match one of the whole image's, which are larger than the overlap.
    min_size = MATCH_IOU * grid.get_overlap_size() * grid.is_whole_image(window).float()
    is_comparable = (rows.boxes[:, 2:] - rows.boxes[:, :2] > min_size).any(1)
    is_own = rows.view_indices == view_index
    indices = (is_usable & is_own).nonzero()[:, 0]
    other_indices = (is_usable & ~is_own & is_in_window & is_comparable).nonzero()[:, 0]
    positions, other_positions = _find_overlapping_pairs(rows, indices, other_indices)
    view = ViewBoxes(*(column.index_select(0, indices[positions]) for column in rows))
    others = ViewBoxes(*(column.index_select(0, other_indices[other_positions]) for column in rows))

    is_match = _compute_shared_region_iou(view, others) >= MATCH_IOU
    is_tied = (others.priorities == view.priorities) & (others.view_indices < view_index)
    is_replaced = is_match & ((others.priorities > view.priorities) | is_tied)
    is_truncated = view.bounds.abs() < UNBOUNDED
    if keep_duplicates:
        is_replaced = is_replaced & is_truncated.any(1) & (others.bounds.abs() >= UNBOUNDED).all(1)
    keep_mask = torch.zeros_like(indices).scatter_add(0, positions, is_replaced.long()) == 0

    # Few pairs remain, so a dense reduction is cheap. `scatter_reduce` exports with a wrong shape.
    is_part = is_match & (others.scores >= TRUNCATED_PRIORITY * view.scores) & is_truncated.any(1)
    boxes = rows.boxes[indices[keep_mask]][:, None]
    is_own_part = indices[keep_mask][:, None] == indices[positions[is_part]]
    parts = torch.where(is_own_part[..., None] & is_truncated[is_part], others.boxes[is_part], boxes)
    parts = torch.cat([boxes, parts], 1)
    return indices[keep_mask], torch.cat([parts[..., :2].amin(1), parts[..., 2:].amax(1)], 1)


def merge_views(
    grid: TileGrid, windows: Tensor, rows: ViewBoxes, keep_duplicates: bool = False
) -> tuple[Tensor, Tensor]:
    """Concatenate `merge_view` of each view."""
    merged = [merge_view(grid, windows, index, rows, keep_duplicates) for index in torch.arange(len(windows))]
    indices, boxes = map(torch.cat, zip(*merged, strict=True))
    return indices, boxes


def _find_overlapping_pairs(rows: ViewBoxes, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (P,) positions in two lists of row indices at which boxes of one label intersect."""
    is_pair = rows.labels[first][:, None] == rows.labels[second]
    for axis in (0, 1):
        starts, ends = rows.boxes[:, axis], rows.boxes[:, axis + 2]
        is_pair = is_pair & (starts[first][:, None] < ends[second]) & (ends[first][:, None] > starts[second])
    pairs = is_pair.nonzero()
    return pairs[:, 0], pairs[:, 1]


def _compute_shared_region_iou(first: ViewBoxes, second: ViewBoxes) -> Tensor:
    """Return the IoU of each pair of rows, without the parts beyond the other's bounds."""
    intersection = compute_box_area(_clip_to_bounds(first.boxes, second.boxes))
    first_area = compute_box_area(_clip_to_bounds(first.boxes, second.bounds))
    second_area = compute_box_area(_clip_to_bounds(second.boxes, first.bounds))
    return intersection / (first_area + second_area - intersection).clamp(min=1e-6)


def _clip_to_bounds(boxes: Tensor, bounds: Tensor) -> Tensor:
    return torch.minimum(torch.maximum(boxes, bounds[..., [0, 1, 0, 1]]), bounds[..., [2, 3, 2, 3]])
