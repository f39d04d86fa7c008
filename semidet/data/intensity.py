"""One intensity mapping for all the high-bit-depth images of a data set."""

from typing import NamedTuple

import numpy as np

from semidet.data.io.images import read_high_bit_depth
from semidet.data.records import Records
from semidet.errors import UserError
from semidet.structures.records import Record
from semidet.utils.prefetch import prefetch_map
from semidet.utils.rgb import (
    DEFAULT_INTENSITY,
    IntensityMapping,
    choose_limits,
    estimate_value_range,
    fill_invalid,
)

MAX_SAMPLED_IMAGES = 128  # of the labeled images, and of the unlabeled ones
OUTLIER_IMAGE_FRACTION = 0.1
MAX_OUTLIER_DISTANCE = 3  # in widths of the range that the other images span
HEADROOM_FRACTION = 0.05  # for values that the sample lacks
MIN_SENSOR_FRACTION = 0.5  # of a bit depth, for the limits to be rounded to it
MIN_INHERITED_FRACTION = 0.25


class _ImageRange(NamedTuple):
    low: float
    high: float
    is_float: bool
    object_medians: list[float]


def estimate_intensity_mapping(
    labeled: Records, unlabeled: Records, inherited: IntensityMapping = DEFAULT_INTENSITY
) -> IntensityMapping:
    """Estimate limits that cover the training images, except hot pixels, nodata and outlier images.

    Args:
        labeled: The training images. The limits always cover their objects.
        unlabeled: The unlabeled images.
        inherited: The mapping of the model that training starts from. It is returned if it suits the images.
    """
    groups = [ranges for records in (labeled, unlabeled) if (ranges := _sample_ranges(records))]
    if not groups:
        return inherited if inherited.limits else DEFAULT_INTENSITY
    ranges = [image for group in groups for image in group]
    inliers = [median for image in ranges for median in image.object_medians]
    for group in groups:
        inliers += [
            np.quantile([image.low for image in group], OUTLIER_IMAGE_FRACTION, method="higher"),
            np.quantile([image.high for image in group], 1 - OUTLIER_IMAGE_FRACTION, method="lower"),
        ]
    low, high = min(inliers), max(inliers)
    max_distance = MAX_OUTLIER_DISTANCE * (high - low) or np.inf
    extremes = [value for image in ranges for value in (image.low, image.high)]
    inliers += [value for value in extremes if low - max_distance <= value <= high + max_distance]
    low, high = float(min(inliers)), float(max(inliers))
    if inherited.limits and _covers_range(inherited.limits, low, high):
        return inherited
    limits = choose_limits(low, high, MIN_SENSOR_FRACTION)
    if limits == (low, high) and low != 0:
        limits = (low - HEADROOM_FRACTION * (high - low), high + HEADROOM_FRACTION * (high - low))
    if limits[0] == limits[1]:
        return DEFAULT_INTENSITY
    return IntensityMapping((float(limits[0]), float(limits[1])), any(image.is_float for image in ranges))


def _covers_range(limits: tuple[float, float], low: float, high: float) -> bool:
    """Whether `limits` neither clip much of the range nor compress it."""
    overlap = min(high, limits[1]) - max(low, limits[0])
    return overlap >= max((1 - HEADROOM_FRACTION) * (high - low), MIN_INHERITED_FRACTION * np.ptp(limits))


def _sample_ranges(records: Records) -> list[_ImageRange]:
    # Video frames and JPEG files have 8 bits, and must not crowd the others out of the sample.
    paths = np.strings.lower(records.packed_paths)
    candidates = np.flatnonzero(~np.strings.endswith(paths, b".jpg") & ~np.strings.endswith(paths, b".jpeg"))
    indices = np.random.default_rng(0).permutation(candidates)[:MAX_SAMPLED_IMAGES]
    return [image for image in prefetch_map(_measure_range, records.select(indices)) if image]


def _measure_range(record: Record) -> _ImageRange | None:
    try:
        pixels = read_high_bit_depth(record)
    except UserError:  # the loader that trains on the image reports it
        return None
    if pixels is None or (value_range := estimate_value_range(values := fill_invalid(pixels))) is None:
        return None
    boxes = record.boxes.round().astype(int).clip(0)
    crops = (values[top:bottom, left:right] for left, top, right, bottom in boxes)
    medians = [float(np.nanmedian(crop)) for crop in crops if not np.isnan(crop).all()]
    return _ImageRange(*value_range, pixels.dtype.kind == "f", medians)
