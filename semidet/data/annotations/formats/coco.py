"""Reader and writer for COCO JSON: one file for a dataset, or one for each split."""

import json
import logging
import math
import os
import shutil
import tempfile
from collections.abc import Container, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from pycocotools import mask

from semidet.data.annotations import provenance
from semidet.data.annotations.base_writer import AnnotationWriter, convert_to_xywh, iterate_detections
from semidet.data.annotations.builder import AnnotationBuilder, BoxCorners, ImageEntry
from semidet.data.annotations.formats import _values
from semidet.data.annotations.formats._shapes import OUTSIDE_REPAIR, parse_flags
from semidet.data.annotations.split_names import get_split_from_file_name
from semidet.data.io.documents import file_contains, read_json
from semidet.data.io.files import normalize_path
from semidet.errors import UserError
from semidet.structures.detections import Detections
from semidet.structures.records import Classes, ClassMapping
from semidet.utils.file_io import atomic_write
from semidet.utils.text import format_value

logger = logging.getLogger("semidet")

NAME = "COCO"
CLASS_MAPPING_KEY = "class_mapping"  # in `info`: the model's, with which its detections are evaluated

# COCO's own download and Datumaro's export describe the same images for other tasks beside the boxes.
_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")
_OTHER_TASK_KEYS = {"segments_info": "panoptic", "caption": "captions"}
# LVIS: boxes of a class may be missing from an image without that class being absent.
_FEDERATED_KEYS = ("not_exhaustive_category_ids", "neg_category_ids")
_XYXY_MODE = 0  # detectron2's BoxMode.XYXY_ABS
_XYWH_MODE = 1


class _Annotation(NamedTuple):
    image_id: Any
    category_id: Any
    x1: float
    y1: float
    x2: float
    y2: float
    area: float
    crowd: bool
    difficult: bool
    outside: bool


def matches_format(files: list[str]) -> bool:
    return any(file_contains(path, '"images"', '"file_name"') for path in _filter_json_files(files))


def read_annotations(files: list[str], builder: AnnotationBuilder) -> None:
    builder.box_format = "[x, y, width, height] in pixels"
    paths = _select_instance_files(_filter_json_files(files))
    # The train split is read first, because outputs use its category ids.
    splits = {path: builder.get_split(path) or get_split_from_file_name(Path(path).name) for path in paths}
    for path in sorted(paths, key=lambda path: splits[path] in ("val", "test")):
        # Annotations become tuples during parsing, because a million dictionaries would take a gigabyte.
        data = read_json(path, partial(_parse_annotation, path, builder))
        if not isinstance(data, dict) or "images" not in data:
            continue
        if _get_original_path(data, path) in paths:
            builder.metadata_files.add(path)
        else:
            if isinstance(lineages := data.get(provenance.PROVENANCE_KEY), dict):
                builder.provenance.lineages |= lineages
            entry_indices: dict[str, int] = {}
            for image in _get_list(data, "images", dict, path):
                _add_image(image, ImageEntry(path, (), split=splits[path]), entry_indices, builder)
            _add_boxes(data, path, entry_indices, builder)


def _filter_json_files(files: list[str]) -> list[str]:
    return [path for path in files if path.lower().endswith(".json")]


def _select_instance_files(paths: list[str]) -> list[str]:
    names = {Path(path).name for path in paths}
    suffixes = {name.removeprefix("instances_") for name in names if name.startswith("instances_")}
    if not suffixes:
        return paths
    skipped_names = {name for name in names if name.startswith(_OTHER_TASK_PREFIXES)}
    skipped_names |= {f"labels_{suffix}" for suffix in suffixes}
    return [path for path in paths if Path(path).name not in skipped_names]


def _get_original_path(data: dict[str, Any], path: str) -> str | None:
    """Return the file that `data` duplicates, if it is the copy that `CocoWriter` makes for CVAT."""
    info = data.get("info")
    original = info.get("copy_of") if isinstance(info, dict) else None
    return os.path.normpath(Path(path).parent / original) if isinstance(original, str) else None


def _get_list(data: dict[str, Any], key: str, item_type: type, path: str) -> list[Any]:
    items = data.get(key) or []
    if not isinstance(items, list):
        raise UserError(f'{path}: "{key}" is {format_value(items)}. Write a list.')
    for position, item in enumerate(items):
        if not isinstance(item, item_type):
            expected_fields = "an image_id and a category_id" if item_type is _Annotation else "an id"
            raise UserError(
                f"{path}: {key}[{position}] is {format_value(item)}. Write an object with {expected_fields}."
            )
    return items


def _parse_id(item: dict[str, Any], path: str) -> int | str:
    value = item.get("id")
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, int | str):
        raise UserError(
            f"{path}: {format_value(item)} has the id {format_value(value)}. Use an integer or a string."
        )
    return value


def normalize_id(value: object) -> str:
    """Return a canonical string for an id, which scripts write as 7, 7.0 or "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _add_image(
    image: dict[str, Any], entry: ImageEntry, entry_indices: dict[str, int], builder: AnnotationBuilder
) -> None:
    image_id = _parse_id(image, entry.annotation_path)
    name = image.get("file_name")
    location = f"{entry.annotation_path}, image {format_value(image_id)}"
    if not isinstance(name, str) or not name.strip():
        raise UserError(f"{location}: file_name is {format_value(name)}. Give the image's path.")
    for key in filter(image.get, _FEDERATED_KEYS):
        raise UserError(
            f"{location} has {key}, so objects of other classes may be unlabeled (LVIS), which is not "
            f"supported. Keep only the fully labeled classes, and remove {key}."
        )
    size = _values.parse_size(image.get("width"), image.get("height"), location)
    file_names: tuple[str, ...] = (normalize_path(name),)
    # Predictions that were written without their images record the original paths.
    if isinstance(original_path := image.get("original"), str):
        file_names = (original_path, *file_names)
    model_id = image.get(provenance.PROVENANCE_KEY) or ""
    model_id = model_id if isinstance(model_id, str) else provenance.UNKNOWN_MODEL_ID
    entry = entry._replace(file_names=file_names, id=image_id, size=size, model_id=model_id)
    if normalize_id(image_id) not in entry_indices:
        entry_indices[normalize_id(image_id)] = builder.add_image(entry)
    elif (
        other_entry := builder.entries[entry_indices[normalize_id(image_id)]]
    ).file_names == entry.file_names:
        builder.repairs["images listed twice read once"] += 1
    else:
        raise UserError(
            f"{location}: both {other_entry.file_names[0]} and {name} have this id. Use unique image ids."
        )


def _add_boxes(
    data: dict[str, Any], path: str, entry_indices: dict[str, int], builder: AnnotationBuilder
) -> None:
    annotations = _get_list(data, "annotations", _Annotation, path)
    labels = _add_classes(
        data, {normalize_id(annotation.category_id) for annotation in annotations}, path, builder
    )
    for position, annotation in enumerate(annotations):
        image_id, category_id, *corners, area, crowd, difficult, outside = annotation
        entry_index = entry_indices.get(normalize_id(image_id))
        label = labels.get(normalize_id(category_id))
        if entry_index is None or label is None:
            key, value, section = (
                ("image_id", image_id, "images")
                if entry_index is None
                else ("category_id", category_id, "categories")
            )
            raise UserError(
                f"{path}: annotations[{position}] has the {key} {format_value(value)}, "
                f'which "{section}" does not list. Add it there, or remove the annotation.'
            )
        if outside:
            builder.repairs[OUTSIDE_REPAIR] += 1
        else:
            builder.add_box(entry_index, label, corners, area, crowd, difficult)


def _add_classes(
    data: dict[str, Any], used_category_ids: set[str], path: str, builder: AnnotationBuilder
) -> dict[str, int]:
    categories = _get_list(data, "categories", dict, path)
    labels: dict[str, int] = {}
    for category in categories:
        category_id, name = _parse_id(category, path), category.get("name")
        key = normalize_id(category_id)
        if key == "0" and key not in used_category_ids:
            other_categories = (
                other_category for other_category in categories if other_category is not category
            )
            if any(other_category.get("supercategory") == name for other_category in other_categories):
                continue  # Roboflow's parent of all classes
        label = builder.add_class(name, f"{path}, category {format_value(category_id)}", category_id)
        if labels.setdefault(key, label) != label:
            raise UserError(
                f"{path}: two categories have the id {format_value(category_id)}. Use unique category ids."
            )
    if merged_count := len(labels) - len(set(labels.values())):
        builder.repairs["categories merged with another of the same name"] += merged_count
    return labels


def _parse_annotation(path: str, builder: AnnotationBuilder, item: dict[str, Any]) -> Any:
    """A JSON `object_hook` that converts an annotation to an `_Annotation` and passes other objects on."""
    if "image_id" not in item:
        return item
    if "category_id" not in item:
        for key in item.keys() & _OTHER_TASK_KEYS.keys():
            raise UserError(
                f'{path} is a COCO {_OTHER_TASK_KEYS[key]} file: its annotations have "{key}" and no bbox. '
                "Pass the instances_*.json file instead."
            )
        return item
    if item.get("bbox_mode") not in (None, _XYXY_MODE, _XYWH_MODE):
        raise UserError(
            f"{path}: annotation {format_value(item.get('id'))} has the bbox_mode "
            f"{format_value(item['bbox_mode'])}. "
            f"Use {_XYWH_MODE} (x, y, width, height) or {_XYXY_MODE} (two corners), in pixels."
        )
    attributes = item["attributes"] if isinstance(item.get("attributes"), dict) else {}
    try:
        corners = _parse_corners(item, attributes, builder)
        area = float(item.get("area") or math.nan)
    except TypeError, ValueError, KeyError, OverflowError:
        raise UserError(
            f"{path}: annotation {format_value(item.get('id'))} of image {format_value(item['image_id'])} "
            f"has the bbox {format_value(item.get('bbox'))} and the area {format_value(item.get('area'))}. "
            "Give it a bbox of four numbers, or a polygon."
        ) from None
    # CVAT, which gives every annotation attributes.occluded, sets iscrowd on every mask to mean "RLE".
    if "occluded" in attributes and isinstance(item.get("segmentation"), dict) and item.get("iscrowd"):
        builder.repairs["CVAT masks with iscrowd read as single objects"] += 1
        item["iscrowd"] = 0
    flags = parse_flags(item, attributes)
    x1, y1, x2, y2 = corners
    return _Annotation(item["image_id"], item["category_id"], x1, y1, x2, y2, area, *flags)


def _parse_corners(
    item: dict[str, Any], attributes: dict[str, Any], builder: AnnotationBuilder
) -> BoxCorners:
    bbox = item.get("bbox") or []
    segmentation = item.get("segmentation")
    is_xyxy = item.get("bbox_mode") == _XYXY_MODE and any(bbox)
    if segmentation and not any(bbox):
        builder.repairs[_values.POLYGON_REPAIR] += 1
        if isinstance(segmentation, list):
            coordinates = [
                float(value)
                for polygon in segmentation
                for value in (polygon if isinstance(polygon, list) else [polygon])
            ]
            return _values.get_enclosing_box(coordinates[0::2], coordinates[1::2])
        rle = (
            segmentation
            if isinstance(segmentation["counts"], str)
            else mask.frPyObjects(segmentation, *segmentation["size"])
        )
        bbox = mask.toBbox(rle).tolist()
    if bbox == []:
        return [math.nan] * 4
    # JavaScript writes NaN as null.
    x, y, width, height = [math.nan if value is None else float(value) for value in bbox]
    corners = (x, y, width, height) if is_xyxy else (x, y, x + width, y + height)
    # FiftyOne moves CVAT's attributes into the annotation itself.
    if degrees := _values.parse_rotation_attribute(attributes) or _values.parse_rotation_attribute(item):
        builder.repairs[_values.POLYGON_REPAIR] += 1
        return _values.get_rotated_bounding_box(corners, degrees)
    return corners


class CocoWriter(AnnotationWriter):
    """Buffers the image and annotation lists in temporary files until `close`, so memory is constant.

    Args:
        file_name: The single file to write. If None, both `FILE_NAME` and `CVAT_NAME` are written.
        original_paths: The images that are not copied to the output, whose paths the file records.
    """

    FILE_NAME = "annotations.json"
    # CVAT and Datumaro look only for this path, require integer category ids, and treat 0 as "no class".
    CVAT_NAME = "annotations/instances_default.json"

    def __init__(
        self,
        output_directory: Path,
        classes: Classes,
        model_provenance: provenance.ModelProvenance,
        file_name: str | None = None,
        original_paths: Container[str] = (),
    ) -> None:
        super().__init__(output_directory, classes, model_provenance)
        self._file_name = file_name or self.FILE_NAME
        self._box_count = 0
        self._category_ids: dict[str, Sequence[int | str]] = {self._file_name: classes.ids}  # by file name
        if file_name is None:
            self._category_ids[self.CVAT_NAME] = range(1, len(classes) + 1)
        elif 0 in classes.ids:
            logger.info(
                "%s keeps the category id 0, whose boxes CVAT drops. For CVAT, set `out` to a directory.",
                file_name,
            )
        self._original_paths = original_paths
        self._buffers: dict[str, IO[bytes]] = {}

    def _write_header(self) -> None:
        self.output_directory.mkdir(parents=True, exist_ok=True)
        for key in ("images", *self._category_ids):
            self._buffers[key] = tempfile.TemporaryFile(dir=self.output_directory)  # noqa: SIM115

    def _write_image(self, file_name: str, detections: Detections) -> None:
        image_id = self.image_count + 1
        width, height = detections.size
        image: dict[str, Any] = {
            "id": image_id,
            "file_name": file_name,
            "width": width,
            "height": height,
        }
        if self.provenance.model_id:
            image[provenance.PROVENANCE_KEY] = self.provenance.model_id
        if detections.frame is not None:
            image |= {
                "video": Path(detections.source).name,
                "frame": detections.frame,
                "time": detections.time,
            }
        elif detections.source in self._original_paths:
            image["original"] = detections.source
        self._append_item("images", image)
        for class_index, box, score in iterate_detections(detections):
            self._box_count += 1
            bbox = convert_to_xywh(box)
            box_fields = {"bbox": bbox, "area": round(bbox[2] * bbox[3], 6), "iscrowd": 0, "segmentation": []}
            for output_name, category_ids in self._category_ids.items():
                id_fields = {
                    "id": self._box_count,
                    "image_id": image_id,
                    "category_id": category_ids[class_index],
                }
                self._append_item(output_name, id_fields | box_fields | {"score": score})

    def _append_item(self, key: str, item: dict[str, Any]) -> None:
        self._buffers[key].write(b",\n" + json.dumps(item).encode())

    def close(self) -> None:
        if not self._buffers:
            return
        with ExitStack() as stack:
            for buffer in self._buffers.values():
                stack.enter_context(buffer)
            for file_name in self._category_ids:
                self._write_file(file_name)

    def _write_file(self, file_name: str) -> None:
        path = self.output_directory / file_name
        info: dict[str, Any] = (
            {"description": "Model-labelled by semidet"} if self.provenance.model_id else {}
        )
        if self.classes.mapping != ClassMapping():
            info[CLASS_MAPPING_KEY] = asdict(self.classes.mapping)
        if file_name != self._file_name:
            info["copy_of"] = f"../{self._file_name}"  # so that the reader takes each image once
        pairs = zip(self._category_ids[file_name], self.classes.names, strict=True)
        categories = [{"id": class_id, "name": name} for class_id, name in pairs]
        header = {"info": info, "licenses": [], "categories": categories}
        path.parent.mkdir(exist_ok=True)
        with atomic_write(path) as file:
            file.write(json.dumps(header).removesuffix("}").encode())
            for key, buffer in (
                ("images", self._buffers["images"]),
                ("annotations", self._buffers[file_name]),
            ):
                buffer.seek(1)  # skip the leading comma
                file.write(f',\n"{key}": ['.encode())
                shutil.copyfileobj(buffer, file)
                file.write(b"]")
            if self.provenance.model_id:
                lineages = json.dumps({self.provenance.model_id: self.provenance.lineage})
                file.write(f',\n"{provenance.PROVENANCE_KEY}": {lineages}'.encode())
            file.write(b"}\n")
            if path.exists():
                raise UserError(f"{path} was created by another process, and is kept. Choose another `out`.")
