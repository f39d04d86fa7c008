"""Records with boxes and no image files."""

from dataclasses import replace

import numpy as np

from semidet.data import Records
from semidet.structures.records import Classes


def make_box_records(image_sizes, boxes_by_image, paths=None):
    boxes = np.concatenate(boxes_by_image).astype(np.float32)
    flags = np.zeros(len(boxes), bool)
    return replace(
        Records.from_paths(paths or [f"{index}.jpg" for index in range(len(image_sizes))], image_sizes),
        classes=Classes(("object",), (1,)),
        box_counts=np.array(list(map(len, boxes_by_image))),
        boxes=boxes,
        labels=np.ones(len(boxes), np.int64),
        areas=(boxes[:, 2:] - boxes[:, :2]).prod(1).astype(float),
        crowd=flags,
        difficult=flags,
    )
