"""Near-duplicate verification: whether two files are encodings of one image.

Resizing and compression add small errors everywhere, mostly along edges. Another frame of a fixed camera has
no error in most cells and a large error at an object. The test therefore bounds the maximum error instead of
the mean: first on thumbnails, then at a higher resolution for small objects. Fixed tolerances would accept
any two low-contrast images, so the images must also share their band-passed detail.
"""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from semidet.data.dedup.detail import (
    MAX_GAIN,
    MIN_GAIN,
    has_local_change,
    has_same_detail,
    is_plausible_brightness,
    read_quantization_step,
)
from semidet.data.dedup.fingerprints import THUMBNAIL_SIZE, FingerprintedImages
from semidet.data.dedup.nearest_neighbors import (
    NeighborPairs,
    Thumbnails,
    apply_dihedral_transform,
    find_nearest_neighbors,
)
from semidet.data.io.images import Size, load_image
from semidet.utils.prefetch import prefetch_map
from semidet.utils.progress import log_progress
from semidet.utils.resize import resize_image

MAX_DUPLICATE_DISTANCE = 0.45
_MAX_REORIENTED_DISTANCE = 0.1  # for a flipped or rotated match without texture
_MAX_VERIFICATION_SIDE = 960  # in pixels
_VERIFICATION_CELL_SIZE = 3
_PAIRS_PER_BATCH = 256
_BASE_TOLERANCE = 4.0  # in gray levels
_SINGLE_PIXEL_TOLERANCE = 24.0  # divided by the cell size
_CONTRAST_FACTOR = np.float32(0.3)
# Coarse compression raises the mean error, and the tolerance rises in proportion, up to a limit.
_MEAN_ERROR_FACTOR = 7.0
_MAX_NOISE_TOLERANCE = 28.0
_CHROMA_TOLERANCE = 24.0
_CHROMA_TOLERANCE_SCALE = 2.0  # compression is coarser in chroma than in luma


def find_duplicates(images: FingerprintedImages, references: FingerprintedImages) -> NDArray[np.int64]:
    """Return for each image the index of a reference that it duplicates, or -1."""
    index_by_digest = {digest.tobytes(): index for index, digest in enumerate(references.digests)}
    matches = np.array([index_by_digest.get(digest.tobytes(), -1) for digest in images.digests], np.int64)
    unmatched_indices = np.flatnonzero(matches < 0)
    unmatched = images.select(unmatched_indices)
    pairs = verify_duplicate_pairs(
        find_nearest_neighbors(unmatched.thumbnails, references.thumbnails, MAX_DUPLICATE_DISTANCE),
        unmatched,
        references,
    )
    matches[unmatched_indices[pairs.queries]] = pairs.references
    return matches


def verify_duplicate_pairs(
    pairs: NeighborPairs, images: FingerprintedImages, references: FingerprintedImages
) -> NeighborPairs:
    """Return for each query in `pairs` its nearest pair that passes pixel-level verification, if any."""
    pairs = pairs.select(pairs.distances < MAX_DUPLICATE_DISTANCE)
    pairs = filter_similar_pairs(pairs, images.thumbnails, images.records.sizes, references)
    # Pairs that are much farther than a query's nearest pair would fail too, so they are not decoded.
    nearest_indices = np.searchsorted(pairs.queries, pairs.queries)
    pairs = pairs.select(pairs.distances <= 1.5 * pairs.distances[nearest_indices] + 0.002)
    load_reference = lru_cache(512)(partial(_load_planes, references))

    def find_first_duplicate(pair_indices: NDArray[np.int64]) -> int:
        """Return the first of one query's `pair_indices` that is a duplicate, or -1."""
        load_query = cache(partial(_load_planes, images))
        for pair_index in pair_indices.tolist():
            query, reference, orientation = (int(column[pair_index]) for column in pairs[:3])
            axis_order = -1 if orientation & 4 else 1
            query_size = images.records.sizes[query]
            reference_size = references.records.sizes[reference][::axis_order]
            size = np.minimum(query_size, reference_size)
            width, height = (
                np.maximum(size * min(1, _MAX_VERIFICATION_SIDE / size.max()), _VERIFICATION_CELL_SIZE)
                .astype(int)
                .tolist()
            )
            reference_planes = load_reference(reference, (width, height)[::axis_order])
            if _is_duplicate(
                load_query(query, (width, height)),
                reference_planes.transform(partial(apply_dihedral_transform, orientation=orientation)),
                is_resized=not np.array_equal(query_size, reference_size),
            ):
                return pair_index
        return -1

    # With a fixed camera, nearly every frame reaches this stage.
    pairs_by_query = np.split(np.arange(len(pairs.queries)), 1 + np.flatnonzero(np.diff(pairs.queries)))
    duplicate_indices = np.fromiter(
        log_progress(
            prefetch_map(find_first_duplicate, pairs_by_query),
            "Comparing similar images",
            len(pairs_by_query),
        ),
        int,
    )
    return pairs.select(duplicate_indices[duplicate_indices >= 0])


def filter_similar_pairs(
    pairs: NeighborPairs, thumbnails: Thumbnails, sizes: NDArray[np.int64], references: FingerprintedImages
) -> NeighborPairs:
    """Return the pairs whose thumbnails are within the duplicate tolerance in every cell.

    Args:
        pairs: Candidates whose queries index `thumbnails` and `sizes`.
        thumbnails: The queries' thumbnails.
        sizes: (n, 2) original width and height of each query.
        references: The images that `pairs.references` indexes.
    """
    is_match = np.zeros(len(pairs.queries), bool)
    for orientation in range(8):
        pair_indices = np.flatnonzero(pairs.orientations == orientation)
        for start in range(0, len(pair_indices), _PAIRS_PER_BATCH):
            batch = pairs.select(pair_indices[start : start + _PAIRS_PER_BATCH])
            first = thumbnails[batch.queries]
            second = apply_dihedral_transform(references.thumbnails[batch.references], orientation)
            pixel_counts = np.minimum(
                sizes[batch.queries].prod(1), references.records.sizes[batch.references].prod(1)
            )
            cell_sizes = np.sqrt(pixel_counts, dtype=np.float32)[:, None, None] / THUMBNAIL_SIZE
            contrast = np.minimum(_compute_local_contrast(first), _compute_local_contrast(second))
            # On a uniform background, a similar object often lies at the mirrored position by chance.
            is_distinctive = (
                (orientation == 0)
                | (batch.distances < _MAX_REORIENTED_DISTANCE)
                | ((contrast > 8).mean((1, 2)) > 0.3)
            )
            is_match[pair_indices[start : start + _PAIRS_PER_BATCH]] = (
                is_distinctive & _match_under_tone_curve(first, second, contrast, cell_sizes)
            )
    return pairs.select(is_match)


class _ImagePlanes(NamedTuple):
    luma: NDArray[np.uint8]  # (1, h, w)
    contrast: NDArray[np.uint8]  # (1, h, w) computed before downsampling, to include fine texture
    chroma: NDArray[np.uint8]  # (2, h', w') subsampled, as in JPEG
    quantization_step: float

    def transform(self, function: Callable[[NDArray[np.uint8]], NDArray[np.uint8]]) -> _ImagePlanes:
        return _ImagePlanes(
            function(self.luma), function(self.contrast), function(self.chroma), self.quantization_step
        )


def _load_planes(images: FingerprintedImages, index: int, size: Size) -> _ImagePlanes:
    image, _ = load_image(images.records.get_source(index), lambda *_: size)
    planes = np.asarray(cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb), np.uint8)
    luma = np.ascontiguousarray(planes[..., 0])
    contrast = np.asarray(cv2.morphologyEx(luma, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8)), np.uint8)
    cell_counts = (size[0] // _VERIFICATION_CELL_SIZE, size[1] // _VERIFICATION_CELL_SIZE)
    chroma = resize_image(planes, (1 + size[0] // 8, 1 + size[1] // 8)).transpose(2, 0, 1)[1:]
    quantization_step = read_quantization_step(images.records.get_source(index))
    return _ImagePlanes(
        resize_image(luma, cell_counts)[None],
        resize_image(contrast, cell_counts)[None],
        chroma,
        quantization_step,
    )


def _is_duplicate(first: _ImagePlanes, second: _ImagePlanes, is_resized: bool) -> bool:
    if not _match_under_tone_curve(
        first.luma, second.luma, np.minimum(first.contrast, second.contrast), _VERIFICATION_CELL_SIZE
    )[0]:
        return False
    quantization_step = max(first.quantization_step, second.quantization_step)
    if not has_same_detail(first.luma[0], second.luma[0], quantization_step, is_resized):
        return False
    first_chroma, second_chroma = first.chroma.astype(np.int16) - 128, second.chroma.astype(np.int16) - 128
    if min(np.abs(first_chroma).max(), np.abs(second_chroma).max()) <= 1:  # a grayscale copy has no chroma
        return True
    if any(
        has_local_change(first_plane, second_plane, _CHROMA_TOLERANCE_SCALE)
        for first_plane, second_plane in zip(first.chroma, second.chroma, strict=True)
    ):
        return False
    contrast = np.minimum(_compute_local_contrast(first.chroma), _compute_local_contrast(second.chroma))
    # A change of brightness scales chroma along with luma.
    gain = np.clip((first.luma.std() + 0.5) / (second.luma.std() + 0.5), MIN_GAIN, MAX_GAIN)
    return any(
        (np.abs(first_chroma - scale * second_chroma) <= _CHROMA_TOLERANCE + contrast / 2).all()
        for scale in (1, gain)
    )


def _match_under_tone_curve(
    first: NDArray[np.uint8],
    second: NDArray[np.uint8],
    contrast: NDArray[np.uint8],
    cell_size: NDArray | float,
) -> NDArray[np.bool_]:
    """Apply `_match_within_tolerance`, and retry with the gamma or clipping gain that equates the medians."""
    is_match = _match_within_tolerance(first, second, contrast, cell_size)
    medians = [np.median(images, (1, 2), keepdims=True).clip(1, 254) / 255 for images in (first, second)]
    is_retried = ~is_match & (255 * np.abs(medians[0] - medians[1]).ravel() > _BASE_TOLERANCE)
    # Some curve maps any flat image to any other.
    is_retried &= np.minimum(first.std((1, 2)), second.std((1, 2))) > 2 * _BASE_TOLERANCE
    if not is_retried.any():
        return is_match
    gain = (medians[0] / medians[1]).clip(MIN_GAIN, MAX_GAIN)
    gamma = (np.log(medians[0]) / np.log(medians[1])).clip(MIN_GAIN, MAX_GAIN)
    for mapped_first, mapped_second in (
        (first, 255 * (second / 255) ** gamma),
        (np.minimum(first / gain.clip(max=1), 255), np.minimum(second * gain.clip(min=1), 255)),
    ):
        is_match |= is_retried & _match_within_tolerance(mapped_first, mapped_second, contrast, cell_size)
    return is_match


def _match_within_tolerance(
    first: NDArray, second: NDArray, contrast: NDArray[np.uint8], cell_size: NDArray | float
) -> NDArray[np.bool_]:
    """Return which (k, h, w) pairs match in every cell, after normalizing brightness and contrast."""
    first_values, second_values = first.astype(np.float32), second.astype(np.float32)
    means = [values.mean((1, 2), keepdims=True) for values in (first_values, second_values)]
    stds = [values.std((1, 2), keepdims=True) + 1e-3 for values in (first_values, second_values)]
    gain = np.sqrt((stds[0] / stds[1]).clip(MIN_GAIN, MAX_GAIN))
    errors = np.abs((first_values - means[0]) / gain - (second_values - means[1]) * gain)
    noise = np.minimum(_MEAN_ERROR_FACTOR * errors.mean((1, 2), keepdims=True), _MAX_NOISE_TOLERANCE)
    tolerance = (
        np.maximum(_BASE_TOLERANCE + _SINGLE_PIXEL_TOLERANCE / np.maximum(cell_size, 1), noise)
        + _CONTRAST_FACTOR * contrast
    )
    is_brightness_plausible = is_plausible_brightness(means[0], stds[0], means[1], stds[1])
    return (errors <= tolerance).all((1, 2)) & is_brightness_plausible.ravel()


def _compute_local_contrast(images: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return the range of values in the 3 x 3 neighborhood of each cell of (k, h, w) `images`."""
    padded = np.pad(images, ((0, 0), (1, 1), (0, 0)), "edge")
    stacked = padded.reshape(-1, padded.shape[2])
    ranges = cv2.morphologyEx(stacked, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    return np.asarray(ranges, np.uint8).reshape(padded.shape)[:, 1:-1]
