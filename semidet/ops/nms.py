"""Batched non-maximum suppression (NMS), with the number of kernel calls adapted to the device."""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import torch
from torch import Tensor
from torchvision.ops import nms

from semidet.ops import dispatch

# The kernel compares every pair of boxes in a call. A CPU's time grows with the pairs, a GPU's with calls.
CPU_BOXES_PER_CALL = 192
GPU_BOXES_PER_CALL = 40_000
MIN_PAIRS_FOR_THREADS = 2_000_000


def batched_nms(boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float) -> Tensor:
    """Apply NMS within each group.

    Args:
        boxes: (..., 4) non-negative xyxy.
        scores: (...)
        groups: (...) integer ids. A box in group -1 is dropped and suppresses no other.

    Returns:
        The (...) keep mask.
    """
    shape = groups.shape
    boxes = boxes.reshape(-1, 4)
    scores = scores.flatten()
    groups, order = groups.flatten().sort(stable=True)
    keep_mask = torch.zeros_like(scores, dtype=torch.bool)
    is_cpu = dispatch.is_cpu(boxes)
    if not is_cpu and 0 < len(boxes) <= GPU_BOXES_PER_CALL:
        # One call needs no group sizes on the host. The boxes of group -1 coincide, which makes them cheap.
        unit_box = torch.arange(4, device=boxes.device) // 2
        call_boxes = _offset_groups(torch.where(groups[:, None] < 0, unit_box, boxes[order]), groups)
        keep_mask.index_fill_(0, nms(call_boxes, scores[order], iou_threshold), True)
        return torch.empty_like(keep_mask).scatter_(0, order, keep_mask & (groups >= 0)).view(shape)

    group_ids, counts = torch.stack(groups.unique_consecutive(return_counts=True)).tolist()
    start = 0
    if group_ids and group_ids[0] < 0:
        start, counts = counts[0], counts[1:]
    calls = _pack_groups(counts, CPU_BOXES_PER_CALL if is_cpu else GPU_BOXES_PER_CALL)

    def run_nms(offset: int, group_sizes: list[int]) -> Tensor:
        span = slice(offset, offset + sum(group_sizes))
        indices = order[span]
        call_boxes = boxes[indices]
        if len(group_sizes) > 1:
            call_boxes = _offset_groups(call_boxes, groups[span], math.isqrt(len(group_sizes) - 1) + 1)
        return indices[nms(call_boxes, scores[indices], iou_threshold)]

    arguments = accumulate(map(sum, calls), initial=start), calls
    # The CPU kernel uses one thread, and releases the GIL.
    if is_cpu and sum(count**2 for count in counts) > MIN_PAIRS_FOR_THREADS:
        with ThreadPoolExecutor(torch.get_num_threads()) as executor:
            keep_indices = list(executor.map(run_nms, *arguments))
    else:
        keep_indices = list(map(run_nms, *arguments, strict=False))
    return keep_mask.index_fill_(0, torch.cat([order[:0], *keep_indices]), True).view(shape)


def _pack_groups(counts: list[int], max_boxes: int) -> list[list[int]]:
    """Partition consecutive group sizes into kernel calls of about `max_boxes` boxes."""
    calls: list[list[int]] = []
    capacity = 0
    for count in counts:
        if count > capacity:
            calls.append([])
            capacity = max_boxes
        calls[-1].append(count)
        capacity -= count
    return calls


def _offset_groups(boxes: Tensor, groups: Tensor, grid_size: int | None = None) -> Tensor:
    """Translate each of the sorted `groups` to a separate grid cell.

    A square grid keeps float32 coordinates precise. `grid_size` is its side, computed on the device if None.
    """
    cell_indices = (groups != groups.roll(1)).cumsum(0) - 1
    column_count = grid_size or cell_indices[-1].clamp(min=0).sqrt().long() + 1
    cells = torch.stack([cell_indices % column_count, cell_indices // column_count] * 2, 1)
    return boxes + cells * (boxes.amax() + 1)
