"""Cuts the confident boxes of a `PseudoLabelStore` out of their images, for copy-paste augmentation."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from semidet.augment import Views
from semidet.augment.object_bank import BankEntry, ObjectBank
from semidet.augment.patches import (
    CLS_WEIGHT_COLUMN,
    LABEL_COLUMN,
    MARGIN_RANGE,
    can_paste,
    compute_crop_window,
    crop_patch,
)
from semidet.data import Records, load_image
from semidet.errors import UserError
from semidet.semisup.box_voting import MIN_OBJECTNESS
from semidet.structures.records import Record
from semidet.teachers.offline.labeled_boxes import MIN_CONFIDENT_OBJECTNESS
from semidet.teachers.store import PseudoLabelStore
from semidet.utils.prefetch import prefetch_map
from semidet.utils.resize import resize_boxes

MAX_IMAGES = 4000
MAX_BYTES = 2**28
MIN_BOX_SIDE = 2.0  # in the student's pixels


class _Crop(NamedTuple):
    image_index: int
    object_index: int
    window: NDArray


def build_object_bank(store: PseudoLabelStore, records: Records, views: Views) -> ObjectBank:
    """Return the confident objects of `records`, which must be in `store`, at the student's input size."""
    if not views.settings.paste:
        return ObjectBank([], views)
    records = records.select(np.sort(np.random.default_rng(0).permutation(len(records))[:MAX_IMAGES]))
    sizes = [np.array(views.get_resized_size(*size)) for size in records.sizes.tolist()]
    objects = [_load_objects(store, record, size) for record, size in zip(records, sizes, strict=True)]
    crops_by_image: dict[int, list[_Crop]] = defaultdict(list)
    for crop in _select_crops(objects, sizes, min(views.settings.scale)):
        crops_by_image[crop.image_index].append(crop)

    def load_pixels(image_index: int) -> NDArray | None:
        try:
            return load_image(records[image_index], views.get_resized_size)[0]
        except UserError:  # The loader reports an image that has become unreadable.
            return None

    entries = []
    image_indices = sorted(crops_by_image)
    for image_index, pixels in zip(image_indices, prefetch_map(load_pixels, image_indices), strict=True):
        if pixels is None:
            continue
        image = torch.from_numpy(pixels).permute(2, 0, 1)
        for _, object_index, window in crops_by_image[image_index]:
            # `crop_patch` keeps the order of the rows, so the central object becomes the first.
            patch = crop_patch(image, np.roll(objects[image_index], -object_index, 0), window)
            entries.append(BankEntry(patch, sizes[image_index]))
    return ObjectBank(entries, views)


def _load_objects(store: PseudoLabelStore, record: Record, size: NDArray) -> NDArray[np.float32]:
    """Return an image's rows of `Patch.objects` at `size`. Uncertain boxes are ignore regions."""
    stored = store.load_pseudo_boxes(record.path)
    boxes = resize_boxes(stored.boxes.numpy(), (record.width, record.height), tuple(size))
    is_confident = stored.objectness >= MIN_CONFIDENT_OBJECTNESS
    labels = stored.probabilities.argmax(1) + 1
    weights = (is_confident * stored.objectness, is_confident * stored.reg_weight)
    rows = np.column_stack([boxes, labels, *weights, stored.probabilities]).astype(np.float32)
    is_large_enough = (boxes[:, 2:] - boxes[:, :2]).min(1) >= MIN_BOX_SIDE
    return rows[is_large_enough & (stored.objectness.numpy() >= MIN_OBJECTNESS)]


def _select_crops(objects: list[NDArray], sizes: list[NDArray], min_scale: float) -> Iterator[_Crop]:
    """Yield the crops that can be pasted, one of each class in turn, until they fill `MAX_BYTES`."""
    crops_by_label: dict[float, list[_Crop]] = defaultdict(list)
    for image_index in np.random.default_rng(0).permutation(len(objects)).tolist():
        rows, size = objects[image_index], sizes[image_index]
        for object_index in np.flatnonzero(rows[:, CLS_WEIGHT_COLUMN]).tolist():
            box = rows[object_index, :4]
            if can_paste(min_scale * (box[2:] - box[:2]), size):
                window = compute_crop_window(box, size, max(MARGIN_RANGE))
                crops_by_label[rows[object_index, LABEL_COLUMN]].append(
                    _Crop(image_index, object_index, window)
                )
    byte_count = 0
    for crop in filter(None, chain.from_iterable(zip_longest(*crops_by_label.values()))):
        byte_count += 3 * (crop.window[2:] - crop.window[:2]).prod()
        if byte_count > MAX_BYTES:
            return
        yield crop
