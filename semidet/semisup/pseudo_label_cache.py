"""Caches recent pseudo-labels, so that one teacher forward pass serves several strong views of an image."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from semidet.augment import ViewPair
from semidet.semisup.pseudo_labeler import transform_targets
from semidet.structures.targets import Targets, stack_targets

MAX_AGE_STEPS = 32
# The fields of `Targets` that had other names in the state dicts of format version 1.
V1_FIELD_NAMES = {"class_trust": "cls_weight", "position_trust": "reg_weight"}


class _CacheEntry(NamedTuple):
    step: int
    matrix: Tensor  # (3, 3), from the original image to the weak view that the teacher labeled
    targets: Targets  # one image, in that view's pixels


class PseudoLabelCache:
    """Holds the pseudo-labels of each image id for `MAX_AGE_STEPS` optimizer steps."""

    def __init__(self) -> None:
        self._entries: dict[int | str, _CacheEntry] = {}

    def get_targets(
        self, pairs: Sequence[ViewPair], step: int, compute_targets: Callable[[Sequence[ViewPair]], Targets]
    ) -> Targets:
        """Return the pseudo-labels of `pairs` in the pixels of their strong views.

        Args:
            pairs: The unlabeled batch. A pair whose `id` is None is never cached.
            step: The current optimizer step.
            compute_targets: Labels the weak views of the pairs that miss the cache.
        """
        self._entries = {
            image_id: entry for image_id, entry in self._entries.items() if step - entry.step < MAX_AGE_STEPS
        }
        entries = {
            index: self._entries[pair.id] for index, pair in enumerate(pairs) if pair.id in self._entries
        }
        if miss_indices := [index for index in range(len(pairs)) if index not in entries]:
            new_targets = compute_targets([pairs[index] for index in miss_indices])
            for index, image_targets in zip(miss_indices, new_targets.split_images(), strict=True):
                pair = pairs[index]
                entries[index] = _CacheEntry(step, pair.weak.matrix, image_targets)
                if pair.id is not None:
                    self._entries[pair.id] = entries[index]
        batch_entries = [entries[index] for index in range(len(pairs))]
        weak_targets = stack_targets([entry.targets for entry in batch_entries])
        weak_matrices = [entry.matrix for entry in batch_entries]
        return transform_targets(weak_targets, weak_matrices, [pair.strong for pair in pairs])

    def state_dict(self) -> dict[int | str, Any]:
        return {
            image_id: (entry.step, entry.matrix, vars(entry.targets))
            for image_id, entry in self._entries.items()
        }

    def load_state_dict(self, state: dict[int | str, Any], device: torch.device) -> None:
        self._entries = {}
        for image_id, (step, matrix, saved_fields) in state.items():
            fields = {
                V1_FIELD_NAMES.get(name, name): tensor.to(device)
                for name, tensor in saved_fields.items()
                if tensor is not None
            }
            self._entries[image_id] = _CacheEntry(step, matrix.cpu(), Targets(**fields))
