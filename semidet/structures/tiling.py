"""`Tiling`, and the grid of windows that it places on an image. Exported models embed this source."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

DEFAULT_TILE_OVERLAP = 0.2
MAX_TILE_OVERLAP = 0.9
MIN_TILE_SIZE = 32  # the smallest `tile_size` setting, in pixels


@dataclass(frozen=True)
class Tiling:
    """How an image is split into overlapping tiles, each of which is resized to the detector's input size.

    The scale is the same for every image: one that is smaller than a tile is padded, and not enlarged.

    Raises:
        ValueError: If `tile_size` or `overlap` is out of range.
    """

    tile_size: tuple[int, int]  # width and height, in the pixels of the original
    overlap: float = DEFAULT_TILE_OVERLAP  # the minimum fraction of a tile's side shared with its neighbor
    include_whole_image: bool = True  # adds a pass over the whole image, for objects larger than the overlap

    def __post_init__(self) -> None:
        if min(self.tile_size) < 1 or not 0 <= self.overlap <= MAX_TILE_OVERLAP:
            raise ValueError(
                f"{self} needs a positive tile_size, and an overlap from 0 to {MAX_TILE_OVERLAP}."
            )

    @classmethod
    def from_longer_side(
        cls,
        longer_side: int,
        input_size: tuple[int, int],
        overlap: float = DEFAULT_TILE_OVERLAP,
        include_whole_image: bool = True,
    ) -> Self:
        """Return a tiling with the aspect ratio of the detector's (width, height) `input_size`."""
        width, height = (max(1, round(side * longer_side / max(input_size))) for side in input_size)
        return cls((width, height), overlap, include_whole_image)


def compute_tile_windows(
    image_size: tuple[int, int] | Tensor, tile_size: tuple[int, int], overlap: float
) -> Tensor:
    """Cover an image with the fewest evenly spaced tiles that overlap by at least `overlap`.

    Only tensor operations depend on `image_size`, so that a traced graph accepts any image.

    Args:
        image_size: The image's width and height.
        tile_size: A tile's width and height, in the same pixels.
        overlap: The fraction of a tile's side.

    Returns:
        (N, 4) int64 xyxy windows inside the image, in row-major order. A window is smaller than `tile_size`
        only along an axis on which the image is.
    """
    sides = image_size if isinstance(image_size, Tensor) else torch.tensor(image_size)
    left, top = (_compute_tile_offsets(sides[axis], tile_size[axis], overlap) for axis in (0, 1))
    origins = torch.stack(torch.meshgrid(left, top, indexing="xy"), 2).reshape(-1, 2)
    return torch.cat([origins, torch.minimum(origins + torch.tensor(tile_size), sides)], 1)


def _compute_tile_offsets(image_side: Tensor, tile_side: int, overlap: float) -> Tensor:
    max_stride = max(1, int(tile_side * (1 - overlap)))
    last_offset = (image_side - tile_side).clamp(min=0)
    stride_count = (last_offset + max_stride - 1) // max_stride
    return torch.arange(stride_count + 1) * last_offset // stride_count.clamp(min=1)  # type: ignore[call-overload]
