"""The `<meta>` of a CVAT XML file: the subset and the frame numbers of each task."""

from collections import Counter
from typing import NamedTuple
from xml.etree.ElementTree import Element

from semidet.data.annotations.formats import _values
from semidet.data.io.limits import MAX_FILES
from semidet.errors import UserError
from semidet.utils.text import format_value


class Task(NamedTuple):
    subset: str  # as the tracks of a project export name it; "" in a task or job export
    frames: range | None  # None if the file doesn't state them
    is_video: bool


def parse_frame_number(text: str | None, location: str, key: str) -> int:
    text = (text or "").strip()
    if not text.isdecimal() or len(text) > 18:
        raise UserError(f"{location}: {key} is {format_value(text)}. Write a non-negative integer.")
    return int(text)


def parse_tasks(meta: Element, path: str) -> list[Task]:
    """Return the tasks of a project export, or the single task or job of any other.

    Raises:
        UserError: If a task is flipped, or its frame range is malformed.
    """
    tasks = []
    location = f"{path}, <meta>"
    is_project = meta.find("project") is not None
    # A project numbers the frames of each subset consecutively, through all of its tasks.
    offsets: Counter[str] = Counter()
    for element in meta.findall("project/tasks/task") + meta.findall("task") + meta.findall("job"):
        if _values.parse_flag(element.findtext("flipped")):
            raise UserError(
                f"{location}: <flipped> is set, so the shapes were drawn on images rotated by 180 degrees. "
                "Rotate the image files likewise, then set <flipped> to False."
            )
        subset = ((element.findtext("subset") or "").strip() or "default") if is_project else ""
        if (frames := _parse_frame_range(element, offsets[subset], location)) is not None:
            offsets[subset] = frames.start + frames.step * len(frames)
        tasks.append(Task(subset, frames, element.findtext("mode") != "annotation"))
    return tasks


def _parse_frame_range(task: Element, offset: int, location: str) -> range | None:
    step_text = (task.findtext("frame_filter") or "").partition("=")[2]
    step = max(1, parse_frame_number(step_text or "1", location, "the step of <frame_filter>"))
    start = parse_frame_number(task.findtext("start_frame") or "0", location, "<start_frame>")
    if task.findtext("stop_frame"):
        stop = parse_frame_number(task.findtext("stop_frame"), location, "<stop_frame>") + 1
    elif task.findtext("size"):
        stop = start + step * parse_frame_number(task.findtext("size"), location, "<size>")
    else:
        return None
    frames = range(offset + start, offset + stop, step)
    if len(frames) > MAX_FILES:
        raise UserError(
            f"{location} states {len(frames):,} frames; the limit is {MAX_FILES:,}. Split the task."
        )
    return frames
