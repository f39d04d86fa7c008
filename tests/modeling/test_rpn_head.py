import pytest
import torch
from torch.testing import assert_close
from torchvision.models.detection.rpn import RPNHead

from semidet.modeling.rpn_head import run_dense_head, run_sparse_head, should_use_sparse_head
from semidet.ops.feature_pyramid import FeaturePyramid
from semidet.utils.tensors import gather_rows


def make_pyramid(*sizes):
    return FeaturePyramid({str(size): torch.randn(2, 6, *size, requires_grad=True) for size in sizes})


@pytest.mark.parametrize("depth", [1, 2])
def test_sparse_head_equals_dense_head_at_every_anchor(depth):
    head, pyramid = RPNHead(6, 3, depth), make_pyramid((7, 5), (4, 3), (1, 1))
    for weight in head.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    dense = [torch.cat(tensor, 1) for tensor in zip(*run_dense_head(head, pyramid), strict=True)]
    index = torch.stack([torch.randperm(dense[0].shape[1]) for _ in range(2)])
    actual, expected = (
        run_sparse_head(head, pyramid, index),
        tuple(gather_rows(tensor, index) for tensor in dense),
    )
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    grad_outputs, inputs = (
        [torch.randn_like(tensor) for tensor in expected],
        [*head.parameters(), *pyramid.maps.values()],
    )
    actual_grads, expected_grads = (
        torch.autograd.grad(outputs, inputs, grad_outputs) for outputs in (actual, expected)
    )
    assert_close(actual_grads, expected_grads, atol=1e-3, rtol=1e-4)


def test_sparse_head_requires_default_layers_and_a_large_map():
    head, large = RPNHead(6, 3), make_pyramid((40, 40))
    assert should_use_sparse_head(head, large, 256)
    assert not should_use_sparse_head(head, make_pyramid((8, 8)), 256)
    head.conv[0][1] = torch.nn.GELU()
    assert not should_use_sparse_head(head, large, 256)
