"""Monitors a run's pseudo-labels and reports diagnostics. Only `target_precision` affects training."""

import logging
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from pydantic import BaseModel

from semidet.config.train_config import TrainConfig
from semidet.data import TrainingData
from semidet.data.summary import DataSummary
from semidet.data.tiles import Tiler
from semidet.engine.distributed import DistributedContext
from semidet.evaluation import Diagnostic, Look, check_counts, check_looks, threshold_for_precision
from semidet.experiments.monitoring.evaluation_subset import EvaluationSubset
from semidet.experiments.monitoring.schedule import (
    EvaluationSchedule,
    build_evaluation_schedule,
    pop_due_events,
)
from semidet.experiments.monitoring.teacher_evaluator import TeacherEvaluator
from semidet.experiments.monitoring.tensorboard_writer import TensorBoardWriter
from semidet.experiments.reserved_splits import ReservedSplits
from semidet.report import save_report_data
from semidet.semisup import TeacherStudent
from semidet.utils.device import DeviceConfig
from semidet.utils.events import log_event

logger = logging.getLogger("semidet")

# Pseudo-box counts are checked over a window with at least this many expected boxes and this much of the run.
MIN_WINDOW_BOXES = 200
MIN_WINDOW_FRACTION = 0.05
# The threshold before the first calibration, and while no threshold reaches `target_precision`.
REJECT_ALL_THRESHOLD = 1.0


class _PseudoLabelTotals(BaseModel):
    """The cumulative counts of `PseudoLabelStats` at one point of the run."""

    progress: float = 0
    frames: int = 0
    candidates: int = 0
    accepted: list[int] = []


class _MonitorState(BaseModel):
    """The monitor's whole state. Checkpoints and the report data store these field names."""

    plan: EvaluationSchedule | None = None  # None during burn-in
    threshold: float = REJECT_ALL_THRESHOLD
    looks: list[dict[str, Any]] = []  # the results of `TeacherEvaluator.evaluate`
    pictures: dict[str, list[dict[str, Any]]] = {}  # the results of `TeacherEvaluator.render_samples`
    conditions: list[dict[str, Any]] = []  # the diagnostics that were reported
    at_record: _PseudoLabelTotals = _PseudoLabelTotals()  # at the last metrics record
    at_window: _PseudoLabelTotals = _PseudoLabelTotals()  # at the start of the current window
    at_last_window: _PseudoLabelTotals = _PseudoLabelTotals()  # at the start of the previous window


class Monitor:
    """Adds pseudo-label metrics and diagnostics to metrics records, and calibrates `target_precision`.

    Without an `output_directory`, as on every rank except 0, it only calibrates. It measures on the tiles of
    `tiler`, as the teacher labels them.
    """

    def __init__(
        self,
        config: TrainConfig,
        model: TeacherStudent,
        data: TrainingData,
        reserved: ReservedSplits,
        tiler: Tiler,
        device_config: DeviceConfig,
        distributed: DistributedContext,
        output_directory: Path | None,
    ) -> None:
        self.model = model
        self._config = config
        self._data = replace(
            data,
            labeled=tiler.cut_grid(data.labeled),
            val=data.val and tiler.cut_grid(data.val),
            unlabeled=tiler.cut_grid(data.unlabeled),
        )
        self._distributed = distributed
        self._output_directory = output_directory
        self._state = _MonitorState()
        self._labeled_box_counts = self._data.labeled.count_boxes_by_class(exclude_ignored=True)
        pool_sample = reserved.pool_sample and tiler.cut_grid(reserved.pool_sample)
        self._evaluator = TeacherEvaluator(model, self._data, pool_sample, device_config)
        self._tensorboard = TensorBoardWriter(output_directory / "tensorboard") if output_directory else None
        calibration = reserved.calibration and tiler.cut_grid(reserved.calibration)
        self._calibration_subset = (
            EvaluationSubset(calibration, len(calibration), model, device_config) if calibration else None
        )
        self._apply_threshold()
        if output_directory:
            save_report_data(output_directory, "data", DataSummary(data) | {"notes": data.format_notes()})

    def is_due(self, progress: float) -> bool:
        """Return whether `extend_record` must be called now, whatever the log interval. All ranks agree."""
        return self._state.plan.is_due(progress) if self._state.plan else self.model.is_teaching

    def extend_record(self, record: dict[str, Any]) -> dict[str, Any]:
        """Return a copy of a metrics.jsonl record with pseudo-label metrics, after any due evaluation."""
        record = dict(record)
        progress = record["progress"]
        if self._state.plan is None and self.model.is_teaching:
            self._start_schedule(record["step"], progress)
        schedule = self._state.plan
        if schedule and pop_due_events(schedule.calibrations, progress):
            self._calibrate_threshold()
        image_count = schedule.images if schedule and pop_due_events(schedule.looks, progress) else 0
        if self._tensorboard:
            record |= self._compute_count_metrics(record)
            if image_count:
                record |= self._evaluate_teacher(record, image_count)
            if image_count or "conditions" in record:
                self._save_report_data()
            self._tensorboard.write(record)
        return record

    def state_dict(self) -> dict[str, str]:
        return {"json": self._state.model_dump_json()}

    def load_state_dict(self, state: dict[str, str]) -> None:
        self._state = _MonitorState.model_validate_json(state["json"])
        self._apply_threshold()
        self._save_report_data()

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()

    def _start_schedule(self, step: int, progress: float) -> None:
        pixels_per_image = self.model.views.min_size * self.model.views.max_size
        calibration_count = len(self._calibration_subset.records) if self._calibration_subset else 0
        self._state.plan = build_evaluation_schedule(
            self._config, step, progress, pixels_per_image, calibration_count
        )
        self._state.at_window = _PseudoLabelTotals(progress=progress)

    def _calibrate_threshold(self) -> None:
        subset = self._calibration_subset
        target_precision = self._config.target_precision
        assert subset and target_precision
        quality = subset.compute_quality(subset.predict_pseudo_labels())
        # The ranks' teachers are equal, but their crop classifiers have seen different images.
        threshold = self._distributed.all_gather(threshold_for_precision(quality, target_precision))[0]
        if threshold is None:
            log_event(
                f"No threshold reaches target_precision={target_precision:g} yet, so no pseudo-box is "
                "accepted."
            )
        self._state.threshold = REJECT_ALL_THRESHOLD if threshold is None else threshold
        self._apply_threshold()

    def _apply_threshold(self) -> None:
        if self._calibration_subset:
            self.model.labeler.threshold = self._state.threshold

    def _compute_count_metrics(self, record: dict[str, Any]) -> dict[str, Any]:
        """Return the pseudo-box rates since the last record, and per-class metrics if a window ends."""
        stats = self.model.pseudo_label_stats()
        current = _PseudoLabelTotals(progress=record["progress"], **vars(stats))
        previous = self._state.at_record
        self._state.at_record = current
        if not current.frames:
            return {}
        metrics: dict[str, Any] = {"mean_threshold": fmean(stats.thresholds)}
        if current.frames > previous.frames:  # the teacher does not label images in every step
            box_count = sum(current.accepted) - sum(previous.accepted)
            metrics["pseudo_boxes_per_image"] = box_count / (current.frames - previous.frames)
            if current.candidates > previous.candidates:  # the fraction is undefined without candidates
                metrics["accepted_fraction"] = box_count / (current.candidates - previous.candidates)
        return metrics | self._check_window(current, stats.thresholds, record)

    def _check_window(
        self, current: _PseudoLabelTotals, thresholds: list[float], record: dict[str, Any]
    ) -> dict[str, Any]:
        """If the window is full or the run ends, check its pseudo-box counts and return per-class metrics."""
        state = self._state
        class_names = list(self._labeled_box_counts)
        labeled_counts = list(self._labeled_box_counts.values())
        labeled_image_count = len(self._data.labeled)
        expected_boxes = (current.frames - state.at_window.frames) * sum(labeled_counts) / labeled_image_count
        window_fraction = current.progress - state.at_window.progress
        is_full = expected_boxes >= MIN_WINDOW_BOXES and window_fraction >= MIN_WINDOW_FRACTION
        if not is_full and current.progress < 1:
            return {}
        # The supervised fine-tuning phase has no unlabeled images, and the report shows the last window.
        # So an incomplete last window is merged with the previous one.
        start = state.at_window if is_full else state.at_last_window
        state.at_last_window = start
        state.at_window = current
        accepted_counts = np.subtract(current.accepted, start.accepted or 0).tolist()
        diagnostics = check_counts(
            accepted_counts, current.frames - start.frames, labeled_counts, labeled_image_count, class_names
        )
        self._report_diagnostics(diagnostics, record)
        per_class_metrics = {
            "thresholds": thresholds,
            "class_shares": np.divide(accepted_counts, max(1, sum(accepted_counts))).tolist(),
            "labeled_shares": np.divide(labeled_counts, sum(labeled_counts)).tolist(),
        }
        return {
            key: dict(zip(class_names, np.round(values, 4).tolist(), strict=True))
            for key, values in per_class_metrics.items()
        }

    def _evaluate_teacher(self, record: dict[str, Any], image_count: int) -> dict[str, Any]:
        evaluations = self._state.looks
        is_first = not evaluations
        loss = sum(value for key, value in record.items() if key.startswith("loss"))
        result = self._evaluator.evaluate(image_count, loss, is_first)
        evaluations.append(result | {"step": record["step"]})
        if "look" in result:
            history = [Look(**evaluation["look"]) for evaluation in evaluations if "look" in evaluation]
            diagnostics = [
                diagnostic for diagnostic in check_looks(history) if self._is_applicable(diagnostic)
            ]
            self._report_diagnostics(diagnostics, record)
        if len(self._data.unlabeled):
            self._state.pictures["early" if is_first else "late"] = self._evaluator.render_samples()
        return result["metrics"]

    def _is_applicable(self, diagnostic: Diagnostic) -> bool:
        """Held-out images have no stored labels, so their pseudo-labels are the EMA teacher's alone."""
        if self.model.stored_labels:
            return diagnostic.name not in ("weak teacher", "confirmation bias")
        return diagnostic.name != "confirmation bias" or self._state.at_record.frames > 0

    def _report_diagnostics(self, diagnostics: list[Diagnostic], record: dict[str, Any]) -> None:
        """Log each diagnostic on its first occurrence, and add its name to `record`."""
        for diagnostic in diagnostics:
            if all(diagnostic.name != reported["name"] for reported in self._state.conditions):
                logger.warning("At step %d. %s", record["step"], diagnostic)
                self._state.conditions.append(
                    vars(diagnostic) | {"advice": diagnostic.advice, "step": record["step"]}
                )
                record.setdefault("conditions", []).append(diagnostic.name)

    def _save_report_data(self) -> None:
        if self._output_directory:
            save_report_data(self._output_directory, "teaching", self._state.model_dump())
