import json
import os
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import yaml
from torch.testing import assert_close

import semidet
from semidet import UserError
from semidet.cli.formatting import format_run
from semidet.data.synthetic import write_labeled_scenes
from semidet.deploy import MODEL_FILE, load_model
from semidet.engine.run_directory import Run, read_run
from semidet.experiments import run_series, self_training, training_run
from tests.api.trained_model import trained
from tests.experiments.interrupts import Killed, before_step
from tests.loopback import LOOPBACK, free_port
from tests.support import TINY

SHORT_RUN = TINY | {"steps": 3, "batch_size": 2, "looks": 0, "threshold": 0.1}
LARGER_STUDENTS = {"generations": 3, "student": {"image_size": 96}, "refit": True}


@contextmanager
def mock_generation_scores(*scores):
    """Set each generation's AP, since three steps of training give no meaningful ranking."""
    with mock.patch.object(
        self_training, "_get_validation_ap", lambda run: scores[int(run.path.name[-1]) - 1]
    ):
        yield


@pytest.fixture(scope="module")
def run(scenes, tmp_path_factory):
    with (
        mock_generation_scores(0.1, 0.3, 0.2),
        mock.patch.object(training_run, "add_model_noise", wraps=training_run.add_model_noise) as noise,
    ):
        run = semidet.train(
            **scenes, **SHORT_RUN, **LARGER_STUDENTS, out=tmp_path_factory.mktemp("generations")
        )
    assert [call.args[1:] for call in noise.call_args_list] == [(0.1, 0.1)] * 3
    return run


def read_settings(directory):
    return yaml.safe_load((directory / "config.yaml").read_text())


def load_state_dict(directory):
    return load_model(directory).detector.state_dict()


def test_each_generation_teaches_the_next(run):
    first, second, third = (read_settings(run.path / f"generation-{number}") for number in (1, 2, 3))
    assert (first["teacher"], first["baseline"], first["image_size"]) == ([], True, [64, 64])
    assert first["burn_in_share"] > 0
    for later, teacher in ((second, "generation-1"), (third, "generation-2")):
        assert later["teacher"] == [str(run.path / teacher)]
        assert (later["baseline"], later["burn_in_share"], later["image_size"]) == (False, 0, [96, 96])


def test_scores_come_from_the_best_generation_and_the_gain_from_the_first(run):
    first, second = (read_run(run.path / f"generation-{number}").summary for number in (1, 2))
    assert json.loads((run.path / "summary.json").read_text()) == run.summary
    assert [row["saved"] for row in run.summary["generations"]] == [False, True, False]
    assert (run.summary["val"], run.summary["gain"]) == (second["val"], first["gain"])
    assert (run.summary["chosen_on"], run.summary["notes"]) == ("validation", [self_training.COMPARISON_NOTE])
    page = (run.path / "report.html").read_text("utf-8")
    text = format_run(run.summary, "")
    assert "The best was chosen on validation" in page
    assert "2 <em>refitted</em>" in page
    assert "Every score on this page is the earlier model" in page
    assert "Generation 2     mAP50-95  30.0   refitted, chosen on validation" in text
    assert text.startswith("These scores are the earlier model's, in generation-2.")


def test_refit_repeats_the_best_generation_on_all_labels(run, scenes):
    best, refit = read_settings(run.path / "generation-2"), read_settings(run.path / "refit")
    assert refit == best
    assert_close(load_state_dict(run.path), load_state_dict(run.path / "refit"), rtol=0, atol=0)
    assert run.summary["refit"] == {"images": 24, "scored": "generation-2"}
    assert run.summary["lineage"]["images"] == 24
    with pytest.raises(UserError, match="labels of 12 of the 12"):
        semidet.eval(scenes["val"], scenes["images"], model=run)


def test_interrupted_generations_resume_to_the_same_model(run, scenes, tmp_path):
    with mock_generation_scores(0.1, 0.3, 0.2):
        with before_step("semi", 1), pytest.raises(Killed):  # Only a student skips burn-in.
            semidet.train(**scenes, **SHORT_RUN, **LARGER_STUDENTS, out=tmp_path)
        assert_close(load_state_dict(tmp_path), load_state_dict(tmp_path / "generation-1"))
        modified_time = (tmp_path / "generation-1/checkpoint.pt").stat().st_mtime_ns
        with pytest.raises(UserError, match="generations was 3, and is now 2"):
            semidet.train(out=tmp_path, resume=True, generations=2)
        resumed = semidet.train(out=tmp_path, resume=True)
    assert (tmp_path / "generation-1/checkpoint.pt").stat().st_mtime_ns == modified_time
    assert (tmp_path / MODEL_FILE).read_bytes() == (run.path / MODEL_FILE).read_bytes()
    assert semidet.train(out=tmp_path, resume=True) == resumed


def test_refit_reports_the_validated_models_score_and_threshold(scenes, tmp_path):
    arguments = scenes | SHORT_RUN | {"unlabeled": None, "start_from": trained(scenes), "refit": True}
    run = semidet.train(**arguments, out=tmp_path)
    expected = semidet.eval(scenes["val"], scenes["images"], model=tmp_path / "before-refit")
    assert run.summary["val"].items() <= expected.items()
    assert "AP" in run.summary["val"]
    assert expected["AP"] > 0
    assert load_model(tmp_path).thresholds.shared == run.summary["thresholds"]["shared"] != 0.5
    assert "generations" not in run.summary


@pytest.mark.parametrize("saved", ["semi", "baseline"])
def test_refit_withholds_nothing_and_repeats_the_saved_arm(scenes, tmp_path, saved):
    def train(*arguments):
        run = training_run.train_model(*arguments)
        return Run(run.path, run.summary | {"saved": saved})

    labeled = write_labeled_scenes(tmp_path / "labels", 40, np.random.default_rng(1))
    arguments = SHORT_RUN | {"threshold": None, "target_precision": 0.9, "refit": True}
    with mock.patch.object(self_training, "train_model", train):
        run = semidet.train(labeled, scenes["unlabeled"], **arguments, out=tmp_path / "run")
    refit = run.path / "refit"
    assert json.loads((refit / "evidence/data.json").read_text())["labeled"]["images"] == 40
    assert list(read_run(refit).summary["arms"]) == ["semi" if saved == "semi" else "labels"]
    assert read_settings(refit)["target_precision"] is None
    assert read_settings(refit)["threshold"] == 1  # No threshold reached the target precision.


def test_without_validation_the_last_generation_is_saved_without_a_refit(scenes, tmp_path):
    run = semidet.train(
        **scenes | {"val": None}, **SHORT_RUN, holdout=0, generations=2, refit=True, out=tmp_path
    )
    assert_close(load_state_dict(tmp_path), load_state_dict(tmp_path / "generation-2"))
    assert not {"refit", "chosen_on"} & set(run.summary)
    assert "nothing to refit" in format_run(run.summary, "")


def test_runs_divide_the_remaining_minutes(scenes, tmp_path):
    """Only the runs advance the mocked clock, and the first one overruns by a minute."""
    now = [0.0]
    budgets = []

    def train(config, data, directory, start_time):
        budgets.append(config.minutes)
        now[0] += 60 * config.minutes + 60 * (len(budgets) == 1)
        if len(budgets) == 3:
            raise Killed
        return Run(directory, {"seconds": 0, "val": None})

    with (
        mock.patch("time.monotonic", lambda: now[0]),
        mock.patch.object(run_series, "SUMMARY_RESERVE_SECONDS", 0),
        mock.patch.multiple(self_training, train_model=train, _save_final_model=mock.DEFAULT),
        pytest.raises(Killed),
    ):
        semidet.train(**scenes, **TINY, minutes=35, burn_in_share=0.5, generations=3, out=tmp_path)
    assert budgets == [15, 9.5, 9.5]


def test_generations_run_in_two_processes(scenes, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launcher += ["--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    options = [f"--{key}={value}" for key, value in (scenes | {"out": tmp_path, "generations": 2}).items()]
    command = ["-m", "semidet", "train", *options, *(f"{key}={value}" for key, value in SHORT_RUN.items())]
    result = subprocess.run(
        [sys.executable, *launcher, *command, "refit=true"],
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Generation 2") == 1
    assert read_settings(tmp_path / "generation-2")["devices"] == 2
    assert len(load_model(tmp_path).lineage) == 24


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"generations": 0}, "generations=0"),
        ({"unlabeled": None}, "`generations=2` needs unlabeled images"),
        ({"student": {"flip": False}}, "Give only these keys"),
        ({"student": {"rois": 1}}, "rois=1"),
        ({"student": {"weights": "none.pth"}}, "none.pth"),
        ({"student": {"rois": 64}, "generations": 1}, "is for later generations"),
        ({"val": ..., "leaks": "keep"}, "could not be a teacher"),
        ({"steps": None, "minutes": 0.01}, "too little time for generation-1. Increase it.$"),
    ],
)
def test_invalid_input_is_rejected_before_the_first_generation(scenes, tmp_path, overrides, message):
    overrides = {key: scenes["labeled"] if value is ... else value for key, value in overrides.items()}
    with pytest.raises(UserError, match=message):
        semidet.train(**scenes | SHORT_RUN | {"generations": 2} | overrides, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
