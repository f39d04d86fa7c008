"""Access to the original image of a result for `Detections.plot`, without holding one for every result."""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from semidet.data import load_image
from semidet.data.io.files import is_image_path, is_video_path
from semidet.data.io.image_stream import LoadedImage, swap_red_blue
from semidet.data.io.video import VideoReader
from semidet.utils.rgb import IntensityMapping

MAX_CACHED_BYTES = 2**26  # the latest original is kept whatever its size


@dataclass(frozen=True, eq=False)
class OriginalLoader:
    """Returns recent video frames and in-memory images from a cache, and anything else from its file."""

    source: str
    frame: int | None
    intensity: IntensityMapping | None

    @classmethod
    def from_loaded_image(cls, image: LoadedImage) -> Self:
        loader = cls(image.source, image.frame, image.intensity)
        if image.original_bgr is not None:
            _CACHE.add(loader, image.original_bgr)
        return loader

    def __call__(self) -> NDArray[np.uint8] | None:
        """Return the (H, W, 3) RGB original, or None for an in-memory image that has left the cache."""
        if (bgr := _CACHE.images.get(self)) is not None:
            return swap_red_blue(bgr)
        if self.frame is None or not is_video_path(self.source):
            return (
                load_image(self.source, intensity=self.intensity)[0] if is_image_path(self.source) else None
            )
        video = VideoReader(self.source)
        frames = (frame for frame in video.read_frames() if video.decoded_frame_count > self.frame)
        return next((swap_red_blue(frame.image) for frame in frames), None)


class _OriginalCache:
    """A first-in, first-out cache of (H, W, 3) BGR images, bounded by `MAX_CACHED_BYTES`."""

    def __init__(self) -> None:
        self.images: OrderedDict[OriginalLoader, NDArray[np.uint8]] = OrderedDict()
        self._byte_count = 0
        self._lock = threading.Lock()

    def add(self, loader: OriginalLoader, bgr: NDArray[np.uint8]) -> None:
        with self._lock:
            self._byte_count += bgr.nbytes
            while self.images and self._byte_count > MAX_CACHED_BYTES:
                self._byte_count -= self.images.popitem(last=False)[1].nbytes
            self.images[loader] = bgr


# Shared by all predictors, since a result may outlive its predictor.
_CACHE = _OriginalCache()
