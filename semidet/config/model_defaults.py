"""The default FPN levels, anchors and RoI count, derived from the labeled boxes."""

import numpy as np
from numpy.typing import NDArray

from semidet.augment.copy_paste import MIN_PASTES_PER_IMAGE, estimate_paste_count
from semidet.config.resolution import (
    SMALL_OBJECT_PERCENTILE,
    ResolvedResolution,
    build_tiler,
    measure_resized_boxes,
    resolve_resolution,
)
from semidet.config.sections import ModelSettings
from semidet.data import Records
from semidet.modeling.model_zoo import MODEL_ZOO
from semidet.utils.device import DeviceConfig

LARGE_OBJECT_PERCENTILE = 95
MAX_OBJECT_SIZE_FOR_STRIDE_4 = 10
MIN_MEDIAN_SIZE_FOR_STRIDE_32 = 200
MIN_ANCHOR_RATIO_STEP = 1.5
CROWDED_IMAGE_PERCENTILE = 90
ROIS_PER_OBJECT = 8
MIN_ROIS = 48
MAX_ROIS = 512


class ResolvedModelSettings(ResolvedResolution, ModelSettings):
    """`stages`, `anchor_sizes`, `anchor_ratios` and `rois` stay None if `model` has no such setting."""

    backbone: str
    frozen_stages: int


def resolve_model_settings(
    requested: ModelSettings, labeled: Records, device_config: DeviceConfig, *, uses_rot90: bool = False
) -> ResolvedModelSettings:
    """Derive the model settings that `requested` leaves as None.

    Args:
        uses_rot90: Whether augmentation rotates images by 90 degrees, which inverts aspect ratios.
    """
    resolution = resolve_resolution(requested, labeled, device_config)
    preset = MODEL_ZOO[resolution.model]
    tiles = build_tiler(resolution, labeled).cut_grid(labeled)
    object_sizes, aspect_ratios = measure_resized_boxes(
        tiles, resolution.image_size, preset.has_fixed_input_size
    )
    if uses_rot90:
        aspect_ratios = np.append(aspect_ratios, 1 / aspect_ratios)
    stages = requested.stages or _select_stages(object_sizes)
    crowded_box_count = np.percentile(tiles.object_counts, CROWDED_IMAGE_PERCENTILE)
    # `ROIS_PER_OBJECT` allows for the minimum number of pastes.
    crowded_box_count += estimate_paste_count(object_sizes, resolution.image_size) - MIN_PASTES_PER_IMAGE
    data_defaults = {
        "stages": stages,
        "anchor_sizes": _select_anchor_sizes(object_sizes, stages),
        "anchor_ratios": _select_anchor_ratios(aspect_ratios),
        "rois": int(np.clip(ROIS_PER_OBJECT * crowded_box_count, MIN_ROIS, MAX_ROIS)),
    }
    defaults = {
        **preset.settings,
        **{key: data_defaults[key] for key in preset.data_dependent_keys},
        "frozen_stages": 0 if requested.weights == "random" else 1,
    }
    overrides = requested.model_dump(include=set(ModelSettings.model_fields), exclude_none=True)
    return ResolvedModelSettings.model_validate(defaults | overrides | dict(resolution))


def _select_stages(object_sizes: NDArray) -> tuple[int, ...]:
    """Use stride 4 only for very small objects, and stride 32 only for very large ones.

    The last stage holds three quarters of a ResNet's weights, and slows convergence in a short run.
    """
    small_size, median_size = np.percentile(object_sizes, [SMALL_OBJECT_PERCENTILE, 50])
    first_stage = 1 if small_size < MAX_OBJECT_SIZE_FOR_STRIDE_4 else 2
    last_stage = 4 if median_size > MIN_MEDIAN_SIZE_FOR_STRIDE_32 else 3
    return tuple(range(first_stage, last_stage + 1))


def _select_anchor_sizes(object_sizes: NDArray, stages: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """Return two sizes for each stage and for the subsampled level above them, in geometric progression."""
    small_size, large_size = np.percentile(object_sizes, [SMALL_OBJECT_PERCENTILE, LARGE_OBJECT_PERCENTILE])
    finest_stride = 2 ** (stages[0] + 1)
    level_count = len(stages) + 1
    min_anchor = np.clip(0.8 * small_size, 1.5 * finest_stride, 4 * finest_stride)
    max_anchor = max(large_size, min_anchor * 2 ** (level_count - 0.5))
    sizes = np.geomspace(min_anchor, max_anchor, 2 * level_count)
    return tuple((round(smaller), round(larger)) for smaller, larger in sizes.reshape(-1, 2).tolist())


def _select_anchor_ratios(aspect_ratios: NDArray) -> tuple[float, ...]:
    wide, median, tall = np.percentile(aspect_ratios, [10, 50, 90])
    ratios = (min(wide, median / MIN_ANCHOR_RATIO_STEP), median, max(tall, median * MIN_ANCHOR_RATIO_STEP))
    return tuple(round(float(ratio), 3) for ratio in ratios)
