"""The twelve COCO detection metrics, equal to those of pycocotools' `COCOeval`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools.cocoeval import Params

from semidet.data import Records
from semidet.evaluation.average_precision import ClassMatches, compute_class_ap
from semidet.evaluation.matching import (
    TRUE_POSITIVE,
    UNMATCHED,
    CocoMatcher,
    GroundTruthBoxes,
    RankedDetections,
)
from semidet.structures.detections import Detections

METRIC_NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
COCO_MAX_DETECTIONS = 100
_ALL_AREAS, *_AREA_RANGES = Params("bbox").areaRng  # all, then small, medium and large
_IOU50_INDEX = 0
_IOU75_INDEX = 5


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate_detections`."""

    scores: dict[str, Any]  # METRIC_NAMES, None where undefined, and "per_class": {name: AP}
    matches: list[ClassMatches]  # one entry per class
    ground_truth: Records
    detections: Sequence[Detections]


def get_max_detections(max_object_count: int) -> int:
    """Return the detection limit per image: COCO's 100, unless that limit alone would cap recall."""
    return COCO_MAX_DETECTIONS if max_object_count <= COCO_MAX_DETECTIONS else 2 * max_object_count


def evaluate_detections(ground_truth: Records, detections: Sequence[Detections]) -> Evaluation:
    """Compute the COCO metrics.

    Args:
        ground_truth: The labeled images.
        detections: One entry per image of `ground_truth`, in the same order, with xyxy boxes in original
            pixels.

    Returns:
        The per-class matches, and scores from 0 to 1 for each of `METRIC_NAMES` and, as `per_class`, each
        class's AP. A score is None where there is no ground truth.

    Raises:
        ValueError: If the two differ in length.
    """
    matcher = _DatasetMatcher(ground_truth, detections)
    matches = matcher.match()
    matches_by_area = [matcher.match(area_range) for area_range in _AREA_RANGES]
    matches_by_limit = [matcher.match(max_detections=limit) for limit in (1, 10)]
    ap = _compute_ap_table(matches)
    tables = [
        ap,
        ap[:, _IOU50_INDEX],
        ap[:, _IOU75_INDEX],
        *map(_compute_ap_table, matches_by_area),
        *map(_compute_recall_table, [*matches_by_limit, matches, *matches_by_area]),
    ]
    scores: dict[str, Any] = dict(zip(METRIC_NAMES, map(_average_defined, tables), strict=True))
    scores["per_class"] = {
        name: _average_defined(ap[index]) for index, name in enumerate(ground_truth.classes.names)
    }
    return Evaluation(scores, matches, ground_truth, detections)


def compute_ap_and_ap50(ground_truth: Records, detections: Sequence[Detections]) -> tuple[float, float]:
    """Return only mAP50-95 and mAP50, which is faster. Both are 0 if every ground-truth box is ignored."""
    ap = _compute_ap_table(_DatasetMatcher(ground_truth, detections).match())
    return _average_defined(ap) or 0.0, _average_defined(ap[:, _IOU50_INDEX]) or 0.0


def compute_pooled_ap(ground_truth: Records, detections: Sequence[Detections]) -> float:
    """Return AP50-95 with the detections of all classes in one ranking, in which objects count equally."""
    matches = evaluate_detections(ground_truth, detections).matches
    scores = np.concatenate([class_matches.scores for class_matches in matches])
    order = np.argsort(-scores, kind="stable")
    pooled = ClassMatches(
        np.concatenate([class_matches.image_indices for class_matches in matches])[order],
        scores[order],
        np.hstack([class_matches.true_positives for class_matches in matches])[:, order],
        np.hstack([class_matches.false_positives for class_matches in matches])[:, order],
        np.sum([class_matches.ground_truth_counts for class_matches in matches], 0),
    )
    return float(compute_class_ap(pooled).mean())


class _DatasetMatcher:
    """Applies COCO's area ranges and detection limits to the matcher, and groups its outcomes by class."""

    def __init__(self, ground_truth: Records, detections: Sequence[Detections]) -> None:
        if len(detections) != len(ground_truth):
            raise ValueError(f"Expected detections for {len(ground_truth)} images, got {len(detections)}.")
        self._ground_truth = ground_truth
        self._detections = rank_detections(ground_truth, detections)
        self._matcher = CocoMatcher(GroundTruthBoxes.from_records(ground_truth), self._detections)
        self._indices_by_class = group_by_class(ground_truth, self._detections)

    def match(
        self, area_range: Sequence[float] = _ALL_AREAS, max_detections: float = np.inf
    ) -> list[ClassMatches]:
        """Return each class's matches within `area_range`, for its `max_detections` best in each image."""
        ground_truth = self._ground_truth
        detections = self._detections
        min_area, max_area = area_range
        is_counted = (
            ground_truth.not_ignored & (ground_truth.areas >= min_area) & (ground_truth.areas <= max_area)
        )
        outcomes, _ = self._matcher.match(is_ignored=~is_counted, is_reusable=ground_truth.crowd)
        areas = (detections.boxes[:, 2:] - detections.boxes[:, :2]).prod(1)
        true_positives = outcomes == TRUE_POSITIVE
        false_positives = (outcomes == UNMATCHED) & (areas >= min_area) & (areas <= max_area)
        box_image_indices = ground_truth.image_indices[is_counted]
        box_labels = ground_truth.labels[is_counted]
        matches = []
        for label, class_indices in enumerate(self._indices_by_class, 1):
            indices = class_indices[detections.ranks[class_indices] < max_detections]
            matches.append(
                ClassMatches(
                    detections.image_indices[indices],
                    detections.scores[indices].astype(float),
                    true_positives[:, indices],
                    false_positives[:, indices],
                    np.bincount(box_image_indices[box_labels == label], minlength=len(ground_truth)),
                )
            )
        return matches


def group_by_class(ground_truth: Records, detections: RankedDetections) -> list[NDArray[np.int64]]:
    """Return the indices of each class's detections, in order of descending score."""
    # pycocotools breaks ties between scores by image id.
    id_keys = [(isinstance(image_id, str), image_id) for image_id in ground_truth.ids]
    id_ranks = np.argsort(sorted(range(len(id_keys)), key=id_keys.__getitem__))
    order = np.lexsort([id_ranks[detections.image_indices], -detections.scores, detections.labels])
    class_ends = np.searchsorted(detections.labels[order], np.arange(1, len(ground_truth.classes)), "right")
    return np.split(order, class_ends)


def rank_detections(ground_truth: Records, detections: Sequence[Detections]) -> RankedDetections:
    """Rank by descending score within each image and class, and apply the detection limit to each."""
    max_detections = get_max_detections(int(ground_truth.object_counts.max()))
    image_indices = np.repeat(np.arange(len(detections)), list(map(len, detections)))
    labels, boxes, scores = (
        np.concatenate([getattr(image_detections, name) for image_detections in detections])
        for name in ("labels", "boxes", "scores")
    )
    order = np.lexsort([-scores, labels, image_indices])
    group_ids = (image_indices * (1 + labels.max(initial=0)) + labels)[order]
    ranks = np.arange(len(order)) - np.searchsorted(group_ids, group_ids)
    keep_mask = ranks < max_detections
    keep = order[keep_mask]
    return RankedDetections(image_indices[keep], labels[keep], boxes[keep], scores[keep], ranks[keep_mask])


def _compute_ap_table(matches: list[ClassMatches]) -> NDArray[np.float64]:
    """Return the (classes, IoU thresholds) AP, which is NaN for a class without ground truth."""
    return np.array([compute_class_ap(class_matches) for class_matches in matches])


def _compute_recall_table(matches: list[ClassMatches]) -> NDArray[np.float64]:
    """Return the (classes with ground truth, IoU thresholds) recall."""
    return np.array(
        [
            class_matches.true_positives.sum(1) / class_matches.ground_truth_counts.sum()
            for class_matches in matches
            if class_matches.ground_truth_counts.any()
        ]
    )


def _average_defined(values: NDArray[np.float64]) -> float | None:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if defined.size else None
