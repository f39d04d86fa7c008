"""A batch's multi-scale feature maps, with a flattened view for operators that read few locations."""

from functools import cached_property, lru_cache
from itertools import accumulate

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.image_list import ImageList

from semidet.ops.dispatch import is_unmodified_module
from semidet.ops.image_batch import ImageBatch
from semidet.utils.tensors import to_device


class FeaturePyramid:
    """The backbone's (B, C, H, W) feature maps by level name."""

    def __init__(self, maps: dict[str, Tensor]) -> None:
        self.maps = maps

    @cached_property
    def flat_features(self) -> Tensor:
        """(locations, C) features, ordered by level, image, y and x."""
        return torch.cat([level.permute(0, 2, 3, 1).flatten(0, 2) for level in self.maps.values()])

    @cached_property
    def level_layout(self) -> Tensor:
        """(levels, 3) int64: each level's row offset in `flat_features`, its height and its width."""
        levels = list(self.maps.values())
        offsets = accumulate((level[:, 0].numel() for level in levels), initial=0)
        rows = [[offset, *level.shape[2:]] for offset, level in zip(offsets, levels, strict=False)]
        return to_device(torch.tensor(rows), levels[0].device)

    @cached_property
    def is_uniform(self) -> bool:
        """Whether all levels have the same channel count and dtype, as `flat_features` requires."""
        return len({(level.shape[1], level.dtype) for level in self.maps.values()}) == 1

    def generate_anchors(self, generator: nn.Module, batch: ImageBatch) -> Tensor:
        """Return (B, A, 4) anchors, in float32 regardless of the feature maps' dtype."""
        if not (
            is_unmodified_module(generator, AnchorGenerator)
            or is_unmodified_module(generator, DefaultBoxGenerator)
        ):
            return torch.stack(generator(batch.to_image_list(), list(self.get_float_maps().values())))
        sizes = tuple(tensor.shape[2:] for tensor in (batch.tensors, *self.maps.values()))
        cell_anchor_ids = tuple(map(id, getattr(generator, "cell_anchors", ())))
        return _generate_cached_anchors(generator, cell_anchor_ids, sizes, batch.tensors.device).expand(
            len(batch.tensors), -1, -1
        )

    def get_float_maps(self, image_slice: slice = slice(None)) -> dict[str, Tensor]:
        """Return float32 maps for torchvision's modules, which compute boxes in the dtype of the maps."""
        return {name: level[image_slice].float() for name, level in self.maps.items()}


@lru_cache(maxsize=16)
@torch.inference_mode(False)  # training may reuse anchors that were cached during validation
def _generate_cached_anchors(
    generator: nn.Module,
    cell_anchor_ids: tuple[int, ...],
    sizes: tuple[torch.Size, ...],
    device: torch.device,
) -> Tensor:
    """Generation takes about 80 small operations. `cell_anchor_ids` is only a part of the cache key."""
    images, *grids = (torch.empty(0, 0, *size, dtype=torch.float32, device=device) for size in sizes)
    return generator(ImageList(images, [sizes[0]]), grids)[0]
