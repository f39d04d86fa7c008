"""One evaluation of the teacher: its mAP and pseudo-label quality on held-out images, and sample images."""

from dataclasses import asdict, replace
from itertools import compress
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from semidet.augment import transform_boxes
from semidet.data import Records, TrainingData
from semidet.evaluation import Look, PseudoLabelQuality, precision_coverage, reliability
from semidet.experiments.monitoring.evaluation_subset import EvaluationSubset
from semidet.inference.predictor import ArrayDict
from semidet.report import encode_annotated_image
from semidet.semisup import TeacherStudent
from semidet.structures.records import Record
from semidet.utils.device import DeviceConfig

NUM_RENDERED_IMAGES = 4
MAX_CURVE_POINTS = 60


class TeacherEvaluator:
    """Evaluates `model` on fixed subsets of `data.val` and of `pool_sample`.

    `pool_sample` is a labeled sample of the unlabeled images, or None.
    """

    def __init__(
        self,
        model: TeacherStudent,
        data: TrainingData,
        pool_sample: Records | None,
        device_config: DeviceConfig,
    ) -> None:
        self._model = model
        self._unlabeled = data.unlabeled
        self._class_names = data.labeled.classes.names
        self._device_config = device_config
        # Both are keyed by the prefix of their metrics.
        self._ground_truth = {"pseudo": data.val, "pool": pool_sample}
        self._subsets: dict[str, EvaluationSubset] = {}

    def evaluate(self, max_images: int, loss: float, is_first: bool) -> dict[str, Any]:
        """Evaluate the teacher, the student and the pseudo-labels.

        Args:
            max_images: The size of each subset.
            loss: The current supervised loss, for the diagnostics.
            is_first: Whether this is the run's first evaluation, which also scores unlabeled images.

        Returns:
            JSON with "metrics". With ground truth it has "images", and with unlabeled images also "look"
            (the input of `check_looks`) and "curves".
        """
        self._subsets = self._subsets or self._build_labeled_subsets(max_images)
        if not self._subsets:
            return {"metrics": {}}
        held_out = next(iter(self._subsets.values()))
        teacher_ap, teacher_ap50 = held_out.evaluate_detector(self._model.teacher)
        student_ap, _ = held_out.evaluate_detector(self._model.student)
        metrics: dict[str, float | None] = {"teacher_ap": teacher_ap, "student_ap": student_ap}
        result = {"metrics": metrics, "images": len(held_out.records)}
        if not len(self._unlabeled):
            return result

        top_scores: dict[EvaluationSubset, list[float]] = {}
        # `pool_sample` is last, so its `quality` is reported: it best represents the training pseudo-labels.
        for prefix, subset in self._subsets.items():
            pseudo_labels = subset.predict_pseudo_labels()
            quality = subset.compute_quality(pseudo_labels)
            top_scores[subset] = _get_top_scores(pseudo_labels)
            metrics |= {f"{prefix}_precision": quality.precision, f"{prefix}_recall": quality.recall}
        unlabeled_subset = self._build_subset(self._unlabeled, max_images if is_first else 0)
        unlabeled_scores = _get_top_scores(unlabeled_subset.predict_pseudo_labels())
        if self._model.fixed_teacher and is_first:
            # The EMA teacher has barely been trained, and the pseudo-labels do not come from it.
            _, teacher_ap50 = held_out.evaluate_pseudo_labels()
        look = Look(
            teacher_ap,
            teacher_ap50,
            int(held_out.records.not_ignored.sum()),
            quality.accepted,
            quality.precision,
            loss,
            top_scores[held_out],
            unlabeled_scores,
        )
        return result | {"look": asdict(look), "curves": compute_calibration_curves(quality)}

    def render_samples(self) -> list[dict[str, Any]]:
        """Draw the current pseudo-labels on the same unlabeled images and strong views in every call."""
        subset = self._build_subset(self._unlabeled, NUM_RENDERED_IMAGES)
        # The boxes are drawn on the resized images, so those count as the originals.
        images = [replace(image, original_size=image.image.shape[1::-1]) for image in subset.images]
        samples = []
        for index, pseudo_labels in enumerate(subset.predict_pseudo_labels(images)):
            image = images[index].image
            boxes = pseudo_labels["boxes"]
            strong_view = self._model.views.pair(image, np.random.default_rng(index)).strong
            strong_boxes, keep_mask = transform_boxes(
                torch.from_numpy(boxes),
                strong_view.matrix.float(),
                torch.tensor(strong_view.image.shape[:0:-1]),
            )
            captions = [
                ("trusted" if is_accepted else "unsure", self._class_names[label - 1], float(score))
                for is_accepted, label, score in zip(
                    pseudo_labels["trusted"], pseudo_labels["labels"], pseudo_labels["scores"], strict=True
                )
            ]
            samples.append(
                {
                    "name": _get_display_name(subset.records[index]),
                    "weak": encode_annotated_image(image, boxes, captions),
                    "strong": encode_annotated_image(
                        strong_view.image.permute(1, 2, 0).numpy(),
                        strong_boxes[keep_mask].numpy(),
                        list(compress(captions, keep_mask.tolist())),
                    ),
                }
            )
        return samples

    def _build_subset(self, records: Records, max_images: int) -> EvaluationSubset:
        return EvaluationSubset(records, max_images, self._model, self._device_config)

    def _build_labeled_subsets(self, max_images: int) -> dict[str, EvaluationSubset]:
        """Return the subsets that contain at least one ground-truth box."""
        subsets = {
            prefix: self._build_subset(records, max_images)
            for prefix, records in self._ground_truth.items()
            if records
        }
        return {prefix: subset for prefix, subset in subsets.items() if subset.records.not_ignored.any()}


def compute_calibration_curves(quality: PseudoLabelQuality) -> dict[str, Any]:
    """Return the reliability diagram, and the precision-recall curve subsampled to `MAX_CURVE_POINTS`."""
    curve = precision_coverage(quality)
    # Sample evenly by arc length. By rank, the many low-score false positives would take all the points.
    arc_lengths = np.abs(np.diff([curve["precision"], curve["coverage"]])).sum(0).cumsum()
    arc_lengths = np.append(0, arc_lengths)[: len(curve["precision"])]
    positions = np.linspace(0, arc_lengths[-1], MAX_CURVE_POINTS) if len(arc_lengths) else arc_lengths
    keep_indices = np.unique(np.searchsorted(arc_lengths, positions))
    subsampled = {key: values[keep_indices].round(4).tolist() for key, values in curve.items()}
    return {"reliability": reliability(quality)} | subsampled


def _get_display_name(record: Record) -> str:
    """Name a video frame by its video and timestamp, because its cache file's name means nothing."""
    name = PurePath(record.sequence or record.path).name
    return f"{name} at {record.time:.1f} s" if record.sequence else name


def _get_top_scores(pseudo_labels: list[ArrayDict]) -> list[float]:
    return [round(float(output["scores"].max(initial=0)), 4) for output in pseudo_labels]
