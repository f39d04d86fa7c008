"""The views that a tiled detector takes of an image. Exports embed this source, so it uses only torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from semidet.structures.tiling import Tiling, compute_tile_windows


class TileGrid(NamedTuple):
    """A `Tiling` in the pixels of the scaled image, which is shrunk once so that its tiles fit the detector.

    The scaled image is never larger than the original. A tile that must grow is enlarged on its own.
    """

    original_tile_size: tuple[int, int]  # width and height, in the pixels of the original
    tile_size: tuple[int, int]  # width and height, in the pixels of the scaled image
    overlap: float
    include_whole_image: bool

    def compute_scaled_size(self, original_size: Tensor) -> Tensor:
        """Map the (2,) int64 width and height of an original to those of the scaled image."""
        numerator, denominator = torch.tensor(self.tile_size), torch.tensor(self.original_tile_size)
        return ((original_size * numerator + denominator // 2) // denominator).clamp(min=1)

    def compute_windows(self, scaled_size: Tensor) -> Tensor:
        """Return the (V, 4) int64 xyxy views: the tiles and then, if there are several, the whole image."""
        windows = compute_tile_windows(scaled_size, self.tile_size, self.overlap)
        if not self.include_whole_image:
            return windows
        whole_image = torch.cat([torch.zeros_like(scaled_size), scaled_size])[None]
        return torch.cat([windows, whole_image[self.is_whole_image(whole_image)]])

    def is_whole_image(self, windows: Tensor) -> Tensor:
        """Return the (...) mask of the (..., 4) `windows` that are larger than a tile."""
        return (windows[..., 2:] - windows[..., :2] > torch.tensor(self.tile_size)).any(-1)

    def get_overlap_size(self) -> Tensor:
        """Return the (2,) width and height up to which an object is whole in at least one tile."""
        return torch.tensor([side * self.overlap for side in self.tile_size], dtype=torch.float32)


def build_tile_grid(tiling: Tiling, input_size: tuple[int, int]) -> TileGrid:
    """Return the grid for a detector that resizes a tile to the (width, height) `input_size`."""
    width, height = map(min, tiling.tile_size, input_size, strict=True)
    return TileGrid(tiling.tile_size, (width, height), tiling.overlap, tiling.include_whole_image)
