"""Contrast-independent comparison of aligned images.

Illumination is common to all images of one rig, and the rest of a low-contrast image may be smaller than any
fixed tolerance. A band-pass filter removes the illumination and most of the compression noise. The remaining
detail identifies the image.
"""

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from semidet.structures.records import Record

MIN_GAIN = 2 / 3  # the contrast ratio between an image and its copy
MAX_GAIN = 3 / 2
_BRIGHTNESS_TOLERANCE = 4.0
_NOISE_SIGMA = 1.0  # in cells
_ILLUMINATION_SIGMA = 4.0
_MIN_SHARED_VARIANCE = 0.85
# Resizing erases the record of an earlier, coarser compression, so its artifacts need a margin of their own.
_MIN_RESIZED_SHARED_VARIANCE = 0.75
_ROUNDING_VARIANCE = 0.01
_QUANTIZATION_VARIANCE_FACTOR = 0.03  # what the band-pass filter leaves of a quantization step, squared
_WEBP_QUANTIZATION_STEP = 4.0  # its header does not tell
_MAX_FINE_QUANTIZATION_STEP = 6.0  # a larger step raises the tolerance in proportion
_SATURATED_LEVEL = 250
_MAX_CROP_FRACTION = 0.04  # of the shorter side, at each edge
ECC_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 25, 1e-4)
# The tolerance is this multiple of the mean error, in gray levels between the two limits.
_MEAN_ERROR_FACTOR = 9.0
_MIN_TOLERANCE = 2.5
_MAX_TOLERANCE = 9.0
_CONTRAST_FACTOR = 0.55


def is_plausible_brightness(
    first_mean: NDArray, first_std: NDArray, second_mean: NDArray, second_std: NDArray
) -> NDArray[np.bool_]:
    """Return whether a copy can differ this much in mean. Only its brightness identifies a flat image."""
    gain = np.clip((first_std + 0.5) / (second_std + 0.5), MIN_GAIN, MAX_GAIN)
    difference = np.minimum(np.abs(first_mean - second_mean), np.abs(first_mean - gain * second_mean))
    return difference <= _BRIGHTNESS_TOLERANCE + 4 * np.minimum(first_std, second_std)


def read_quantization_step(source: str | Record) -> float:
    """Return the step, in gray levels, to which the file's compression rounds the mean of a block."""
    if isinstance(source, Record) and source.load_pixels is not None:
        return 0
    with Image.open(source if isinstance(source, str) else source.path) as image:
        if tables := getattr(image, "quantization", None):
            return tables[min(tables)][0] / 8
        return _WEBP_QUANTIZATION_STEP if image.format in ("WEBP", "AVIF") else 0


def has_same_detail(
    first: NDArray[np.uint8], second: NDArray[np.uint8], quantization_step: float, is_resized: bool
) -> bool:
    """Return whether two (h, w) images have the same detail everywhere, allowing for a slight crop."""
    tolerance_scale = max(1, quantization_step / _MAX_FINE_QUANTIZATION_STEP)

    def is_match(a: NDArray[np.uint8], b: NDArray[np.uint8]) -> bool:
        is_shared = has_shared_detail(a, b, quantization_step, is_resized)
        return is_shared and not has_local_change(a, b, tolerance_scale)

    return is_match(first, second) or ((aligned := _align(first, second)) is not None and is_match(*aligned))


def _align(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> tuple[NDArray, NDArray] | None:
    """Return the overlap of the images after ECC registration, or None if no small warp relates them."""
    height, width = first.shape
    margin = 1 + int(_MAX_CROP_FRACTION * min(height, width))
    if min(height, width) <= 4 * margin:
        return None
    template, moving = _extract_detail(first), _extract_detail(second)
    identity = np.eye(2, 3, dtype=np.float32)
    try:
        _, warp = cv2.findTransformECC(template, moving, identity.copy(), cv2.MOTION_AFFINE, ECC_CRITERIA)
    except cv2.error:  # ECC raises when it diverges
        return None
    corners = np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
    # Without a displacement there is no crop, and the margin would only hide a change.
    if not 1 <= np.abs((warp - identity) @ corners).max() <= margin:
        return None
    warped = cv2.warpAffine(second, warp, (width, height), flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)
    return first[margin:-margin, margin:-margin], warped[margin:-margin, margin:-margin]


def has_shared_detail(
    first: NDArray[np.uint8], second: NDArray[np.uint8], quantization_step: float, is_resized: bool = False
) -> bool:
    """Return whether the (h, w) image with less detail has most of it in common with the other.

    The criterion is one-sided because compression both removes detail and adds artifacts. `is_resized`
    says that the two files differ in size.
    """
    first_detail, second_detail = _extract_detail(first), _extract_detail(second)
    min_variance = min(np.square(first_detail).mean(), np.square(second_detail).mean())
    covariance = (first_detail * second_detail).mean()
    noise_variance = _ROUNDING_VARIANCE + _QUANTIZATION_VARIANCE_FACTOR * quantization_step**2
    if is_resized and covariance >= _MIN_RESIZED_SHARED_VARIANCE * min_variance:
        return True
    return bool(covariance >= _MIN_SHARED_VARIANCE * min_variance - noise_variance)


def has_local_change(first: NDArray[np.uint8], second: NDArray[np.uint8], tolerance_scale: float = 1) -> bool:
    """Return whether two (h, w) images differ in some region by more than their noise explains."""
    gain = np.sqrt(np.clip((first.std() + 0.5) / (second.std() + 0.5), MIN_GAIN, MAX_GAIN))
    errors = np.abs(_extract_detail(first) / gain - _extract_detail(second) * gain)
    tolerance = tolerance_scale * np.clip(_MEAN_ERROR_FACTOR * errors.mean(), _MIN_TOLERANCE, _MAX_TOLERANCE)
    contrast = np.minimum(_compute_local_range(first), _compute_local_range(second))
    # A brightened copy loses the detail that it clips.
    is_unclipped = cv2.dilate(np.maximum(first, second), np.ones((9, 9), np.uint8)) < _SATURATED_LEVEL
    return bool((errors > tolerance + _CONTRAST_FACTOR * contrast)[is_unclipped].any())


def _extract_detail(image: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Difference of Gaussians. Odd reflection keeps an illumination gradient out of the border."""
    margin = int(2 * _ILLUMINATION_SIGMA)
    padded = np.pad(_blur(image.astype(np.float32), _NOISE_SIGMA), margin, "reflect", reflect_type="odd")
    return (padded - _blur(padded, _ILLUMINATION_SIGMA))[margin:-margin, margin:-margin]


def _compute_local_range(image: NDArray[np.uint8]) -> NDArray[np.float32]:
    smooth = _blur(image.astype(np.float32), _NOISE_SIGMA)
    return np.asarray(cv2.morphologyEx(smooth, cv2.MORPH_GRADIENT, np.ones((7, 7), np.uint8)), np.float32)


def _blur(image: NDArray[np.float32], sigma: float) -> NDArray[np.float32]:
    size = int(4 * sigma) + 1
    return np.asarray(cv2.GaussianBlur(image, (size, size), sigma), np.float32)
