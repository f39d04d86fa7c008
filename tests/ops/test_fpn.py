from collections import OrderedDict

import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from semidet.ops.conv_bn_fusion import fuse_conv_bn
from semidet.ops.fpn import FusedFPN, run_fused_fpn, should_fuse_fpn
from tests.support import build_tiny_detector


@pytest.mark.parametrize(
    "sizes", [[(48, 64), (24, 32), (12, 16)], [(2, 1024), (1, 512)], [(47, 64), (24, 32)]]
)
def test_values_and_gradients_equal_torchvisions(sizes):
    fpn = FeaturePyramidNetwork([2] * len(sizes), 8, LastLevelMaxPool()).double()
    for weight in fpn.parameters():
        torch.nn.init.normal_(weight)
    maps = OrderedDict((str(size), torch.randn(2, 2, *size).double().requires_grad_()) for size in sizes)
    actual, expected = run_fused_fpn(fpn, maps), fpn(maps)
    assert should_fuse_fpn(fpn)
    assert_close(actual, expected)
    grad_outputs, inputs = list(map(torch.randn_like, expected.values())), [*fpn.parameters(), *maps.values()]
    assert_close(
        *(torch.autograd.grad(list(outputs.values()), inputs, grad_outputs) for outputs in (actual, expected))
    )


def test_wide_inputs_and_norm_layers_are_not_fused():
    assert not should_fuse_fpn(FeaturePyramidNetwork([8, 8], 8))
    assert not should_fuse_fpn(FeaturePyramidNetwork([2, 2], 8, norm_layer=torch.nn.BatchNorm2d))


def test_backbone_is_fused_under_autocast():
    backbone, images = (
        build_tiny_detector(stages=(1, 2), fpn_channels=128).backbone,
        torch.randn(1, 3, 256, 256),
    )
    fused = fuse_conv_bn(backbone)
    assert isinstance(fused.root.fpn, FusedFPN)
    with torch.autocast("cpu", torch.bfloat16):
        actual = fused(images)["0"]
    expected = backbone(images)["0"]
    assert (actual - expected).norm() < 0.02 * expected.norm()
