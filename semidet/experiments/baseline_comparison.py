"""The stages of a run: burn-in, semi-supervised training, and a supervised baseline from the same burn-in.

    burn-in --+-- labeled and unlabeled images    arm "semi"
              +-- labeled images only             arm "baseline"

Both arms use one trainer and one model in sequence. A run without unlabeled images has the one arm "labels".
"""

import copy
import logging
import math
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor

from semidet.data.lineage.lineage import Lineage
from semidet.data.loader import TrainLoader
from semidet.data.workers import get_num_workers
from semidet.deploy import MODEL_FILE, SavedModel, save_model
from semidet.engine.budget import Budget
from semidet.engine.checkpoint import make_corrupt_checkpoint_error
from semidet.engine.hooks import LRScheduler, PeriodicCheckpointer, StopOnSignal
from semidet.engine.metrics import MetricsRecorder, MetricsWriter
from semidet.engine.run_directory import METRICS_FILE
from semidet.engine.trainer import HookBase, TrainBatch, Trainer, move_to_cpu
from semidet.engine.unlabeled_usage import UnlabeledUsage
from semidet.errors import UserError
from semidet.experiments.checkpointer import RunCheckpointer
from semidet.experiments.monitor_hook import MonitorHook
from semidet.experiments.monitoring.monitor import Monitor
from semidet.experiments.offline_labeling import OfflineLabeling
from semidet.experiments.run_context import RunContext
from semidet.utils.events import EventLog, log_event
from semidet.utils.text import format_count

log = logging.getLogger("semidet")

LOG_INTERVAL_STEPS = 20
CHECKPOINT_INTERVAL_SECONDS = 120.0
# Without the offline labeler, the semi-supervised arm ends on labeled images only, since the EMA teacher's
# boxes are less precisely localized. With the labeler's boxes, such a phase gains nothing.
SUPERVISED_FINETUNE_FRACTION = 0.1

# The stage names are stored in checkpoints. All but `BURN_IN` also name an arm.
BURN_IN = "burn-in"
SEMI = "semi"
BASELINE = "baseline"
LABELS = "labels"
STAGE_TITLES = {BURN_IN: "Burn-in", SEMI: "Semi-supervised", BASELINE: "Labels only", LABELS: "Labels only"}

type TeacherWeights = dict[str, Tensor]


class BaselineComparison:
    """Trains the arms of one run. Every rank constructs one, calls `start` or `resume`, and then `train`.

    Attributes:
        teacher: The trainer's EMA teacher, as a model that can be saved.
        budgets: The budget of each arm. Both arms' budgets include the burn-in.
        progress_hooks: Run in every stage, after `metrics` has recorded the step.
    """

    def __init__(
        self,
        context: RunContext,
        trainer: Trainer,
        teacher: SavedModel,
        checkpointer: RunCheckpointer,
        event_log: EventLog,
    ) -> None:
        self.context = context
        self.trainer = trainer
        self.teacher = teacher
        self.stage = BURN_IN if context.has_unlabeled else LABELS
        self.budgets: dict[str, Budget] = {}
        self.progress_hooks: list[HookBase] = []
        self._checkpointer = checkpointer
        self._event_log = event_log
        self._burn_in_snapshot: dict[str, Any] = {}  # held until the baseline starts from it
        self._finished_teachers: dict[str, TeacherWeights] = {}

        config = context.config
        distributed = trainer.distributed
        output_directory = context.output_directory if distributed.is_main_process else None
        self.loader = _build_train_loader(context, trainer)
        self.monitor = Monitor(
            config,
            trainer.model,
            context.data,
            context.reserved,
            context.tiler,
            trainer.device_config,
            distributed,
            output_directory,
        )
        self.metrics = MetricsRecorder(context.start_time, LOG_INTERVAL_STEPS)
        self._metrics_writer = MetricsWriter(
            self.metrics, output_directory and output_directory / METRICS_FILE
        )
        self.offline_labeling = OfflineLabeling(context, trainer, self.loader)
        self._monitor_hook = MonitorHook(self.monitor, self.metrics)
        self._unlabeled_usage = UnlabeledUsage(
            self.loader, len(context.data.unlabeled), context.sequenced_records.unlabeled.source_indices
        )

    @property
    def arm(self) -> str:
        return SEMI if self.stage == BURN_IN else self.stage

    @property
    def _is_finetuning(self) -> bool:
        has_stored_labels = self.trainer.model.stored_labels is not None
        return not has_stored_labels and self.budgets[SEMI].progress > 1 - SUPERVISED_FINETUNE_FRACTION

    def start(self, budget: Budget) -> None:
        """Start a new run, with `budget` for its first arm."""
        self.budgets[self.arm] = budget
        self.offline_labeling.start(budget)

    def train(self) -> dict[str, TeacherWeights]:
        """Run the remaining stages, starting with `self.stage`, and return each arm's teacher weights."""
        self.trainer.reset_clock()
        if self.stage == BURN_IN:
            self._fit(stop_condition=lambda: self.trainer.model.is_teaching)
            if self.context.has_baseline:
                self._burn_in_snapshot = _copy_to_cpu(self._get_training_state())
                self.budgets[BASELINE] = replace(self.budgets[SEMI], setup_seconds=0.0)
            self.stage = SEMI
            self.save_checkpoint()

        if self.stage == SEMI:
            if self.offline_labeling.is_pending:
                self.offline_labeling.run(self.budgets[SEMI], self._estimate_unlabeled_draws())
                self.save_checkpoint()
            self._fit()
            self._finished_teachers[SEMI] = self._copy_teacher_weights()
            if not self.context.has_baseline:
                return self._finished_teachers
            self._load_training_state(self._burn_in_snapshot)
            self._burn_in_snapshot = {}
            self.budgets[BASELINE].match_duration(self.budgets[SEMI])
            self.stage = BASELINE

        self.loader.set_object_bank(None)
        self.trainer.reset_clock()
        self._fit()  # on labeled images only
        return self._finished_teachers | {self.arm: self._copy_teacher_weights()}

    def _fit(self, stop_condition: Callable[[], bool] = lambda: False) -> None:
        self.metrics.arm = self.arm
        self.trainer.fit(self._next_batch, self.budgets[self.arm], self._build_hooks(), stop_condition)

    def _build_hooks(self) -> list[HookBase]:
        return [
            LRScheduler(),
            self._unlabeled_usage,
            self.metrics,
            *self.progress_hooks,
            *([] if self.stage == BASELINE else [self._monitor_hook]),
            self._metrics_writer,
            PeriodicCheckpointer(self.save_checkpoint, CHECKPOINT_INTERVAL_SECONDS),
            StopOnSignal(),
        ]

    def _get_batch_composition(self) -> tuple[int, int]:
        """Return the next step's numbers of labeled and unlabeled images. Both arms have the same total."""
        config = self.context.config
        batch_size = config.batch_size
        if self.stage in (BURN_IN, LABELS):
            return batch_size, 0
        labeled_count = max(1, min(batch_size - 1, round(batch_size / (1 + config.unlabeled_ratio))))
        total_count = max(2, batch_size)
        if self.stage == BASELINE or self._is_finetuning:
            return total_count, 0
        # If few unlabeled images hold objects, the labeled images take over their part of the batch.
        max_unlabeled_count = round(total_count * self.offline_labeling.max_unlabeled_fraction)
        unlabeled_count = min(total_count - labeled_count, max_unlabeled_count)
        return total_count - unlabeled_count, unlabeled_count

    def _estimate_unlabeled_draws(self) -> float:
        """Return the number of distinct unlabeled images that the rest of the arm could train on."""
        budget = self.budgets[SEMI]
        total_steps = budget.steps or (
            budget.completed_steps / budget.progress if budget.progress else math.inf
        )
        step_count = total_steps * max(0, 1 - budget.progress)
        views_per_step = self._get_batch_composition()[1] * self.trainer.distributed.world_size
        return step_count * views_per_step / self.context.config.views_a_frame

    def _next_batch(self) -> TrainBatch:
        labeled_count, unlabeled_count = self._get_batch_composition()
        labeled_samples = self.loader.next_labeled_batch(labeled_count)
        if not unlabeled_count:
            return labeled_samples, []
        views_per_image = self.context.config.views_a_frame
        return labeled_samples, self.loader.next_unlabeled_batch(unlabeled_count, views_per_image)

    def save_checkpoint(self) -> None:
        """Write the checkpoint and the current teacher. Every rank must call it."""
        distributed = self.trainer.distributed
        snapshots = {"now": self._get_training_state()}
        if self._burn_in_snapshot:
            snapshots["fork"] = self._burn_in_snapshot
        rank_state = {name: snapshot["per_rank"] for name, snapshot in snapshots.items()}
        rank_state["monitor"] = self._monitor_hook.state_dict()
        rank_state["usage"] = self._unlabeled_usage.state_dict()
        events = self._gather_events()
        state = {
            "stage": self.stage,
            "budgets": {arm: asdict(budget) for arm, budget in self.budgets.items()},
            "metrics": self.metrics.state_dict() | self._metrics_writer.state_dict(),
            "finished": self._finished_teachers,
            "offline_labeling": self.offline_labeling.state_dict(),
            "shared": {name: snapshot["shared"] for name, snapshot in snapshots.items()},
            "ranks": distributed.gather_on_main(move_to_cpu(rank_state)),
        }
        if distributed.is_main_process:
            self._checkpointer.write(state, events)
            # An interrupted run leaves a usable model, which the unfinished baseline must not replace.
            if self.stage != BASELINE:
                teacher = replace(self.teacher, lineage=self.get_lineage(self.arm))
                save_model(teacher, self.context.output_directory / MODEL_FILE)

    def resume(self, state: Any) -> None:
        """Restore the `state` that `save_checkpoint` wrote.

        Raises:
            UserError: If `state` is incomplete or does not match the model.
        """
        try:
            rank_state = state["ranks"][self.trainer.distributed.rank]
            snapshots = {
                name: {"shared": shared_state, "per_rank": rank_state[name]}
                for name, shared_state in state["shared"].items()
            }
            self.offline_labeling.load_state_dict(state["offline_labeling"])
            self._load_training_state(snapshots["now"])
            self._burn_in_snapshot = snapshots.get("fork", {})
            self.stage = state["stage"]
            self._finished_teachers = state["finished"]
            self.budgets = {arm: Budget(**fields) for arm, fields in state["budgets"].items()}
            self.metrics.load_state_dict(state["metrics"])
            self._metrics_writer.load_state_dict(state["metrics"])
            self._monitor_hook.load_state_dict(rank_state["monitor"])
            self._unlabeled_usage.load_state_dict(rank_state["usage"])
        except UserError:
            raise
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise make_corrupt_checkpoint_error(self._checkpointer.path, error) from error
        step = self.budgets[self.arm].completed_steps
        log_event(f"Resuming after step {step} ({STAGE_TITLES[self.stage].lower()}).")

    def gather_record(self) -> dict[str, Any]:
        """Return the entries of `summary.json` on the run's inputs and events. Every rank must call it."""
        counts = self._unlabeled_usage.gather_counts(self.trainer.distributed)
        if counts["unreadable"] and self.trainer.distributed.is_main_process:
            log.warning("Skipped %s.", format_count(counts["unreadable"], "unreadable unlabeled image"))
        if self.context.has_unlabeled and counts["trained_on"] is not None:
            available = format_count(len(self.context.data.unlabeled), "unlabeled image")
            log_event(f"Trained on {counts['trained_on']:,} of {available}.")
        return {
            "unlabeled_images": counts,
            "second_opinion": self._checkpointer.classifier_status,
            "offline_labeler": self.offline_labeling.get_summary(),
            "inputs": self._checkpointer.inputs,
            "events": self._gather_events(),
        }

    def get_lineage(self, arm: str) -> Lineage:
        """Return the lineage of an arm's model. Teachers and the offline labeler never reach the baseline."""
        if arm == BASELINE:
            return self.context.get_lineage(with_unlabeled=False)
        return self.context.get_lineage().with_external_sources(*self.offline_labeling.model_names)

    def close(self) -> None:
        self.loader.close()
        self.monitor.close()

    def _gather_events(self) -> list[str]:
        for messages in self.trainer.distributed.all_gather(self._event_log.messages):
            self._event_log.extend(messages)
        return self._event_log.messages

    def _get_training_state(self) -> dict[str, Any]:
        state = self.trainer.state_dict()
        state["per_rank"]["batches"] = self.loader.state_dict()
        return state

    def _load_training_state(self, state: dict[str, Any]) -> None:
        self.trainer.load_state_dict(state)
        self.loader.load_state_dict(state["per_rank"]["batches"])

    def _copy_teacher_weights(self) -> TeacherWeights:
        return _copy_to_cpu(dict(self.teacher.detector.state_dict()))


def _build_train_loader(context: RunContext, trainer: Trainer) -> TrainLoader:
    config = context.config
    data = replace(
        context.data, labeled=context.labeled_samples, unlabeled=context.sequenced_records.unlabeled
    )
    cache_bytes = int(config.cache_gb * 2**30)
    num_workers = get_num_workers(trainer.device_config.device)
    distributed = trainer.distributed
    return TrainLoader(
        trainer.model.views,
        data,
        config.seed,
        cache_bytes,
        num_workers,
        distributed.rank,
        distributed.world_size,
    )


def _copy_to_cpu[State](state: State) -> State:
    """Return a deep copy of `state` that training cannot modify and that uses no GPU memory."""
    return copy.deepcopy(move_to_cpu(state))
