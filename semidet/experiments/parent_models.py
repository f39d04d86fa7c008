"""The saved models that initialize or teach a run, and the lineage that the run inherits."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from semidet.config.resolve import ResolvedConfig
from semidet.config.train_config import WEIGHT_KEYWORDS, TrainConfig
from semidet.data import Records, TrainingData
from semidet.data.lineage.leak_check import check_no_validation_leak
from semidet.data.lineage.lineage import Lineage
from semidet.deploy import get_model_name, get_model_path, is_external_weights_file, read_header
from semidet.experiments.reserved_splits import ReservedSplits
from semidet.utils.text import format_count

START_ROLE = "start"
TEACHER_ROLE = "teacher"


@dataclass(frozen=True)
class ParentModel:
    """A saved model whose training labels reach the run.

    Attributes:
        role: `START_ROLE` or `TEACHER_ROLE`.
        argument: The argument that named the model, as messages spell it.
        source: The value of that argument.
        digest: The SHA-256 of the model file.
    """

    role: str
    argument: str
    source: str
    name: str
    lineage: Lineage
    digest: str


def read_parents(config: TrainConfig) -> tuple[ParentModel, ...]:
    """Return the initial model, if it is one that semidet saved, and then the teachers."""
    teachers = tuple(_read_parent(TEACHER_ROLE, "`teacher`", source) for source in config.teacher)
    # A saved model passes on its lineage whether `start_from` or `weights` names it.
    has_weights_file = config.weights not in WEIGHT_KEYWORDS and Path(config.weights).is_file()
    initial_source = config.start_from or (config.weights if has_weights_file else None)
    if initial_source is None or is_external_weights_file(Path(initial_source)):
        return teachers
    argument = "`start_from`" if config.start_from else "weights="
    return _read_parent(START_ROLE, argument, initial_source), *teachers


def merge_parent_lineages(parents: Iterable[ParentModel]) -> Lineage:
    lineage = Lineage()
    for parent in parents:
        lineage = lineage.inherit(parent.lineage, parent.name)
    return lineage


def build_run_lineage(
    data: TrainingData, reserved: ReservedSplits, parents: Iterable[ParentModel]
) -> Lineage:
    """Return the lineage of the run's training labels, excluding that of `parents`.

    Raises:
        UserError: If a parent, or a model that generated training labels, has trained on validation labels.
    """
    for parent in parents:
        check_no_validation_leak(parent.lineage, data.val, parent.argument, parent.source)
    labeled = data.labeled
    # The calibration split sets the pseudo-label threshold, so its labels also reach the model.
    if reserved.calibration:
        labeled = Records.concatenate([labeled, reserved.calibration])
    check_no_validation_leak(
        Lineage.from_label_provenance(labeled), data.val, "`labeled`", "holds labels from a model that"
    )
    return Lineage.from_records(labeled, data.val)


def add_pretrained_source(
    lineage: Lineage, config: ResolvedConfig, parents: Iterable[ParentModel]
) -> Lineage:
    """Return `lineage` with the run's initial weights recorded, if their training data is unknown."""
    if config.weights == "random" or any(parent.role == START_ROLE for parent in parents):
        return lineage
    if config.weights == "pretrained":
        return lineage.with_external_sources(f"{config.model} ({config.backbone})")
    return lineage.with_external_sources(Path(config.weights).name)


def add_lineage_overlap_notes(
    data: TrainingData, reserved: ReservedSplits, parents: tuple[ParentModel, ...]
) -> TrainingData:
    """Return `data` with a note for each parent that has trained on a reserved split.

    This is not an error, because those splits only measure pseudo-labels and give no validation score.
    """
    splits = {"target_precision": reserved.calibration, "pool_sample": reserved.pool_sample}
    notes = [
        f"The lineage of {parent.name} holds {format_count(len(overlap), 'image')} on which {key} measures "
        "precision, which may therefore be overestimated."
        for key, records in splits.items()
        for parent in parents
        if records and (overlap := parent.lineage.find_images(records))
    ]
    return replace(data, split_notes=(*data.split_notes, *notes))


def _read_parent(role: str, argument: str, source: str) -> ParentModel:
    path = get_model_path(Path(source))
    lineage = read_header(path).lineage
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return ParentModel(role, argument, source, get_model_name(path), lineage, digest)
