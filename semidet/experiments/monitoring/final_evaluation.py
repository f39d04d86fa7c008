"""Summarize a finished run's evaluation: the comparison with the baseline, and the report data."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from semidet.evaluation import (
    Evaluation,
    PairedMatches,
    PseudoLabelQuality,
    evaluate_detections,
    gain,
    select_default_thresholds,
    verdict,
)
from semidet.evaluation.comparison import describe_neighbors
from semidet.evaluation.error_analysis import ErrorAnalysis
from semidet.experiments.monitoring.error_examples import render_error_examples
from semidet.experiments.monitoring.teacher_evaluator import compute_calibration_curves
from semidet.experiments.reserved_splits import ReservedSplits
from semidet.report import (
    REPORT_DATA_DIRECTORY,
    load_report_data,
    save_report_data,
)

COMPARISON_FILE = Path(REPORT_DATA_DIRECTORY, "comparison.npz")


def summarize_evaluation(
    run_directory: Path,
    reserved: ReservedSplits,
    evaluation: Evaluation | None,
    semi: Evaluation | None = None,
    baseline: Evaluation | None = None,
) -> dict[str, Any]:
    """Save the validation data for the report, and return the evaluation's entries of summary.json.

    Args:
        run_directory: The run's output directory.
        reserved: The validation images' groups, and their neighbors among the training images.
        evaluation: That of the saved model, or None without validation images.
        semi: That of the semi-supervised model, if it is compared with a baseline.
        baseline: That of the supervised baseline.
    """
    thresholds = select_default_thresholds(evaluation)
    groups = reserved.val_groups
    diagnostics = load_report_data(run_directory, "teaching").get("conditions", [])
    summary: dict[str, Any] = {"thresholds": asdict(thresholds), "conditions": diagnostics}
    if evaluation is None:
        return summary
    analysis = ErrorAnalysis(evaluation, thresholds)
    quality = PseudoLabelQuality.from_evaluation(evaluation)
    true_positive_count = int((analysis.is_accepted & analysis.table.is_true_positive).sum())
    validation = {
        "images": len(evaluation.ground_truth),
        "groups": None if groups is None else len(np.unique(groups)),
        "right": true_positive_count,
        "wrong": int((analysis.is_accepted & analysis.table.is_false_positive).sum()),
        "missed": quality.ground_truth_count - true_positive_count,
        "curves": compute_calibration_curves(quality),
        "analysis": analysis.summarize(),
        "examples": render_error_examples(analysis, groups),
    }
    save_report_data(run_directory, "validation", validation)
    if semi and baseline:
        PairedMatches.from_evaluations(semi, baseline, groups).save(run_directory / COMPARISON_FILE)
        summary["gain"] = gain(semi, baseline, groups)
        summary["outcome"], summary["verdict"] = verdict(summary["gain"], len(semi.ground_truth))
    if (neighbor_mask := reserved.val_neighbor_mask) is not None and neighbor_mask.any():
        summary["neighbors"] = _score_without_neighbors(neighbor_mask, groups, evaluation, semi, baseline)
        if "verdict" in summary:
            summary["verdict"] += " " + summary["neighbors"]["note"]
    return summary


def _score_without_neighbors(
    neighbor_mask: NDArray[np.bool_],
    groups: NDArray[np.int64] | None,
    evaluation: Evaluation,
    semi: Evaluation | None,
    baseline: Evaluation | None,
) -> dict[str, Any]:
    """Count the validation images that neighbor training images, and score the others."""
    neighbors: dict[str, Any] = {
        "images": int(neighbor_mask.sum()),
        "of": len(neighbor_mask),
        "val_without": None,
    }
    keep_indices = np.flatnonzero(~neighbor_mask)
    ground_truth = evaluation.ground_truth.select(keep_indices)

    def evaluate_subset(full: Evaluation) -> Evaluation:
        return evaluate_detections(ground_truth, [full.detections[index] for index in keep_indices.tolist()])

    if ground_truth.not_ignored.any():
        neighbors["val_without"] = evaluate_subset(evaluation).scores
        if semi and baseline:
            remaining_groups = None if groups is None else groups[keep_indices]
            neighbors["gain_without"] = gain(
                evaluate_subset(semi), evaluate_subset(baseline), remaining_groups
            )
    return neighbors | {"note": describe_neighbors(neighbors)}
