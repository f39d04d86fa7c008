"""The resolution at which the detector sees images: its input size and its tiling, from the labeled boxes."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from semidet.config.sections import ResolutionSettings
from semidet.data import Records
from semidet.data.tiles import Tiler, exceeds_overlap
from semidet.modeling.model_zoo import MODEL_ZOO, InputSizeRule
from semidet.structures.tiling import DEFAULT_TILE_OVERLAP, MIN_TILE_SIZE, Tiling
from semidet.utils.device import DeviceConfig
from semidet.utils.resize import compute_resized_size
from semidet.utils.text import format_count

DEFAULT_MODEL = "compact"
DEFAULT_CUDA_MODEL = "fasterrcnn_resnet50_fpn"
SIZE_DIVISIBILITY = 32  # Batches are padded to a multiple of it, so any other input size wastes pixels.
SMALL_OBJECT_PERCENTILE = 10
# Tiles multiply the cost of inference, so `auto` uses them only if this percentile of object sizes is below
# this fraction of `InputSizeRule.small_object_size`, and if they enlarge the objects by this factor.
TILING_PERCENTILE = 25
MAX_SIZE_FRACTION_FOR_TILING = 0.6
MIN_TILING_MAGNIFICATION = 1.5
# For the same reason, tiles get this fraction of the scale that `InputSizeRule` gives a small image.
TILE_SCALE_FRACTION = 0.8


class ResolvedResolution(ResolutionSettings):
    model: str
    image_size: tuple[int, int]
    # The config.yaml of a format version 1 run lacks these keys.
    tile_size: int | Literal["none"] = "none"
    tile_overlap: float = DEFAULT_TILE_OVERLAP


def resolve_resolution(
    requested: ResolutionSettings, labeled: Records, device_config: DeviceConfig
) -> ResolvedResolution:
    """Derive the model, the input size and the tile size where `requested` leaves them open."""
    name = requested.model or (DEFAULT_CUDA_MODEL if device_config.device.type == "cuda" else DEFAULT_MODEL)
    preset = MODEL_ZOO[name]
    rule = preset.input_size_rule
    given_size = requested.image_size or preset.spec.get("fixed_size")
    input_size = given_size or _select_input_size(labeled, rule)
    overlap = DEFAULT_TILE_OVERLAP if requested.tile_overlap is None else requested.tile_overlap
    tile_size = requested.tile_size
    if tile_size is None or tile_size == "auto":
        tile_size = "none"
        if scale := _select_tile_scale(labeled, rule, input_size, preset.has_fixed_input_size):
            input_size = given_size or _select_tile_input_size(labeled, rule, scale, overlap)
            tile_size = max(MIN_TILE_SIZE, round(max(input_size) / scale))
    elif tile_size != "none" and not given_size:
        square_tiles = replace(labeled, sizes=np.full_like(labeled.sizes, tile_size))
        input_size = _select_input_size(square_tiles, rule)
    return ResolvedResolution(model=name, image_size=input_size, tile_size=tile_size, tile_overlap=overlap)


def build_tiler(resolution: ResolvedResolution, labeled: Records, seed: int = 0) -> Tiler:
    """Return the tiler of a run that trains on the whole images `labeled`."""
    if resolution.tile_size == "none":
        return Tiler(None, resolution.image_size)
    tiling = Tiling.from_longer_side(resolution.tile_size, resolution.image_size, resolution.tile_overlap)
    has_large_boxes = exceeds_overlap(_get_box_sizes(labeled), tiling).any()
    return Tiler(replace(tiling, include_whole_image=bool(has_large_boxes)), resolution.image_size, seed)


def describe_resolution(resolution: ResolvedResolution, labeled: Records) -> str:
    """Return sentences on the tiling, and on the sizes of the `labeled` boxes at the detector's input."""
    is_stretched = MODEL_ZOO[resolution.model].has_fixed_input_size

    def format_box_sizes(records: Records) -> str:
        sizes, _ = measure_resized_boxes(records, resolution.image_size, is_stretched)
        small_size, median_size = np.percentile(sizes, [SMALL_OBJECT_PERCENTILE, 50])
        return (
            "At the input of {} x {}, ".format(*resolution.image_size)
            + f"the median box is {median_size:.0f} px and the {SMALL_OBJECT_PERCENTILE}th percentile "
            f"{small_size:.0f} px."
        )

    tiler = build_tiler(resolution, labeled)
    if (tiling := tiler.tiling) is None:
        return f"Images are not tiled (tile_size=none). {format_box_sizes(labeled)}"
    width, height = labeled.sizes[labeled.sizes.prod(1).argsort()[len(labeled) // 2]].tolist()
    tile_width, tile_height = tiling.tile_size
    at_tile_scale = replace(labeled, sizes=np.full_like(labeled.sizes, tiling.tile_size))
    return (
        f"Images are cut into tiles of {tile_width} x {tile_height} (tile_size={resolution.tile_size}, "
        f"tile_overlap={tiling.overlap:g})"
        f"{', and also seen whole for the larger boxes' if tiling.include_whole_image else ''}: "
        f"{format_count(tiler.count_tiles((width, height)), 'input')} for {width} x {height}. "
        f"{format_box_sizes(at_tile_scale)}"
    )


def measure_resized_boxes(
    labeled: Records, input_size: tuple[int, int], is_stretched: bool
) -> tuple[NDArray, NDArray]:
    """Return each box's size (the square root of its area) and height / width at `input_size`, both (N,)."""
    image_indices = labeled.image_indices[labeled.not_ignored]
    if is_stretched:
        axis_scales = np.divide(input_size, labeled.sizes[image_indices])
        widths, heights = (_get_box_sizes(labeled) * axis_scales).T
        return np.sqrt(widths * heights), heights / widths
    unique_sizes, inverse_indices = np.unique(labeled.sizes, axis=0, return_inverse=True)
    unique_scales = [
        compute_resized_size(width, height, min(input_size), max(input_size))[0] / width
        for width, height in unique_sizes
    ]
    image_scales = np.array(unique_scales)[inverse_indices.ravel()]
    widths, heights = _get_box_sizes(labeled).T
    return np.sqrt(widths * heights) * image_scales[image_indices], heights / widths


def _select_input_size(labeled: Records, rule: InputSizeRule) -> tuple[int, int]:
    """Return the (width, height) with the median aspect ratio that is just large enough for small objects."""
    widths, heights = labeled.sizes.T
    aspect_ratio = float(np.quantile(widths / heights, 0.5, method="nearest"))
    image_areas = widths * heights
    box_areas = _get_box_sizes(labeled).prod(1)
    relative_sizes = np.sqrt(box_areas / image_areas[labeled.image_indices[labeled.not_ignored]])
    # These are sides of the square that has the input's area.
    required_side = rule.small_object_size / np.percentile(relative_sizes, SMALL_OBJECT_PERCENTILE)
    max_upscaled_side = rule.max_upscale * np.sqrt(np.median(image_areas))
    side = float(np.clip(min(required_side, max_upscaled_side), rule.min_side, rule.max_side))
    return _round_to_divisibility(side * aspect_ratio**0.5), _round_to_divisibility(side * aspect_ratio**-0.5)


def _select_tile_scale(
    labeled: Records, rule: InputSizeRule, input_size: tuple[int, int], is_stretched: bool
) -> float | None:
    """Return the input pixels per original pixel in a tile, or None if whole images at `input_size` do."""
    original_sizes = np.sqrt(_get_box_sizes(labeled).prod(1))
    required_scale = rule.small_object_size / np.percentile(original_sizes, SMALL_OBJECT_PERCENTILE)
    scale = TILE_SCALE_FRACTION * min(float(required_scale), rule.max_upscale)
    untiled_size = np.percentile(
        measure_resized_boxes(labeled, input_size, is_stretched)[0], TILING_PERCENTILE
    )
    tiled_size = scale * np.percentile(original_sizes, TILING_PERCENTILE)
    is_too_small = untiled_size < MAX_SIZE_FRACTION_FOR_TILING * rule.small_object_size
    return scale if is_too_small and tiled_size >= MIN_TILING_MAGNIFICATION * untiled_size else None


def _select_tile_input_size(
    labeled: Records, rule: InputSizeRule, scale: float, overlap: float
) -> tuple[int, int]:
    """Return a (width, height) near `rule.max_side` whose grid covers a typical image with little waste."""

    def select_side(image_side: float) -> int:
        tile_count = max(1, round((image_side / rule.max_side - overlap) / (1 - overlap)))
        side = max(rule.min_side, image_side / (tile_count * (1 - overlap) + overlap))
        return math.ceil(side / SIZE_DIVISIBILITY) * SIZE_DIVISIBILITY

    width, height = scale * np.quantile(labeled.sizes, 0.75, axis=0, method="higher")
    return select_side(width), select_side(height)


def _round_to_divisibility(length: float) -> int:
    return max(1, round(length / SIZE_DIVISIBILITY)) * SIZE_DIVISIBILITY


def _get_box_sizes(labeled: Records) -> NDArray:
    """Return the (N, 2) widths and heights of the boxes that are not ignored."""
    boxes = labeled.boxes[labeled.not_ignored]
    return boxes[:, 2:] - boxes[:, :2]
