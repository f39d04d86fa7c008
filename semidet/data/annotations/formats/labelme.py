"""Reader and writer for labelme, AnyLabeling and X-AnyLabeling: one JSON file per image."""

import json
import math
from pathlib import Path
from typing import Any

from semidet.data.annotations.base_writer import AnnotationWriter, iterate_detections
from semidet.data.annotations.builder import AnnotationBuilder, BoxCorners, ImageEntry
from semidet.data.annotations.formats import _values
from semidet.data.annotations.formats._shapes import Shape, add_shapes, parse_flags
from semidet.data.annotations.provenance import PROVENANCE_KEY
from semidet.data.io.documents import find_json_keys, read_json
from semidet.data.io.files import get_stem, normalize_path
from semidet.errors import UserError
from semidet.structures.detections import Detections
from semidet.utils.text import format_value

NAME = "labelme"

_WRITTEN_VERSION = "5.0.0"  # the labelme release whose keys the writer uses
_BACKGROUND_LABEL = "_background_"
_POINT_TYPES = ("point", "points", "line", "linestrip")
_BOX_TYPES = ("rectangle", "rotation", "oriented_rectangle", "cuboid")
_SEGMENT_TYPES = ("polygon", "quadrilateral", "circle", "mask")


def matches_format(files: list[str]) -> bool:
    return any(
        path.lower().endswith(".json") and find_json_keys(path, ("shapes", "categories")) == {"shapes"}
        for path in files
    )


def read_annotations(files: list[str], builder: AnnotationBuilder) -> None:
    builder.has_file_per_image = True
    for path in files:
        data = read_json(path) if path.lower().endswith(".json") else None
        if not isinstance(data, dict) or "shapes" not in data:
            continue
        # labelme names the file after its image, so after a renaming it is imagePath that is stale.
        label_file_name = Path(path).name
        recorded_path = normalize_path(str(data.get("imagePath") or ""))
        file_names = (
            (recorded_path, label_file_name)
            if get_stem(recorded_path) == get_stem(label_file_name)
            else (label_file_name, recorded_path)
        )
        size = _values.parse_size(data.get("imageWidth"), data.get("imageHeight"), path)
        model_id = builder.provenance.parse_model_id(data.get(PROVENANCE_KEY), path)
        entry_index = builder.add_image(
            ImageEntry(path, tuple(filter(None, file_names)), size=size, model_id=model_id)
        )
        _add_objects(data["shapes"], entry_index, path, builder)


def _add_objects(items: Any, entry_index: int, path: str, builder: AnnotationBuilder) -> None:
    shapes = []
    for position, item in enumerate(items if isinstance(items, list) else filter(None, [items]), 1):
        location = f"{path}, shape {position}"
        shape_type = (item.get("shape_type") if isinstance(item, dict) else None) or "polygon"
        if shape_type not in _POINT_TYPES + _BOX_TYPES + _SEGMENT_TYPES:
            raise UserError(
                f"{location}: shape_type {format_value(shape_type)} is not supported. "
                "Use a rectangle or a polygon."
            )
        try:
            corners = _parse_corners(item, shape_type, builder)
        except KeyError, TypeError, ValueError, OverflowError:
            raise UserError(f'{location} is {format_value(item)}. Write "points" as [[x, y], ...].') from None
        if corners is None:
            builder.repairs[_values.NO_AREA_REPAIR] += 1
        elif item.get("label") == _BACKGROUND_LABEL:
            builder.repairs[f"{_BACKGROUND_LABEL} shapes skipped"] += 1
        else:
            label = builder.add_class(item.get("label"), location)
            flags = parse_flags(item, item.get("flags"), item.get("attributes"))
            group_id = None if item.get("group_id") in (None, "") else str(item["group_id"])
            shapes.append(Shape(label, corners, flags, group_id, shape_type in _SEGMENT_TYPES))
    add_shapes(builder, entry_index, shapes)


def _parse_corners(item: dict[str, Any], shape_type: str, builder: AnnotationBuilder) -> BoxCorners | None:
    """Return the enclosing box of a shape, or None for a point or a line."""
    if shape_type in _POINT_TYPES:
        return None
    points = [(float(x), float(y)) for x, y in item["points"]]
    if shape_type != "rectangle":
        builder.repairs[_values.POLYGON_REPAIR] += 1
    if shape_type == "circle":
        (x, y), circumference_point = points
        radius = math.dist((x, y), circumference_point)
        return x - radius, y - radius, x + radius, y + radius
    x1, y1, x2, y2 = _values.get_enclosing_box([x for x, _ in points], [y for _, y in points])
    # The points of a mask are the indices of its first and last pixels.
    return (x1, y1, x2 + 1, y2 + 1) if shape_type == "mask" else (x1, y1, x2, y2)


class LabelmeWriter(AnnotationWriter):
    """Writes each JSON file beside its image, where labelme looks for it."""

    def _write_header(self) -> None:
        self._create_sidecar()

    def _write_image(self, file_name: str, detections: Detections) -> None:
        shapes: list[dict[str, Any]] = [
            {
                "label": self.classes.names[class_index],
                "points": [box[:2], box[2:]],
                "group_id": None,
                "shape_type": "rectangle",
                "flags": {},
                "score": score,
            }
            for class_index, box, score in iterate_detections(detections)
        ]
        document: dict[str, Any] = {
            "version": _WRITTEN_VERSION,
            "flags": {},
            "shapes": shapes,
            "imagePath": file_name,
            "imageData": None,
            "imageHeight": detections.size[1],
            "imageWidth": detections.size[0],
            PROVENANCE_KEY: self.provenance.model_id,  # labelme preserves unknown keys when it saves
        }
        self._create_file(f"{self.IMAGE_DIRECTORY}/{get_stem(file_name)}.json", json.dumps(document) + "\n")
