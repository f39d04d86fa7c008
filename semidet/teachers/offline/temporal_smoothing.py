"""Temporal smoothing of the offline labeler's classes, from all the frames that it labeled.

A training step smooths only the boxes of its own images. The object bank and `autolabel` use the stored ones.
"""

from collections import defaultdict
from collections.abc import Sequence

from semidet.semisup.temporal_smoother import FrameKey, TemporalSmoother
from semidet.structures.records import Record
from semidet.teachers.offline.labeled_boxes import LabeledBoxes


def smooth_classes(
    boxes: LabeledBoxes, records: Sequence[Record], labeled_frames: Sequence[Record]
) -> LabeledBoxes:
    """Return `boxes` with each class probability multiplied by a prior from the neighboring frames.

    Args:
        records: The images or tiles of `boxes`. Those without a `sequence` are unchanged.
        labeled_frames: Labeled images in the same sequences.
    """
    smoother = TemporalSmoother(boxes.probabilities.shape[1])
    smoother.add_labeled_frames(labeled_frames)
    smoothed = smoother.refine_sequences(
        boxes.probabilities, boxes.objectness, _group_by_frame(boxes, records)
    )
    return boxes._replace(probabilities=smoothed)


def _group_by_frame(boxes: LabeledBoxes, records: Sequence[Record]) -> dict[FrameKey, list[int]]:
    """Return the box indices of each frame. The tiles of an image are one frame."""
    frame_keys = [(record.sequence, record.time) for record in records]
    box_indices_by_frame = defaultdict(list)
    for box_index, image_index in enumerate(boxes.image_indices.tolist()):
        sequence, timestamp = frame_keys[image_index]
        if sequence is not None and timestamp is not None:
            box_indices_by_frame[sequence, timestamp].append(box_index)
    return box_indices_by_frame
