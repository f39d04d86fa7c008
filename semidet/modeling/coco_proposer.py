"""Class-agnostic proposals from a frozen, COCO-pretrained DETR."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision.ops import box_convert

from semidet.modeling.frozen import FrozenModel, load_transformers_model

MODEL_NAME = "facebook/detr-resnet-50"
INPUT_SIZE = 416  # the side of a square with the resized image's area


class CocoProposer(FrozenModel):
    """Wraps a `transformers.DetrForObjectDetection`."""

    def forward(self, image: Tensor) -> Tensor:
        """Propose boxes in a (3, H, W) uint8 image.

        Returns:
            (Q, 5) on the CPU: each query's xyxy box in image pixels, and its probability of any COCO class.
        """
        height, width = image.shape[1:]
        size = [max(1, round(side * INPUT_SIZE / (height * width) ** 0.5)) for side in (height, width)]
        resized = interpolate(image[None].float(), size, mode="bilinear", antialias=True)
        output = self.network(
            pixel_values=self.normalize(resized).contiguous(memory_format=torch.channels_last)
        )
        boxes = box_convert(output.pred_boxes[0].float().cpu(), "cxcywh", "xyxy").clamp(0, 1)
        objectness = 1 - output.logits[0].float().cpu().softmax(1)[:, -1:]
        return torch.cat([boxes * torch.tensor([width, height] * 2), objectness], 1)


def load_coco_proposer(directory: Path) -> CocoProposer:
    """Load `MODEL_NAME` from a directory with its `config.json` and `model.safetensors`."""
    from transformers import DetrForObjectDetection

    return CocoProposer(load_transformers_model(DetrForObjectDetection, directory))
