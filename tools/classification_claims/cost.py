"""Time each loss, forward and backward, against a minimal PyTorch implementation."""

import timeit
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from semidet import losses

Loss = Callable[[Tensor, Tensor], tuple[Tensor, ...]]
SHAPES = [(64, 10), (448, 10), (448, 1000), (4, 21, 128, 128)]


def compute_reference_fixmatch(logits: Tensor, weak: Tensor) -> tuple[Tensor, ...]:
    confidence, labels = weak.softmax(1).max(1)
    mask = (confidence >= 0.95).float()
    return (F.cross_entropy(logits, labels, reduction="none") * mask).mean(), mask.mean()


def compute_reference_pseudo_label(logits: Tensor, _: Tensor) -> tuple[Tensor, ...]:
    confidence, labels = logits.detach().softmax(1).max(1)
    mask = (confidence >= 0.95).float()
    total = (F.cross_entropy(logits, labels, reduction="none") * mask).sum()
    return total / mask.sum().clamp(min=1), mask.mean()


def make_zero_labels(logits: Tensor) -> Tensor:
    return torch.zeros(len(logits), *logits.shape[2:], dtype=torch.long)


PAIRS: dict[str, tuple[Loss, Loss]] = {
    "fixmatch_unlabeled_loss": (
        lambda a, b: losses.fixmatch_unlabeled_loss(b, a),
        compute_reference_fixmatch,
    ),
    "fixmatch_loss": (
        lambda a, b: losses.fixmatch_loss(a, make_zero_labels(a), b, a),
        lambda a, b: (F.cross_entropy(a, make_zero_labels(a)) + 1.0 * compute_reference_fixmatch(a, b)[0],),
    ),
    "pseudo_label_loss": (lambda a, _: losses.pseudo_label_loss(a), compute_reference_pseudo_label),
    "mean_teacher_consistency": (
        lambda a, b: (losses.mean_teacher_consistency(a, b),),
        lambda a, b: ((a.softmax(1) - b.softmax(1)).square().sum(1).mean(),),
    ),
    "entropy_minimization_loss": (
        lambda a, _: (losses.entropy_minimization_loss(a),),
        lambda a, _: (-(a.softmax(1) * a.log_softmax(1)).sum(1).mean(),),
    ),
}


def compute_gradient(loss: Loss, logits: Tensor, other: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(loss(logits, other)[0], logits)


def format_time_ratio(semidet_loss: Loss, reference_loss: Loss, shape: tuple[int, ...]) -> str:
    logits, other = (5 * torch.randn(shape)).requires_grad_(), 5 * torch.randn(shape)
    steps = [partial(compute_gradient, loss, logits, other) for loss in (semidet_loss, reference_loss)]
    torch.testing.assert_close(steps[0](), steps[1]())
    number = max(1, int(0.01 / timeit.timeit(steps[1], number=1)))
    # Alternating the two exposes both to the same drift in the machine's speed.
    rounds = torch.tensor([[timeit.timeit(call, number=number) for call in steps] for _ in range(41)])
    semidet_time, reference_time = (1e6 * rounds.median(0).values / number).tolist()
    return f"{semidet_time / reference_time:.2f} ({semidet_time:,.0f} / {reference_time:,.0f})"


def format_cost_table() -> Iterator[str]:
    yield "| Ratio (semidet / reference, in µs) | " + " | ".join(map(str, SHAPES)) + " |"
    yield "| --- " * (len(SHAPES) + 1) + "|"
    for name, (semidet_loss, reference_loss) in PAIRS.items():
        yield (
            f"| `{name}` | "
            + " | ".join(format_time_ratio(semidet_loss, reference_loss, shape) for shape in SHAPES)
            + " |"
        )
