"""The resize in exported models. Its source is copied into them, so it may import only torch.

It matches `utils.resize.resize_image`. torchvision's resize does not antialias, so large images would differ
from those in training. Sizes stay tensors, so that a traced graph accepts any image size.
"""

from typing import Any

import torch


def resize_like_training(detector: torch.nn.Module, spec: Any) -> None:
    """In evaluation mode, resize images to the detector's input size before its own transform runs."""

    def resize_inputs(transform: torch.nn.Module, inputs: tuple) -> tuple:
        images = inputs[0] if transform.training else [resize_to_input_size(x, spec) for x in inputs[0]]
        return (images, *inputs[1:])

    detector.get_submodule("transform").register_forward_pre_hook(resize_inputs)


def resize_to_input_size(image: torch.Tensor, spec: Any) -> torch.Tensor:
    """Resize (3, H, W) `image` to the detector's input size."""
    if spec.fixed_size:
        return resize_to_size(image, torch.tensor(spec.fixed_size))
    size = get_image_size(image).float()
    scale = torch.minimum(spec.min_size / size.min(), spec.max_size / size.max())
    return resize_to_size(image, (size * scale).round().clamp(min=1))


def get_image_size(image: torch.Tensor) -> torch.Tensor:
    """Return the (2,) int64 width and height of (3, H, W) `image`, on the CPU."""
    one = torch.ones((), dtype=torch.int64)
    return torch.stack([one * image.shape[2], one * image.shape[1]])


def resize_to_size(image: torch.Tensor, size: torch.Tensor) -> torch.Tensor:
    """Resize (3, H, W) floats from 0 to 1, by area averaging to shrink and bilinearly to enlarge.

    `size` holds the (2,) width and height of the result.
    """
    sides, targets = (values.to(image.device).float() for values in (get_image_size(image), size))
    # Each pass resizes the rows and then transposes, since ONNX runtimes gather along the last axis slowly.
    for side, target in ((sides[1], targets[1]), (sides[0], targets[0])):
        shrunk = torch.minimum(side, target)
        cumulative = torch.cat([torch.zeros_like(image[:, :1]), image.cumsum(1)], 1)
        edges = _interpolate_rows(cumulative, _arange(shrunk + 1) * side / shrunk, side)
        image = (edges[:, 1:] - edges[:, :-1]) * (shrunk / side)
        image = _interpolate_rows(image, (_arange(target) + 0.5) * shrunk / target - 0.5, shrunk - 1)
        image = image.transpose(1, 2).contiguous()
    return (image * 255 + 0.51).floor() / 255  # quantize to 8 bits, rounding half up


def _arange(length: Any) -> torch.Tensor:
    return torch.arange(length.long(), device=length.device).float()


def _interpolate_rows(values: torch.Tensor, coords: torch.Tensor, max_coord: torch.Tensor) -> torch.Tensor:
    """Interpolate (3, H, W) `values` linearly at the (N,) row coordinates."""
    coords = torch.minimum(coords.clamp(min=0), max_coord)
    lower, upper = (values.index_select(1, index.long()) for index in (coords.floor(), coords.ceil()))
    return lower + (upper - lower) * (coords - coords.floor())[:, None]
