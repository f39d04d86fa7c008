"""Batched training targets and teacher predictions.

The boxes of all images are padded to one length, so that matching and filtering need no loop over images.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from semidet.utils.tensors import to_device


@dataclass(frozen=True)
class Targets:
    """Ground-truth boxes or pseudo-labels with loss weights. `cls_weight` 0 marks an ignore region."""

    boxes: Tensor  # (B, M, 4) float32 xyxy, in the input image's pixels
    labels: Tensor  # (B, M) int64 in 1..K; 0 marks padding
    cls_weight: Tensor  # (B, M) in [0, 1]: weights the classification and objectness losses
    reg_weight: Tensor  # (B, M) in [0, 1]: weights the regression losses
    has_background: Tensor  # (B,) bool: whether regions outside all boxes may be sampled as background
    soft_labels: Tensor | None = None  # (B, M, K) class probabilities; if set, used instead of `labels`

    @property
    def accepted_mask(self) -> Tensor:
        """The (B, M) mask of the boxes that are positives."""
        return (self.labels > 0) & (self.cls_weight > 0)

    @property
    def ignore_mask(self) -> Tensor:
        """The (B, M) mask of the ignore regions, which are neither positives nor background."""
        return (self.labels > 0) & (self.cls_weight == 0)

    def get_class_probabilities(self, num_classes: int) -> Tensor:
        """Return the (B, M, K) target distributions: `soft_labels` if set, else one-hot `labels`."""
        return one_hot(self.labels, num_classes) if self.soft_labels is None else self.soft_labels

    def __getitem__(self, image_slice: slice) -> Targets:
        return replace(self, **{name: tensor[image_slice] for name, tensor in self._get_tensors().items()})

    def split_images(self) -> list[Targets]:
        """Return a view of each image's targets, as a batch of one."""
        tensors = self._get_tensors()
        rows = zip(*(tensor.split(1) for tensor in tensors.values()), strict=True)
        return [Targets(**dict(zip(tensors, row, strict=True))) for row in rows]

    def select_boxes(self, box_indices: Tensor) -> Targets:
        """Index the box dimension of every image with `box_indices`, which may also be an (M,) mask."""
        per_box = {name: tensor for name, tensor in self._get_tensors().items() if tensor.ndim > 1}
        return replace(self, **{name: tensor[:, box_indices] for name, tensor in per_box.items()})

    def concatenate(self, other: Targets) -> Targets:
        """Concatenate along the batch dimension. If either operand has soft labels, so does the result."""
        box_count = max(self.labels.shape[1], other.labels.shape[1])

        def pad_boxes(tensor: Tensor) -> Tensor:
            if tensor.ndim == 1:
                return tensor
            return pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, box_count - tensor.shape[1]))

        batches = _unify_soft_labels([self, other])
        fields = {
            name: torch.cat([pad_boxes(getattr(batch, name)) for batch in batches])
            for name in batches[0]._get_tensors()
        }
        return Targets(**fields)

    def _get_tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}


@dataclass(frozen=True)
class Candidates:
    """A detector's P regressed boxes per image before NMS, each with its most probable class."""

    boxes: Tensor  # (B, P, 4) float32 xyxy, in the input image's pixels
    labels: Tensor  # (B, P) int64 in 1..K; 0 marks padding
    scores: Tensor  # (B, P) P(object) * P(label | object)
    objectness: Tensor  # (B, P) P(object)
    probabilities: Tensor  # (B, P, K) P(class | object)


def stack_targets(image_targets: Sequence[Targets]) -> Targets:
    """Concatenate batches of one image, as `Targets.concatenate` does, with no kernel for each image."""
    batches = _unify_soft_labels(image_targets)
    box_counts = torch.tensor([batch.labels.shape[1] for batch in batches])[:, None]
    positions = torch.arange(max(batch.labels.shape[1] for batch in batches))
    # Indices into the boxes of all images. Index -1 selects an appended row of zeros.
    index = torch.where(positions < box_counts, box_counts.cumsum(0) - box_counts + positions, -1)
    index = to_device(index, batches[0].labels.device)

    def stack_field(tensors: list[Tensor]) -> Tensor:
        if tensors[0].ndim == 1:
            return torch.cat(tensors)
        return torch.cat([*tensors, tensors[0].new_zeros(1, 1, *tensors[0].shape[2:])], 1)[0, index]

    names = batches[0]._get_tensors()
    return Targets(**{name: stack_field([getattr(batch, name) for batch in batches]) for name in names})


def _unify_soft_labels(batches: Sequence[Targets]) -> Sequence[Targets]:
    """If any of `batches` has soft labels, give the others their one-hot labels as soft labels."""
    class_counts = [batch.soft_labels.shape[2] for batch in batches if batch.soft_labels is not None]
    if not class_counts:
        return batches
    return [replace(batch, soft_labels=batch.get_class_probabilities(class_counts[0])) for batch in batches]


def one_hot(labels: Tensor, num_classes: int) -> Tensor:
    """Return (..., K) float32 one-hot vectors for `labels` in 1..K. Padding maps to the first class."""
    class_labels = torch.arange(1, num_classes + 1, device=labels.device)
    return (labels.clamp(1, num_classes)[..., None] == class_labels).float()
