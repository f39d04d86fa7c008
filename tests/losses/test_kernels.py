"""The vectorized CPU kernels match the standard operations."""

import math

import pytest
import torch

from semidet.losses._kernels import keep_, log_softmax, max_, softmax


@pytest.mark.parametrize("shape", [(10_000, 7), (2, 5, 80, 80)])
def test_max_matches_torch_on_ties_and_nan(shape):
    values = torch.randint(4, shape).float()
    values[0] = math.nan
    torch.testing.assert_close(max_(values.clone()), tuple(values.max(1)), equal_nan=True, rtol=0, atol=0)


def test_softmax_over_short_rows():
    logits = torch.randn(128, 10)
    torch.testing.assert_close(softmax(logits), logits.softmax(1))
    torch.testing.assert_close(log_softmax(logits), logits.log_softmax(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_keep_matches_torch_where(dtype):
    values = torch.tensor([math.nan, -math.inf, -1.5, 0.1], dtype=dtype).repeat(2, 1).t()
    mask = torch.tensor([[True, False]])
    expected = torch.where(mask, values, 0.0)
    torch.testing.assert_close(keep_(values, mask), expected, equal_nan=True, rtol=0, atol=0)
