"""Decodes any supported image as upright 8-bit RGB."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from semidet.data.io.limits import MAX_IMAGE_BYTES, MAX_PIXELS
from semidet.data.io.tile_cache import load_tile
from semidet.errors import UserError
from semidet.structures.records import Record
from semidet.utils.resize import resize_image
from semidet.utils.rgb import DEFAULT_INTENSITY, IntensityMapping, decode_pil_image, is_high_bit_depth, to_rgb

Size = tuple[int, int]
ResizeRule = Callable[[int, int], Size]

# Pillow supports more formats, but decodes some of them by running external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF", "JPEG2000", "AVIF")

# Pillow's own limit is below the resolution of a phone camera.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


def load_image(
    source: Record | str | Path,
    resize_rule: ResizeRule | None = None,
    intensity: IntensityMapping | None = None,
) -> tuple[NDArray[np.uint8], Size]:
    """Decode an image and apply its EXIF orientation. This function is thread-safe.

    Args:
        source: A file or a record. A tile is read through the tile cache, and counts as the original.
        resize_rule: Maps the original's width and height to those of the result.
        intensity: The mapping for a high-bit-depth image. It defaults to the record's.

    Returns:
        A writable (H, W, 3) RGB array, and the (width, height) of the upright original.

    Raises:
        UserError: If the file is unreadable or exceeds a size limit.
    """
    size = None
    if isinstance(source, Record) and source.tile_origin is not None:
        size = (source.width, source.height)
        tile = replace(source, intensity=intensity or source.intensity)
        whole_image = replace(tile, path=source.tile_origin.source_path, tile_origin=None)
        pixels = load_tile(tile, lambda reduced_size: load_image(whole_image, lambda *_: reduced_size)[0])
        return resize_image(pixels, resize_rule(*size) if resize_rule else size), size
    if isinstance(source, Record) and source.load_pixels is not None:
        decoded = source.load_pixels()
    else:
        with _open_image(source.path if isinstance(source, Record) else os.fspath(source)) as image:
            if image.format in ("JPEG", "MPO") and resize_rule:
                size = _request_reduced_decoding(image, resize_rule)
            decoded = decode_pil_image(image)
    default_intensity = source.intensity if isinstance(source, Record) else DEFAULT_INTENSITY
    pixels = to_rgb(decoded, intensity or default_intensity)
    size = size or (pixels.shape[1], pixels.shape[0])
    return (resize_image(pixels, resize_rule(*size)) if resize_rule else pixels), size


def read_high_bit_depth(record: Record) -> NDArray | None:
    """Return the unmapped values of an image, or None if it has 8 bits."""
    if record.load_pixels is not None:
        pixels = record.load_pixels()
        return None if pixels.dtype == np.uint8 else pixels
    with _open_image(record.path) as image:
        return decode_pil_image(image) if is_high_bit_depth(image) else None


@contextmanager
def _open_image(path: str) -> Iterator[Image.Image]:
    """Enforce the size limits, and turn any error from opening or decoding into a `UserError`."""
    try:
        if (byte_count := Path(path).stat().st_size) > MAX_IMAGE_BYTES:
            raise UserError(
                f"{path} has {byte_count:,} bytes; the limit is {MAX_IMAGE_BYTES:,}. Cut it into tiles."
            )
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise _make_pixel_limit_error(path)
            yield image
    except UserError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise _make_pixel_limit_error(path) from error
    except Exception as error:  # Pillow's decoders report corruption through a dozen exception types.
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"{path} can't be read as an image ({reason}). Replace or remove it.") from error


def _request_reduced_decoding(image: Image.Image, resize_rule: ResizeRule) -> Size:
    """Decode a JPEG at the smallest scale that `resize_rule` allows. Return the upright original's size."""
    is_transposed = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    size = (image.height, image.width) if is_transposed else image.size
    width, height = resize_rule(*size)
    image.draft(None, (height, width) if is_transposed else (width, height))
    return size


def _make_pixel_limit_error(path: str) -> UserError:
    return UserError(f"{path} has too many pixels; the limit is {MAX_PIXELS:,}. Cut it into tiles.")
