"""The six claims. Each function trains its runs, plots on `axes`, and yields its table and verdicts."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from semidet.losses import confident_pseudo_labels

from . import methods as m
from .digits import (
    Split,
    get_digits,
    make_long_tailed_split,
    make_random_split,
    make_unrepresentative_split,
)
from .findings import check_positive_mean, estimate_mean, format_table, format_verdict, plot_estimates
from .training import Method, Settings, train


def to_percent(mask: Tensor) -> float:
    return 100 * mask.float().mean().item()


def train_and_evaluate(method: Method, split: Callable[[int], Split], settings: Settings) -> np.ndarray:
    return np.array(
        [train(method, split(seed), seed, settings.steps).compute_accuracy() for seed in settings.seeds]
    )


def evaluate_fixmatch(
    selector: m.Selector,
    split: Callable[[int], Split],
    settings: Settings,
    compute_metrics: Callable[[Split, Tensor, Tensor, Tensor], list[float]],
) -> np.ndarray:
    """Return (metrics, seeds): the test accuracy, then `compute_metrics` of all of a run's pseudo-labels."""
    results = []
    for seed in settings.seeds:
        log: list[Tensor] = []
        run = train(m.build_fixmatch(selector, log=log), split(seed), seed, settings.steps)
        labels, accepted, ground_truth = torch.cat(log, 1)
        results.append(
            [run.compute_accuracy(), *compute_metrics(run.split, labels, accepted.bool(), ground_truth)]
        )
    return np.array(results).T


def evaluate_thresholds(settings: Settings, axes: Axes) -> Iterator[str]:
    """1. The threshold trades coverage for precision"""

    def compute_metrics(split: Split, labels: Tensor, accepted: Tensor, ground_truth: Tensor) -> list[float]:
        return [to_percent((labels == ground_truth)[accepted]), to_percent(accepted)]

    values = [0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999]
    rows = {
        str(value): evaluate_fixmatch(
            m.select_by_threshold(value), make_random_split, settings, compute_metrics
        )
        for value in values
    }
    columns = ["Accuracy", "Precision", "Coverage"]
    yield format_table(["Threshold", *columns], {name: list(row) for name, row in rows.items()})
    means = np.stack(list(rows.values())).mean(2).T
    accuracy, precision, coverage = means
    is_monotonic = bool((np.diff(precision) > 0).all() and (np.diff(coverage) < 0).all())
    yield format_verdict("each rise gains precision and loses coverage", is_monotonic, "means over seeds")
    spread = np.ptp(accuracy[values.index(0.5) : values.index(0.95) + 1])
    yield format_verdict("accuracy is within 2 points from 0.5 to 0.95", spread <= 2, f"spread {spread:.1f}")
    for name, line in zip(columns, means, strict=True):
        axes.plot(list(rows), line, marker="o", label=name)
    axes.set(xlabel="Threshold", ylabel="%")
    axes.legend()


def evaluate_confirmation_bias(settings: Settings, axes: Axes) -> Iterator[str]:
    """2. Unrepresentative labels and a low threshold confirm their own errors"""
    threshold = 0.5
    checkpoints = 100
    immediate, delayed = (
        m.build_pseudo_label(threshold, start=0.0),
        m.build_pseudo_label(threshold, start=0.1),
    )
    arms: dict[str, tuple[Method, Callable[[int], Split]]] = {
        "Atypical labels alone": (m.build_supervised, make_unrepresentative_split),
        "Atypical, pseudo-labels from the start": (immediate, make_unrepresentative_split),
        "Atypical, pseudo-labels after 10%": (delayed, make_unrepresentative_split),
        "Random labels alone": (m.build_supervised, make_random_split),
        "Random, pseudo-labels after 10%": (delayed, make_random_split),
    }

    def compute_quality(logits: Tensor, ground_truth: Tensor) -> list[float]:
        labels, accepted = confident_pseudo_labels(logits, threshold)
        return [to_percent(accepted), to_percent((labels == ground_truth)[accepted])]

    rows = {}
    for name, (method, split) in arms.items():
        history, accuracy = [], []
        for seed in settings.seeds:
            run = train(method, split(seed), seed, settings.steps, checkpoints=checkpoints)
            history.append(
                [compute_quality(logits, get_digits().classes[run.split.unlabeled]) for logits in run.history]
            )
            accuracy.append(run.compute_accuracy())
        coverage, precision = np.array(history).T  # Each (checkpoints, seeds).
        first = (coverage >= 25).argmax(0)  # Before that, too few are accepted for a precision.
        early, late = precision[first, np.arange(len(first))], precision[checkpoints // 10 - 1]
        final = precision[-1]
        rows[name] = [coverage[-1], final - early, final - late, final, np.array(accuracy)]
        has_coverage = coverage.min(1) > 0
        axes.plot(coverage[has_coverage].mean(1), precision[has_coverage].mean(1), marker=".", label=name)
    changes = ["Change in precision since 25% coverage", "Since 10% of the run"]
    yield format_table(["Run", "Final coverage", *changes, "Final precision", "Accuracy"], rows)
    *_, control_precision, control_accuracy = rows["Atypical labels alone"]
    for when in "from the start", "after 10%":
        _, since_early, since_late, final, test_accuracy = rows[f"Atypical, pseudo-labels {when}"]
        yield check_positive_mean(f"{when}: precision falls once coverage has reached 25%", -since_early)
        yield check_positive_mean(f"{when}: precision falls after 10% of the run", -since_late)
        yield check_positive_mean(
            f"{when}: precision ends lower than with labels alone", control_precision - final
        )
        yield check_positive_mean(
            f"{when}: accuracy ends lower than with labels alone", control_accuracy - test_accuracy
        )
    axes.set(xlabel="Coverage as training goes on, %", ylabel="Precision, %")
    axes.legend(fontsize="small")


def evaluate_class_skew(settings: Settings, axes: Axes) -> Iterator[str]:
    """3. One threshold skews the accepted labels"""

    def compute_metrics(split: Split, labels: Tensor, accepted: Tensor, ground_truth: Tensor) -> list[float]:
        common = get_digits().classes[split.unlabeled].bincount().topk(5).indices
        common_percent = to_percent(torch.isin(labels[accepted], common))
        return [common_percent, common_percent - to_percent(torch.isin(ground_truth, common))]

    selectors = {
        "One threshold": m.select_by_threshold(),
        "Per-class quantiles": m.select_by_quantile,
        "Self-adaptive threshold": m.select_self_adaptive,
        "Alignment to the labels' prior": m.select_aligned,
        "Alignment to a uniform prior": m.select_aligned_uniform,
        "Balanced sampling": m.select_balanced,
    }
    rows = {
        name: evaluate_fixmatch(selector, make_long_tailed_split, settings, compute_metrics)
        for name, selector in selectors.items()
    }
    header = ["Choice", "Accuracy", "Share of the five common classes", "Beyond the pool's"]
    yield format_table(header, {name: list(row) for name, row in rows.items()})
    excess = {name: row[2] for name, row in rows.items()}
    plot_estimates(axes, excess, "Common classes' share beyond the pool's, points")
    baseline_excess = excess.pop("One threshold")
    yield check_positive_mean("one threshold is more skewed than the pool", baseline_excess)
    for name, values in excess.items():
        yield check_positive_mean(f"{name.lower()}: undoes over half of that", baseline_excess / 2 - values)


def evaluate_unknown_classes(settings: Settings, axes: Axes) -> Iterator[str]:
    """4. Unknown classes hurt, and the energy filter recovers part of the loss"""

    def compute_metrics(split: Split, labels: Tensor, accepted: Tensor, ground_truth: Tensor) -> list[float]:
        return [to_percent(ground_truth[accepted] >= split.num_classes), to_percent(accepted)]

    def evaluate_arm(selector: m.Selector, num_unlabeled_classes: int) -> np.ndarray:
        return evaluate_fixmatch(
            selector,
            lambda seed: make_random_split(seed, 6, num_unlabeled_classes),
            settings,
            compute_metrics,
        )

    clean, mixed = evaluate_arm(m.select_by_threshold(), 6), evaluate_arm(m.select_by_threshold(), 10)
    filtered = {
        "Filter at the labeled images' energy": evaluate_arm(m.select_by_labeled_energy, 10),
        "Filter at the batch's median": evaluate_arm(m.select_by_batch_energy, 10),
    }
    rows = {"Known classes only": clean, "With unknown classes": mixed, **filtered}
    header = ["Pool", "Accuracy", "Unknown among accepted", "Coverage"]
    yield format_table(header, {name: list(row) for name, row in rows.items()})
    yield check_positive_mean("unknown classes cost accuracy", clean[0] - mixed[0])
    for name, row in filtered.items():
        yield check_positive_mean(f"{name.lower()}: fewer unknown among accepted", mixed[1] - row[1])
        yield check_positive_mean(f"{name.lower()}: accuracy recovers", row[0] - mixed[0])
    plot_estimates(
        axes, {name: row[0] - clean[0] for name, row in rows.items()}, "Accuracy over a clean pool"
    )


def evaluate_noisy_student(settings: Settings, axes: Axes) -> Iterator[str]:
    """5. A larger, noised student beats its teacher"""
    students = {
        "Equal, noise-free": (64, False),
        "Larger, noise-free": (256, False),
        "Equal, noised": (64, True),
        "Larger, noised": (256, True),
    }
    results = []
    for seed in settings.seeds:
        split = make_random_split(seed)
        # The teacher also gets the students' noise, so that a gain is not due to augmentation alone.
        teacher = train(m.build_supervised_strong, split, seed, settings.steps, width=64, dropout=0.1)
        runs = [
            train(
                m.build_distillation(teacher, noised), split, seed + 1000, settings.steps, width, 0.1 * noised
            )
            for width, noised in students.values()
        ]
        results.append([run.compute_accuracy() for run in (teacher, *runs)])
    rows = dict(zip(["Teacher", *students], np.array(results).T, strict=True))
    gains = {name: row - rows["Teacher"] for name, row in rows.items()}
    yield format_table(
        ["Model", "Accuracy", "Over the teacher"], {name: [rows[name], gains[name]] for name in rows}
    )
    yield check_positive_mean("the larger, noised student beats the teacher", gains["Larger, noised"])
    equal_size_gain = estimate_mean(gains["Equal, noise-free"])
    yield format_verdict(
        "the equal, noise-free one is within 1 point",
        abs(equal_size_gain.mean) + equal_size_gain.margin <= 1,
        equal_size_gain,
    )
    plot_estimates(axes, gains, "Accuracy over the teacher")


def compare_methods(settings: Settings, axes: Axes) -> Iterator[str]:
    """6. Every method against labels alone, at equal compute"""
    methods: dict[str, Method] = {
        "Labels alone": m.build_supervised,
        "Labels alone, strong views": m.build_supervised_strong,
        "Pseudo-labeling": m.build_pseudo_label(),
        "Entropy minimization": m.build_entropy,
        "Pi model": m.build_pi_model,
        "Temporal ensemble": m.build_temporal_ensemble,
        "Mean Teacher": m.build_mean_teacher("mse"),
        "Mean Teacher, KL": m.build_mean_teacher("kl"),
        "MixMatch": m.build_mixmatch,
        "FixMatch": m.build_fixmatch(m.select_by_threshold()),
        "FixMatch, soft targets": m.build_fixmatch(m.select_by_threshold(), temperature=0.5),
        "FixMatch, quantiles": m.build_fixmatch(m.select_by_quantile),
        "FixMatch, margin": m.build_fixmatch(m.select_by_margin),
        "FixMatch, self-adaptive": m.build_fixmatch(m.select_self_adaptive),
        "FixMatch, alignment": m.build_fixmatch(m.select_aligned),
        "FixMatch, balanced": m.build_fixmatch(m.select_balanced),
        "FixMatch, energy filter": m.build_fixmatch(m.select_by_labeled_energy),
    }
    rows = {name: train_and_evaluate(method, make_random_split, settings) for name, method in methods.items()}
    baseline = max(rows["Labels alone"], rows["Labels alone, strong views"], key=np.mean)
    gains = {name: row - baseline for name, row in rows.items()}
    header = ["Method", "Accuracy", "Over the better labels-alone run"]
    yield format_table(header, {name: [rows[name], gains[name]] for name in rows})
    for name in list(methods)[2:]:
        yield check_positive_mean(f"{name} beats labels alone", gains[name])
    plot_estimates(axes, gains, "Accuracy over the better labels-alone run")


# The keys name the plot files.
CLAIMS = {
    "thresholds": evaluate_thresholds,
    "confirmation-bias": evaluate_confirmation_bias,
    "skew": evaluate_class_skew,
    "unknown-classes": evaluate_unknown_classes,
    "noisy-student": evaluate_noisy_student,
    "every-method": compare_methods,
}
