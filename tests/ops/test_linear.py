import pytest
import torch
from torch.testing import assert_close
from torchvision.models.detection.faster_rcnn import TwoMLPHead

from semidet.ops.linear import linear, run_box_head


@pytest.mark.parametrize("count", [0, 1, 37])
@pytest.mark.parametrize("has_bias", [True, False])
def test_values_and_gradients_equal_torchs(count, has_bias):
    inputs, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((count, 19), (5, 19), (5,)))
    actual, expected = (
        function(inputs, weight, bias if has_bias else None)
        for function in (linear, torch.nn.functional.linear)
    )
    assert_close(actual, expected)
    grad_output = torch.randn_like(expected)
    actual_grads, expected_grads = (
        torch.autograd.grad(output, (inputs, weight, bias), grad_output, materialize_grads=True)
        for output in (actual, expected)
    )
    assert_close(actual_grads, expected_grads)


@pytest.mark.parametrize("roi_count", [3, 9])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_box_head_equals_torchvisions_in_either_memory_format(roi_count, memory_format):
    head = TwoMLPHead(4 * 3 * 3, 6)
    pooled = torch.randn(roi_count, 4, 3, 3).to(memory_format=memory_format).requires_grad_()
    actual, expected = (
        (output, torch.autograd.grad(output.square().sum(), (pooled, *head.parameters())))
        for output in (run_box_head(head, pooled), head(pooled))
    )
    assert_close(actual, expected)


def test_second_order_gradients_equal_torchs():
    inputs, weight = (torch.randn(shape, requires_grad=True) for shape in ((7, 19), (5, 19)))
    results = []
    for function in (linear, torch.nn.functional.linear):
        loss = function(inputs, weight, None).square().mean()
        gradients = torch.autograd.grad(loss, (inputs, weight), create_graph=True)
        penalty = sum(gradient.square().sum() for gradient in gradients)
        results.append(torch.autograd.grad(penalty, (inputs, weight)))
    assert_close(*results, atol=1e-4, rtol=1e-4)
