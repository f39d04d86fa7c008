import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import MultiScaleRoIAlign

from semidet.ops.feature_pyramid import FeaturePyramid
from semidet.ops.roi_align import _EmbeddingBag, infer_pooler_scales, multiscale_roi_align
from semidet.utils.tensors import pad_rows
from tests.support import make_random_boxes

SHAPES = [(192, 320)] * 3
EDGE_CASE_BOXES = torch.tensor(
    [
        [0, 0, 320, 192],  # the whole image
        [310, 185, 320, 192],  # in a corner
        [-40, -30, 25, 20],  # overhanging
        [300, 100, 700, 500],
        [400, 300, 450, 380],  # outside
        [-90, -90, -20, -20],
        [50, 50, 50, 50],  # no area
        [7.3, 9.1, 7.6, 9.2],  # within one cell
    ]
)


def make_feature_maps():
    sizes = {"0": (48, 80), "1": (24, 40), "2": (12, 20), "pool": (6, 10)}
    return {name: torch.randn(3, 5, *size, requires_grad=True) for name, size in sizes.items()}


def run_roi_align(pooler, maps, boxes):
    valid_mask = pad_rows([torch.ones(len(image_boxes), dtype=torch.bool) for image_boxes in boxes])
    pyramid = FeaturePyramid(maps)
    infer_pooler_scales(pooler, pyramid, SHAPES[0])
    features, (image_indices, box_indices) = multiscale_roi_align(
        pooler, pyramid, pad_rows(boxes), valid_mask, SHAPES
    )
    return features[(image_indices * valid_mask.shape[1] + box_indices).argsort()]


@pytest.mark.usefixtures("methods")
@pytest.mark.parametrize(
    ("names", "size", "samples"),
    [(["0", "1", "2"], 7, 2), (["1"], (3, 5), 1), (["0", "2"], 2, 3), (["0", "1"], 4, 0)],
)
def test_values_and_gradients_equal_torchvision(names, size, samples):
    maps, boxes = make_feature_maps(), [make_random_boxes(30, 320, 192), torch.zeros(0, 4), EDGE_CASE_BOXES]
    actual = run_roi_align(MultiScaleRoIAlign(names, size, samples), maps, boxes)
    expected = MultiScaleRoIAlign(names, size, samples)(maps, boxes, SHAPES)
    assert_close(actual, expected, atol=1e-4, rtol=0)
    grad_output = torch.randn_like(expected)
    actual_grads, expected_grads = (
        torch.autograd.grad(output, list(maps.values()), grad_output, materialize_grads=True)
        for output in (actual, expected)
    )
    assert_close(actual_grads, expected_grads, atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("methods")
def test_empty_boxes_give_empty_features_and_zero_gradient():
    maps = make_feature_maps()
    pooled = run_roi_align(MultiScaleRoIAlign(["0", "1"], 7, 2), maps, [torch.zeros(0, 4)] * 3)
    assert pooled.shape == (0, 5, 7, 7)
    assert not torch.autograd.grad(pooled.sum(), maps["0"])[0].any()


def test_bf16_features_match_within_their_precision():
    maps, boxes = make_feature_maps(), [make_random_boxes(10, 320, 192)] * 3
    pooler = MultiScaleRoIAlign(["0", "1", "2"], 7, 2)
    rounded = run_roi_align(pooler, {name: level.bfloat16() for name, level in maps.items()}, boxes)
    assert_close(rounded.float(), pooler(maps, boxes, SHAPES), atol=0.04, rtol=0)


def test_embedding_bag_has_second_order_gradients():
    table = torch.randn(6, 3, dtype=torch.float64, requires_grad=True)
    rows = torch.randint(6, (4, 2), dtype=torch.int32)
    assert torch.autograd.gradgradcheck(_EmbeddingBag.apply, (table, rows, torch.rand(4, 2)))
