"""An FPN forward pass that computes the finest level, its costliest, with fewer multiplications.

That level is `output(lateral(fine) + upsample(coarse))`, which is linear. The two convolutions compose into
one over the few channels of `fine`, and a 3 x 3 convolution of a 2x nearest-upsampled map equals a 4 x 4
transposed convolution of the map itself, at 4/9 of the cost.
"""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, conv_transpose2d, interpolate
from torchvision.ops import FeaturePyramidNetwork

from semidet.ops.dispatch import is_unmodified_conv, is_unmodified_module
from semidet.ops.winograd import WinogradConv2d, should_use_winograd

# Below this many locations in a batch, composing the weights costs more than it saves.
MIN_LOCATIONS = 4096


def should_fuse_fpn(fpn: FeaturePyramidNetwork) -> bool:
    """Return whether `fpn` is unmodified, has no norm layers, and has a narrow finest input (ResNet-18)."""
    if not (is_unmodified_module(fpn, FeaturePyramidNetwork) and len(fpn.inner_blocks) > 1):
        return False
    lateral, output = fpn.inner_blocks[0], fpn.layer_blocks[0]
    has_only_convs = all(
        is_unmodified_module(block, nn.Sequential)
        and len(block) == 1
        and is_unmodified_conv(block[0], kernel_size)
        for block, kernel_size in ((lateral, 1), (output, 3))
    )
    return (
        has_only_convs and lateral[0].bias is not None and 3 * lateral[0].in_channels < output[0].in_channels
    )


class FusedFPN(nn.Module):
    """Replaces an `fpn` that `should_fuse_fpn` accepts."""

    def __init__(self, fpn: FeaturePyramidNetwork) -> None:
        super().__init__()
        self.fpn = fpn

    def forward(self, maps: dict[str, Tensor]) -> dict[str, Tensor]:
        return run_fused_fpn(self.fpn, maps)


def run_fused_fpn(fpn: FeaturePyramidNetwork, maps: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the same (B, C, H, W) feature maps as `fpn(maps)`."""
    names = list(maps)
    fine, *coarser = maps.values()
    is_exact_2x = all(fine.shape[axis] == 2 * coarser[0].shape[axis] for axis in (2, 3))
    # Winograd's algorithm saves more multiplications than the composition does.
    uses_winograd = isinstance(fpn.layer_blocks[0][0], WinogradConv2d) and should_use_winograd(fine)
    if not is_exact_2x or fine[:, 0].numel() < MIN_LOCATIONS or uses_winograd:
        return FeaturePyramidNetwork.forward(fpn, maps)
    last_inner = fpn.inner_blocks[-1](coarser[-1])
    results = [fpn.layer_blocks[-1](last_inner)]
    for index, level in reversed(list(enumerate(coarser[:-1], 1))):
        last_inner = fpn.inner_blocks[index](level) + interpolate(last_inner, level.shape[2:])
        results.insert(0, fpn.layer_blocks[index](last_inner))
    results.insert(0, _compute_finest_level(fpn.inner_blocks[0][0], fpn.layer_blocks[0][0], fine, last_inner))
    if fpn.extra_blocks is not None:
        results, names = fpn.extra_blocks(results, [fine, *coarser], names)
    return OrderedDict(zip(names, results, strict=True))


def _compute_finest_level(lateral: nn.Conv2d, output: nn.Conv2d, fine: Tensor, coarse: Tensor) -> Tensor:
    assert lateral.bias is not None
    with torch.autocast(fine.device.type, enabled=False):
        composed_weight = (output.weight.permute(0, 2, 3, 1) @ lateral.weight.flatten(1)).permute(0, 3, 1, 2)
    # A coarse location covers 2 x 2 fine ones, so its kernel is the sum of four shifted copies.
    kernel = output.weight.permute(1, 2, 3, 0).flip(1, 2)
    kernel = torch.cat([kernel[:, :1], kernel[:, :-1] + kernel[:, 1:], kernel[:, -1:]], 1)
    kernel = torch.cat([kernel[:, :, :1], kernel[:, :, :-1] + kernel[:, :, 1:], kernel[:, :, -1:]], 2)
    # The lateral bias is added to the coarse map, so that it is also 0 in the padding.
    coarse = coarse + lateral.bias.to(coarse.dtype)[:, None, None]
    top_down = conv_transpose2d(coarse, kernel.permute(0, 3, 1, 2), stride=2, padding=1)
    return conv2d(fine, composed_weight, output.bias, padding=1).add_(top_down)
