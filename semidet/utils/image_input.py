"""Validation and decoding of the in-memory images that callers pass."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from semidet.errors import UserError
from semidet.utils.rgb import decode_pil_image


def decode_image(image: Any, name: str, raw_floats: bool = False) -> NDArray:
    """Copy a PIL image, an (H, W, C) array or a (C, H, W) tensor into an array that `to_rgb` accepts.

    Args:
        image: Its floats run from 0 to 1, unless `raw_floats` is set.
        name: Names the image in errors.
        raw_floats: Keep floats as sensor values, except those of a tensor that are all from 0 to 1.

    Raises:
        UserError: If the shape or the range of floats is invalid.
    """
    if isinstance(image, Image.Image):
        return decode_pil_image(image)
    pixels = to_numpy(image)
    is_array = isinstance(image, np.ndarray)
    channels_last = is_array and pixels.shape[-1] in (1, 3, 4)
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4) and not channels_last:
        pixels = pixels.transpose(1, 2, 0)
    if not pixels.size or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise UserError(f"{name} has the shape {tuple(image.shape)}. Use 1, 3 or 4 channels.")
    if pixels.dtype.kind == "f" and not (raw_floats and is_array):
        # Resampling can overshoot [0, 1] slightly.
        if -0.25 <= pixels.min() <= pixels.max() <= 1.25:
            return np.ascontiguousarray(np.rint(pixels.clip(0, 1) * 255), np.uint8)
        if not raw_floats:
            raise UserError(
                f"{name} has values from {pixels.min():.3g} to {pixels.max():.3g}. "
                "Use floats from 0 to 1, or bytes, and leave normalization to the detector."
            )
    return (np.asarray(pixels) if pixels.dtype == np.uint8 else pixels).copy()


def to_numpy(values: Any) -> NDArray[Any]:
    """Convert a tensor on any device, or an array-like. A masked array keeps its mask."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        return (values.float() if values.is_floating_point() else values).numpy()
    return np.asanyarray(values)
