"""Diagnostics for six failure modes of pseudo-labeling.

Each test is relative to the user's labeled data, and requires more than sampling noise would produce.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from semidet.utils.text import escape_controls, format_names, quote_text

MIN_EXPECTED_BOXES = 30  # at the labeled rate, for any count diagnostic but flooding
STARVATION_RATIO = 0.05  # of the labeled boxes per image
FLOODING_RATIO = 3.0
MAX_CLASS_DRIFT = 0.35  # total variation distance between pseudo-box and label class distributions
COLLAPSED_CLASS_RATIO = 0.1  # of the class's expected pseudo-box count
MIN_EXPECTED_CLASS_BOXES = 15
MIN_PRECISION_DROP = 0.1
MIN_RELATIVE_PRECISION_DROP = 0.25
MIN_ACCEPTED_GROWTH = 1.1
MAX_KS_DISTANCE = 0.4  # Kolmogorov-Smirnov distance between two score distributions
KS_CRITICAL_COEFFICIENT = 1.95  # for a significance level of 0.001
MIN_AP_DROP = 0.05
MIN_RELATIVE_AP_DROP = 0.25
MIN_TEACHER_AP50 = 0.15
MIN_HELD_OUT_OBJECTS = 10  # for any diagnostic that uses AP

ADVICE = {
    "starvation": "Check that the unlabeled images contain your objects. If they do, lower threshold=, "
    "min_score= or target_precision=, or train for longer.",
    "flooding": "Unless the unlabeled images really are that crowded, raise threshold= or leave it unset, "
    "and check that every object in the labeled images has a box.",
    "class collapse": "Unless the unlabeled images really have that class distribution, label more of the "
    "underrepresented classes, and remove any fixed threshold= so that thresholds adapt per class.",
    "confirmation bias": "The model is training on its own errors. Set target_precision=0.9, lower "
    "unlabeled_weight=, or label some of the images on which it fails.",
    "mismatch": "Use unlabeled images from the same cameras and scenes as the validation images, or label "
    "some of them and add them to both the training and the validation set.",
    "weak teacher": "Train for longer, raise burn_in_share=, start from pretrained weights, or label more "
    "images.",
}


@dataclass(frozen=True)
class Diagnostic:
    """A detected failure mode and the measurements that indicate it."""

    name: str  # a key of ADVICE
    evidence: str

    @property
    def advice(self) -> str:
        return ADVICE[self.name]

    def __str__(self) -> str:
        return escape_controls(f"{self.name.capitalize()}: {self.evidence} {self.advice}")


@dataclass(frozen=True)
class Look:
    """One evaluation of the teacher on held-out images. Checkpoints store these field names."""

    ap: float
    ap50: float
    objects: int  # ground-truth boxes
    accepted: int  # accepted pseudo-boxes
    precision: float | None
    loss: float  # the student's, on its labeled images
    # Each image's highest pseudo-label score, for held-out images and for unlabeled images.
    held_out_scores: list[float] = field(default_factory=list)
    pool_scores: list[float] = field(default_factory=list)


def check_counts(
    accepted: Sequence[int],
    frames: int,
    labeled: Sequence[int],
    labeled_images: int,
    names: Sequence[str] | None = None,
) -> list[Diagnostic]:
    """Test pseudo-box counts for starvation, flooding and class collapse.

    Args:
        accepted: Accepted pseudo-boxes per class.
        frames: The number of unlabeled images that they came from.
        labeled: Ground-truth boxes per class.
        labeled_images: The number of labeled images that they came from.
        names: Class names for the messages.

    Returns:
        One `Diagnostic` per detected problem. The list is empty if there is none.
    """
    pseudo_rate = sum(accepted) / max(1, frames)
    labeled_rate = sum(labeled) / max(1, labeled_images)
    evidence = (
        f"{frames:,} unlabeled images got {pseudo_rate:.2f} pseudo-boxes each, and a labeled image has "
        f"{labeled_rate:.2f} boxes."
    )
    is_flooding = labeled_rate > 0 and sum(accepted) > FLOODING_RATIO * max(
        labeled_rate * frames, MIN_EXPECTED_BOXES
    )
    diagnostics = [Diagnostic("flooding", evidence)] if is_flooding else []
    if labeled_rate * frames < MIN_EXPECTED_BOXES:
        return diagnostics
    if pseudo_rate < STARVATION_RATIO * labeled_rate:
        return [Diagnostic("starvation", evidence)]
    class_names = names or [f"class {index + 1}" for index in range(len(labeled))]
    return diagnostics + _check_class_collapse(accepted, labeled, class_names)


def check_looks(looks: Sequence[Look]) -> list[Diagnostic]:
    """Test the latest evaluation for a weak teacher, confirmation bias and distribution mismatch.

    Args:
        looks: Evaluations in order of time, the first from the end of burn-in.

    Returns:
        One `Diagnostic` per detected problem. The list is empty if there is none.
    """
    latest = looks[-1]
    if len(looks) == 1:
        if latest.objects >= MIN_HELD_OUT_OBJECTS and latest.ap50 < MIN_TEACHER_AP50:
            evidence = f"After burn-in, the teacher's mAP50 on held-out images was {100 * latest.ap50:.1f}."
            # A weak teacher's scores are no evidence of a domain shift.
            return [Diagnostic("weak teacher", evidence)]
        # Only the first evaluation is tested: later, training on the unlabeled images inflates their scores.
        return _check_domain_shift(latest.pool_scores, latest.held_out_scores)
    diagnostics = []
    for check in (_check_confirmation_bias, _check_ap_drop):
        diagnostics += next((result for earlier in looks[:-1] if (result := check(earlier, latest))), [])
    return diagnostics


def _check_class_collapse(
    accepted: Sequence[int], labeled: Sequence[int], names: Sequence[str]
) -> list[Diagnostic]:
    if sum(accepted) < MIN_EXPECTED_BOXES:
        return []
    fractions, prior = (np.array(counts) / sum(counts) for counts in (accepted, labeled))
    # The expected total variation distance between two samples of one distribution.
    expected_drift = np.sqrt(
        prior * (1 - prior) * (1 / sum(accepted) + 1 / sum(labeled)) / (2 * math.pi)
    ).sum()
    collapsed = np.flatnonzero(
        (prior * sum(accepted) >= MIN_EXPECTED_CLASS_BOXES) & (fractions < COLLAPSED_CLASS_RATIO * prior)
    ).tolist()
    drift = np.abs(fractions - prior).sum() / 2
    if drift < MAX_CLASS_DRIFT + expected_drift and 2 * len(collapsed) < np.count_nonzero(prior):
        return []
    top_index = int((fractions - prior).argmax())
    evidence = (
        f"{quote_text(names[top_index])} has {fractions[top_index]:.0%} of the pseudo-boxes "
        f"and {prior[top_index]:.0%} of the labels"
    )
    suffix = (
        f", and {format_names([names[index] for index in collapsed], 3)} almost none"
        if len(collapsed)
        else ""
    )
    return [Diagnostic("class collapse", f"{evidence}{suffix}.")]


def _check_domain_shift(unlabeled: Sequence[float], held_out: Sequence[float]) -> list[Diagnostic]:
    """Apply the two-sample Kolmogorov-Smirnov test to the top score of each image."""
    if not unlabeled or not held_out:
        return []
    unlabeled_cdf, held_out_cdf = (
        np.searchsorted(np.sort(scores), [*unlabeled, *held_out], "right") / len(scores)
        for scores in (unlabeled, held_out)
    )
    critical_distance = KS_CRITICAL_COEFFICIENT * math.sqrt(1 / len(unlabeled) + 1 / len(held_out))
    if np.abs(unlabeled_cdf - held_out_cdf).max() < max(MAX_KS_DISTANCE, critical_distance):
        return []
    evidence = (
        f"The teacher's median top score is {np.median(unlabeled):.2f} in the unlabeled images, and "
        f"{np.median(held_out):.2f} in the held-out images."
    )
    return [Diagnostic("mismatch", evidence)]


def _check_confirmation_bias(earlier: Look, latest: Look) -> list[Diagnostic]:
    if (
        earlier.precision is None
        or latest.precision is None
        or latest.accepted < MIN_ACCEPTED_GROWTH * earlier.accepted
    ):
        return []
    pooled_precision = np.average(
        [earlier.precision, latest.precision], weights=[earlier.accepted, latest.accepted]
    )
    margin_of_error = 2 * math.sqrt(
        pooled_precision * (1 - pooled_precision) * (1 / earlier.accepted + 1 / latest.accepted)
    )
    min_drop = min(MIN_PRECISION_DROP, MIN_RELATIVE_PRECISION_DROP * earlier.precision)
    if earlier.precision - latest.precision <= max(min_drop, margin_of_error):
        return []
    evidence = (
        f"On the same held-out images, accepted pseudo-boxes grew from {earlier.accepted:,} to "
        f"{latest.accepted:,} while their precision fell from {earlier.precision:.0%} to "
        f"{latest.precision:.0%}."
    )
    return [Diagnostic("confirmation bias", evidence)]


def _check_ap_drop(earlier: Look, latest: Look) -> list[Diagnostic]:
    standard_error = math.sqrt(earlier.ap * (1 - earlier.ap) / max(1, latest.objects))
    has_dropped = earlier.ap - latest.ap >= max(
        MIN_AP_DROP, MIN_RELATIVE_AP_DROP * earlier.ap, 2 * standard_error
    )
    if latest.objects < MIN_HELD_OUT_OBJECTS or not has_dropped or latest.loss >= earlier.loss:
        return []
    evidence = (
        f"Held-out mAP50-95 fell from {100 * earlier.ap:.1f} to {100 * latest.ap:.1f} while the training "
        f"loss improved from {earlier.loss:.2f} to {latest.loss:.2f}."
    )
    return [Diagnostic("mismatch", evidence)]
