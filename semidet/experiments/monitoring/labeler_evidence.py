"""The report data of the offline labeler: each part's AP, and the calibration images that it changed most."""

from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from semidet.data import Records, load_image
from semidet.evaluation.pseudo_labels import match_to_ground_truth
from semidet.experiments.monitoring.evaluation_subset import record_to_target
from semidet.report import encode_crop, save_report_data
from semidet.structures.detections import Detections
from semidet.structures.records import Record
from semidet.teachers.offline.part_selection import MIN_AP_GAINS, PART_TITLES, PartResult, format_part_status
from semidet.teachers.offline.proposals import MATCH_IOU, limit_image_size
from semidet.utils.box_ops import compute_pairwise_iou

EXAMPLES_PER_PART = 3
# A change is in units of IoU. A smaller one than `MIN_CHANGE` is not visible.
MIN_CHANGE = 0.02
FALSE_POSITIVE_CHANGE = 0.5


def save_labeler_evidence(run_directory: Path, results: Sequence[PartResult], calibration: Records) -> None:
    """Save the `results` of `PartSelector.select_parts`, each compared with the last used part before it."""
    parts = []
    previous = results[0]
    for result in results:
        part: dict[str, Any] = {
            "title": PART_TITLES[result.name],
            "status": format_part_status(result),
            "is_used": result.status == "used",
            "ap": result.ap,
        }
        if result is not previous and result.ap is not None:
            part |= {
                "previous_ap": previous.ap,
                "min_gain": MIN_AP_GAINS[result.name],
                "examples": _render_examples(calibration, previous.detections, result.detections),
            }
        parts.append(part)
        if result.status == "used":
            previous = result
    save_report_data(run_directory, "offline_labeler", {"images": len(calibration), "parts": parts})


def _render_examples(
    calibration: Records, before: Sequence[Detections], after: Sequence[Detections]
) -> list[dict[str, Any]]:
    """Render the images with the largest total change, each cropped around its most changed box."""
    object_count = int(calibration.not_ignored.sum())
    before = _keep_top_detections(before, object_count)
    after = _keep_top_detections(after, object_count)
    changes = list(map(_compute_box_changes, calibration, before, after, strict=True))
    totals = np.array([amounts[amounts >= MIN_CHANGE].sum() for _, amounts in changes])
    examples = []
    for index in np.argsort(-totals, kind="stable")[: min(EXAMPLES_PER_PART, np.count_nonzero(totals))]:
        record = calibration[int(index)]
        boxes, amounts = changes[index]
        focus_box = boxes[amounts.argmax()]
        image, _ = load_image(record, limit_image_size)
        examples.append(
            {
                "name": PurePath(record.path).name,
                "before": _render_crop(image, record, before[index], focus_box),
                "after": _render_crop(image, record, after[index], focus_box),
            }
        )
    return examples


def _keep_top_detections(detections: Sequence[Detections], count: int) -> list[Detections]:
    """Keep the `count` best over all images. Each part rescales the scores, so no fixed threshold is fair."""
    top_scores = np.sort(np.concatenate([rows.scores for rows in detections]))[-count:]
    return [rows.filter_by_score(float(top_scores.min(initial=1))) for rows in detections]


def _compute_box_changes(record: Record, before: Detections, after: Detections) -> tuple[NDArray, NDArray]:
    """Return (N, 4) boxes and their (N,) changes: the objects, and the false positives of only one side."""
    iou_change = _compute_best_iou(record, after) - _compute_best_iou(record, before)
    boxes: list[NDArray[np.floating]] = [record.boxes]
    amounts = [np.abs(iou_change) * ~(record.crowd | record.difficult)]
    for detections, other in ((before, after), (after, before)):
        is_true_positive, is_ignored, _ = match_to_ground_truth(vars(detections), record_to_target(record))
        is_changed = _compute_best_iou(detections, other) < MATCH_IOU
        boxes.append(detections.boxes)
        amounts.append(FALSE_POSITIVE_CHANGE * (is_changed & ~is_true_positive & ~is_ignored))
    return np.concatenate(boxes), np.concatenate(amounts)


def _compute_best_iou(first: Record | Detections, second: Detections) -> NDArray:
    """Return the highest IoU of each box of `first` with a box of its class in `second`."""
    iou = compute_pairwise_iou(torch.tensor(first.boxes).float(), torch.tensor(second.boxes).float()).numpy()
    return (iou * (first.labels[:, None] == second.labels)).max(1, initial=0)


def _render_crop(
    image: NDArray[np.uint8], record: Record, detections: Detections, focus_box: NDArray
) -> dict[str, Any]:
    """Encode the square around `focus_box`, with the ground truth and the `detections` that it shows."""
    is_true_positive, is_ignored, _ = match_to_ground_truth(vars(detections), record_to_target(record))
    kinds = np.where(is_true_positive, "trusted", np.where(is_ignored, "unsure", "wrong")).tolist()
    captions = [
        *(("missed", detections.classes.names[label - 1], None) for label in record.labels),
        *zip(kinds, detections.names, detections.scores.tolist(), strict=True),
    ]
    boxes = np.vstack([record.boxes, detections.boxes])
    return encode_crop(image, (record.width, record.height), focus_box, boxes, captions)
