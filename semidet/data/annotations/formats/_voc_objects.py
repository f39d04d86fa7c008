"""The `<object>` elements of a Pascal VOC file, with the extensions of other tools.

Coordinates are used as written. The VOC devkit counts pixels from 1, but labelImg, CVAT, FiftyOne and Label
Studio write the same tags from 0, and nothing in a file tells which was meant.
"""

import math
import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from semidet.data.annotations.builder import AnnotationBuilder, BoxCorners
from semidet.data.annotations.formats import _values
from semidet.data.annotations.formats._shapes import Shape, parse_flags
from semidet.errors import UserError

_VERTEX_TAG = re.compile(r"[xy]\d*")


def parse_objects(annotation: Element, path: str, builder: AnnotationBuilder) -> Iterator[Shape]:
    """Yield a shape for each top-level `<object>` of `annotation`, and add its class to `builder`."""
    for position, object_element in enumerate(annotation.findall("object"), 1):
        if not "".join(object_element.itertext()).strip():
            continue
        location = f"{path}, object {position}"
        # FiftyOne writes an attribute as a tag; CVAT and Datumaro write a <name> and a <value>.
        tags = {child.tag: child.text for child in object_element}
        attributes = {
            attribute.findtext("name", "").strip(): attribute.findtext("value")
            for attribute in (
                *object_element.findall("attributes/attribute"),
                *object_element.findall("attribute"),
            )
        }
        if _values.parse_flag(tags.get("deleted")):  # LabelMe's XML
            builder.repairs["objects marked as deleted skipped"] += 1
            continue
        label = builder.add_class(object_element.findtext("name", "").strip(), location)
        degrees = _values.parse_rotation_attribute(tags | attributes)
        yield Shape(
            label, _parse_corners(object_element, degrees, location, builder), parse_flags(tags, attributes)
        )


def _parse_corners(
    object_element: Element, degrees: float, location: str, builder: AnnotationBuilder
) -> BoxCorners:
    boxes = (
        object_element.findall("robndbox")
        or object_element.findall("bndbox")
        or object_element.findall("polygon")
    )
    if not boxes:
        raise UserError(f"{location} has no <bndbox>. Add one, or remove the object.")
    if len(boxes) > 1:
        raise UserError(f"{location} has {len(boxes)} <{boxes[0].tag}> tags. Give each its own <object>.")
    box = boxes[0]

    def parse_numbers(*tags: str) -> list[float]:
        # An empty tag makes the box non-finite, so that it is dropped and counted.
        return [
            _values.parse_number(box.findtext(tag, "").strip() or "nan", location, f"<{tag}>") for tag in tags
        ]

    vertices = [element for element in box.iter() if _VERTEX_TAG.fullmatch(element.tag)]
    corners: BoxCorners
    if box.tag == "robndbox":  # roLabelImg and labelImg2
        x, y, width, height, radians = parse_numbers("cx", "cy", "w", "h", "angle")
        corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        degrees = math.degrees(radians)
    elif box.find("xmin") is None and vertices:
        builder.repairs[_values.POLYGON_REPAIR] += 1
        xs, ys = (
            [
                _values.parse_number(vertex.text, location, f"<{vertex.tag}>")
                for vertex in vertices
                if axis in vertex.tag
            ]
            for axis in "xy"
        )
        return _values.get_enclosing_box(xs, ys)
    else:
        for tag in ("angle", "rotation"):
            if _values.parse_number(box.findtext(tag, "").strip() or 0, location, f"<{tag}>"):
                raise UserError(
                    f"{location}: its <bndbox> has an <{tag}> of unknown unit and pivot. "
                    "Write a <robndbox> with <cx>, <cy>, <w>, <h> and an <angle> in radians."
                )
        corners = parse_numbers("xmin", "ymin", "xmax", "ymax")
    if not degrees:
        return corners
    builder.repairs[_values.POLYGON_REPAIR] += 1
    return _values.get_rotated_bounding_box(corners, degrees)
