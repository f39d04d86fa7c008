"""The pooled cross-validation score without the validation images that neighbor training images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from semidet.evaluation.coco import ClassMatches
from semidet.evaluation.comparison import PairedMatches, compute_pooled_gain, describe_neighbors


def score_folds_without_neighbors(
    folds: Sequence[PairedMatches], neighbor_masks: Sequence[NDArray[np.bool_]]
) -> dict[str, Any]:
    """Return a summary's `neighbors`: their count, and the pooled AP and gain on the other images.

    Args:
        folds: The matches of the semi-supervised model and the baseline in each fold.
        neighbor_masks: For each fold, the validation images that neighbor one of its training images.
    """
    neighbors: dict[str, Any] = {
        "images": sum(int(mask.sum()) for mask in neighbor_masks),
        "of": sum(map(len, neighbor_masks)),
        "val_without": None,
    }
    subsets = [
        _select_images(fold, ~mask)
        for fold, mask in zip(folds, neighbor_masks, strict=True)
        if not mask.all()
    ]
    if any(matches.ground_truth_counts.any() for subset in subsets for matches in subset.model):
        pooled = compute_pooled_gain(subsets)
        neighbors["val_without"] = {"AP": pooled["semi"]}
        neighbors["gain_without"] = {key: pooled[key] for key in ("AP", "low", "high")}
    return neighbors | {"note": describe_neighbors(neighbors)}


def _select_images(fold: PairedMatches, keep_mask: NDArray[np.bool_]) -> PairedMatches:
    new_indices = keep_mask.cumsum() - 1

    def select(matches: ClassMatches) -> ClassMatches:
        detection_mask = keep_mask[matches.image_indices]
        return ClassMatches(
            new_indices[matches.image_indices[detection_mask]],
            matches.scores[detection_mask],
            matches.true_positives[:, detection_mask],
            matches.false_positives[:, detection_mask],
            matches.ground_truth_counts[keep_mask],
        )

    groups = np.unique(fold.groups[keep_mask], return_inverse=True)[1]
    return PairedMatches(list(map(select, fold.model)), list(map(select, fold.baseline)), groups)
