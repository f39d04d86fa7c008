"""Collect the offline labeler's output for a student outside `train`."""

from pathlib import Path

import numpy as np

from semidet.data import Records
from semidet.inference.pseudo_boxes import ImagePseudoBoxes
from semidet.structures.records import Classes
from semidet.teachers.offline.image_selection import select_training_images
from semidet.teachers.offline.unlabeled_pass import LabeledImages
from semidet.teachers.store import PseudoLabelStore
from semidet.teachers.store_index import write_store_index


class StoreBuilder:
    """Keeps the pseudo-boxes of the images that `train` would sample, and writes them as an indexed store.

    Args:
        classes: The labeler's classes.
        can_filter: Whether the labeler is accurate enough to omit the images in which it finds no object.
    """

    def __init__(self, classes: Classes, can_filter: bool) -> None:
        self._classes = classes
        self._can_filter = can_filter
        self._shards: list[Records] = []
        self._pseudo_boxes: list[ImagePseudoBoxes] = []

    def add_shard(self, records: Records, labeled: LabeledImages) -> None:
        """Add the images of `labeled`, whose `record_indices` index `records`."""
        indices = labeled.record_indices
        selected = select_training_images(labeled, indices, draw_count=0) if self._can_filter else indices
        positions = np.flatnonzero(np.isin(indices, selected))
        boxes_by_image = labeled.boxes.split_by_image(len(indices))
        self._shards.append(records.select(indices[positions]))
        self._pseudo_boxes += [boxes_by_image[position].to_pseudo_boxes() for position in positions]

    def write(self, directory: Path) -> None:
        records = Records.concatenate(self._shards)
        PseudoLabelStore.write(directory, records.paths, self._pseudo_boxes, len(self._classes))
        write_store_index(directory, records, self._classes)
