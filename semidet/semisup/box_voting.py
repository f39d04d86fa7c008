"""Class-agnostic NMS and box voting, which reduce a teacher's candidates to one pseudo-box per object."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from semidet.augment import ViewPair
from semidet.ops.nms import batched_nms
from semidet.structures.targets import Candidates
from semidet.utils.box_ops import compute_pairwise_iou
from semidet.utils.tensors import gather_rows

NMS_IOU_THRESHOLD = 0.5
# A candidate with at least this objectness is never used as background, whatever its class score.
MIN_OBJECTNESS = 0.3
# `reg_weight` rises linearly from 0 to 1 over this range of mean IoU between a box and its voters.
REG_WEIGHT_IOU_RANGE = (0.75, 0.9)


class OfflineTeacher(Protocol):
    """A frozen source of pseudo-boxes that replaces the EMA teacher."""

    @property
    def covers_all_classes(self) -> bool:
        """Whether it detects every class of the student. If not, no region is used as background."""

    def predict_pseudo_boxes(self, pairs: Sequence[ViewPair], min_score: float) -> PseudoBoxes:
        """Return one box per object, in the pixels of the weak views of `pairs`, on the student's device.

        Boxes that score below `min_score` are dropped, unless their objectness is at least `MIN_OBJECTNESS`.
        """


class PseudoBoxes(NamedTuple):
    """Up to M boxes for each of B images, in descending order of the teacher's score."""

    valid_mask: Tensor  # (B, M) bool, False for padding
    boxes: Tensor  # (B, M, 4) xyxy
    reg_weight: Tensor  # (B, M) in [0, 1]
    objectness: Tensor  # (B, M) P(object)
    labels: Tensor  # (B, M) in 1..K
    scores: Tensor  # (B, M) P(object) * P(label | object)
    probabilities: Tensor  # (B, M, K) P(class | object)

    def with_class_probabilities(self, probabilities: Tensor) -> PseudoBoxes:
        """Return a copy whose `labels` and `scores` are recomputed from (B, M, K) `probabilities`."""
        confidence, class_indices = probabilities.max(2)
        return self._replace(
            labels=class_indices + 1, scores=self.objectness * confidence, probabilities=probabilities
        )


def apply_nms_and_box_voting(
    candidates: Candidates, score_threshold: float, min_objectness: float = MIN_OBJECTNESS
) -> PseudoBoxes:
    """Apply class-agnostic NMS, then refine each remaining box by box voting.

    Args:
        candidates: The teacher's (B, P) predictions before NMS.
        score_threshold: Candidates with a lower score are dropped.
        min_objectness: Candidates with at least this objectness are kept whatever their score.

    Returns:
        (B, M) pseudo-boxes, where M is the largest box count of any image, and at least 1.
    """
    is_foreground = (candidates.scores >= score_threshold) | (candidates.objectness >= min_objectness)
    image_indices = torch.arange(len(is_foreground), device=is_foreground.device)[:, None]
    nms_groups = torch.where(is_foreground & (candidates.labels > 0), image_indices, -1)
    keep_mask = batched_nms(candidates.boxes, candidates.scores, nms_groups, NMS_IOU_THRESHOLD)
    max_box_count = max(1, int(keep_mask.sum(1).max()))
    top_scores, keep_indices = candidates.scores.masked_fill(~keep_mask, -1).topk(max_box_count)
    boxes, reg_weight = _apply_box_voting(keep_indices, candidates)
    return PseudoBoxes(
        valid_mask=top_scores >= 0,
        boxes=boxes,
        reg_weight=reg_weight,
        objectness=gather_rows(candidates.objectness, keep_indices),
        labels=gather_rows(candidates.labels, keep_indices),
        scores=gather_rows(candidates.scores, keep_indices),
        probabilities=gather_rows(candidates.probabilities, keep_indices),
    )


def _apply_box_voting(keep_indices: Tensor, candidates: Candidates) -> tuple[Tensor, Tensor]:
    """Average each box at the (B, M) `keep_indices` with the candidates that overlap it.

    Returns:
        The (B, M, 4) weighted mean boxes, and the (B, M) regression weights. A regression weight measures
        how closely the other voters agree with the box, so a box with no other voter gets 0.
    """
    iou = compute_pairwise_iou(gather_rows(candidates.boxes, keep_indices), candidates.boxes)
    voter_mask = (iou >= NMS_IOU_THRESHOLD) & (candidates.labels[:, None] > 0)
    weights = (voter_mask * iou**2 * candidates.objectness[:, None]).unsqueeze(3)
    boxes = (weights * candidates.boxes[:, None]).sum(2) / weights.sum(2).clamp(min=1e-12)
    other_voter_mask = voter_mask.scatter_(2, keep_indices[..., None], False)
    mean_iou = (iou * other_voter_mask).sum(2) / other_voter_mask.sum(2).clamp(min=1)
    min_iou, max_iou = REG_WEIGHT_IOU_RANGE
    return boxes, ((mean_iou - min_iou) / (max_iou - min_iou)).clamp(0, 1)
