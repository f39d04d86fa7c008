import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import semidet
from semidet.config.train_config import TrainConfig
from semidet.data.synthetic import SHAPES, write_labeled_scenes
from semidet.engine.distributed import DistributedContext
from semidet.evaluation import Diagnostic
from semidet.experiments.monitoring.schedule import build_evaluation_schedule
from semidet.experiments.offline_labeling import OfflineLabeling
from tests.data.samples import write_video
from tests.support import TINY

SHORT_RUN = TINY | {"steps": 10, "batch_size": 4, "baseline": False}
# Long enough to fill a window of pseudo-box counts.
ACCEPT_ALL_RUN = SHORT_RUN | {"steps": 20, "burn_in_share": 0.2, "threshold": 0}


def read_metrics(run):
    return [json.loads(line) for line in (run.path / "metrics.jsonl").read_text().splitlines()]


def have_equal_weights(first, second):
    first_state, second_state = (load_file(run.path / "model.safetensors") for run in (first, second))
    return all(torch.equal(first_state[name], second_state[name]) for name in first_state)


@pytest.fixture(scope="module")
def accept_all_run(scenes, tmp_path_factory):
    return semidet.train(**scenes, **ACCEPT_ALL_RUN, out=tmp_path_factory.mktemp("flooded"))


def test_monitoring_does_not_change_the_weights(scenes, accept_all_run, tmp_path):
    unmonitored = semidet.train(**scenes, **ACCEPT_ALL_RUN, looks=0, out=tmp_path)
    assert not any("teacher_ap" in record for record in read_metrics(unmonitored))
    assert have_equal_weights(accept_all_run, unmonitored)


def test_evaluations_span_from_burn_in_to_the_last_step(accept_all_run):
    evaluations = [record for record in read_metrics(accept_all_run) if "teacher_ap" in record]
    first_semi_supervised_step = next(
        record["step"] for record in read_metrics(accept_all_run) if "accepted_fraction" in record
    )
    assert len(evaluations) == 3
    assert evaluations[0]["step"] == first_semi_supervised_step
    assert {
        record["accepted_fraction"]
        for record in read_metrics(accept_all_run)
        if "accepted_fraction" in record
    } == {1}
    last = evaluations[-1]
    assert (last["step"], last["mean_threshold"]) == (20, 0)
    assert all(0 <= last[key] <= 1 for key in ("student_ap", "pseudo_precision", "pseudo_recall"))
    for key in ("class_shares", "labeled_shares"):
        assert tuple(last[key]) == SHAPES
        assert sum(last[key].values()) == pytest.approx(1, abs=1e-3)


def test_last_class_distribution_precedes_supervised_finetuning(scenes, tmp_path, monkeypatch):
    # Every record fills a window, which leaves the last one without unlabeled images.
    monkeypatch.setattr("semidet.experiments.monitoring.monitor.MIN_WINDOW_BOXES", 1)
    monkeypatch.setattr("semidet.experiments.baseline_comparison.LOG_INTERVAL_STEPS", 1)
    last = read_metrics(semidet.train(**scenes, **ACCEPT_ALL_RUN, looks=0, out=tmp_path))[-1]
    assert "accepted_fraction" not in last
    assert sum(last["class_shares"].values()) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("steps", [1_000, 10_000, 1_000_000])
@pytest.mark.parametrize("side", [192, 1000])
def test_evaluation_costs_a_small_fraction_of_any_run(steps, side):
    schedule = build_evaluation_schedule(TrainConfig(batch_size=4), steps // 2, 0.5, side**2, 0)
    assert len(schedule.looks) >= 3
    assert len(schedule.looks) * 3 * schedule.images < 0.1 * 4 * steps


def test_diagnostics_reach_the_summary_the_report_and_tensorboard(accept_all_run):
    diagnostic_names = [diagnostic["name"] for diagnostic in accept_all_run.summary["conditions"]]
    assert {"weak teacher", "flooding"} <= set(diagnostic_names)
    assert diagnostic_names == [
        name for record in read_metrics(accept_all_run) for name in record.get("conditions", [])
    ]
    page = (accept_all_run.path / "report.html").read_text("utf-8")
    assert all(text in page for text in ("What to do", "Strong view of", "Pseudo-label precision"))
    events = EventAccumulator(str(accept_all_run.path / "tensorboard")).Reload()
    assert len(events.Scalars("teacher_ap")) == 3


@pytest.mark.parametrize(
    ("has_stored_labels", "unlabeled_fraction", "expected"),
    [(False, 1, ["weak teacher", "confirmation bias"]), (False, 0, ["weak teacher"]), (True, 1, [])],
)
def test_teacher_diagnostics_apply_only_where_it_labels_alone(
    scenes, tmp_path, monkeypatch, has_stored_labels, unlabeled_fraction, expected
):
    diagnostics = [Diagnostic("weak teacher", ""), Diagnostic("confirmation bias", "")]
    monkeypatch.setattr("semidet.experiments.monitoring.monitor.check_looks", lambda _: diagnostics)
    monkeypatch.setattr(OfflineLabeling, "max_unlabeled_fraction", unlabeled_fraction)
    if has_stored_labels:
        store = SimpleNamespace(load_pseudo_boxes=lambda pairs: (None, [False] * len(pairs)))
        monkeypatch.setattr(
            OfflineLabeling, "start", lambda self, *_: self._trainer.model.attach_stored_labels(store)
        )
    settings = SHORT_RUN | {"steps": 3, "threshold": 0.99, "looks": 2, "look_images": 2}
    run = semidet.train(**scenes, **settings, out=tmp_path)
    assert [diagnostic["name"] for diagnostic in run.summary["conditions"]] == expected


def test_target_precision_uses_calibration_labels_and_not_validation(scenes, tmp_path, monkeypatch):
    rng = np.random.default_rng(1)
    ground_truth_counts = []

    def get_increasing_threshold(quality, precision):
        # An untrained teacher reaches no precision, which would leave nothing to compare.
        ground_truth_counts.append(quality.ground_truth_count)
        return len(ground_truth_counts) / 1000

    monkeypatch.setattr(
        "semidet.experiments.monitoring.monitor.threshold_for_precision", get_increasing_threshold
    )
    labeled, other_val = (
        write_labeled_scenes(tmp_path / name, image_count, rng)
        for name, image_count in (("labeled", 30), ("other", 6))
    )
    sources = scenes | {"labeled": labeled, "images": None, "target_precision": 0.9}
    first = semidet.train(**sources, **SHORT_RUN, out=tmp_path / "first")
    first_run_counts = list(ground_truth_counts)
    ground_truth_counts.clear()
    second = semidet.train(**sources | {"val": other_val}, **SHORT_RUN, out=tmp_path / "second")
    assert first_run_counts == ground_truth_counts
    assert len(first_run_counts) == 3
    assert have_equal_weights(first, second)
    assert read_metrics(first)[-1]["mean_threshold"] == pytest.approx(0.003)


def test_every_rank_uses_the_threshold_of_rank_zero(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr("semidet.experiments.monitoring.monitor.threshold_for_precision", lambda *_: 0.75)
    monkeypatch.setattr(
        DistributedContext, "all_gather", lambda _, value: [0.25, value] if value == 0.75 else [value]
    )
    labeled = write_labeled_scenes(tmp_path / "labeled", 30, np.random.default_rng(1))
    sources = scenes | {"labeled": labeled, "images": None, "target_precision": 0.9}
    run = semidet.train(**sources, **SHORT_RUN | {"steps": 3}, looks=0, out=tmp_path / "run")
    assert read_metrics(run)[-1]["mean_threshold"] == 0.25


def test_video_frames_are_named_by_timestamp(scenes, tmp_path):
    clip = write_video(
        tmp_path / "clip.avi", np.random.default_rng(0).integers(0, 256, (3, 64, 64, 3), "u1"), 2
    )
    run = semidet.train(**scenes | {"unlabeled": clip}, **SHORT_RUN, out=tmp_path / "run")
    assert "clip.avi at 0.5 s" in (run.path / "report.html").read_text("utf-8")


def test_pool_sample_replaces_a_missing_validation_set(scenes, tmp_path):
    sources = scenes | {"val": None, "holdout": 0, "pool_sample": scenes["val"]}
    last = read_metrics(semidet.train(**sources, **SHORT_RUN, threshold=0, looks=2, out=tmp_path))[-1]
    assert {"teacher_ap", "pool_precision", "pool_recall"} <= last.keys()
    assert "pseudo_precision" not in last
