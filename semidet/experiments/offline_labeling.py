"""The offline labeling stage of a run, between burn-in and semi-supervised training."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from semidet.config.build_foundation_models import build_foundation_models
from semidet.data import Records
from semidet.data.loader import TrainLoader
from semidet.engine.budget import Budget
from semidet.engine.run_directory import PSEUDO_LABEL_DIRECTORY
from semidet.engine.trainer import Trainer
from semidet.errors import UserError
from semidet.experiments.monitoring.labeler_evidence import save_labeler_evidence
from semidet.experiments.run_context import RunContext
from semidet.inference.predictor import Predictor
from semidet.teachers.offline.calibration_split import cut_labeler_tiles, select_calibration_images
from semidet.teachers.offline.foundation_models import FoundationModels
from semidet.teachers.offline.image_selection import select_training_images
from semidet.teachers.offline.labeler import OfflineLabeler
from semidet.teachers.offline.part_selection import (
    PartResult,
    PartSelector,
    can_filter_images,
    format_part_results,
)
from semidet.teachers.offline.unlabeled_pass import LabeledImages, label_in_order, order_by_diversity
from semidet.teachers.store import PseudoLabelStore
from semidet.teachers.store_attachment import attach_store
from semidet.teachers.store_index import write_store_index
from semidet.utils.events import log_event
from semidet.utils.signals import raise_for_signal
from semidet.utils.text import format_count

logger = logging.getLogger("semidet")

# The labeler's part of a time budget. If that is under `MIN_SECONDS`, selecting its parts would use it up.
TIME_FRACTION = 0.25
MIN_SECONDS = 40.0
# In an arm that trains on fewer images, the steps that labeling displaces are worth more than its labels.
MIN_TRAINING_IMAGES = 6000
MAX_REMAINING_TIME_FRACTION = 0.5  # of the time that burn-in leaves
# No further part is tried after this fraction of the labeler's time, which leaves the rest for labeling.
SELECTION_TIME_FRACTION = 1 / 3
MAX_IMAGES = 50_000
MAX_BOXES = 500_000  # each holds a 2 kB embedding until the pass ends

Status = Literal["disabled", "unavailable", "too_few_labels", "too_little_time", "pending", "no_gain", "used"]
SKIP_REASONS: dict[Status, str] = {
    "unavailable": "none of its models could be loaded",
    "too_few_labels": "too few labeled images can be held out of burn-in to measure it",
    "too_little_time": f"it needs an arm of at least {MIN_SECONDS / TIME_FRACTION:.0f} s that can train on "
    f"{MIN_TRAINING_IMAGES:,} images",
}


@dataclass
class LabelingState:
    """What a checkpoint stores. The indices are those of the run's labeled and unlabeled records."""

    status: Status = "disabled"
    burn_in_indices: list[int] = field(default_factory=list)  # the images outside the calibration split
    available_models: list[str] = field(default_factory=list)  # on every rank, when the run began
    stored_indices: list[int] = field(default_factory=list)  # the images in the store, in its order
    sampled_indices: list[int] = field(default_factory=list)  # the images that the student draws from
    summary: dict[str, Any] = field(default_factory=dict)


class OfflineLabeling:
    """Holds out calibration images during burn-in, and then fills the store. Every rank has one."""

    def __init__(self, context: RunContext, trainer: Trainer, loader: TrainLoader) -> None:
        self.state = LabelingState()
        self._context = context
        self._trainer = trainer
        self._loader = loader
        self._unlabeled = context.sequenced_records.unlabeled
        self._store_directory = context.output_directory / PSEUDO_LABEL_DIRECTORY
        self._planning_seconds = 0.0

    @property
    def is_pending(self) -> bool:
        """Whether the labeler is planned and has not run yet."""
        return self.state.status == "pending"

    @property
    def model_names(self) -> list[str]:
        """The pretrained models whose outputs the student trains on."""
        return self.state.summary["models"] if self.state.status == "used" else []

    @property
    def max_unlabeled_fraction(self) -> float:
        """The fraction of a batch at which unlabeled and labeled images repeat equally often."""
        if self.state.status not in ("used", "no_gain"):
            return 1.0
        sampled_count = len(self.state.sampled_indices)
        return sampled_count / (sampled_count + len(self._context.data.labeled))

    def start(self, budget: Budget) -> None:
        """Decide whether the labeler will run, before the first step of a new run."""
        if self._context.config.offline_labeler == "none" or not self._context.has_unlabeled:
            return
        start_time = time.monotonic()
        self.state = self._plan(budget)
        self._planning_seconds = max(self._trainer.distributed.all_gather(time.monotonic() - start_time))
        self._apply_plan(budget)

    def run(self, budget: Budget, draw_count: float) -> None:
        """Select the labeler's parts and label the unlabeled images. Requires `is_pending`.

        Args:
            draw_count: The number of distinct unlabeled images that the rest of the run could use.

        Raises:
            UserError: If a model that was available when the run began cannot be downloaded now.
        """
        if budget.seconds and budget.image_count < MIN_TRAINING_IMAGES * budget.progress:
            self.state = LabelingState("too_little_time")
            vars(self).pop("_models", None)  # frees their memory; a resumed run has not loaded them
            self._apply_plan(budget)
            return
        start_time = time.monotonic()
        arm_seconds = budget.seconds or math.inf
        max_seconds = min(
            TIME_FRACTION * arm_seconds, MAX_REMAINING_TIME_FRACTION * (arm_seconds - budget.elapsed_seconds)
        )
        distributed = self._trainer.distributed

        def should_stop(time_fraction: float = 1.0) -> bool:
            is_late = time.monotonic() - start_time > time_fraction * max_seconds
            return is_late or bool(self._trainer.deferred_signals.signal_number)

        labeler, results, summary = self._select_parts(partial(should_stop, SELECTION_TIME_FRACTION))
        can_filter = distributed.all_gather(can_filter_images(results))[0]
        order = order_by_diversity(self._unlabeled)
        max_image_count = MAX_IMAGES if can_filter or labeler.model_names else 0
        batches = label_in_order(
            labeler,
            self._unlabeled,
            order[:max_image_count][distributed.rank :: distributed.world_size],
            draw_count / distributed.world_size,
            should_stop,
            MAX_BOXES / distributed.world_size,
        )
        self._raise_if_signaled()

        batches = [batch for rank_batches in distributed.gather_on_main(batches) for batch in rank_batches]
        if distributed.is_main_process:
            self._write_store(labeler, batches, order, draw_count)
            if not can_filter:
                self.state.sampled_indices = sorted(order.tolist())
            self.state.summary = summary | self.state.summary | {"seconds": time.monotonic() - start_time}
            log_event(_format_outcome(self.state, self._unlabeled))
        self.state = distributed.all_gather(self.state)[0]
        self._attach_store()
        self.configure_loader()
        # This includes the checkpoint after burn-in.
        uncharged_seconds = max(distributed.all_gather(self._trainer.uncharged_seconds))
        budget.record_setup(self._planning_seconds + uncharged_seconds)
        self._trainer.reset_clock()

    def configure_loader(self) -> None:
        """Restrict the loader to the images of the current stage."""
        indices = self._context.get_sample_indices(self.state.burn_in_indices) if self.is_pending else None
        self._loader.set_subsets(indices, self.state.sampled_indices or None)

    def get_summary(self) -> dict[str, Any]:
        """Return the entry of `summary.json`."""
        summary = {"status": self.state.status} | self.state.summary
        if reason := SKIP_REASONS.get(self.state.status):
            summary["reason"] = reason
        elif self.state.summary:
            summary["sampled_images"] = len(self.state.sampled_indices)
        return summary

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = LabelingState(**state)
        self._attach_store()
        self.configure_loader()

    def _apply_plan(self, budget: Budget) -> None:
        if reason := SKIP_REASONS.get(self.state.status):
            log_event(f"The offline labeler is skipped, because {reason}. The EMA teacher labels alone.")
            budget.record_setup(self._planning_seconds)
        self.configure_loader()

    def _plan(self, budget: Budget) -> LabelingState:
        if TIME_FRACTION * (budget.seconds or math.inf) < MIN_SECONDS:
            return LabelingState("too_little_time")
        is_calibration = select_calibration_images(
            self._context.data.labeled, self._context.get_lineage().inherited
        )
        if not is_calibration.any():
            return LabelingState("too_few_labels")
        names_by_rank = self._trainer.distributed.all_gather(set(self._models.available_names))
        if not (available_models := sorted(set.intersection(*names_by_rank))):
            return LabelingState("unavailable")
        return LabelingState("pending", np.flatnonzero(~is_calibration).tolist(), available_models)

    @cached_property
    def _models(self) -> FoundationModels:
        config = self._context.config
        return build_foundation_models(config.weights, config.second_opinion, self._trainer.device_config)

    def _pop_planned_models(self) -> FoundationModels:
        """Return the models that the run began with, whatever is available after a resume."""
        models = self._models.select(self.state.available_models)
        del self._models  # so that their memory is freed when labeling ends
        is_complete = len(models.available_names) == len(self.state.available_models)
        if not all(self._trainer.distributed.all_gather(is_complete)):
            raise UserError(
                "A model of the offline labeler that the run began with cannot be downloaded now. Restore "
                "the network or the Hugging Face cache, then run again with `resume=True`."
            )
        return models

    def _raise_if_signaled(self) -> None:
        """Stop every rank if any has received a signal. The checkpoint after burn-in is still current."""
        signal_numbers = self._trainer.distributed.all_gather(self._trainer.deferred_signals.signal_number)
        if signal_number := max(signal_numbers):
            logger.info("Stopped during offline labeling. Run again with `resume=True` to continue.")
            raise_for_signal(signal_number)

    def _select_parts(
        self, should_stop: Callable[[], bool]
    ) -> tuple[OfflineLabeler, list[PartResult], dict[str, Any]]:
        models = self._pop_planned_models()
        labeled = self._context.data.labeled
        model = self._trainer.model
        predictor = Predictor(
            model.teacher, labeled.classes, model.views.get_resized_size, self._trainer.device_config
        )
        train = labeled.select(self.state.burn_in_indices)
        calibration = labeled.select(np.delete(np.arange(len(labeled)), self.state.burn_in_indices))
        train, calibration = cut_labeler_tiles(self._context.tiler, train, calibration)
        selector = PartSelector(predictor, models, train, calibration, bool(self._context.config.turn))
        # Every rank must select the same parts, so all follow the main rank's clock and decisions.
        labeler, results = selector.select_parts(
            lambda decision: self._trainer.distributed.all_gather(decision)[0], should_stop
        )
        self._raise_if_signaled()
        if self._trainer.distributed.is_main_process:
            log_event(format_part_results(results, len(calibration)))
            save_labeler_evidence(self._context.output_directory, results, calibration)
        parts = [{"name": result.name, "status": result.status, "AP": result.ap} for result in results]
        summary = {"calibration_images": len(calibration), "parts": parts, "models": labeler.model_names}
        return labeler, results, summary

    def _write_store(
        self, labeler: OfflineLabeler, batches: list[LabeledImages], order: np.ndarray, draw_count: float
    ) -> None:
        """Write the boxes, and select the images that the student samples."""
        if not batches:
            self.state = LabelingState(
                "no_gain",
                sampled_indices=sorted(order[: int(min(len(order), draw_count))].tolist()),
                summary={"labeled_images": 0, "images_with_objects": 0},
            )
            return
        labeled = LabeledImages.concatenate(batches)
        records = self._unlabeled.select(labeled.record_indices)
        labeled = labeled._replace(
            boxes=labeler.adapt_to_unlabeled(labeled.boxes, records, self._context.sequenced_records.labeled)
        )
        PseudoLabelStore.write(
            self._store_directory,
            records.paths,
            (boxes.to_pseudo_boxes() for boxes in labeled.boxes.split_by_image(len(records))),
            len(labeler.predictor.classes),
        )
        if labeler.model_names:  # for `suggest`, to which the burn-in detector's boxes alone add nothing
            write_store_index(self._store_directory, records, labeler.predictor.classes)
        self.state = LabelingState(
            "used" if labeler.model_names else "no_gain",
            stored_indices=labeled.record_indices.tolist(),
            sampled_indices=select_training_images(labeled, order, draw_count).tolist(),
            summary={
                "labeled_images": len(records),
                "images_with_objects": len(labeled.get_indices_with_objects()),
            },
        )

    def _attach_store(self) -> None:
        if self.state.status != "used":
            return
        records = self._unlabeled.select(self.state.stored_indices)
        store = PseudoLabelStore.open(
            self._store_directory, records.paths, len(self._context.data.labeled.classes)
        )
        if store is None:
            raise UserError(
                f"The offline labeler's output in {self._store_directory} is missing or truncated. "
                "Restore that directory, or train in a new output directory."
            )
        sampled = self._unlabeled.select(
            np.intersect1d(self.state.stored_indices, self.state.sampled_indices)
        )
        self._loader.set_object_bank(attach_store(self._trainer.model, store, records, sampled))


def _format_outcome(state: LabelingState, unlabeled: Records) -> str:
    summary = state.summary
    noun = "unlabeled tile" if unlabeled.is_tiled else "unlabeled image"
    return (
        f"The offline labeler processed {summary['labeled_images']:,} of "
        f"{format_count(len(unlabeled), noun)} in {summary['seconds']:.0f} s. "
        f"It found objects in {summary['images_with_objects']:,}, "
        f"and training samples from {len(state.sampled_indices):,}."
    )
