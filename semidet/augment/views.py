"""Weak and strong augmentation. Each view carries the matrix that maps the original image to it."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from semidet.augment.geometric import (
    HFLIP_PROBABILITY,
    Matrix,
    Size,
    build_hflip_matrix,
    build_scale_matrix,
    sample_affine_matrix,
    sample_axis_aligned_matrix,
    transform_boxes,
    warp_image,
)
from semidet.augment.photometric import PhotometricTransform, build_default_pipeline
from semidet.augment.settings import AugmentSettings
from semidet.errors import UserError
from semidet.utils.image_input import decode_image
from semidet.utils.resize import compute_resized_size, resize_image
from semidet.utils.rgb import to_rgb

ImageInput = Tensor | NDArray[np.uint8] | Image.Image

# The keys of a torchvision target, other than "boxes", that have one entry per box.
PER_BOX_KEYS = ("labels", "iscrowd", "difficult")


class View(NamedTuple):
    image: Tensor  # (3, H, W) uint8
    matrix: Tensor  # (3, 3) float64, from the original image's pixels to this view's


class ViewPair(NamedTuple):
    """The two views of one unlabeled image: `weak` for the teacher and `strong` for the student."""

    weak: View
    strong: View
    id: int | str | None = None  # identifies the image; if set, its pseudo-labels are cached
    sequence: str | None = None  # the video of a frame, for temporal smoothing
    time: float | None = None  # the frame's timestamp in `sequence`

    @property
    def weak_to_strong(self) -> Tensor:
        """The (3, 3) matrix from the weak view's pixels to the strong view's."""
        return self.strong.matrix @ torch.linalg.inv(self.weak.matrix)


class _WarpParams(NamedTuple):
    matrix: Matrix  # (3, 3), from the resized image to the strong view
    output_size: Size


class Views:
    """Builds augmented views at the input size of a detector with this `min_size` and `max_size`.

    An image is a (C, H, W) tensor (uint8, or floats in [0, 1]), an (H, W, 3) uint8 array, or a PIL image,
    whose EXIF orientation is applied. If a method's `rng` is None, it is seeded from torch's global
    generator, which `DataLoader` reseeds for each worker and epoch.

    Args:
        settings: The strength of the strong augmentation.
        canvas: One (width, height) for all strong views, so that a batch needs no padding. By default, each
            strong view has the size of its weak view.
        pixels: An albumentations `Compose` that replaces the default photometric transforms.
        fixed_size: The (width, height) to which every image is stretched, for a fixed-size detector.
        unflipped: The labels of classes that a flip would change into other classes. It disables hflip and
            rot90 for labeled images that contain one, and for all unlabeled images, which may.
    """

    def __init__(
        self,
        min_size: int = 800,
        max_size: int = 1333,
        settings: AugmentSettings | None = None,
        canvas: Size | None = None,
        pixels: Any = None,
        fixed_size: Size | None = None,
        unflipped: Iterable[int] = (),
    ) -> None:
        self.min_size = min_size
        self.max_size = max_size
        self.canvas = canvas
        self.fixed_size = fixed_size
        # A subclass such as the training config may hold a user's Dataset, which a worker cannot unpickle.
        values = {name: value for name, value in settings or () if name in AugmentSettings.model_fields}
        self.settings = AugmentSettings(**values)
        self.unflipped = set(unflipped)
        self._photometric_transform = PhotometricTransform(
            build_default_pipeline(self.settings) if pixels is None else pixels
        )

    def get_resized_size(self, width: int, height: int) -> Size:
        """Return the width and height at which the detector sees an image of this size."""
        return self.fixed_size or compute_resized_size(width, height, self.min_size, self.max_size)

    def pair(self, image: ImageInput, rng: np.random.Generator | None = None) -> ViewPair:
        """Build the weak view (resize and hflip) and the strong view of an unlabeled image.

        Args:
            image: A (3, H, W) tensor, a PIL image or an (H, W, 3) uint8 array.
            rng: The source of randomness. By default it is seeded from torch's generator.

        Returns:
            Both views, each with the (3, 3) `matrix` that maps the pixels of `image` to its own.
        """
        rng = rng or create_rng()
        resized, matrix = self._resize_input(image)
        allow_reorientation = not self.unflipped
        warp = self._sample_warp_params(_get_size(resized), rng, allow_reorientation)
        strong = self._apply_strong_augmentation(resized, matrix, warp, rng)
        if self.settings.flip and allow_reorientation and rng.random() < HFLIP_PROBABILITY:
            resized = resized[:, ::-1]
            matrix = build_hflip_matrix(resized.shape[1]) @ matrix
        return ViewPair(_build_view(resized.copy(), matrix), strong)

    def labeled(
        self, image: ImageInput, target: dict[str, Any], rng: np.random.Generator | None = None
    ) -> tuple[Tensor, dict[str, Any]]:
        """Apply strong augmentation to a labeled image.

        Args:
            image: A (3, H, W) tensor, a PIL image or an (H, W, 3) uint8 array.
            target: `boxes` (N, 4) in xyxy pixels of `image`, and any of `PER_BOX_KEYS`, each (N,).
            rng: The source of randomness. By default it is seeded from torch's generator.

        Returns:
            The (3, H, W) uint8 view, and a new target with the boxes that remain visible in it.
        """
        rng = rng or create_rng()
        resized, matrix = self._resize_input(image)
        labels = torch.as_tensor(target["labels"]).tolist() if self.unflipped else ()
        warp = self._sample_warp_params(_get_size(resized), rng, self.unflipped.isdisjoint(labels))
        view = self._apply_strong_augmentation(resized, matrix, warp, rng)
        original_boxes = torch.as_tensor(target["boxes"]).as_subclass(Tensor).float().reshape(-1, 4)
        boxes, keep_mask = transform_boxes(original_boxes, view.matrix, torch.tensor(warp.output_size))
        fields = {key: torch.as_tensor(target[key])[keep_mask] for key in PER_BOX_KEYS if key in target}
        return view.image, fields | {"boxes": boxes[keep_mask]}

    def augment_crop(self, crop: NDArray[np.uint8], rng: np.random.Generator) -> View:
        """Return a strong view of a whole (H, W, 3) crop of an unlabeled image, in an output of its own size.

        It has no rotation or shear, which would loosen the boxes and leave the corners empty.
        """
        size = _get_size(crop)
        linear = sample_axis_aligned_matrix(self.settings, rng, allow_reorientation=not self.unflipped)
        output_size = np.maximum(1, (np.abs(linear[:2, :2]) @ size).round()).astype(int)
        # These steps keep the edges exact, whereas a warp would blend them with its border color.
        is_transposed = linear[0, 0] == 0
        matrix = np.sign(linear)
        if is_transposed:
            crop = crop.transpose(1, 0, 2)
        signs = matrix[:2, :2].sum(1).astype(int)
        resized = resize_image(
            np.ascontiguousarray(crop[:: signs[1], :: signs[0]]), tuple(output_size.tolist())
        )
        matrix[:2, 2] = np.where(signs < 0, _get_size(crop), 0)
        matrix = build_scale_matrix(_get_size(crop), _get_size(resized)) @ matrix
        return _build_view(self._photometric_transform(resized, rng), matrix)

    def _resize_input(self, image: ImageInput) -> tuple[NDArray[np.uint8], Matrix]:
        """Return `image` as an (H, W, 3) array at the detector's input size, and the resize matrix."""
        array = _to_array(image)
        size = self.get_resized_size(*_get_size(array))
        return resize_image(array, size), build_scale_matrix(_get_size(array), size)

    def _sample_warp_params(
        self, image_size: Size, rng: np.random.Generator, allow_reorientation: bool
    ) -> _WarpParams:
        output_size = self.canvas or image_size
        matrix = sample_affine_matrix(image_size, output_size, self.settings, rng, allow_reorientation)
        return _WarpParams(matrix, output_size)

    def _apply_strong_augmentation(
        self, image: NDArray[np.uint8], resize_matrix: Matrix, warp: _WarpParams, rng: np.random.Generator
    ) -> View:
        """Apply the photometric transforms, which sample their own parameters from `rng`, and then `warp`."""
        size = _get_size(image)
        # `warp_image` does not antialias, so any downscaling is done first.
        downscale_factor = min(1, abs(np.linalg.det(warp.matrix)) ** 0.5)
        width, height = np.maximum(1, np.multiply(size, downscale_factor).round())
        image = self._photometric_transform(resize_image(image, (int(width), int(height))), rng)
        image = warp_image(image, warp.matrix @ build_scale_matrix(_get_size(image), size), warp.output_size)
        return _build_view(image, warp.matrix @ resize_matrix)


def build_identity_view(image: ImageInput) -> View:
    """Return a copy of `image` as a view, with no resize and no augmentation."""
    return _build_view(_to_array(image).copy(), np.eye(3))


def create_rng() -> np.random.Generator:
    """Return a generator seeded from torch's global generator and the rank, so that ranks differ."""
    seed = int(torch.randint(2**62, (), device="cpu"))
    return np.random.default_rng([seed, int(os.environ.get("RANK", 0))])


def _get_size(image: NDArray[np.uint8]) -> Size:
    return image.shape[1], image.shape[0]


def _build_view(image: NDArray[np.uint8], matrix: Matrix) -> View:
    return View(torch.from_numpy(image).permute(2, 0, 1), torch.from_numpy(matrix))


def _to_array(image: ImageInput) -> NDArray[np.uint8]:
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,):
        return image
    is_chw_tensor = isinstance(image, Tensor) and image.ndim == 3 and len(image) in (1, 3)
    if is_chw_tensor or isinstance(image, Image.Image):
        return to_rgb(decode_image(image, "An image"))
    actual = f"{image.dtype} of shape {tuple(image.shape)}" if hasattr(image, "shape") else type(image)
    raise UserError(
        f"An image is {actual}. Pass a single (3, H, W) tensor, (H, W, 3) uint8 array or PIL image."
    )
