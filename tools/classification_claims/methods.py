"""Each method's loss for one step."""

import copy
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from semidet import losses
from semidet.ema import ema_update

from .digits import get_digits
from .training import Method, Run

Step = Callable[[], Tensor]
# Given a run, a selector returns the function from weak logits to (logits, threshold, weights).
Selection = tuple[Tensor, float | Tensor, Tensor | None]
Selector = Callable[[Run], Callable[[Tensor], Selection]]


def build_supervised(run: Run) -> Step:
    """Five batches a step cost what one FixMatch step does."""
    return lambda: run.compute_labeled_loss(get_digits().sample_weak, batches=5)


def build_supervised_strong(run: Run) -> Step:
    return lambda: run.compute_labeled_loss(get_digits().sample_strong, batches=5)


def get_ramp_up_weight(run: Run, maximum: float) -> float:
    return losses.ramp_up_weight(run.progress, 0.4, maximum)


def build_pseudo_label(threshold: float = 0.95, start: float | None = None) -> Method:
    """The weight is ramped up, or with `start` goes from 0 to 1 at that fraction of the run."""

    def method(run: Run) -> Step:
        def step() -> Tensor:
            loss, _ = losses.pseudo_label_loss(
                run.forward(get_digits().sample_weak(run.sample_unlabeled())), threshold
            )
            weight = get_ramp_up_weight(run, 1) if start is None else float(run.progress >= start)
            return run.compute_labeled_loss(get_digits().sample_weak) + weight * loss

        return step

    return method


def build_entropy(run: Run) -> Step:
    def step() -> Tensor:
        loss = losses.entropy_minimization_loss(run.forward(get_digits().sample_weak(run.sample_unlabeled())))
        return run.compute_labeled_loss(get_digits().sample_weak) + get_ramp_up_weight(run, 0.3) * loss

    return step


def build_pi_model(run: Run) -> Step:
    def step() -> Tensor:
        indices = run.sample_unlabeled()
        loss = losses.pi_model_consistency(
            run.forward(get_digits().sample_weak(indices)), run.forward(get_digits().sample_strong(indices))
        )
        return run.compute_labeled_loss(get_digits().sample_weak) + get_ramp_up_weight(run, 3) * loss

    return step


def build_mean_teacher(divergence: Literal["mse", "kl"]) -> Method:
    def method(run: Run) -> Step:
        teacher = copy.deepcopy(run.model)

        def step() -> Tensor:
            ema_update(teacher, run.model, 0.95)
            indices = run.sample_unlabeled()
            targets = run.forward_no_grad(get_digits().sample_weak(indices), teacher)
            logits = run.forward(get_digits().sample_strong(indices))
            loss = losses.mean_teacher_consistency(logits, targets, divergence=divergence)
            return run.compute_labeled_loss(get_digits().sample_weak) + get_ramp_up_weight(run, 3) * loss

        return step

    return method


def build_temporal_ensemble(run: Run) -> Step:
    ensemble = losses.TemporalEnsemble(len(get_digits().clean), run.split.num_classes)

    def step() -> Tensor:
        indices = run.sample_unlabeled()
        logits = run.forward(get_digits().sample_strong(indices))
        loss = losses.mean_teacher_consistency(
            logits, ensemble(indices).log(), weights=ensemble.seen(indices)
        )
        ensemble.update(indices, logits)
        return run.compute_labeled_loss(get_digits().sample_weak) + get_ramp_up_weight(run, 3) * loss

    return step


def build_mixmatch(run: Run) -> Step:
    def step() -> Tensor:
        labeled = run.sample_labeled()
        indices = run.sample_unlabeled()[: len(labeled)]
        views = [get_digits().sample_weak(indices) for _ in range(2)]
        guesses = losses.guess_labels([run.forward_no_grad(view) for view in views])
        mixed = losses.mixmatch_batch(
            get_digits().sample_weak(labeled), get_digits().classes[labeled], views, guesses
        )
        return losses.mixmatch_loss(
            run.forward(mixed.labeled),
            mixed.labeled_targets,
            run.forward(mixed.unlabeled),
            mixed.unlabeled_targets,
            losses.ramp_up_weight(run.progress, 1, 75, shape="linear"),
        ).total

    return step


def select_by_threshold(threshold: float = 0.95) -> Selector:
    return lambda run: lambda logits: (logits, threshold, None)


def select_by_quantile(run: Run) -> Callable[[Tensor], Selection]:
    """Accepts more of each class as the run goes on."""
    return lambda logits: (logits, losses.quantile_thresholds(logits, 1 - 0.9 * min(run.progress, 1)), None)


def select_by_margin(run: Run) -> Callable[[Tensor], Selection]:
    return lambda logits: (logits, 0.0, losses.margin_mask(logits, 0.9))


def select_self_adaptive(run: Run) -> Callable[[Tensor], Selection]:
    threshold = losses.SelfAdaptiveThreshold(run.split.num_classes, decay=0.9)
    return lambda logits: (logits, threshold(logits), None)


def select_aligned(run: Run) -> Callable[[Tensor], Selection]:
    """Align to the labeled class frequencies, because the unlabeled ones are unknown."""
    alignment = losses.DistributionAlignment(get_digits().classes[run.split.labeled].bincount(), decay=0.9)
    return lambda logits: (alignment(logits), 0.95, None)


def select_aligned_uniform(run: Run) -> Callable[[Tensor], Selection]:
    alignment = losses.DistributionAlignment(torch.ones(run.split.num_classes), decay=0.9)
    return lambda logits: (alignment(logits), 0.95, None)


def select_balanced(run: Run) -> Callable[[Tensor], Selection]:
    def select(logits: Tensor) -> Selection:
        labels, accepted = losses.confident_pseudo_labels(logits, 0.95)
        return logits, 0.95, losses.class_balanced_mask(labels, accepted, run.split.num_classes)

    return select


def select_by_labeled_energy(run: Run) -> Callable[[Tensor], Selection]:
    """Accept examples whose energy is within the 95th percentile of the labeled weak views."""

    def select(logits: Tensor) -> Selection:
        max_energy = losses.energy_score(
            run.forward_no_grad(get_digits().sample_weak(run.sample_labeled()))
        ).quantile(0.95)
        return logits, 0.95, losses.energy_mask(logits, max_energy)

    return select


def select_by_batch_energy(run: Run) -> Callable[[Tensor], Selection]:
    """Accept examples whose energy is at most the batch's median."""
    return lambda logits: (logits, 0.95, losses.energy_mask(logits, losses.energy_score(logits).median()))


def build_fixmatch(
    selector: Selector, temperature: float | None = None, log: list[Tensor] | None = None
) -> Method:
    """`log` collects each step's rows of (pseudo-label, accepted, true class)."""

    def method(run: Run) -> Step:
        select = selector(run)

        def step() -> Tensor:
            indices = run.sample_unlabeled()
            weak, threshold, weights = select(run.forward_no_grad(get_digits().sample_weak(indices)))
            if log is not None:
                labels, accepted = losses.confident_pseudo_labels(weak, threshold)
                accepted = accepted if weights is None else accepted & weights
                log.append(torch.stack([labels, accepted, get_digits().classes[indices]]))
            loss, _ = losses.fixmatch_unlabeled_loss(
                weak,
                run.forward(get_digits().sample_strong(indices)),
                threshold,
                weights=weights,
                temperature=temperature,
            )
            return run.compute_labeled_loss(get_digits().sample_weak) + loss

        return step

    return method


def build_distillation(teacher: Run, noised: bool) -> Method:
    """Train on the labels and on a frozen teacher's soft labels of the unaugmented images."""
    targets = teacher.model.predict(torch.arange(len(get_digits().clean)))
    view = get_digits().sample_strong if noised else get_digits().clean.__getitem__

    def method(run: Run) -> Step:
        def step() -> Tensor:
            indices = run.sample_unlabeled()
            loss, _ = losses.fixmatch_unlabeled_loss(
                targets[indices], run.forward(view(indices)), 0.0, temperature=1
            )
            return run.compute_labeled_loss(view) + loss

        return step

    return method
