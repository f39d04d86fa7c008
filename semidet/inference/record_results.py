"""Adapts `Records`, whose video frames are files in the video cache, to `PredictionWriter`."""

from dataclasses import replace

from semidet.data import Records
from semidet.data.io.files import get_stem
from semidet.data.io.image_stream import LoadedImage, swap_red_blue
from semidet.structures.detections import Detections
from semidet.structures.records import Record
from semidet.utils.rgb import to_rgb


def list_source_paths(records: Records) -> list[str]:
    """Return the distinct images and videos that `records` come from."""
    return list(dict.fromkeys(record.sequence or record.path for record in records))


def build_writer_result(
    record: Record, image: LoadedImage, detections: Detections
) -> tuple[LoadedImage, Detections]:
    """Name a video frame's `detections` after the video, and attach an in-memory image's original pixels."""
    if record.sequence:
        frame_index = int(get_stem(record.path))
        detections = replace(detections, source=record.sequence, frame=frame_index, time=record.time)
    if record.load_pixels:
        original_rgb = to_rgb(record.load_pixels(), image.intensity or record.intensity)
        image = replace(image, original_bgr=swap_red_blue(original_rgb))
    return image, detections
