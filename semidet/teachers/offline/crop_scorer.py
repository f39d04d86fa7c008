"""The crop classifier with a background class, fitted to labeled boxes and to proposals on their images."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from semidet.data import Records
from semidet.semisup.crop_classifier import CropClassifier, append_intercept
from semidet.semisup.labeled_crops import sample_labeled_crops
from semidet.teachers.offline.crop_self_training import CropSelfTrainer, compress_embeddings
from semidet.teachers.offline.foundation_models import CachedCropEncoder
from semidet.teachers.offline.fusion import CropScores, Matches
from semidet.teachers.offline.proposals import Proposals, limit_image_size

MAX_LABELED_CROPS = 600
# The foreground regression takes quadratic memory and cubic time in the number of crops.
MAX_PROPOSAL_CROPS = 5000
# A proposal with a lower IoU is a hard negative. Those between this and a match are not used.
MAX_BACKGROUND_IOU = 0.4
BACKGROUND_L2_PENALTY = 0.3
# The regression targets of background and foreground, which give the output about the scale of a logit.
BACKGROUND_TARGET = -2.0
FOREGROUND_TARGET = 2.0


class CropScorer:
    """Scores proposals for their class and against background.

    Args:
        labeled: The images whose boxes are the class examples.
        examples: Proposals on labeled images, each with those images. They supply the hard negatives.
        use_rot90: Whether the class examples include their rotations by multiples of 90 degrees.

    Attributes:
        self_trainer: Refines the class probabilities of many unlabeled crops together.
    """

    def __init__(
        self,
        encoder: CachedCropEncoder,
        labeled: Records,
        examples: Sequence[tuple[Proposals, Records]],
        use_rot90: bool,
    ) -> None:
        self._encoder = encoder
        view_count = 4 if use_rot90 else 1
        crops, labels, image_indices = sample_labeled_crops(
            labeled, MAX_LABELED_CROPS // view_count, limit_image_size
        )
        features = encoder.encode_crops(
            torch.cat([crops.rot90(turns, (2, 3)) for turns in range(view_count)])
        )
        labels = labels.repeat(view_count)
        num_classes = len(labeled.classes)
        self._classifier = CropClassifier(features, labels, image_indices.repeat(view_count), num_classes)
        embeddings = self._classifier.embed(features)
        self.self_trainer = CropSelfTrainer(
            compress_embeddings(embeddings),
            one_hot(labels - 1, num_classes).float(),
            self._classifier.logit_scale,
        )
        self._foreground_weights = self._fit_foreground(embeddings[: len(crops)], examples)

    def score_proposals(self, proposals: Proposals) -> CropScores:
        features = self._encode(proposals)
        class_logits, similarity = self._classifier.predict(features)
        embeddings = self._classifier.embed(features)
        return CropScores(
            class_logits,
            append_intercept(embeddings) @ self._foreground_weights,
            similarity < self._classifier.min_similarity,
            compress_embeddings(embeddings),
        )

    def _encode(self, proposals: Proposals) -> list[Tensor]:
        return self._encoder.encode_boxes(proposals.images, proposals.to_image_pixels(proposals.boxes))

    def _fit_foreground(
        self, labeled_embeddings: Tensor, examples: Sequence[tuple[Proposals, Records]]
    ) -> Tensor:
        embeddings = [labeled_embeddings]
        is_foreground = [torch.ones(len(labeled_embeddings), dtype=torch.bool)]
        stride = max(
            1, math.ceil(sum(len(proposals.boxes) for proposals, _ in examples) / MAX_PROPOSAL_CROPS)
        )
        for all_proposals, records in examples:
            proposals = all_proposals.select(torch.arange(len(all_proposals.boxes))[::stride])
            matches = Matches.from_records(proposals, records)
            keep_mask = matches.is_positive | ((matches.iou < MAX_BACKGROUND_IOU) & ~matches.is_ignored)
            embeddings.append(self._classifier.embed(self._encode(proposals.select(keep_mask))))
            is_foreground.append(matches.is_positive[keep_mask])
        inputs = append_intercept(torch.cat(embeddings))
        targets = torch.where(torch.cat(is_foreground), FOREGROUND_TARGET, BACKGROUND_TARGET)
        gram = inputs @ inputs.T + BACKGROUND_L2_PENALTY * torch.eye(len(inputs))
        return inputs.T @ torch.linalg.solve(gram, targets)
