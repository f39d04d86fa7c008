"""A fixed set of pseudo-labeled object crops, from which copy-paste draws newly augmented patches.

A short run visits each unlabeled image about once. Pasting shows the student each object many times.
"""

import pickle
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from semidet.augment.geometric import transform_points
from semidet.augment.patches import (
    CLS_WEIGHT_COLUMN,
    LABEL_COLUMN,
    REG_WEIGHT_COLUMN,
    SOFT_LABELS_COLUMN,
    Patch,
    can_paste,
    crop_patch,
    get_image_size,
    sample_crop_window,
)
from semidet.augment.views import Views
from semidet.utils.tensors import pickle_to_tensor

# A class with N objects gets N / (N + this) of its draws, so that a few false positives do not recur often.
CLASS_PSEUDO_COUNT = 5
MIN_HARD_LABEL_SCORE = 0.5
MAX_PREFETCHED_PATCHES = 1024


class BankEntry(NamedTuple):
    patch: Patch  # not augmented, with soft labels, and with the largest margins around its first object
    image_size: NDArray  # the width and height of its source image


class ObjectBank:
    """Samples `entries` with class balance. A resumed run can rebuild it.

    Attributes:
        prefetched: Patches with soft labels that loader workers drew from their copies. They are used first.
    """

    def __init__(self, entries: Sequence[BankEntry], views: Views) -> None:
        self.prefetched: deque[Patch] = deque(maxlen=MAX_PREFETCHED_PATCHES)
        self._entries = entries
        self._views = views
        labels = [entry.patch.objects[0, LABEL_COLUMN] for entry in entries]
        _, class_indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
        self._cumulative_probabilities = np.cumsum(
            1 / (len(counts) * (counts + CLASS_PSEUDO_COUNT))[class_indices]
        )

    def __len__(self) -> int:
        return len(self._entries)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack_bank, (*self._packed_entries, self._views)

    @cached_property
    def _packed_entries(self) -> tuple[Tensor, Tensor]:
        """All pixels and all other fields as one tensor each, so that workers share a single copy."""
        images = [patch.image.permute(1, 2, 0) for patch, _ in self._entries]
        fields = [(patch.image.shape[1:], *patch[1:], size) for patch, size in self._entries]
        pixels = torch.cat([torch.empty(0, dtype=torch.uint8), *map(torch.flatten, images)])
        self._entries = _unpack_entries(pixels, fields)  # views of `pixels`, which frees the separate images
        return pixels, pickle_to_tensor(fields)

    @cached_property
    def object_sizes(self) -> NDArray:
        """The (N,) square roots of the objects' areas."""
        boxes = np.array([entry.patch.objects[0, :4] for entry in self._entries])
        return np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))

    def sample_patch(self, rng: np.random.Generator, use_soft_labels: bool) -> Patch | None:
        """Return an augmented patch, or None if the draw gives no object that can be pasted.

        Args:
            use_soft_labels: If False, the patch has none, and its uncertain objects are ignore regions.
        """
        if use_soft_labels and self.prefetched:
            return self.prefetched.popleft()
        index = int(np.searchsorted(self._cumulative_probabilities, rng.random()))
        if index == len(self._entries):
            return None
        source, image_size = self._entries[index]
        if not use_soft_labels and not _to_hard_labels(source.objects)[0, CLS_WEIGHT_COLUMN]:
            return None
        window = sample_crop_window(source.objects[0, :4], get_image_size(source.image), rng)
        image, objects, _ = crop_patch(source.image, source.objects, window)
        view = self._views.augment_crop(image.permute(1, 2, 0).numpy(), rng)
        if not can_paste(get_image_size(view.image), image_size):
            return None
        corners = torch.from_numpy(objects[:, :4]).double().view(-1, 2, 2)
        objects[:, :4] = transform_points(corners, view.matrix).sort(1).values.flatten(1).numpy()
        if not use_soft_labels:
            objects = _to_hard_labels(objects)
        return Patch(view.image, objects, source.center)


def _unpack_bank(pixels: Tensor, pickled_fields: Tensor, views: Views) -> ObjectBank:
    return ObjectBank(_unpack_entries(pixels, pickle.loads(pickled_fields.numpy())), views)


def _unpack_entries(pixels: Tensor, fields: Sequence[tuple[Any, ...]]) -> list[BankEntry]:
    images = pixels.split([3 * shape.numel() for shape, *_ in fields])
    return [
        BankEntry(Patch(image.view(*shape, 3).permute(2, 0, 1), objects, center), image_size)
        for image, (shape, objects, center, image_size) in zip(images, fields, strict=True)
    ]


def _to_hard_labels(objects: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return `objects` without soft labels, where those of uncertain class or position are ignore regions."""
    scores = objects[:, CLS_WEIGHT_COLUMN] * objects[:, SOFT_LABELS_COLUMN:].max(1)
    is_uncertain = (scores < MIN_HARD_LABEL_SCORE) | (objects[:, REG_WEIGHT_COLUMN] == 0)
    hard_labeled = objects[:, :SOFT_LABELS_COLUMN].copy()
    hard_labeled[is_uncertain, CLS_WEIGHT_COLUMN:] = 0
    return hard_labeled
