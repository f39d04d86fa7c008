"""Show how pseudo-labeling a fold's unlabeled data with the other folds' models inflates cross-validation.

Prints Markdown and saves a plot; see leak_study.md.
Needs `pip install -e '.[study]'`, and no network.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy import stats
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold

from semidet.losses import confident_pseudo_labels

LABELED_COUNT = 600
FOLD_COUNT = 3
TEST_COUNT = 5000
FEATURE_COUNT = 8
THRESHOLD = 0.8
ARMS = ("baseline", "eligible teacher", "shortcut")


def sample_task(rng: np.random.Generator, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Sample noisy labels from a random linear term and one interaction. A model can memorize the noise."""
    x, direction = rng.normal(size=(rows, FEATURE_COUNT)), rng.normal(size=FEATURE_COUNT)
    logits = x @ direction / np.linalg.norm(direction) + x[:, 0] * x[:, 1]
    return x, (logits + rng.logistic(size=rows) > 0).astype(int)


def fit_classifier(x: np.ndarray, y: np.ndarray, tree_count: int) -> HistGradientBoostingClassifier:
    return HistGradientBoostingClassifier(max_iter=tree_count, early_stopping=False).fit(x, y)


def predict_pseudo_labels(teachers: list, unlabeled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    probabilities = np.mean([teacher.predict_proba(unlabeled) for teacher in teachers], 0)
    labels, accepted = confident_pseudo_labels(torch.from_numpy(probabilities).log(), THRESHOLD)
    return labels.numpy(), accepted.numpy()


def run_seed(seed: int, unlabeled_counts: list[int], tree_count: int) -> np.ndarray:
    """Return the (arms, unlabeled counts, 2) AUC on the validation fold and on test rows, averaged over
    folds.
    """
    features, targets = sample_task(
        np.random.default_rng(seed), LABELED_COUNT + TEST_COUNT + max(unlabeled_counts)
    )
    x, test_x, unlabeled = np.split(features, [LABELED_COUNT, LABELED_COUNT + TEST_COUNT])
    y, test_y, _ = np.split(targets, [LABELED_COUNT, LABELED_COUNT + TEST_COUNT])
    folds = list(StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=seed).split(x, y))
    models = [fit_classifier(x[train], y[train], tree_count) for train, _ in folds]
    scores = np.zeros((FOLD_COUNT, len(ARMS), len(unlabeled_counts), 2))
    for fold, (train, val) in enumerate(folds):
        evaluation_sets = ((x[val], y[val]), (test_x, test_y))

        def compute_auc(
            model: HistGradientBoostingClassifier, evaluation_sets: tuple = evaluation_sets
        ) -> list[float]:
            return [
                roc_auc_score(expected, model.predict_proba(rows)[:, 1]) for rows, expected in evaluation_sets
            ]

        scores[fold] = compute_auc(models[fold])
        # A fold's own model is the only one that never saw its labels.
        for arm, teachers in enumerate([[models[fold]], models[:fold] + models[fold + 1 :]], 1):
            labels, accepted = predict_pseudo_labels(teachers, unlabeled)
            for column, size in enumerate(unlabeled_counts):
                if len(accepted_indices := np.flatnonzero(accepted[:size])):
                    student = fit_classifier(
                        np.r_[x[train], unlabeled[accepted_indices]],
                        np.r_[y[train], labels[accepted_indices]],
                        tree_count,
                    )
                    scores[fold, arm, column] = compute_auc(student)
    return scores.mean(0)


def compute_interval_radius(values: np.ndarray) -> np.ndarray:
    """Return the half-width of the 95% confidence interval of the mean over seeds."""
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def format_table(scores: np.ndarray, unlabeled_counts: list[int]) -> list[str]:
    lines = [
        "| Arm | Pool | Cross-validated | Fresh rows | Too high by | Beyond the baseline's error |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    errors = scores[..., 0] - scores[..., 1]
    for arm, name in enumerate(ARMS):
        for column in range(1, len(unlabeled_counts)) if arm else [0]:
            cross_validated_auc, test_auc = scores[:, arm, column].mean(0)
            arm_errors = errors[:, arm, column]
            cells = [
                f"{values.mean():+.3f} ± {compute_interval_radius(values):.3f}"
                for values in (arm_errors, arm_errors - errors[:, 0, 0])
            ]
            row = [
                name,
                f"{unlabeled_counts[column]:,}",
                f"{cross_validated_auc:.3f}",
                f"{test_auc:.3f}",
                cells[0],
                cells[1] if arm else "",
            ]
            lines.append(f"| {' | '.join(row)} |")
    return lines


def save_plot(scores: np.ndarray, unlabeled_counts: list[int], path: Path) -> None:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    panels = figure.subplots(1, len(ARMS), sharey=True)
    for axes, name, arm in zip(panels, ARMS, scores.transpose(1, 3, 0, 2), strict=True):
        for label, style, values in zip(("cross-validated", "fresh rows"), ("o-", "s--"), arm, strict=True):
            mean, radius = values.mean(0), compute_interval_radius(values)
            axes.plot(unlabeled_counts, mean, style, label=label)
            axes.fill_between(unlabeled_counts, mean - radius, mean + radius, alpha=0.15)
        axes.set(title=name, xlabel="unlabeled rows")
    panels[0].set_ylabel("AUC")
    panels[0].legend(loc="upper left")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8, help="how many tasks, at least 2")
    parser.add_argument("--pools", type=int, nargs="+", default=[200, 500, 1000, 1500], help="unlabeled rows")
    parser.add_argument("--trees", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("runs/leak-study.png"), help="for the plot")
    args = parser.parse_args(arguments)
    if args.seeds < 2 or min(args.trees, *args.pools) < 1:
        parser.error("an interval needs at least 2 seeds, and a student at least 1 tree and 1 unlabeled row")
    unlabeled_counts = [0, *sorted(args.pools)]
    start = time.process_time()
    scores = np.stack([run_seed(seed, unlabeled_counts, args.trees) for seed in range(args.seeds)])
    save_plot(scores, unlabeled_counts, args.out)
    print(*format_table(scores, unlabeled_counts), sep="\n")
    print(f"\n{time.process_time() - start:.0f} s of CPU time. The plot is {args.out}.")


if __name__ == "__main__":
    main()
