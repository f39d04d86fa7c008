"""Parsers for numbers and flags in label files, and the bounding boxes of other shapes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from semidet.data.annotations.builder import BoxCorners
from semidet.errors import UserError
from semidet.utils.text import format_value

POLYGON_REPAIR = "polygons and other shapes read as their enclosing boxes"
NO_AREA_REPAIR = "points and lines skipped"


def parse_number(value: Any, location: str, key: str) -> float:
    try:
        return float(value)
    except TypeError, ValueError, OverflowError:
        raise UserError(f"{location}: {key} is {format_value(value)}. Write a number such as 12.5.") from None


def parse_size(width: Any, height: Any, location: str) -> tuple[float, float]:
    """Return the recorded width and height, with 0 for a missing or empty value."""
    return parse_number(width or 0, location, "the width"), parse_number(height or 0, location, "the height")


def parse_flag(value: object) -> bool:
    return bool(value) and str(value).strip().lower() in ("1", "1.0", "true", "yes")


def parse_rotation_attribute(attributes: Mapping[str, Any]) -> float:
    """Return the custom attribute `rotation` in degrees, or 0 if it is absent or text such as "upright"."""
    try:
        return float(attributes.get("rotation") or 0)
    except TypeError, ValueError, OverflowError:
        return 0.0


def get_enclosing_box(xs: Sequence[float], ys: Sequence[float]) -> BoxCorners:
    """Return the xyxy bounding box of the points, or NaNs if there is none or a coordinate is NaN."""
    if not xs or not ys or math.isnan(sum(xs) + sum(ys)):
        return [math.nan] * 4
    return min(xs), min(ys), max(xs), max(ys)


def get_rotated_bounding_box(corners: BoxCorners, degrees: float, is_ellipse: bool = False) -> BoxCorners:
    """Return the bounding box of a rectangle, or its inscribed ellipse, rotated about its center."""
    x1, y1, x2, y2 = corners
    angle = math.radians(degrees % 360)
    cos = abs(math.cos(angle))
    sin = abs(math.sin(angle))
    radius_x = abs(x2 - x1) / 2
    radius_y = abs(y2 - y1) / 2
    if is_ellipse:
        half_width = math.hypot(radius_x * cos, radius_y * sin)
        half_height = math.hypot(radius_x * sin, radius_y * cos)
    else:
        half_width = radius_x * cos + radius_y * sin
        half_height = radius_x * sin + radius_y * cos
    center_x = (x1 + x2) / 2
    center_y = (y1 + y2) / 2
    return center_x - half_width, center_y - half_height, center_x + half_width, center_y + half_height
