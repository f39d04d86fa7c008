"""Reads tiles from a disk cache, so that a large image is decoded once and not for each of its tiles.

A JPEG cannot be decoded in part. The cache therefore holds each image as separately encoded square blocks,
which serve any window and are shared by loader workers, ranks and runs.
"""

import hashlib
import shutil
import threading
from collections.abc import Callable
from contextlib import closing
from itertools import product
from pathlib import PurePath

import cv2
import numpy as np
from numpy.typing import NDArray

from semidet.data.cache import DiskCache, get_cache_directory, get_file_signature
from semidet.errors import UserError
from semidet.structures.records import Record
from semidet.utils.rgb import MEAN_COLOR

ImageArray = NDArray[np.uint8]
Position = tuple[int, int]  # a block's left and top

CACHE_NAME = "tiles-1"
BLOCK_SIZE = 256
MIN_FREE_DISK_BYTES = 2**31  # left for checkpoints and other programs
JPEG_SUFFIXES = (".jpg", ".jpeg")
JPEG_OPTIONS = (
    *(cv2.IMWRITE_JPEG_QUALITY, 95),
    *(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444),
)
# Threads that miss the same image share a lock, so that only the first one decodes it.
_LOCKS = tuple(threading.Lock() for _ in range(256))


def load_tile(tile: Record, decode_source: Callable[[tuple[int, int]], ImageArray]) -> ImageArray:
    """Return the (H, W, 3) pixels of `tile` at its reduction. They do not depend on the state of the cache.

    Args:
        tile: A record with a `tile_origin`.
        decode_source: Returns the whole source image at the given (width, height).

    Raises:
        UserError: If the source image is unreadable.
    """
    origin = tile.tile_origin
    assert origin is not None
    source_size = np.array([origin.source_width, origin.source_height])
    reduced_size = np.maximum(1, source_size // origin.reduction)
    scale = reduced_size / source_size
    # The window, in the reduced image. It need not fall on that image's pixel grid.
    offset = scale * (origin.left, origin.top)
    extent = scale * (tile.width, tile.height)
    start = offset.astype(int)
    end = np.minimum(np.ceil(offset + extent).astype(int), reduced_size)

    def decode() -> ImageArray:
        return decode_source((int(reduced_size[0]), int(reduced_size[1])))

    if tile.load_pixels is None:
        region = _read_region(tile, start, end, decode)
    else:  # A Dataset item has no file signature to key the cache with.
        region = decode()[start[1] : end[1], start[0] : end[0]]
    size = np.maximum(1, extent.round().astype(int))
    step = extent / size
    # From the result's pixel centers to those of `region`. At reduction 1, this copies and pads exactly.
    matrix = np.column_stack([np.diag(step), offset - start + (step - 1) / 2])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    pixels = cv2.warpAffine(region, matrix, size.tolist(), flags=flags, borderValue=MEAN_COLOR)
    return np.asarray(pixels, np.uint8)


def _read_region(tile: Record, start: NDArray, end: NDArray, decode: Callable[[], ImageArray]) -> ImageArray:
    """Return the pixels from the (x, y) `start` to `end`, and cache the whole image's blocks on a miss."""
    origin = tile.tile_origin
    assert origin is not None
    path = origin.source_path
    try:
        identity = (path, get_file_signature(path), origin.reduction, tile.intensity)
    except OSError as error:
        raise UserError(f"{path} can't be read ({error.strerror}). Replace or remove it.") from error
    digest = hashlib.sha256(repr(identity).encode()).digest()

    def get_key(position: Position) -> bytes:
        return digest + b"%d,%d" % position

    first_block = start // BLOCK_SIZE * BLOCK_SIZE
    lefts, tops = (range(first_block[axis], end[axis], BLOCK_SIZE) for axis in (0, 1))
    with _LOCKS[digest[0]], closing(DiskCache(CACHE_NAME)) as cache:
        blocks = {position: cache.get(get_key(position)) or b"" for position in product(lefts, tops)}
        if not all(blocks.values()):
            blocks = _encode_blocks(decode(), is_lossy=PurePath(path).suffix.lower() in JPEG_SUFFIXES)
            if cache.is_open and shutil.disk_usage(get_cache_directory()).free >= MIN_FREE_DISK_BYTES:
                cache.update({get_key(position): block for position, block in blocks.items()})
    mosaic = np.vstack([np.hstack([_decode_block(blocks[left, top]) for left in lefts]) for top in tops])
    (left, top), (right, bottom) = start - first_block, end - first_block
    return mosaic[top:bottom, left:right]


def _encode_blocks(image: ImageArray, is_lossy: bool) -> dict[Position, bytes]:
    suffix, options = (".jpg", JPEG_OPTIONS) if is_lossy else (".png", ())
    blocks = {}
    for left, top in product(range(0, image.shape[1], BLOCK_SIZE), range(0, image.shape[0], BLOCK_SIZE)):
        block = cv2.cvtColor(image[top : top + BLOCK_SIZE, left : left + BLOCK_SIZE], cv2.COLOR_RGB2BGR)
        blocks[left, top] = cv2.imencode(suffix, block, options)[1].tobytes()
    return blocks


def _decode_block(block: bytes) -> ImageArray:
    return np.asarray(cv2.imdecode(np.frombuffer(block, np.uint8), cv2.IMREAD_COLOR_RGB), np.uint8)
