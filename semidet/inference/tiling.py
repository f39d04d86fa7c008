"""Cut a loaded image into the views of a `TileGrid`, and merge their outputs."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from semidet.data.io.image_stream import LoadedImage
from semidet.data.io.images import ResizeRule
from semidet.deploy.tile_grid import TileGrid
from semidet.deploy.tile_merge import ViewBoxes, locate_view_boxes, merge_views
from semidet.utils.resize import resize_image
from semidet.utils.rgb import MEAN_COLOR

ArrayDict = dict[str, NDArray]
# Maps the grid, the (V, 4) windows and each view's output to one output, with "boxes" in the scaled image.
MergeFunction = Callable[[TileGrid, Tensor, Sequence[ArrayDict]], ArrayDict]


def crop_views(
    image: NDArray[np.uint8], grid: TileGrid, windows: Tensor, get_input_size: ResizeRule
) -> Iterator[LoadedImage]:
    """Yield each window of the scaled `image`, padded to at least a tile and resized for the detector."""
    for left, top, right, bottom in windows.tolist():
        view = image[top:bottom, left:right]
        size = (max(right - left, grid.tile_size[0]), max(bottom - top, grid.tile_size[1]))
        if size != view.shape[1::-1]:
            padded = np.full((size[1], size[0], 3), MEAN_COLOR, np.uint8)
            padded[: bottom - top, : right - left] = view
            view = padded
        yield LoadedImage("", resize_image(view, get_input_size(*size)), size)


def merge_outputs(
    grid: TileGrid, windows: Tensor, outputs: Sequence[ArrayDict], keep_duplicates: bool = False
) -> ArrayDict:
    """Merge the views' outputs into one, sorted by score.

    Args:
        grid: The tiling.
        windows: The (V, 4) views.
        outputs: Each view's arrays with one row per box: "boxes" relative to its window, "scores" and any
            others. Boxes are merged per class if there are "labels".
        keep_duplicates: The outputs are candidates before NMS. They are merged whatever their labels, and an
            object keeps its complete candidates from every view.
    """
    views = []
    for view_index, output in zip(torch.arange(len(windows)), outputs, strict=True):
        is_class_agnostic = keep_duplicates or "labels" not in output
        labels = np.zeros(len(output["scores"]), np.int64) if is_class_agnostic else output["labels"]
        tensors = map(torch.from_numpy, (output["boxes"], output["scores"], labels))
        views.append(locate_view_boxes(grid, windows, view_index, *tensors))
    rows = ViewBoxes(*map(torch.cat, zip(*views, strict=True)))
    indices, boxes = merge_views(grid, windows, rows, keep_duplicates)
    order = rows.scores[indices].argsort(descending=True, stable=True)
    keep_indices = indices[order].numpy()
    merged = {name: np.concatenate([output[name] for output in outputs])[keep_indices] for name in outputs[0]}
    return merged | {"boxes": boxes[order].numpy()}
