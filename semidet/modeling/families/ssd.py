"""SSD and SSDlite: a softmax per anchor, trained with hard-negative mining."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss
from torchvision.models.detection._utils import SSDMatcher
from torchvision.models.detection.ssd import SSD
from torchvision.models.detection.ssdlite import SSDLiteHead
from torchvision.ops import box_iou

from semidet import losses
from semidet.modeling.adapter import TensorDict
from semidet.modeling.components import build_anchor_generator, get_one_stage_kwargs
from semidet.modeling.dense import AnchorMatches, DenseAdapter, HeadOutputs
from semidet.modeling.matching import MatchRule
from semidet.modeling.spec import DetectorSpec
from semidet.ops.dispatch import inherits_method, is_unmodified_instance
from semidet.utils.box_ops import compute_pairwise_iou


def get_constructor_kwargs(spec: DetectorSpec) -> dict[str, Any]:
    return {"image_mean": list(spec.mean), "image_std": list(spec.std)} | get_one_stage_kwargs(spec)


def build_model(spec: DetectorSpec, backbone: nn.Module) -> SSD:
    """Build SSDlite's head on an FPN, with GroupNorm, which is independent of the batch's composition."""
    anchor_generator = build_anchor_generator(spec)
    num_classes = spec.num_classes + 1
    num_anchors = anchor_generator.num_anchors_per_location()
    head = SSDLiteHead(
        [spec.fpn_channels] * len(num_anchors), num_anchors, num_classes, partial(nn.GroupNorm, 8)
    )
    for features, cls_conv in head.classification_head.module_list:
        # Each logit has few inputs, so without this gain a short run would produce no confident score.
        nn.init.constant_(features[1].weight, 3.0)
        nn.init.constant_(cls_conv.bias[::num_classes], 6.0)
    detector = SSD(
        backbone, anchor_generator, spec.fixed_size, num_classes, head=head, **get_constructor_kwargs(spec)
    )
    detector.transform.size_divisible = 32  # keeps the anchors aligned with the feature maps
    return detector


def share_class_scores(detector: SSD) -> None:
    """Tie the foreground logits across a level's anchors, which then differ only in the background logit.

    Otherwise each anchor would have to learn every class from the few objects of its shape.
    """
    adapter = SSDAdapter(detector)
    assert adapter.num_classes
    for layer in adapter.class_layers:
        for parameter in layer.parameters():
            by_anchor = parameter.detach().unflatten(0, (-1, adapter.num_classes + 1))
            by_anchor[1:, 1:] = by_anchor[0, 1:]
            parameter.register_hook(partial(_sum_over_anchors, len(by_anchor)))


def _sum_over_anchors(num_anchors: int, gradient: Tensor) -> Tensor:
    by_anchor = gradient.clone().unflatten(0, (num_anchors, -1))
    by_anchor[:, 1:] = by_anchor[:, 1:].sum(0)
    return by_anchor.flatten(0, 1)


class SSDAdapter(DenseAdapter):
    torchvision_class = SSD

    @property
    def num_classes(self) -> int | None:
        outputs = getattr(getattr(self.detector.head, "classification_head", None), "num_columns", None)
        return None if outputs is None else outputs - 1

    @property
    def class_layers(self) -> dict[nn.Module, int]:
        levels = self.detector.head.classification_head.module_list
        return {level[-1] if isinstance(level, nn.Sequential) else level: 1 for level in levels}

    @property
    def custom_stages(self) -> list[str]:
        has_default_matcher = is_unmodified_instance(self.detector.proposal_matcher, SSDMatcher)
        is_default = has_default_matcher and inherits_method(self.detector, SSD, "compute_loss")
        return [] if is_default else ["compute_loss"]

    def _get_match_rule(self, outputs: HeadOutputs) -> MatchRule:
        return partial(_match_with_best_anchors, self.detector.proposal_matcher.high_threshold)

    def _compute_loss_terms(self, outputs: TensorDict, matches: AnchorMatches) -> TensorDict:
        logits = outputs["cls_logits"]
        negative_mask = matches.negative_mask
        background_labels = torch.zeros(negative_mask.numel(), dtype=torch.int64, device=logits.device)
        negative_loss = losses.cross_entropy(logits.flatten(0, 1), background_labels).view_as(negative_mask)
        # Hard-negative mining keeps the negatives with the highest loss in each image.
        rank = negative_loss.detach().masked_fill(~negative_mask, -1).argsort(1, descending=True).argsort(1)
        max_negatives = self.detector.neg_to_pos_ratio * matches.sum_per_image(
            torch.ones_like(matches.cls_weight)
        )
        hard_negative_loss = (negative_loss * (negative_mask & (rank < max_negatives[:, None]))).sum(1)
        positive_loss = losses.cross_entropy(
            logits[matches.indices], matches.class_probabilities, matches.cls_weight
        )
        target_deltas = self.detector.box_coder.encode_single(matches.boxes, matches.anchors)
        box_loss = smooth_l1_loss(
            outputs["bbox_regression"][matches.indices], target_deltas, reduction="none"
        ).sum(1)
        return {
            "bbox_regression": matches.sum_per_image(box_loss * matches.reg_weight),
            "classification": matches.sum_per_image(positive_loss) + hard_negative_loss,
        }

    def _call_custom_loss(
        self,
        targets: list[TensorDict],
        outputs: TensorDict,
        anchors: list[Tensor],
        anchors_per_level: list[int],
    ) -> TensorDict:
        ious = (
            box_iou(target["boxes"], image_anchors)
            for target, image_anchors in zip(targets, anchors, strict=True)
        )
        unmatched = torch.full_like(anchors[0][:, 0], -1, dtype=torch.int64)
        matched_indices = [self.detector.proposal_matcher(iou) if len(iou) else unmatched for iou in ious]
        return self.detector.compute_loss(targets, outputs, anchors, matched_indices)

    def _get_postprocess_inputs(self, outputs: HeadOutputs) -> tuple[Any, Any]:
        return outputs.tensors, list(outputs.anchors)


def _match_with_best_anchors(
    iou_threshold: float, boxes: Tensor, anchors: Tensor, intersections: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Match anchors at `iou_threshold`, and force a match between each box and its best anchor."""
    iou = compute_pairwise_iou(boxes, anchors, intersections)
    matched_iou, matched_indices = iou.max(1)
    max_box_iou, best_anchors = iou.max(2)
    box_indices = torch.where(max_box_iou > 0, torch.arange(boxes.shape[1], device=boxes.device), -1)
    forced_matches = torch.full_like(matched_indices, -1).scatter_reduce_(
        1, best_anchors, box_indices, "amax"
    )
    positive = (matched_iou >= iou_threshold) | (forced_matches >= 0)
    return torch.where(forced_matches >= 0, forced_matches, matched_indices), positive, ~positive


FAMILY = "ssd"
ADAPTER = SSDAdapter
