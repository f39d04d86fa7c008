"""The enclosing box of a Label Studio region, as fractions of the image's size."""

import math
from collections.abc import Iterator
from typing import Any

from semidet.data.annotations.builder import BoxCorners
from semidet.data.annotations.formats import _values

_PERCENT = 100
_BRUSH_CHANNELS = 4  # RGBA


def parse_region(value: dict[str, Any], size: tuple[float, float], location: str) -> BoxCorners | None:
    """Return the enclosing box of a region's `value`, or None for a keypoint.

    Args:
        value: The region's geometry, in percent of the image's width and height.
        size: The image's width and height, which a rotation and a brush mask require.
        location: The file and task, for error messages.

    Raises:
        UserError: If a coordinate is not a number.
        KeyError, TypeError, ValueError, ArithmeticError: If `value` is malformed or needs an unknown `size`.
    """
    if "rle" in value:
        return _enclose_brush(value["rle"], int(size[0]), int(size[1]))
    if "points" in value:
        points = [(float(x) / _PERCENT, float(y) / _PERCENT) for x, y in value["points"]]
        return _values.get_enclosing_box([x for x, _ in points], [y for _, y in points])
    is_ellipse = "radiusX" in value
    if not is_ellipse and "height" not in value:
        return None
    degrees = _values.parse_number(value.get("rotation") or 0, location, "rotation") % 360
    # Percentages have a different unit on each axis, so a rotation is applied in pixels.
    scales = (size if degrees else (1, 1)) * 2
    keys = ("x", "y", "radiusX", "radiusY") if is_ellipse else ("x", "y", "width", "height")
    # JavaScript writes NaN as null.
    x, y, half_width, half_height = (
        math.nan if value[key] is None else _values.parse_number(value[key], location, key) / _PERCENT * scale
        for key, scale in zip(keys, scales, strict=True)
    )
    if not is_ellipse:
        half_width /= 2
        half_height /= 2
        # A rectangle rotates clockwise about its first corner (x, y); an ellipse about its center.
        cos = math.cos(math.radians(degrees))
        sin = math.sin(math.radians(degrees))
        x += half_width * cos - half_height * sin
        y += half_width * sin + half_height * cos
    unrotated = (x - half_width, y - half_height, x + half_width, y + half_height)
    corners = _values.get_rotated_bounding_box(unrotated, degrees, is_ellipse)
    return [coordinate / scale for coordinate, scale in zip(corners, scales, strict=True)]


def _enclose_brush(rle: list[int], width: int, height: int) -> BoxCorners:
    xs: list[float] = []
    ys: list[float] = []
    for start, stop in _decode_nonzero_runs(rle, width * height * _BRUSH_CHANNELS):
        first_row, first_column = divmod(start // _BRUSH_CHANNELS, width)
        last_row, last_column = divmod((stop - 1) // _BRUSH_CHANNELS, width)
        xs += (first_column / width, (last_column + 1) / width) if first_row == last_row else (0, 1)
        ys += (first_row / height, (last_row + 1) / height)
    return _values.get_enclosing_box(xs, ys)


def _decode_nonzero_runs(rle: list[int], expected_length: int) -> Iterator[tuple[int, int]]:
    """Yield the (start, stop) index ranges of the nonzero values in an `@thi.ng/rle-pack` bit stream."""
    bits = "".join(f"{byte:08b}" for byte in rle)
    position = 0

    def read_bits(bit_count: int) -> int:
        nonlocal position
        position += bit_count
        return int(bits[position - bit_count : position], 2)

    if (length := read_bits(32)) != expected_length:
        raise ValueError(f"the mask has {length} values, not {expected_length}")
    value_bit_count = read_bits(5) + 1
    run_bit_counts = [read_bits(4) + 1 for _ in range(4)]
    index = 0
    while index < length:
        is_repeat = read_bits(1)
        run_length = read_bits(run_bit_counts[read_bits(2)]) + 1
        stride = run_length if is_repeat else 1
        for start in range(index, index + run_length, stride):
            if read_bits(value_bit_count):
                yield start, start + stride
        index += run_length
