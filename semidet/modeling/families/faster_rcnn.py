"""Faster R-CNN: torchvision's function and weights, computed faster and with per-box loss weights."""

from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN, KeypointRCNN, MaskRCNN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import MultiScaleRoIAlign

from semidet.modeling import custom_stages, roi_heads, rpn
from semidet.modeling.adapter import DetectorAdapter, SettingLocations, TensorDict
from semidet.modeling.components import (
    build_anchor_generator,
    get_transform_kwargs,
    omit_unset,
    set_pooler_scales,
)
from semidet.modeling.matching import has_default_matcher_and_sampler
from semidet.modeling.spec import DetectorSpec
from semidet.ops.dispatch import is_unmodified_instance
from semidet.ops.feature_pyramid import FeaturePyramid
from semidet.ops.image_batch import ImageBatch
from semidet.ops.roi_align import infer_pooler_scales
from semidet.structures.targets import Candidates, Targets

ROI_OUTPUT_SIZE = 7
COMPACT_RPN_POSITIVE_IOU = 0.5
COMPACT_RPN_LOSS_WEIGHT = 4.0
WHOLE_BATCH = [slice(None)]


def get_constructor_kwargs(spec: DetectorSpec) -> dict[str, Any]:
    return get_transform_kwargs(spec) | {
        "rpn_pre_nms_top_n_train": spec.train_candidates,
        "rpn_post_nms_top_n_train": spec.train_proposals,
        "rpn_pre_nms_top_n_test": spec.test_candidates,
        "rpn_post_nms_top_n_test": spec.test_proposals,
        "box_batch_size_per_image": spec.rois,
        "box_score_thresh": spec.score_floor,
        "box_detections_per_img": spec.max_detections,
        **omit_unset(
            box_nms_thresh=spec.nms_iou,
            rpn_nms_thresh=spec.rpn_nms_iou,
            rpn_score_thresh=spec.rpn_score_floor,
        ),
    }


def build_model(spec: DetectorSpec, backbone: nn.Module) -> FasterRCNN:
    featmap_names = [str(index) for index in range(spec.pooled_level_count or len(spec.stages))]
    return FasterRCNN(
        backbone,
        rpn_anchor_generator=build_anchor_generator(spec),
        box_roi_pool=set_pooler_scales(
            spec, MultiScaleRoIAlign(featmap_names, ROI_OUTPUT_SIZE, sampling_ratio=2)
        ),
        box_head=TwoMLPHead(spec.fpn_channels * ROI_OUTPUT_SIZE**2, spec.head_width),
        box_predictor=FastRCNNPredictor(spec.head_width, spec.num_classes + 1),
        **get_constructor_kwargs(spec),
    )


def prepare_compact_model(detector: FasterRCNN) -> None:
    """Apply the training-only changes of `model=compact`."""
    enable_iou_aware_training(detector)
    # Anchors this sparse rarely reach torchvision's IoU of 0.7. With so few positives, the RPN's losses are a
    # small fraction of the box head's, and a short run ends with a low proposal recall.
    detector.rpn.proposal_matcher.high_threshold = COMPACT_RPN_POSITIVE_IOU
    detector.rpn.loss_weight = COMPACT_RPN_LOSS_WEIGHT


def enable_iou_aware_training(detector: FasterRCNN) -> None:
    """Train the box head for AP at high IoU: more positives, shared regression, and IoU-aware scores.

    Without IoU-aware targets, self-training drives every score to 1, so scores stop ranking localization.
    """
    share_box_regression(detector)
    detector.roi_heads.fg_bg_sampler.positive_fraction = 0.5
    detector.roi_heads.is_iou_aware = True


def share_box_regression(detector: FasterRCNN) -> None:
    """Make box regression class-agnostic, while keeping torchvision's class-specific predictor.

    The classes' rows are initialized equal and each receives the sum of their gradients, so they stay equal.
    """
    for parameter in detector.roi_heads.box_predictor.bbox_pred.parameters():
        by_class = parameter.detach().unflatten(0, (-1, 4))
        by_class[1:] = by_class[0]
        parameter.register_hook(_sum_over_classes)


def _sum_over_classes(gradient: Tensor) -> Tensor:
    by_class = gradient.unflatten(0, (-1, 4))
    return by_class.sum(0, keepdim=True).expand_as(by_class).flatten(0, 1)


class FasterRCNNAdapter(DetectorAdapter):
    torchvision_class = FasterRCNN

    @classmethod
    def accepts(cls, detector: nn.Module) -> bool:
        if not super().accepts(detector) or isinstance(detector, MaskRCNN | KeypointRCNN):
            return False
        return all(getattr(detector.roi_heads, f"{task}_head", None) is None for task in ("mask", "keypoint"))

    @property
    def num_classes(self) -> int | None:
        predictor = getattr(self.detector.roi_heads, "box_predictor", None)
        output_count = getattr(getattr(predictor, "cls_score", None), "out_features", None)
        return None if output_count is None else output_count - 1

    @property
    def class_layers(self) -> dict[nn.Module, int]:
        predictor = self.detector.roi_heads.box_predictor
        return {predictor.cls_score: 1, predictor.bbox_pred: 4}

    @cached_property
    def custom_stages(self) -> list[str]:
        stages = {"rpn": RegionProposalNetwork, "roi_heads": RoIHeads}
        return [
            name
            for name, base_class in stages.items()
            if not (
                is_unmodified_instance(stage := getattr(self.detector, name), base_class)
                and has_default_matcher_and_sampler(stage)
            )
        ]

    def _locate_settings(self) -> SettingLocations:
        rpn_attributes = vars(self.detector.rpn)
        roi_attributes = vars(self.detector.roi_heads)
        candidate_limits = rpn_attributes.get("_pre_nms_top_n", {})
        proposal_limits = rpn_attributes.get("_post_nms_top_n", {})
        sampler_attributes = getattr(roi_attributes.get("fg_bg_sampler"), "__dict__", {})
        return {
            "train_candidates": (candidate_limits, "training"),
            "test_candidates": (candidate_limits, "testing"),
            "train_proposals": (proposal_limits, "training"),
            "test_proposals": (proposal_limits, "testing"),
            "rpn_score_floor": (rpn_attributes, "score_thresh"),
            "rpn_nms_iou": (rpn_attributes, "nms_thresh"),
            "rois": (sampler_attributes, "batch_size_per_image"),
            "score_floor": (roi_attributes, "score_thresh"),
            "nms_iou": (roi_attributes, "nms_thresh"),
            "max_detections": (roi_attributes, "detections_per_img"),
        }

    def _extract_features(self, batch: ImageBatch) -> FeaturePyramid:
        pyramid = super()._extract_features(batch)
        infer_pooler_scales(
            getattr(self.detector.roi_heads, "box_roi_pool", None), pyramid, batch.tensors.shape[2:]
        )
        return pyramid

    def _compute_losses(
        self, batch: ImageBatch, pyramid: FeaturePyramid, targets: Targets, image_slices: list[slice]
    ) -> list[TensorDict]:
        if "rpn" in self.custom_stages:
            proposals, rpn_losses = custom_stages.run_rpn(
                self.detector.rpn, batch, pyramid, targets, image_slices
            )
        else:
            proposals, terms = rpn.compute_losses(self.detector.rpn, batch, pyramid, targets)
            rpn_losses = [terms.mean(image_slice) for image_slice in image_slices]
        inputs = (self.detector.roi_heads, batch, pyramid, proposals, targets)
        if "roi_heads" in self.custom_stages:
            roi_losses = [
                custom_stages.compute_roi_losses(*inputs, image_slice) for image_slice in image_slices
            ]
        else:
            terms = roi_heads.compute_losses(*inputs)
            roi_losses = [terms.mean(image_slice) for image_slice in image_slices]
        return [roi_terms | rpn_terms for roi_terms, rpn_terms in zip(roi_losses, rpn_losses, strict=True)]

    def _predict_candidates(
        self, batch: ImageBatch, pyramid: FeaturePyramid, score_threshold: float
    ) -> Candidates:
        inputs = (
            self.detector.roi_heads,
            batch,
            pyramid,
            self._generate_proposals(batch, pyramid, score_threshold),
        )
        if "roi_heads" in self.custom_stages:
            return custom_stages.detections_to_candidates(
                custom_stages.detect(*inputs), self.num_classes or 1
            )
        return roi_heads.predict_candidates(*inputs)

    def _detect(self, batch: ImageBatch, pyramid: FeaturePyramid) -> list[TensorDict]:
        stage = custom_stages if "roi_heads" in self.custom_stages else roi_heads
        return stage.detect(
            self.detector.roi_heads,
            batch,
            pyramid,
            self._generate_proposals(batch, pyramid, score_threshold=1.0),
        )

    def _generate_proposals(
        self, batch: ImageBatch, pyramid: FeaturePyramid, score_threshold: float
    ) -> rpn.Proposals:
        stage = self.detector.rpn
        if "rpn" in self.custom_stages:
            return custom_stages.run_rpn(stage, batch, pyramid, None, WHOLE_BATCH)[0]
        return rpn.generate_proposals(stage, batch, pyramid, min(score_threshold, stage.score_thresh))


FAMILY = "faster_rcnn"
ADAPTER = FasterRCNNAdapter
