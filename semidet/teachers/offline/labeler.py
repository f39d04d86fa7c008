"""The offline labeler's pipeline: proposals, crop classification, score fusion and box refinement."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from semidet.data import Records
from semidet.inference.predictor import Predictor
from semidet.modeling import box_refiner, coco_proposer, crop_encoder
from semidet.structures.records import Record
from semidet.teachers.offline.crop_scorer import CropScorer
from semidet.teachers.offline.foundation_models import CachedBoxRefiner, CachedCocoProposer
from semidet.teachers.offline.fusion import BoxFusion, CropScores, Matches, ScoreFusion
from semidet.teachers.offline.labeled_boxes import LabeledBoxes
from semidet.teachers.offline.nested_boxes import suppress_nested_boxes
from semidet.teachers.offline.proposals import Proposals, add_coco_proposals, propose_with_detector
from semidet.teachers.offline.temporal_smoothing import smooth_classes
from semidet.utils.box_ops import clip_boxes, get_shorter_side

MIN_OUTPUT_OBJECTNESS = 0.05
MIN_SELF_TRAINING_OBJECTNESS = 0.2
MIN_REFINED_OBJECTNESS = 0.3  # less likely boxes are not worth a tile of SAM's mosaic
NMS_IOU_THRESHOLD = 0.6


@dataclass(frozen=True)
class FittedWeights:
    """All that `OfflineLabeler.fit_weights` estimates from the calibration images."""

    scores: ScoreFusion
    coco_boxes: BoxFusion
    refined_boxes: BoxFusion


@dataclass(frozen=True)
class OfflineLabeler:
    """The burn-in detector and the parts that run after it. A part that is None does not run."""

    predictor: Predictor
    max_proposals: int  # per image, from each detector
    coco_proposer: CachedCocoProposer | None = None
    crop_scorer: CropScorer | None = None
    box_refiner: CachedBoxRefiner | None = None
    weights: FittedWeights | None = None
    has_nested_objects: bool = True

    @property
    def model_names(self) -> list[str]:
        """The pretrained models that run, for the lineage."""
        parts = {
            crop_encoder.MODEL_NAME: self.crop_scorer,
            coco_proposer.MODEL_NAME: self.coco_proposer,
            box_refiner.MODEL_NAME: self.box_refiner,
        }
        return [name for name, part in parts.items() if part]

    def label_images(self, records: Records) -> LabeledBoxes:
        """Label a batch of images that fits in memory. Requires `weights`."""
        proposals = self.add_proposals(propose_with_detector(self.predictor, records, self.max_proposals))
        return self.label_proposals(proposals, records)

    def add_proposals(self, proposals: Proposals) -> Proposals:
        """Return the burn-in detector's `proposals` with those of the COCO detector, if that part runs."""
        if self.coco_proposer is None:
            return proposals
        return add_coco_proposals(proposals, self.coco_proposer, self.max_proposals)

    def fit_weights(self, proposals: Proposals, records: Records) -> OfflineLabeler:
        """Return a copy with `weights`, from `proposals` on `records` that no part trained on."""
        matches = Matches.from_records(proposals, records)
        crop_scores = self._score_crops(proposals)
        score_fusion = ScoreFusion.fit(proposals, crop_scores, matches)

        def fit_box_fusion(boxes: Tensor, other_boxes: Tensor) -> BoxFusion:
            return BoxFusion.fit(*(rows[matches.is_positive] for rows in (boxes, other_boxes, matches.boxes)))

        coco_fusion = fit_box_fusion(proposals.boxes, proposals.coco_boxes)
        prompts = coco_fusion.apply(proposals.boxes, proposals.coco_boxes)
        refined = self._refine_boxes(
            proposals, prompts, score_fusion.compute_objectness(proposals, crop_scores)
        )
        return replace(
            self, weights=FittedWeights(score_fusion, coco_fusion, fit_box_fusion(prompts, refined))
        )

    def label_proposals(self, proposals: Proposals, records: Records) -> LabeledBoxes:
        """Classify, rescore and refine `proposals`, which are those of `records`."""
        assert self.weights
        crop_scores = self._score_crops(proposals)
        objectness = self.weights.scores.compute_objectness(proposals, crop_scores)
        prompts = self.weights.coco_boxes.apply(proposals.boxes, proposals.coco_boxes)
        boxes = self.weights.refined_boxes.apply(prompts, self._refine_boxes(proposals, prompts, objectness))
        has_foundation_box = (boxes != proposals.boxes).any(1) | (proposals.detector_objectness == 0)
        boxes = clip_boxes(boxes, torch.from_numpy(records.sizes)[proposals.image_indices])
        keep_indices = batched_nms(boxes, objectness, proposals.image_indices, NMS_IOU_THRESHOLD)
        is_valid = (objectness >= MIN_OUTPUT_OBJECTNESS) & (get_shorter_side(boxes) > 0)
        keep_indices = keep_indices[is_valid[keep_indices]]
        labeled = LabeledBoxes(
            proposals.image_indices,
            boxes,
            has_foundation_box.float(),
            objectness,
            self.weights.scores.compute_class_probabilities(proposals, crop_scores),
            crop_scores.is_out_of_distribution,
            crop_scores.embeddings,
        )
        labeled = labeled.select(keep_indices[proposals.image_indices[keep_indices].argsort(stable=True)])
        if self.has_nested_objects:
            return labeled
        objectness = suppress_nested_boxes(labeled.boxes, labeled.objectness, labeled.image_indices)
        return labeled._replace(objectness=objectness)

    def adapt_to_unlabeled(
        self, labeled: LabeledBoxes, records: Records, labeled_frames: Sequence[Record] = ()
    ) -> LabeledBoxes:
        """Apply prior-shift adaptation, crop self-training and temporal smoothing.

        Args:
            labeled: The boxes of all `records`, which are unlabeled images or tiles.
            labeled_frames: The labeled images in the sequences of `records`.
        """
        assert self.weights
        offset = self.weights.scores.estimate_prior_shift(labeled.objectness[~labeled.is_out_of_distribution])
        objectness = (labeled.objectness.logit() + offset).sigmoid()
        probabilities = labeled.probabilities.clone()
        if self.crop_scorer and self.weights.scores.crop_class_weight:
            is_likely = objectness >= MIN_SELF_TRAINING_OBJECTNESS
            probabilities[is_likely] = self.crop_scorer.self_trainer.refine_probabilities(
                labeled.embeddings[is_likely], probabilities[is_likely], objectness[is_likely]
            )
        adapted = labeled._replace(objectness=objectness, probabilities=probabilities)
        return smooth_classes(adapted, records, labeled_frames)

    def _score_crops(self, proposals: Proposals) -> CropScores:
        if self.crop_scorer is None:
            return CropScores.build_neutral(proposals)
        return self.crop_scorer.score_proposals(proposals)

    def _refine_boxes(self, proposals: Proposals, prompts: Tensor, objectness: Tensor) -> Tensor:
        """Return (N, 4) boxes: SAM's for likely objects, and the unchanged `prompts` for the others."""
        if self.box_refiner is None:
            return prompts
        keep_mask = objectness >= MIN_REFINED_OBJECTNESS
        selected = proposals.select(keep_mask)
        refined = self.box_refiner.refine_boxes(selected.images, selected.to_image_pixels(prompts[keep_mask]))
        rescaled = [boxes / scale for boxes, scale in zip(refined, selected.scales, strict=True)]
        return prompts.index_put((keep_mask,), torch.cat(rescaled))
