"""COCO's greedy matching of detections to ground truth, for all images and IoU thresholds at once.

pycocotools compares every detection with every box of its image and class in Python, which takes seconds
for an image of 300 objects. This matcher visits only overlapping pairs. Tests check that the two agree.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask
from pycocotools.cocoeval import Params

from semidet.data import Records

IOU_THRESHOLDS = Params("bbox").iouThrs  # 0.5, 0.55, ..., 0.95
UNMATCHED = 0
TRUE_POSITIVE = 1
IGNORED = 2
NO_INDEX = -1


class GroundTruthBoxes(NamedTuple):
    """G ground-truth boxes, sorted by image."""

    image_indices: NDArray[np.int64]  # (G,)
    labels: NDArray  # (G,)
    boxes: NDArray[np.floating]  # (G, 4) xyxy
    is_crowd: NDArray[np.bool_]  # (G,) the IoU with a crowd is the intersection over the detection's area

    @classmethod
    def from_records(cls, records: Records) -> GroundTruthBoxes:
        return cls(records.image_indices, records.labels, records.boxes, records.crowd)


class RankedDetections(NamedTuple):
    """D detections, sorted by image."""

    image_indices: NDArray[np.int64]  # (D,)
    labels: NDArray  # (D,)
    boxes: NDArray[np.floating]  # (D, 4) xyxy
    scores: NDArray[np.floating]  # (D,)
    ranks: NDArray[np.int64]  # (D,) distinct within an image and class; a lower rank is matched first


class CocoMatcher:
    """Computes the IoUs once, and then matches under any choice of ignored boxes."""

    def __init__(
        self,
        ground_truth: GroundTruthBoxes,
        detections: RankedDetections,
        iou_thresholds: NDArray[np.float64] = IOU_THRESHOLDS,
    ) -> None:
        overlaps = find_overlaps(ground_truth, detections, iou_thresholds.min())
        is_same_class = detections.labels[overlaps[0]] == ground_truth.labels[overlaps[1]]
        detection_indices, box_indices, ious = (column[is_same_class] for column in overlaps)
        # Detections of equal rank never compete for a box, so they are matched in one vectorized round.
        # Within a round, each detection's pairs are contiguous and its highest IoU comes last.
        ranks = detections.ranks[detection_indices]
        order = np.lexsort([box_indices, ious, detection_indices, ranks])
        self._rounds = [
            (detection_indices[pairs], box_indices[pairs], ious[pairs])
            for pairs in np.split(order, 1 + np.flatnonzero(np.diff(ranks[order])))
            if len(pairs)
        ]
        self._iou_thresholds = iou_thresholds
        self._detection_count = len(detections.ranks)

    def match(
        self, is_ignored: NDArray[np.bool_], is_reusable: NDArray[np.bool_]
    ) -> tuple[NDArray[np.int8], NDArray[np.int64]]:
        """Match each detection, in order of rank, to the available box of its class with the highest IoU.

        Args:
            is_ignored: (G,) boxes that are matched only if no other box qualifies.
            is_reusable: (G,) boxes that stay available after a match, such as crowds.

        Returns:
            For T IoU thresholds, the (T, D) outcomes (`UNMATCHED`, `TRUE_POSITIVE` or `IGNORED`), and the
            (T, G) index of the detection that matched each box, or `NO_INDEX`.
        """
        outcomes = np.full((len(self._iou_thresholds), self._detection_count), UNMATCHED, np.int8)
        matched_detections = np.full((len(self._iou_thresholds), len(is_ignored)), NO_INDEX)
        for detection_indices, box_indices, ious in self._rounds:
            pair_count = len(ious)
            is_available = (matched_detections[:, box_indices] == NO_INDEX) | is_reusable[box_indices]
            is_candidate = (ious >= self._iou_thresholds[:, None]) & is_available
            # A priority encodes its pair's index, and is higher for every box that is not ignored.
            priorities = 1 + np.arange(pair_count) + pair_count * ~is_ignored[box_indices]
            first_pairs = np.flatnonzero(np.diff(detection_indices, prepend=-1))
            best_priorities = np.maximum.reduceat(is_candidate * priorities, first_pairs, 1)
            threshold_indices = best_priorities.nonzero()[0]
            matched_pairs = (best_priorities[best_priorities > 0] - 1) % pair_count
            matched_boxes = box_indices[matched_pairs]
            matched_detections[threshold_indices, matched_boxes] = detection_indices[matched_pairs]
            outcomes[threshold_indices, detection_indices[matched_pairs]] = np.where(
                is_ignored[matched_boxes], IGNORED, TRUE_POSITIVE
            )
        return outcomes, matched_detections


def find_overlaps(
    ground_truth: GroundTruthBoxes, detections: RankedDetections, min_iou: float
) -> list[NDArray]:
    """Return the detection index, box index and IoU of each pair, of any classes, that reaches `min_iou`."""
    detection_xywh = _convert_to_xywh(detections.boxes)
    ground_truth_xywh = _convert_to_xywh(ground_truth.boxes)
    is_crowd = ground_truth.is_crowd.astype(np.uint8)
    images = np.intersect1d(detections.image_indices, ground_truth.image_indices)
    detection_bounds = np.searchsorted(detections.image_indices, [images, images + 1]).T.tolist()
    box_bounds = np.searchsorted(ground_truth.image_indices, [images, images + 1]).T.tolist()
    pairs: list[tuple] = [(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))]
    for (row_start, row_end), (column_start, column_end) in zip(detection_bounds, box_bounds, strict=True):
        rows = slice(row_start, row_end)
        columns = slice(column_start, column_end)
        ious = mask.iou(detection_xywh[rows], ground_truth_xywh[columns], is_crowd[columns])
        row_offsets, column_offsets = np.nonzero(ious >= min_iou)
        pairs.append(
            (row_start + row_offsets, column_start + column_offsets, ious[row_offsets, column_offsets])
        )
    return [np.concatenate(column) for column in zip(*pairs, strict=True)]


def _convert_to_xywh(boxes: NDArray) -> NDArray[np.float64]:
    """Recover a file's decimal xywh values. The float32 error of xyxy would tip an IoU of exactly 0.5."""
    corners = boxes.astype(np.float64)
    rounded = corners.round(3)
    corners = np.where(np.abs(rounded - corners) <= 2 * np.abs(np.spacing(boxes)), rounded, corners)
    return np.hstack([corners[:, :2], (corners[:, 2:] - corners[:, :2]).round(10)])
