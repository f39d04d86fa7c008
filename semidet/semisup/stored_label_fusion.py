"""Fusion of the offline labeler's stored pseudo-boxes with those of the EMA teacher.

The stored boxes start with the better classes and positions, but never improve. The EMA teacher does, and it
adds the objects that the offline labeler missed. Their errors differ, so the combination beats either one.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from semidet.augment import ViewPair
from semidet.semisup.box_voting import NMS_IOU_THRESHOLD, PseudoBoxes
from semidet.utils.box_ops import compute_pairwise_iou
from semidet.utils.tensors import gather_rows

TEACHER_WEIGHT = 0.4  # in the weighted means of the objectness and of the box coordinates
TEACHER_CLASS_EXPONENT = 0.6  # in the product of the class probabilities
MIN_PROBABILITY = 1e-4


class StoredLabels(Protocol):
    """The offline labeler's output, which may cover only some of the unlabeled images."""

    def load_pseudo_boxes(self, pairs: Sequence[ViewPair]) -> tuple[PseudoBoxes, list[bool]]:
        """Return the boxes in the weak views' pixels, and whether the labeler saw each image."""


def fuse_with_stored_labels(online: PseudoBoxes, stored: PseudoBoxes, is_covered: Tensor) -> PseudoBoxes:
    """Merge each stored box with the EMA teacher's box that overlaps it most, and keep the unmatched of both.

    Args:
        online: (B, M) boxes of the EMA teacher.
        stored: (B, S) boxes of the offline labeler. One with a `reg_weight` of 0 takes its match's position.
        is_covered: (B,) whether the offline labeler saw the image. If not, `online` is unchanged.

    Returns:
        (B, S + M) boxes, in descending order of score.
    """
    iou = compute_pairwise_iou(stored.boxes, online.boxes)
    overlaps = stored.valid_mask[:, :, None] & online.valid_mask[:, None] & (iou >= NMS_IOU_THRESHOLD)
    match = PseudoBoxes(*(gather_rows(rows, (iou * overlaps).nan_to_num().argmax(2)) for rows in online))
    is_matched = overlaps.any(2)

    uses_online_box = is_matched & (stored.reg_weight == 0)
    box_weight = torch.where(uses_online_box, 1.0, TEACHER_WEIGHT * is_matched)
    stored_logits = stored.probabilities.clamp(min=MIN_PROBABILITY).log()
    online_logits = match.probabilities.clamp(min=MIN_PROBABILITY).log() * is_matched[..., None]
    merged = stored._replace(
        boxes=stored.boxes.lerp(match.boxes, box_weight[..., None]),
        reg_weight=torch.where(uses_online_box, match.reg_weight, stored.reg_weight),
        objectness=stored.objectness.lerp(match.objectness * is_matched, TEACHER_WEIGHT),
    ).with_class_probabilities((stored_logits + TEACHER_CLASS_EXPONENT * online_logits).softmax(2))

    online_weight = torch.where(is_covered, TEACHER_WEIGHT, 1.0)[:, None]
    unmatched = online._replace(
        valid_mask=online.valid_mask & ~overlaps.any(1),
        objectness=online.objectness * online_weight,
        scores=online.scores * online_weight,
    )
    fused = PseudoBoxes(*(torch.cat(pair, 1) for pair in zip(merged, unmatched, strict=True)))
    order = fused.scores.masked_fill(~fused.valid_mask, -1).argsort(dim=1, descending=True, stable=True)
    return PseudoBoxes(*(gather_rows(rows, order) for rows in fused))
