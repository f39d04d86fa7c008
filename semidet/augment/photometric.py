"""Photometric transforms, which never move a box. No other module imports albumentations."""

import copy
import os
import random
import threading

import numpy as np
from numpy.typing import NDArray

from semidet.augment.settings import AugmentSettings
from semidet.errors import UserError
from semidet.utils.rgb import MEAN_COLOR

# Without this, importing albumentations sends a version check over the network.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")

import albumentations as A
from albumentations.augmentations.dropout.transforms import BaseDropout

CUTOUT_SIZE_RANGE = (0.05, 0.2)  # as fractions of the image's width and height


def build_default_pipeline(settings: AugmentSettings) -> A.Compose:
    """Return color jitter, Gaussian blur, Gaussian noise and cutout, with the probabilities in `settings`."""
    return A.Compose(
        [
            A.ColorJitter(brightness=0.4, contrast=0.4, saturation=0.4, hue=0.03, p=settings.color),
            A.GaussianBlur(sigma_limit=(0.3, 1.5), p=settings.blur),
            A.GaussNoise(std_range=(0.01, 0.05), p=settings.noise),
            A.CoarseDropout(
                num_holes_range=(1, 3),
                hole_height_range=CUTOUT_SIZE_RANGE,
                hole_width_range=CUTOUT_SIZE_RANGE,
                fill=MEAN_COLOR,
                p=settings.cutout,
            ),
        ]
    )


class PhotometricTransform:
    """Runs an albumentations pipeline with the caller's random generator, in any thread or process.

    Raises:
        UserError: If `pipeline` contains a geometric transform.
    """

    def __init__(self, pipeline: A.BaseCompose) -> None:
        _validate_photometric(pipeline)
        self._pipeline = pipeline
        # A pipeline stores its random generators, so each thread needs its own copy.
        self._pipelines_by_thread: dict[int, A.BaseCompose] = {}

    def __call__(self, image: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
        thread_id = threading.get_ident()
        if thread_id not in self._pipelines_by_thread:
            self._pipelines_by_thread[thread_id] = copy.deepcopy(self._pipeline)
        pipeline = self._pipelines_by_thread[thread_id]
        # `set_random_seed` would give every transform the same stream, which correlates their activation.
        pipeline.set_random_state(rng, random.Random(int(rng.integers(2**63))))
        result = pipeline(image=image)["image"]
        if result.dtype != np.uint8:
            raise UserError(
                f"The `pixels` pipeline returned {result.dtype}, not uint8. "
                "Remove Normalize or ToFloat from it: the detector normalizes its own input."
            )
        return result


def _validate_photometric(transform: A.BaseCompose | A.BasicTransform) -> None:
    if isinstance(transform, A.BaseCompose):
        for child in transform.transforms:
            _validate_photometric(child)
    elif not isinstance(transform, A.ImageOnlyTransform | BaseDropout | A.PixelDropout | A.NoOp):
        raise UserError(
            f"The `pixels` pipeline contains {type(transform).__name__}, which may misalign the image and "
            "its boxes. Remove it, and configure geometric transforms with AugmentSettings."
        )
