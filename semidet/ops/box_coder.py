"""torchvision's `BoxCoder` over any batch shape, without its blocking uploads of constants to a GPU."""

import torch
from torch import Tensor
from torchvision.models.detection._utils import BoxCoder

from semidet.ops.dispatch import is_unmodified_instance
from semidet.utils.tensors import to_device


def encode_boxes(box_coder: BoxCoder, boxes: Tensor, regions: Tensor) -> Tensor:
    """Return the (..., 4) deltas from the xyxy `regions` to the xyxy `boxes` of the same shape."""
    if not is_unmodified_instance(box_coder, BoxCoder):
        return box_coder.encode_single(boxes.reshape(-1, 4), regions.reshape(-1, 4)).view_as(regions)
    box_centers, box_sizes = _compute_centers_and_sizes(boxes)
    centers, sizes = _compute_centers_and_sizes(regions)
    weights = _upload_weights(box_coder, regions)
    offsets = weights[:2] * (box_centers - centers) / sizes
    log_scales = weights[2:] * (box_sizes / sizes).log()
    return torch.stack([*offsets, *log_scales], 1).view_as(regions)


def decode_boxes(box_coder: BoxCoder, deltas: Tensor, regions: Tensor) -> Tensor:
    """Return the (..., 4) xyxy boxes that `deltas` encode relative to the `regions` of the same shape."""
    if not is_unmodified_instance(box_coder, BoxCoder):
        return box_coder.decode_single(deltas.reshape(-1, 4), regions.reshape(-1, 4)).view_as(regions)
    centers, sizes = _compute_centers_and_sizes(regions)
    offsets, log_scales = (_transpose_boxes(deltas) / _upload_weights(box_coder, deltas)).chunk(2)
    centers = offsets * sizes + centers
    half_sizes = 0.5 * (log_scales.clamp(max=box_coder.bbox_xform_clip).exp() * sizes)
    return torch.stack([*(centers - half_sizes), *(centers + half_sizes)], 1).view_as(regions)


def _transpose_boxes(boxes: Tensor) -> Tensor:
    """Return (..., 4) `boxes` as (4, N), since a CPU vectorizes only along contiguous rows."""
    return boxes.reshape(-1, 4).T.contiguous()


def _compute_centers_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    top_left, bottom_right = _transpose_boxes(boxes).chunk(2)
    sizes = bottom_right - top_left
    return top_left + 0.5 * sizes, sizes


def _upload_weights(box_coder: BoxCoder, reference: Tensor) -> Tensor:
    """Return the (4, 1) weights of `box_coder`, with the dtype and device of `reference`."""
    return to_device(torch.tensor(box_coder.weights, dtype=reference.dtype), reference.device)[:, None]
