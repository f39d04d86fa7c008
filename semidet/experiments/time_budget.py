"""Divide `minutes` so that both arms train for the same time and the run ends within the limit."""

import math
import time

from semidet.data import Records
from semidet.data.tiles import Tiler
from semidet.deploy import SavedModel
from semidet.engine.budget import Budget
from semidet.engine.trainer import Trainer
from semidet.errors import UserError
from semidet.evaluation import evaluate_detections
from semidet.experiments.monitoring.error_examples import estimate_render_seconds
from semidet.experiments.run_context import RunContext
from semidet.inference.evaluator import predict_for_evaluation
from semidet.utils.device import DeviceConfig

TIMING_SAMPLE_SIZE = 16  # validation images, or their tiles
EVALUATION_TIME_MARGIN = 1.1
FINALIZATION_SECONDS = 3.0  # for the confidence interval, the model file and the report
SAVED_PARAMETERS_PER_SECOND = 10e6  # of the detector; a checkpoint stores each parameter several times


class TimeBudgetError(UserError):
    """`minutes` leaves no time for training."""


def compute_initial_budget(
    context: RunContext, trainer: Trainer, model: SavedModel, setup_seconds: float
) -> Budget:
    """Return the budget of the run's first arm. Every rank must call it.

    Args:
        model: The detector whose evaluation and saving times are estimated.
        setup_seconds: The time that this arm has already used and that a baseline does not need.

    Raises:
        TimeBudgetError: If loading and evaluation take all of `minutes`.
    """
    config = context.config
    if config.minutes is None:
        return Budget(steps=config.steps, setup_seconds=setup_seconds)
    distributed = trainer.distributed
    parameter_count = sum(parameter.numel() for parameter in model.detector.parameters())
    save_seconds = parameter_count / SAVED_PARAMETERS_PER_SECOND
    evaluation_seconds = 0.0
    if context.data.val is not None:
        evaluation_seconds = _estimate_evaluation_seconds(
            model, context.data.val, context.tiler, trainer.device_config, distributed.world_size
        )
    arm_count = 2 if context.has_baseline else 1
    reserved_seconds = arm_count * (save_seconds + EVALUATION_TIME_MARGIN * evaluation_seconds)
    deadline = context.start_time + 60 * config.minutes - reserved_seconds - FINALIZATION_SECONDS
    if context.data.val is not None:
        deadline -= estimate_render_seconds(context.data.val)
    # All ranks use the values of the rank with the least time remaining.
    remaining_seconds, setup_seconds = min(
        distributed.all_gather((deadline - time.monotonic(), setup_seconds))
    )
    if context.has_baseline:
        # The baseline gets setup_seconds + seconds, of which it has already used the shared burn-in:
        # remaining_seconds = seconds + (setup_seconds + seconds - burn_in_fraction * seconds).
        seconds = (remaining_seconds - setup_seconds) / (2 - trainer.model.schedule.burn_in_fraction)
    else:
        seconds = remaining_seconds
    if seconds <= 0:
        overhead_seconds = 60 * config.minutes - remaining_seconds + setup_seconds * context.has_baseline
        tasks = "loading, pseudo-labeling" if config.teacher else "loading"
        raise TimeBudgetError(
            f"minutes={config.minutes:g} leaves no time to train: {tasks} and evaluation take about "
            f"{overhead_seconds:.0f} s. "
            f"Increase it{', or pass `baseline=False`' if context.has_baseline else ''}."
            + (" A larger tile_size or a smaller `val` shortens evaluation." if context.tiler.tiling else "")
            + (" Also pass `resume=True`, which keeps the teachers' labels." if config.teacher else "")
        )
    return Budget(seconds=seconds, setup_seconds=setup_seconds, pause_fraction=1 / arm_count)


def _estimate_evaluation_seconds(
    model: SavedModel, records: Records, tiler: Tiler, device_config: DeviceConfig, world_size: int
) -> float:
    """Extrapolate from a sample. An untrained model returns the most detections, so this overestimates."""
    sample_size = math.ceil(TIMING_SAMPLE_SIZE * len(records) / len(tiler.cut_grid(records)))
    sample = records[:: math.ceil(len(records) / sample_size)]
    predict_for_evaluation(model, sample[:1], device_config)  # warm-up
    start_time = time.monotonic()
    detections = predict_for_evaluation(model, sample, device_config)
    inference_end_time = time.monotonic()
    evaluate_detections(sample, detections)
    scoring_seconds = time.monotonic() - inference_end_time
    inference_seconds = (inference_end_time - start_time) / world_size
    return (inference_seconds + scoring_seconds) * len(records) / len(sample)
