"""The rows of YOLO label files.

A row is a class index, then a box, a box with keypoints, or a polygon, then optionally a score, then
optionally a track id. Nothing in a row says which, so the layout is inferred from all rows of an export.
"""

import math
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from semidet.data.annotations.builder import BoxCorners
from semidet.data.annotations.formats import _values
from semidet.errors import UserError
from semidet.utils.text import format_value

BOX_FORMAT = "class, center x, center y, width and height, as fractions of the image's size"
MAX_NORMALIZED_COORDINATE = 1.5  # boxes may extend slightly beyond their image
MIN_ROWS_TO_INFER_KEYPOINTS = 5
MIN_KEYPOINT_FRACTION_INSIDE_BOX = 0.9
KEYPOINT_BOX_MARGIN = 1.2  # keypoints may lie slightly outside their box

_KEYPOINT_REPAIR = "keypoints after a box ignored"
_SCORE_REPAIR = "scores after a box ignored, and their files marked as model-labelled"
_TRACK_ID_REPAIR = "track ids after a box ignored"


class Row(NamedTuple):
    path: str
    line_number: int
    class_index: int
    values: Sequence[float]
    ends_with_integer: bool  # as written: `1`, not `1.0`

    @property
    def location(self) -> str:
        return f"{self.path}, line {self.line_number}"


class RowLayout(NamedTuple):
    has_keypoints: bool
    has_track_ids: bool


def parse_row(path: str, line_number: int, line: str) -> Row:
    # Normalized values have no thousands separator, so a comma is a decimal separator.
    tokens = line.partition("#")[0].replace(",", ".").split()
    try:
        class_index, *values = map(float, tokens)
    except ValueError:
        class_index = -1.0
        values = []
    if class_index < 0 or not class_index.is_integer() or len(values) < 4:
        raise UserError(
            f"{path}, line {line_number} is {format_value(line)}. "
            f"Write {BOX_FORMAT}, or a class and a polygon."
        )
    return Row(path, line_number, int(class_index), array("d", values), tokens[-1].isdecimal())


def infer_layout(rows: Sequence[Row], has_kpt_shape: bool) -> RowLayout:
    """Return the layout of an export's rows.

    Raises:
        UserError: If the last value of every long row could be a track id or a polygon coordinate.
    """
    long_rows = [row for row in rows if len(row.values) > 5]
    if has_kpt_shape or _have_keypoints(long_rows):
        return RowLayout(has_keypoints=True, has_track_ids=False)
    # With an odd number of values, the last one is no coordinate in any layout.
    even_rows = [row for row in long_rows if len(row.values) % 2 == 0]
    has_track_ids = any(
        row.ends_with_integer and max(row.values[:-1]) <= MAX_NORMALIZED_COORDINATE < row.values[-1]
        for row in even_rows
    )
    if (
        not has_track_ids
        and even_rows
        and all(row.ends_with_integer and row.values[-1] == 1 for row in even_rows)
    ):
        raise UserError(
            f"{even_rows[0].location} ends with 1, like all such rows. That could be a score and track id 1, "
            "or a polygon's last point. Remove the score and track id, or write the coordinate as 1.0."
        )
    return RowLayout(has_keypoints=False, has_track_ids=has_track_ids)


def decode_row(row: Row, layout: RowLayout, repairs: Counter[str]) -> tuple[BoxCorners, bool]:
    """Return the row's normalized box and whether it has a score. Ignored values are counted in `repairs`."""
    values = list(row.values)
    has_score = False
    if layout.has_keypoints and len(values) > 4:
        repairs[_KEYPOINT_REPAIR] += 1
        del values[4:]
    may_have_track_id = layout.has_track_ids or len(values) % 2
    if may_have_track_id and len(values) > 4 and row.ends_with_integer:
        repairs[_TRACK_ID_REPAIR] += 1
        values.pop()
    extra_value = values.pop() if len(values) % 2 else None
    if MAX_NORMALIZED_COORDINATE < max(values) < math.inf:
        raise UserError(
            f"{row.location} has the value {max(values):g}, which looks like pixels. Divide by the image's "
            "width and height. If the rows have keypoints, set kpt_shape in data.yaml."
        )
    if extra_value is not None:
        if not 0 <= extra_value <= 1:
            raise UserError(
                f"{row.location} ends with {extra_value:g}, which is neither a score nor a track id. "
                "If it is an angle, write the four corners of the box. If it belongs to keypoints, set "
                "kpt_shape in data.yaml."
            )
        has_score = extra_value < 1  # converters give hand-drawn boxes the score 1
        repairs[_SCORE_REPAIR] += has_score
    if len(values) > 4:
        repairs[_values.POLYGON_REPAIR] += 1
        return _values.get_enclosing_box(values[0::2], values[1::2]), has_score
    x, y, width, height = values
    return (x - width / 2, y - height / 2, x + width / 2, y + height / 2), has_score


def _have_keypoints(rows: Sequence[Row]) -> bool:
    """Return whether `rows` are boxes with keypoints, though no `kpt_shape` says so."""
    if len({len(row.values) for row in rows}) != 1:
        return False
    table = np.nan_to_num(np.array([row.values for row in rows])).clip(-1e6, 1e6)
    centers = table[:, None, :2]
    half_sizes = KEYPOINT_BOX_MARGIN * table[:, None, 2:4] / 2
    extra_count = table.shape[1] - 4
    visibility = table[:, 6::3]
    if extra_count % 3 == 0 and np.isin(visibility, (0, 1, 2)).all() and (visibility == 2).any():
        return True
    # A polygon's second vertex would be like the others, whereas a box's size is unrelated to its position.
    size_is_inside = (np.abs(table[:, None, 2:4] - centers) <= half_sizes).all(2)
    if len(rows) < MIN_ROWS_TO_INFER_KEYPOINTS or extra_count < 4 or size_is_inside.mean() > 0.5:
        return False
    for stride in (2, 3):
        points = table[:, 4 : 4 + extra_count // stride * stride].reshape(len(rows), -1, stride)[..., :2]
        is_inside = (np.abs(points - centers) <= half_sizes).all(2)[points.any(2)]
        if points.shape[1] > 1 and is_inside.size and is_inside.mean() >= MIN_KEYPOINT_FRACTION_INSIDE_BOX:
            return True
    return False
