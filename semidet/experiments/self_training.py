"""Iterated self-training as in Noisy Student, and the optional refit of the best generation on all labels."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from semidet.config.build_detector import build_initial_model
from semidet.config.train_config import SOURCE_KEYS, TrainConfig, load_config, override_config
from semidet.config.warm_start import resolve_burn_in_fraction
from semidet.data import Records, TrainingData, prepare_training_data
from semidet.deploy import MODEL_FILE, load_model, save_model
from semidet.engine.run_directory import (
    CONFIG_FILE,
    METRICS_FILE,
    REPORT_FILE,
    Run,
    is_finished,
    translate_disk_full_error,
    write_summary,
)
from semidet.errors import UserError
from semidet.experiments.baseline_comparison import BASELINE
from semidet.experiments.model_selection import NO_REFIT_NOTE
from semidet.experiments.run_context import RunInputs, build_run_context, build_run_inputs
from semidet.experiments.run_series import RunSeries
from semidet.experiments.training_run import load_finished_run, train_model
from semidet.report import REPORT_DATA_DIRECTORY
from semidet.structures.detections import Thresholds
from semidet.utils.cluster import is_main_process

# The summary keys that come from generation 1, and those that describe the saved model.
COMPARISON_KEYS = ("semi", "baseline", "gain", "outcome", "verdict", "arms")
SAVED_MODEL_KEYS = ("lineage", "unlabeled_images", "second_opinion")
GENERATION_DIRECTORY = "generation-{}"
COMPARISON_NOTE = "The baseline is compared with generation 1, since later generations have had more time."


def train_generations(
    config: TrainConfig, data: TrainingData, output_directory: Path, start_time: float
) -> Run:
    """Train `config.generations` models, each as the teacher of the next, and save the best one.

    With one generation and no refit, this is `train_model`. Otherwise each run gets a subdirectory.
    """
    has_refit = config.refit and data.val is not None
    if config.generations == 1 and not has_refit:
        return train_model(config, data, output_directory, start_time)
    inputs = build_run_inputs(config, data, output_directory, start_time)
    # Each model gets about the same time, and the baseline shares the burn-in of generation 1.
    first_time_weight = 2 - resolve_burn_in_fraction(config, data.labeled) if inputs.has_baseline else 1
    series = RunSeries(inputs, first_time_weight + config.generations - 1 + has_refit)
    if not is_finished(output_directory):
        if config.generations > 1:
            _validate_students(inputs, data)
        with translate_disk_full_error(output_directory), series:
            summary = _train_series(series, config, data, output_directory, first_time_weight, has_refit)
            if not is_main_process():
                return Run(output_directory, summary)
            (output_directory / REPORT_FILE).unlink(missing_ok=True)
            write_summary(output_directory, summary)
    return load_finished_run(output_directory)


def get_comparison_directory(run: Run) -> Path:
    """Return the directory of the run that trained the baseline.

    Unlike the top-level copy, which only the main process writes, its files are complete on every rank.
    """
    return run.path / GENERATION_DIRECTORY.format(1) if "generations" in run.summary else run.path


def _validate_students(inputs: RunInputs, data: TrainingData) -> None:
    """Raise the errors of later generations before the first one trains."""
    config = inputs.config
    if data.val and inputs.get_lineage().find_images(data.val):
        raise UserError(
            f"With leaks={config.leaks}, the first of `generations={config.generations}` would train on "
            "validation images, and so could not be a teacher. Pass other images as `val`, or set leaks=drop."
        )
    if config.student:
        student_config = _build_student_config(config, teachers=[])
        student = build_run_context(student_config, data, inputs.output_directory, inputs.start_time)
        build_initial_model(student.config, student.data.labeled)


def _build_single_run_config(config: TrainConfig) -> TrainConfig:
    return override_config(config, generations=1, student={}, refit=False)


def _build_student_config(config: TrainConfig, teachers: list[str]) -> TrainConfig:
    has_student_initialization = config.student.keys() & {"model", "backbone", "weights"}
    return override_config(
        _build_single_run_config(config),
        **config.student,
        teacher=teachers,
        start_from=None if has_student_initialization else config.start_from,
        baseline=False,
    )


def _train_series(
    series: RunSeries,
    config: TrainConfig,
    data: TrainingData,
    output_directory: Path,
    first_time_weight: float,
    has_refit: bool,
) -> dict[str, Any]:
    """Train the generations and the refit, copy the results to `output_directory`, and return the summary."""
    runs: list[Run] = []
    run_configs: dict[Path, TrainConfig] = {}
    for number in range(1, config.generations + 1):
        if runs:
            run_config = _build_student_config(config, teachers=[str(runs[-1].path)])
        else:
            run_config = _build_single_run_config(config)
        name = GENERATION_DIRECTORY.format(number) if config.generations > 1 else "before-refit"
        runs.append(series.run(name, train_model, run_config, data, 1 if runs else first_time_weight))
        run_configs[runs[-1].path] = run_config
        best_run = max(runs, key=lambda run: _get_validation_ap(run) or 0) if data.val else runs[-1]
        _save_final_model(best_run, best_run, output_directory)
    summary = _summarize_generations(runs, best_run)
    if has_refit:
        full_data = _load_all_labels(config)
        refit_run = _train_refit(series, run_configs[best_run.path], full_data, best_run)
        _save_final_model(refit_run, best_run, output_directory)
        summary["refit"] = {"images": len(full_data.labeled), "scored": best_run.path.name}
        summary |= {key: refit_run.summary[key] for key in SAVED_MODEL_KEYS if key in refit_run.summary}
    elif config.refit:
        summary["notes"].append(NO_REFIT_NOTE)
    if is_main_process():
        shutil.copyfile(best_run.path / METRICS_FILE, output_directory / METRICS_FILE)
        for run in (runs[0], best_run):  # Only generation 1 has a baseline comparison.
            shutil.copytree(
                run.path / REPORT_DATA_DIRECTORY, output_directory / REPORT_DATA_DIRECTORY, dirs_exist_ok=True
            )
    return summary | series.get_record() | {"seconds": series.elapsed_seconds}


def _save_final_model(run: Run, validated_run: Run, output_directory: Path) -> None:
    """Save the model of `run` with the score thresholds of `validated_run`, since a refit has none."""
    if is_main_process():
        model = replace(load_model(run.path), thresholds=Thresholds(**validated_run.summary["thresholds"]))
        save_model(model, output_directory / MODEL_FILE)


def _get_validation_ap(run: Run) -> float | None:
    return (run.summary["val"] or {}).get("AP")


def _summarize_generations(runs: list[Run], best_run: Run) -> dict[str, Any]:
    summary = dict(best_run.summary)
    if len(runs) == 1:
        return summary
    first_summary = runs[0].summary
    summary["notes"] = list(first_summary.get("notes", []))
    if "offline_labeler" in first_summary:  # Later generations have a teacher instead.
        summary["offline_labeler"] = first_summary["offline_labeler"]
    if "gain" in first_summary:
        summary["notes"].append(COMPARISON_NOTE)
        summary |= {key: first_summary[key] for key in COMPARISON_KEYS}
    if summary["val"]:
        summary["chosen_on"] = "validation"
    summary["generations"] = [
        {"generation": number, "AP": _get_validation_ap(run), "saved": run is best_run}
        for number, run in enumerate(runs, 1)
    ]
    return summary


def _load_all_labels(config: TrainConfig) -> TrainingData:
    """Load the data with the validation split merged into training, and with no leak filtering."""
    settings = config.model_copy(update={"holdout": 0, "leaks": "keep"})
    data = prepare_training_data(config.labeled, config.unlabeled, config.val, config.images, settings)
    splits = [data.labeled]
    if data.val:
        # Validation treats an image without boxes as background. Training does so only if configured to.
        keeps_empty_images = config.empty_images == "negative"
        splits.append(data.val if keeps_empty_images else data.val.select(data.val.box_counts > 0))
    return replace(data, labeled=Records.concatenate(splits), val=None, split_notes=())


def _train_refit(series: RunSeries, config: TrainConfig, data: TrainingData, validated_run: Run) -> Run:
    """Repeat the training of the model that `validated_run` saved, with its resolved settings, on `data`."""
    overrides = {key: getattr(config, key) for key in SOURCE_KEYS} | {"baseline": False, "pool_sample": None}
    if config.target_precision is not None:
        # Calibration would withhold labels again, so the last calibrated threshold is fixed instead.
        metrics = map(json.loads, reversed((validated_run.path / METRICS_FILE).read_bytes().splitlines()))
        threshold = next((row["mean_threshold"] for row in metrics if "mean_threshold" in row), None)
        overrides |= {"target_precision": None, "threshold": threshold}
    if validated_run.summary.get("saved") == BASELINE:
        overrides["teacher"] = []
        data = replace(data, unlabeled=Records.from_paths([]))
    refit_config = override_config(load_config(validated_run.path / CONFIG_FILE, {}), **overrides)
    return series.run("refit", train_model, refit_config, data)
