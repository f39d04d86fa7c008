"""Detection of a results file whose ids or boxes follow another convention than COCO's.

The ground truth is the evidence: misreading correct results does not raise their AP, so an alternative
interpretation that scores far higher is the one that the file's author meant.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from semidet.data import Records
from semidet.data.annotations.box_repair import find_convention_error
from semidet.errors import UserError
from semidet.evaluation.coco import compute_ap_and_ap50
from semidet.structures.detections import Detections

MAX_SAMPLE_IMAGES = 200
MIN_SAMPLE_OBJECTS = 5  # with fewer, a wrong class or box can match another convention by chance
MIN_AP_RATIO = 1.5
MIN_AP_GAIN = 0.05
COCO_LAYOUT = "[x, y, width, height]"
# Each converts the first and the second pair of `bbox` values to two corners.
BOX_LAYOUTS: dict[str, Callable[[NDArray, NDArray], list[NDArray]]] = {
    COCO_LAYOUT: lambda corner, size: [corner, corner + size],
    "[x1, y1, x2, y2]": lambda first, second: [first, second],
    "[y1, x1, y2, x2]": lambda first, second: [first[:, ::-1], second[:, ::-1]],
    "[center x, center y, width, height]": lambda center, size: [center - size / 2, center + size / 2],
}


@dataclass(frozen=True)
class Results:
    """One interpretation of a results file's N entries."""

    image_indices: NDArray[np.int64]  # (N,) into the ground truth
    labels: NDArray[np.int64]  # (N,)
    boxes: NDArray[np.float64]  # (N, 4) xyxy
    scores: NDArray[np.float64]  # (N,)

    def split_by_image(self, ground_truth: Records, image_indices: NDArray[np.int64]) -> list[Detections]:
        """Return the detections of each of `image_indices`, in the file's order."""
        order = np.argsort(self.image_indices, kind="stable")
        bounds = np.searchsorted(self.image_indices[order], [image_indices, image_indices + 1])
        groups = (order[start:end] for start, end in bounds.T)
        return [
            Detections(self.boxes[rows], self.scores[rows], self.labels[rows], ground_truth.classes)
            for rows in groups
        ]


def compute_sample_ap(results: Results, ground_truth: Records) -> float:
    """Return the mAP50-95 on a sample of the images with objects, or 0 if there are too few objects."""
    indices = np.unique(ground_truth.image_indices[ground_truth.not_ignored])
    indices = indices[:: 1 + len(indices) // MAX_SAMPLE_IMAGES]
    sample = ground_truth.select(indices)
    if sample.not_ignored.sum() < MIN_SAMPLE_OBJECTS:
        return 0.0
    return compute_ap_and_ap50(sample, results.split_by_image(ground_truth, indices))[0]


def is_clearly_higher(alternative_ap: float, stated_ap: float) -> bool:
    return alternative_ap > MIN_AP_RATIO * stated_ap + MIN_AP_GAIN


def validate_box_convention(results: Results, ground_truth: Records, path: Path) -> None:
    """Raise a `UserError` if the boxes, read as COCO's, match the ground truth or the images poorly."""
    stated_ap = compute_sample_ap(results, ground_truth)
    remedy = f"Write each bbox as {COCO_LAYOUT} in pixels"
    if not is_clearly_higher(1, stated_ap):
        return
    limits = np.tile(ground_truth.sizes[results.image_indices], 2).astype(np.float32)
    pairs = (results.boxes[:, :2], results.boxes[:, 2:] - results.boxes[:, :2])
    alternatives = {}
    for layout, convert in BOX_LAYOUTS.items():
        boxes = np.hstack(convert(*pairs))
        if layout != COCO_LAYOUT:
            alternatives[f"{layout} in pixels"] = compute_sample_ap(
                replace(results, boxes=boxes), ground_truth
            )
        normalized = replace(results, boxes=boxes * limits)
        alternatives[f"{layout} in fractions of the image"] = compute_sample_ap(normalized, ground_truth)
    name, best_ap = max(alternatives.items(), key=lambda item: item[1])
    if is_clearly_higher(best_ap, stated_ap):
        raise UserError(
            f"{path}: the box convention is wrong. Read as {name}, the boxes have mAP50-95 "
            f"{100 * best_ap:.1f} instead of {100 * stated_ap:.1f}. {remedy}."
        )
    # A detector that does not clip its boxes may fail the labels' check, but then it also matches objects.
    if stated_ap < MIN_AP_GAIN and (
        error := find_convention_error(results.boxes, np.where(limits, limits, np.inf))
    ):
        reason, index = error
        raise UserError(
            f"{path}: {reason}, such as one in {ground_truth.get_path(results.image_indices[index])}. "
            f"The box convention is probably wrong. {remedy} of the original image."
        )
