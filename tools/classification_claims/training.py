"""One training loop for every method, stopped by a budget of compute."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from semidet.losses import cross_entropy

from .digits import Split, get_digits

LABELED_BATCH_SIZE = 32
UNLABELED_BATCH_SIZE = 96
# A forward pass over one image costs 1, or 3 with its backward pass.
FIXMATCH_STEP_COST = 3 * LABELED_BATCH_SIZE + (1 + 3) * UNLABELED_BATCH_SIZE


@dataclass(frozen=True)
class Settings:
    seeds: range
    steps: int
    """Every run's compute, in FixMatch steps. A cheaper method takes more steps."""


class Network(nn.Sequential):
    def __init__(self, num_classes: int, width: int = 128, dropout: float = 0.0) -> None:
        super().__init__(
            *(nn.Linear(64, width), nn.ReLU(), nn.Dropout(dropout)),
            *(nn.Linear(width, width), nn.ReLU(), nn.Dropout(dropout)),
            nn.Linear(width, num_classes),
        )

    def predict(self, indices: Tensor) -> Tensor:
        """Return the logits of unaugmented images, in eval mode and at no cost to the budget."""
        with torch.no_grad():
            logits = self.eval()(get_digits().clean[indices])
        self.train()
        return logits


@dataclass
class Run:
    """The state of a training run. `forward` and `forward_no_grad` add their compute to `cost`."""

    split: Split
    model: Network
    budget: int
    cost: int = 0
    history: list[Tensor] = field(default_factory=list)
    """The unlabeled images' logits at evenly spaced checkpoints."""

    @property
    def progress(self) -> float:
        return self.cost / self.budget

    def forward(self, images: Tensor) -> Tensor:
        self.cost += 3 * len(images)
        return self.model(images)

    @torch.no_grad()
    def forward_no_grad(self, images: Tensor, model: nn.Module | None = None) -> Tensor:
        self.cost += len(images)
        return (self.model if model is None else model)(images)

    def sample_labeled(self) -> Tensor:
        return self.split.labeled[torch.randint(len(self.split.labeled), (LABELED_BATCH_SIZE,))]

    def sample_unlabeled(self) -> Tensor:
        return self.split.unlabeled[torch.randint(len(self.split.unlabeled), (UNLABELED_BATCH_SIZE,))]

    def compute_labeled_loss(self, view: Callable[[Tensor], Tensor], batches: int = 1) -> Tensor:
        indices = torch.cat([self.sample_labeled() for _ in range(batches)])
        return cross_entropy(self.forward(view(indices)), get_digits().classes[indices]).mean()

    def compute_accuracy(self) -> float:
        """Return the test accuracy in percent."""
        correct = self.model.predict(self.split.test).argmax(1) == get_digits().classes[self.split.test]
        return 100 * correct.float().mean().item()


# Given a new run, a method returns the function that computes each step's loss.
Method = Callable[[Run], Callable[[], Tensor]]


def train(
    method: Method,
    split: Split,
    seed: int,
    steps: int,
    width: int = 128,
    dropout: float = 0.0,
    checkpoints: int = 0,
) -> Run:
    torch.manual_seed(seed)
    run = Run(split, Network(split.num_classes, width, dropout), budget=steps * FIXMATCH_STEP_COST)
    optimizer = torch.optim.AdamW(run.model.parameters(), weight_decay=0.05, fused=True)
    compute_loss = method(run)
    while run.progress < 1:
        optimizer.param_groups[0]["lr"] = 5e-3 * math.cos(7 * math.pi * run.progress / 16)
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()
        while len(run.history) < min(int(run.progress * checkpoints), checkpoints):
            run.history.append(run.model.predict(split.unlabeled))
    return run
