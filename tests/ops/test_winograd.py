import pytest
import torch
from torch import nn
from torch.nn.functional import conv2d
from torch.testing import assert_close
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.detection.retinanet import RetinaNetHead
from torchvision.models.detection.rpn import RPNHead

from semidet.ops import winograd
from semidet.ops.conv_bn_fusion import fuse_conv_bn


@pytest.fixture
def call_shapes(monkeypatch):
    """Select Winograd's algorithm on any CPU and for any map size, and record the shapes of its inputs."""
    shapes = []
    convolve = winograd.winograd_conv2d
    monkeypatch.setattr(winograd, "_HAS_SLOW_CONVOLUTION", True)
    monkeypatch.setattr(winograd, "MIN_LOCATIONS", 1)
    monkeypatch.setattr(
        winograd,
        "winograd_conv2d",
        lambda *arguments: shapes.append(arguments[0].shape) or convolve(*arguments),
    )
    return shapes


def assert_close_relative_to_max(actual, expected, tolerance):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        max_error = tolerance * expected_tensor.abs().max().item()
        assert_close(actual_tensor, expected_tensor, atol=max_error, rtol=0, check_dtype=False)


@pytest.mark.parametrize("seed", range(24))
def test_values_and_gradients_equal_those_of_a_float64_convolution(seed, monkeypatch):
    torch.manual_seed(seed)
    batch_size, in_channels, out_channels, height, width, tiles_per_chunk = torch.randint(
        1, 14, (6,)
    ).tolist()
    monkeypatch.setattr(winograd, "TILES_PER_CHUNK", tiles_per_chunk)
    memory_format = torch.channels_last if seed % 2 else torch.contiguous_format
    inputs = [
        torch.randn(shape).to(memory_format=memory_format).requires_grad_()
        for shape in ((batch_size, in_channels, height, width), (out_channels, in_channels, 3, 3))
    ]
    bias = [torch.randn(out_channels, requires_grad=True)] if seed % 3 else []
    actual = winograd.winograd_conv2d(*inputs, *bias or [None])
    expected = conv2d(*(tensor.double() for tensor in inputs + bias), padding=1)
    grad_output = torch.randn_like(actual)
    assert_close_relative_to_max(
        [actual, *torch.autograd.grad(actual, inputs + bias, grad_output)],
        [expected, *torch.autograd.grad(expected, inputs + bias, grad_output.double())],
        tolerance=2e-5,
    )


def test_backbone_keeps_its_values_and_gradients(call_shapes):
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None).eval()
    images = torch.randn(1, 3, 64, 40)
    outputs = [list(module(images).values()) for module in (fuse_conv_bn(backbone), backbone)]
    assert len(call_shapes) == 13 + 4  # those of stride 1 in the ResNet, and one for each FPN level
    assert_close_relative_to_max(*outputs, tolerance=1e-4)
    parameters = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
    gradients = [
        torch.autograd.grad(sum(level.square().sum() for level in maps), parameters) for maps in outputs
    ]
    assert_close_relative_to_max(*gradients, tolerance=1e-3)


@pytest.mark.parametrize(
    "build_head", [lambda: RPNHead(64, 3), lambda: RetinaNetHead(64, 3, 2), lambda: FCOSHead(64, 1, 2)]
)
def test_dense_heads_keep_their_outputs(build_head, call_shapes):
    head = build_head()
    maps = [torch.randn(2, 64, 9, 6), torch.randn(2, 64, 5, 3)]
    assert_close(fuse_conv_bn(head)(maps), head(maps), atol=1e-4, rtol=1e-4)
    assert {shape[2:] for shape in call_shapes} == {(9, 6), (5, 3)}


def test_autocast_float64_and_hooked_convolutions_run_directly(call_shapes):
    layers = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1))
    features = torch.randn(1, 64, 8, 8)
    with torch.autocast("cpu"):
        assert fuse_conv_bn(layers)(features).dtype == torch.bfloat16
    with layers[0].register_forward_hook(lambda _, __, output: 0 * output):
        assert not fuse_conv_bn(layers)(features).any()
    assert fuse_conv_bn(layers.double())(features.double()).dtype == torch.float64
    assert call_shapes == []


def test_second_order_gradients_equal_torchs():
    features, weight = (torch.randn(shape, requires_grad=True) for shape in ((2, 3, 6, 5), (4, 3, 3, 3)))
    results = []
    for output in (winograd.winograd_conv2d(features, weight, None), conv2d(features, weight, padding=1)):
        gradients = torch.autograd.grad(output.square().sum(), (features, weight), create_graph=True)
        penalty = sum(gradient.square().sum() for gradient in gradients)
        results.append(torch.autograd.grad(penalty, (features, weight)))
    assert_close_relative_to_max(*results, tolerance=1e-4)


def test_parametrized_convolution_runs_directly(call_shapes):
    layers = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv2d(64, 64, 3, padding=1)))
    features = torch.randn(1, 64, 8, 8)
    assert_close(fuse_conv_bn(layers)(features), layers(features))
    assert call_shapes == []
