"""FCOS. Each of its anchors is one feature map location, with the size of its level's stride."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOS, FCOSHead
from torchvision.ops import generalized_box_iou_loss

from semidet import losses
from semidet.modeling.adapter import TensorDict
from semidet.modeling.components import get_one_stage_kwargs, get_transform_kwargs
from semidet.modeling.dense import AnchorMatches, HeadOutputs, SigmoidAdapter
from semidet.modeling.matching import MatchRule
from semidet.modeling.spec import DetectorSpec
from semidet.ops.dispatch import inherits_method
from semidet.utils.box_ops import compute_box_area


def get_constructor_kwargs(spec: DetectorSpec) -> dict[str, Any]:
    return get_transform_kwargs(spec) | get_one_stage_kwargs(spec)


def build_model(spec: DetectorSpec, backbone: nn.Module) -> FCOS:
    strides = [(2 ** (stage + 1),) for stage in (*spec.stages, spec.stages[-1] + 1)]
    head = FCOSHead(spec.fpn_channels, 1, spec.num_classes + 1, spec.head_depth)
    # With torchvision's initial bias of 0, boxes have no area and half of their ReLUs pass no gradient.
    nn.init.constant_(head.regression_head.bbox_reg.bias, 2.0)
    anchor_generator = AnchorGenerator(strides, (1.0,))
    return FCOS(
        backbone,
        spec.num_classes + 1,
        anchor_generator=anchor_generator,
        head=head,
        **get_constructor_kwargs(spec),
    )


class FCOSAdapter(SigmoidAdapter):
    torchvision_class = FCOS
    # Neighboring locations agree even on a wrong box, so their agreement does not measure localization.
    has_regression_drift = True

    @property
    def custom_stages(self) -> list[str]:
        is_default = inherits_method(self.detector, FCOS, "compute_loss") and inherits_method(
            self.detector.head, FCOSHead, "compute_loss"
        )
        return [] if is_default else ["compute_loss"]

    def _get_match_rule(self, outputs: HeadOutputs) -> MatchRule:
        return partial(
            _match_by_center_sampling, self.detector.center_sampling_radius, outputs.anchors_per_level
        )

    def _compute_loss_terms(self, outputs: TensorDict, matches: AnchorMatches) -> TensorDict:
        box_coder = self.detector.head.box_coder
        boxes = box_coder.decode(outputs["bbox_regression"][matches.indices], matches.anchors)
        min_distances, max_distances = (
            box_coder.encode(matches.anchors, matches.boxes).unflatten(1, (2, 2)).aminmax(dim=1)
        )
        centerness = (min_distances / max_distances).prod(1).sqrt()
        box_loss = generalized_box_iou_loss(boxes, matches.boxes) * matches.reg_weight
        centerness_loss = losses.binary_cross_entropy(
            outputs["bbox_ctrness"][matches.indices][:, 0], centerness, matches.reg_weight
        )
        return {
            "classification": self._compute_focal_loss(outputs["cls_logits"], matches),
            "bbox_regression": matches.sum_per_image(box_loss),
            "bbox_ctrness": matches.sum_per_image(centerness_loss),
        }

    def _decode_boxes(self, deltas: Tensor, anchors: Tensor) -> Tensor:
        return self.detector.box_coder.decode(deltas, anchors)

    def _call_custom_loss(
        self,
        targets: list[TensorDict],
        outputs: TensorDict,
        anchors: list[Tensor],
        anchors_per_level: list[int],
    ) -> TensorDict:
        return self.detector.compute_loss(targets, outputs, anchors, anchors_per_level)


def _match_by_center_sampling(
    radius: float, anchors_per_level: list[int], boxes: Tensor, anchors: Tensor, intersections: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Match each location to the smallest box that contains it near its center, within its scale range."""
    x, y = ((anchors[:, None, :, :2] + anchors[:, None, :, 2:]) / 2).unbind(3)
    stride = anchors[:, None, :, 2] - anchors[:, None, :, 0]
    lower_bound = 4 * stride
    upper_bound = 8 * stride
    lower_bound[..., : anchors_per_level[0]] = 0
    upper_bound[..., -anchors_per_level[-1] :] = torch.inf
    x1, y1, x2, y2 = boxes[:, :, None].unbind(3)
    center_distance = torch.maximum((x - (x1 + x2) / 2).abs_(), (y - (y1 + y2) / 2).abs_())
    min_distance, max_distance = torch.stack([x - x1, y - y1, x2 - x, y2 - y]).aminmax(dim=0)
    is_match = (
        (center_distance < radius * stride)
        & (min_distance > 0)
        & (max_distance > lower_bound)
        & (max_distance < upper_bound)
    )
    # Subtracting from 1e8 reproduces torchvision's float32 rounding, and so its tie-breaking.
    priority, matched_indices = (is_match * (1e8 - compute_box_area(boxes))[..., None]).max(1)
    return matched_indices, priority > 0, priority == 0


FAMILY = "fcos"
ADAPTER = FCOSAdapter
