"""Converts shapes to boxes according to their flags (crowd, difficult, outside) and groups."""

from collections.abc import Iterable
from typing import NamedTuple

from semidet.data.annotations.builder import AnnotationBuilder, BoxCorners
from semidet.data.annotations.formats import _values

OUTSIDE_REPAIR = "shapes marked as outside their image skipped"

_CROWD_KEYS = frozenset(("iscrowd", "is_crowd", "isgroupof"))
_DIFFICULT_KEYS = frozenset(("difficult", "ignore", "ignored"))
_FLAG_KEYS = _CROWD_KEYS | _DIFFICULT_KEYS | {"outside"}


class Flags(NamedTuple):
    crowd: bool = False
    difficult: bool = False
    outside: bool = False  # the marker that ends a track, not an object


class Shape(NamedTuple):
    label: int  # from `AnnotationBuilder.add_class`
    corners: BoxCorners
    flags: Flags
    group_id: str | None = None
    is_segment: bool = False  # a polygon or mask, which may cover only part of its object


def parse_flags(*attribute_maps: object) -> Flags:
    """Return the flags that any of `attribute_maps` sets. Non-dictionary arguments are ignored.

    Converters such as Datumaro and FiftyOne carry one format's flags into every other as custom attributes,
    so all readers accept the same keys.
    """
    keys = {
        key.lower()
        for attributes in attribute_maps
        if isinstance(attributes, dict)
        for key, value in attributes.items()
        if value and key.lower() in _FLAG_KEYS and _values.parse_flag(value)
    }
    return Flags(bool(keys & _CROWD_KEYS), bool(keys & _DIFFICULT_KEYS), "outside" in keys)


def add_shapes(builder: AnnotationBuilder, entry_index: int, shapes: Iterable[Shape]) -> None:
    """Add one box for each object among the `shapes` of one image.

    Shapes with the same label and group id are one object if any of them is a segment. A group of boxes
    alone is not merged, since each box already states the extent of a whole object.
    """
    groups: dict[object, list[Shape]] = {}
    for index, shape in enumerate(shapes):
        if shape.flags.outside:
            builder.repairs[OUTSIDE_REPAIR] += 1
        else:
            key = index if shape.group_id is None else (shape.label, shape.group_id)
            groups.setdefault(key, []).append(shape)
    for group in groups.values():
        if len(group) > 1 and any(shape.is_segment for shape in group):
            builder.repairs["groups of shapes merged into one object"] += 1
            group = [_merge_shapes(group)]
        for label, corners, flags, *_ in group:
            builder.add_box(entry_index, label, corners, crowd=flags.crowd, difficult=flags.difficult)


def _merge_shapes(shapes: list[Shape]) -> Shape:
    coordinates = [value for shape in shapes for value in shape.corners]
    flags = Flags(*map(any, zip(*(shape.flags for shape in shapes), strict=True)))
    return Shape(shapes[0].label, _values.get_enclosing_box(coordinates[0::2], coordinates[1::2]), flags)
