"""Write a video, and raise an error where OpenCV would only log a warning."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
from numpy.typing import NDArray

from semidet.data.io.video import UnreadableVideoError, VideoReader, encode_video_path
from semidet.errors import UserError


@contextmanager
def open_video_writer(path: Path, size: tuple[int, int], fps: float) -> Iterator[Callable[[NDArray], None]]:
    """Yield a function that appends a BGR frame of `size`, given as (width, height).

    The codec is VP9, because browsers play it and OpenCV's wheels cannot encode H.264.
    """
    # The encoder's time base cannot represent a frame rate with more decimals.
    writer = cv2.VideoWriter(
        encode_video_path(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"vp09"), round(fps, 2) or 1, size
    )
    if not writer.isOpened():
        raise UserError(f"{path} can't be written at {size[0]} x {size[1]} pixels. Omit `draw`.")
    truncation_error = UserError(
        f"{path} could not be written completely. Free some disk space, or omit `draw`."
    )

    def write_frame(frame: NDArray) -> None:
        if writer.write(frame) is False:
            raise truncation_error

    try:
        yield write_frame
    finally:
        writer.release()
    try:
        next(VideoReader(str(path)).read_frames())  # needs the index, which is written last
    except UnreadableVideoError:
        raise truncation_error from None
