"""Faster R-CNN box head losses, candidates and detections, vectorized over the batch."""

import torch
from torch import Tensor
from torchvision.models.detection.roi_heads import RoIHeads

from semidet import losses
from semidet.modeling.loss_terms import LossTerms, compute_regression_loss
from semidet.modeling.matching import SampledRegions, match_and_sample
from semidet.modeling.rpn import Proposals
from semidet.ops.box_coder import decode_boxes
from semidet.ops.feature_pyramid import FeaturePyramid
from semidet.ops.image_batch import ImageBatch
from semidet.ops.linear import run_box_head
from semidet.ops.nms import batched_nms
from semidet.ops.roi_align import multiscale_roi_align
from semidet.structures.targets import Candidates, Targets
from semidet.utils.box_ops import clip_boxes, compute_pairwise_iou, get_shorter_side
from semidet.utils.tensors import gather_rows

MIN_BOX_SIZE = 1e-2  # torchvision drops smaller detections
# IoU-aware training. A positive's target score rises linearly to 1 between these two IoUs.
IOU_AWARE_MIN_IOU = 0.4
IOU_AWARE_MAX_IOU = 0.9
IOU_AWARE_MIN_SCORE = 0.1


def compute_losses(
    roi_heads: RoIHeads, batch: ImageBatch, pyramid: FeaturePyramid, proposals: Proposals, targets: Targets
) -> LossTerms:
    """Sample RoIs from the proposals and the accepted target boxes, and run the box head on them.

    Args:
        proposals: The RPN's (B, P, 4) boxes and their (B, P) valid mask.
        targets: (B, M) ground truth or pseudo-labels, in the resized pixels of `batch`.

    Returns:
        The (B, N) `loss_classifier` and `loss_box_reg`, weighted by `cls_weight` and `reg_weight`.
    """
    proposal_boxes, valid_mask = proposals
    regions = torch.cat([proposal_boxes, targets.boxes], 1)
    sample = match_and_sample(roi_heads, regions, targets, torch.cat([valid_mask, targets.accepted_mask], 1))
    logits, deltas = _run_box_branch(roi_heads, batch, pyramid, (sample.regions, sample.valid))
    deltas = _select_class_deltas(deltas, sample.labels)
    is_iou_aware = getattr(roi_heads, "is_iou_aware", False)
    cls_targets = sample.labels
    if is_iou_aware or targets.soft_labels is not None:
        foreground = (sample.labels > 0) * (
            _compute_iou_aware_scores(roi_heads, deltas, sample) if is_iou_aware else 1.0
        )
        class_probabilities = gather_rows(
            targets.get_class_probabilities(logits.shape[2] - 1), sample.matched_indices
        )
        cls_targets = torch.cat([1 - foreground[..., None], foreground[..., None] * class_probabilities], 2)
    classification = losses.cross_entropy(
        logits.flatten(0, 1), cls_targets.flatten(0, 1), sample.cls_weight.flatten()
    )
    terms = {
        "loss_classifier": classification.view_as(sample.labels),
        "loss_box_reg": compute_regression_loss(roi_heads.box_coder, deltas, sample),
    }
    return LossTerms(terms, sample.valid)


def predict_candidates(
    roi_heads: RoIHeads, batch: ImageBatch, pyramid: FeaturePyramid, proposals: Proposals
) -> Candidates:
    """Return each proposal's refined box and scores for its top class, without NMS.

    Returns:
        (B, N, 4) boxes in resized pixels, (B, N) labels, scores and objectness, and (B, N, K) probabilities
        over the foreground classes. Padding and boxes below `MIN_BOX_SIZE` have label 0.
    """
    logits, deltas = _run_box_branch(roi_heads, batch, pyramid, proposals)
    probabilities = logits.softmax(2)
    scores, labels = probabilities[..., 1:].max(2)
    regions, valid_mask = proposals
    boxes = decode_boxes(roi_heads.box_coder, _select_class_deltas(deltas, labels + 1), regions)
    boxes = clip_boxes(boxes, batch.sizes[:, None])
    valid_mask = valid_mask & (get_shorter_side(boxes) >= MIN_BOX_SIZE)
    boxes = boxes.masked_fill(~valid_mask[..., None], 0)
    class_probabilities = logits[..., 1:].softmax(2)
    return Candidates(
        boxes, (labels + 1) * valid_mask, scores, 1 - probabilities[..., 0], class_probabilities
    )


def detect(
    roi_heads: RoIHeads, batch: ImageBatch, pyramid: FeaturePyramid, proposals: Proposals
) -> list[dict[str, Tensor]]:
    """Return final detections in resized pixels. Only boxes above the score threshold are decoded.

    Returns:
        Each image's (N, 4) `boxes`, (N,) `labels` and (N,) `scores`, in descending order of score.
    """
    logits, deltas = _run_box_branch(roi_heads, batch, pyramid, proposals)
    probabilities = logits.softmax(2)
    regions, valid_mask = proposals
    is_candidate = (probabilities[..., 1:] > roi_heads.score_thresh) & valid_mask[..., None]
    image_indices, roi_indices, labels = is_candidate.nonzero(as_tuple=True)
    labels = labels + 1
    scores = probabilities[image_indices, roi_indices, labels]
    boxes = decode_boxes(
        roi_heads.box_coder, deltas[image_indices, roi_indices, labels], regions[image_indices, roi_indices]
    )
    boxes = clip_boxes(boxes, batch.sizes[image_indices])
    groups = torch.where(
        get_shorter_side(boxes) >= MIN_BOX_SIZE, image_indices * logits.shape[2] + labels, -1
    )
    # Sort by image and then by score. Suppressed boxes get an extra image index, which is dropped.
    image_indices = image_indices.masked_fill(
        ~batched_nms(boxes, scores, groups, roi_heads.nms_thresh), len(regions)
    )
    order = scores.argsort(descending=True, stable=True)
    image_indices, image_order = image_indices[order].sort(stable=True)
    starts = torch.searchsorted(
        image_indices, torch.arange(1, len(regions) + 1, device=image_indices.device)
    ).tolist()
    indices_per_image = (
        indices[: roi_heads.detections_per_img] for indices in order[image_order].tensor_split(starts)[:-1]
    )
    return [
        {"boxes": boxes[indices], "labels": labels[indices], "scores": scores[indices]}
        for indices in indices_per_image
    ]


def _run_box_branch(
    roi_heads: RoIHeads, batch: ImageBatch, pyramid: FeaturePyramid, proposals: Proposals
) -> tuple[Tensor, Tensor]:
    """Return float32 (B, P, K + 1) logits and (B, P, K + 1, 4) deltas, which are 0 for padding."""
    regions, valid_mask = proposals
    features, indices = multiscale_roi_align(
        roi_heads.box_roi_pool, pyramid, regions, valid_mask, batch.image_shapes
    )
    logits, deltas = (
        output.new_zeros(*valid_mask.shape, output.shape[1]).index_put(indices, output).float()
        for output in roi_heads.box_predictor(run_box_head(roi_heads.box_head, features))
    )
    return logits, deltas.unflatten(2, (-1, 4))


@torch.no_grad()
def _compute_iou_aware_scores(roi_heads: RoIHeads, deltas: Tensor, sample: SampledRegions) -> Tensor:
    """Return (B, N) target scores that increase with the IoU of each refined box and its target."""
    refined_boxes = decode_boxes(roi_heads.box_coder, deltas, sample.regions).flatten(0, 1)
    iou = (
        compute_pairwise_iou(refined_boxes[:, None], sample.boxes.flatten(0, 1)[:, None])
        .view_as(sample.labels)
        .nan_to_num()
    )
    return ((iou - IOU_AWARE_MIN_IOU) / (IOU_AWARE_MAX_IOU - IOU_AWARE_MIN_IOU)).clamp(IOU_AWARE_MIN_SCORE, 1)


def _select_class_deltas(deltas: Tensor, labels: Tensor) -> Tensor:
    return gather_rows(deltas.flatten(0, 1), labels.view(-1, 1)).view(*labels.shape, 4)
