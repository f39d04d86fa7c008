"""A frozen DINOv2 encoder that embeds box crops for the crop classifier."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d
from torchvision.ops import roi_align

from semidet.modeling.frozen import FrozenModel

MODEL_NAME = "vit_small_patch14_dinov2.lvd142m"
CROP_SIZE = 98
CONTEXT_SCALE = 1.2
MIN_WINDOW_SIZE = 12  # in image pixels
# The last blocks and the class token discard spatial layout, such as the direction of an arrow.
LAYOUT_BLOCK_INDEX = 8
POOLED_GRID_SIZE = 3
CROPS_PER_BATCH = 32


class LabeledCrops(NamedTuple):
    """Crops of N ground-truth boxes."""

    crops: Tensor  # (N, 3, CROP_SIZE, CROP_SIZE)
    labels: Tensor  # (N,) in 1..K
    image_indices: Tensor  # (N,) index of each crop's source image


class CropEncoder(FrozenModel):
    """DINOv2 ViT-S/14 in eval mode, without gradients, built from the pretrained `state_dict`."""

    def __init__(self, state_dict: dict[str, Tensor]) -> None:
        from timm.models import create_model, vision_transformer

        with torch.device("meta"):
            network: Any = create_model(MODEL_NAME, img_size=CROP_SIZE)
        network.load_state_dict(vision_transformer.checkpoint_filter_fn(state_dict, network), assign=True)
        super().__init__(network)

    def forward(self, crops: Tensor) -> list[Tensor]:
        """Embed `crops`, (N, 3, CROP_SIZE, CROP_SIZE) with values in 0..255.

        Returns:
            The layout features and the semantic features, each (N, D) float32 on the CPU.
        """
        layout_features, semantic_features = [], []
        for batch in crops.split(CROPS_PER_BATCH):
            tokens, feature_maps = self.network.forward_intermediates(
                self.normalize(batch), [LAYOUT_BLOCK_INDEX, -1], norm=True
            )
            layout_grid, last_grid = (
                adaptive_avg_pool2d(feature_map.float().cpu(), POOLED_GRID_SIZE).flatten(1)
                for feature_map in feature_maps
            )
            # This factor gives the class token the same total weight as all cells of the grid.
            class_token = POOLED_GRID_SIZE * tokens[:, 0].float().cpu()
            layout_features.append(layout_grid)
            semantic_features.append(torch.cat([last_grid, class_token], 1))
        return [torch.cat(layout_features), torch.cat(semantic_features)]


def get_context_windows(boxes: Tensor, scale: float) -> Tensor:
    """Return a window centered on each box, of `scale` times the box widened half-way to a square.

    The shorter side becomes the geometric mean of both sides. No window side is below `MIN_WINDOW_SIZE`.

    Args:
        boxes: (N, 4) xyxy.
        scale: Ratio of a window's longer side to its box's longer side.

    Returns:
        (N, 4) xyxy windows, not clipped to the image.
    """
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    sizes = boxes[:, 2:] - boxes[:, :2]
    widened_sizes = (sizes * sizes.amax(1, keepdim=True)).sqrt()
    half_sizes = (scale * widened_sizes).clamp(min=MIN_WINDOW_SIZE) / 2
    return torch.cat([centers - half_sizes, centers + half_sizes], 1)


def extract_crops(image: Tensor, boxes: Tensor) -> Tensor:
    """Crop the context window of each box, clipped to the image, and resize it to a square.

    Args:
        image: (3, H, W) uint8.
        boxes: (N, 4) xyxy.

    Returns:
        (N, 3, CROP_SIZE, CROP_SIZE) float32 with values in 0..255.
    """
    height, width = image.shape[1:]
    windows = get_context_windows(boxes, CONTEXT_SCALE)
    top_left = windows[:, :2].clamp(min=0)
    bottom_right = torch.minimum(windows[:, 2:], torch.tensor([width, height]))
    return roi_align(image[None].float(), [torch.cat([top_left, bottom_right], 1)], CROP_SIZE, aligned=True)
