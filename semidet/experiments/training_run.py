"""One training run, from a config and prepared data to an evaluated model in the output directory."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from semidet.config.build_crop_classifier import build_crop_classifier
from semidet.config.build_detector import build_initial_model
from semidet.config.resolution import describe_resolution
from semidet.config.resolve import ResolvedConfig
from semidet.config.train_config import TrainConfig, save_config
from semidet.data import TrainingData
from semidet.deploy import MODEL_FILE, SavedModel, read_header
from semidet.engine.distributed import DistributedContext
from semidet.engine.launch import launch
from semidet.engine.model_loading import load_run_model
from semidet.engine.optimizer import build_optimizer
from semidet.engine.run_directory import (
    CONFIG_FILE,
    PSEUDO_LABEL_DIRECTORY,
    REPORT_FILE,
    Run,
    is_finished,
    read_run,
    translate_disk_full_error,
    write_summary,
)
from semidet.engine.trainer import Trainer
from semidet.experiments.baseline_comparison import BaselineComparison
from semidet.experiments.build_teacher_student import build_teacher_student, build_views
from semidet.experiments.checkpointer import RunCheckpointer
from semidet.experiments.model_selection import evaluate_and_save_best
from semidet.experiments.preflight import check_disk_space, check_memory
from semidet.experiments.run_context import RunContext, build_run_context
from semidet.experiments.run_progress import show_progress
from semidet.experiments.time_budget import compute_initial_budget
from semidet.inference.tiling_options import override_tiling
from semidet.modeling import add_model_noise
from semidet.report import write_report
from semidet.teachers.ensemble import DEFAULT_MIN_OBJECTNESS, CachedTeacher, TeacherEnsemble
from semidet.utils.cluster import is_main_process
from semidet.utils.device import DeviceConfig, select_device, translate_out_of_memory_error
from semidet.utils.events import EventLog, log_event
from semidet.utils.logger import setup_logging

log = logging.getLogger("semidet")


def train_model(config: TrainConfig, data: TrainingData, output_directory: Path, start_time: float) -> Run:
    """Train a model, resuming from the checkpoint in `output_directory` if there is one.

    No file is written until all validation has passed.

    Args:
        output_directory: A directory that the caller holds with `lock_output_directory`.
        start_time: The value of `time.monotonic` from which `config.minutes` is counted.
    """
    with EventLog() as event_log:
        context = build_run_context(config, data, output_directory, start_time)
    device_config = select_device(config.device, config.precision)
    checkpointer = RunCheckpointer(context)
    if is_finished(output_directory):
        checkpointer.read()
        log.info("The run in %s has already finished.", output_directory)
        return load_finished_run(output_directory)
    with event_log:
        for note in context.data.format_notes():
            log_event(note)
    run_rank = partial(_run_rank, context, checkpointer, device_config, event_log.messages)
    return launch(run_rank, device_config, context.config.devices)


def load_finished_run(directory: Path) -> Run:
    """Return the finished run in `directory`, and write its report if the run was killed before that."""
    run = read_run(directory)
    if is_main_process() and not (directory / REPORT_FILE).exists():
        write_report(directory)
    return run


def _run_rank(
    context: RunContext,
    checkpointer: RunCheckpointer,
    device_config: DeviceConfig,
    events: list[str],
    distributed: DistributedContext,
) -> Run:
    """Train and evaluate in one process of the run."""
    setup_logging()
    device_config = replace(device_config, device=distributed.fabric.device)
    out_of_memory_message = _format_out_of_memory_message(context.config)
    with translate_out_of_memory_error(out_of_memory_message), EventLog(events) as event_log:
        return _train_and_evaluate(context, checkpointer, device_config, distributed, event_log)


def _train_and_evaluate(
    context: RunContext,
    checkpointer: RunCheckpointer,
    device_config: DeviceConfig,
    distributed: DistributedContext,
    event_log: EventLog,
) -> Run:
    directory = context.output_directory
    state = checkpointer.read()
    is_resumed = bool(state)
    event_log.extend(checkpointer.events)
    trainer, teacher, setup_seconds = _build_trainer(context, checkpointer, device_config, distributed)
    if context.config.teacher:
        start_time = time.monotonic()
        ensemble = _build_teacher_ensemble(context, trainer)
        with translate_disk_full_error(directory):
            if distributed.is_main_process:
                _initialize_run_directory(context, checkpointer, event_log, is_resumed)
            trainer.model.fixed_teacher = _label_unlabeled_images(context, trainer, ensemble)
        setup_seconds += time.monotonic() - start_time
    budget = None if is_resumed else compute_initial_budget(context, trainer, teacher, setup_seconds)
    with trainer.deferred_signals, translate_disk_full_error(directory):
        if distributed.is_main_process:
            _initialize_run_directory(context, checkpointer, event_log, is_resumed)
        with (
            _write_report_on_exit(directory, distributed, event_log),
            closing(BaselineComparison(context, trainer, teacher, checkpointer, event_log)) as comparison,
        ):
            _log_run_description(context)
            if budget:
                comparison.start(budget)
            else:
                comparison.resume(state)
            del state  # It is as large as several models.
            with show_progress(comparison):
                teacher_weights = comparison.train()
                summary = evaluate_and_save_best(context, comparison, teacher_weights)
            summary |= comparison.gather_record()
            if distributed.is_main_process:
                write_summary(directory, summary)
        return Run(directory, distributed.all_gather(summary)[0])


def _build_trainer(
    context: RunContext,
    checkpointer: RunCheckpointer,
    device_config: DeviceConfig,
    distributed: DistributedContext,
) -> tuple[Trainer, SavedModel, float]:
    """Return the trainer, its EMA teacher as a `SavedModel`, and the setup seconds that no baseline needs."""
    config = context.config
    torch.manual_seed(config.seed)
    model_path = context.output_directory / MODEL_FILE
    saved_spec = read_header(model_path).spec if model_path.exists() else None
    initial_model = build_initial_model(config, context.data.labeled, saved_spec)
    check_memory(config, initial_model.detector, device_config)
    if distributed.is_main_process:
        check_disk_space(context.output_directory, initial_model.detector)
    views = build_views(config, initial_model.spec, initial_model.classes)
    detector = initial_model.detector.to(device_config.device)

    start_time = time.monotonic()
    if context.has_unlabeled:
        crop_classifier, checkpointer.classifier_status = build_crop_classifier(
            config,
            context.tiler.cut_grid(context.data.labeled),
            views,
            device_config,
            checkpointer.classifier_status,
        )
    else:
        crop_classifier = None
        checkpointer.classifier_status = "disabled"
    model = build_teacher_student(context, detector, views, device_config, crop_classifier)
    setup_seconds = time.monotonic() - start_time

    if config.teacher:
        add_model_noise(model.student, config.dropout, config.stochastic_depth)
    if distributed.rank:  # All ranks initialize the same weights, and then use different random streams.
        torch.manual_seed(hash((config.seed, distributed.rank)))
    optimizer = build_optimizer(
        model.student, config.lr, config.backbone_lr, config.weight_decay, device_config
    )
    teacher = replace(initial_model, detector=model.teacher, lineage=context.get_lineage())
    return Trainer(model, optimizer, device_config, distributed), teacher, setup_seconds


def _initialize_run_directory(
    context: RunContext, checkpointer: RunCheckpointer, event_log: EventLog, is_resumed: bool
) -> None:
    """Write the files that make the output directory resumable."""
    if not is_resumed:
        checkpointer.write(None, event_log.messages)
    save_config(context.config, context.output_directory / CONFIG_FILE)


def _build_teacher_ensemble(context: RunContext, trainer: Trainer) -> TeacherEnsemble:
    teachers = {source: load_run_model(Path(source)) for source in context.config.teacher}
    student_tiling = context.tiler.tiling
    for source, teacher in teachers.items():
        # Such a teacher gets each of its own views as a record, and must not cut that again.
        if (
            student_tiling
            and teacher.spec.tiling
            and teacher.spec.tiling.tile_size == student_tiling.tile_size
        ):
            teachers[source] = override_tiling(teacher, "none", None)
    min_objectness = min(DEFAULT_MIN_OBJECTNESS, trainer.model.labeler.min_candidate_score)
    return TeacherEnsemble(teachers, context.data.labeled.classes, trainer.device_config, min_objectness)


def _label_unlabeled_images(
    context: RunContext, trainer: Trainer, ensemble: TeacherEnsemble
) -> CachedTeacher:
    """Pseudo-label this rank's shard, and return a teacher that reads the labels of all ranks."""
    distributed = trainer.distributed
    records = context.sequenced_records.unlabeled
    distributed.barrier()  # The main rank must initialize the directory first.
    store = ensemble.label_images(
        records, context.output_directory / PSEUDO_LABEL_DIRECTORY, distributed.rank, distributed.world_size
    )
    distributed.barrier()
    return CachedTeacher(ensemble, store, records, trainer.model.views)


@contextmanager
def _write_report_on_exit(
    directory: Path, distributed: DistributedContext, event_log: EventLog
) -> Iterator[None]:
    """Write the report when the block exits, also if the run was interrupted or failed."""
    if not distributed.is_main_process:
        yield
        return
    (directory / REPORT_FILE).unlink(missing_ok=True)
    try:
        yield
    except BaseException:
        with suppress(OSError):  # The original error is more informative.
            write_report(directory, event_log.messages)
        raise
    write_report(directory)


def _format_out_of_memory_message(config: ResolvedConfig) -> str:
    width, height = config.image_size
    # A semi-supervised batch has at least two images.
    smaller_batch = f"batch_size={max(2, config.batch_size // 2)} or " if config.batch_size > 2 else ""
    return (
        f"Training ran out of memory on {config.device}, with batch_size={config.batch_size} at {width} x "
        f"{height}. Train in a new directory with {smaller_batch}a smaller image_size. If other programs "
        "hold the memory, close them and run again with `resume=True`."
    )


def _log_run_description(context: RunContext) -> None:
    config = context.config
    width, height = config.image_size
    processes = f" in each of {config.devices} processes" if config.devices != 1 else ""
    log_event(
        f"Training {config.model} ({config.backbone}) at {width} x {height} on {config.device} in "
        f"{config.precision}, {config.batch_size} images per step{processes}."
    )
    log_event(describe_resolution(config, context.data.labeled))
    if context.has_baseline:
        log.info(
            "A labels-only baseline follows, to show whether the unlabeled images helped. "
            "`baseline=False` skips it."
        )
