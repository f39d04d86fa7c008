"""K-fold cross-validation: one run for each fold, and their pooled comparison with the baseline."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import Field

from semidet.config.train_config import TrainConfig, override_config
from semidet.config.warm_start import inherit_class_settings
from semidet.data import TrainingData, prepare_training_data
from semidet.data.dedup.sequences import find_training_neighbors
from semidet.data.splits.folds import split_folds
from semidet.engine.run_directory import Run, is_finished, translate_disk_full_error, write_summary
from semidet.errors import UserError
from semidet.evaluation import PairedMatches, compute_pooled_gain, verdict
from semidet.evaluation.pooled_neighbors import score_folds_without_neighbors
from semidet.experiments.checkpointer import restore_settings
from semidet.experiments.monitoring.final_evaluation import COMPARISON_FILE
from semidet.experiments.parent_models import merge_parent_lineages, read_parents
from semidet.experiments.run_context import build_run_inputs, validate_config
from semidet.experiments.run_series import RunSeries
from semidet.experiments.self_training import get_comparison_directory, train_generations
from semidet.experiments.training_run import load_finished_run
from semidet.utils.cluster import is_main_process

FOLD_RECORD_KEYS = ("unlabeled_images", "second_opinion", "offline_labeler")


class CrossvalConfig(TrainConfig):
    folds: int = Field(default=5, description="The number of folds, for `semidet crossval` only.")


def train_folds(config: CrossvalConfig, output_directory: Path, start_time: float) -> Run:
    """Train or resume each fold in a subdirectory of `output_directory`, and write the pooled summary."""
    config = restore_settings(config, output_directory)
    _validate_crossval_config(config)
    validate_config(config)
    config = inherit_class_settings(config)
    # Only explicitly set keys are saved in a series' config.yaml, and both of these must be.
    config = config.model_copy(update={"folds": config.folds, "holdout": 0.0})
    data = prepare_training_data(config.labeled, config.unlabeled, None, config.images, config)
    folds = _build_folds(config, data)
    fold_config = override_config(config)
    # Every fold is validated before the first one trains.
    fold_inputs = [build_run_inputs(fold_config, fold, output_directory, start_time) for fold in folds]
    series = RunSeries(replace(fold_inputs[0], config=config, data=data), len(folds))
    if not is_finished(output_directory):
        with translate_disk_full_error(output_directory), series:
            runs = [
                series.run(f"fold-{number}", train_generations, fold_config, fold)
                for number, fold in enumerate(folds, 1)
            ]
            summary = (
                _summarize_folds(runs, folds) | series.get_record() | {"seconds": series.elapsed_seconds}
            )
            if not is_main_process():
                return Run(output_directory, summary)
            write_summary(output_directory, summary)
    return load_finished_run(output_directory)


def _validate_crossval_config(config: TrainConfig) -> None:
    if config.val is not None:
        raise UserError("crossval evaluates on folds of `labeled`, and takes no `val`. Set val=null.")
    if not config.baseline:
        raise UserError("crossval compares each fold with its baseline. Omit baseline=false.")
    if config.refit:
        raise UserError(
            "crossval saves no final model, so omit refit=true. `semidet train holdout=0` trains one on all "
            "the labels."
        )


def _build_folds(config: CrossvalConfig, data: TrainingData) -> list[TrainingData]:
    folds = split_folds(data, config.folds, config, config.seed, merge_parent_lineages(read_parents(config)))
    for number, fold in enumerate(folds, 1):
        if not len(fold.unlabeled):
            raise UserError(
                f"Fold {number} has no unlabeled image that differs from its validation images, so there is "
                "nothing to compare. Pass `unlabeled`, with images other than the labeled ones."
            )
    return folds


def _summarize_folds(runs: list[Run], folds: list[TrainingData]) -> dict[str, Any]:
    fold_matches = [PairedMatches.load(get_comparison_directory(run) / COMPARISON_FILE) for run in runs]
    pooled = compute_pooled_gain(fold_matches)
    image_counts = [len(fold.val or ()) for fold in folds]
    summary: dict[str, Any] = {
        "folds": [
            {
                "fold": number,
                "images": image_count,
                **{key: run.summary[key] for key in ("semi", "baseline", "gain")},
                **{key: run.summary.get(key) for key in FOLD_RECORD_KEYS},
            }
            for number, (run, image_count) in enumerate(zip(runs, image_counts, strict=True), 1)
        ],
        "images": sum(image_counts),
        **{arm: {"AP": pooled[arm]} for arm in ("semi", "baseline")},
        "gain": {key: pooled[key] for key in ("AP", "low", "high")},
        "notes": runs[0].summary.get("notes", []),
    }
    # Each fold selects the labeler's parts from its own labels, so their outcomes may differ.
    statuses = {run.summary.get("offline_labeler", {}).get("status", "disabled") for run in runs}
    summary["offline_labeler"] = {"status": statuses.pop() if len(statuses) == 1 else "mixed"}
    summary["outcome"], summary["verdict"] = verdict(summary["gain"], sum(image_counts))
    neighbor_masks = [find_training_neighbors(fold.labeled, fold.val) for fold in folds if fold.val]
    if any(mask.any() for mask in neighbor_masks):
        summary["neighbors"] = score_folds_without_neighbors(fold_matches, neighbor_masks)
        summary["verdict"] += " " + summary["neighbors"]["note"]
    if "generations" in runs[0].summary:
        # Generation 1 reports its semi-supervised model: taking the better model would select on the fold.
        scores_by_fold = [[run.summary["semi"], *run.summary["generations"][1:]] for run in runs]
        summary["generations"] = [
            {"generation": number, "AP": fmean(scores["AP"] for scores in fold_scores)}
            for number, fold_scores in enumerate(zip(*scores_by_fold, strict=True), 1)
        ]
    return summary
