"""Cuts images into tiles. A tile is a record like any other, which `load_image` reads from its source.

Splits, the leak audit and lineage apply to the source images, so only a finished split is cut.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from semidet.data.records import Records
from semidet.structures.tiling import Tiling, compute_tile_windows

MIN_VISIBLE_FRACTION = 0.5  # a box is an ignore region in a tile that shows less of its area
MIN_CLIPPED_SIDE = 1.0  # in source pixels; a thinner remainder of a box is dropped
OBJECT_TILES_PER_BACKGROUND_TILE = 3  # at least, in training
MAX_BACKGROUND_TILES = 20_000  # unless more tiles hold objects
MAX_GRID_TILES = 250_000  # each takes a few hundred bytes in every loader worker


@dataclass(frozen=True)
class Tiler:
    """Cuts records as `tiling` prescribes. Without a `tiling`, every method returns its input.

    Attributes:
        input_size: The (width, height) to which the detector resizes a tile.
        seed: Seeds every random choice.
    """

    tiling: Tiling | None
    input_size: tuple[int, int]
    seed: int = 0

    def cut_grid(self, records: Records) -> Records:
        """Return the views that inference takes of each image: its tiles, and the whole-image pass if any.

        Of more than `MAX_GRID_TILES`, each image keeps the same random fraction, and at least one.
        """
        if self.tiling is None or not records:
            return records
        return self._crop_windows(records, *self._list_grid_windows(records))

    def cut_training_tiles(self, labeled: Records) -> Records:
        """Return the grid and random windows around objects, so that most tiles hold an object."""
        if self.tiling is None:
            return labeled
        rng = np.random.default_rng(self.seed)
        grid = self.cut_grid(labeled)
        object_tiles, background_tiles = _split_by_objects(grid, rng)
        background_tiles = background_tiles[: max(MAX_BACKGROUND_TILES, len(object_tiles))]
        missing_count = OBJECT_TILES_PER_BACKGROUND_TILE * len(background_tiles) - len(object_tiles)
        window_count = max(len(object_tiles), missing_count)
        windows = self._sample_object_windows(labeled, window_count, rng)
        grid = grid.select(np.sort(np.append(object_tiles, background_tiles)))
        return Records.concatenate([grid, self._crop_windows(labeled, *windows)])

    def sample_grid(self, labeled: Records, max_object_tile_count: int | None = None) -> Records:
        """Return tiles of the grid that hold an object, and background tiles in the training proportion."""
        if self.tiling is None:
            return labeled
        grid = self.cut_grid(labeled)
        object_tiles, background_tiles = _split_by_objects(grid, np.random.default_rng(self.seed))
        object_tiles = object_tiles[:max_object_tile_count]
        background_tiles = background_tiles[: math.ceil(len(object_tiles) / OBJECT_TILES_PER_BACKGROUND_TILE)]
        return grid.select(np.sort(np.append(object_tiles, background_tiles)))

    def count_tiles(self, image_size: tuple[int, int]) -> int:
        """Return the forward passes that inference needs for an image of this (width, height)."""
        if self.tiling is None:
            return 1
        return len(_get_grid_windows(image_size, self.tiling))

    def _list_grid_windows(self, records: Records) -> tuple[NDArray, NDArray]:
        """Return the (T,) image index and the (T, 4) xyxy window of each tile."""
        assert self.tiling
        grids = [_get_grid_windows((width, height), self.tiling) for width, height in records.sizes.tolist()]
        if (fraction := MAX_GRID_TILES / sum(map(len, grids))) < 1:
            rng = np.random.default_rng(self.seed)
            grids = [
                rng.choice(grid, max(1, int(fraction * len(grid))), replace=False, shuffle=False)
                for grid in grids
            ]
        return np.repeat(np.arange(len(records)), list(map(len, grids))), np.concatenate(grids)

    def _sample_object_windows(
        self, labeled: Records, window_count: int, rng: np.random.Generator
    ) -> tuple[NDArray, NDArray]:
        """Return image indices and windows, each of which holds a random box at a random position."""
        assert self.tiling
        tile_size = np.array(self.tiling.tile_size)
        box_indices = np.sort(rng.choice(np.flatnonzero(labeled.not_ignored), window_count))
        boxes = labeled.boxes[box_indices]
        image_indices = labeled.image_indices[box_indices]
        image_sizes = labeled.sizes[image_indices]
        slack = tile_size - (boxes[:, 2:] - boxes[:, :2])
        origins = (boxes[:, :2] - rng.random(slack.shape) * slack).round().astype(np.int64)
        origins = origins.clip(0, np.maximum(0, image_sizes - tile_size))
        windows = np.hstack([origins, origins + tile_size])
        # Only the whole-image pass sees a box that is larger than a tile without cutting it.
        needs_whole_image = (slack < 0).any(1)
        windows[needs_whole_image] = np.hstack([0 * image_sizes, image_sizes])[needs_whole_image]
        return image_indices, windows

    def _crop_windows(self, records: Records, image_indices: NDArray, windows: NDArray) -> Records:
        """Return a record for each (T, 4) window of the images at the sorted (T,) `image_indices`."""
        assert self.tiling
        sizes = windows[:, 2:] - windows[:, :2]
        input_scales = max(self.input_size) / sizes.max(1)
        # JPEG decodes quickly at these reductions, and none loses detail that the detector would see.
        reductions = 2 ** np.floor(-np.log2(input_scales)).clip(min=0).astype(np.int64)
        tile_indices, box_indices = _find_intersections(records, image_indices, windows)
        source_boxes = records.boxes[box_indices]
        shifted_boxes = source_boxes - np.tile(windows[tile_indices, :2], 2)
        boxes = shifted_boxes.clip(0, np.tile(sizes[tile_indices], 2))
        source_sizes = source_boxes[:, 2:] - source_boxes[:, :2]
        visible_fractions = (boxes[:, 2:] - boxes[:, :2]).prod(1) / source_sizes.prod(1)
        # The whole-image pass is only for the boxes that every tile may cut.
        is_whole_image = (sizes > self.tiling.tile_size).any(1)[tile_indices]
        is_ignored = np.where(
            is_whole_image,
            ~exceeds_overlap(source_sizes, self.tiling),
            visible_fractions < MIN_VISIBLE_FRACTION,
        )
        no_boxes = replace(records, box_counts=0 * records.box_counts).select(image_indices)
        suffixes = [b"#xywh=%d,%d,%d,%d" % tuple(row) for row in np.hstack([windows[:, :2], sizes]).tolist()]
        return replace(
            no_boxes,
            packed_paths=np.strings.add(no_boxes.packed_paths, suffixes),
            packed_source_paths=no_boxes.packed_paths,
            tile_origins=np.column_stack([windows[:, :2], no_boxes.sizes, reductions]).astype(np.int32),
            sizes=sizes,
            box_counts=np.bincount(tile_indices, minlength=len(windows)),
            boxes=boxes.astype(np.float32),
            labels=records.labels[box_indices],
            areas=records.areas[box_indices] * visible_fractions,
            crowd=records.crowd[box_indices],
            difficult=records.difficult[box_indices] | is_ignored,
        )


def exceeds_overlap(box_sizes: NDArray, tiling: Tiling) -> NDArray[np.bool_]:
    """Return the (N,) mask of the (N, 2) widths and heights that may be whole in no tile."""
    return (box_sizes > np.multiply(tiling.tile_size, tiling.overlap)).any(1)


@lru_cache(maxsize=1024)
def _get_grid_windows(image_size: tuple[int, int], tiling: Tiling) -> NDArray:
    """Return (T, 4) xyxy windows. A tile keeps its size where the image is smaller, and so is padded."""
    origins = compute_tile_windows(image_size, tiling.tile_size, tiling.overlap).numpy()[:, :2]
    windows = np.hstack([origins, origins + tiling.tile_size])
    if tiling.include_whole_image and len(windows) > 1:
        return np.vstack([windows, (0, 0, *image_size)])
    return windows


def _find_intersections(records: Records, image_indices: NDArray, windows: NDArray) -> NDArray[np.int64]:
    """Return the (2, N) indices of each window and box that intersect, ordered by window."""
    pairs = [np.zeros((2, 0), np.int64)]
    window_offsets = np.searchsorted(image_indices, np.arange(len(records) + 1))
    box_offsets = np.append(0, records.box_counts.cumsum())
    for index in np.flatnonzero(records.box_counts).tolist():
        image_windows = windows[window_offsets[index] : window_offsets[index + 1], None]
        boxes = records.boxes[box_offsets[index] : box_offsets[index + 1]]
        sides = np.minimum(image_windows[..., 2:], boxes[:, 2:]) - np.maximum(
            image_windows[..., :2], boxes[:, :2]
        )
        offsets = [[window_offsets[index]], [box_offsets[index]]]
        pairs.append(np.array((sides.min(2) >= MIN_CLIPPED_SIDE).nonzero()) + offsets)
    return np.hstack(pairs)


def _split_by_objects(tiles: Records, rng: np.random.Generator) -> tuple[NDArray, NDArray]:
    """Return the shuffled indices of the tiles that hold a box to train on, and those of the others."""
    indices = rng.permutation(len(tiles))
    has_objects = np.isin(indices, tiles.image_indices[tiles.not_ignored])
    return indices[has_objects], indices[~has_objects]
