"""Evaluate the arms of a run on the validation set, and save the model with the higher mAP."""

from dataclasses import replace
from typing import Any

from semidet.data import Records
from semidet.deploy import MODEL_FILE, SavedModel, save_model
from semidet.engine.distributed import DistributedContext
from semidet.evaluation import Evaluation, evaluate_detections
from semidet.experiments.baseline_comparison import BASELINE, SEMI, BaselineComparison, TeacherWeights
from semidet.experiments.monitoring.final_evaluation import summarize_evaluation
from semidet.experiments.parent_models import START_ROLE, TEACHER_ROLE
from semidet.experiments.run_context import RunContext
from semidet.inference.evaluator import log_max_detections, predict_for_evaluation, raise_max_detections
from semidet.structures.detections import Thresholds
from semidet.utils.device import DeviceConfig, select_device

NO_VALIDATION_NOTE = (
    "There is no validation set, so no labels-only baseline was trained to compare with. "
    "The crossval command can compare without one."
)
WARM_START_NOTE = (
    "Both models started from the earlier model's weights, so the gain counts only this run's unlabeled "
    "images."
)
TEACHER_GAIN_NOTE = (
    "The gain includes all that the teachers brought: their labels, capacity and training time."
)
MODEL_LABELED_VALIDATION_NOTE = (
    "Validation images are model-labelled, so the scores show agreement with that model, not accuracy."
)
LEAKS_KEPT_NOTE = "With leaks=keep, any validation images in the training data inflate the scores."
NO_REFIT_NOTE = "No labels were held out, so there was nothing to refit on."


def evaluate_and_save_best(
    context: RunContext, comparison: BaselineComparison, teacher_weights: dict[str, TeacherWeights]
) -> dict[str, Any]:
    """Evaluate each arm's teacher and save the best one. Every rank must call it.

    Returns:
        The run's summary on the main rank, and an empty dictionary on the others.
    """
    model = comparison.teacher
    distributed = comparison.trainer.distributed
    val = context.data.val
    # Evaluation uses the precision of `semidet.evaluate`, regardless of the training precision.
    device_config = replace(
        select_device(context.config.device), device=comparison.trainer.device_config.device
    )
    evaluations = {}
    for arm, weights in teacher_weights.items():
        model.detector.load_state_dict(weights)
        if val and (evaluation := evaluate_distributed(model, val, device_config, distributed)):
            evaluations[arm] = evaluation
    if not distributed.is_main_process:
        return {}
    if val:
        log_max_detections(val)

    # `max` resolves a tie in favor of the first arm, which is the semi-supervised one.
    best_arm = max(teacher_weights, key=lambda arm: (evaluations[arm].scores["AP"] or 0) if val else 0)
    summary: dict[str, Any] = {"val": evaluations[best_arm].scores if val else None}
    if context.has_baseline:
        summary |= {arm: evaluations[arm].scores for arm in (SEMI, BASELINE)}
        summary |= {"saved": best_arm, "chosen_on": "validation"}
    if notes := _collect_notes(context):
        summary["notes"] = notes
    summary |= summarize_evaluation(
        context.output_directory,
        context.reserved,
        evaluations.get(best_arm),
        evaluations.get(SEMI),
        evaluations.get(BASELINE),
    )

    model.detector.load_state_dict(teacher_weights[best_arm])
    if val:  # Predictions and exports must reproduce the reported scores.
        model = raise_max_detections(model, val)
    lineage = comparison.get_lineage(best_arm)
    save_model(
        replace(model, lineage=lineage, thresholds=Thresholds(**summary["thresholds"])),
        context.output_directory / MODEL_FILE,
    )

    arm_totals = {
        arm: {
            "steps": budget.completed_steps,
            "seconds": budget.setup_seconds + budget.elapsed_seconds,
            "images": budget.image_count,
        }
        for arm, budget in comparison.budgets.items()
    }
    first_arm = next(iter(arm_totals))
    run_totals = {"steps": arm_totals[first_arm]["steps"], "seconds": comparison.metrics.run_seconds}
    parents = [
        {"role": parent.role, "name": parent.name, "images": len(parent.lineage)}
        for parent in context.get_parents(with_unlabeled=best_arm != BASELINE)
    ]
    lineage_summary = {"images": len(lineage), "unknown": list(lineage.external_sources), "parents": parents}
    return run_totals | summary | {"arms": arm_totals, "lineage": lineage_summary}


def evaluate_distributed(
    model: SavedModel, records: Records, device_config: DeviceConfig, distributed: DistributedContext
) -> Evaluation | None:
    """Run inference on one shard of `records` per rank. Only the main rank returns the evaluation."""
    start = len(records) * distributed.rank // distributed.world_size
    stop = len(records) * (distributed.rank + 1) // distributed.world_size
    shards = distributed.gather_on_main(
        predict_for_evaluation(model, records, device_config, slice(start, stop))
    )
    if not distributed.is_main_process:
        return None
    return evaluate_detections(records, [detections for shard in shards for detections in shard])


def _collect_notes(context: RunContext) -> list[str]:
    """Return the caveats that apply to the run's scores."""
    config = context.config
    val = context.data.val
    parent_roles = {parent.role for parent in context.all_parents}
    conditions = {
        NO_VALIDATION_NOTE: config.baseline and context.has_unlabeled and not context.has_baseline,
        WARM_START_NOTE: context.has_baseline and START_ROLE in parent_roles,
        TEACHER_GAIN_NOTE: context.has_baseline and TEACHER_ROLE in parent_roles,
        MODEL_LABELED_VALIDATION_NOTE: val is not None and val.is_model_labeled.any(),
        LEAKS_KEPT_NOTE: val is not None and config.leaks == "keep",
        NO_REFIT_NOTE: config.refit,
    }
    return [note for note, applies in conditions.items() if applies]
