"""RetinaNet, v1 and v2."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import l1_loss, smooth_l1_loss
from torchvision import ops
from torchvision.models.detection._utils import Matcher
from torchvision.models.detection.retinanet import (
    RetinaNet,
    RetinaNetClassificationHead,
    RetinaNetHead,
    RetinaNetRegressionHead,
)

from semidet.modeling.adapter import TensorDict
from semidet.modeling.components import build_anchor_generator, get_one_stage_kwargs, get_transform_kwargs
from semidet.modeling.dense import AnchorMatches, HeadOutputs, SigmoidAdapter
from semidet.modeling.matching import MatchRule, match_by_iou
from semidet.modeling.spec import DetectorSpec
from semidet.ops.dispatch import inherits_method, is_unmodified_instance

DELTA_LOSSES = {"l1": l1_loss, "smooth_l1": smooth_l1_loss}
BOX_LOSSES = {
    "giou": ops.generalized_box_iou_loss,
    "diou": ops.distance_box_iou_loss,
    "ciou": ops.complete_box_iou_loss,
}


def get_constructor_kwargs(spec: DetectorSpec) -> dict[str, Any]:
    return get_transform_kwargs(spec) | get_one_stage_kwargs(spec)


def build_model(spec: DetectorSpec, backbone: nn.Module) -> RetinaNet:
    """Build a RetinaNet with the v2 head, truncated to `spec.head_depth` convolutions."""
    anchor_generator = build_anchor_generator(spec)
    num_classes = spec.num_classes + 1
    num_anchors = anchor_generator.num_anchors_per_location()[0]
    head = RetinaNetHead(spec.fpn_channels, num_anchors, num_classes, norm_layer=partial(nn.GroupNorm, 32))
    head.regression_head._loss_type = "giou"
    del head.classification_head.conv[spec.head_depth :], head.regression_head.conv[spec.head_depth :]
    return RetinaNet(
        backbone, num_classes, anchor_generator=anchor_generator, head=head, **get_constructor_kwargs(spec)
    )


class RetinaNetAdapter(SigmoidAdapter):
    torchvision_class = RetinaNet
    normalizes_per_image = True

    @property
    def custom_stages(self) -> list[str]:
        detector = self.detector
        head = detector.head
        is_default = (
            is_unmodified_instance(detector.proposal_matcher, Matcher)
            and inherits_method(detector, RetinaNet, "compute_loss")
            and inherits_method(head, RetinaNetHead, "compute_loss")
            and inherits_method(head.classification_head, RetinaNetClassificationHead, "compute_loss")
            and inherits_method(head.regression_head, RetinaNetRegressionHead, "compute_loss")
        )
        return [] if is_default else ["compute_loss"]

    def _get_match_rule(self, outputs: HeadOutputs) -> MatchRule:
        return partial(match_by_iou, self.detector.proposal_matcher)

    def _compute_loss_terms(self, outputs: TensorDict, matches: AnchorMatches) -> TensorDict:
        head = self.detector.head.regression_head
        deltas = outputs["bbox_regression"][matches.indices]
        if head._loss_type in DELTA_LOSSES:
            target_deltas = head.box_coder.encode_single(matches.boxes, matches.anchors)
            box_loss = DELTA_LOSSES[head._loss_type](deltas, target_deltas, reduction="none").sum(1)
        else:
            boxes = head.box_coder.decode_single(deltas, matches.anchors)
            box_loss = BOX_LOSSES[head._loss_type](boxes, matches.boxes)
        return {
            "classification": self._compute_focal_loss(outputs["cls_logits"], matches),
            "bbox_regression": matches.sum_per_image(box_loss * matches.reg_weight),
        }

    def _call_custom_loss(
        self,
        targets: list[TensorDict],
        outputs: TensorDict,
        anchors: list[Tensor],
        anchors_per_level: list[int],
    ) -> TensorDict:
        return self.detector.compute_loss(targets, outputs, anchors)


FAMILY = "retinanet"
ADAPTER = RetinaNetAdapter
