"""Perceptual hashes that identify a labeled image but do not allow its reconstruction.

A hash stores only the phases of a few random projections, as in random Fourier features. A copy shifts each
phase slightly, and any other image randomizes them all. One set of phases covers the whole image. A fixed
camera's frames differ mainly in their objects, so the windows around the smallest boxes each get a set too,
with their chroma.

The phases depend on brightness and contrast, so a query is searched under each tone curve that would undo
such a change.

Model files store these hashes: any change to their computation changes the model format.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from semidet.data.cache import load_or_compute
from semidet.data.dedup.detail import MAX_GAIN, MIN_GAIN, is_plausible_brightness
from semidet.data.dedup.fingerprints import FingerprintedImages
from semidet.data.dedup.nearest_neighbors import apply_dihedral_transform
from semidet.data.io.images import load_image
from semidet.structures.records import Record
from semidet.utils.prefetch import prefetch_map
from semidet.utils.progress import log_progress
from semidet.utils.rgb import DEFAULT_INTENSITY

_WINDOW_COUNT = 3
_GLOBAL_GRID_SIZE = 16
_WINDOW_GRID_SIZE = 8
_GLOBAL_PHASE_COUNT = 64
_WINDOW_PHASE_COUNT = 32
PERCEPTUAL_HASH_V1_DTYPE = np.dtype(
    [
        ("digest", "<u8"),
        ("brightness", "u1"),
        ("whole", "u1", 32),  # two phases a byte
        ("windows", "<u2", (_WINDOW_COUNT, 4)),  # normalized xyxy * 65535; zeros if there is no box
        ("details", "u1", (_WINDOW_COUNT, 16)),
    ]
)
PERCEPTUAL_HASH_DTYPE = np.dtype(
    [
        *PERCEPTUAL_HASH_V1_DTYPE.descr,
        ("contrast", "u1"),  # rounded from `_compute_log_contrast`
        ("chroma", "i1", (_WINDOW_COUNT, 2)),  # from `_compute_window_chroma`
    ]
)
_UNKNOWN_CONTRAST = 255
_UNKNOWN_CHROMA = -128
PerceptualHashes = NDArray[np.void]

# The unit of error in a cell is one gray level plus this fraction of the cells' standard deviation.
_GLOBAL_RELATIVE_ERROR = 0.03
_WINDOW_RELATIVE_ERROR = 0.12
# An error of d units gives a mean cosine of exp(-(d * _RADIANS_PER_UNIT) ** 2 / 2). The global and the worst
# window's similarities are multiplied, so a copy may have a total error of 1.2 units.
_RADIANS_PER_UNIT = 0.7
_MIN_SIMILARITY = 0.7
_BRIGHTNESS_TOLERANCE = 3  # in mean gray level
_MAX_DECODED_SIDE = 960  # in pixels, for pooling the windows
_MAX_VERIFIED_CANDIDATES = 256  # per query image
_SCORES_PER_BLOCK = 2**18  # fits the CPU cache
_IMAGE_BATCH_SIZE = 256
_CONTRAST_STEPS_PER_LOG_UNIT = 40
_CONTRAST_TOLERANCE = 1  # in steps
# Under a tone curve, a large bucket is first scored on a prefix of the phases. A mean cosine of 0.5 there
# rejects 99.8% of unrelated hashes, and is 2.5 standard deviations below that of the weakest match.
_PREFILTER_PHASE_COUNT = 16
_MIN_PREFILTER_SCORE = 0.5 * _PREFILTER_PHASE_COUNT / _GLOBAL_PHASE_COUNT
_MIN_PREFILTERED_HASHES = 128
_CHROMA_TOLERANCE = 8.0
_RELATIVE_CHROMA_TOLERANCE = 0.4

# (curves, 2) gain and gamma, with the identity first. The steps are within the tolerance of the phases.
_TONE_CURVES = np.array(
    [
        (1, 1),
        *((gain, 1) for gain in np.geomspace(MIN_GAIN, MAX_GAIN, 22)),
        *((1, gamma) for gamma in np.geomspace(MIN_GAIN, MAX_GAIN, 14)),
    ]
)

_UNIT_PHASORS = np.exp(2j * np.pi * np.arange(16) / 16).astype(np.complex64)
_PHASORS_BY_BYTE = _UNIT_PHASORS[np.stack(np.divmod(np.arange(256), 16), 1)]
# Derived from SHAKE-128, since a random generator's stream may change between NumPy versions.
_PROJECTION_SIGNS = (
    np.unpackbits(np.frombuffer(hashlib.shake_128(b"semidet").digest(2048), np.uint8)) * 2.0 - 1
)
# Blurring a window's cells lets a strongly downscaled copy match.
_BLUR_MATRIX = np.eye(_WINDOW_GRID_SIZE) + 0.36 * (
    np.eye(_WINDOW_GRID_SIZE, k=1) + np.eye(_WINDOW_GRID_SIZE, k=-1)
)
_BLUR_MATRIX /= _BLUR_MATRIX.sum(1, keepdims=True)


class _Candidates(NamedTuple):
    """Pairs of an image and a hash whose global phases match."""

    image_indices: NDArray[np.int64]
    hash_indices: NDArray[np.int64]
    orientations: NDArray[np.int64]  # the dihedral transform to apply to the image
    curve_indices: NDArray[np.int64]  # into _TONE_CURVES
    similarities: NDArray[np.float32]

    def select(self, indices: NDArray[Any]) -> _Candidates:
        return _Candidates(*(column[indices] for column in self))


class _Bucket(NamedTuple):
    """The hashes of one brightness or contrast level, and the queries to compare them with."""

    image_indices: NDArray[np.int64]
    curve_indices: NDArray[np.int64]  # one for each image
    hash_indices: NDArray[np.int64]
    use_prefilter: bool


def migrate_v1_hashes(hashes: PerceptualHashes) -> PerceptualHashes:
    """Return version 1 rows as `PERCEPTUAL_HASH_DTYPE` rows whose contrast and chroma are unknown."""
    migrated = np.zeros(len(hashes), PERCEPTUAL_HASH_DTYPE)
    migrated[list(PERCEPTUAL_HASH_V1_DTYPE.names or ())] = hashes
    migrated["contrast"] = _UNKNOWN_CONTRAST
    migrated["chroma"] = _UNKNOWN_CHROMA
    return migrated


def compute_perceptual_hashes(images: FingerprintedImages) -> PerceptualHashes:
    """Return (n,) `PERCEPTUAL_HASH_DTYPE` rows for labeled `images`."""
    # The copies of one ignore region would take every window.
    is_copy = images.records.is_classless & (images.records.labels > 1)
    records = images.records.select_boxes(np.flatnonzero(~is_copy))
    images = replace(images, records=records)

    def compute_all() -> Any:
        rows = prefetch_map(partial(_compute_hash, images), range(len(records)))
        hashes = np.fromiter(
            log_progress(rows, "Hashing labeled images", len(records)), PERCEPTUAL_HASH_DTYPE
        )
        hashes["digest"] = images.digests[:, 0]
        return hashes

    cached_hashes: Any = load_or_compute([images.digests, records.box_counts, records.boxes], compute_all)
    return cached_hashes


def match_perceptual_hashes(images: FingerprintedImages, hashes: PerceptualHashes) -> NDArray[np.int64]:
    """Return for each of the labeled `images` the index of a matching row of `hashes`, or -1."""
    index_by_digest = {digest: index for index, digest in enumerate(hashes["digest"].tolist())}
    matches = np.array(
        [index_by_digest.get(digest, -1) for digest in images.digests[:, 0].tolist()], np.int64
    )
    unmatched_indices = np.flatnonzero(matches < 0)
    unmatched = images.select(unmatched_indices)
    window_offsets = _compute_center_offsets(hashes["windows"][:, 0])
    is_empty = hashes["windows"].max((1, 2), initial=0) == 0

    def verify_candidates(candidates: _Candidates) -> tuple[int, int]:
        index = int(candidates.image_indices[0])
        record = unmatched.records[index]
        # The hash of an image without boxes has no window that could detect a new object.
        candidates = candidates.select(~(is_empty[candidates.hash_indices] & (len(record.boxes) > 0)))
        member_indices = candidates.hash_indices
        if not len(member_indices):
            return index, -1
        if len(member_indices) > _MAX_VERIFIED_CANDIDATES:  # a fixed camera: prefer nearby boxes
            distances = np.abs(
                window_offsets[member_indices] - _compute_center_offsets(_select_windows(record)[:1])
            ).sum(1)
            candidates = candidates.select(
                np.argpartition(distances, _MAX_VERIFIED_CANDIDATES)[:_MAX_VERIFIED_CANDIDATES]
            )
        similarities = candidates.similarities * _compute_window_similarity(record, hashes, candidates)
        return index, candidates.hash_indices[
            similarities.argmax()
        ] if similarities.max() >= _MIN_SIMILARITY else -1

    results = prefetch_map(verify_candidates, _find_candidates(unmatched, hashes))
    for index, match in log_progress(results, "Searching the lineage", len(unmatched_indices)):
        matches[unmatched_indices[index]] = match
    return matches


def _compute_hash(images: FingerprintedImages, index: int) -> tuple:
    record = images.records[index]
    thumbnail = images.thumbnails[index]
    windows = _select_windows(record)
    details = np.zeros((_WINDOW_COUNT, 16), np.uint8)
    chroma = np.full((_WINDOW_COUNT, 2), _UNKNOWN_CHROMA)
    if window_count := min(len(record.boxes), _WINDOW_COUNT):
        planes = _load_planes(record)
        details[:window_count] = _pack_phases(
            _compute_window_phases(_pool_windows(planes[0], windows[:window_count]))
        )
        if len(planes) > 1:
            chroma[:window_count] = (
                _compute_window_chroma(planes[1:], windows[:window_count]).round().clip(-127, 127)
            )
    cells = _pool_thumbnails(thumbnail[None])
    contrast = _compute_log_contrast(cells.std()).round()
    return (
        0,
        round(thumbnail.mean()),
        _pack_phases(_compute_global_phases(cells))[0],
        windows,
        details,
        contrast,
        chroma,
    )


def _find_candidates(images: FingerprintedImages, hashes: PerceptualHashes) -> Iterator[_Candidates]:
    """Yield the candidates of each image that has any."""
    vectors = _unpack_phases(hashes["whole"])
    for start in range(0, len(images), _IMAGE_BATCH_SIZE):
        thumbnails = images.thumbnails[start : start + _IMAGE_BATCH_SIZE]
        if not (blocks := list(_match_thumbnails(thumbnails, hashes, vectors))):
            continue
        candidates = _Candidates(*map(np.concatenate, zip(*blocks, strict=True)))
        candidates = _keep_best_curves(candidates._replace(image_indices=start + candidates.image_indices))
        boundaries = 1 + np.flatnonzero(np.diff(candidates.image_indices))
        yield from map(candidates.select, np.split(np.arange(len(candidates.image_indices)), boundaries))


def _match_thumbnails(
    thumbnails: NDArray[np.uint8], hashes: PerceptualHashes, vectors: NDArray[np.float32]
) -> Iterator[_Candidates]:
    """Compare each thumbnail, under each tone curve, with the hashes of that brightness or contrast."""
    original = _pool_thumbnails(thumbnails)
    means, stds = original.mean((1, 2)), original.std((1, 2))
    cells = _apply_tone_curves(original[:, None], _TONE_CURVES)
    embeddings = np.empty((*cells.shape[:2], 8, vectors.shape[1]), np.float32)
    is_embedded = np.zeros(cells.shape[:2], bool)
    for bucket in _iterate_buckets(cells, hashes):
        rows = (bucket.image_indices, bucket.curve_indices)
        new_rows = tuple(indices[~is_embedded[rows]] for indices in rows)
        if len(new_cells := cells[new_rows]):
            oriented = np.stack([apply_dihedral_transform(new_cells, index) for index in range(8)], 1)
            embeddings[new_rows] = _embed_phases(_compute_global_phases(oriented)).reshape(
                len(oriented), 8, -1
            )
            is_embedded[new_rows] = True
        queries = embeddings[rows].reshape(-1, vectors.shape[1])
        for query_rows, hash_indices, similarities in _search_bucket(queries, vectors, bucket):
            offsets, orientations = np.divmod(query_rows, 8)
            image_indices, curve_indices = (indices[offsets] for indices in rows)
            is_plausible = is_plausible_brightness(
                hashes["brightness"][hash_indices],
                stds[image_indices] * _TONE_CURVES[curve_indices, 0],
                means[image_indices],
                stds[image_indices],
            )
            if is_plausible.any():
                block = _Candidates(image_indices, hash_indices, orientations, curve_indices, similarities)
                yield block.select(is_plausible)


def _iterate_buckets(cells: NDArray[np.float64], hashes: PerceptualHashes) -> Iterator[_Bucket]:
    """Index `hashes` by brightness and by contrast, and pair each level with the queries that reach it.

    `cells` is (images, curves, 16, 16). A large bucket is searched only under each image's closest curve.
    """
    query_levels = {
        "brightness": cells.mean((2, 3)),
        "contrast": _compute_log_contrast(cells.std((2, 3))),
    }
    has_gain, has_gamma = (_TONE_CURVES != 1).T
    has_contrast = hashes["contrast"] != _UNKNOWN_CONTRAST
    all_hashes = np.ones(len(hashes), bool)
    # Brightness determines a pure gain precisely, even in a low-contrast image. Contrast determines the gain
    # of a copy that also has a brightness offset, which the phases ignore.
    searches = (
        ("brightness", _BRIGHTNESS_TOLERANCE, ~has_gain & ~has_gamma, all_hashes),
        ("brightness", _BRIGHTNESS_TOLERANCE, has_gamma, all_hashes),
        ("brightness", _BRIGHTNESS_TOLERANCE, has_gain, all_hashes),
        ("contrast", _CONTRAST_TOLERANCE, ~has_gamma, has_contrast),
    )
    for field, tolerance, curve_mask, hash_mask in searches:
        curve_indices = np.flatnonzero(curve_mask)
        levels = query_levels[field][:, curve_indices]
        hash_levels = np.ascontiguousarray(hashes[field])
        for level in np.unique(hash_levels[hash_mask]):
            distances = np.abs(levels - level)
            is_searched = distances <= tolerance + 0.5
            if not is_searched.any():
                continue
            hash_indices = np.flatnonzero(hash_mask & (hash_levels == level))
            use_prefilter = len(curve_indices) > 1 and len(hash_indices) >= _MIN_PREFILTERED_HASHES
            if use_prefilter:
                is_searched &= np.arange(len(curve_indices)) == distances.argmin(1, keepdims=True)
            image_indices, columns = is_searched.nonzero()
            yield _Bucket(image_indices, curve_indices[columns], hash_indices, use_prefilter)


def _search_bucket(
    queries: NDArray[np.float32], vectors: NDArray[np.float32], bucket: _Bucket
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float32]]]:
    """Yield blocks of (row of `queries`, row of `vectors`, similarity) that reach `_MIN_SIMILARITY`."""
    width = 2 * (_PREFILTER_PHASE_COUNT if bucket.use_prefilter else _GLOBAL_PHASE_COUNT)
    block_size = max(1, _SCORES_PER_BLOCK // len(queries))
    for start in range(0, len(bucket.hash_indices), block_size):
        hash_indices = bucket.hash_indices[start : start + block_size]
        block = vectors[hash_indices]
        scores = queries[:, :width] @ block[:, :width].T
        min_score = _MIN_PREFILTER_SCORE if bucket.use_prefilter else _MIN_SIMILARITY
        rows, columns = np.divmod(np.flatnonzero(scores >= min_score), len(block))
        similarities = scores[rows, columns] + np.vecdot(queries[rows, width:], block[columns, width:])
        if (is_match := similarities >= _MIN_SIMILARITY).any():
            yield rows[is_match], hash_indices[columns[is_match]], similarities[is_match]


def _keep_best_curves(candidates: _Candidates) -> _Candidates:
    """Sort by image. For each image, hash and orientation, keep the identity and the best other curve."""
    keys = np.ravel_multi_index(
        (*candidates[:3], candidates.curve_indices > 0),
        (candidates.image_indices.max() + 1, candidates.hash_indices.max() + 1, 8, 2),
    )
    order = np.argsort(-candidates.similarities, kind="stable")
    return candidates.select(order[np.unique(keys[order], return_index=True)[1]])


def _compute_window_similarity(
    record: Record, hashes: PerceptualHashes, candidates: _Candidates
) -> NDArray[np.float64]:
    """Return for each candidate the minimum similarity between the image and the hash over its windows."""
    planes = _load_planes(record)
    hashes = hashes[candidates.hash_indices]
    has_window = hashes["windows"].any(2)
    window_similarities = np.ones(has_window.shape)
    for orientation in np.unique(candidates.orientations).tolist():
        mask = has_window & (candidates.orientations == orientation)[:, None]
        oriented = apply_dihedral_transform(planes, orientation)
        windows = hashes["windows"][mask]
        curves = _TONE_CURVES[candidates.curve_indices[mask.nonzero()[0]]]
        cells = _apply_tone_curves(_pool_windows(oriented[0], windows), curves)
        similarities = (
            _embed_phases(_compute_window_phases(cells)) * _unpack_phases(hashes["details"][mask])
        ).sum(1)
        if len(planes) > 1:
            chroma = _compute_window_chroma(oriented[1:], windows)
            similarities *= _is_same_chroma(chroma, hashes["chroma"][mask], cells.std((1, 2)))
        window_similarities[mask] = similarities
    return window_similarities.min(1)


def _is_same_chroma(
    chroma: NDArray[np.float64], hash_chroma: NDArray[np.int8], luma_stds: NDArray[np.float64]
) -> NDArray[np.bool_]:
    """Compression erases a small object's chroma first, so chroma counts less where luma shows the object."""
    magnitudes = np.maximum(np.linalg.norm(chroma, axis=1), np.linalg.norm(hash_chroma, axis=1))
    tolerances = _CHROMA_TOLERANCE + _RELATIVE_CHROMA_TOLERANCE * magnitudes + 2 * luma_stds
    return (hash_chroma[:, 0] == _UNKNOWN_CHROMA) | (
        np.linalg.norm(chroma - hash_chroma, axis=1) <= tolerances
    )


def _select_windows(record: Record) -> NDArray[np.uint16]:
    """Return the (3, 4) windows around the smallest boxes, which the global grid is too coarse to resolve."""
    size = np.array([record.width, record.height])
    boxes = record.boxes[np.argsort((record.boxes[:, 2:] - record.boxes[:, :2]).prod(1), kind="stable")]
    low, high = boxes[:_WINDOW_COUNT, :2], boxes[:_WINDOW_COUNT, 2:]
    centers = (low + high) / 2
    half_sizes = np.maximum(0.75 * (high - low), max(12, size.max() / 40))
    windows = np.zeros((_WINDOW_COUNT, 4), np.uint16)
    windows[: len(low)] = 65535 * np.hstack(
        [(centers - half_sizes) / size, (centers + half_sizes) / size]
    ).clip(0, 1)
    return windows


def _compute_center_offsets(windows: NDArray[np.uint16]) -> NDArray[np.float64]:
    """Return the (n, 2) offsets of `windows` from the image center, invariant to orientation."""
    return np.sort(np.abs(windows[:, :2] / 2 + windows[:, 2:] / 2 - 65535 / 2), 1)


def _load_planes(record: Record) -> NDArray[np.uint8]:
    """Return the (3, h, w) Y, Cr and Cb planes, or only Y for a gray image."""
    image, _ = load_image(
        record,
        lambda width, height: (min(width, _MAX_DECODED_SIDE), min(height, _MAX_DECODED_SIDE)),
        DEFAULT_INTENSITY,
    )
    planes = np.stack(cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb)))
    return planes[:1] if planes[1:].min() >= 127 and planes[1:].max() <= 129 else planes


def _apply_tone_curves(cells: NDArray[np.float64], curves: NDArray[np.float64]) -> NDArray[np.float64]:
    """Map (..., k, h, w) gray levels by (k, 2) gains and gammas."""
    gains, gammas = curves.T[..., None, None]
    return 255 * gains * (cells.clip(0) / 255) ** gammas


def _compute_log_contrast(stds: ArrayLike) -> NDArray[np.float64]:
    return _CONTRAST_STEPS_PER_LOG_UNIT * np.log1p(np.asarray(stds))


def _pool_thumbnails(thumbnails: NDArray[np.uint8]) -> NDArray[np.float64]:
    rows = thumbnails[:, 0::2].astype(float) + thumbnails[:, 1::2]
    return (rows[..., 0::2] + rows[..., 1::2]) / 4


def _compute_global_phases(cells: NDArray[np.float64]) -> NDArray[np.float64]:
    return _compute_phases(
        cells.reshape(-1, _GLOBAL_GRID_SIZE**2), _GLOBAL_RELATIVE_ERROR, _GLOBAL_PHASE_COUNT
    )


def _compute_window_phases(cells: NDArray[np.float64]) -> NDArray[np.float64]:
    return _compute_phases(
        (_BLUR_MATRIX @ cells @ _BLUR_MATRIX.T).reshape(-1, _WINDOW_GRID_SIZE**2),
        _WINDOW_RELATIVE_ERROR,
        _WINDOW_PHASE_COUNT,
    )


def _compute_window_chroma(planes: NDArray[np.uint8], windows: NDArray[np.uint16]) -> NDArray[np.float64]:
    """Return (k, 2): the Cr and Cb of each window's central cells, minus those of its top and bottom rows."""
    cells = np.stack([_pool_windows(plane, windows) for plane in planes], 1)
    center = slice(_WINDOW_GRID_SIZE // 2 - 1, _WINDOW_GRID_SIZE // 2 + 1)
    return cells[..., center, center].mean((2, 3)) - cells[..., :: _WINDOW_GRID_SIZE - 1, :].mean((2, 3))


def _pool_windows(gray: NDArray[np.uint8], windows: NDArray[np.uint16]) -> NDArray[np.float64]:
    """Cell edges fall between pixels, so each cell's mean is read from the interpolated integral image."""
    integral = cv2.integral(np.ascontiguousarray(gray))
    steps = np.linspace(0, 1, _WINDOW_GRID_SIZE + 1)
    left, top, right, bottom = (windows / 65535 * np.tile(gray.shape[::-1], 2)).T[..., None, None]
    xs, ys = left + (right - left) * steps, top + (bottom - top) * steps[:, None]
    x, y = xs.astype(int).clip(max=gray.shape[1] - 1), ys.astype(int).clip(max=gray.shape[0] - 1)
    above, below = (
        integral[row, x] + (xs - x) * (integral[row, x + 1] - integral[row, x]) for row in (y, y + 1)
    )
    totals = np.diff(np.diff(above + (ys - y) * (below - above), axis=1), axis=2)
    return totals * _WINDOW_GRID_SIZE**2 / ((right - left) * (bottom - top))


def _compute_phases(
    cells: NDArray[np.float64], relative_error: float, phase_count: int
) -> NDArray[np.float64]:
    """Project (k, n) gray levels to (k, `phase_count`) angles."""
    normalized = (cells - cells.mean(1, keepdims=True)) / (1 + relative_error * cells.std(1, keepdims=True))
    return (
        normalized
        @ _PROJECTION_SIGNS[: cells.shape[1] * phase_count].reshape(-1, phase_count)
        * (_RADIANS_PER_UNIT / cells.shape[1] ** 0.5)
    )


def _pack_phases(phases: NDArray[np.float64]) -> NDArray[np.uint8]:
    quantized = np.rint(phases * 8 / np.pi) % 16
    return (16 * quantized[:, 0::2] + quantized[:, 1::2]).astype(np.uint8)


def _unpack_phases(packed: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return cosines and sines whose dot product with `_embed_phases` is the mean cosine similarity."""
    return _PHASORS_BY_BYTE[packed].reshape(len(packed), 2 * packed.shape[1]).view(np.float32)


def _embed_phases(phases: NDArray[np.float64]) -> NDArray[np.float32]:
    angles = phases.astype(np.float32)
    return np.stack([np.cos(angles), np.sin(angles)], 2).reshape(-1, 2 * angles.shape[1]) / angles.shape[1]
