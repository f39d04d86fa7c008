"""Greedy forward selection of the labeler's parts, by their AP on the calibration images."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from semidet.data import Records
from semidet.evaluation.coco import compute_ap_and_ap50, compute_pooled_ap
from semidet.inference.predictor import Predictor
from semidet.structures.detections import Detections
from semidet.teachers.offline.crop_scorer import CropScorer
from semidet.teachers.offline.foundation_models import FoundationModels
from semidet.teachers.offline.labeler import OfflineLabeler
from semidet.teachers.offline.nested_boxes import has_nested_objects
from semidet.teachers.offline.proposals import Proposals, propose_with_detector
from semidet.utils.text import format_count

PartName = Literal["detector", "crop_classifier", "coco_proposals", "box_refinement"]
PartStatus = Literal["used", "no_gain", "unavailable", "timeout"]

PART_TITLES: dict[PartName, str] = {
    "detector": "burn-in detector",
    "crop_classifier": "DINOv2 crop classifier",
    "coco_proposals": "COCO proposals",
    "box_refinement": "SAM box refinement",
}
STATUS_TITLES: dict[PartStatus, str] = {
    "used": "used",
    "no_gain": "not used",
    "unavailable": "not available",
    "timeout": "not tried, for lack of time",
}
# The AP that a part must add. It grows with the part's cost, which a time budget takes from training.
MIN_AP_GAINS: dict[PartName, float] = {
    "crop_classifier": 0.002,
    "box_refinement": 0.005,
    "coco_proposals": 0.01,
}
# The pooled AP hides a gain on rare classes, so this gain in the noisier mAP also keeps the crop classifier.
MIN_CLASSIFIER_MAP_GAIN = 0.01
# A labeler with a lower AP on the calibration images cannot tell which images hold no object.
MIN_AP_FOR_FILTERING = 0.02
MAX_HARD_NEGATIVE_IMAGES = 40
MAX_PROPOSALS = 100


@dataclass(frozen=True)
class PartResult:
    """The labeler's quality on the calibration images with one part added to those selected before it."""

    name: PartName
    status: PartStatus
    ap: float | None = None  # with all classes ranked together, which is steadier than mAP on a few images
    detections: Sequence[Detections] = ()
    map_gain: float | None = None  # set if the part is used for this gain in mAP, and not for `ap`


class PartSelector:
    """Builds labelers from subsets of the parts, and measures them on the calibration images.

    Args:
        predictor: The burn-in detector, which has trained on `train` and not on `calibration`.
        use_rot90: Whether the objects have no canonical orientation.
    """

    def __init__(
        self,
        predictor: Predictor,
        models: FoundationModels,
        train: Records,
        calibration: Records,
        use_rot90: bool,
    ) -> None:
        self._predictor = predictor
        self._models = models
        self._train = train
        self._calibration = calibration
        self._use_rot90 = use_rot90
        self._max_proposals = min(MAX_PROPOSALS, 3 + 2 * int(np.percentile(train.object_counts, 95)))
        self._has_nested_objects = has_nested_objects(train)
        examples = train.select(np.random.default_rng(0).permutation(len(train))[:MAX_HARD_NEGATIVE_IMAGES])
        self._train_examples = (propose_with_detector(predictor, examples, self._max_proposals), examples)
        self._calibration_proposals = propose_with_detector(predictor, calibration, self._max_proposals)

    def select_parts(
        self, broadcast: Callable[[bool], bool] = bool, should_stop: Callable[[], bool] = lambda: False
    ) -> tuple[OfflineLabeler, list[PartResult]]:
        """Add each part in turn, and keep it if it raises the AP by its entry in `MIN_AP_GAINS`.

        The crop classifier is also kept if it raises the mAP by `MIN_CLASSIFIER_MAP_GAIN`.

        Args:
            broadcast: Maps this process's decision to the one that all processes follow.
            should_stop: No further part is tried once it returns True.

        Returns:
            The labeler, refitted on all labels, and the result of each part.
        """
        selected_parts: set[PartName] = set()
        best_labeler, best_detections, best_ap = self.fit_labeler(selected_parts)
        results = [PartResult("detector", "used", best_ap, best_detections)]
        # In order of cost, so that the COCO detector runs only if it adds to the cheaper parts.
        models: dict[PartName, object] = {
            "crop_classifier": self._models.crop_encoder,
            "box_refinement": self._models.box_refiner,
            "coco_proposals": self._models.coco_proposer,
        }
        for name, model in models.items():
            if model is None or broadcast(should_stop()):
                results.append(PartResult(name, "unavailable" if model is None else "timeout"))
                continue
            labeler, detections, ap = self.fit_labeler(selected_parts | {name})
            has_ap_gain = ap >= best_ap + MIN_AP_GAINS[name]
            map_gain = None
            if name == "crop_classifier" and not has_ap_gain:
                map_gain = self._find_map_gain(best_detections, detections)
            is_gain = broadcast(has_ap_gain or map_gain is not None)
            results.append(PartResult(name, "used" if is_gain else "no_gain", ap, detections, map_gain))
            if is_gain:
                selected_parts.add(name)
                best_labeler = labeler
                best_detections = detections
                best_ap = ap
        return self.refit_labeler(best_labeler), results

    def fit_labeler(self, parts: Collection[PartName]) -> tuple[OfflineLabeler, list[Detections], float]:
        """Return the labeler with `parts`, its detections in the calibration images, and their pooled AP."""
        labeler = OfflineLabeler(
            self._predictor,
            self._max_proposals,
            coco_proposer=self._models.coco_proposer if "coco_proposals" in parts else None,
            box_refiner=self._models.box_refiner if "box_refinement" in parts else None,
            has_nested_objects=self._has_nested_objects,
        )
        # COCO proposals need the crop classifier, since the burn-in detector gives them no class.
        if "crop_classifier" in parts or labeler.coco_proposer:
            labeler = self._fit_crop_scorer(labeler, self._train, [self._train_examples])
        proposals = labeler.add_proposals(self._calibration_proposals)
        labeler = labeler.fit_weights(proposals, self._calibration)
        boxes = labeler.label_proposals(proposals, self._calibration)
        detections = boxes.to_detections(self._calibration, self._train.classes)
        return labeler, detections, compute_pooled_ap(self._calibration, detections)

    def refit_labeler(self, labeler: OfflineLabeler) -> OfflineLabeler:
        """Return `labeler` with its crop classifier fitted to the calibration images too."""
        if labeler.crop_scorer is None:
            return labeler
        examples = [self._train_examples, (self._calibration_proposals, self._calibration)]
        return self._fit_crop_scorer(labeler, Records.concatenate([self._train, self._calibration]), examples)

    def _find_map_gain(self, before: Sequence[Detections], after: Sequence[Detections]) -> float | None:
        """Return the gain in mAP on the calibration images, or None if under `MIN_CLASSIFIER_MAP_GAIN`."""
        map_before, map_after = (compute_ap_and_ap50(self._calibration, rows)[0] for rows in (before, after))
        gain = map_after - map_before
        return gain if gain >= MIN_CLASSIFIER_MAP_GAIN else None

    def _fit_crop_scorer(
        self, labeler: OfflineLabeler, labeled: Records, examples: Sequence[tuple[Proposals, Records]]
    ) -> OfflineLabeler:
        encoder = self._models.crop_encoder
        if encoder is None:
            return labeler
        examples = [(labeler.add_proposals(proposals), records) for proposals, records in examples]
        return replace(labeler, crop_scorer=CropScorer(encoder, labeled, examples, self._use_rot90))


def can_filter_images(results: Sequence[PartResult]) -> bool:
    """Return whether the labeler is accurate enough to omit the images in which it finds no object."""
    return max(result.ap or 0 for result in results if result.status == "used") >= MIN_AP_FOR_FILTERING


def format_part_status(result: PartResult) -> str:
    reason = "" if result.map_gain is None else f", for {100 * result.map_gain:.1f} more mAP"
    return STATUS_TITLES[result.status] + reason


def format_part_results(results: Sequence[PartResult], calibration_count: int) -> str:
    """Return one sentence with each part's AP in points, and whether it is used."""
    parts = [
        f"{PART_TITLES[result.name]}{'' if result.ap is None else f' {100 * result.ap:.1f}'} "
        f"({format_part_status(result)})"
        for result in results
    ]
    images = format_count(calibration_count, "calibration image")
    return f"The offline labeler's AP on {images}, adding each part in turn: {', '.join(parts)}."
