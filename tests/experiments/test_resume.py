import errno
import json
import lzma
import os
import shutil
import signal
from functools import partial

import pytest
from torch.testing import assert_close

import semidet
from semidet.engine.checkpoint import FORMAT_VERSION, read_checkpoint, write_tensors
from semidet.engine.model_loading import load_run_model
from semidet.engine.run_directory import lock_output_directory
from semidet.experiments import baseline_comparison
from tests.experiments import example_checkpoint
from tests.experiments.interrupts import SHORT_RUN_SETTINGS, Killed, before_step, read_metrics

MONITORED_RUN = SHORT_RUN_SETTINGS | {"looks": 2}


@pytest.fixture(scope="module", autouse=True)
def _short_log_interval():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(baseline_comparison, "LOG_INTERVAL_STEPS", 3)
        yield


@pytest.fixture(scope="module")
def uninterrupted(scenes, tmp_path_factory):
    return semidet.train(**scenes, **MONITORED_RUN, out=tmp_path_factory.mktemp("uninterrupted"))


@pytest.fixture(scope="module")
def stopped(scenes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stopped")
    with (
        before_step("semi", 5, partial(signal.raise_signal, signal.SIGINT)),
        pytest.raises(KeyboardInterrupt),
    ):
        semidet.train(**scenes, **MONITORED_RUN, out=directory)
    return directory


def snapshot_files(directory):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.rglob("*") if path.is_file()
    }


def read_state(directory):
    return read_checkpoint(directory / "checkpoint.pt")["state"]


def assert_resume_matches(uninterrupted, directory, **arguments):
    run = semidet.train(out=directory, resume=True, **arguments)
    assert (directory / "model.safetensors").read_bytes() == (
        uninterrupted.path / "model.safetensors"
    ).read_bytes()
    actual = read_state(directory)
    expected = read_state(uninterrupted.path)
    assert_close(actual["finished"], expected["finished"], rtol=0, atol=0)
    assert_close(actual["shared"]["now"]["models"], expected["shared"]["now"]["models"], rtol=0, atol=0)
    assert read_metrics(directory) == read_metrics(uninterrupted.path)
    assert run.summary["gain"] == uninterrupted.summary["gain"]
    assert run.summary["unlabeled_images"] == uninterrupted.summary["unlabeled_images"]
    assert set(run.summary["events"]) >= set(uninterrupted.summary["events"])


@pytest.mark.parametrize(
    ("stage", "step", "saved_step"), [("burn-in", 4, 0), ("semi", 8, 4), ("baseline", 8, 10)]
)
def test_kill_loses_only_the_steps_since_the_last_checkpoint(
    scenes, uninterrupted, tmp_path, stage, step, saved_step
):
    with before_step(stage, step), pytest.raises(Killed):
        semidet.train(**scenes, **MONITORED_RUN, out=tmp_path)
    assert (
        read_state(tmp_path)["budgets"]["semi"]["completed_steps"] if read_state(tmp_path) else 0
    ) == saved_step
    assert not (tmp_path / "summary.json").exists()
    assert_resume_matches(uninterrupted, tmp_path, **scenes, **MONITORED_RUN)


def test_run_killed_in_every_stage_resumes_from_periodic_checkpoints(
    scenes, uninterrupted, tmp_path, monkeypatch
):
    monkeypatch.setattr(baseline_comparison, "CHECKPOINT_INTERVAL_SECONDS", 0)
    seconds = 0
    for stage, step in [("burn-in", 3), ("semi", 8), ("baseline", 8)]:
        with before_step(stage, step), pytest.raises(Killed):
            semidet.train(**scenes, **MONITORED_RUN, out=tmp_path, resume=True)
        saved = read_state(tmp_path)
        assert saved["budgets"]["semi" if stage == "burn-in" else stage]["completed_steps"] == step - 1
        assert saved["metrics"]["seconds"] > seconds
        seconds = saved["metrics"]["seconds"]
    assert_resume_matches(uninterrupted, tmp_path)


def test_sigint_saves_the_checkpoint_model_and_report(stopped, uninterrupted, tmp_path):
    assert read_state(stopped)["budgets"]["semi"]["completed_steps"] == 5
    assert len(semidet.load(stopped).classes) == 4
    assert (stopped / "report.html").exists()
    assert_resume_matches(uninterrupted, shutil.copytree(stopped, tmp_path / "moved"))


def test_full_disk_preserves_the_last_checkpoint_and_model(stopped, uninterrupted, tmp_path, monkeypatch):
    directory = shutil.copytree(stopped, tmp_path / "run")
    original_fsync = os.fsync

    def fail_on_large_files(descriptor):
        if os.fstat(descriptor).st_size > 500_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        original_fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(semidet.UserError, match=r"No space.*`resume=True`"):
        patch.setattr(os, "fsync", fail_on_large_files)
        semidet.train(out=directory, resume=True)
    for name in ("checkpoint.pt", "model.safetensors"):
        assert (directory / name).read_bytes() == (stopped / name).read_bytes()
    assert not list(directory.glob("*.partial"))
    assert_resume_matches(uninterrupted, directory)


def test_changed_settings_and_data_are_reported_and_no_file_is_modified(
    stopped, uninterrupted, scenes, tmp_path
):
    coco = json.loads(scenes["labeled"].read_text())
    coco["annotations"][0]["bbox"][2] -= 1
    (tmp_path / "labels.json").write_text(json.dumps(coco))
    unlabeled_directory = shutil.copytree(scenes["unlabeled"], tmp_path / "frames")
    (unlabeled_directory / "3.png").unlink()
    for directory in (stopped, uninterrupted.path):
        initial_files = snapshot_files(directory)
        with pytest.raises(semidet.UserError) as error:
            semidet.train(
                tmp_path / "labels.json",
                unlabeled_directory,
                out=directory,
                resume=True,
                steps=20,
                cache_gb=1,
            )
        steps_line, labels_line, unlabeled_line = str(error.value).splitlines()[1:]
        assert "steps was 10, and is now 20" in steps_line
        assert "`labeled`" in labels_line and "boxes or classes differ" in labels_line
        assert "were 12 images, and are now 11 images" in unlabeled_line
        assert snapshot_files(directory) == initial_files


def test_resuming_a_finished_run_changes_nothing(uninterrupted, scenes):
    initial_files = snapshot_files(uninterrupted.path)
    assert semidet.train(**scenes, **MONITORED_RUN, out=uninterrupted.path, resume=True) == uninterrupted
    assert snapshot_files(uninterrupted.path) == initial_files


def test_stopped_run_is_not_overwritten(stopped, scenes):
    with pytest.raises(semidet.UserError, match="Pass `resume=True`"):
        semidet.train(**scenes, **MONITORED_RUN, out=stopped)


@pytest.mark.parametrize("resume", [False, True])
def test_locked_directory_is_rejected(stopped, resume):
    with lock_output_directory(stopped, resume=True):
        for _ in range(2):  # The first rejection must not release the lock.
            with pytest.raises(semidet.UserError, match="in use by another run"):
                semidet.train(out=stopped, resume=resume)


def test_resume_rejects_a_directory_of_unrelated_files(scenes, tmp_path):
    (tmp_path / "config.yaml").write_text("steps: 3")
    with pytest.raises(semidet.UserError, match=r"no checkpoint\.pt to resume from"):
        semidet.train(**scenes, **SHORT_RUN_SETTINGS, out=tmp_path, resume=True)
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]


def write_example(directory, version, data):
    """Write the example checkpoint with `data` as its data summary, and return its settings."""
    path = directory / "checkpoint.pt"
    path.write_bytes(lzma.decompress(example_checkpoint.get_example_path(version).read_bytes()))
    checkpoint = read_checkpoint(path) | {"data": data}
    write_tensors(path, checkpoint)
    return checkpoint["settings"]


def convert_to_version_1(data):
    labeled, unlabeled, val = (data[split] for split in ("labeled", "unlabeled", "val"))
    return {
        "The labels (--labeled)": ("{images} images with {boxes} boxes".format(**labeled), labeled["digest"]),
        "The frames (--unlabeled)": ("{images} images".format(**unlabeled), unlabeled["digest"]),
        "The validation labels": ("{images} images with {boxes} boxes".format(**val), val["digest"]),
        "The labels withheld for target_precision": ("none", ""),
    }


def test_version_1_checkpoint_detects_changed_data(scenes, uninterrupted, tmp_path):
    data = convert_to_version_1(uninterrupted.summary["inputs"]["data"]) | {
        "The frames (--unlabeled)": ("1,200 images", "")
    }
    with pytest.raises(semidet.UserError, match="were 1,200 images, and are now 12 images"):
        semidet.train(**scenes, **write_example(tmp_path, 1, data), out=tmp_path, resume=True)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_missing_data_key_is_rejected(scenes, tmp_path, version):
    with pytest.raises(semidet.UserError, match="is corrupt"):
        semidet.train(**scenes, **write_example(tmp_path, version, {}), out=tmp_path, resume=True)


def test_finished_run_without_checkpoint_rejects_changes(uninterrupted, scenes, tmp_path):
    directory = shutil.copytree(uninterrupted.path, tmp_path / "run")
    (directory / "checkpoint.pt").unlink()
    assert semidet.train(out=directory, resume=True).summary == uninterrupted.summary
    unlabeled_directory = shutil.copytree(scenes["unlabeled"], tmp_path / "frames")
    (unlabeled_directory / "3.png").unlink()
    with pytest.raises(semidet.UserError, match=r"(?s)steps was 10, and is now 20.*were 12 images"):
        semidet.train(unlabeled=unlabeled_directory, out=directory, resume=True, steps=20)


def test_summary_and_report_count_the_unlabeled_images_trained_on(uninterrupted):
    # Steps 5 to 10 take one image each, and none repeats within six steps.
    assert uninterrupted.summary["unlabeled_images"] == {"available": 12, "trained_on": 6, "unreadable": 0}
    assert "Trained on 6 of 12 unlabeled images." in (uninterrupted.path / "report.html").read_text()


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_example_checkpoint_of_each_version_resumes(scenes, uninterrupted, tmp_path, version):
    """If the saved state was changed intentionally, see example_checkpoint.py."""
    data = uninterrupted.summary["inputs"]["data"]
    settings = write_example(tmp_path, version, convert_to_version_1(data) if version == 1 else data)
    run = semidet.train(**scenes, **settings, out=tmp_path, resume=True)
    assert (run.summary["unlabeled_images"]["trained_on"] is None) == (version == 1)
    assert run.summary["seconds"] > example_checkpoint.RUN_SECONDS
    assert run.summary["arms"]["baseline"]["steps"] == 10


def test_loading_the_model_of_an_unfinished_run_warns(stopped, uninterrupted, caplog):
    load_run_model(uninterrupted.path)
    assert "has not finished" not in caplog.text
    for source in (stopped, stopped / "model.safetensors"):
        load_run_model(source)
    assert caplog.text.count("has not finished") == 2
