"""Whether one image is an affine warp of another, with any change of color.

Textured images are registered by ORB keypoints. Smooth images have too few, and are registered by template
matching over rotations and scales, refined by ECC.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from itertools import product
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from semidet.data.dedup.detail import ECC_CRITERIA
from semidet.data.io.images import load_image
from semidet.structures.records import Record
from semidet.utils.resize import resize_image

# Exports stretch images to a square, so all are compared as squares with these sides.
_KEYPOINT_SIDE = 320
_COMPARISON_SIDE = 96
_ECC_SIDE = 48
_SEARCH_SIDE = 24
_TEMPLATE_SIDE = 16

_MIN_INLIER_COUNT = 12
_MAX_STATIC_DISPLACEMENT = 0.03  # as a fraction of the side
_SEARCH_ANGLES = np.radians(np.arange(0, 360, 15))
_SEARCH_SCALES = (0.7, 0.84, 1, 1.19, 1.42)
_MIN_TEMPLATE_CORRELATION = 0.6
_REFINED_TRANSFORM_COUNT = 4
_MAX_FILL_LEVEL = 16  # rotation and cutout fill with black
_DARK_FILL_FRACTION = 0.25  # of the median gray level
_MIN_OVERLAP_FRACTION = 0.25
_TONE_KNOTS = np.array([0, 0.25, 0.5, 0.65, 0.75, 0.85])  # dense where a brightened copy clips
_MAX_UNEXPLAINED_VARIANCE = 0.1
_MEAN_ERROR_FACTOR = 8.0
_MIN_TOLERANCE = 4.0
_CONTRAST_FACTOR = 0.5

# (2, 3) from a reference image's coordinates to a query image's, both from -0.5 to 0.5.
Transform = NDArray[np.float64]


class RegistrationImage:
    """An image with the features that registration needs, each computed once."""

    def __init__(self, source: str | Record) -> None:
        pixels, _ = load_image(source, lambda *_: (_KEYPOINT_SIDE, _KEYPOINT_SIDE))
        self._gray = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), np.uint8)
        # The median removes salt-and-pepper noise.
        self.pixels = resize_image(
            np.asarray(cv2.medianBlur(pixels, 5), np.uint8), (_COMPARISON_SIDE, _COMPARISON_SIDE)
        )
        luma = np.asarray(cv2.cvtColor(self.pixels, cv2.COLOR_RGB2GRAY), np.uint8)
        # In a dark image, only pixels far below the median are fill. In a black one, fill is undetectable.
        median = float(np.median(luma))
        fill_level = _MAX_FILL_LEVEL if median > 2 * _MAX_FILL_LEVEL else _DARK_FILL_FRACTION * median
        is_content = (luma > fill_level) | (fill_level < 1)
        self.content_mask = cv2.erode(is_content.astype(np.uint8), np.ones((5, 5), np.uint8))

    def resize_gray(self, side: int) -> NDArray[np.float32]:
        return resize_image(self._gray, (side, side)).astype(np.float32)

    @cached_property
    def keypoints(self) -> tuple[NDArray[np.float32], Any]:
        return _detect_keypoints(self._gray)

    @cached_property
    def mirrored_keypoints(self) -> tuple[NDArray[np.float32], Any]:
        points, descriptors = _detect_keypoints(np.ascontiguousarray(self._gray[:, ::-1]))
        return points * np.array([-1, 1], np.float32), descriptors

    @cached_property
    def templates(self) -> NDArray[np.float32]:
        """The normalized center of the image under each of the search transforms."""
        gray, coordinates = self.resize_gray(_SEARCH_SIDE), _get_search_grid()[1]
        return _normalize_rows(
            cv2.remap(gray, coordinates[0], coordinates[1], cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT)
        )

    @cached_property
    def patches(self) -> NDArray[np.float32]:
        """Every normalized window of the templates' size."""
        windows = np.lib.stride_tricks.sliding_window_view(
            self.resize_gray(_SEARCH_SIDE), (_TEMPLATE_SIDE,) * 2
        )
        return _normalize_rows(windows.reshape(-1, _TEMPLATE_SIDE**2))


def is_warped_copy(query: RegistrationImage, reference: RegistrationImage) -> bool:
    """Return whether the images show the same source image, in whole or in part."""
    if _is_same_in_overlap(query, reference, np.eye(2, 3)):
        return True
    for transform in _match_keypoints(query, reference):
        # A fixed camera's background matches in every frame, so there the pixels must agree as well.
        if not _is_static(transform) or _is_same_in_overlap(query, reference, transform):
            return True
    return any(_is_same_in_overlap(query, reference, warp) for warp in _match_templates(query, reference))


def _detect_keypoints(gray: NDArray[np.uint8]) -> tuple[NDArray[np.float32], Any]:
    keypoints, descriptors = cv2.ORB.create(500).detectAndCompute(cv2.equalizeHist(gray), None)
    points = np.array([keypoint.pt for keypoint in keypoints], np.float32).reshape(-1, 2)
    return (points + 0.5) / _KEYPOINT_SIDE - 0.5, descriptors


def _match_keypoints(query: RegistrationImage, reference: RegistrationImage) -> Iterator[Transform]:
    reference_points, reference_descriptors = reference.keypoints
    for is_mirrored in (False, True):
        points, descriptors = query.mirrored_keypoints if is_mirrored else query.keypoints
        if min(len(points), len(reference_points)) < _MIN_INLIER_COUNT:
            continue
        matches = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True).match(descriptors, reference_descriptors)
        if len(matches) < _MIN_INLIER_COUNT:
            continue
        targets = points[[match.queryIdx for match in matches]]
        sources = reference_points[[match.trainIdx for match in matches]]
        transform, inliers = cv2.estimateAffine2D(sources, targets, ransacReprojThreshold=3 / _KEYPOINT_SIDE)
        # One corner is found at several scales, and must count once.
        inlier_count = min(
            len(np.unique(side[inliers.ravel() > 0] * _KEYPOINT_SIDE // 8, axis=0))
            for side in (sources, targets)
        )
        if inlier_count >= _MIN_INLIER_COUNT:
            yield np.asarray(transform, np.float64)


def _is_static(transform: Transform) -> bool:
    """Return whether `transform` is about the identity, a flip or a rotation by right angles."""
    corners = np.array([[-0.5, -0.5, 1], [0.5, -0.5, 1], [-0.5, 0.5, 1], [0.5, 0.5, 1]])
    return bool(np.abs(np.abs(corners @ transform.T) - 0.5).max() <= _MAX_STATIC_DISPLACEMENT)


@cache
def _get_search_grid() -> tuple[NDArray[np.float64], NDArray[np.float32]]:
    """Return (k, 2, 2) linear maps, and the (2, k, template pixels) x and y that each one samples."""
    linear_maps = np.array(
        [
            scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * [mirror, 1]
            for scale, angle, mirror in product(_SEARCH_SCALES, _SEARCH_ANGLES, (1, -1))
        ]
    )
    offsets = np.indices((_TEMPLATE_SIDE,) * 2)[::-1].reshape(2, -1) - (_TEMPLATE_SIDE - 1) / 2
    coordinates = (linear_maps @ offsets).swapaxes(0, 1) + (_SEARCH_SIDE - 1) / 2
    return linear_maps, np.ascontiguousarray(coordinates, np.float32)


def _normalize_rows(rows: NDArray[Any]) -> NDArray[np.float32]:
    centered = rows - rows.mean(1, keepdims=True)
    return centered / (np.linalg.norm(centered, axis=1, keepdims=True) + 1e-3)


def _match_templates(query: RegistrationImage, reference: RegistrationImage) -> Iterator[Transform]:
    correlations = query.templates @ reference.patches.T
    best_correlations = correlations.max(1)
    shift_count = _SEARCH_SIDE - _TEMPLATE_SIDE + 1
    for index in np.argsort(-best_correlations)[:_REFINED_TRANSFORM_COUNT]:
        if best_correlations[index] < _MIN_TEMPLATE_CORRELATION:
            return
        row, column = divmod(correlations[index].argmax(), shift_count)
        center = (np.array([column, row]) - (shift_count - 1) / 2) / _SEARCH_SIDE
        linear_map = _get_search_grid()[0][index]
        warp = _to_pixels(np.column_stack([linear_map, -linear_map @ center]), _ECC_SIDE).astype(np.float32)
        reference_gray, query_gray = (image.resize_gray(_ECC_SIDE) for image in (reference, query))
        reference_mask, query_mask = (image.content_mask[::2, ::2].copy() for image in (reference, query))
        with suppress(cv2.error):  # ECC raises when it diverges
            _, refined = cv2.findTransformECCWithMask(
                reference_gray,
                query_gray,
                reference_mask,
                query_mask,
                warp,
                cv2.MOTION_AFFINE,
                ECC_CRITERIA,
                3,
            )
            center = np.full(2, (_ECC_SIDE - 1) / 2)
            translation = (refined[:, :2] @ center + refined[:, 2] - center) / _ECC_SIDE
            yield np.column_stack([refined[:, :2], translation])


def _to_pixels(transform: Transform, side: int) -> NDArray[np.float64]:
    center = np.full(2, (side - 1) / 2)
    return np.column_stack([transform[:, :2], side * transform[:, 2] + center - transform[:, :2] @ center])


def _is_same_in_overlap(query: RegistrationImage, reference: RegistrationImage, transform: Transform) -> bool:
    warp, size = _to_pixels(transform, _COMPARISON_SIDE), (_COMPARISON_SIDE,) * 2
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped = cv2.warpAffine(query.pixels, warp, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    overlap = cv2.min(cv2.warpAffine(query.content_mask, warp, size, flags=flags), reference.content_mask)
    mask = cv2.erode(overlap, np.ones((5, 5), np.uint8), borderValue=0) > 0
    if mask.mean() < _MIN_OVERLAP_FRACTION:
        return False
    first, second = (
        cv2.GaussianBlur(image.astype(np.float32), (5, 5), 1) for image in (warped, reference.pixels)
    )
    # Either image may be the one that lost its color.
    return _is_recolored(first, second, mask) or _is_recolored(second, first, mask)


def _is_recolored(source: NDArray[Any], target: NDArray[Any], mask: NDArray[np.bool_]) -> bool:
    """Return whether a piecewise linear color map takes `source` to `target` everywhere within `mask`."""
    colors = source[mask].astype(np.float64) / 255
    features = np.column_stack([*((colors - knot).clip(0) for knot in _TONE_KNOTS), np.ones(len(colors))])
    predicted = target.copy()
    predicted[mask] = features @ np.linalg.lstsq(features, target[mask])[0]
    errors = np.abs(predicted - target)[mask]
    if np.square(errors).mean() > _MAX_UNEXPLAINED_VARIANCE * target[mask].var(0).mean():
        return False
    kernel = np.ones((5, 5), np.uint8)
    contrast = np.minimum(
        *(cv2.morphologyEx(image, cv2.MORPH_GRADIENT, kernel) for image in (predicted, target))
    )
    tolerance = max(_MIN_TOLERANCE, _MEAN_ERROR_FACTOR * errors.mean())
    return bool((errors <= tolerance + _CONTRAST_FACTOR * contrast[mask]).all())
