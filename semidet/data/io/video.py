"""Sequential decoding of upright video frames."""

import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from semidet.data.io.limits import MAX_PIXELS
from semidet.data.io.video_hflip import is_mirrored
from semidet.errors import UserError

# FFmpeg would describe each corrupt packet on standard error; callers count corrupt videos instead.
os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")

_MAX_CONSECUTIVE_FAILURES = 300  # failed reads after which the video is considered to have ended
_FALLBACK_FPS = 25.0
_MIN_COMPLETE_FRACTION = 0.95  # of the header's frame count and duration


class Frame(NamedTuple):
    time: float  # seconds from the start
    image: NDArray[np.uint8]  # (H, W, 3) BGR


def get_sampling_slot(time: float, fps: float) -> int:
    """Return the index of the 1 / `fps` interval that contains `time`. Its first frame is sampled."""
    return math.floor(time * fps + 1e-6)


def encode_video_path(path: str | os.PathLike[str]) -> Any:
    """Return `path` as absolute bytes, which OpenCV accepts although its type stubs say `str`.

    OpenCV segfaults on a `str` that is not valid UTF-8, and FFmpeg reads a relative `a:b.mp4` as a URL.
    """
    return os.fsencode(os.path.abspath(path))


class UnreadableVideoError(UserError):
    """No frame of the video can be decoded."""


class VideoReader:
    def __init__(self, path: str) -> None:
        self.path = path
        self.header_frame_count = 0  # known once decoding has begun; a header may be wrong
        self.header_fps = _FALLBACK_FPS
        self.decoded_frame_count = 0  # so far, whether sampled or not
        self._last_timestamp = 0.0

    def read_frames(self, fps: float | None = None) -> Iterator[Frame]:
        """Yield every frame, or `fps` frames per second. It never seeks, which is inexact in many files."""
        log_level = cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
        capture = cv2.VideoCapture(encode_video_path(self.path), cv2.CAP_FFMPEG)
        cv2.utils.logging.setLogLevel(log_level)
        try:
            yield from self._decode_frames(capture, fps)
        finally:
            capture.release()

    @property
    def is_truncated(self) -> bool:
        """Whether both frame count and duration fall short: at a variable rate the count is an estimate."""
        min_frame_count = _MIN_COMPLETE_FRACTION * self.header_frame_count
        return (
            self.decoded_frame_count < min_frame_count - 2
            and self._last_timestamp < min_frame_count / self.header_fps
        )

    def _decode_frames(self, capture: cv2.VideoCapture, fps: float | None) -> Iterator[Frame]:
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        width, height = capture.get(cv2.CAP_PROP_FRAME_WIDTH), capture.get(cv2.CAP_PROP_FRAME_HEIGHT)
        if width * height > MAX_PIXELS:
            raise UserError(
                f"{self.path} has {width:g} x {height:g} pixels; the limit is {MAX_PIXELS:,}. Scale it down."
            )
        self.header_frame_count = int(max(0, capture.get(cv2.CAP_PROP_FRAME_COUNT)))
        if (header_fps := capture.get(cv2.CAP_PROP_FPS)) > 0:
            self.header_fps = header_fps
        # OpenCV rotates by the matrix's first row. A reflection also reverses the stored frame's y axis.
        y_axis = 1 if capture.get(cv2.CAP_PROP_ORIENTATION_META) % 180 else 0
        flip_axis = y_axis if is_mirrored(self.path) else ()
        self.decoded_frame_count = 0
        failure_count = 0
        last_slot = -1
        while failure_count < _MAX_CONSECUTIVE_FAILURES:
            failure_count = 0 if capture.grab() else failure_count + 1
            if failure_count:
                continue
            timestamp = max(0, capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)
            # Raw streams have no timestamps, and concatenated recordings restart theirs.
            if self.decoded_frame_count and timestamp <= self._last_timestamp:
                timestamp = self._last_timestamp + 1 / self.header_fps
            self.decoded_frame_count += 1
            self._last_timestamp = timestamp
            slot = get_sampling_slot(timestamp, fps) if fps else self.decoded_frame_count
            if slot > last_slot and (image := capture.retrieve()[1]) is not None:
                last_slot = slot
                yield Frame(timestamp, np.ascontiguousarray(np.flip(image, flip_axis), np.uint8))
        if last_slot < 0:
            raise UnreadableVideoError(
                f"{self.path} can't be read as a video. If it is truncated, copy it again; "
                "otherwise convert it to H.264."
            )
