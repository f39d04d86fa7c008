"""Complete runs in real processes, which communicate over gloo on the loopback address."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

import semidet
from semidet.engine.checkpoint import read_checkpoint
from semidet.experiments import training_run
from tests.experiments.fault_injection import run_rank_and_terminate_parent
from tests.experiments.interrupts import SHORT_RUN_SETTINGS, read_metrics
from tests.loopback import LOOPBACK, free_port

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

TIMEOUT_SECONDS = 900  # Only a deadlock reaches it.


@contextmanager
def start_process(launcher, scenario, root, scenes, log_path, environment):
    arguments = [f"--{key}={path}" for key, path in scenes.items()]
    arguments += [f"{key}={value}" for key, value in SHORT_RUN_SETTINGS.items()]
    command = [
        sys.executable,
        *launcher,
        "-m",
        "tests.experiments.fault_injection",
        scenario,
        str(root),
        *arguments,
    ]
    with log_path.open("w") as file:
        process = subprocess.Popen(
            command, cwd=Path(__file__).parents[2], env=os.environ | environment, stdout=file, stderr=file
        )
    try:
        yield process
    finally:
        process.terminate()
        process.wait(TIMEOUT_SECONDS)


def read_state(directory):
    return read_checkpoint(directory / "checkpoint.pt")["state"]


def assert_runs_equal(first, second):
    assert (first / "model.safetensors").read_bytes() == (second / "model.safetensors").read_bytes()
    assert read_metrics(first) == read_metrics(second)


def test_sigkill_during_a_write_preserves_the_last_checkpoint(scenes, tmp_path):
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with start_process((), "write", tmp_path, scenes, tmp_path / "log", threads) as process:
        assert process.wait(TIMEOUT_SECONDS) == -signal.SIGKILL
    assert (tmp_path / "killed/checkpoint.pt.partial").exists()
    assert read_state(tmp_path / "killed")["budgets"]["semi"]["completed_steps"] == 4
    assert len(semidet.load(tmp_path / "killed").classes) == 4
    semidet.train(out=tmp_path / "killed", resume=True)
    assert_runs_equal(
        tmp_path / "killed",
        semidet.train(**scenes, **SHORT_RUN_SETTINGS, out=tmp_path / "uninterrupted").path,
    )


@pytest.fixture(scope="module")
def stopped(scenes, tmp_path_factory):
    """Run with `devices=2`, and send SIGTERM to the parent process."""
    root = tmp_path_factory.mktemp("ranks")
    with (
        mock.patch.dict(os.environ, LOOPBACK),
        mock.patch.object(training_run, "_run_rank", run_rank_and_terminate_parent),
        pytest.raises(SystemExit) as exit_info,
    ):
        semidet.train(**scenes, **SHORT_RUN_SETTINGS, devices=2, out=root / "stopped")
    return root, exit_info.value.code, read_state(root / "stopped")


@pytest.fixture(scope="module")
def nodes(scenes, stopped):
    """On two torchrun nodes: complete two runs, resume the stopped one, and kill node 1 during another."""
    root = stopped[0]
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    launcher += ["--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    with ExitStack() as stack:
        processes = [
            stack.enter_context(
                start_process(
                    [*launcher, f"--node-rank={node}"], "node", root, scenes, root / f"{node}.log", LOOPBACK
                )
            )
            for node in range(2)
        ]
        statuses = [process.wait(TIMEOUT_SECONDS) for process in processes]
    return root, statuses, [(root / f"{node}.log").read_text() for node in range(2)]


def test_sigterm_stops_and_saves_every_rank(stopped):
    _, status, saved = stopped
    assert (status, saved["budgets"]["semi"]["completed_steps"]) == (128 + signal.SIGTERM, 6)
    first, second = (rank["now"]["random"]["cpu"] for rank in saved["ranks"])
    assert not torch.equal(first, second)


def test_two_nodes_complete_a_run_and_only_the_first_logs(nodes, scenes):
    root, _, (first, second) = nodes
    assert (root / "uninterrupted/summary.json").exists(), first + second
    summary = json.loads((root / "uninterrupted/summary.json").read_text())
    assert summary["verdict"] in first
    assert "AP50" not in second
    assert [(line["arm"], line["step"]) for line in read_metrics(root / "uninterrupted")][-1] == (
        "baseline",
        10,
    )
    unsharded_scores = semidet.eval(scenes["val"], scenes["images"], root / "uninterrupted")
    assert unsharded_scores["AR100"] > 0
    assert summary["val"]["AR100"] == pytest.approx(unsharded_scores["AR100"])


def test_two_ranks_resume_exactly(nodes):
    assert_runs_equal(nodes[0] / "stopped", nodes[0] / "uninterrupted")


def test_two_ranks_share_the_offline_labeling_and_use_only_common_models(nodes):
    summary = json.loads((nodes[0] / "labeler/summary.json").read_text())["offline_labeler"]
    assert [part["status"] for part in summary["parts"]] == ["used", "used", "unavailable", "unavailable"]
    assert sorted(read_state(nodes[0] / "labeler")["offline_labeling"]["stored_indices"]) == list(range(12))


def test_failure_of_one_node_terminates_the_other_with_an_error(nodes):
    root, statuses, _ = nodes
    assert 0 not in statuses
    assert read_state(root / "killed")["budgets"]["semi"]["completed_steps"] == 4
    assert not (root / "killed/summary.json").exists()
