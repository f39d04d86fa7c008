"""Comparison of the box layouts of labeled images."""

import numpy as np
from numpy.typing import NDArray

from semidet.data.records import Records

_BOX_PAIRS_PER_CHUNK = 2**19


def have_matching_boxes(records: Records, pairs: NDArray[np.int64], min_iou: float) -> NDArray[np.bool_]:
    """Return for each pair whether most of its boxes match a box of the same class in the other image.

    Args:
        records: The labeled images.
        pairs: (k, 3) rows of first image index, second image index and the second image's orientation.
        min_iou: The minimum IoU of a match. With 0, only the classes are compared.
    """
    records = records.without_classless_boxes()  # a fixed camera's ignore regions are in every frame
    chunk_indices = (1 + records.box_counts[pairs[:, :2]]).prod(1).cumsum() // _BOX_PAIRS_PER_CHUNK
    chunks = np.split(pairs, 1 + np.flatnonzero(np.diff(chunk_indices)))
    return np.concatenate([_match_layouts(records, chunk, min_iou) for chunk in chunks])


def _match_layouts(records: Records, pairs: NDArray[np.int64], min_iou: float) -> NDArray[np.bool_]:
    first, second = records.select(pairs[:, 0]), records.select(pairs[:, 1])
    first_boxes, second_boxes = (
        side.boxes / np.tile(side.sizes[side.image_indices], 2) for side in (first, second)
    )
    orientations = pairs[second.image_indices, 2:]
    second_boxes = np.where(orientations & (1, 2, 1, 2), 1 - second_boxes[:, [2, 3, 0, 1]], second_boxes)
    second_boxes = np.where(orientations & 4, second_boxes[:, [1, 0, 3, 2]], second_boxes)

    label_count = len(records.classes) + 1
    first_keys, second_keys = (side.image_indices * label_count + side.labels for side in (first, second))
    if min_iou:
        first_matched, second_matched = _find_matched_boxes(
            first_boxes, first_keys, second_boxes, second_keys, min_iou
        )
    else:
        first_matched, second_matched = np.isin(first_keys, second_keys), np.isin(second_keys, first_keys)
    pair_indices = np.concatenate([first.image_indices[first_matched], second.image_indices[second_matched]])
    box_counts = first.box_counts + second.box_counts
    return (2 * np.bincount(pair_indices, minlength=len(pairs)) > box_counts) | (box_counts == 0)


def _find_matched_boxes(
    first_boxes: NDArray,
    first_keys: NDArray[np.int64],
    second_boxes: NDArray,
    second_keys: NDArray[np.int64],
    min_iou: float,
) -> tuple[NDArray, NDArray]:
    """Return the indices of the boxes on each side that match a box with the same (pair, class) key.

    Coordinates are normalized to [0, 1]. A matching box is at most 1 / `min_iou` times as wide, so sweep and
    prune on the left edge finds every candidate.
    """
    left_edges = 2 * second_keys + second_boxes[:, 0]
    order = np.argsort(left_edges)
    max_offsets = (first_boxes[:, 2] - first_boxes[:, 0]) * (1 / min_iou - 1) + 1e-6
    search_ranges = (
        np.stack([(first_boxes[:, 0] - max_offsets).clip(-0.5), first_boxes[:, 2]]) + 2 * first_keys
    )
    starts, ends = np.searchsorted(left_edges[order], search_ranges)
    first_indices = np.repeat(np.arange(len(first_boxes)), ends - starts)
    second_indices = order[np.arange(len(first_indices)) + (ends - (ends - starts).cumsum())[first_indices]]
    a, b = first_boxes[first_indices], second_boxes[second_indices]
    top_left = np.maximum(a[:, :2], b[:, :2])
    bottom_right = np.minimum(a[:, 2:], b[:, 2:])
    intersections = (bottom_right - top_left).clip(0).prod(1)
    first_areas, second_areas = ((boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (a, b))
    is_match = intersections >= min_iou * (first_areas + second_areas - intersections)
    return np.unique(first_indices[is_match]), np.unique(second_indices[is_match])
