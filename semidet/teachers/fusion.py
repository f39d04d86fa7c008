"""Map the teachers' candidates to the student's classes, and fuse them across an ensemble."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import nms

from semidet.semisup.box_voting import NMS_IOU_THRESHOLD
from semidet.structures.targets import Candidates
from semidet.utils.box_ops import compute_pairwise_iou
from semidet.utils.tensors import pad_rows

_EPSILON = 1e-12


class TeacherPrediction(NamedTuple):
    """One image's candidates before NMS, on the CPU. A candidate's label is its most probable class."""

    boxes: Tensor  # (P, 4)
    scores: Tensor  # (P,)
    objectness: Tensor  # (P,)
    probabilities: Tensor  # (P, K)

    def select(self, keep_mask: Tensor) -> TeacherPrediction:
        return TeacherPrediction(*(values[keep_mask] for values in self))

    def to_candidates(self) -> Candidates:
        """Return a batch of one image."""
        labels = self.probabilities.argmax(1) + 1
        columns = (self.boxes, labels, self.scores, self.objectness, self.probabilities)
        return Candidates(*(pad_rows([values]) for values in columns))


def map_to_student_classes(
    candidates: Candidates, class_mapping: Tensor, min_objectness: float
) -> TeacherPrediction:
    """Express one image's candidates in the student's classes. A class that it lacks is background.

    Args:
        candidates: A batch of one image, on the CPU.
        class_mapping: (K,) the teacher's index of each student class, or -1.
        min_objectness: A weaker candidate is kept only if it overlaps a stronger one, for box voting.
    """
    teacher_probabilities = candidates.probabilities[0]
    mapped_probabilities = teacher_probabilities[:, class_mapping] * (class_mapping >= 0)
    mapped_mass = mapped_probabilities.sum(1)
    score_ratio = mapped_probabilities.amax(1) / teacher_probabilities.amax(1).clamp(min=_EPSILON)
    prediction = TeacherPrediction(
        candidates.boxes[0],
        candidates.scores[0] * score_ratio,
        candidates.objectness[0] * mapped_mass,
        mapped_probabilities / mapped_mass[:, None].clamp(min=_EPSILON),
    ).select((candidates.labels[0] > 0) & (mapped_mass > _EPSILON))
    object_boxes = prediction.boxes[prediction.objectness >= min_objectness]
    iou = compute_pairwise_iou(object_boxes, prediction.boxes)
    return prediction.select((iou >= NMS_IOU_THRESHOLD).any(0))


def fuse_predictions(
    predictions: Sequence[TeacherPrediction], class_masks: Tensor, min_objectness: float
) -> TeacherPrediction:
    """Cluster the teachers' candidates by NMS, and average each cluster's class scores over the teachers.

    A teacher that misses an object contributes a score of 0. All boxes stay in their cluster, so box voting
    gives a low regression weight where the teachers disagree on the position.

    Args:
        predictions: One image's candidates from each teacher.
        class_masks: (teachers, K) bool. A class is averaged only over the teachers that have it.
        min_objectness: Clusters with less fused objectness are dropped.
    """
    merged = TeacherPrediction(*map(torch.cat, zip(*predictions, strict=True)))
    if len(predictions) == 1 or not len(merged.boxes):
        return merged
    center_indices = nms(merged.boxes, merged.objectness, NMS_IOU_THRESHOLD)
    cluster_indices = compute_pairwise_iou(merged.boxes[center_indices], merged.boxes).argmax(0)
    # (clusters, P): a candidate's objectness in the row of its cluster, and 0 elsewhere.
    member_objectness = (cluster_indices == torch.arange(len(center_indices))[:, None]) * merged.objectness
    per_teacher = member_objectness.split([len(prediction.boxes) for prediction in predictions], 1)
    class_scores = torch.zeros(len(center_indices), class_masks.shape[1])
    for prediction, teacher_objectness in zip(predictions, per_teacher, strict=True):
        if len(prediction.boxes):
            top_objectness, top_indices = teacher_objectness.max(1)
            class_scores += top_objectness[:, None] * prediction.probabilities[top_indices]
    class_scores /= class_masks.sum(0).clamp(min=1)
    score_sums = class_scores.sum(1).clamp(min=_EPSILON)
    probabilities = (class_scores / score_sums[:, None])[cluster_indices]
    # Each member keeps its objectness relative to its cluster's center.
    cluster_objectness = score_sums.clamp(max=1)
    scales = cluster_objectness / merged.objectness[center_indices].clamp(min=_EPSILON)
    objectness = (merged.objectness * scales[cluster_indices]).minimum(cluster_objectness[cluster_indices])
    fused = TeacherPrediction(merged.boxes, objectness * probabilities.amax(1), objectness, probabilities)
    return fused.select((score_sums >= min_objectness)[cluster_indices])
