"""Self-training of the crop classifier on the unlabeled crops, with leave-one-out predictions.

A few labeled crops leave most feature directions unconstrained, and the unlabeled crops show which of them
vary within a class. On its own training crops, a classifier would only confirm their pseudo-labels. So each
crop is predicted from all other crops, which for ridge regression has a closed form.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import normalize

from semidet import losses
from semidet.semisup.crop_classifier import RIDGE_PENALTY, append_intercept

EMBEDDING_SIZE = 1024
NUM_ITERATIONS = 4
SHARPENING_TEMPERATURE = 0.5
# Each prediction is a weighted geometric mean with the initial probabilities, which include the detector's.
INITIAL_WEIGHT = 0.3
MIN_PROBABILITY = 1e-6
# Larger inputs are split into shards, so that the time is linear and the labeled crops keep their weight.
MAX_CROPS_PER_SHARD = 4096


def compress_embeddings(embeddings: Tensor) -> Tensor:
    """Map (N, D) embeddings to float16 unit vectors by a fixed random projection, which preserves angles."""
    return normalize(embeddings @ _get_projection(embeddings.shape[1]), dim=1).half()


@dataclass(frozen=True)
class CropSelfTrainer:
    """Refits the crop classifier to its L labeled crops and to pseudo-labeled ones."""

    labeled_embeddings: Tensor  # (L, D) unit vectors
    labeled_targets: Tensor  # (L, K) one-hot
    logit_scale: float  # the inverse temperature of the regression's output

    def refine_probabilities(self, embeddings: Tensor, probabilities: Tensor, weights: Tensor) -> Tensor:
        """Return the (N, K) class probabilities of the unlabeled crops after self-training.

        Args:
            embeddings: (N, D) unit vectors.
            probabilities: (N, K) the initial pseudo-labels.
            weights: (N,) in (0, 1], the weight of each crop in the regression.
        """
        shard_count = max(1, -(-len(embeddings) // MAX_CROPS_PER_SHARD))
        shards = (rows.tensor_split(shard_count) for rows in (embeddings, probabilities, weights))
        return torch.cat(list(map(self._refine_shard, *shards, strict=True)))

    def _refine_shard(self, embeddings: Tensor, probabilities: Tensor, weights: Tensor) -> Tensor:
        inputs = append_intercept(embeddings.float())
        weighted_inputs = weights[:, None] * inputs
        # With a penalty of 1, this weight gives the labeled crops the classifier's own regularization.
        labeled_inputs = append_intercept(self.labeled_embeddings.float())
        weighted_labeled_inputs = labeled_inputs / RIDGE_PENALTY
        hessian = weighted_inputs.T @ inputs + weighted_labeled_inputs.T @ labeled_inputs
        solved_inputs = torch.linalg.solve(hessian + torch.eye(len(hessian)), inputs, left=False)
        leverages = (solved_inputs * weighted_inputs).sum(1, keepdim=True)
        labeled_moments = weighted_labeled_inputs.T @ self.labeled_targets
        initial_logits = probabilities.clamp(min=MIN_PROBABILITY).log()
        for _ in range(NUM_ITERATIONS):
            targets = losses.sharpen(probabilities, SHARPENING_TEMPERATURE)
            fitted = solved_inputs @ (weighted_inputs.T @ targets + labeled_moments)
            held_out = (fitted - leverages * targets) / (1 - leverages)
            probabilities = (self.logit_scale * held_out).lerp(initial_logits, INITIAL_WEIGHT).softmax(1)
        return probabilities


@cache
def _get_projection(input_size: int) -> Tensor:
    return torch.randn(input_size, EMBEDDING_SIZE, generator=torch.Generator().manual_seed(0))
