"""The mAP50-95 difference between two models, with a paired bootstrap over groups of validation images.

Boxes are matched once. A resample only changes the weight of each image's matches.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from semidet.data.dedup.sequences import describe_training_neighbors
from semidet.evaluation.average_precision import ClassMatches, compute_resampled_ap
from semidet.evaluation.coco import Evaluation
from semidet.utils.file_io import atomic_write
from semidet.utils.text import format_count

RESAMPLE_COUNT = 400
# The key in `comparison.npz` of each field of `ClassMatches`.
_FILE_KEYS = {
    "image_indices": "images",
    "scores": "scores",
    "true_positives": "hits",
    "false_positives": "false_alarms",
    "ground_truth_counts": "objects",
}


@dataclass(frozen=True)
class PairedMatches:
    """Two models' matches on the same images, class by class."""

    model: list[ClassMatches]
    baseline: list[ClassMatches]
    groups: NDArray[np.int64]  # (images,) group index from 0; neighboring video frames share one

    @classmethod
    def from_evaluations(
        cls, model: Evaluation, baseline: Evaluation, groups: ArrayLike | None = None
    ) -> PairedMatches:
        """Pair two evaluations of the same N images.

        Args:
            model: The evaluation of the model under test.
            baseline: The evaluation to compare it with.
            groups: (N,) ids of the groups of images that are resampled together. By default each image is a
                separate group.
        """
        group_ids = np.arange(len(model.ground_truth)) if groups is None else np.asarray(groups)
        if not len(model.ground_truth) == len(baseline.ground_truth) == len(group_ids):
            raise ValueError(
                f"Got evaluations of {len(model.ground_truth)} and {len(baseline.ground_truth)} images, "
                f"and groups for {len(group_ids)}. All must be of the same images."
            )
        return cls(model.matches, baseline.matches, np.unique(group_ids, return_inverse=True)[1])

    def save(self, path: Path) -> None:
        columns = {
            f"{model_name}.{class_index}.{_FILE_KEYS[name]}": column
            for model_name in ("model", "baseline")
            for class_index, matches in enumerate(getattr(self, model_name))
            for name, column in vars(matches).items()
        }
        with atomic_write(path) as file:
            np.savez_compressed(file, groups=self.groups, classes=len(self.model), **columns)

    @classmethod
    def load(cls, path: Path) -> PairedMatches:
        with np.load(path) as file:
            model, baseline = (
                [
                    ClassMatches(
                        **{
                            name: file[f"{model_name}.{class_index}.{key}"]
                            for name, key in _FILE_KEYS.items()
                        }
                    )
                    for class_index in range(file["classes"])
                ]
                for model_name in ("model", "baseline")
            )
            return cls(model, baseline, file["groups"])


def gain(model: Evaluation, baseline: Evaluation, groups: ArrayLike | None = None) -> dict[str, float]:
    """Compute the mAP50-95 of `model` minus that of `baseline`, on the same images.

    Args:
        groups: (images,) group ids. The images of a group are resampled together.

    Returns:
        The difference as `AP`, and its 95% confidence interval as `low` and `high`. The interval
        excludes variation between training seeds.
    """
    difference = model.scores["AP"] - baseline.scores["AP"]
    return _add_confidence_interval(difference, PairedMatches.from_evaluations(model, baseline, groups))


def compute_pooled_gain(folds: Sequence[PairedMatches]) -> dict[str, float]:
    """Return `gain` of all folds' detections scored as one set, with the mAPs as `semi` and `baseline`."""
    offsets = np.cumsum([0] + [fold.groups.max() + 1 for fold in folds])
    pooled = PairedMatches(
        [
            _concatenate_matches(fold_matches)
            for fold_matches in zip(*(fold.model for fold in folds), strict=True)
        ],
        [
            _concatenate_matches(fold_matches)
            for fold_matches in zip(*(fold.baseline for fold in folds), strict=True)
        ],
        np.concatenate([fold.groups + offset for fold, offset in zip(folds, offsets, strict=False)]),
    )
    unit_counts = np.ones((1, len(pooled.groups)))
    semi, baseline = (
        float(compute_resampled_ap(matches, unit_counts)[0]) for matches in (pooled.model, pooled.baseline)
    )
    return _add_confidence_interval(semi - baseline, pooled) | {"semi": semi, "baseline": baseline}


def _add_confidence_interval(difference: float, comparison: PairedMatches) -> dict[str, float]:
    """Estimate the interval by the half-sample bootstrap and Student's t.

    The percentile bootstrap with replacement is too narrow when classes are rare.
    """
    from scipy.special import stdtrit  # SciPy is slow to import, and only resampling needs it

    groups = comparison.groups
    ground_truth_counts = np.bincount(
        groups, sum(matches.ground_truth_counts for matches in comparison.model)
    )
    if np.count_nonzero(ground_truth_counts) < 2:
        return {"AP": difference, "low": -1.0, "high": 1.0}
    half_samples = _sample_halves(ground_truth_counts > 0)[:, groups]
    standard_error = np.std(
        compute_resampled_ap(comparison.model, half_samples)
        - compute_resampled_ap(comparison.baseline, half_samples)
    )
    # Kish's effective sample size, since a few large groups dominate the variance.
    effective_group_count = ground_truth_counts.sum() ** 2 / (ground_truth_counts**2).sum()
    half_width = float(stdtrit(max(1, effective_group_count - 1), 0.975) * standard_error)
    return {
        "AP": difference,
        "low": max(-1.0, difference - half_width),
        "high": min(1.0, difference + half_width),
    }


def _sample_halves(has_objects: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return (RESAMPLE_COUNT, groups) masks of half of the groups, stratified by `has_objects`."""
    rng = np.random.default_rng(0)
    is_sampled = np.zeros((RESAMPLE_COUNT, len(has_objects)), bool)
    for stratum in (has_objects, ~has_objects):
        ranks = rng.permuted(np.tile(np.arange(stratum.sum()), (RESAMPLE_COUNT, 1)), axis=1)
        is_sampled[:, stratum] = ranks < (stratum.sum() + np.arange(RESAMPLE_COUNT)[:, None] % 2) // 2
    return is_sampled


def _concatenate_matches(fold_matches: Sequence[ClassMatches]) -> ClassMatches:
    """Merge one class's matches on several image sets into matches on their concatenation."""
    offsets = np.cumsum([0] + [len(matches.ground_truth_counts) for matches in fold_matches])
    image_indices = np.hstack(
        [matches.image_indices + offset for matches, offset in zip(fold_matches, offsets, strict=False)]
    )
    scores, true_positives, false_positives, ground_truth_counts = (
        np.hstack([getattr(matches, name) for matches in fold_matches])
        for name in ("scores", "true_positives", "false_positives", "ground_truth_counts")
    )
    order = np.argsort(-scores, kind="stable")
    return ClassMatches(
        image_indices[order],
        scores[order],
        true_positives[:, order],
        false_positives[:, order],
        ground_truth_counts,
    )


class Verdict(NamedTuple):
    outcome: Literal["helped", "hurt", "unclear"]
    sentence: str


def verdict(gain: Mapping[str, float], images: int) -> Verdict:
    """Classify and describe the difference between a model and its baseline.

    Args:
        gain: The result of `gain`: the mAP50-95 difference `AP` and its confidence bounds `low` and `high`,
            as fractions.
        images: The number of validation images, for the sentence.

    Returns:
        "helped" or "hurt" if the interval excludes 0 and the difference does not round to 0.0 points,
        otherwise "unclear", with a sentence for the user.
    """
    change, low, high = (100 * gain[key] for key in ("AP", "low", "high"))
    image_count_text = format_count(images, "validation image")
    gain_text = _format_gain(gain)
    is_visible = round(change, 1) != 0  # two models that learned nothing can still differ reliably
    if low > 0 and is_visible:
        return Verdict("helped", f"The unlabeled images helped: {gain_text} on {image_count_text}.")
    if high < 0 and is_visible:
        return Verdict("hurt", f"The unlabeled images hurt: {gain_text} on {image_count_text}.")
    if (low, high) == (-100, 100):
        gain_text = f"{change:+z.1f} mAP50-95, but too few of them are independent for an interval"
    sentence = (
        f"Whether the unlabeled images helped is too close to tell with {image_count_text}: {gain_text}."
    )
    return Verdict("unclear", sentence)


def describe_neighbors(neighbors: Mapping[str, Any]) -> str:
    """Describe a summary's `neighbors`: their count, and the mAP50-95 and the gain without them."""
    warning = describe_training_neighbors(neighbors["images"], neighbors["of"])
    if neighbors["val_without"] is None:
        return f"{warning} No box is left to score without them: split the data by video or by scene."
    gain_without = neighbors.get("gain_without")
    suffix = f" and the gain is {_format_gain(gain_without)}" if gain_without else ""
    return f"{warning} Without them, mAP50-95 is {100 * neighbors['val_without']['AP']:.1f}{suffix}."


def _format_gain(gain: Mapping[str, float]) -> str:
    change, low, high = (100 * gain[key] for key in ("AP", "low", "high"))
    return f"{change:+z.1f} mAP50-95 (95% interval {low:+z.1f} to {high:+z.1f})"
