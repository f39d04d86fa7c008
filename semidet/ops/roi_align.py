"""Multi-scale RoIAlign. On a CPU, each output bin is an `embedding_bag` over the flattened features.

torchvision's CPU kernel is scalar and single-threaded. On a GPU, torchvision's kernel is used.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from torchvision.ops import MultiScaleRoIAlign, roi_align
from torchvision.ops.poolers import _setup_scales

from semidet.ops import dispatch
from semidet.ops.dispatch import is_unmodified_module
from semidet.ops.feature_pyramid import FeaturePyramid

RoIIndices = tuple[Tensor, ...]  # (R,) image indices and (R,) box indices


def infer_pooler_scales(pooler: object, pyramid: FeaturePyramid, padded_shape: tuple[int, ...]) -> None:
    """Initialize the scales of `pooler` from the padded batch shape, if they are unset.

    torchvision infers them once from the unpadded image shapes, and gets them wrong for a thin image.
    """
    if isinstance(pooler, MultiScaleRoIAlign) and (pooler.scales is None or pooler.map_levels is None):
        maps = [level for name, level in pyramid.maps.items() if name in pooler.featmap_names]
        pooler.scales, pooler.map_levels = _setup_scales(
            maps, [padded_shape], pooler.canonical_scale, pooler.canonical_level
        )


def multiscale_roi_align(
    pooler: MultiScaleRoIAlign,
    pyramid: FeaturePyramid,
    boxes: Tensor,
    valid_mask: Tensor,
    image_shapes: list[tuple[int, int]],
) -> tuple[Tensor, RoIIndices]:
    """Compute the same features as `pooler`.

    Args:
        boxes: (B, P, 4) xyxy.
        valid_mask: (B, P) False for padding, which is not pooled.
        image_shapes: The (height, width) of each image.

    Returns:
        The (R, C, h, w) features of the R valid boxes, and their indices in `boxes`, in any order.
    """
    is_default = is_unmodified_module(pooler, MultiScaleRoIAlign) and pyramid.is_uniform
    if is_default and not dispatch.is_cpu(boxes):
        return _pool_by_level(pooler, pyramid, boxes, valid_mask)
    image_indices, box_indices = valid_mask.nonzero(as_tuple=True)
    indices = (image_indices, box_indices)
    if is_default and pooler.sampling_ratio > 0:
        return _pool_with_embedding_bag(pooler, pyramid, boxes[indices], image_indices), indices
    boxes_per_image = list(boxes[indices].split(valid_mask.sum(1).tolist()))
    return pooler(pyramid.get_float_maps(), boxes_per_image, image_shapes), indices


def _pool_by_level(
    pooler: MultiScaleRoIAlign, pyramid: FeaturePyramid, boxes: Tensor, valid_mask: Tensor
) -> tuple[Tensor, RoIIndices]:
    """Call torchvision's kernel on the boxes sorted by level, with one host synchronization in all."""
    maps = [level.float() for name, level in pyramid.maps.items() if name in pooler.featmap_names]
    missing_level = len(maps)
    padding_level = missing_level + 1
    boxes = boxes.flatten(0, 1)
    levels = pooler.map_levels([boxes]).clamp(0, missing_level)
    levels, order = levels.masked_fill(~valid_mask.flatten(), padding_level).sort(stable=True)
    counts = (levels == torch.arange(padding_level, device=levels.device)[:, None]).sum(1).tolist()
    order = order[: sum(counts)]
    image_indices = order // valid_mask.shape[1]
    *rois_per_level, unassigned_rois = torch.cat([image_indices[:, None], boxes[order]], 1).split(counts)
    features = [
        roi_align(level, rois, pooler.output_size, scale, pooler.sampling_ratio)
        for level, rois, scale in zip(maps, rois_per_level, pooler.scales, strict=True)
    ]
    features.append(features[0].new_zeros(len(unassigned_rois), *features[0].shape[1:]))
    return torch.cat(features), (image_indices, order % valid_mask.shape[1])


def _pool_with_embedding_bag(
    pooler: MultiScaleRoIAlign, pyramid: FeaturePyramid, boxes: Tensor, image_indices: Tensor
) -> Tensor:
    pooled_levels = [index for index, name in enumerate(pyramid.maps) if name in pooler.featmap_names]
    # If the strides skip an octave, torchvision can assign a box to a missing level, and pools zeros.
    target_level = pooler.map_levels([boxes])
    level = target_level.clamp(max=len(pooled_levels) - 1)
    offset, height, width = pyramid.level_layout[pooled_levels][level].int().unbind(1)
    x1, y1, x2, y2 = (boxes * torch.tensor(pooler.scales)[level, None]).unbind(1)
    ys, y_weights = _compute_bilinear_samples(y1, y2, height, pooler.output_size[0], pooler.sampling_ratio)
    xs, x_weights = _compute_bilinear_samples(x1, x2, width, pooler.output_size[1], pooler.sampling_ratio)
    y_weights *= (level == target_level)[:, None, None]
    line_offsets = (offset + image_indices.int() * height * width)[:, None, None] + ys * width[:, None, None]
    rows = line_offsets[:, :, None, :, None] + xs[:, None, :, None, :]
    weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]
    bins = _EmbeddingBag.apply(
        pyramid.flat_features, rows.flatten(3).flatten(0, 2), weights.flatten(3).flatten(0, 2)
    )
    return bins.view(len(boxes), *pooler.output_size, bins.shape[1]).permute(0, 3, 1, 2)


def _compute_bilinear_samples(
    start: Tensor, end: Tensor, size: Tensor, bin_count: int, sampling_ratio: int
) -> tuple[Tensor, Tensor]:
    """Return the indices and weights that each bin reads along one axis: (R, bins, 2 * sampling_ratio)."""
    offsets = (torch.arange(bin_count * sampling_ratio).view(bin_count, sampling_ratio) + 0.5) / (
        bin_count * sampling_ratio
    )
    points = start[:, None, None] + offsets * (end - start).clamp(min=1)[:, None, None]
    max_index = size[:, None, None] - 1
    weight = ((points >= -1) & (points <= max_index + 1)) / sampling_ratio
    points = torch.minimum(points.clamp(min=0), max_index)
    low = points.int()
    high_weight = (points - low) * weight
    return torch.cat([low, torch.minimum(low + 1, max_index)], 2), torch.cat(
        [weight - high_weight, high_weight], 2
    )


class _EmbeddingBag(torch.autograd.Function):
    """`embedding_bag` whose backward pass is also one, which is many times faster than torch's."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        weights = weights.to(table.dtype)
        ctx.save_for_backward(rows, weights)
        ctx.row_count = len(table)
        return embedding_bag(rows, table.detach(), per_sample_weights=weights, mode="sum")

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        rows, weights = ctx.saved_tensors
        sorted_rows, order = rows.flatten().sort(stable=True)
        starts = torch.searchsorted(sorted_rows, torch.arange(ctx.row_count, dtype=sorted_rows.dtype))
        weights = weights.flatten().index_select(0, order)
        bin_indices = order.int().div_(rows.shape[1], rounding_mode="trunc")
        grad_table = embedding_bag(
            bin_indices, grad_output.contiguous(), starts.int(), per_sample_weights=weights, mode="sum"
        )
        return grad_table, None, None
