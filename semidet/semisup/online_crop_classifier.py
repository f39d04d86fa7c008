"""Applies a `CropClassifier` to the teacher's pseudo-boxes during training."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from semidet.augment import ViewPair, transform_boxes
from semidet.modeling.crop_encoder import extract_crops
from semidet.semisup.box_voting import PseudoBoxes
from semidet.semisup.crop_classifier import CropClassifier
from semidet.utils.box_ops import compute_pairwise_iou

CACHE_HIT_IOU = 0.7  # A box reuses the prediction for a cached box that it overlaps this much.
MAX_NEW_CROPS_PER_IMAGE = 4
MAX_CACHED_IMAGES = 5000
# The weights of the two sets of logits, where `dominance` is 0 and where it is 1.
CLASSIFIER_WEIGHT_RANGE = (0.3, 1.0)
TEACHER_WEIGHT_RANGE = (1.0, 0.1)
# `dominance` rises from 0 to 1 over this range of the mean of classifier confidence minus teacher score.
CONFIDENCE_MARGIN_RANGE = (0.05, 0.2)
# The margin is measured on the first boxes only, because later the teacher has learned from the classifier.
MARGIN_SAMPLE_SIZE = 100
MIN_PROBABILITY = 1e-6


class OnlineCropClassifier:
    """Fuses the class probabilities of a crop classifier and the teacher as a product of experts.

    Args:
        encoder: Maps (N, 3, H, W) crops to the feature tensors that `classifier` takes.
        classifier: Fitted to crops of labeled images at the detector's input size.
    """

    def __init__(self, encoder: Callable[[Tensor], Sequence[Tensor]], classifier: CropClassifier) -> None:
        self.encoder = encoder
        self.classifier = classifier
        self._margin_count = 0
        self._margin_sum = 0.0
        # Image id -> (N, 4 + 1 + K) rows of box in original pixels, similarity and logits.
        self._cache: dict[int | str, Tensor] = {}

    @property
    def dominance(self) -> float:
        """How much the classifier outweighs the teacher, in [0, 1]."""
        mean_margin = self._margin_sum / max(1, self._margin_count)
        min_margin, max_margin = CONFIDENCE_MARGIN_RANGE
        return min(1, max(0, (mean_margin - min_margin) / (max_margin - min_margin)))

    def refine_labels(self, pseudo_boxes: PseudoBoxes, pairs: Sequence[ViewPair]) -> PseudoBoxes:
        """Return `pseudo_boxes` with fused class probabilities. Out-of-distribution boxes get score 0.

        Args:
            pseudo_boxes: (B, M) boxes in the weak views of `pairs`.
            pairs: B view pairs. Those whose `id` is None do not change this object's state.
        """
        with torch.autocast("cpu", enabled=False):
            outputs, classified_mask = self._classify_boxes(
                pairs, pseudo_boxes.boxes.cpu(), pseudo_boxes.valid_mask.cpu()
            )
        outputs = outputs.to(pseudo_boxes.boxes.device)
        classified_mask = classified_mask.to(pseudo_boxes.boxes.device)
        logits = outputs[..., 1:]
        is_out_of_distribution = classified_mask & (outputs[..., 0] < self.classifier.min_similarity)
        if self._margin_count < MARGIN_SAMPLE_SIZE and all(pair.id is not None for pair in pairs):
            margins = logits.softmax(2).amax(2) - pseudo_boxes.scores
            margins = margins[classified_mask & ~is_out_of_distribution]
            self._margin_count += len(margins)
            self._margin_sum += float(margins.sum())
        classifier_weight = _interpolate_range(CLASSIFIER_WEIGHT_RANGE, self.dominance)
        teacher_weight = _interpolate_range(TEACHER_WEIGHT_RANGE, self.dominance)
        teacher_logits = pseudo_boxes.probabilities.clamp(min=MIN_PROBABILITY).log()
        fused_probabilities = (classifier_weight * logits + teacher_weight * teacher_logits).softmax(2)
        refined = pseudo_boxes.with_class_probabilities(
            torch.where(classified_mask[..., None], fused_probabilities, pseudo_boxes.probabilities)
        )
        return refined._replace(scores=refined.scores * ~is_out_of_distribution)

    def state_dict(self) -> dict[str, Any]:
        """Return the margin statistics and the cache. `classifier` is refitted from the labels on resume."""
        rows = list(self._cache.values())
        return {
            "compared": [self._margin_count, self._margin_sum],
            "frames": list(self._cache),
            "counts": [len(image_rows) for image_rows in rows],
            "rows": torch.cat([torch.zeros(0, 5 + self.classifier.num_classes), *rows]),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._margin_count, self._margin_sum = state["compared"]
        self._cache = dict(zip(state["frames"], state["rows"].cpu().split(state["counts"]), strict=True))

    def _classify_boxes(
        self, pairs: Sequence[ViewPair], boxes: Tensor, valid_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Look up (B, M, 4) `boxes` in the cache, and encode up to `MAX_NEW_CROPS_PER_IMAGE` of the misses.

        Returns:
            (B, M, 1 + K) rows of similarity and logits, and the (B, M) mask of the rows that hold a result.
        """
        inverse_matrices = torch.stack([pair.weak.matrix for pair in pairs]).inverse()
        original_boxes, _ = transform_boxes(boxes, inverse_matrices, torch.full((2,), torch.inf))
        outputs, hit_mask = self._read_cache(pairs, original_boxes)
        hit_mask &= valid_mask
        miss_mask = valid_mask & ~hit_mask
        encode_mask = miss_mask & (miss_mask.cumsum(1) <= MAX_NEW_CROPS_PER_IMAGE)
        crops = [
            _extract_unflipped_crops(pair, image_boxes[mask])
            for pair, image_boxes, mask in zip(pairs, boxes, encode_mask, strict=True)
            if mask.any()
        ]
        if crops:
            logits, similarity = self.classifier.predict(self.encoder(torch.cat(crops)))
            outputs[encode_mask] = torch.cat([similarity[:, None], logits], 1)
        classified_mask = hit_mask | encode_mask
        rows = torch.cat([original_boxes, outputs], 2)
        for index, pair in enumerate(pairs):
            has_capacity = pair.id in self._cache or len(self._cache) < MAX_CACHED_IMAGES
            if pair.id is not None and encode_mask[index].any() and has_capacity:
                self._cache[pair.id] = rows[index, classified_mask[index]]
        return outputs, classified_mask

    def _read_cache(self, pairs: Sequence[ViewPair], original_boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, M, 1 + K) outputs of the best-overlapping cached boxes, and the (B, M) hit mask."""
        hit_mask = torch.zeros(original_boxes.shape[:2], dtype=torch.bool)
        outputs = torch.zeros(*hit_mask.shape, 1 + self.classifier.num_classes)
        for index, pair in enumerate(pairs):
            if pair.id is not None and (cached_rows := self._cache.get(pair.id)) is not None:
                iou, matched_indices = compute_pairwise_iou(original_boxes[index], cached_rows[:, :4]).max(1)
                outputs[index] = cached_rows[matched_indices, 4:]
                hit_mask[index] = iou >= CACHE_HIT_IOU
        return outputs, hit_mask


def _extract_unflipped_crops(pair: ViewPair, boxes: Tensor) -> Tensor:
    """Crop (N, 4) `boxes` from the weak view and undo its hflip, which the labeled crops do not have."""
    crops = extract_crops(pair.weak.image.cpu(), boxes)
    return crops.flip(3) if pair.weak.matrix[0, 0] < 0 else crops


def _interpolate_range(value_range: tuple[float, float], fraction: float) -> float:
    start, end = value_range
    return start + fraction * (end - start)
