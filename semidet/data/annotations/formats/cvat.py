"""Reader and writer for CVAT XML. It reads "for images" and "for video" exports of a job, task or project."""

import os
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple
from xml.etree.ElementTree import Element
from xml.sax.saxutils import escape, quoteattr

from semidet.data.annotations.base_writer import AnnotationWriter, iterate_detections
from semidet.data.annotations.builder import AnnotationBuilder, BoxCorners, ImageEntry
from semidet.data.annotations.formats import _values
from semidet.data.annotations.formats._cvat_meta import Task, parse_frame_number, parse_tasks
from semidet.data.annotations.formats._shapes import Shape, add_shapes, parse_flags
from semidet.data.annotations.provenance import PROVENANCE_KEY
from semidet.data.annotations.split_names import get_split_from_directory, get_split_from_file_name
from semidet.data.io.documents import file_contains, read_xml
from semidet.data.io.files import get_stem, is_image_path, list_files, normalize_path
from semidet.errors import UserError
from semidet.structures.detections import Detections
from semidet.utils.text import format_value

NAME = "CVAT XML"

_POINT_TAGS = ("points", "polyline", "skeleton")
_BOX_TAGS = ("box", "cuboid")
_SEGMENT_TAGS = ("polygon", "ellipse", "mask")
_FRAME_STEM = re.compile(r"frame_(\d{6,})", re.IGNORECASE)


class _TrackedShape(NamedTuple):
    frame: int
    is_keyframe: bool
    shape: Shape


def matches_format(files: list[str]) -> bool:
    return any(map(_is_cvat_file, files))


def read_annotations(files: list[str], builder: AnnotationBuilder) -> None:
    for path in filter(_is_cvat_file, files):
        _FileReader(path, builder).read_file()


def _is_cvat_file(path: str) -> bool:
    return path.lower().endswith(".xml") and file_contains(path, "<annotations>")


class _FileReader:
    def __init__(self, path: str, builder: AnnotationBuilder) -> None:
        self._path = path
        self._builder = builder
        self._split = builder.get_split(path) or get_split_from_file_name(os.path.basename(path))
        self._tasks: list[Task] = []
        # Both are keyed by subset, since each subset of a project numbers its frames from 0.
        self._entry_indices: dict[str, dict[int | None, int]] = defaultdict(dict)
        self._tracks: dict[str, list[list[_TrackedShape]]] = defaultdict(list)

    def read_file(self) -> None:
        for element in read_xml(self._path):
            if element.tag == "label" and element.findtext("type") not in ("tag", *_POINT_TAGS):
                self._add_class(element.findtext("name"), f"{self._path}, <labels>")
            elif element.tag == "meta":
                self._tasks = parse_tasks(element, self._path)
                subset = element.findtext("task/subset") or element.findtext("job/subset") or ""
                self._split = self._split or get_split_from_directory(subset)
            elif element.tag == "image":
                self._read_image(element)
                element.clear()
            elif element.tag == "track":
                self._read_track(element)
                element.clear()
        video_subsets = [] if self._entry_indices else [task.subset for task in self._tasks if task.is_video]
        for subset in dict.fromkeys([*video_subsets, *self._tracks]):
            self._add_tracks(subset)

    def _add_class(self, name: str | None, location: str) -> int:
        return self._builder.add_class(name and name.strip(), location, len(self._builder.class_ids) + 1)

    def _get_subset_directory(self, subset: str) -> str | None:
        directory = os.path.join(os.path.dirname(self._path), "images", subset)
        return directory if subset and os.path.isdir(directory) else None

    def _add_entry(
        self, subset: str, name: str, image_id: int | None, size: tuple[float, float], model_id: str = ""
    ) -> int:
        name = f"{subset}/{name}" if self._get_subset_directory(subset) else name
        entry = ImageEntry(
            self._path, (name,), image_id, size, get_split_from_directory(subset) or self._split, model_id
        )
        self._entry_indices[subset][image_id] = entry_index = self._builder.add_image(entry)
        return entry_index

    def _read_image(self, image: Element) -> None:
        name = normalize_path(image.get("name", ""))
        id_text = image.get("id", "")
        location = f"{self._path}, image {format_value(name or id_text)}"
        if not name:
            raise UserError(f"{location} has no name. Give the image's path.")
        size = _values.parse_size(image.get("width"), image.get("height"), location)
        image_id = int(id_text) if id_text.isdecimal() else None
        model_id = self._builder.provenance.parse_model_id(image.get(PROVENANCE_KEY), self._path)
        entry_index = self._add_entry(image.get("subset", ""), name, image_id, size, model_id)
        shapes = [self._parse_shape(element, element, location) for element in image]
        add_shapes(self._builder, entry_index, filter(None, shapes))

    def _read_track(self, track: Element) -> None:
        location = f"{self._path}, track {format_value(track.get('id'))}"
        tracked_shapes = [
            _TrackedShape(
                parse_frame_number(element.get("frame"), location, "the frame"),
                _values.parse_flag(element.get("keyframe")),
                shape,
            )
            for element in track
            if (shape := self._parse_shape(element, track, location))
        ]
        tracked_shapes.sort(key=lambda tracked: tracked.frame)
        self._tracks[track.get("subset", "")].append(tracked_shapes)

    def _parse_shape(self, element: Element, parent: Element, location: str) -> Shape | None:
        """Return the shape, or None if it has no area. `parent` has the label: the track, or `element`."""
        if element.tag in ("tag", "attribute"):
            return None
        if element.tag in _POINT_TAGS:
            self._builder.repairs[_values.NO_AREA_REPAIR] += 1
            return None
        attributes = {
            attribute.get("name", ""): attribute.text
            for attribute in (*parent.findall("attribute"), *element.findall("attribute"))
        }
        # FiftyOne and Datumaro write the rotation as a custom attribute.
        rotation = element.get("rotation") or _values.parse_rotation_attribute(attributes)
        corners = _parse_corners(
            element, _values.parse_number(rotation, location, "the rotation"), location, self._builder
        )
        group_id = None if parent.get("group_id", "") in ("", "0") else parent.get("group_id")
        label = self._add_class(parent.get("label"), location)
        # A custom attribute that is called "outside" is not CVAT's own marker.
        flags = parse_flags(attributes)._replace(outside=_values.parse_flag(element.get("outside")))
        return Shape(label, corners, flags, group_id, element.tag in _SEGMENT_TAGS)

    def _add_tracks(self, subset: str) -> None:
        entry_indices = self._entry_indices[subset]
        tracks = self._tracks[subset]
        labeled_frames = {
            tracked.frame for track in tracks for tracked in track if not tracked.shape.flags.outside
        }
        listed_frames = {frame for frame in entry_indices if frame is not None}
        frames = sorted(labeled_frames | (listed_frames or self._find_frames(subset)))
        shapes_by_frame: dict[int, list[Shape]] = {frame: [] for frame in frames}
        for track in tracks:
            interpolated = _interpolate_keyframes(track, frames)
            self._builder.repairs["boxes interpolated between keyframes"] += len(interpolated)
            for frame, _, shape in track + interpolated:
                if not shape.flags.outside:
                    shapes_by_frame[frame].append(shape)
        for frame, shapes in shapes_by_frame.items():
            if frame not in entry_indices:
                self._add_entry(subset, f"frame_{frame:06d}", frame, (0, 0))
            add_shapes(self._builder, entry_indices[frame], shapes)

    def _find_frames(self, subset: str) -> set[int]:
        """Return the numbers of all frames that the annotator was given, with or without objects."""
        directory = self._get_subset_directory(subset) or os.path.dirname(self._path)
        matches = (
            _FRAME_STEM.fullmatch(get_stem(path))
            for path in list_files(directory, skip_unreadable=True)
            if is_image_path(path)
        )
        exported_frames = {int(match[1]) for match in matches if match}
        tasks = [task for task in self._tasks if task.subset in (subset, "")]
        if not tasks or any(task.frames is None for task in tasks):
            return exported_frames
        if any(not task.is_video and not exported_frames.issuperset(task.frames or ()) for task in tasks):
            raise UserError(
                f'{self._path} is a task of images (<mode> is annotation) exported as "CVAT for video", '
                'which omits their names. Export it as "CVAT for images".'
            )
        frames = {frame for task in tasks for frame in task.frames or ()}
        # <meta> doesn't list deleted frames, but the export has no image for them.
        return (frames & exported_frames) or frames


def _interpolate_keyframes(track: list[_TrackedShape], frames: list[int]) -> list[_TrackedShape]:
    """Return the boxes for those of the sorted `frames` that `track` omits between two keyframes."""
    interpolated = []
    for start, end in pairwise(track):
        if start.is_keyframe and end.is_keyframe and not start.shape.flags.outside:
            for frame in frames[bisect_right(frames, start.frame) : bisect_left(frames, end.frame)]:
                weight = (frame - start.frame) / (end.frame - start.frame)
                pairs = zip(start.shape.corners, end.shape.corners, strict=True)
                corners = [first + weight * (last - first) for first, last in pairs]
                interpolated.append(_TrackedShape(frame, False, start.shape._replace(corners=corners)))
    return interpolated


def _parse_corners(shape: Element, degrees: float, location: str, builder: AnnotationBuilder) -> BoxCorners:
    def parse_numbers(*keys: str) -> list[float]:
        return [_values.parse_number(shape.get(key), location, f"{key} of a <{shape.tag}>") for key in keys]

    if shape.tag not in _BOX_TAGS + _SEGMENT_TAGS:
        raise UserError(f"{location}: <{shape.tag}> is not a supported shape. Redraw it as a box or polygon.")
    if (shape.tag != "box" or degrees) and not _values.parse_flag(shape.get("outside")):
        builder.repairs[_values.POLYGON_REPAIR] += 1
    if shape.tag == "box":
        corners = parse_numbers("xtl", "ytl", "xbr", "ybr")
        return _values.get_rotated_bounding_box(corners, degrees) if degrees else corners
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = parse_numbers("cx", "cy", "rx", "ry")
        unrotated = (x - radius_x, y - radius_y, x + radius_x, y + radius_y)
        return _values.get_rotated_bounding_box(unrotated, degrees, is_ellipse=True)
    if shape.tag == "mask":
        x, y, width, height = parse_numbers("left", "top", "width", "height")
        return x, y, x + width, y + height
    if shape.tag == "cuboid":
        points = [
            _values.parse_number(value, location, key)
            for key, value in shape.items()
            if key[:2] in ("xt", "yt", "xb", "yb")
        ]
    else:
        texts = shape.get("points", "").replace(";", ",").split(",")
        points = [_values.parse_number(text, location, f"a point of a <{shape.tag}>") for text in texts]
    return _values.get_enclosing_box(points[0::2], points[1::2])


_HEADER_TEMPLATE = """<?xml version="1.0" encoding="utf-8"?>
<annotations>
  <version>1.1</version>
  <meta>
    <task>
      <mode>annotation</mode>
      <labels>
{labels}      </labels>
    </task>
  </meta>
"""
_LABEL_TEMPLATE = """        <label>
          <name>{name}</name>
          <type>rectangle</type>
          <attributes><attribute><name>score</name><input_type>text</input_type></attribute></attributes>
        </label>
"""
_IMAGE_TEMPLATE = """  <image id="{index}" name={name} width="{0}" height="{1}" {key}="{model_id}">
{boxes}  </image>
"""
_BOX_TEMPLATE = """    <box label={name} source="auto" occluded="0" xtl="{0}" ytl="{1}" xbr="{2}" ybr="{3}">
      <attribute name="score">{score}</attribute>
    </box>
"""


class CvatWriter(AnnotationWriter):
    """Writes "CVAT for images 1.1"."""

    USES_XML = True

    def _write_header(self) -> None:
        self._create_sidecar()
        labels = "".join(_LABEL_TEMPLATE.format(name=escape(name)) for name in self.classes.names)
        path = self._create_file("annotations.xml", _HEADER_TEMPLATE.format(labels=labels))
        self._stream = self._open_stream(path, "</annotations>\n")

    def _write_image(self, file_name: str, detections: Detections) -> None:
        boxes = "".join(
            _BOX_TEMPLATE.format(*box, name=quoteattr(self.classes.names[class_index]), score=score)
            for class_index, box, score in iterate_detections(detections)
        )
        self._stream.write(
            _IMAGE_TEMPLATE.format(
                *detections.size,
                index=self.image_count,
                name=quoteattr(file_name),
                key=PROVENANCE_KEY,
                model_id=self.provenance.model_id,
                boxes=boxes,
            )
        )
