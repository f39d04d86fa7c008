"""Label Studio tasks: their submitted annotations and their image paths."""

import base64
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import parse_qs

from semidet.data.io.files import is_image_path, normalize_path
from semidet.errors import UserError
from semidet.utils.text import format_names, format_value

MODEL_VERSION_PREFIX = "semidet-"  # precedes the model id in the `model_version` of a prediction
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


class Task(NamedTuple):
    id: Any
    data: dict[str, Any]
    annotations: list[dict[str, Any]]  # each with a "result" list, as in the full JSON format
    model_id: str = ""  # set if `annotations` are the predictions that semidet wrote


def parse_tasks(records: list[Any]) -> list[Task]:
    """Return the tasks of a JSON or JSON-MIN export. JSON-MIN repeats a task for each of its annotations."""
    tasks: dict[object, Task] = {}
    for index, record in enumerate(records):
        if isinstance(record.get("task"), dict):  # a target storage holds one annotation in each file
            task = Task(record["task"].get("id"), record["task"]["data"], [record])
        elif isinstance(record.get("data"), dict):
            annotations = record.get("annotations") or record.get("completions") or []
            task = Task(record.get("id"), record["data"], list(annotations))
            if not annotations:
                task = _apply_own_prediction(task, record.get("predictions") or [])
        else:
            task = Task(record.get("id"), record, _expand_min_record(record))
        # Merged exports may use one id for different images.
        key = index if task.id is None else (str(task.id), *_list_image_fields(task.data).items())
        tasks.setdefault(key, task._replace(annotations=[])).annotations.extend(task.annotations)
    return list(tasks.values())


def _apply_own_prediction(task: Task, predictions: list[Any]) -> Task:
    """Return `task` with the last prediction that semidet wrote, if any, as its annotation."""
    for prediction in reversed(predictions):
        # An export may list only the ids of the predictions.
        version = str(prediction.get("model_version")) if isinstance(prediction, dict) else ""
        # Without a model, `suggest` writes no id, and the task is not labeled at all.
        if version.startswith(MODEL_VERSION_PREFIX) and (
            model_id := version.removeprefix(MODEL_VERSION_PREFIX)
        ):
            return task._replace(annotations=[prediction], model_id=model_id)
    return task


def _expand_min_record(record: dict[str, Any]) -> list[dict[str, Any]]:
    results = [
        {**value, "from_name": name, "value": value}
        for name, values in record.items()
        if isinstance(values, list)
        for value in values
        if isinstance(value, dict) and value.keys() & {"original_width", "rectanglelabels", "sequence"}
    ]
    return [record | {"result": results}] if results or record.get("annotation_id") else []


def list_submitted_annotations(task: Task) -> list[dict[str, Any]]:
    """Return the annotations that were neither skipped nor rejected, the ground truth or else newest last."""
    annotations = [
        annotation
        for annotation in task.annotations
        if not (annotation.get("was_cancelled") or annotation.get("skipped"))
        and annotation.get("last_action") != "rejected"
    ]
    return sorted(
        annotations,
        key=lambda annotation: (
            bool(annotation.get("ground_truth")),
            str(annotation.get("updated_at") or annotation.get("created_at") or ""),
        ),
    )


def find_image_paths(task: Task, object_names: set[str], location: str) -> tuple[str, ...]:
    """Return the path of the task's image, or of each image of a `valueList`.

    Args:
        object_names: The `to_name` values of the export's regions, which usually equal a key of `task.data`.

    Raises:
        UserError: If no field of `task.data` names an image, or the regions could be on any of several.
    """
    fields = _list_image_fields(task.data)
    keys = list(fields)
    if len(keys) > 1 and len(object_names) <= 1:
        keys = [key for key in (*object_names, "image") if key in fields][:1] or keys
    if not keys:
        raise UserError(
            f"{location}: its data names no image file: {format_value(task.data)}. "
            "Label Studio's video, text and embedded-image tasks are not supported. Label image files."
        )
    if len(keys) > 1:
        raise UserError(
            f"{location}: its data has several images, {format_names(keys)}. Keep only the labeled one."
        )
    return fields[keys[0]]


def list_candidate_names(path: str) -> tuple[str, ...]:
    """Return `path` and, since Label Studio prefixes each upload with a random id, the name before upload."""
    name = path.rpartition("/")[2]
    return (path, _UPLOAD_PREFIX.sub("", name)) if _UPLOAD_PREFIX.match(name) else (path,)


def _list_image_fields(data: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    fields = {key: tuple(_parse_urls(value)) for key, value in data.items()}
    return {key: paths for key, paths in fields.items() if paths and all(map(is_image_path, paths))}


def _parse_urls(value: object) -> Iterator[str]:
    """Yield the file path in each URL of `value`. Nothing is downloaded."""
    for url in value if isinstance(value, list) else [value]:
        if not isinstance(url, str):
            continue
        path, _, query_text = url.partition("?")
        query = {key: values[0] for key, values in parse_qs(query_text).items()}
        if "fileuri" in query:  # a cloud storage's presigned or proxied link
            path = base64.urlsafe_b64decode(query["fileuri"] + "==").decode()
        elif not is_image_path(path):  # local storage, or an upload kept in a cloud storage
            path = query.get("d") or query.get("filepath") or url
        yield normalize_path(path.rpartition("://")[2])
