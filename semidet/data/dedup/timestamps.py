"""Localization of labeled images in the videos that they were extracted from."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from semidet.data.cache import load_or_compute
from semidet.data.dedup.detail import has_shared_detail
from semidet.data.dedup.duplicates import MAX_DUPLICATE_DISTANCE, filter_similar_pairs
from semidet.data.dedup.fingerprints import THUMBNAIL_SIZE, FingerprintedImages
from semidet.data.dedup.nearest_neighbors import (
    NeighborPairs,
    Thumbnails,
    apply_dihedral_transform,
    find_nearest_neighbors,
)
from semidet.data.io.video_cache import Clip

_SAME_TONE_ERROR = 3.0  # the difference in mean gray level up to which a still has its frame's tones
_MIN_TONE_MAPPED_STD = 4.0  # in gray levels
_THUMBNAIL_QUANTIZATION_STEP = 2.0  # likewise; the error that a video codec leaves in a thumbnail


class VideoTimestamps(NamedTuple):
    """Rows sorted by time. An image of a static scene has one row for each frame that matches it."""

    image_indices: NDArray[np.int64]
    times: NDArray[np.float64]

    def find_images_near(self, times: NDArray[np.float64], max_seconds: float) -> NDArray[np.int64]:
        """Return for each of `times` the index of an image within `max_seconds` of it, or -1."""
        first_indices = np.searchsorted(self.times, times - max_seconds - 1e-6)
        is_near = np.append(self.times, np.inf)[first_indices] <= times + max_seconds + 1e-6
        return np.where(is_near, np.append(self.image_indices, -1)[first_indices], -1)


def find_video_timestamps(images: FingerprintedImages, clip: Clip) -> VideoTimestamps:
    """Return the times at which `clip` shows any of `images`."""
    # The name of the cache directory changes whenever the video does.
    cache_key = [images.digests, np.array([clip.directory.name])]
    image_indices, frame_indices = load_or_compute(cache_key, lambda: _match_frames(images, clip))
    return VideoTimestamps(image_indices, clip.times[frame_indices])


@dataclass(frozen=True)
class _EqualizedThumbnails:
    """Histogram equalization makes thumbnails invariant to any increasing tone curve."""

    source: Thumbnails

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, indices: Any) -> NDArray[np.uint8]:
        thumbnails = self.source[indices]
        return np.array([cv2.equalizeHist(image) for image in thumbnails], np.uint8).reshape(thumbnails.shape)


def _match_frames(images: FingerprintedImages, clip: Clip) -> NDArray[np.int64]:
    """Return (2, m) image indices and the indices of their matching frames."""
    frames = clip.thumbnails
    sizes = np.broadcast_to(clip.size, (len(frames), 2))
    pairs = filter_similar_pairs(_find_best_frames(images.thumbnails, frames), frames, sizes, images)
    # Tools tone-map an HDR video differently, so a still may differ from its frame by any tone curve.
    brightness = images.thumbnails[pairs.references].mean((1, 2))
    has_same_tone = np.abs(frames[pairs.queries].mean((1, 2)) - brightness) <= _SAME_TONE_ERROR
    unmatched_indices = np.setdiff1d(np.arange(len(images)), pairs.references[has_same_tone])
    unmatched = images.select(unmatched_indices)
    remapped = _find_best_frames(_EqualizedThumbnails(unmatched.thumbnails), _EqualizedThumbnails(frames))
    remapped = remapped.select(_is_tone_mapped(remapped, frames, clip.size, unmatched))
    matches = np.hstack(
        [
            np.stack(pairs[:3]),
            np.stack([remapped.queries, unmatched_indices[remapped.references], remapped.orientations]),
        ]
    )
    is_same = [
        has_shared_detail(
            frames[frame_index],
            apply_dihedral_transform(images.thumbnails[image_index], orientation),
            _THUMBNAIL_QUANTIZATION_STEP,
        )
        for frame_index, image_index, orientation in matches.T
    ]
    return np.unique(matches[:2, np.array(is_same, bool)], axis=1)[::-1]


def _find_best_frames(stills: Thumbnails, frames: Thumbnails) -> NeighborPairs:
    """Pair frames with stills. Only the best matches count, since a scene may look similar at other times."""
    # A search returns few neighbors per query, so both directions are needed to cover all frames and all
    # stills.
    forward = find_nearest_neighbors(frames, stills, MAX_DUPLICATE_DISTANCE)
    backward = find_nearest_neighbors(stills, frames, MAX_DUPLICATE_DISTANCE)
    # Inverting a transposed orientation swaps its two flips.
    inverse_orientations = np.array([0, 1, 2, 3, 4, 6, 5, 7], np.int8)[backward.orientations]
    backward = NeighborPairs(backward.references, backward.queries, inverse_orientations, backward.distances)
    pairs = NeighborPairs(*map(np.concatenate, zip(forward, backward, strict=True)))  # type: ignore[arg-type]
    min_distances = np.full(len(stills), np.inf)
    np.minimum.at(min_distances, pairs.references, pairs.distances)
    return pairs.select(pairs.distances <= 1.25 * min_distances[pairs.references] + 0.001)


def _is_tone_mapped(
    pairs: NeighborPairs, frames: Thumbnails, frame_size: tuple[int, int], stills: FingerprintedImages
) -> NDArray[np.bool_]:
    """Return for each pair whether the frame duplicates the still after histogram matching."""
    pair_count = len(pairs.queries)
    sources, targets = (
        images.reshape(pair_count, THUMBNAIL_SIZE**2)
        for images in (frames[pairs.queries], stills.thumbnails[pairs.references])
    )
    matched = np.empty(sources.shape, np.uint8)
    np.put_along_axis(matched, np.argsort(sources, 1, kind="stable"), np.sort(targets, 1), 1)
    sizes = np.broadcast_to(frame_size, (pair_count, 2))
    similar_pairs = filter_similar_pairs(
        pairs._replace(queries=np.arange(pair_count)),
        matched.reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE),
        sizes,
        stills,
    )
    # Some tone curve maps any flat image to any other.
    has_contrast = np.minimum(sources.std(1), targets.std(1)) >= _MIN_TONE_MAPPED_STD
    return np.isin(np.arange(pair_count), similar_pairs.queries) & has_contrast
