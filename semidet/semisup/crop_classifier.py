"""A linear probe (ridge regression) on a frozen encoder's features of the labeled boxes.

With few labels, a teacher usually localizes an object and misclassifies it. Self-training cannot detect that
error, because the student is a copy of the teacher. This classifier is an independent estimate of the class.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from semidet import losses

RIDGE_PENALTY = 0.1
NUM_FOLDS = 10
# The candidate weights of the semantic features against the spatial ones. Spatial features separate classes
# such as traffic signs, and semantic features classes such as tools.
SEMANTIC_WEIGHTS = (0.0, 1 / 3, 2 / 3, 1.0)
# The candidate weights of the gradient and the hue histograms. A few labels rarely show that color matters,
# but self-training on the unlabeled crops can find that out, so the hue is never omitted.
DESCRIPTOR_WEIGHTS = ((0.0, 0.15, 0.35), (0.15, 0.35))
SINGLE_CLASS_WEIGHTS = (0.5, 0.5)
# The quantile of the labeled boxes' nearest-neighbor similarities below which a box is out of distribution.
OUT_OF_DISTRIBUTION_QUANTILE = 0.03


class _CrossValidationResult(NamedTuple):
    """Results compare field by field, so the greatest has the highest `skill`."""

    skill: float
    accuracy: float
    logit_scale: float
    feature_weights: tuple[float, ...]  # they sum to 1


class CropClassifier:
    """Classifies crops from their features. It does not change after construction.

    The mix of the feature types and the softmax temperature are chosen by cross-validation, grouped by
    image. If the features are uninformative, `skill` and all logits are near 0.

    Args:
        features: The (N, D) features of N labeled crops: spatial, semantic, and optionally gradient and hue.
        labels: (N,) in 1..K.
        image_indices: (N,) the image of each crop.
        num_classes: K, without background.

    Attributes:
        skill: The held-out cross-entropy's relative improvement on a uniform prediction, in [0, 1].
        accuracy: The held-out top-1 accuracy.
        logit_scale: The inverse temperature that calibrates the regression's outputs.
        min_similarity: A crop whose similarity from `predict` is lower is out of distribution.
    """

    def __init__(
        self, features: Sequence[Tensor], labels: Tensor, image_indices: Tensor, num_classes: int
    ) -> None:
        self.num_classes = num_classes
        self._feature_means = [feature.mean(0) for feature in features]
        class_indices = labels - 1
        best = self._select_feature_weights(features, class_indices, image_indices)
        self.skill = best.skill
        self.accuracy = best.accuracy
        self.logit_scale = best.logit_scale
        self._feature_weights = best.feature_weights
        inputs = append_intercept(self.embed(features))
        self._weights = best.logit_scale * inputs.T @ self._solve_ridge(inputs @ inputs.T, class_indices)
        self._labeled_features = normalize(features[1], dim=1)
        self.min_similarity = _compute_min_similarity(self._labeled_features, class_indices, image_indices)

    def embed(self, features: Sequence[Tensor]) -> Tensor:
        """Return (N, D) unit vectors: the centered `features`, concatenated with the selected weights."""
        pairs = zip(self._normalize_features(features), self._feature_weights, strict=True)
        return torch.cat([weight**0.5 * feature for feature, weight in pairs if weight], 1)

    def predict(self, features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Classify N crops from the encoder's `features`.

        Returns:
            The (N, K) calibrated logits, and the (N,) cosine similarities between each crop's semantic
            features and those of the nearest labeled crop.
        """
        logits = append_intercept(self.embed(features)) @ self._weights
        similarity = (normalize(features[1], dim=1) @ self._labeled_features.T).amax(1)
        return logits, similarity

    def _normalize_features(self, features: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(features, self._feature_means, strict=True)
        return [normalize(feature - mean, dim=1) for feature, mean in pairs]

    def _select_feature_weights(
        self, features: Sequence[Tensor], class_indices: Tensor, image_indices: Tensor
    ) -> _CrossValidationResult:
        """Select the mix of the first two feature types, and then the weight of each further one in turn."""
        unused_weights = (0.0,) * (len(features) - 2)
        if self.num_classes == 1:  # The embeddings still separate objects from background.
            return _CrossValidationResult(0.0, 1.0, 0.0, (*SINGLE_CLASS_WEIGHTS, *unused_weights))
        grams = torch.stack([feature @ feature.T for feature in self._normalize_features(features)], 2)
        cross_validate = partial(self._cross_validate, grams, class_indices, image_indices)
        best = max(cross_validate((1 - weight, weight, *unused_weights)) for weight in SEMANTIC_WEIGHTS)
        for one_hot_weights, candidates in zip(
            torch.eye(len(features))[2:], DESCRIPTOR_WEIGHTS, strict=False
        ):
            current = torch.tensor(best.feature_weights)
            best = max(
                cross_validate(tuple(current.lerp(one_hot_weights, weight).tolist())) if weight else best
                for weight in candidates
            )
        return best

    def _cross_validate(
        self, grams: Tensor, class_indices: Tensor, image_indices: Tensor, feature_weights: tuple[float, ...]
    ) -> _CrossValidationResult:
        """Score one mix of the (N, N, T) `grams`, and fit the logit scale on its out-of-fold logits."""
        gram = grams @ torch.tensor(feature_weights) + 1  # 1 is the intercept's product
        logits = torch.zeros(len(class_indices), self.num_classes)
        for fold in range(NUM_FOLDS):
            val_mask = image_indices % NUM_FOLDS == fold
            train_mask = ~val_mask
            coefficients = self._solve_ridge(gram[train_mask][:, train_mask], class_indices[train_mask])
            logits[val_mask] = gram[val_mask][:, train_mask] @ coefficients
        logit_scale = 1 / float(losses.fit_temperature(logits, class_indices))
        loss = losses.cross_entropy(logits * logit_scale, class_indices).mean()
        uniform_loss = losses.cross_entropy(torch.zeros_like(logits), class_indices).mean()
        return _CrossValidationResult(
            skill=float((1 - loss / uniform_loss).clamp(min=0)),
            accuracy=float((logits.argmax(1) == class_indices).float().mean()),
            logit_scale=logit_scale,
            feature_weights=feature_weights,
        )

    def _solve_ridge(self, gram: Tensor, class_indices: Tensor) -> Tensor:
        """Return ridge regression's (N, K) dual coefficients. The dual is cheaper, since N < D."""
        targets = one_hot(class_indices, self.num_classes).float()
        return torch.linalg.solve(gram + RIDGE_PENALTY * torch.eye(len(gram)), targets)


def append_intercept(embeddings: Tensor) -> Tensor:
    """Append a constant 1 to (N, D) `embeddings`, and return (N, D + 1).

    Without an intercept, a majority class would lie at the origin of the centered features and score 0.
    """
    return torch.cat([embeddings, torch.ones(len(embeddings), 1)], 1)


def _compute_min_similarity(features: Tensor, class_indices: Tensor, image_indices: Tensor) -> float:
    """Return the out-of-distribution threshold for (N, D) unit-norm `features` of the labeled crops.

    Near-duplicate labeled images inflate the similarities between images, so the threshold is capped at
    the median nearest-neighbor similarity between different classes.
    """
    similarity = features @ features.T
    nearest_in_other_image = similarity.masked_fill(image_indices[:, None] == image_indices, -1).amax(1)
    nearest_in_other_class = similarity.masked_fill(class_indices[:, None] == class_indices, -1).amax(1)
    quantile = nearest_in_other_image.quantile(OUT_OF_DISTRIBUTION_QUANTILE)
    has_other_class = len(class_indices.unique()) > 1
    return float(min(quantile, nearest_in_other_class.median()) if has_other_class else quantile)
