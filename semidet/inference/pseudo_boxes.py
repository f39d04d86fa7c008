"""One image's pseudo-boxes, and conversion to and from the padded batches that training uses."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from semidet.semisup.box_voting import PseudoBoxes
from semidet.utils.tensors import pad_rows


class ImagePseudoBoxes(NamedTuple):
    """One box per object, sorted by score and without padding. Its label is its most probable class."""

    boxes: Tensor  # (N, 4) float32 xyxy
    scores: Tensor  # (N,) the probability of an object of the top class
    objectness: Tensor  # (N,) the probability of an object of any class
    probabilities: Tensor  # (N, K) the probability of each class, given an object
    reg_weight: Tensor  # (N,) in [0, 1]: the weight of the box regression loss

    @classmethod
    def build_empty(cls, num_classes: int) -> ImagePseudoBoxes:
        no_values = torch.zeros(0)
        return cls(torch.zeros(0, 4), no_values, no_values, torch.zeros(0, num_classes), no_values)

    def select(self, keep: Tensor) -> ImagePseudoBoxes:
        """Return the boxes that a boolean mask or a tensor of indices selects."""
        return ImagePseudoBoxes(*(values[keep] for values in self))

    def select_classes(self, class_indices: list[int]) -> ImagePseudoBoxes:
        """Keep the classes at `class_indices`, in that order. The other classes become background."""
        joint = self.objectness[:, None] * self.probabilities[:, class_indices]
        scores = joint.amax(1)
        selected = self._replace(scores=scores, objectness=joint.sum(1), probabilities=normalize(joint, p=1))
        return selected.select(scores.argsort(descending=True, stable=True))


def unbatch_pseudo_boxes(batch: PseudoBoxes) -> list[ImagePseudoBoxes]:
    """Split a padded batch into its images' valid boxes."""
    columns = [getattr(batch, name) for name in ImagePseudoBoxes._fields]
    return [
        ImagePseudoBoxes(*(values[index, valid_mask] for values in columns))
        for index, valid_mask in enumerate(batch.valid_mask)
    ]


def batch_pseudo_boxes(images: Sequence[ImagePseudoBoxes]) -> PseudoBoxes:
    """Pad the images' boxes to one length. Padding has label 0."""
    padded = ImagePseudoBoxes(*map(pad_rows, zip(*images, strict=True)))
    valid_mask = pad_rows([torch.ones_like(image.scores, dtype=torch.bool) for image in images])
    labels = (padded.probabilities.argmax(2) + 1) * valid_mask
    return PseudoBoxes(valid_mask=valid_mask, labels=labels, **padded._asdict())
