"""The tiled detector of exported models. Exports embed and trace this source, so it uses only torch."""

import torch
from torch import Tensor, nn

from semidet.deploy.preprocessing import get_image_size, resize_to_size
from semidet.deploy.tile_grid import TileGrid
from semidet.deploy.tile_merge import ViewBoxes, locate_view_boxes, merge_views
from semidet.utils.rgb import MEAN_COLOR


class TiledDetector(nn.Module):
    """Has the inference interface of a torchvision detector, and runs `detector` on one view at a time.

    The stages of `forward` are separate methods, because ONNX export traces each and adds the loops itself.
    """

    def __init__(self, detector: nn.Module, grid: TileGrid) -> None:
        super().__init__()
        self.detector = detector
        self.grid = grid

    def forward(self, images: list[Tensor]) -> list[dict[str, Tensor]]:
        """Map (3, H, W) floats from 0 to 1 to their `boxes`, `labels` and `scores`, on the same device."""
        outputs = []
        for image in images:
            scaled_image, windows = self.scale_image(image)
            views = [self.detect_view(scaled_image, windows, index) for index in torch.arange(len(windows))]
            rows = ViewBoxes(*map(torch.cat, zip(*views, strict=True)))
            output = self.restore_detections(image, rows, *merge_views(self.grid, windows, rows))
            outputs.append({name: values.to(image.device) for name, values in output.items()})
        return outputs

    def scale_image(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scaled image and its (V, 4) windows."""
        scaled_size = self.grid.compute_scaled_size(get_image_size(image))
        if self.grid.tile_size != self.grid.original_tile_size:
            image = resize_to_size(image, scaled_size)
        return image, self.grid.compute_windows(scaled_size)

    def detect_view(self, scaled_image: Tensor, windows: Tensor, view_index: Tensor) -> ViewBoxes:
        """Detect objects in one window, padded to at least a tile."""
        window = windows[view_index]
        view = scaled_image[:, window[1] : window[3], window[0] : window[2]]
        color = torch.tensor(MEAN_COLOR, device=view.device)[:, None, None] / 255
        padding = (torch.tensor(self.grid.tile_size) - get_image_size(view)).clamp(min=0)
        view = torch.cat([view, color.expand(3, view.shape[1], padding[0])], 2)  # type: ignore[call-overload]
        view = torch.cat([view, color.expand(3, padding[1], view.shape[2])], 1)  # type: ignore[call-overload]
        (output,) = self.detector([view])
        boxes, scores, labels = (output[name].cpu() for name in ("boxes", "scores", "labels"))
        return locate_view_boxes(self.grid, windows, view_index, boxes, scores, labels)

    def restore_detections(
        self, image: Tensor, rows: ViewBoxes, indices: Tensor, boxes: Tensor
    ) -> dict[str, Tensor]:
        """Sort the result of `merge_views` by score, and scale its boxes to the pixels of `image`."""
        size = get_image_size(image)
        scale = size.float() / self.grid.compute_scaled_size(size).float()
        scores, order = rows.scores[indices].sort(descending=True)
        return {
            "boxes": boxes[order] * scale.repeat(2),
            "labels": rows.labels[indices][order],
            "scores": scores,
        }
