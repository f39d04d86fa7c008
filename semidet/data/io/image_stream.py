"""Streams images and video frames, resized for a model, in constant memory."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from semidet.data.io.datasets import build_dataset_records, is_image_item
from semidet.data.io.files import is_video_path
from semidet.data.io.images import ResizeRule, Size, load_image
from semidet.data.io.sources import find_files, flatten_sources
from semidet.data.io.video import Frame, UnreadableVideoError, VideoReader
from semidet.data.records import Records
from semidet.errors import UserError
from semidet.structures.records import Record
from semidet.utils.image_input import decode_image
from semidet.utils.prefetch import prefetch_map
from semidet.utils.progress import ProgressLogger, log_progress
from semidet.utils.resize import resize_image
from semidet.utils.rgb import IntensityMapping
from semidet.utils.text import escape_controls, format_count

logger = logging.getLogger("semidet")

SourceItem = str | Record  # a file path, or an in-memory image
_MAX_LOGGED_SKIPS = 10


@dataclass(frozen=True)
class LoadedImage:
    """A decoded image or video frame."""

    source: str  # the path of an image or video, or the name of an in-memory image
    image: NDArray[np.uint8]  # (h, w, 3) RGB at the model's input size
    original_size: Size  # width and height of the upright original
    frame: int | None = None  # zero-based index in its video
    time: float | None = None  # seconds from the start of its video
    fps: float = 0  # the rate at which its video is sampled
    original_bgr: NDArray[np.uint8] | None = None  # (H, W, 3), if requested and `source` is no image file
    intensity: IntensityMapping | None = None  # the mapping with which `source` was decoded

    @classmethod
    def load(
        cls,
        item: SourceItem | os.PathLike[str],
        resize_rule: ResizeRule,
        intensity: IntensityMapping | None = None,
    ) -> LoadedImage:
        source = item if isinstance(item, Record) else os.fspath(item)
        return cls(
            source.path if isinstance(source, Record) else source,
            *load_image(source, resize_rule, intensity),
            intensity=intensity,
        )

    @property
    def nbytes(self) -> int:
        return self.image.nbytes + (0 if self.original_bgr is None else self.original_bgr.nbytes)


def iterate_source_items(sources: Any, raw_floats: bool = False) -> Iterator[SourceItem]:
    """Yield the files and in-memory images of `sources` in order. An iterator is consumed lazily.

    `raw_floats` is passed to `decode_image`.
    """
    for index, source in enumerate(flatten_sources(sources)):
        name = f"image-{index}"
        if isinstance(source, str | os.PathLike):
            yield from find_files(os.fspath(source), "The source")
        elif is_image_item(source):
            # The image is copied immediately, because a camera may reuse the array for its next frame.
            image = decode_image(source[0] if isinstance(source, tuple | list) else source, name, raw_floats)
            yield replace(Records.from_paths([name])[0], load_pixels=image.copy)
        else:
            yield from build_dataset_records(source, name, raw_floats)


@dataclass
class ImageStream:
    """Loads `items` in order with prefetching. Unreadable files are skipped, unless all are unreadable."""

    items: Iterable[SourceItem]
    video_fps: float | None = None  # None samples every frame
    skipped: list[str] = field(default_factory=list)  # the error message of each skipped file
    intensity: IntensityMapping | None = None  # the model's mapping for high-bit-depth images

    def __post_init__(self) -> None:
        if self.video_fps is not None and not 0 < self.video_fps < math.inf:
            raise UserError(f"video_fps is {self.video_fps}. Use a positive number.")

    def load_images(self, resize_rule: ResizeRule, keep_original: bool = False) -> Iterator[LoadedImage]:
        """Yield each image at the size that `resize_rule` returns. `keep_original` sets `original_bgr`."""
        is_empty = True
        for result in prefetch_map(
            _load_or_describe_error,
            self._iterate_loaders(resize_rule, keep_original),
            lambda result: 0 if isinstance(result, str) else result.nbytes,
        ):
            if isinstance(result, str):
                self.skipped.append(result)
            else:
                is_empty = False
                yield result
        if is_empty and self.skipped:
            other_failures = " No other file can be read either." if self.skipped[1:] else ""
            raise UserError(escape_controls(self.skipped[0]) + other_failures)
        log_skipped_files(self.skipped)

    def _iterate_loaders(
        self, resize_rule: ResizeRule, keep_original: bool
    ) -> Iterator[Callable[[], LoadedImage]]:
        for item in log_progress(
            self.items, "Predicting", len(self.items) if isinstance(self.items, Sized) else 0
        ):
            if isinstance(item, Record) or not is_video_path(item):
                yield partial(_load_still_image, item, resize_rule, keep_original, self.intensity)
                continue
            try:
                yield from self._iterate_frame_loaders(VideoReader(item), resize_rule, keep_original)
            except UnreadableVideoError as error:
                self.skipped.append(str(error))

    def _iterate_frame_loaders(
        self, video: VideoReader, resize_rule: ResizeRule, keep_original: bool
    ) -> Iterator[Callable[[], LoadedImage]]:
        name = escape_controls(video.path)
        progress = None
        for frame in video.read_frames(self.video_fps):
            progress = progress or ProgressLogger(f"Predicting on {name}", video.header_frame_count)
            frame_index = video.decoded_frame_count - 1
            progress.update(frame_index)
            sampled_fps = min(video.header_fps, self.video_fps or math.inf)
            yield partial(
                _convert_frame, video.path, frame, frame_index, sampled_fps, resize_rule, keep_original
            )
        if video.is_truncated:
            logger.warning("%s ends early. Only the frames before that point were read.", name)


def log_skipped_files(reasons: list[str]) -> None:
    for reason in reasons[:_MAX_LOGGED_SKIPS]:
        logger.warning("Skipped: %s", escape_controls(reason))
    if len(reasons) > _MAX_LOGGED_SKIPS:
        logger.warning("Skipped %s in total.", format_count(len(reasons), "unreadable file"))


def _load_still_image(
    item: SourceItem, resize_rule: ResizeRule, keep_original: bool, intensity: IntensityMapping | None
) -> LoadedImage:
    if isinstance(item, str) or not keep_original:
        return LoadedImage.load(item, resize_rule, intensity)
    image, size = load_image(item, intensity=intensity)
    return LoadedImage(
        item.path, resize_image(image, resize_rule(*size)), size, original_bgr=swap_red_blue(image)
    )


def _convert_frame(
    video_path: str,
    frame: Frame,
    frame_index: int,
    sampled_fps: float,
    resize_rule: ResizeRule,
    keep_original: bool,
) -> LoadedImage:
    size = (frame.image.shape[1], frame.image.shape[0])
    image = swap_red_blue(resize_image(frame.image, resize_rule(*size)))
    return LoadedImage(
        video_path,
        image,
        size,
        frame_index,
        round(frame.time, 4),
        sampled_fps,
        frame.image if keep_original else None,
    )


def swap_red_blue(image: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2RGB), np.uint8)


def _load_or_describe_error(load: Callable[[], LoadedImage]) -> LoadedImage | str:
    try:
        return load()
    except UserError as error:
        return str(error)
