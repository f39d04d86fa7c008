"""Measure the coverage of the gain's 95% confidence interval, by simulating two detectors' matches.

    python -m tools.interval_coverage --trials 300

The true gain is the one on 20,000 scenes. docs/benchmarks.md has the results.
"""

import argparse
from dataclasses import dataclass

import numpy as np

from semidet.evaluation import PairedMatches, compute_pooled_gain
from semidet.evaluation.average_precision import ClassMatches, compute_resampled_ap

# The localization quality that a match needs at a loose and a strict IoU. Two are faster than COCO's ten.
QUALITY_THRESHOLDS = np.array([-0.8, 0.5])[:, None]
MODEL_ADVANTAGE = 0.3  # in localization quality, over the baseline


@dataclass(frozen=True)
class Case:
    scenes: int
    classes: int  # their frequencies fall as 1 / rank
    frames: int = 1  # mean per scene; they show the same objects and have correlated errors
    folds: int = 1


CASES = [
    Case(100, 3),
    Case(20, 3),
    Case(8, 1),
    Case(20, 20),
    Case(60, 20),
    Case(25, 3, frames=8),
    Case(6, 3, frames=8),
    Case(10, 10, folds=5),
]


def simulate_matches(case: Case, scenes: int, rng: np.random.Generator) -> PairedMatches:
    groups = np.repeat(np.arange(scenes), rng.geometric(1 / case.frames, scenes))
    # Each scene has up to three objects and up to three distractors.
    class_weights = 1 / np.arange(1, case.classes + 1)
    labels = rng.choice(case.classes, (scenes, 6), p=class_weights / class_weights.sum())[groups]
    valid_mask = (rng.random((scenes, 6)) < [1, 0.4, 0.2, 0.5, 0.3, 0.2])[groups]
    is_object = np.broadcast_to(np.arange(6) < 3, labels.shape)
    image_indices = np.broadcast_to(np.arange(len(groups))[:, None], labels.shape)
    base_quality = rng.normal(size=(scenes, 1)) * 0.5 + rng.normal(size=(scenes, 6)) * 0.7

    def simulate_detector(advantage: float) -> list[ClassMatches]:
        quality = (base_quality + advantage + rng.normal(0, 0.5, base_quality.shape))[groups] + rng.normal(
            0, 0.15, labels.shape
        )
        scores = (
            np.where(is_object, quality, quality - 2 * advantage - 1)
            + rng.normal(0, 0.4, base_quality.shape)[groups]
        )
        matches = []
        for label in range(case.classes):
            class_mask = valid_mask & (labels == label)
            order = np.argsort(-scores[class_mask])
            true_positives = (is_object[class_mask] & (quality[class_mask] > QUALITY_THRESHOLDS))[:, order]
            object_counts = (class_mask & is_object).sum(1)
            matches.append(
                ClassMatches(
                    image_indices[class_mask][order],
                    scores[class_mask][order],
                    true_positives,
                    ~true_positives,
                    object_counts,
                )
            )
        return matches

    return PairedMatches(simulate_detector(MODEL_ADVANTAGE), simulate_detector(0), groups)


def estimate_coverage(case: Case, trials: int, is_grouped: bool = True) -> tuple[float, float]:
    """Return the fraction of intervals that contain the true gain, and their median width."""
    rng = np.random.default_rng(0)
    population = simulate_matches(case, 20_000, rng)
    unit_weights = np.ones((1, len(population.groups)))
    model_ap = compute_resampled_ap(population.model, unit_weights)[0]
    true_gain = model_ap - compute_resampled_ap(population.baseline, unit_weights)[0]
    intervals = []
    for _ in range(trials):
        folds = [simulate_matches(case, case.scenes, rng) for _ in range(case.folds)]
        if not is_grouped:
            folds = [PairedMatches(fold.model, fold.baseline, np.arange(len(fold.groups))) for fold in folds]
        result = compute_pooled_gain(folds)
        intervals.append((result["low"], result["high"]))
    low, high = np.transpose(intervals)
    return float(np.mean((low <= true_gain) & (true_gain <= high))), float(np.median(high - low))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=300)
    trials = parser.parse_args().trials
    print("| Scenes | Frames per scene | Classes | Coverage | Median width, AP |\n|--:|--:|--:|--:|--:|")
    for case in CASES:
        coverage, width = estimate_coverage(case, trials)
        scenes = case.scenes if case.folds == 1 else f"{case.folds} folds of {case.scenes}"
        ungrouped_note = (
            f" ({estimate_coverage(case, trials, False)[0]:.0%} ungrouped)" if case.frames > 1 else ""
        )
        print(
            f"| {scenes} | {case.frames} | {case.classes} "
            f"| {coverage:.0%}{ungrouped_note} | {100 * width:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
