"""The offline labeler's output, and its conversion to pseudo-boxes and detections."""

from typing import NamedTuple

from torch import Tensor

from semidet.data import Records
from semidet.inference.pseudo_boxes import ImagePseudoBoxes
from semidet.structures.detections import Detections
from semidet.structures.records import Classes

MIN_CONFIDENT_OBJECTNESS = 0.5


class LabeledBoxes(NamedTuple):
    """The labeler's N boxes in a list of images, ordered by image."""

    image_indices: Tensor  # (N,)
    boxes: Tensor  # (N, 4) xyxy in original pixels
    reg_weight: Tensor  # (N,) 1 where a foundation model placed the box, else 0
    objectness: Tensor  # (N,)
    probabilities: Tensor  # (N, K) given an object
    is_out_of_distribution: Tensor  # (N,) whether the crop resembles no labeled box
    embeddings: Tensor  # (N, D)

    @property
    def is_confident(self) -> Tensor:
        """(N,) whether the box is more likely an object than not, and resembles a labeled box."""
        return (self.objectness >= MIN_CONFIDENT_OBJECTNESS) & ~self.is_out_of_distribution

    def to_pseudo_boxes(self) -> ImagePseudoBoxes:
        """Return the boxes, which must be of one image, best first."""
        scores = self.objectness * self.probabilities.amax(1)
        pseudo_boxes = ImagePseudoBoxes(
            self.boxes, scores, self.objectness, self.probabilities, self.reg_weight
        )
        return pseudo_boxes.select(scores.argsort(descending=True, stable=True))

    def to_detections(self, records: Records, classes: Classes) -> list[Detections]:
        """Return the boxes of each of `records`, with their most probable classes, best first."""
        detections = []
        for record, rows in zip(records, self.split_by_image(len(records)), strict=True):
            boxes = rows.to_pseudo_boxes()
            columns = (boxes.boxes.numpy(), boxes.scores.numpy(), boxes.probabilities.argmax(1).numpy() + 1)
            detections.append(Detections(*columns, classes, record.path, (record.width, record.height)))
        return detections

    def select(self, indices: Tensor) -> LabeledBoxes:
        return LabeledBoxes(*(column[indices] for column in self))

    def split_by_image(self, image_count: int) -> list[LabeledBoxes]:
        counts = self.image_indices.bincount(minlength=image_count).tolist()
        return [
            LabeledBoxes(*columns) for columns in zip(*(column.split(counts) for column in self), strict=True)
        ]
