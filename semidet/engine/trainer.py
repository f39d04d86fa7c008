"""The training loop: `Trainer.fit` calls `Trainer.run_step` and the hooks, as in detectron2."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import torch
from lightning_fabric.utilities import move_data_to_device
from torch import Tensor, nn

from semidet.augment import ViewPair
from semidet.data.loader import LabeledSample
from semidet.engine.budget import Budget
from semidet.engine.distributed import DistributedContext
from semidet.errors import UserError
from semidet.semisup import TeacherStudent
from semidet.utils.device import DeviceConfig
from semidet.utils.signals import DeferredSignals

log = logging.getLogger("semidet")

MAX_GRADIENT_NORM = 10.0
MAX_CONSECUTIVE_SKIPPED_STEPS = 5
# A gradient that is not finite below this loss scale is not explained by float16 overflow.
MIN_LOSS_SCALE = 1.0

type TrainBatch = tuple[list[LabeledSample], list[ViewPair]]


class StepResult(NamedTuple):
    """The outcome of one optimizer step. It is identical on every rank."""

    losses: dict[str, float]
    pseudo_boxes_per_image: float | None  # None if the batch had no unlabeled images
    signal_number: int  # a signal that any rank has received, or 0


class HookBase:
    """A callback of `Trainer.fit`, which calls its hooks in list order and on every rank:

    before_train()
    while not trainer.is_done:
        before_step()
        if trainer.run_step():
            after_step()
    after_train()
    """

    trainer: Trainer  # set by `Trainer.fit`

    def before_train(self) -> None:
        """Run before the first step."""

    def before_step(self) -> None:
        """Run before each step, including one that is then skipped."""

    def after_step(self) -> None:
        """Run after each optimizer step. `trainer.last_result` and `trainer.budget` include that step."""

    def after_train(self) -> None:
        """Run when `fit` returns or raises."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state that a checkpoint must store for this hook."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""


class _RankReport(NamedTuple):
    """One rank's measurements of a step. Every decision uses the gathered reports, so all ranks agree."""

    losses: dict[str, float]
    gradient_norm: float
    pseudo_boxes_per_image: float
    image_paths: list[str]
    seconds: float  # since the previous report, including `paused_seconds`
    paused_seconds: float
    signal_number: int


class Trainer:
    """Trains the student by gradient descent and updates its EMA teacher.

    Attributes:
        budget: The budget of the current call to `fit`.
        last_result: The result of the latest optimizer step.
    """

    budget: Budget
    last_result: StepResult

    def __init__(
        self,
        model: TeacherStudent,
        optimizer: torch.optim.Optimizer,
        device_config: DeviceConfig,
        distributed: DistributedContext,
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.device_config = device_config
        self.distributed = distributed
        self.deferred_signals = DeferredSignals()
        self.gradient_scaler = torch.amp.GradScaler(
            device_config.device.type, enabled=device_config.precision == "float16"
        )
        self._parameters = [parameter for parameter in model.student.parameters() if parameter.requires_grad]
        self._ddp_forward = distributed.wrap_ddp(self._parameters)
        batch_norms = [module for module in model.student.modules() if isinstance(module, nn.BatchNorm2d)]
        self._batch_norm_statistics = [
            buffer for module in batch_norms for buffer in module.buffers() if buffer.is_floating_point()
        ]
        self._consecutive_skip_count = 0
        self.reset_clock()

    def fit(
        self,
        next_batch: Callable[[], TrainBatch],
        budget: Budget,
        hooks: Sequence[HookBase] = (),
        stop_condition: Callable[[], bool] = lambda: False,
    ) -> None:
        """Train until `budget` is exhausted or `stop_condition` returns True.

        The clock keeps running between calls, so the time since the previous step is charged to `budget`
        unless `reset_clock` is called first.

        Args:
            next_batch: Returns the labeled samples and the unlabeled view pairs of one step, as
                `TrainLoader` provides them.
            budget: Updated in place after each step.
            hooks: Called in this order.
            stop_condition: Must return the same value on every rank.
        """
        self.budget = budget
        self._stop_condition = stop_condition
        self.model.train()
        self.model.schedule.update_total_steps(budget.progress)
        with ExitStack() as stack:
            for hook in hooks:
                hook.trainer = self
                hook.before_train()
                stack.callback(hook.after_train)
            while not self.is_done:
                for hook in hooks:
                    hook.before_step()
                if self.run_step(next_batch()):
                    for hook in hooks:
                        hook.after_step()

    @property
    def is_done(self) -> bool:
        """Whether the current call to `fit` takes no further step."""
        return self.budget.progress >= 1 or self._stop_condition()

    def run_step(self, batch: TrainBatch) -> bool:
        """Run the forward and backward passes, the optimizer step and the teacher's EMA update.

        Returns:
            False if the step was skipped because a loss or the gradient was not finite on some rank.

        Raises:
            UserError: After `MAX_CONSECUTIVE_SKIPPED_STEPS` skipped steps.
        """
        labeled_samples, view_pairs = batch
        images, targets, labeled_paths = zip(*labeled_samples, strict=True)
        with self.device_config.autocast():
            losses = self._ddp_forward(partial(self.model, images, targets, unlabeled=view_pairs))
        self.optimizer.zero_grad()
        self.distributed.fabric.backward(self.gradient_scaler.scale(torch.stack(list(losses.values())).sum()))
        self.gradient_scaler.unscale_(self.optimizer)
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        gradient_norm = nn.utils.get_total_norm(gradients)

        image_paths = [*labeled_paths, *(str(pair.id) for pair in view_pairs)]
        reports = self._gather_reports(losses, gradient_norm, image_paths)
        main_report = reports[0]
        is_scale_overflow = self._update_loss_scale(reports)
        if non_finite := _find_non_finite_term(reports):
            self.budget.elapsed_seconds += main_report.seconds
            if not is_scale_overflow:
                self._skip_step(*non_finite)
            return False
        self._consecutive_skip_count = 0

        if main_report.gradient_norm > MAX_GRADIENT_NORM:
            nn.utils.clip_grads_with_norm_(self._parameters, MAX_GRADIENT_NORM, gradient_norm)
        self.optimizer.step()
        # Without averaged BatchNorm statistics, the teachers of different ranks would diverge.
        self.distributed.all_reduce_mean(self._batch_norm_statistics)
        self.model.update_teacher()

        image_count = sum(len(report.image_paths) for report in reports)
        self.budget.record_step(main_report.seconds, main_report.paused_seconds, image_count)
        self.model.schedule.update_total_steps(self.budget.progress)
        self.last_result = StepResult(
            {name: fmean(report.losses[name] for report in reports) for name in losses},
            fmean(report.pseudo_boxes_per_image for report in reports) if view_pairs else None,
            max(report.signal_number for report in reports),
        )
        return True

    @property
    def uncharged_seconds(self) -> float:
        """The time since the previous step or `reset_clock`, which the next step would be charged."""
        return time.monotonic() - self._last_report_time

    def reset_clock(self) -> None:
        """Charge no budget for the time since the previous step."""
        self._last_report_time = time.monotonic()
        self._paused_seconds = 0.0

    @contextmanager
    def pause_clock(self) -> Iterator[None]:
        """Exclude work between two steps from the training time. Ranks may pause for different durations."""
        start_time = time.monotonic()
        yield
        self._paused_seconds += time.monotonic() - start_time

    def state_dict(self) -> dict[str, dict[str, Any]]:
        """Return the state that all ranks have in common under "shared", and this rank's under "per_rank"."""
        model_state = self.model.state_dict()
        detector_keys = [key for key in model_state if key.startswith(("student.", "teacher."))]
        detector_state = {key: model_state.pop(key) for key in detector_keys}
        rng_states = {
            device_type: _get_rng_module(device_type).get_rng_state()
            for device_type in ("cpu", self.device_config.device.type)
        }
        return {
            "shared": {
                "models": detector_state,
                "optimizer": self.optimizer.state_dict(),
                "gradient_scaler": self.gradient_scaler.state_dict(),
            },
            "per_rank": {"wrapper": dict(model_state), "random": rng_states},
        }

    def load_state_dict(self, state: dict[str, dict[str, Any]]) -> None:
        self.model.load_state_dict(state["shared"]["models"] | state["per_rank"]["wrapper"])
        self.optimizer.load_state_dict(state["shared"]["optimizer"])
        if self.gradient_scaler.is_enabled():
            self.gradient_scaler.load_state_dict(state["shared"]["gradient_scaler"])
        for device_type, rng_state in state["per_rank"]["random"].items():
            _get_rng_module(device_type).set_rng_state(rng_state)

    def _gather_reports(
        self, losses: dict[str, Tensor], gradient_norm: Tensor, image_paths: list[str]
    ) -> list[_RankReport]:
        # Stacking the scalars costs one device-to-host transfer for the whole step.
        scalars = torch.stack([*losses.values(), gradient_norm, self.model.pseudo_boxes_per_image])
        *loss_values, norm_value, pseudo_boxes_per_image = scalars.tolist()
        now = time.monotonic()
        report = _RankReport(
            losses=dict(zip(losses, loss_values, strict=True)),
            gradient_norm=norm_value,
            pseudo_boxes_per_image=pseudo_boxes_per_image,
            image_paths=image_paths,
            seconds=now - self._last_report_time,
            paused_seconds=self._paused_seconds,
            signal_number=self.deferred_signals.signal_number,
        )
        self._last_report_time = now
        self._paused_seconds = 0.0
        return self.distributed.all_gather(report)

    def _update_loss_scale(self, reports: list[_RankReport]) -> bool:
        """Update the float16 loss scale, and return whether it was too high for a step with finite losses.

        Such overflows are how the scaler finds its scale, so they are not errors.
        """
        if math.isfinite(reports[0].gradient_norm):
            self.gradient_scaler.update()  # `get_scale` would cost two host synchronizations.
            return False
        previous_scale = self.gradient_scaler.get_scale()
        self.gradient_scaler.update()
        has_finite_losses = all(math.isfinite(loss) for report in reports for loss in report.losses.values())
        return has_finite_losses and MIN_LOSS_SCALE <= self.gradient_scaler.get_scale() < previous_scale

    def _skip_step(self, term_name: str, image_paths: list[str]) -> None:
        self._consecutive_skip_count += 1
        if self._consecutive_skip_count >= MAX_CONSECUTIVE_SKIPPED_STEPS:
            raise UserError(
                f"Training stopped: {term_name} was not finite in {self._consecutive_skip_count} consecutive "
                f"steps, last on {', '.join(image_paths)}. Lower lr, set precision=float32, or check those "
                "files."
            )
        if self.distributed.is_main_process:
            log.warning("Skipped a step: %s was not finite on %s.", term_name, ", ".join(image_paths))
        # The forward pass has already written the non-finite values into unfrozen BatchNorm statistics.
        buffer_pairs = zip(self.model.student.buffers(), self.model.teacher.buffers(), strict=True)
        for student_buffer, teacher_buffer in buffer_pairs:
            student_buffer.copy_(torch.where(student_buffer.isfinite(), student_buffer, teacher_buffer))


def move_to_cpu(state: Any) -> Any:
    """Return the nested collection `state` with its tensors on the CPU."""
    return move_data_to_device(state, "cpu")


def _find_non_finite_term(reports: list[_RankReport]) -> tuple[str, list[str]] | None:
    """Return the name of the first non-finite term and the paths of the images that it was computed on."""
    for report in reports:
        for name, value in report.losses.items():
            if not math.isfinite(value):
                return name, report.image_paths
    if not math.isfinite(reports[0].gradient_norm):
        return "the gradient", [path for report in reports for path in report.image_paths]
    return None


def _get_rng_module(device_type: str) -> Any:
    """Return the module with `get_rng_state` and `set_rng_state` for `device_type`."""
    return torch if device_type == "cpu" else torch.get_device_module(device_type)
