"""A faster `GeneralizedRCNNTransform`: resizing, normalization and padding into a channels-last batch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from semidet.errors import UserError
from semidet.ops import dispatch
from semidet.ops.dispatch import is_unmodified_module
from semidet.utils.tensors import to_device

# Float images must be in 0..1. Normalized images stay well below this limit, and those in 0..255 exceed it.
MAX_FLOAT_PIXEL_VALUE = 16.0


class ImageBatch:
    """The input of a detector's backbone, with the boxes scaled to match.

    Args:
        images: B images of shape (C, H, W), uint8 or float in 0..1, on any device.
        boxes: (B, M, 4) xyxy in the pixels of `images`.
    """

    def __init__(
        self,
        transform: GeneralizedRCNNTransform,
        images: Sequence[Tensor],
        device: torch.device,
        boxes: Tensor | None = None,
    ) -> None:
        check_images(images)
        self._transform = transform
        self._has_default_transform = is_unmodified_module(transform, GeneralizedRCNNTransform)
        self._original_shapes = [(image.shape[1], image.shape[2]) for image in images]
        boxes = torch.zeros(len(images), 0, 4, device=device) if boxes is None else boxes
        is_packable = (
            self._has_default_transform
            and not dispatch.is_cpu(boxes)
            and all(image.is_cpu and image.dtype == torch.uint8 for image in images)
            and all(_has_target_size(transform, image) for image in images)
        )
        images = images if is_packable else [to_device(image, device) for image in images]
        if is_packable:
            self.image_shapes = self._original_shapes
            self.tensors = _upload_and_normalize(transform, images, device)
        elif self._has_default_transform:
            resized = [
                image if _has_target_size(transform, image) else transform.resize(_to_float(image))[0]
                for image in images
            ]
            self.image_shapes = [(image.shape[1], image.shape[2]) for image in resized]  # (height, width)
            self.tensors = _normalize_and_pad(transform, resized)
        else:
            image_list, targets = transform(
                [_to_float(image) for image in images], [{"boxes": image_boxes} for image_boxes in boxes]
            )
            self.image_shapes = image_list.image_sizes
            self.tensors = image_list.tensors
            boxes = torch.stack([target["boxes"] for target in targets])
        sizes = torch.tensor([self.image_shapes, self._original_shapes], dtype=torch.float32).flip(-1)
        self.sizes, original_sizes = to_device(sizes, device)  # (B, 2) width and height after resizing
        self._scales = (self.sizes / original_sizes).repeat(1, 2)[:, None]
        self.boxes = boxes * self._scales if self._has_default_transform else boxes
        max_values = [image.amax() for image in images if image.is_floating_point()]
        if max_values and torch.stack(max_values).amax() > MAX_FLOAT_PIXEL_VALUE:
            raise UserError(
                "Float images must hold values in 0..1, but these are far larger. "
                "Divide them by 255, or pass uint8 tensors."
            )

    def to_image_list(self, image_slice: slice = slice(None)) -> ImageList:
        return ImageList(self.tensors[image_slice], self.image_shapes[image_slice])

    def restore_boxes(self, boxes: Tensor) -> Tensor:
        """Scale (B, N, 4) boxes from the resized images back to the original ones."""
        if self._has_default_transform:
            return boxes / self._scales
        results = self._transform.postprocess(
            [{"boxes": image_boxes} for image_boxes in boxes], self.image_shapes, self._original_shapes
        )
        return torch.stack([result["boxes"] for result in results])


def check_images(images: Sequence[Tensor]) -> None:
    """Raise a `UserError` unless `images` is a non-empty sequence of (C, H, W) uint8 or float tensors."""
    if len(images) == 0:
        raise UserError("The batch holds no images. Pass at least one (C, H, W) tensor.")
    for index, image in enumerate(images):
        if not isinstance(image, Tensor):
            raise UserError(f"Image {index} is a {type(image).__name__}. Pass a (C, H, W) tensor.")
        channels_last = image.ndim == 3 and image.shape[2] == 3 and image.shape[0] > 4
        if image.ndim != 3 or channels_last or not (image.is_floating_point() or image.dtype == torch.uint8):
            raise UserError(
                f"Image {index} is {image.dtype} of shape {tuple(image.shape)}. "
                "Pass (C, H, W), as uint8 or as floats in 0..1."
            )


def _to_float(image: Tensor) -> Tensor:
    return image.float() if image.is_floating_point() else image / 255


def _has_target_size(transform: GeneralizedRCNNTransform, image: Tensor) -> bool:
    """Return whether `transform.resize` would keep the size of `image`, as it does for augmented views."""
    if transform.fixed_size is not None:
        return tuple(transform.fixed_size) == image.shape[:0:-1]
    short_side, long_side = sorted(image.shape[1:])
    has_single_size = len(transform.min_size) == 1 or not transform.training
    return has_single_size and min(transform.min_size[-1] / short_side, transform.max_size / long_side) == 1


def _compute_batch_shape(
    transform: GeneralizedRCNNTransform, images: Sequence[Tensor]
) -> tuple[int, int, int, int]:
    """Return the padded (B, H, W, C)."""
    size_divisible = transform.size_divisible
    height, width = (
        math.ceil(max(image.shape[axis] for image in images) / size_divisible) * size_divisible
        for axis in (1, 2)
    )
    return len(images), height, width, len(transform.image_mean)


def _compute_row_normalization(
    transform: GeneralizedRCNNTransform, width: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (width * C,) scale for float pixels, scale for uint8 pixels, and shift."""
    # Statistics are tiled along a whole row, because a loop over three channels does not vectorize.
    statistics = torch.tensor([list(transform.image_mean), list(transform.image_std)]).repeat(1, width)
    mean, std = to_device(statistics, device)
    return 1 / std, 1 / (255 * std), -mean / std


def _normalize_and_pad(transform: GeneralizedRCNNTransform, images: Sequence[Tensor]) -> Tensor:
    batch = torch.zeros(_compute_batch_shape(transform, images), device=images[0].device)
    float_scale, uint8_scale, shift = _compute_row_normalization(transform, batch.shape[2], batch.device)
    for padded_image, image in zip(batch, images, strict=True):
        rows = padded_image[: image.shape[1], : image.shape[2]].copy_(image.permute(1, 2, 0)).flatten(1)
        scale = float_scale if image.is_floating_point() else uint8_scale
        rows.mul_(scale[: rows.shape[1]]).add_(shift[: rows.shape[1]])
    return batch.permute(0, 3, 1, 2)


def _upload_and_normalize(
    transform: GeneralizedRCNNTransform, images: Sequence[Tensor], device: torch.device
) -> Tensor:
    """Compute `_normalize_and_pad` for uint8 `images` on the host, with one upload and batched kernels."""
    _, height, width, _ = shape = _compute_batch_shape(transform, images)
    # The buffer is channels-last like decoded images and their views, so that the host copies whole rows.
    packed = torch.empty(shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
    for padded_image, image in zip(packed, images, strict=True):
        padded_image[: image.shape[1], : image.shape[2]] = image.permute(1, 2, 0)
    batch = to_device(packed, device).float()
    _, scale, shift = _compute_row_normalization(transform, width, device)
    batch.flatten(2).mul_(scale).add_(shift)
    heights, widths = to_device(torch.tensor([image.shape[1:] for image in images]), device).T[
        ..., None, None
    ]
    is_padding = (torch.arange(height, device=device)[:, None] >= heights) | (
        torch.arange(width, device=device) >= widths
    )
    return batch.masked_fill_(is_padding[..., None], 0).permute(0, 3, 1, 2)
