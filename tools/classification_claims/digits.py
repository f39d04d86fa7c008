"""scikit-learn's 1,797 digits, their augmented views, and splits of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor

from semidet.augment import strong_augment, weak_augment

NUM_VIEWS = 32
TEST_PER_CLASS = 50
LABELS_PER_CLASS = 4


@dataclass(frozen=True)
class Digits:
    """The images and their precomputed views, so that a step costs only the model's passes."""

    clean: Tensor
    classes: Tensor
    weak_views: Tensor
    strong_views: Tensor

    def sample_weak(self, indices: Tensor) -> Tensor:
        return self.weak_views[torch.randint(NUM_VIEWS, indices.shape), indices]

    def sample_strong(self, indices: Tensor) -> Tensor:
        return self.strong_views[torch.randint(NUM_VIEWS, indices.shape), indices]


@cache
def get_digits() -> Digits:
    pixels, classes = load_digits(return_X_y=True)
    clean = torch.tensor(pixels / 16, dtype=torch.float32)
    # Augmenting at twice the size allows half-pixel shifts. One pixel in eight is too much for a weak view.
    upsampled = F.interpolate(clean.view(-1, 1, 8, 8), scale_factor=2)
    common_options = {"max_shift": 1 / 16, "flip": False, "generator": torch.Generator().manual_seed(0)}

    def make_views(augment: Callable[..., Tensor], **options: float) -> Tensor:
        augmented = [augment(upsampled, **common_options, **options) for _ in range(NUM_VIEWS)]
        return torch.stack([F.avg_pool2d(view, 2).flatten(1) for view in augmented])

    strong_views = make_views(strong_augment, magnitude=0.5, cutout=0.3)
    return Digits(clean, torch.tensor(classes), make_views(weak_augment), strong_views)


@dataclass(frozen=True)
class Split:
    """Indices into the digits. `unlabeled` includes the labeled images, as in FixMatch."""

    labeled: Tensor
    unlabeled: Tensor
    test: Tensor
    num_classes: int = 10


def split_by_class(seed: int) -> tuple[list[Tensor], list[Tensor]]:
    """Return each class's shuffled training indices, and each class's test indices."""
    order = torch.randperm(len(get_digits().classes), generator=torch.Generator().manual_seed(seed))
    members = [order[get_digits().classes[order] == digit] for digit in range(10)]
    return [indices[TEST_PER_CLASS:] for indices in members], [
        indices[:TEST_PER_CLASS] for indices in members
    ]


def make_random_split(seed: int, num_labeled_classes: int = 10, num_unlabeled_classes: int = 10) -> Split:
    """Label random images of the first `num_labeled_classes` digits."""
    train, test = split_by_class(seed)
    labeled = torch.cat([indices[:LABELS_PER_CLASS] for indices in train[:num_labeled_classes]])
    return Split(
        labeled,
        torch.cat(train[:num_unlabeled_classes]),
        torch.cat(test[:num_labeled_classes]),
        num_labeled_classes,
    )


def make_unrepresentative_split(seed: int) -> Split:
    """Label the image farthest from each class's mean, and its nearest neighbors."""
    train, test = split_by_class(seed)
    labeled = []
    for indices in train:
        images = get_digits().clean[indices]
        outlier = images[(images - images.mean(0)).norm(dim=1).argmax()]
        labeled.append(indices[(images - outlier).norm(dim=1).argsort()[:LABELS_PER_CLASS]])
    return Split(torch.cat(labeled), torch.cat(train), torch.cat(test))


def make_long_tailed_split(seed: int) -> Split:
    """Let class sizes decay from 120 to 12 images, in random order, and label one image in twelve."""
    train, test = split_by_class(seed)
    ranks = torch.randperm(10, generator=torch.Generator().manual_seed(seed)).tolist()
    unlabeled = [
        indices[: round(120 * 0.1 ** (rank / 9))] for indices, rank in zip(train, ranks, strict=True)
    ]
    labeled = [indices[: round(len(indices) / 12)] for indices in unlabeled]
    return Split(torch.cat(labeled), torch.cat(unlabeled), torch.cat(test))
