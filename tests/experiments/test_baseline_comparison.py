import shutil
import signal
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import semidet
from semidet import UserError
from semidet.api import train
from semidet.config.train_config import load_config
from semidet.data import prepare_training_data
from semidet.engine import trainer
from semidet.engine.checkpoint import read_checkpoint
from semidet.experiments import baseline_comparison, model_selection, time_budget, training_run
from semidet.experiments.run_context import build_run_context
from tests.data.samples import BOX, make_coco_document, write_file, write_scenes
from tests.experiments.interrupts import SHORT_RUN_SETTINGS, before_step, read_metrics


def read_teacher_weights(run):
    state = read_checkpoint(run.path / "checkpoint.pt")["state"]
    models = state["shared"]["now"]["models"].items()
    current_teacher = {
        key.removeprefix("teacher."): value for key, value in models if key.startswith("teacher.")
    }
    return state["finished"] | {state["stage"]: current_teacher}


@pytest.fixture(scope="module")
def run(scenes, tmp_path_factory):
    return semidet.train(**scenes, **SHORT_RUN_SETTINGS, out=tmp_path_factory.mktemp("run"))


def test_step_budget_gives_both_arms_equal_steps_and_images(run):
    semi, baseline = (run.summary["arms"][arm] for arm in ("semi", "baseline"))
    assert semi["steps"] == baseline["steps"] == run.summary["steps"] == 10
    assert semi["images"] == baseline["images"] == 2 * 10
    lines = read_metrics(run.path)
    assert [(line["arm"], line["step"]) for line in lines] == [("semi", 4), ("semi", 10), ("baseline", 10)]
    assert ["unlabeled_loss_classifier" in line for line in lines] == [False, True, False]
    assert run.summary["gain"]["AP"] == pytest.approx(
        run.summary["semi"]["AP"] - run.summary["baseline"]["AP"]
    )
    assert "12 validation images" in run.summary["verdict"]


def test_baseline_is_independent_of_the_unlabeled_images(run, scenes, tmp_path):
    unlabeled_directory = shutil.copytree(scenes["unlabeled"], tmp_path / "frames")
    (unlabeled_directory / "3.png").unlink()
    original_weights = read_teacher_weights(run)
    modified_weights = read_teacher_weights(
        semidet.train(
            **scenes | {"unlabeled": unlabeled_directory}, **SHORT_RUN_SETTINGS, out=tmp_path / "run"
        )
    )
    assert_close(original_weights["baseline"], modified_weights["baseline"], rtol=0, atol=0)
    assert not all(
        torch.equal(value, modified_weights["semi"][key]) for key, value in original_weights["semi"].items()
    )


def test_semi_supervised_arm_is_independent_of_the_baseline(run, scenes, tmp_path):
    single_arm_run = semidet.train(**scenes, **SHORT_RUN_SETTINGS, no_baseline=True, out=tmp_path)
    assert_close(load_file(tmp_path / "model.safetensors"), read_teacher_weights(run)["semi"], rtol=0, atol=0)
    assert not {"semi", "baseline", "gain", "verdict"} & single_arm_run.summary.keys()


def test_baseline_without_burn_in_equals_a_supervised_run(scenes, tmp_path):
    settings = scenes | SHORT_RUN_SETTINGS | {"steps": 3, "burn_in_share": 0}
    two_arm_run = semidet.train(**settings, out=tmp_path / "both")
    supervised_settings = settings | {
        "unlabeled": None,
        "batch_size": two_arm_run.summary["arms"]["semi"]["images"] // 3,
    }
    expected = read_teacher_weights(semidet.train(**supervised_settings, out=tmp_path / "alone"))["labels"]
    assert_close(read_teacher_weights(two_arm_run)["baseline"], expected, rtol=0, atol=0)


@pytest.mark.parametrize(("aps", "expected_arm"), [((0.1, 0.2), "baseline"), ((0.2, 0.1), "semi")])
def test_arm_with_the_higher_ap_is_saved(run, tmp_path, monkeypatch, aps, expected_arm):
    evaluate = model_selection.evaluate_distributed
    aps = iter(aps)

    def evaluate_with_fixed_ap(*arguments):
        evaluation = evaluate(*arguments)
        evaluation.scores["AP"] = next(aps)
        return evaluation

    monkeypatch.setattr(model_selection, "evaluate_distributed", evaluate_with_fixed_ap)
    shutil.copytree(run.path, tmp_path / "run", ignore=shutil.ignore_patterns("summary.json"))
    resumed = semidet.train(out=tmp_path / "run", resume=True)
    assert (resumed.summary["saved"], resumed.summary["chosen_on"]) == (expected_arm, "validation")
    assert resumed.summary["val"] == resumed.summary[expected_arm]
    assert_close(
        load_file(resumed.path / "model.safetensors"), read_teacher_weights(run)[expected_arm], rtol=0, atol=0
    )


def test_time_budget_gives_both_arms_equal_time_across_a_resume(scenes, tmp_path, monkeypatch):
    """On a fake clock: setup takes 10 s, a supervised step 2 s, a semi-supervised 4 s, monitoring 6 s."""
    now = [0.0]
    next_batch = baseline_comparison.BaselineComparison._next_batch
    build_model = training_run.build_teacher_student

    def with_duration(get_seconds, function):
        def timed_function(*arguments):
            now[0] += get_seconds(*arguments)
            return function(*arguments)

        return timed_function

    for module in (trainer, time_budget, training_run, train):
        monkeypatch.setattr(module, "time", mock.Mock(monotonic=lambda: now[0]))
    monkeypatch.setattr(training_run, "build_teacher_student", with_duration(lambda *_: 10, build_model))
    monkeypatch.setattr(
        baseline_comparison.BaselineComparison,
        "_next_batch",
        with_duration(lambda comparison: 4 if comparison.stage == "semi" else 2, next_batch),
    )
    monkeypatch.setattr(
        baseline_comparison.Monitor,
        "extend_record",
        with_duration(
            lambda _, record: 6 * (record["progress"] < 1), baseline_comparison.Monitor.extend_record
        ),
    )
    send_sigint = partial(signal.raise_signal, signal.SIGINT)
    with before_step("semi", 10, send_sigint), pytest.raises(KeyboardInterrupt):
        semidet.train(**scenes, **SHORT_RUN_SETTINGS | {"steps": None}, minutes=1.6, out=tmp_path)
    arm_totals = semidet.train(out=tmp_path, resume=True).summary["arms"]
    semi = arm_totals["semi"]
    baseline = arm_totals["baseline"]
    burn_in_steps = read_metrics(tmp_path)[0]["step"]
    assert semi["seconds"] == 10 + 2 * burn_in_steps + 4 * (semi["steps"] - burn_in_steps)
    assert baseline["seconds"] == 2 * baseline["steps"] == pytest.approx(semi["seconds"], abs=2)
    assert 85 <= now[0] - 10 <= 96  # The setup after resuming is not counted.


def test_missing_validation_set_skips_the_baseline_with_a_note(scenes, tmp_path):
    summary = semidet.train(
        **scenes | {"val": None}, **SHORT_RUN_SETTINGS | {"steps": 2}, holdout=0, out=tmp_path
    ).summary
    assert list(summary["arms"]) == ["semi"]
    assert "no validation set" in summary["notes"][0]


def test_out_of_memory_error_has_a_remedy_and_preserves_the_checkpoint(run, scenes, tmp_path):
    allocate_too_much = partial(torch.empty, 2**60, dtype=torch.uint8)
    with (
        before_step("semi", 6, allocate_too_much),
        pytest.raises(UserError, match=r"batch_size=2 at 64 x 64.* with a smaller"),
    ):
        semidet.train(**scenes, **SHORT_RUN_SETTINGS, out=tmp_path)
    with before_step("semi", 6, partial(torch.empty, -1)), pytest.raises(RuntimeError, match="negative"):
        semidet.train(out=tmp_path, resume=True)
    assert_close(
        read_teacher_weights(semidet.train(out=tmp_path, resume=True)),
        read_teacher_weights(run),
        rtol=0,
        atol=0,
    )


def test_validation_split_without_boxes_is_rejected_before_training(scenes, tmp_path):
    splits = {"train": {"a.png": [("sign", BOX)], "b.png": [("sign", BOX)]}, "valid": {"c.png": []}}
    for seed, (split, labels) in enumerate(splits.items()):
        write_scenes(tmp_path / "export" / split, labels, 10 * seed)
        content = make_coco_document(labels) | {"categories": [{"id": 1, "name": "sign"}]}
        write_file(tmp_path / "export" / split / "_annotations.coco.json", content)
    with pytest.raises(UserError, match="no box to score"):
        semidet.train(tmp_path / "export", scenes["unlabeled"], **SHORT_RUN_SETTINGS, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_notes_flag_model_labeled_or_leaked_validation_data(scenes, tmp_path):
    data = prepare_training_data(**scenes)
    context = build_run_context(load_config(None, scenes | SHORT_RUN_SETTINGS), data, tmp_path, 0)
    assert model_selection._collect_notes(context) == []
    model_labeled_data = replace(data, val=data.val.with_provenance(["m"] * 12, {}))
    assert model_selection._collect_notes(replace(context, data=model_labeled_data)) == [
        model_selection.MODEL_LABELED_VALIDATION_NOTE
    ]
    keep_leaks_config = context.config.model_copy(update={"leaks": "keep"})
    assert model_selection._collect_notes(replace(context, config=keep_leaks_config)) == [
        model_selection.LEAKS_KEPT_NOTE
    ]
