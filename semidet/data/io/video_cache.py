"""A size-bounded disk cache of decoded video frames."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from semidet.data.cache import get_cache_directory, get_file_signature
from semidet.data.dedup.fingerprints import THUMBNAIL_SIZE, make_thumbnail
from semidet.data.io.video import UnreadableVideoError, VideoReader, get_sampling_slot
from semidet.data.records import Records
from semidet.errors import UserError
from semidet.utils.progress import ProgressLogger
from semidet.utils.text import escape_controls

_VERSION = 2
_INDEX_FILE_NAME = "index.json"
_THUMBNAILS_FILE_NAME = "thumbnails"
_PARTIAL_ENTRY_TIMEOUT_SECONDS = 3600  # an incomplete entry that is older than this may be evicted
_JPEG_QUALITY = 92
_MIN_FRAMES_TO_EXTRAPOLATE = 100  # saved frames before the entry's final size is estimated


@dataclass(frozen=True, eq=False)
class Clip:
    """A decoded video. Every frame has a timestamp and a thumbnail, because any frame may be labeled."""

    path: str
    directory: Path
    size: tuple[int, int]
    times: NDArray[np.float64]
    sampled_indices: list[int]  # the frames that are saved as JPEG files
    is_truncated: bool

    @property
    def thumbnails(self) -> NDArray[np.uint8]:
        return np.memmap(
            self.directory / _THUMBNAILS_FILE_NAME,
            np.uint8,
            "r",
            shape=(len(self.times), THUMBNAIL_SIZE, THUMBNAIL_SIZE),
        )

    @property
    def records(self) -> Records:
        paths = [
            str(self.directory / _get_frame_file_name(frame_index)) for frame_index in self.sampled_indices
        ]
        ids = [f"{self.path}#{frame_index}" for frame_index in self.sampled_indices]
        return Records.from_paths(paths, ids=ids, sequence=self.path, times=self.times[self.sampled_indices])


class VideoCache:
    """An LRU cache of at most `gigabytes`. A clip that this instance has returned is never evicted."""

    def __init__(self, fps: float, gigabytes: float) -> None:
        self._fps = fps
        self._gigabytes = gigabytes
        self._root = get_cache_directory() / "videos"
        self._pinned_sizes: dict[Path, int] = {}
        # Memoized, because each new video would otherwise stat every frame of the older ones again.
        self._get_directory_size = cache(_get_directory_size)

    def get_clip(self, path: str) -> Clip:
        """Return the cached clip of the video `path`, decoding it first if necessary.

        Raises:
            UnreadableVideoError: If the video cannot be decoded.
            UserError: If its frames do not fit in the cache or cannot be written.
        """
        try:
            version = f"{_hash_text(path)}-{_hash_text(f'{_VERSION} {get_file_signature(path)}')}"
        except OSError as error:
            raise UnreadableVideoError(f"{path} can't be read ({error.strerror}). Check the path.") from error
        directory = self._root / f"{version}-{self._fps:g}"
        try:
            if (clip := _load_clip(path, directory)) is None:
                for old_directory in self._root.glob(f"{_hash_text(path)}-*"):
                    if old_directory == directory or not old_directory.name.startswith(version):
                        shutil.rmtree(old_directory, ignore_errors=True)
                clip = self._decode_clip(path, directory)
            with suppress(OSError):  # a read-only cache is still usable
                os.utime(directory)
            self._pinned_sizes[directory] = _get_directory_size(directory)
        except OSError as error:
            raise UserError(
                f"The frames of {path} can't be saved in {self._root} ({error.strerror}). "
                "Free disk space there, or set SEMIDET_CACHE to another directory."
            ) from error
        return clip

    def _decode_clip(self, path: str, directory: Path) -> Clip:
        self._root.mkdir(parents=True, exist_ok=True)
        # The directory is renamed only when complete, so an interrupted run leaves no partial entry.
        partial_directory = Path(tempfile.mkdtemp(prefix="partial-", dir=self._root))
        try:
            self._write_frames(VideoReader(path), partial_directory)
            with suppress(OSError):  # another process finished the same video first
                partial_directory.rename(directory)
        finally:
            shutil.rmtree(partial_directory, ignore_errors=True)
        clip = _load_clip(path, directory)
        if clip is None:
            raise OSError(0, "they were deleted immediately")
        return clip

    def _write_frames(self, video: VideoReader, directory: Path) -> None:
        capacity = self._gigabytes * 2**30 - sum(self._pinned_sizes.values())
        evictable = self._list_evictable_entries()
        free_bytes = capacity - sum(size for _, size in evictable)
        times: list[float] = []
        sampled_indices: list[int] = []
        written_bytes = 0
        last_slot = -1
        progress = None
        with (directory / _THUMBNAILS_FILE_NAME).open("wb") as thumbnails:
            for frame_index, (timestamp, image) in enumerate(video.read_frames()):
                progress = progress or ProgressLogger(
                    f"Decoding {escape_controls(video.path)}", video.header_frame_count
                )
                progress.update(frame_index)
                times.append(timestamp)
                written_bytes += thumbnails.write(make_thumbnail(image, order=cv2.COLOR_BGR2GRAY).tobytes())
                if (slot := get_sampling_slot(timestamp, self._fps)) > last_slot:
                    last_slot = slot
                    sampled_indices.append(frame_index)
                    encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1]
                    written_bytes += (directory / _get_frame_file_name(frame_index)).write_bytes(
                        encoded.tobytes()
                    )
                # Extrapolation rejects a video that clearly cannot fit before it fills the cache.
                expected_bytes = (
                    written_bytes * video.header_frame_count / len(times)
                    if len(sampled_indices) > _MIN_FRAMES_TO_EXTRAPOLATE
                    else 0
                )
                if written_bytes > capacity or expected_bytes > 2 * capacity:
                    raise UserError(
                        f"The frames of {video.path} don't fit into video_cache_gb={self._gigabytes:g} at "
                        f"video_fps={self._fps:g}. Raise video_cache_gb, or lower video_fps."
                    )
                while written_bytes > free_bytes and evictable:
                    oldest_directory, size = evictable.pop()
                    shutil.rmtree(oldest_directory, ignore_errors=True)
                    free_bytes += size
        index = {
            "size": image.shape[1::-1],
            "times": times,
            "taken": sampled_indices,
            "cut_off": video.is_truncated,
        }
        (directory / _INDEX_FILE_NAME).write_text(json.dumps(index | {"bytes": written_bytes}))

    def _list_evictable_entries(self) -> list[tuple[Path, int]]:
        """Return (directory, size in bytes) of each evictable entry, the least recently used last."""
        entries = []
        for directory in set(self._root.iterdir()) - set(self._pinned_sizes):
            with suppress(OSError):  # another process has just removed it
                last_use_time = directory.stat().st_mtime
                if (
                    not directory.name.startswith("partial-")
                    or time.time() - last_use_time > _PARTIAL_ENTRY_TIMEOUT_SECONDS
                ):
                    entries.append((last_use_time, directory, self._get_directory_size(directory)))
        return [(directory, size) for _, directory, size in sorted(entries, reverse=True)]


def _load_clip(path: str, directory: Path) -> Clip | None:
    """Return the cached clip, or None if a file is missing, as after a cache cleanup."""
    try:
        index = json.loads((directory / _INDEX_FILE_NAME).read_text())
        is_complete = (
            _get_directory_size(directory) == index["bytes"] + (directory / _INDEX_FILE_NAME).stat().st_size
        )
    except OSError, ValueError:
        return None
    times = np.array(index["times"])
    return (
        Clip(path, directory, tuple(index["size"]), times, index["taken"], index["cut_off"])
        if is_complete
        else None
    )


def _get_directory_size(directory: Path) -> int:
    return sum(file.stat().st_size for file in directory.iterdir())


def _get_frame_file_name(frame_index: int) -> str:
    return f"{frame_index:07d}.jpg"


def _hash_text(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
