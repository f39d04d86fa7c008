"""The RPN head, run densely over whole feature maps or sparsely around sampled anchors.

The loss reads a few hundred anchors per image, so only their receptive fields need a backward pass.
"""

import torch
from torch import Tensor, nn
from torchvision.models.detection.rpn import RPNHead

from semidet.ops.conv_bn_fusion import fuse_conv_bn
from semidet.ops.dispatch import is_unmodified_conv, is_unmodified_module
from semidet.ops.feature_pyramid import FeaturePyramid
from semidet.ops.linear import linear
from semidet.utils.tensors import gather_rows


def run_dense_head(head: nn.Module, pyramid: FeaturePyramid) -> list[tuple[Tensor, Tensor]]:
    """Return each level's (B, A) objectness logits and (B, A, 4) deltas, in anchor order."""
    return [
        (logits.permute(0, 2, 3, 1).flatten(1), deltas.permute(0, 2, 3, 1).reshape(len(deltas), -1, 4))
        for logits, deltas in zip(*fuse_conv_bn(head)(list(pyramid.maps.values())), strict=True)
    ]


def should_use_sparse_head(head: RPNHead, pyramid: FeaturePyramid, anchor_count: int) -> bool:
    """Return whether `run_sparse_head` supports `head`, and is cheaper than a dense backward pass."""
    if not (is_unmodified_module(head, RPNHead) and pyramid.is_uniform and _has_default_layers(head)):
        return False
    depth = len(head.conv)
    outputs_per_anchor = sum((2 * layer + 1) ** 2 for layer in range(depth))
    location_count = sum(level.shape[2] * level.shape[3] for level in pyramid.maps.values())
    # The sparse head costs three passes and about one for gathering. A dense backward pass costs two.
    return 4 * anchor_count * outputs_per_anchor < 2 * location_count * depth


def run_sparse_head(head: RPNHead, pyramid: FeaturePyramid, anchor_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (B, N) logits and (B, N, 4) deltas of the (B, N) `anchor_indices`."""
    anchors_per_location = head.cls_logits.out_channels
    rows, is_inside = _get_neighborhoods(
        pyramid, anchor_indices // anchors_per_location, radius=len(head.conv)
    )
    hidden = pyramid.flat_features.index_select(0, rows.flatten()).view(*rows.shape, -1)
    for conv, _ in head.conv:
        # Apply each convolution's zero padding at the border of the feature map.
        hidden = hidden * is_inside[..., None]
        windows = hidden.unfold(1, 3, 1).unfold(2, 3, 1).movedim(3, -1) if hidden.shape[1] > 3 else hidden
        window_size = hidden.shape[1] - 2
        weight = conv.weight.permute(0, 2, 3, 1).flatten(1)
        hidden = linear(windows.reshape(-1, weight.shape[1]), weight, conv.bias).relu()
        hidden = hidden.view(len(rows), window_size, window_size, -1)
        is_inside = is_inside[:, 1:-1, 1:-1]
    logits, deltas = (
        linear(hidden.flatten(1), conv.weight.flatten(1), conv.bias)
        for conv in (head.cls_logits, head.bbox_pred)
    )
    anchor_types = (anchor_indices % anchors_per_location).view(-1, 1)
    logits = gather_rows(logits, anchor_types)
    deltas = gather_rows(deltas.view(len(rows), -1, 4), anchor_types)
    return logits.view_as(anchor_indices), deltas.view(*anchor_indices.shape, 4)


def _get_neighborhoods(pyramid: FeaturePyramid, locations: Tensor, radius: int) -> tuple[Tensor, Tensor]:
    """Return the rows of `pyramid.flat_features` around (B, N) `locations`, and their in-bounds mask.

    Both are (B * N, 2 * radius + 1, 2 * radius + 1).
    """
    batch_size = len(locations)
    level_starts = pyramid.level_layout[:, 0] // batch_size
    level = torch.bucketize(locations, level_starts, right=True) - 1
    offset, height, width = pyramid.level_layout[level][..., None, None].unbind(2)
    position = (locations - level_starts[level])[..., None, None]
    shifts = torch.arange(-radius, radius + 1, device=locations.device)
    y = position // width + shifts[:, None]
    x = position % width + shifts
    is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    image_indices = torch.arange(batch_size, device=locations.device)[:, None, None, None]
    rows = (offset + (image_indices * height + y) * width + x) * is_inside
    return rows.flatten(0, 1), is_inside.flatten(0, 1)


def _has_default_layers(head: RPNHead) -> bool:
    def is_conv_relu(block: nn.Sequential) -> bool:
        is_pair = is_unmodified_module(block, nn.Sequential) and len(block) == 2
        return is_pair and is_unmodified_conv(block[0], 3) and is_unmodified_module(block[1], nn.ReLU)

    return (
        is_unmodified_module(head.conv, nn.Sequential)
        and all(is_conv_relu(block) for block in head.conv)
        and is_unmodified_conv(head.cls_logits, 1)
        and is_unmodified_conv(head.bbox_pred, 1)
    )
