"""Box refinement with a frozen SAM 2.1: a box prompts a mask, and the refined box encloses that mask.

SAM's image encoder dominates its cost, so each pass encodes a mosaic of object crops instead of one image.
The cost then follows the number of objects, and small objects get as many tokens as large ones.
"""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from semidet.modeling.crop_encoder import get_context_windows
from semidet.modeling.frozen import FrozenModel, load_transformers_model

MODEL_NAME = "facebook/sam2.1-hiera-tiny"
# Smaller mosaics and more context both lower the IoU of the refined boxes.
TILE_SIZE = 112
TILES_PER_SIDE = 4
CONTEXT_SCALE = 1.7
TILES_PER_MOSAIC = TILES_PER_SIDE**2
MOSAIC_SIZE = TILES_PER_SIDE * TILE_SIZE
FEATURE_STRIDES = (4, 8, 16)
MASK_STRIDE = 4
# Mask pixels further outside the prompt than this fraction of its size belong to another object.
MAX_GROWTH = 0.25


class Tiles(NamedTuple):
    """One crop for each of N boxes."""

    crops: Tensor  # (N, 3, TILE_SIZE, TILE_SIZE) uint8
    prompts: Tensor  # (N, 4) the boxes, in crop pixels
    windows: Tensor  # (N, 4) the crops, in image pixels

    def to_image_boxes(self, boxes: Tensor) -> Tensor:
        """Map (N, 4) `boxes` from crop pixels to image pixels."""
        origins = self.windows[:, :2].repeat(1, 2)
        return origins + boxes * (self.windows[:, 2:].repeat(1, 2) - origins) / TILE_SIZE


class BoxRefiner(FrozenModel):
    """Wraps a `transformers.Sam2Model` that `configure_for_mosaics` has configured."""

    def forward(self, crops: Tensor, prompts: Tensor) -> Tensor:
        """Refine at most `TILES_PER_MOSAIC` boxes in one pass.

        Args:
            crops: (N, 3, TILE_SIZE, TILE_SIZE) uint8.
            prompts: (N, 4) xyxy boxes in crop pixels.

        Returns:
            (N, 4) refined boxes in crop pixels, on the CPU. An empty mask leaves its prompt unchanged.
        """
        indices = torch.arange(len(crops))
        rows, columns = indices // TILES_PER_SIDE, indices % TILES_PER_SIDE
        normalized = self.normalize(crops)
        mosaic = normalized.new_zeros(3, TILES_PER_SIDE, TILE_SIZE, TILES_PER_SIDE, TILE_SIZE)
        mosaic[:, rows, :, columns] = normalized
        offsets = TILE_SIZE * torch.stack([columns, rows], 1).repeat(1, 2)
        output = self.network(
            pixel_values=mosaic.view(1, 3, MOSAIC_SIZE, MOSAIC_SIZE),
            input_boxes=(prompts + offsets)[None].to(normalized.device),
            multimask_output=False,
        )
        mask_size = TILE_SIZE // MASK_STRIDE
        logits = output.pred_masks.float().cpu().view(-1, *(TILES_PER_SIDE, mask_size) * 2)
        tile_logits = logits[indices, rows, :, columns]
        return _enclose_masks(interpolate(tile_logits[None], TILE_SIZE, mode="bilinear")[0] > 0, prompts)


def load_box_refiner(directory: Path) -> BoxRefiner:
    """Load `MODEL_NAME` from a directory with its `config.json` and `model.safetensors`."""
    from transformers import Sam2Model

    return BoxRefiner(load_transformers_model(Sam2Model, directory, configure_for_mosaics))


def configure_for_mosaics(config: Any) -> None:
    """Set a `Sam2Config`'s input size to `MOSAIC_SIZE`."""
    config.prompt_encoder_config.image_size = MOSAIC_SIZE
    config.vision_config.backbone_feature_sizes = [[MOSAIC_SIZE // stride] * 2 for stride in FEATURE_STRIDES]


def extract_tiles(image: Tensor, boxes: Tensor) -> Tiles:
    """Crop boxes with their context from an image, whose border pixels repeat.

    Args:
        image: (3, H, W) uint8 image.
        boxes: (N, 4) xyxy boxes in image pixels.

    Returns:
        The (N, 3, TILE_SIZE, TILE_SIZE) uint8 crops, the (N, 4) boxes in crop pixels, and the (N, 4) crop
        windows in image pixels.
    """
    windows = get_context_windows(boxes, CONTEXT_SCALE)
    origins, sizes = windows[:, :2], windows[:, 2:] - windows[:, :2]
    steps = (torch.arange(TILE_SIZE) + 0.5) / TILE_SIZE
    unit_grid = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), 2)
    grid = (
        2 * (origins[:, None, None] + sizes[:, None, None] * unit_grid) / torch.tensor(image.shape[:0:-1]) - 1
    )
    sampled = grid_sample(image[None].float(), grid.flatten(0, 1)[None], "bicubic", "border", False)
    crops = sampled[0].unflatten(1, (len(boxes), TILE_SIZE)).transpose(0, 1).round().clamp(0, 255).byte()
    return Tiles(crops, (boxes - origins.repeat(1, 2)) * TILE_SIZE / sizes.repeat(1, 2), windows)


def _enclose_masks(masks: Tensor, prompts: Tensor) -> Tensor:
    """Return the (N, 4) bounding boxes of the parts of (N, H, W) `masks` that lie near their `prompts`."""
    margins = MAX_GROWTH * (prompts[:, 2:] - prompts[:, :2])
    centers = torch.arange(TILE_SIZE) + 0.5
    is_near = (centers > (prompts[:, :2] - margins)[..., None]) & (
        centers < (prompts[:, 2:] + margins)[..., None]
    )
    masks = masks & is_near[:, 0, None] & is_near[:, 1, :, None]
    is_occupied = torch.stack([masks.any(1), masks.any(2)], 1).byte()
    boxes = torch.cat([is_occupied.argmax(2), TILE_SIZE - is_occupied.flip(2).argmax(2)], 1)
    return torch.where(masks.any((1, 2))[:, None], boxes, prompts)
