"""The convolutional and linear stages of a training step trace without graph breaks."""

import pytest
import torch
from torch.testing import assert_close

from semidet.modeling.rpn_head import run_dense_head, run_sparse_head
from semidet.ops.conv_bn_fusion import fuse_conv_bn
from semidet.ops.feature_pyramid import FeaturePyramid
from semidet.ops.linear import run_box_head
from tests.support import build_tiny_detector, compute_named_gradients


@pytest.fixture
def detector():
    return build_tiny_detector().train()


def assert_traces_as_one_graph(detector, function):
    """Compare the outputs and gradients of `function`, which returns tensors, with those of its trace."""
    results = []
    for variant in (torch.compile(function, backend="eager", fullgraph=True), function):
        outputs = variant()
        loss = sum(output.square().mean() for output in outputs)
        results.append((outputs, compute_named_gradients(loss, detector)))
    assert_close(*results)


def test_fused_backbone(detector):
    backbone = fuse_conv_bn(detector.backbone)
    images = torch.randn(2, 3, 32, 32)
    assert backbone.fused_convs
    assert_traces_as_one_graph(detector, lambda: list(backbone(images).values()))


def test_rpn_head(detector):
    maps = {str(side): torch.randn(2, detector.backbone.out_channels, side, side) for side in (8, 4)}
    anchor_indices = torch.randint(80, (2, 5))

    def run_heads():
        pyramid = FeaturePyramid(maps)
        return [
            *run_dense_head(detector.rpn.head, pyramid)[0],
            *run_sparse_head(detector.rpn.head, pyramid, anchor_indices),
        ]

    assert_traces_as_one_graph(detector, run_heads)


def test_box_head(detector):
    heads = detector.roi_heads
    pooled = torch.randn(5, detector.backbone.out_channels, 7, 7)
    assert_traces_as_one_graph(detector, lambda: heads.box_predictor(run_box_head(heads.box_head, pooled)))
