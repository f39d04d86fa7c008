"""How the parts' outputs combine into objectness, classes and boxes, and the fitting of those weights."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from semidet import losses
from semidet.data import Records
from semidet.teachers.offline.proposals import MATCH_IOU, Proposals
from semidet.utils.box_ops import compute_pairwise_iou

MIN_PROBABILITY = 1e-6
# Objectness is clamped this far from 0 and 1, so that a missing proposal has a finite logit.
OBJECTNESS_MARGIN = 0.02
# The weights of the two detectors' objectness, the foreground score and the bias, before any fitting.
PRIOR_OBJECTNESS_WEIGHTS = (1.0, 0.0, 0.0, 0.0)
L2_PENALTY = 2.0
NEWTON_ITERATIONS = 20
EM_ITERATIONS = 100
CROP_CLASS_WEIGHTS = (0.0, 0.5, 1.0)
DETECTOR_CLASS_WEIGHTS = (1.0, 0.3, 0.0)
BOX_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0)


class CropScores(NamedTuple):
    """The crop classifier's outputs for N proposals."""

    class_logits: Tensor  # (N, K)
    foreground_logits: Tensor  # (N,)
    is_out_of_distribution: Tensor  # (N,)
    embeddings: Tensor  # (N, D)

    @classmethod
    def build_neutral(cls, proposals: Proposals) -> CropScores:
        """Return scores that change nothing, for a labeler without the crop classifier."""
        zeros = torch.zeros(len(proposals.boxes))
        return cls(0 * proposals.detector_probabilities, zeros, zeros.bool(), zeros[:, None])


class Matches(NamedTuple):
    """The ground truth of N proposals."""

    iou: Tensor  # (N,)
    is_positive: Tensor  # (N,)
    is_ignored: Tensor  # (N,) on a crowd or difficult box
    boxes: Tensor  # (N, 4)
    labels: Tensor  # (N,) in 1..K

    @classmethod
    def from_records(cls, proposals: Proposals, records: Records) -> Matches:
        iou, box_indices = proposals.match_ground_truth(records)
        # The index -1 selects the appended row of zeros.
        boxes, labels, not_ignored = (
            torch.from_numpy(np.insert(column, len(column), 0, axis=0))[box_indices]
            for column in (records.boxes, records.labels, records.not_ignored)
        )
        return cls(iou, (iou >= MATCH_IOU) & not_ignored, (iou > 0) & ~not_ignored, boxes, labels)


@dataclass(frozen=True)
class ScoreFusion:
    """Objectness by logistic regression, and class probabilities as a weighted product of experts."""

    objectness_weights: Tensor  # (4,)
    positive_fraction: float  # of the proposals that `objectness_weights` were fitted to
    crop_class_weight: float
    detector_class_weight: float

    @classmethod
    def fit(cls, proposals: Proposals, crop_scores: CropScores, matches: Matches) -> ScoreFusion:
        """Maximize the likelihood of `matches`, which neither the detector nor the classifier trained on."""
        inputs = _stack_objectness_inputs(proposals, crop_scores)[~matches.is_ignored]
        targets = matches.is_positive[~matches.is_ignored].float()

        def compute_class_loss(weights: tuple[float, float]) -> float:
            logits = _mix_class_logits(proposals, crop_scores, *weights)[matches.is_positive]
            labels = matches.labels[matches.is_positive] - 1
            return float(losses.cross_entropy(logits, labels).sum()) if logits.shape[1] > 1 else 0.0

        crop_weight, detector_weight = min(
            filter(any, product(CROP_CLASS_WEIGHTS, DETECTOR_CLASS_WEIGHTS)), key=compute_class_loss
        )
        positive_fraction = float(targets.sum() + 1) / (len(targets) + 2)
        return cls(_fit_logistic_regression(inputs, targets), positive_fraction, crop_weight, detector_weight)

    def compute_objectness(self, proposals: Proposals, crop_scores: CropScores) -> Tensor:
        """Return (N,) calibrated probabilities that each proposal is an object."""
        return (_stack_objectness_inputs(proposals, crop_scores) @ self.objectness_weights).sigmoid()

    def compute_class_probabilities(self, proposals: Proposals, crop_scores: CropScores) -> Tensor:
        """Return (N, K) class probabilities, given an object."""
        return _mix_class_logits(
            proposals, crop_scores, self.crop_class_weight, self.detector_class_weight
        ).softmax(1)

    def estimate_prior_shift(self, objectness: Tensor) -> float:
        """Return the offset, at most 0, that adapts the logits of (N,) `objectness` to sparser images.

        This is the EM algorithm of Saerens et al. (2002). Without it, the false positives in images without
        objects would be as confident as they are among the labeled images.
        """
        logits = objectness.logit(MIN_PROBABILITY)
        fitted_logit = torch.tensor(self.positive_fraction).logit()
        offset = 0.0
        for _ in range(EM_ITERATIONS if len(logits) else 0):
            offset = min(0.0, float((logits + offset).sigmoid().mean().logit(MIN_PROBABILITY) - fitted_logit))
        return offset


@dataclass(frozen=True)
class BoxFusion:
    """Moves boxes toward those of another model, after correcting that model's bias."""

    weight: float
    offsets: Tensor  # (4,) as fractions of the box size: how much looser the labels are than that model

    @classmethod
    def fit(cls, boxes: Tensor, other_boxes: Tensor, ground_truth: Tensor) -> BoxFusion:
        """Maximize the IoU with `ground_truth`. All arguments are (N, 4)."""
        is_changed = (boxes != other_boxes).any(1)
        if not is_changed.any():
            return cls(0.0, torch.zeros(4))
        offsets = ((ground_truth - other_boxes) / _get_sizes(other_boxes))[is_changed].median(0).values
        return max(
            (cls(weight, offsets) for weight in BOX_WEIGHTS),
            key=lambda fusion: float(
                compute_pairwise_iou(fusion.apply(boxes, other_boxes)[:, None], ground_truth[:, None]).sum()
            ),
        )

    def apply(self, boxes: Tensor, other_boxes: Tensor) -> Tensor:
        """Return (N, 4) fused boxes. Where the two inputs are equal, the other model made no prediction."""
        fused = boxes.lerp(other_boxes + self.offsets * _get_sizes(other_boxes), self.weight)
        return torch.where((boxes != other_boxes).any(1, keepdim=True), fused, boxes)


def _get_sizes(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).clamp(min=1).repeat(1, 2)


def _stack_objectness_inputs(proposals: Proposals, crop_scores: CropScores) -> Tensor:
    detector_logits = proposals.detector_objectness.logit(OBJECTNESS_MARGIN)
    # Relative to a missing proposal, so that the input is 0 when the COCO detector does not run.
    coco_logits = proposals.coco_objectness.logit(OBJECTNESS_MARGIN) - torch.tensor(OBJECTNESS_MARGIN).logit()
    bias = torch.ones_like(detector_logits)
    return torch.stack([detector_logits, coco_logits, crop_scores.foreground_logits, bias], 1)


def _mix_class_logits(
    proposals: Proposals, crop_scores: CropScores, crop_weight: float, detector_weight: float
) -> Tensor:
    detector_logits = proposals.detector_probabilities.clamp(min=MIN_PROBABILITY).log()
    return crop_weight * crop_scores.class_logits + detector_weight * detector_logits


def _fit_logistic_regression(inputs: Tensor, targets: Tensor) -> Tensor:
    """Return the (D,) weights for (N, D) `inputs`, by iteratively reweighted least squares."""
    prior = torch.tensor(PRIOR_OBJECTNESS_WEIGHTS)
    weights = torch.zeros_like(prior)
    for _ in range(NEWTON_ITERATIONS):
        probabilities = (inputs @ weights).sigmoid()
        gradient = inputs.T @ (probabilities - targets) + L2_PENALTY * (weights - prior)
        hessian = inputs.T * (probabilities * (1 - probabilities)) @ inputs + L2_PENALTY * torch.eye(
            len(prior)
        )
        weights = weights - torch.linalg.solve(hessian, gradient)
    return weights
