"""Per-region loss terms, and their means over sub-batches."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss
from torchvision.models.detection._utils import BoxCoder

from semidet.modeling.matching import SampledRegions
from semidet.ops.box_coder import encode_boxes

SMOOTH_L1_BETA = 1 / 9  # torchvision's value


@dataclass(frozen=True)
class LossTerms:
    """Weighted (B, N) losses by name, over the (B, N) `valid` regions."""

    losses: dict[str, Tensor]
    valid: Tensor

    def mean(self, image_slice: slice) -> dict[str, Tensor]:
        """Return each loss's mean over the valid regions of `image_slice`, or 0 if there are none."""
        count = self.valid[image_slice].sum().clamp(min=1)
        return {name: loss[image_slice].sum() / count for name, loss in self.losses.items()}


def compute_regression_loss(box_coder: BoxCoder, deltas: Tensor, sample: SampledRegions) -> Tensor:
    """Return the (B, N) smooth L1 loss of (B, N, 4) predicted `deltas`, times `sample.reg_weight`."""
    target_deltas = encode_boxes(box_coder, sample.boxes, sample.regions)
    # A padding box encodes to NaN, which a weight of 0 would not remove.
    target_deltas = torch.where(sample.reg_weight[..., None] > 0, target_deltas, 0)
    return (
        smooth_l1_loss(deltas, target_deltas, beta=SMOOTH_L1_BETA, reduction="none").sum(2)
        * sample.reg_weight
    )
