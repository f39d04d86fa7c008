"""Thresholds pseudo-boxes into weighted targets, and transforms those from the weak to the strong view."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from semidet import losses
from semidet.augment import View, transform_boxes
from semidet.losses.count_threshold import CountMatchedThreshold
from semidet.semisup.box_voting import MIN_OBJECTNESS, PseudoBoxes
from semidet.structures.targets import Targets
from semidet.utils.tensors import apply_flattened, to_device

# The lower bound of the adaptive thresholds. Without one, matching the labeled rate of boxes per image would
# accept false positives wherever the unlabeled images contain fewer objects.
MIN_SCORE_WITHOUT_CROP_CLASSIFIER = 0.5
MIN_SCORE_WITH_CROP_CLASSIFIER = 0.2
# The maximum rate of accepted boxes of one class, as a multiple of its labeled rate. Without a crop
# classifier, only this limit stops confirmation bias from spreading a class.
MAX_CLASS_RATE_WITHOUT_CROP_CLASSIFIER = 0.7
MAX_CLASS_RATE_WITH_CROP_CLASSIFIER = 3.0
# The same limit over all classes. Nearer to 1, objects of no labeled class are accepted and then reinforced.
MAX_TOTAL_RATE = 0.9
MAX_TOTAL_RATE_WITH_STORED_LABELS = 1.0


@dataclass(frozen=True)
class PseudoLabelStats:
    """Totals since the start of training. Each list has one entry per class."""

    frames: int  # unlabeled images that the teacher labeled
    candidates: int  # pseudo-boxes in those images, before thresholding
    accepted: list[int]  # pseudo-boxes that reached their threshold
    thresholds: list[float]  # the current score thresholds
    labeled: list[int]  # ground-truth boxes
    labeled_images: int


class PseudoLabeler(nn.Module):
    """Accepts or rejects pseudo-boxes with adaptive per-class score thresholds.

    Each child module is a threshold rule with the methods of `CountMatchedThreshold`. The highest threshold
    of any rule applies.

    Args:
        num_classes: K, without background.
        threshold: A fixed threshold that overrides all rules. The attribute may be set at any time.
        min_score: The lower bound of the adaptive thresholds.
        has_crop_classifier: Selects the default `min_score` and the maximum rate of a class.
        use_soft_labels: Whether targets carry class probabilities as well as the top class.
    """

    # Buffer and child names are state dict keys.
    accepted: Tensor  # (K,) the count of accepted boxes
    seen: Tensor  # (2,) the counts of images and of pseudo-boxes

    def __init__(
        self,
        num_classes: int,
        threshold: float | None = None,
        min_score: float | None = None,
        has_crop_classifier: bool = False,
        use_soft_labels: bool = False,
    ) -> None:
        super().__init__()
        if has_crop_classifier:
            default_min_score = MIN_SCORE_WITH_CROP_CLASSIFIER
            max_class_rate = MAX_CLASS_RATE_WITH_CROP_CLASSIFIER
        else:
            default_min_score = MIN_SCORE_WITHOUT_CROP_CLASSIFIER
            max_class_rate = MAX_CLASS_RATE_WITHOUT_CROP_CLASSIFIER
        self.threshold = threshold
        self.min_score = default_min_score if min_score is None else min_score
        self._has_default_min_score = min_score is None
        self.use_soft_labels = use_soft_labels
        self.counts = CountMatchedThreshold(num_classes, max_class_rate)
        self.total = CountMatchedThreshold(1, MAX_TOTAL_RATE)
        self.register_buffer("accepted", torch.zeros(num_classes, dtype=torch.int64))
        self.register_buffer("seen", torch.zeros(2, dtype=torch.int64))

    @property
    def min_candidate_score(self) -> float:
        """The lowest score at which a box can be accepted."""
        return self.min_score if self.threshold is None else self.threshold

    def relax_thresholds(self) -> None:
        """Accept more boxes, since stored labels do not follow the student and so limit confirmation bias."""
        self.counts.count_ratio = MAX_CLASS_RATE_WITH_CROP_CLASSIFIER
        self.total.count_ratio = MAX_TOTAL_RATE_WITH_STORED_LABELS
        if self._has_default_min_score:
            self.min_score = MIN_SCORE_WITH_CROP_CLASSIFIER

    def thresholds(self) -> Tensor:
        """Return the (K,) current score thresholds."""
        adaptive = reduce(torch.maximum, (rule() for rule in self._rules)).clamp(min=self.min_candidate_score)
        return adaptive if self.threshold is None else torch.full_like(adaptive, self.threshold)

    def update_labeled_counts(self, labels: Tensor, valid_mask: Tensor) -> None:
        """Add the (B, M) ground-truth `labels` under `valid_mask` to the labeled rates of boxes per image."""
        class_indices = self._to_class_indices(labels)
        for rule in self._rules:
            rule.update_labeled_counts(class_indices, valid_mask)

    def forward(self, pseudo_boxes: PseudoBoxes) -> Targets:
        """Update the thresholds and statistics with `pseudo_boxes`, and return their targets."""
        class_indices = self._to_class_indices(pseudo_boxes.labels)
        for rule in self._rules:
            rule.update_scores(pseudo_boxes.scores, class_indices, pseudo_boxes.valid_mask)
        targets = self.build_targets(pseudo_boxes)
        self.accepted.index_add_(0, class_indices.flatten(), targets.accepted_mask.flatten().long())
        self.seen[0].add_(len(class_indices))
        self.seen[1].add_(pseudo_boxes.valid_mask.sum())
        return targets

    def build_targets(self, pseudo_boxes: PseudoBoxes) -> Targets:
        """Apply the current thresholds to `pseudo_boxes` without updating any state.

        A rejected box becomes an ignore region if its objectness is at least `MIN_OBJECTNESS`.
        """
        class_indices = self._to_class_indices(pseudo_boxes.labels)
        threshold_mask = losses.reaches_threshold(pseudo_boxes.scores, class_indices, self.thresholds())
        accepted_mask = pseudo_boxes.valid_mask & threshold_mask
        # A soft label already encodes the class uncertainty, so only the objectness weights it.
        confidence = pseudo_boxes.objectness if self.use_soft_labels else pseudo_boxes.scores
        keep_mask = accepted_mask | (pseudo_boxes.valid_mask & (pseudo_boxes.objectness >= MIN_OBJECTNESS))
        return Targets(
            boxes=pseudo_boxes.boxes,
            labels=pseudo_boxes.labels * keep_mask,
            cls_weight=accepted_mask * (confidence if self.threshold is None else 1.0),
            reg_weight=pseudo_boxes.reg_weight * accepted_mask,
            # An image with no accepted box may contain false negatives, so no background is sampled from it.
            has_background=accepted_mask.any(1),
            soft_labels=pseudo_boxes.probabilities if self.use_soft_labels else None,
        )

    def get_stats(self) -> PseudoLabelStats:
        image_count, candidate_count = self.seen.tolist()
        return PseudoLabelStats(
            frames=image_count,
            candidates=candidate_count,
            accepted=self.accepted.tolist(),
            thresholds=self.thresholds().tolist(),
            labeled=self.counts.labeled.round().long().tolist(),
            labeled_images=int(self.counts.images[0]),
        )

    def synchronize(self) -> None:
        """Average the state of the threshold rules over all ranks."""
        rule_states = [tensor for rule in self._rules for tensor in rule.state_dict().values()]
        apply_flattened(rule_states, _all_reduce_mean)

    @property
    def _rules(self) -> list[Any]:
        return list(self.children())

    def _to_class_indices(self, labels: Tensor) -> Tensor:
        # If the detector does not state its class count, all labels map to one index.
        return labels.clamp(1, len(self.accepted)) - 1


def transform_targets(targets: Targets, source_matrices: Sequence[Tensor], views: Sequence[View]) -> Targets:
    """Map `targets` from their source views into `views` with one composed matrix per image.

    Args:
        targets: (B, M) targets in the pixels of the source views.
        source_matrices: B matrices of shape (3, 3), from the original images to the source views.
        views: The B destination views, of the same original images.
    """
    device = targets.boxes.device
    matrices = torch.stack([view.matrix for view in views]) @ torch.stack(list(source_matrices)).inverse()
    matrices = to_device(matrices.float(), device)
    view_sizes = to_device(torch.tensor([view.image.shape[:0:-1] for view in views]), device)
    boxes, keep_mask = transform_boxes(targets.boxes, matrices, view_sizes)
    # Rotation and shear enlarge an axis-aligned box. Regressing to it would compound through the EMA teacher.
    is_axis_aligned = (matrices[:, :2, :2] == 0).any(2).all(1)
    reg_weight = targets.reg_weight * is_axis_aligned[:, None]
    return replace(targets, boxes=boxes, labels=targets.labels * keep_mask, reg_weight=reg_weight)


def _all_reduce_mean(tensor: Tensor) -> Tensor:
    torch.distributed.all_reduce(tensor)
    return tensor / torch.distributed.get_world_size()
