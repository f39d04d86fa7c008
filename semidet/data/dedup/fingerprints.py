"""Per-image fingerprints: the size, a content digest and a grayscale thumbnail, cached on disk."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from semidet.data.cache import DiskCache, get_file_signature
from semidet.data.io.images import load_image
from semidet.data.records import Records
from semidet.errors import UserError
from semidet.structures.records import Record
from semidet.utils.prefetch import NUM_THREADS
from semidet.utils.progress import ProgressLogger
from semidet.utils.resize import resize_image

THUMBNAIL_SIZE = 32
_FINGERPRINT_DTYPE = np.dtype(
    [("size", "<i4", 2), ("digest", "<u8", 2), ("thumbnail", "u1", (THUMBNAIL_SIZE, THUMBNAIL_SIZE))]
)
_BATCH_SIZE = 512


@dataclass(frozen=True, eq=False)
class FingerprintedImages:
    """Records with their fingerprints. Subsets share `table`, which takes about 1 kB per image."""

    records: Records
    table: NDArray[np.void]
    rows: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, indices: ArrayLike) -> FingerprintedImages:
        """Return the subset given by integer `indices` or a boolean mask."""
        return FingerprintedImages(self.records.select(indices), self.table, self.rows[np.asarray(indices)])

    @property
    def digests(self) -> NDArray[np.uint64]:
        """(n, 2) hashes of the file bytes, which unlike decoded pixels are the same on every machine."""
        return self.table["digest"][self.rows]

    @cached_property
    def thumbnails(self) -> _Thumbnails:
        """A lazy view whose indexing returns (k, 32, 32) grayscale thumbnails."""
        return _Thumbnails(self.table["thumbnail"], self.rows)


@dataclass(frozen=True, eq=False)
class _Thumbnails:
    table: NDArray[np.uint8]
    rows: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: Any) -> NDArray[np.uint8]:
        return self.table[self.rows[indices]]


def compute_fingerprints(records: Records) -> tuple[FingerprintedImages, dict[int, str]]:
    """Fingerprint `records`, decoding only the files that changed since they were cached.

    Returns:
        The readable images with their actual sizes, and the error message for each unreadable index.
    """
    if records.is_tiled:
        return _fingerprint_tiles(records)
    table = np.zeros(len(records), _FINGERPRINT_DTYPE)
    row_bytes = table.view(np.uint8).reshape(len(records), _FINGERPRINT_DTYPE.itemsize)
    errors: dict[int, str] = {}
    progress = ProgressLogger("Checking images", len(records))
    with closing(DiskCache("fingerprints-2")) as disk_cache, ThreadPoolExecutor(NUM_THREADS) as executor:
        for start in range(0, len(records), _BATCH_SIZE):
            sources = {
                index: records.get_source(index)
                for index in range(start, min(start + _BATCH_SIZE, len(records)))
            }
            signatures = {index: _get_signature(source) for index, source in sources.items()}
            uncached_indices = []
            for index, signature in signatures.items():
                cached = disk_cache.get(records.packed_paths[index]) if signature else None
                if cached and cached[_FINGERPRINT_DTYPE.itemsize :] == signature:
                    row_bytes[index] = np.frombuffer(cached, np.uint8, _FINGERPRINT_DTYPE.itemsize)
                else:
                    uncached_indices.append(index)
            for index, result in zip(
                uncached_indices,
                executor.map(_compute_fingerprint, [sources[index] for index in uncached_indices]),
                strict=True,
            ):
                progress.update(index)
                if isinstance(result, str):
                    errors[index] = result
                else:
                    table[index] = result
            cacheable_indices = [
                index for index in uncached_indices if signatures[index] and index not in errors
            ]
            disk_cache.update(
                {
                    bytes(records.packed_paths[index]): row_bytes[index].tobytes() + signatures[index]
                    for index in cacheable_indices
                }
            )
    sized_records = replace(records, sizes=table["size"].astype(np.int64))
    images = FingerprintedImages(sized_records, table, np.arange(len(records)))
    return images.select(get_readable_mask(len(records), errors)), errors


def compute_fingerprints_strict(records: Records) -> FingerprintedImages:
    """Fingerprint `records` that were already validated.

    Raises:
        UserError: If an image is unreadable.
    """
    images, errors = compute_fingerprints(records)
    if errors:
        raise UserError(next(iter(errors.values())))
    return images


def get_readable_mask(image_count: int, errors: dict[int, str]) -> NDArray[np.bool_]:
    return ~np.isin(np.arange(image_count), list(errors))


def make_thumbnail(image: NDArray[np.uint8], order: int = cv2.COLOR_RGB2GRAY) -> NDArray[np.uint8]:
    """Return an (H, W, 3) `image` as a (32, 32) grayscale thumbnail."""
    gray = np.asarray(cv2.cvtColor(image, order), np.uint8)
    # This runs on every video frame, and OpenCV halves an image 40 times faster than it applies other scales.
    while min(gray.shape) > 8 * THUMBNAIL_SIZE and gray.shape[0] % 2 == gray.shape[1] % 2 == 0:
        gray = resize_image(gray, (gray.shape[1] // 2, gray.shape[0] // 2))
    return resize_image(gray, (THUMBNAIL_SIZE, THUMBNAIL_SIZE))


def _fingerprint_tiles(tiles: Records) -> tuple[FingerprintedImages, dict[int, str]]:
    """Give each tile its source's thumbnail, and a digest of that source and its window. None is decoded."""
    sources, source_errors = compute_fingerprints(tiles.get_source_images())
    table = sources.table[tiles.source_indices]
    table["size"] = tiles.sizes
    table["digest"] ^= (tiles.tile_origins[:, :2].astype(np.int64) << 32 | tiles.sizes).astype(np.uint64)
    unreadable_indices = np.flatnonzero(np.isin(tiles.source_indices, list(source_errors))).tolist()
    errors = {index: source_errors[tiles.source_indices[index]] for index in unreadable_indices}
    images = FingerprintedImages(tiles, table, np.arange(len(tiles)))
    return images.select(get_readable_mask(len(tiles), errors)), errors


def _get_signature(source: str | Record) -> bytes:
    """Return the file signature, or b"" for an uncacheable source: a Dataset item or a missing file."""
    with suppress(OSError):
        if isinstance(source, str) or source.load_pixels is None:
            return get_file_signature(source if isinstance(source, str) else source.path).encode()
    return b""


def _compute_fingerprint(
    source: str | Record,
) -> tuple[tuple[int, int], NDArray[np.uint64], NDArray[np.uint8]] | str:
    try:
        # With 8 pixels per thumbnail cell, reduced-size JPEG decoding barely shifts the cells.
        image, size = load_image(
            source, lambda width, height: (min(width, 8 * THUMBNAIL_SIZE), min(height, 8 * THUMBNAIL_SIZE))
        )
    except UserError as error:
        return str(error)
    if isinstance(source, Record) and source.load_pixels is not None:
        digest = hashlib.sha256(image.tobytes())
    else:
        with open(source if isinstance(source, str) else source.path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    return size, np.frombuffer(digest.digest(), "<u8", 2), make_thumbnail(image)
