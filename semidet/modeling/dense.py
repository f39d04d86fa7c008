"""The base adapters of one-stage detectors, which compute losses over all anchors without sampling."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from semidet import losses
from semidet.modeling.adapter import DetectorAdapter, SettingLocations, TensorDict
from semidet.modeling.custom_stages import apply_target_weights, to_torchvision_targets
from semidet.modeling.matching import MatchRule, match_regions
from semidet.modeling.roi_heads import MIN_BOX_SIZE
from semidet.ops.box_coder import decode_boxes
from semidet.ops.conv_bn_fusion import fuse_conv_bn
from semidet.ops.feature_pyramid import FeaturePyramid
from semidet.ops.image_batch import ImageBatch
from semidet.structures.targets import Candidates, Targets
from semidet.utils.box_ops import clip_boxes, get_shorter_side
from semidet.utils.tensors import gather_rows

FOCAL_ALPHA = 0.25  # torchvision's value
FOCAL_GAMMA = 2.0  # torchvision's value
CANDIDATES_PER_DETECTION = 3
# Below this objectness an anchor's box regression is untrained, so it is excluded from box voting.
MIN_OBJECTNESS = 0.2


@dataclass(frozen=True)
class HeadOutputs:
    """The head's float32 (B, A, ...) outputs by torchvision's names, and their (B, A, 4) anchors."""

    tensors: TensorDict
    anchors: Tensor
    anchors_per_level: list[int]


@dataclass(frozen=True)
class AnchorMatches:
    """The N positive anchors of a batch with their targets, and the mask of the negative anchors."""

    indices: tuple[Tensor, Tensor]  # (N,) image indices and (N,) anchor indices
    anchors: Tensor  # (N, 4)
    boxes: Tensor  # (N, 4)
    class_probabilities: Tensor  # (N, K + 1) probabilities
    cls_weight: Tensor  # (N,)
    reg_weight: Tensor  # (N,)
    negative_mask: Tensor  # (B, A)

    def sum_per_image(self, values: Tensor) -> Tensor:
        """Return the (B,) sums of (N,) `values`."""
        return values.new_zeros(len(self.negative_mask)).index_add(0, self.indices[0], values)


class DenseAdapter(DetectorAdapter):
    normalizes_per_image: ClassVar[bool] = False  # otherwise by the positives of the whole sub-batch

    def _locate_settings(self) -> SettingLocations:
        attributes = vars(self.detector)
        return {
            "test_candidates": (attributes, "topk_candidates"),
            "score_floor": (attributes, "score_thresh"),
            "nms_iou": (attributes, "nms_thresh"),
            "max_detections": (attributes, "detections_per_img"),
        }

    def _compute_losses(
        self, batch: ImageBatch, pyramid: FeaturePyramid, targets: Targets, image_slices: list[slice]
    ) -> list[TensorDict]:
        outputs = self._run_head(batch, pyramid)
        if self.custom_stages:
            return [
                self._compute_custom_losses(outputs, targets, image_slice) for image_slice in image_slices
            ]
        matches = _match_anchors(self._get_match_rule(outputs), outputs, targets)
        sums = self._compute_loss_terms(outputs.tensors, matches)
        counts = matches.sum_per_image(torch.ones_like(matches.indices[0]))
        if self.normalizes_per_image:
            sums = {name: total / counts.clamp(min=1) for name, total in sums.items()}
            counts = torch.ones_like(counts)
        return [
            {
                name: total[image_slice].sum() / counts[image_slice].sum().clamp(min=1)
                for name, total in sums.items()
            }
            for image_slice in image_slices
        ]

    def _compute_custom_losses(
        self, outputs: HeadOutputs, targets: Targets, image_slice: slice
    ) -> TensorDict:
        tensors = {name: output[image_slice] for name, output in outputs.tensors.items()}
        inputs = to_torchvision_targets(targets[image_slice]), tensors, list(outputs.anchors[image_slice])
        return apply_target_weights(
            self._call_custom_loss(*inputs, outputs.anchors_per_level), targets[image_slice]
        )

    def _predict_candidates(
        self, batch: ImageBatch, pyramid: FeaturePyramid, score_threshold: float
    ) -> Candidates:
        outputs = self._run_head(batch, pyramid)
        logits = outputs.tensors["cls_logits"]
        foreground_logits = logits[..., 1:].amax(2) - (logits[..., 0] if self.has_background_logit else 0)
        top_indices = foreground_logits.topk(
            min(CANDIDATES_PER_DETECTION * self.detector.detections_per_img, foreground_logits.shape[1])
        ).indices
        logits = gather_rows(logits, top_indices)
        probabilities = (
            logits.softmax(2)[..., 1:]
            if self.has_background_logit
            else _calibrate_focal_logits(logits[..., 1:])
        )
        valid_mask = probabilities.sum(2) >= min(score_threshold, MIN_OBJECTNESS)
        max_valid_count = max(1, int(valid_mask.sum(1).max()))
        valid_first = valid_mask.byte().argsort(dim=1, descending=True, stable=True)[:, :max_valid_count]
        top_indices, probabilities, valid_mask = (
            gather_rows(rows, valid_first) for rows in (top_indices, probabilities, valid_mask)
        )
        deltas = gather_rows(outputs.tensors["bbox_regression"], top_indices)
        anchors = gather_rows(outputs.anchors, top_indices)
        boxes = self._decode_boxes(deltas.flatten(0, 1), anchors.flatten(0, 1)).view_as(anchors)
        boxes = clip_boxes(boxes, batch.sizes[:, None])
        valid_mask = valid_mask & (get_shorter_side(boxes) >= MIN_BOX_SIZE)
        scores, labels = probabilities.max(2)
        class_probabilities = (probabilities + 1e-12) / (probabilities + 1e-12).sum(2, keepdim=True)
        boxes = boxes.masked_fill(~valid_mask[..., None], 0)
        return Candidates(
            boxes, (labels + 1) * valid_mask, scores, probabilities.sum(2).clamp(max=1), class_probabilities
        )

    def _detect(self, batch: ImageBatch, pyramid: FeaturePyramid) -> list[TensorDict]:
        outputs = self._run_head(batch, pyramid)
        return self.detector.postprocess_detections(
            *self._get_postprocess_inputs(outputs), batch.image_shapes
        )

    def _run_head(self, batch: ImageBatch, pyramid: FeaturePyramid) -> HeadOutputs:
        maps = list(pyramid.maps.values())
        tensors = {name: output.float() for name, output in fuse_conv_bn(self.detector.head)(maps).items()}
        anchors = pyramid.generate_anchors(self.detector.anchor_generator, batch)
        anchors_per_location = self.detector.anchor_generator.num_anchors_per_location()
        anchors_per_level = [
            count * level.shape[2] * level.shape[3]
            for count, level in zip(anchors_per_location, maps, strict=True)
        ]
        return HeadOutputs(tensors, anchors, anchors_per_level)

    def _decode_boxes(self, deltas: Tensor, anchors: Tensor) -> Tensor:
        return decode_boxes(self.detector.box_coder, deltas, anchors)

    @abstractmethod
    def _get_match_rule(self, outputs: HeadOutputs) -> MatchRule: ...

    @abstractmethod
    def _compute_loss_terms(self, outputs: TensorDict, matches: AnchorMatches) -> TensorDict:
        """Return the (B,) weighted sums of each loss, under torchvision's names."""

    @abstractmethod
    def _call_custom_loss(
        self,
        targets: list[TensorDict],
        outputs: TensorDict,
        anchors: list[Tensor],
        anchors_per_level: list[int],
    ) -> TensorDict:
        """Call the detector's overridden `compute_loss`."""

    @abstractmethod
    def _get_postprocess_inputs(self, outputs: HeadOutputs) -> tuple[Any, Any]:
        """Return the head outputs and anchors in the layout of `postprocess_detections`."""


class SigmoidAdapter(DenseAdapter):
    """The base for a head shared by all levels, with one sigmoid per class and the focal loss."""

    has_background_logit = False

    @property
    def num_classes(self) -> int | None:
        outputs = getattr(getattr(self.detector.head, "classification_head", None), "num_classes", None)
        return None if outputs is None else outputs - 1

    @property
    def class_layers(self) -> dict[nn.Module, int]:
        return {self.detector.head.classification_head.cls_logits: 1}

    def _compute_focal_loss(self, logits: Tensor, matches: AnchorMatches) -> Tensor:
        cls_targets = torch.zeros_like(logits).index_put_(matches.indices, matches.class_probabilities)
        weights = matches.negative_mask.float().index_put_(matches.indices, matches.cls_weight)
        focal = losses.sigmoid_focal_loss(
            logits, cls_targets, weights[..., None], alpha=FOCAL_ALPHA, gamma=FOCAL_GAMMA
        )
        return focal.sum((1, 2))

    def _get_postprocess_inputs(self, outputs: HeadOutputs) -> tuple[Any, Any]:
        tensors = {
            name: list(output.split(outputs.anchors_per_level, 1)) for name, output in outputs.tensors.items()
        }
        return tensors, [list(anchors.split(outputs.anchors_per_level)) for anchors in outputs.anchors]


def _match_anchors(rule: MatchRule, outputs: HeadOutputs, targets: Targets) -> AnchorMatches:
    matched_indices, positive, negative = match_regions(rule, outputs.anchors, targets)
    image_indices, anchor_indices = positive.nonzero(as_tuple=True)
    target_indices = image_indices, matched_indices[image_indices, anchor_indices]
    class_probabilities = nn.functional.pad(
        targets.get_class_probabilities(outputs.tensors["cls_logits"].shape[2] - 1)[target_indices], (1, 0)
    )
    return AnchorMatches(
        indices=(image_indices, anchor_indices),
        anchors=outputs.anchors[image_indices, anchor_indices],
        boxes=targets.boxes[target_indices],
        class_probabilities=class_probabilities,
        cls_weight=targets.cls_weight[target_indices],
        reg_weight=targets.reg_weight[target_indices],
        negative_mask=negative,
    )


def _calibrate_focal_logits(logits: Tensor) -> Tensor:
    """Convert logits trained with the focal loss to calibrated class probabilities that sum to at most 1.

    The focal loss is minimal at the p where the gradients from positives and negatives cancel, which is
    much closer to 0.5 than the true probability. The ratio of the two gradients recovers the true odds.
    """
    logits = logits.clamp(-15, 15)
    p = logits.sigmoid()
    q = (-logits).sigmoid()
    negative_gradient = (
        (1 - FOCAL_ALPHA) * p**FOCAL_GAMMA * (p + FOCAL_GAMMA * q * nn.functional.softplus(logits))
    )
    positive_gradient = FOCAL_ALPHA * q**FOCAL_GAMMA * (q + FOCAL_GAMMA * p * nn.functional.softplus(-logits))
    probabilities = negative_gradient / (negative_gradient + positive_gradient)
    return probabilities / probabilities.sum(-1, keepdim=True).clamp(min=1)
