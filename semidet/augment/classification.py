"""FixMatch's weak and strong augmentation for image classification, applied to a whole batch at once."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from semidet.errors import UserError
from semidet.losses._checks import check_fraction, check_not_negative

# Takes (N, C, H, W) float images and (N, 1, 1, 1) strengths in [-1, 1], where 0 has the least effect.
Operation = Callable[[Tensor, Tensor], Tensor]

FILL_VALUE = 0.5  # gray
HFLIP_PROBABILITY = 0.5
# The limits of the RandAugment operations, reached at a strength of -1 or 1.
MAX_BLEND_WEIGHT = 0.95
MAX_DROPPED_BITS = 4
MAX_ROTATION_DEGREES = 30
MAX_SHEAR = 0.3
MAX_TRANSLATION = 0.6  # in normalized coordinates, in which the image spans [-1, 1]
VALUE_RANGE_TOLERANCE = 1e-3  # admits the rounding error of an earlier resize


def weak_augment[Images: (Tensor, Image.Image)](
    images: Images, *, max_shift: float = 0.125, flip: bool = True, generator: torch.Generator | None = None
) -> Images:
    """Apply a random hflip and a random integer translation with reflection padding to each image.

    Args:
        images: A PIL image, or a (C, H, W) or (N, C, H, W) tensor of any dtype and value range.
        max_shift: The maximum translation, as a fraction of the height and of the width.
        flip: Set it to False if a flip can change the class, as with digits.
        generator: A CPU generator. The default is torch's global one, which `DataLoader` seeds per worker.

    Returns:
        New images with the type, shape and dtype of `images`.
    """
    check_fraction(max_shift, "max_shift")
    batch = _to_batch(images)
    batch_size, _, height, width = batch.shape
    rows = _sample_shifted_indices(batch_size, height, max_shift, generator)
    columns = _sample_shifted_indices(batch_size, width, max_shift, generator)
    if flip:
        is_flipped = torch.rand(batch_size, 1, generator=generator) < HFLIP_PROBABILITY
        columns = torch.where(is_flipped, columns.flip(1), columns)
    flat_indices = (rows[:, :, None] * width + columns[:, None, :]).flatten(1).to(batch.device)
    shifted = batch.flatten(2).gather(2, flat_indices[:, None].expand(-1, batch.shape[1], -1))
    return _restore_input_type(images, shifted.view(batch.shape))


def strong_augment[Images: (Tensor, Image.Image)](
    images: Images,
    *,
    num_ops: int = 2,
    magnitude: float = 1.0,
    cutout: float = 0.5,
    max_shift: float = 0.125,
    flip: bool = True,
    generator: torch.Generator | None = None,
) -> Images:
    """Apply `weak_augment`, then RandAugment, then Cutout to each image.

    Args:
        images: As for `weak_augment`, but grayscale or RGB, and uint8 or floats in [0, 1].
        num_ops: The number of `OPERATIONS` sampled for each image.
        magnitude: In [0, 1]. Each operation's strength is sampled uniformly up to this value.
        cutout: The side of the gray square, as a fraction of the image's shorter side.
        max_shift: As for `weak_augment`.
        flip: As for `weak_augment`.
        generator: The source of randomness. Defaults to torch's global generator.

    Returns:
        New images with the type, shape and dtype of `images`.
    """
    check_fraction(magnitude, "magnitude")
    check_fraction(cutout, "cutout")
    check_not_negative(num_ops, "num_ops")
    original = _to_batch(images)
    _validate_pixel_values(original)
    batch = weak_augment(original, max_shift=max_shift, flip=flip, generator=generator)
    batch = TF.to_dtype(batch, torch.float32, scale=True)
    operations = list(OPERATIONS.values())
    for _ in range(num_ops):
        operation_indices = torch.randint(len(operations), (len(batch),), generator=generator)
        strengths = magnitude * (2 * torch.rand(len(batch), 1, 1, 1, generator=generator) - 1)
        for operation_index in operation_indices.unique().tolist():
            indices = (operation_indices == operation_index).nonzero().squeeze(1)
            with torch.autocast(batch.device.type, enabled=False):
                transformed = operations[operation_index](batch[indices], strengths[indices].to(batch.device))
            batch[indices] = transformed.clamp(0, 1)
    batch = _apply_cutout(batch, cutout, generator)
    return _restore_input_type(images, TF.to_dtype(batch, original.dtype, scale=True))


def _build_blend_operation(adjust: Callable[[Tensor, float], Tensor]) -> Operation:
    """Return an operation that blends toward `adjust(images, 0)`: a black, gray, flat or blurred image."""
    return lambda images, strength: images.lerp(adjust(images, 0.0), MAX_BLEND_WEIGHT * strength.abs())


def _posterize(images: Tensor, strength: Tensor) -> Tensor:
    step = 2 ** (MAX_DROPPED_BITS * strength.abs()).round()
    return ((images * 255).round() / step).floor() * step / 255


def _solarize(images: Tensor, strength: Tensor) -> Tensor:
    return torch.where(images > 1 - strength.abs(), 1 - images, images)


def _apply_affine(images: Tensor, entries: dict[tuple[int, int], Tensor]) -> Tensor:
    """Resample with identity matrices whose `entries` are replaced, in normalized coordinates."""
    matrices = torch.eye(2, 3, dtype=images.dtype, device=images.device).repeat(len(images), 1, 1)
    for (row, column), values in entries.items():
        matrices[:, row, column] = values.flatten()
    # Rotation and shear are defined in pixels, so correct for the aspect_ratio ratio.
    aspect_ratio = images.shape[3] / images.shape[2]
    matrices[:, 0, 1] /= aspect_ratio
    matrices[:, 1, 0] *= aspect_ratio
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images - FILL_VALUE, grid, align_corners=False) + FILL_VALUE


def _rotate(images: Tensor, strength: Tensor) -> Tensor:
    angle = (MAX_ROTATION_DEGREES * strength).deg2rad()
    return _apply_affine(
        images, {(0, 0): angle.cos(), (0, 1): -angle.sin(), (1, 0): angle.sin(), (1, 1): angle.cos()}
    )


OPERATIONS: dict[str, Operation] = {
    "identity": lambda images, _: images,
    "autocontrast": lambda images, _: TF.autocontrast(images),
    "equalize": lambda images, _: TF.equalize(images),
    "brightness": _build_blend_operation(TF.adjust_brightness),
    "color": _build_blend_operation(TF.adjust_saturation),
    "contrast": _build_blend_operation(TF.adjust_contrast),
    "sharpness": _build_blend_operation(TF.adjust_sharpness),
    "posterize": _posterize,
    "solarize": _solarize,
    "rotate": _rotate,
    "shear_x": lambda images, strength: _apply_affine(images, {(0, 1): MAX_SHEAR * strength}),
    "shear_y": lambda images, strength: _apply_affine(images, {(1, 0): MAX_SHEAR * strength}),
    "translate_x": lambda images, strength: _apply_affine(images, {(0, 2): MAX_TRANSLATION * strength}),
    "translate_y": lambda images, strength: _apply_affine(images, {(1, 2): MAX_TRANSLATION * strength}),
}


def _sample_shifted_indices(
    batch_size: int, size: int, max_shift: float, generator: torch.Generator | None
) -> Tensor:
    """Return (batch_size, size) source indices of a random shift with reflection along one axis."""
    max_offset = min(int(max_shift * size), size - 1)
    positions = (
        torch.arange(size) + torch.randint(-max_offset, max_offset + 1, (batch_size, 1), generator=generator)
    ).abs()
    return torch.minimum(positions, 2 * (size - 1) - positions)


def _apply_cutout(batch: Tensor, fraction: float, generator: torch.Generator | None) -> Tensor:
    batch_size, _, height, width = batch.shape
    side = round(fraction * min(height, width))

    def sample_axis_mask(size: int) -> Tensor:
        start = torch.randint(size, (batch_size, 1), generator=generator) - side // 2
        return ((torch.arange(size) >= start) & (torch.arange(size) < start + side)).to(batch.device)

    row_mask = sample_axis_mask(height)
    column_mask = sample_axis_mask(width)
    return batch.masked_fill(row_mask[:, None, :, None] & column_mask[:, None, None, :], FILL_VALUE)


def _to_batch(images: Tensor | Image.Image) -> Tensor:
    if isinstance(images, Image.Image):
        if images.mode not in ("L", "RGB"):
            raise UserError(f"a PIL image must have mode L or RGB; got {images.mode}. Call .convert('RGB')")
        images = TF.pil_to_tensor(images)
    if not isinstance(images, Tensor):
        raise UserError(f"images must be a tensor or a PIL image; got {type(images).__name__}")
    if images.ndim not in (3, 4) or 0 in images.shape[-3:]:
        raise UserError(f"images must have shape (C, H, W) or (N, C, H, W); got {tuple(images.shape)}")
    return images if images.ndim == 4 else images[None]


def _restore_input_type[Images: (Tensor, Image.Image)](images: Images, batch: Tensor) -> Images:
    if isinstance(images, Image.Image):
        return TF.to_pil_image(batch[0])
    return batch if images.ndim == 4 else batch[0]


def _validate_pixel_values(batch: Tensor) -> None:
    if batch.shape[1] not in (1, 3):
        raise UserError(f"images must have 1 or 3 channels, before height and width; got {batch.shape[1]}")
    if batch.dtype != torch.uint8 and not batch.is_floating_point():
        raise UserError(f"images must be uint8 or floating point; got {batch.dtype}")
    if (
        batch.is_floating_point()
        and not ((batch >= -VALUE_RANGE_TOLERANCE) & (batch <= 1 + VALUE_RANGE_TOLERANCE)).all()
    ):
        raise UserError(
            f"float images must be from 0 to 1; got {batch.min():.3g} to {batch.max():.3g}. "
            "Normalize after augmenting"
        )
