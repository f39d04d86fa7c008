"""The labeler's pass over the unlabeled images: the most varied first, until it has enough or must stop."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import adaptive_avg_pool2d

from semidet.data import Records, compute_fingerprints
from semidet.data.tile_order import order_tiles
from semidet.errors import UserError
from semidet.teachers.offline.labeled_boxes import LabeledBoxes
from semidet.teachers.offline.labeler import OfflineLabeler
from semidet.utils.progress import ProgressLogger
from semidet.utils.text import format_count

logger = logging.getLogger("semidet")

IMAGES_PER_BATCH = 32
IMAGES_PER_ORDERING_BLOCK = 4096
DESCRIPTOR_SIZE = 8


class LabeledImages(NamedTuple):
    """The images that the labeler reached, and their boxes, whose `image_indices` index `record_indices`."""

    record_indices: NDArray[np.int64]
    boxes: LabeledBoxes

    @classmethod
    def concatenate(cls, batches: Sequence[LabeledImages]) -> LabeledImages:
        offsets = np.cumsum([0, *(len(batch.record_indices) for batch in batches[:-1])]).tolist()
        boxes = [
            batch.boxes._replace(image_indices=batch.boxes.image_indices + offset)
            for batch, offset in zip(batches, offsets, strict=True)
        ]
        return cls(
            np.concatenate([batch.record_indices for batch in batches]),
            LabeledBoxes(*map(torch.cat, zip(*boxes, strict=True))),
        )

    def get_indices_with_objects(self) -> NDArray[np.int64]:
        """Return those of `record_indices` whose image holds a likely object that resembles a labeled one."""
        return self.record_indices[self.boxes.image_indices[self.boxes.is_confident].unique().numpy()]


def order_by_diversity(records: Records) -> NDArray[np.int64]:
    """Return the indices of the readable `records` in the k-means++ order of their thumbnails.

    Each image is drawn with a probability proportional to its distance from those before it. Taking the
    farthest one instead would favor outliers, and omit a class whose frames all look alike.
    The traversal is quadratic, so it runs within random blocks, whose results are interleaved.
    Tiles follow the order of their source images, a few from each at a time.
    """
    if records.is_tiled:
        return order_tiles(records.source_indices, order_by_diversity(records.get_source_images()))
    images, errors = compute_fingerprints(records)
    readable_indices = np.delete(np.arange(len(records)), list(errors))
    rng = np.random.default_rng(0)
    shuffled = rng.permutation(len(images))
    positions = np.zeros(len(images))
    for block in np.array_split(shuffled, max(1, -(-len(images) // IMAGES_PER_ORDERING_BLOCK))):
        thumbnails = torch.from_numpy(images.thumbnails[block]).float()
        descriptors = adaptive_avg_pool2d(thumbnails[:, None], DESCRIPTOR_SIZE).flatten(1)
        distances = torch.cdist(descriptors, descriptors, compute_mode="donot_use_mm_for_euclid_dist").numpy()
        distance_to_selected = np.full(len(block), np.inf)
        for position in range(len(block)):
            selected = (distance_to_selected / rng.exponential(size=len(block))).argmax()
            positions[block[selected]] = position
            distance_to_selected = np.minimum(distance_to_selected, distances[selected])
            distance_to_selected[selected] = -1
    return readable_indices[np.argsort(positions, kind="stable")]


def label_in_order(
    labeler: OfflineLabeler,
    records: Records,
    order: NDArray[np.int64],
    target_count: float = float("inf"),
    should_stop: Callable[[], bool] = lambda: False,
    max_box_count: float = float("inf"),
) -> list[LabeledImages]:
    """Label `records` at the indices `order` in batches, until `target_count` of them hold objects.

    Labeling also ends when `should_stop` returns True, or the batches hold `max_box_count` boxes.
    Unreadable images are left out.
    """
    batches = []
    count_with_objects = 0
    box_count = 0
    progress = ProgressLogger("Labeling the unlabeled images", len(order))
    for start in range(0, len(order), IMAGES_PER_BATCH):
        if count_with_objects >= target_count or box_count >= max_box_count or should_stop():
            break
        progress.update(start)
        if batch := _label_readable_images(labeler, records, order[start : start + IMAGES_PER_BATCH]):
            batches.append(batch)
            count_with_objects += len(batch.get_indices_with_objects())
            box_count += len(batch.boxes.image_indices)
    return batches


def _label_readable_images(
    labeler: OfflineLabeler, records: Records, indices: NDArray[np.int64]
) -> LabeledImages | None:
    """Label `records` at `indices`, except files that have become unreadable. Return None if all have."""
    batch = records.select(indices)
    try:
        return LabeledImages(indices, labeler.label_images(batch))
    except UserError:
        if not (errors := compute_fingerprints(batch)[1]):
            raise
    logger.warning(
        "The offline labeler skipped %s: %s", format_count(len(errors), "image"), next(iter(errors.values()))
    )
    readable_indices = np.delete(indices, list(errors))
    return _label_readable_images(labeler, records, readable_indices) if len(readable_indices) else None
