"""3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3), which needs a quarter of the multiplications.

oneDNN convolves directly on an AVX2 CPU, where the multiplications dominate a float32 pass. Here each 6 x 6
input tile is transformed to 36 components, each component is multiplied by its own channel matrix, and the
products are transformed to a 4 x 4 output tile (Lavin and Gray, arXiv:1509.09308).
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, pad
from torch.nn.grad import conv2d_input, conv2d_weight

from semidet.ops import dispatch

# Below these sizes, the transforms of the tiles and of the weights cost more than they save.
MIN_CHANNELS = 64
MIN_LOCATIONS = 512
TILES_PER_CHUNK = 1024  # bounds the memory of the intermediate tensors
KERNEL_SIZE = 3
OUTPUT_TILE_SIZE = 4
INPUT_TILE_SIZE = OUTPUT_TILE_SIZE + KERNEL_SIZE - 1
# The interpolation points besides infinity. They round less than the usual 0, 1, -1, 2 and -2.
POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)

# With AVX-512, the direct convolution is twice as fast, whereas the transforms are bound by memory.
_HAS_SLOW_CONVOLUTION = torch.backends.cpu.get_cpu_capability() == "AVX2"


def _build_vandermonde(column_count: int) -> Tensor:
    rows = torch.vander(torch.tensor(POINTS, dtype=torch.float64), column_count, increasing=True)
    return torch.cat([rows, torch.eye(column_count, dtype=torch.float64)[-1:]])


def _expand_to_2d(matrix: Tensor) -> Tensor:
    matrix = matrix.round(decimals=12).contiguous()  # restores the exact zeros of an inverse
    return torch.kron(matrix, matrix).float()


_INPUT_TRANSFORM = _expand_to_2d(_build_vandermonde(INPUT_TILE_SIZE).inverse().T)  # (36, 36)
_WEIGHT_TRANSFORM = _expand_to_2d(_build_vandermonde(KERNEL_SIZE))  # (36, 9)
_OUTPUT_TRANSFORM = _expand_to_2d(_build_vandermonde(OUTPUT_TILE_SIZE).T)  # (16, 36)
# The sparse rows of `_INPUT_TRANSFORM`.
_INPUT_ROW_LENGTHS = _INPUT_TRANSFORM.count_nonzero(1).int()
_INPUT_COLUMNS = _INPUT_TRANSFORM.nonzero()[:, 1]
_INPUT_COEFFICIENTS = _INPUT_TRANSFORM[_INPUT_TRANSFORM != 0]


def supports_winograd(module: nn.Module) -> bool:
    """Return whether `module` is a plain 3 x 3 convolution with enough channels, on this kind of CPU."""
    return (
        _HAS_SLOW_CONVOLUTION
        and type(module) is nn.Conv2d  # A subclass, as from a parametrization, may compute its `weight`.
        and dispatch.is_unmodified_conv(module, KERNEL_SIZE)
        and min(module.in_channels, module.out_channels) >= MIN_CHANNELS
    )


def should_use_winograd(features: Tensor) -> bool:
    """Return whether (B, C, H, W) `features` are large enough, and are convolved in float32 on the CPU."""
    return (
        not torch.compiler.is_compiling()
        and dispatch.is_cpu(features)
        and features.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and features.numel() >= MIN_LOCATIONS * features.shape[1]
    )


class WinogradConv2d(nn.Conv2d):
    """Replaces a `conv` that `supports_winograd` accepts, and shares its parameters."""

    def __init__(self, conv: nn.Conv2d) -> None:
        vars(self).update(vars(conv))

    def _conv_forward(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if should_use_winograd(features):
            return winograd_conv2d(features, weight, bias)
        return super()._conv_forward(features, weight, bias)


def winograd_conv2d(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `conv2d(features, weight, bias, padding=1)` for float32, in the channels-last format."""
    return _WinogradConvolution.apply(features, weight, bias)


class _WinogradConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(features, weight)
        matrices = _transform_weight(weight.permute(1, 2, 3, 0))
        output = _allocate_map(features, len(weight))
        for components, tiles in zip(_transform_input(features), _view_tile_chunks(output), strict=True):
            products = _transform_output(components, matrices).view(tiles.shape)
            torch.add(products, 0 if bias is None else bias, out=tiles)
        return _crop_map(output, features)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        features, weight = ctx.saved_tensors
        grad_bias = grad_output.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        if torch.is_grad_enabled():  # With `create_graph`, the gradients must be differentiable too.
            grad_input = conv2d_input(features.shape, weight, grad_output, padding=1)
            return (
                grad_input,
                conv2d_weight(features, weight.shape, grad_output, padding=1),
                grad_bias,
            )
        # The input gradient is a convolution of `grad_output` with the flipped kernel. The weight gradient
        # follows from the same components, so the forward pass need not keep its own.
        matrices = _transform_weight(weight.permute(0, 2, 3, 1).flip(1, 2))
        grad_matrices = None
        grad_features = _allocate_map(features, features.shape[1])
        for components, tiles, grad_tiles in zip(
            _transform_input(grad_output),
            _view_tile_chunks(_pad_map(features, border=0)),
            _view_tile_chunks(grad_features),
            strict=True,
        ):
            grad_tiles.copy_(_transform_output(components, matrices).view(tiles.shape))
            transformed_tiles = _multiply_each(_OUTPUT_TRANSFORM.T, tiles.flatten(2, 3).flatten(0, 1))
            products = torch.bmm(components.mT, transformed_tiles.transpose(0, 1))
            grad_matrices = products if grad_matrices is None else grad_matrices.add_(products)
        assert grad_matrices is not None
        grad_kernels = _multiply_each(_WEIGHT_TRANSFORM.T.flip(0), grad_matrices.transpose(0, 1))
        return _crop_map(grad_features, features), grad_kernels.mT.reshape_as(weight), grad_bias


def _multiply_each(matrix: Tensor, operands: Tensor) -> Tensor:
    """Return `matrix @ operands` without the transposed copy that `matmul` makes of (N, I, C) `operands`."""
    return torch.bmm(matrix.expand(len(operands), -1, -1), operands)


def _transform_weight(kernels: Tensor) -> Tensor:
    """Return the (36, C_in, C_out) channel matrices of (C_in, 3, 3, C_out) `kernels`."""
    return _multiply_each(_WEIGHT_TRANSFORM, kernels.flatten(1, 2).contiguous()).transpose(0, 1)


def _transform_input(features: Tensor) -> Iterator[Tensor]:
    """Yield the (36, tiles, C) components of the overlapping input tiles, a chunk at a time.

    An embedding bag gathers each tile and applies the sparse transform in one pass over memory.
    """
    padded = _pad_map(features, border=1)
    rows = padded.flatten(0, 2)
    row_indices = torch.arange(len(rows), dtype=torch.int32).view(padded.shape[:3])
    tile_offsets = row_indices[0, :INPUT_TILE_SIZE, :INPUT_TILE_SIZE].flatten()[_INPUT_COLUMNS]
    for origins in _split_into_chunks(row_indices[:, :-2:OUTPUT_TILE_SIZE, :-2:OUTPUT_TILE_SIZE]):
        bag_sizes = _INPUT_ROW_LENGTHS.repeat(origins.numel())
        components = embedding_bag(
            (origins[..., None] + tile_offsets).flatten(),
            rows,
            bag_sizes.cumsum(0, dtype=torch.int32) - bag_sizes,
            mode="sum",
            per_sample_weights=_INPUT_COEFFICIENTS.repeat(origins.numel()),
        )
        yield components.view(origins.numel(), -1, rows.shape[1]).transpose(0, 1)


def _transform_output(components: Tensor, matrices: Tensor) -> Tensor:
    """Return the (tiles, 16, C_out) outputs for (36, tiles, C_in) `components`."""
    return _multiply_each(_OUTPUT_TRANSFORM, torch.bmm(components, matrices).transpose(0, 1))


def _pad_map(features: Tensor, border: int) -> Tensor:
    """Return (B, H, W, C) values, padded with zeros to whole output tiles and then by `border`."""
    bottom, right = (border + -size % OUTPUT_TILE_SIZE for size in features.shape[2:])
    return pad(features.permute(0, 2, 3, 1), (0, 0, border, right, border, bottom)).contiguous()


def _allocate_map(features: Tensor, channel_count: int) -> Tensor:
    """Return an uninitialized (B, H, W, C) map that covers `features` with whole output tiles."""
    height, width = (size + -size % OUTPUT_TILE_SIZE for size in features.shape[2:])
    return features.new_empty(len(features), height, width, channel_count)


def _crop_map(padded: Tensor, features: Tensor) -> Tensor:
    """Return the (B, C, H, W) part of `padded` that has the height and width of `features`."""
    cropped = padded[:, : features.shape[2], : features.shape[3]].contiguous()
    return cropped.permute(0, 3, 1, 2).detach()  # autograd forbids an in-place ReLU on a returned view


def _view_tile_chunks(padded: Tensor) -> tuple[Tensor, ...]:
    """Return (tile rows, tile columns, 4, 4, C) views of the (B, H, W, C) `padded` map."""
    grid = padded.unflatten(2, (-1, OUTPUT_TILE_SIZE)).unflatten(1, (-1, OUTPUT_TILE_SIZE))
    return _split_into_chunks(grid.transpose(2, 3))


def _split_into_chunks(grid: Tensor) -> tuple[Tensor, ...]:
    """Split a (B, tile rows, tile columns, ...) `grid` into nearly equal chunks of whole tile rows."""
    tile_rows = grid.flatten(0, 1)
    return tile_rows.chunk(math.ceil(grid.shape[:3].numel() / TILES_PER_CHUNK))
