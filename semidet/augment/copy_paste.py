"""Copy-paste augmentation, which pastes objects from recent images into an image's background.

The cost of a step does not depend on its object count, so this speeds up training on sparse images.
"""

from collections import deque
from collections.abc import Sequence
from itertools import compress
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from semidet.augment.object_bank import ObjectBank
from semidet.augment.patches import (
    CLS_WEIGHT_COLUMN,
    LABEL_COLUMN,
    MARGIN_RANGE,
    MIN_MARGIN_PIXELS,
    REG_WEIGHT_COLUMN,
    SOFT_LABELS_COLUMN,
    Patch,
    can_paste,
    compute_contained_fractions,
    crop_patch,
    get_image_size,
    sample_crop_window,
)
from semidet.augment.settings import AugmentSettings
from semidet.augment.views import create_rng
from semidet.structures.targets import Targets
from semidet.utils.tensors import pad_rows, to_device

# Past the minimum count, pasting continues until the patches cover `TARGET_PASTED_FRACTION` of the image. So
# small objects get many pastes. Covering more shifts the images too far from real ones, and lowers the AP50.
MIN_PASTES_PER_IMAGE = 6
MAX_PASTES_PER_IMAGE = 24
TARGET_PASTED_FRACTION = 0.2
MAX_FAILED_ATTEMPTS = 8
POSITIONS_PER_ATTEMPT = 12
MAX_PATCHES = 512
MAX_PATCHES_PER_CLASS = 64
MAX_NEW_PATCHES_PER_IMAGE = 12
MAX_OCCLUDED_FRACTION = 0.1  # of any existing box
# The fraction of the pastes into a labeled image that come from the object bank, if there is one.
LABELED_BANK_FRACTION = 0.5
BACKGROUND_QUEUE_SIZE = 12
# Without this limit, a few false positives would be in every step if the unlabeled images have no objects.
MAX_BACKGROUND_REUSES = 3


class Paster:
    """Class-balanced copy-paste: it samples a class uniformly, then one of that class's recent objects.

    Args:
        probability: The probability of pasting into an image.
        keep_positions: Paste an object only at its original position, for classes that depend on position.

    Attributes:
        object_bank: If set, its objects replace the recent ones: all of them in unlabeled images, and
            `LABELED_BANK_FRACTION` of them in labeled ones. It is not part of `state_dict`.
    """

    def __init__(self, probability: float = 1.0, *, keep_positions: bool = False) -> None:
        self.probability = probability
        self.keep_positions = keep_positions
        self.object_bank: ObjectBank | None = None
        self._patches_by_label: dict[float, deque[Patch]] = {}
        self._background_images: deque[Patch] = deque(maxlen=BACKGROUND_QUEUE_SIZE)

    @classmethod
    def from_settings(cls, settings: AugmentSettings) -> Self:
        return cls(settings.paste, keep_positions=bool(settings.keep_positions))

    def into_view(
        self, image: Tensor, target: dict[str, Tensor], rng: np.random.Generator | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Paste stored objects into one labeled image, and store some of its objects.

        Args:
            image: (3, H, W), as returned by `Views.labeled`. It is not modified.
            target: `boxes` (N, 4), `labels` (N,), and optionally `iscrowd` and `difficult` (N,).
            rng: The random source. The default is seeded from torch's global generator.

        Returns:
            The image and a new target. Its `iscrowd` marks all ignore regions. Its `pasted` marks the added
            boxes, which must not count toward class frequencies.
        """
        weights = torch.ones(len(target["labels"]))
        for key in target.keys() & {"iscrowd", "difficult"}:
            weights *= target[key] == 0
        original_objects = torch.column_stack([target["boxes"], target["labels"], weights, weights]).float()
        result = self._paste_and_store(
            image, original_objects.numpy(), rng or create_rng(), LABELED_BANK_FRACTION
        )
        objects = torch.from_numpy(result.objects)
        return result.image, {
            "boxes": objects[:, :4],
            "labels": objects[:, LABEL_COLUMN].long(),
            "iscrowd": objects[:, CLS_WEIGHT_COLUMN] == 0,
            "pasted": torch.arange(len(objects)) >= len(original_objects),
        }

    def paste_into_batch(self, images: Sequence[Tensor], targets: Targets) -> tuple[list[Tensor], Targets]:
        """Apply copy-paste to B `images` with (B, M) `targets`, using one device-to-host transfer.

        An image whose `has_background` is False would provide only positives, so a recent image whose
        background is known replaces it.
        """
        if self.probability == 0:
            return list(images), targets
        columns = [targets.boxes, torch.stack([targets.labels, targets.cls_weight, targets.reg_weight], 2)]
        if targets.soft_labels is not None:
            columns.append(targets.soft_labels)
        columns.append(targets.has_background[:, None, None].expand(*targets.labels.shape, 1))
        host_rows = torch.cat(columns, 2).numpy(force=True)
        has_background = (host_rows[:, 0, -1] > 0).tolist()
        samples = [
            Patch(image, rows[rows[:, LABEL_COLUMN] > 0])
            for image, rows in zip(images, host_rows[..., :-1], strict=True)
        ]
        rng = create_rng()
        self._background_images.extend(list(compress(samples, has_background)) * MAX_BACKGROUND_REUSES)
        for index, sample in enumerate(samples):
            if has_background[index]:
                samples[index] = self._paste_and_store(sample.image, sample.objects, rng)
            elif self._background_images:
                background = self._background_images.popleft()
                samples[index] = self._paste_patches(background.image, background.objects, rng)
                has_background[index] = True
        device = targets.boxes.device
        objects = to_device(pad_rows([torch.from_numpy(sample.objects) for sample in samples]), device)
        return [sample.image for sample in samples], Targets(
            boxes=objects[..., :4],
            labels=objects[..., LABEL_COLUMN].long(),
            cls_weight=objects[..., CLS_WEIGHT_COLUMN],
            reg_weight=objects[..., REG_WEIGHT_COLUMN],
            has_background=to_device(torch.tensor(has_background), device),
            soft_labels=None if targets.soft_labels is None else objects[..., SOFT_LABELS_COLUMN:],
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "hosts": _serialize_patches(self._background_images),
            "patches": {
                label: _serialize_patches(patches) for label, patches in self._patches_by_label.items()
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._background_images = _deserialize_patches(state["hosts"], BACKGROUND_QUEUE_SIZE)
        self._patches_by_label = {
            label: _deserialize_patches(entries, MAX_PATCHES_PER_CLASS)
            for label, entries in state["patches"].items()
        }

    def _paste_and_store(
        self,
        image: Tensor,
        objects: NDArray[np.float32],
        rng: np.random.Generator,
        bank_fraction: float = 1.0,
    ) -> Patch:
        should_paste = rng.random() < self.probability
        result = (
            self._paste_patches(image, objects, rng, bank_fraction) if should_paste else Patch(image, objects)
        )
        accepted_indices = np.flatnonzero(objects[:, CLS_WEIGHT_COLUMN] > 0)
        for index in rng.permutation(accepted_indices)[:MAX_NEW_PATCHES_PER_IMAGE]:
            window = sample_crop_window(objects[index, :4], get_image_size(image), rng)
            if can_paste(window[2:] - window[:2], get_image_size(image)):
                self._store_patch(float(objects[index, LABEL_COLUMN]), crop_patch(image, objects, window))
        return result

    def _store_patch(self, label: float, patch: Patch) -> None:
        patches = self._patches_by_label.setdefault(label, deque(maxlen=MAX_PATCHES_PER_CLASS))
        patches.append(patch)
        while len(patches) > max(1, MAX_PATCHES // len(self._patches_by_label)):
            patches.popleft()

    def _paste_patches(
        self,
        image: Tensor,
        objects: NDArray[np.float32],
        rng: np.random.Generator,
        bank_fraction: float = 1.0,
    ) -> Patch:
        image = image.clone()
        image_size = get_image_size(image)
        paste_count = failure_count = pasted_area = 0
        while failure_count < MAX_FAILED_ATTEMPTS and paste_count < MAX_PASTES_PER_IMAGE:
            patch = self._sample_patch(rng, bank_fraction, objects.shape[1] > SOFT_LABELS_COLUMN)
            if (
                patch is None
                or (window := self._sample_paste_window(patch, image_size, objects, rng)) is None
            ):
                failure_count += 1
                continue
            left, top, right, bottom = window
            image[:, top:bottom, left:right] = patch.image
            pasted_objects = patch.objects.copy()
            pasted_objects[:, :4] += (left, top, left, top)
            objects = np.vstack([objects, pasted_objects])
            paste_count += 1
            pasted_area += patch.image[0].numel()
            if (
                paste_count >= MIN_PASTES_PER_IMAGE
                and pasted_area >= TARGET_PASTED_FRACTION * image_size.prod()
            ):
                break
        return Patch(image, objects)

    def _sample_patch(
        self, rng: np.random.Generator, bank_fraction: float, use_soft_labels: bool
    ) -> Patch | None:
        """Return an object from the bank with probability `bank_fraction`, and else a recent one, if any."""
        bank = self.object_bank
        if bank and rng.random() < bank_fraction and (patch := bank.sample_patch(rng, use_soft_labels)):
            return patch
        if not self._patches_by_label:
            return None
        patches = list(self._patches_by_label.values())[rng.integers(len(self._patches_by_label))]
        return patches[rng.integers(len(patches))]

    def _sample_paste_window(
        self, patch: Patch, image_size: NDArray, objects: NDArray[np.float32], rng: np.random.Generator
    ) -> NDArray | None:
        """Return an xyxy window for `patch` that occludes none of `objects`, or None if none is found."""
        patch_size = get_image_size(patch.image)
        max_offset = image_size - patch_size
        if max_offset.min() < 0:
            return None
        if self.keep_positions:
            offsets = (
                (image_size * patch.center - patch_size / 2).round().astype(int).clip(0, max_offset)[None]
            )
        else:
            offsets = rng.integers(0, max_offset + 1, (POSITIONS_PER_ATTEMPT, 2))
        windows = np.hstack([offsets, offsets + patch_size])
        is_free = (compute_contained_fractions(objects, windows[:, None]) <= MAX_OCCLUDED_FRACTION).all(1)
        return windows[is_free.argmax()] if is_free.any() else None


def estimate_paste_count(object_sizes: NDArray, image_size: tuple[int, int]) -> float:
    """Return the pastes into an image with enough free space, for objects of these (N,) side lengths."""
    patch_sides = object_sizes * (1 + sum(MARGIN_RANGE)) + 2 * MIN_MARGIN_PIXELS
    paste_count = TARGET_PASTED_FRACTION * np.prod(image_size) / np.mean(patch_sides**2)
    return float(np.clip(paste_count, MIN_PASTES_PER_IMAGE, MAX_PASTES_PER_IMAGE))


def _serialize_patches(patches: deque[Patch]) -> list[tuple[Any, ...]]:
    return [(patch.image, torch.from_numpy(patch.objects), patch.center) for patch in patches]


def _deserialize_patches(entries: list[tuple[Any, ...]], capacity: int) -> deque[Patch]:
    # The entries of format version 1 have no center.
    patches = (Patch(image.cpu(), objects.cpu().numpy(), *center) for image, objects, *center in entries)
    return deque(patches, capacity)
