"""Reader and writer for Label Studio JSON: a list of tasks, with regions in percent of the image size."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

from semidet.data.annotations.base_writer import JsonListWriter, iterate_detections
from semidet.data.annotations.builder import AnnotationBuilder, ImageEntry
from semidet.data.annotations.formats import _values
from semidet.data.annotations.formats._label_studio_regions import parse_region
from semidet.data.annotations.formats._label_studio_tasks import (
    MODEL_VERSION_PREFIX,
    Task,
    find_image_paths,
    list_candidate_names,
    list_submitted_annotations,
    parse_tasks,
)
from semidet.data.annotations.formats._shapes import Shape, add_shapes, parse_flags
from semidet.data.annotations.split_names import get_split_from_directory, get_split_from_file_name
from semidet.data.io.documents import find_json_keys, read_json
from semidet.errors import UserError
from semidet.structures.detections import Detections
from semidet.utils.text import format_value

NAME = "Label Studio JSON"

_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "brushlabels", "keypointlabels", "labels")
_GEOMETRY_KEYS = ("x", "y", "width", "height", "radiusX", "radiusY", "rotation", "points", "rle")
_UNSUPPORTED_KEYS = {"sequence": "video track", "imageDataURL": "bitmask", "vertices": "vector"}
_EXPORT_KEYS = ("from_name", "lead_time", "was_cancelled", *_LABEL_KEYS[:-1])
_PREDICTION_KEYS = {"predictions", "model_version", "result"}  # all present even if no task has a region
_CONFIG_FILE_NAME = "label_config.xml"
_COCO_KEYS = ("file_name", "categories")
_MALFORMED_ERRORS = (AttributeError, LookupError, TypeError, ValueError, ArithmeticError)

Result = dict[str, Any]


def matches_format(files: list[str]) -> bool:
    return any(map(_is_export, files))


def _is_export(path: str) -> bool:
    if not path.lower().endswith(".json"):
        return False
    # Converters leave Label Studio's keys in the COCO files that they write.
    return len(find_json_keys(path, _COCO_KEYS)) < len(_COCO_KEYS) and (
        bool(find_json_keys(path, _EXPORT_KEYS)) or find_json_keys(path, _PREDICTION_KEYS) == _PREDICTION_KEYS
    )


def read_annotations(files: list[str], builder: AnnotationBuilder) -> None:
    builder.has_normalized_boxes = True
    builder.box_format = "x, y, width and height in percent of the image's size"
    for path in filter(_is_export, files):
        data = read_json(path)
        location = path
        try:
            tasks = parse_tasks(data if isinstance(data, list) else [data])
            object_names = {result["to_name"] for result in _iterate_regions(tasks) if "to_name" in result}
            for position, task in enumerate(tasks, 1):
                location = f"{path}, task {format_value(position if task.id is None else task.id)}"
                _add_task(task, find_image_paths(task, object_names, location), path, location, builder)
        except UserError:
            raise
        except _MALFORMED_ERRORS as error:
            raise UserError(
                f"{location} is not a Label Studio export of images ({type(error).__name__}: {error}). "
                "Export the project again as JSON."
            ) from error
    builder.add_files_beside_sidecars(_CONFIG_FILE_NAME)


def _iterate_regions(tasks: list[Task]) -> Iterator[Result]:
    for task in tasks:
        for annotation in task.annotations:
            yield from filter(_is_region, annotation.get("result") or ())


def _is_region(result: Result) -> bool:
    """Return whether `result` has geometry, unlike a relation or an image-level choice."""
    return any(key in (result.get("value") or ()) for key in (*_GEOMETRY_KEYS, *_UNSUPPORTED_KEYS))


def _add_task(
    task: Task, image_paths: tuple[str, ...], path: str, location: str, builder: AnnotationBuilder
) -> None:
    annotations = list_submitted_annotations(task)
    if len(annotations) > 1:
        builder.repairs["tasks with several annotations read by the ground truth, or else the newest"] += 1
    regions = list(_iterate_regions([task._replace(annotations=annotations[-1:])]))
    regions_by_image: list[list[Result]] = [[] for _ in image_paths]
    for region in regions:
        if len(image_paths) > 1 and "item_index" not in region:
            raise UserError(
                f"{location} has several images, but a region without item_index. Export as JSON."
            )
        regions_by_image[region.get("item_index") or 0].append(region)
    split = (
        get_split_from_directory(str(task.data.get("split") or task.data.get("subset") or ""))
        or builder.get_split(path)
        or get_split_from_file_name(os.path.basename(path))
    )
    task_id = int(task.id) if isinstance(task.id, float) and task.id.is_integer() else task.id
    image_id = task_id if isinstance(task_id, int | str) and len(image_paths) == 1 else None
    model_id = builder.provenance.parse_model_id(task.model_id, path)
    for image_path, image_regions in zip(image_paths, regions_by_image, strict=True):
        size = _parse_image_size(image_regions, location)
        entry = ImageEntry(path, list_candidate_names(image_path), image_id, size, split, model_id)
        if not annotations:
            builder.repairs["images without a submitted annotation left unlabeled"] += 1
            builder.unannotated_entries.append(entry)
            continue
        add_shapes(builder, builder.add_image(entry), _parse_shapes(image_regions, size, location, builder))


def _parse_image_size(regions: list[Result], location: str) -> tuple[float, float]:
    sizes = (
        _values.parse_size(region.get("original_width"), region.get("original_height"), location)
        for region in regions
    )
    # A region that was saved before its image had loaded records 1 x 1.
    return next((size for size in sizes if min(size) > 1), (0, 0))


def _merge_results(regions: list[Result]) -> list[dict[str, Any]]:
    """Return one value for each region. Each control tag that describes a region repeats its geometry."""
    values: dict[object, dict[str, Any]] = {}
    occurrences: Counter[object] = Counter()
    for region in regions:
        # JSON-MIN has no ids, so equal geometry within one control tag is distinguished by its order.
        identity = repr([region.get("id"), *map(region["value"].get, _GEOMETRY_KEYS)])
        control_key = (identity, region.get("from_name"), region.get("type"))
        occurrences[control_key] += 1
        merged = values.setdefault((identity, occurrences[control_key]), {})
        for key, value in region["value"].items():
            if key == "choices":
                merged[key] = [*merged.get(key, ()), *value]
            else:
                merged[key] = merged.get(key) or value
    return list(values.values())


def _parse_shapes(
    regions: list[Result], size: tuple[float, float], location: str, builder: AnnotationBuilder
) -> Iterator[Shape]:
    for value in _merge_results(regions):
        for key in value.keys() & _UNSUPPORTED_KEYS.keys():
            raise UserError(
                f'{location} has a {_UNSUPPORTED_KEYS[key]} region ("{key}"), which is not supported. '
                "Use rectangles, polygons, ellipses or brushes on images."
            )
        if (value.get("rotation") or "rle" in value) and not all(size):
            raise UserError(
                f"{location} has a rotated or brush region without original_width and original_height. "
                "Add them."
            )
        if (corners := parse_region(value, size, location)) is None:
            builder.repairs[_values.NO_AREA_REPAIR] += 1
            continue
        if value.get("rotation") or "height" not in value:
            builder.repairs[_values.POLYGON_REPAIR] += 1
        class_names = next(filter(None, map(value.get, (*_LABEL_KEYS, "choices"))), None)
        if not isinstance(class_names, list):
            raise UserError(
                f"{location}: the region {format_value(value)} has no list of labels. Label or delete it."
            )
        if len(class_names) > 1:
            builder.repairs["regions with several labels read as one box for each"] += 1
        flags = parse_flags(dict.fromkeys(map(str, value.get("choices", ())), True))._replace(outside=False)
        for class_name in class_names:
            yield Shape(builder.add_class(class_name, location), corners, flags)


_CONFIG_TEMPLATE = """<View>
  <Image name="image" value="$image" zoom="true"/>
  <RectangleLabels name="label" toName="image">
{labels}  </RectangleLabels>
</View>
"""


class LabelStudioWriter(JsonListWriter):
    """Writes tasks whose boxes are predictions, and the labeling config that they refer to."""

    USES_XML = True

    def _write_header(self) -> None:
        self._create_sidecar()
        labels = "".join(f"    <Label value={quoteattr(name)}/>\n" for name in self.classes.names)
        self._create_file(_CONFIG_FILE_NAME, _CONFIG_TEMPLATE.format(labels=labels))
        self._open_list("tasks.json")

    def _write_image(self, file_name: str, detections: Detections) -> None:
        width, height = detections.size
        regions = [
            {
                "id": f"box{index}",
                "type": "rectanglelabels",
                "from_name": "label",
                "to_name": "image",
                "original_width": width,
                "original_height": height,
                "image_rotation": 0,
                "value": {
                    "x": 100 * x1 / width,
                    "y": 100 * y1 / height,
                    "width": 100 * (x2 - x1) / width,
                    "height": 100 * (y2 - y1) / height,
                    "rotation": 0,
                    "rectanglelabels": [self.classes.names[class_index]],
                },
                "score": score,
            }
            for index, (class_index, (x1, y1, x2, y2), score) in enumerate(iterate_detections(detections))
        ]
        # Label Studio resolves `d` against its document root, which is to be the output directory.
        url = f"/data/local-files/?d={self.IMAGE_DIRECTORY}/{quote(file_name)}"
        prediction = {"model_version": MODEL_VERSION_PREFIX + self.provenance.model_id, "result": regions}
        self._append_item({"data": {"image": url}, "predictions": [prediction]})
