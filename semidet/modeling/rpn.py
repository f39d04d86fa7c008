"""Region proposal network (RPN) losses and proposals, vectorized over the batch."""

import torch
from torch import Tensor
from torchvision.models.detection.rpn import RegionProposalNetwork

from semidet import losses
from semidet.modeling.loss_terms import LossTerms, compute_regression_loss
from semidet.modeling.matching import match_and_sample
from semidet.modeling.rpn_head import run_dense_head, run_sparse_head, should_use_sparse_head
from semidet.ops.box_coder import decode_boxes
from semidet.ops.feature_pyramid import FeaturePyramid
from semidet.ops.image_batch import ImageBatch
from semidet.ops.nms import batched_nms
from semidet.structures.targets import Targets
from semidet.utils.box_ops import clip_boxes, get_shorter_side
from semidet.utils.tensors import gather_rows

Proposals = tuple[Tensor, Tensor]  # (B, P, 4) boxes, by descending score, and their (B, P) valid mask


def generate_proposals(
    rpn: RegionProposalNetwork, batch: ImageBatch, pyramid: FeaturePyramid, score_threshold: float
) -> Proposals:
    """Return the proposals whose objectness is at least `score_threshold`."""
    anchors = pyramid.generate_anchors(rpn.anchor_generator, batch)
    return _filter_proposals(rpn, batch, anchors, run_dense_head(rpn.head, pyramid), score_threshold)


def compute_losses(
    rpn: RegionProposalNetwork, batch: ImageBatch, pyramid: FeaturePyramid, targets: Targets
) -> tuple[Proposals, LossTerms]:
    """Match and sample the anchors, and run the RPN head on them.

    Args:
        targets: (B, M) ground truth or pseudo-labels, in the resized pixels of `batch`.

    Returns:
        The training proposals, and the (B, N) objectness and regression losses of the sampled anchors.
    """
    anchors = pyramid.generate_anchors(rpn.anchor_generator, batch)
    sample = match_and_sample(rpn, anchors, targets)
    if should_use_sparse_head(rpn.head, pyramid, sample.index.shape[1]):
        # The pass with gradients comes first: autocast would reuse a weight that it cast under no_grad.
        outputs = run_sparse_head(rpn.head, pyramid, sample.index)
        with torch.no_grad():
            level_outputs = run_dense_head(rpn.head, pyramid)
    else:
        level_outputs = run_dense_head(rpn.head, pyramid)
        logits, deltas = (torch.cat(tensors, 1) for tensors in zip(*level_outputs, strict=True))
        outputs = gather_rows(logits, sample.index), gather_rows(deltas, sample.index)
    logits, deltas = (output.float() for output in outputs)
    terms = {
        "loss_objectness": losses.binary_cross_entropy(
            logits, (sample.labels > 0).float(), sample.cls_weight
        ),
        "loss_rpn_box_reg": compute_regression_loss(rpn.box_coder, deltas, sample),
    }
    weighted_terms = {name: getattr(rpn, "loss_weight", 1) * term for name, term in terms.items()}
    proposals = _filter_proposals(rpn, batch, anchors, level_outputs, rpn.score_thresh)
    return proposals, LossTerms(weighted_terms, sample.valid)


@torch.no_grad()
def _filter_proposals(
    rpn: RegionProposalNetwork,
    batch: ImageBatch,
    anchors: Tensor,
    level_outputs: list[tuple[Tensor, Tensor]],
    score_threshold: float,
) -> Proposals:
    """Decode each level's top-k anchors only, then apply NMS within each image and level."""
    top_per_level = []
    anchors_per_level = anchors.split([logits.shape[1] for logits, _ in level_outputs], 1)
    for level_index, ((logits, deltas), level_anchors) in enumerate(
        zip(level_outputs, anchors_per_level, strict=True)
    ):
        top_scores, top_indices = logits.float().topk(min(rpn.pre_nms_top_n(), logits.shape[1]))
        top_per_level.append(
            (
                top_scores,
                gather_rows(deltas, top_indices),
                gather_rows(level_anchors, top_indices),
                torch.full_like(top_indices, level_index),
            )
        )
    logits, deltas, anchors, level_indices = (
        torch.cat(tensors, 1) for tensors in zip(*top_per_level, strict=True)
    )
    boxes = clip_boxes(decode_boxes(rpn.box_coder, deltas.float(), anchors), batch.sizes[:, None])
    scores = logits.sigmoid()
    is_eligible = (get_shorter_side(boxes) >= rpn.min_size) & (scores >= score_threshold)
    groups = level_indices + len(level_outputs) * torch.arange(len(boxes), device=boxes.device)[:, None]
    keep_mask = batched_nms(boxes, scores, groups.masked_fill(~is_eligible, -1), rpn.nms_thresh)
    top_scores, top_indices = scores.masked_fill(~keep_mask, -1).topk(
        min(rpn.post_nms_top_n(), scores.shape[1])
    )
    valid_mask = top_scores >= 0
    return gather_rows(boxes, top_indices).masked_fill(~valid_mask[..., None], 0), valid_mask
