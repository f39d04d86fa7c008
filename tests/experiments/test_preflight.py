from types import SimpleNamespace

import pytest
from torch import nn

import semidet
from semidet.config.train_config import TrainConfig
from semidet.experiments import preflight
from semidet.utils.device import select_device
from tests.support import TINY


@pytest.fixture
def limit_path(tmp_path, monkeypatch):
    """Simulate a machine with 1 GiB, and return the path of its cgroup memory.max file."""
    (tmp_path / "meminfo").write_text("MemTotal: 1048576 kB\nSwapTotal: 0 kB\nHugePages_Total: 0\n")
    monkeypatch.setattr(preflight, "MEMINFO_PATH", tmp_path / "meminfo")
    monkeypatch.setattr(preflight, "CGROUP_LIMIT_PATH", tmp_path / "memory.max")
    return tmp_path / "memory.max"


def test_saved_activations_are_counted_once_and_without_weights():
    # The input's 3 channels, then 8 that both ReLU and the next layer save, at 4 bytes each.
    backbone = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 64, 1))
    assert preflight._measure_activation_bytes_per_pixel(
        backbone, (1000, 64), select_device("cpu", "float32")
    ) == 4 * (3 + 8)


def test_oversized_batch_is_rejected_before_anything_is_written(scenes, tmp_path, limit_path):
    limit_path.write_text("max\n")
    with pytest.raises(semidet.UserError, match=r"and there are 1.0. Set batch_size=\d+ or a smaller"):
        semidet.train(**scenes, **TINY, steps=1, batch_size=10**6, out=tmp_path / "run")
    limit_path.write_text("1000\n")
    with pytest.raises(semidet.UserError, match="Set a smaller image_size"):
        semidet.train(**scenes, **TINY, steps=1, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_frozen_backbone_still_needs_memory_for_its_inputs(limit_path):
    frozen = SimpleNamespace(backbone=nn.Conv2d(3, 8, 1).requires_grad_(False))
    preflight.check_memory(TrainConfig(batch_size=8, image_size=1024), frozen, select_device("cpu"))
    with pytest.raises(semidet.UserError, match="batch_size=64 at 1024 x 1024 needs"):
        preflight.check_memory(TrainConfig(batch_size=64, image_size=1024), frozen, select_device("cpu"))


def test_memory_measurement_does_not_change_training(scenes, tmp_path, limit_path):
    models = []
    for memory in (10**8, 10**9):
        limit_path.write_text(str(memory))
        run = semidet.train(**scenes | {"unlabeled": None}, **TINY, steps=2, out=tmp_path / str(memory))
        models.append((run.path / "model.safetensors").read_bytes())
    assert models[0] == models[1]


def test_nearly_full_disk_is_rejected_before_the_first_step(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10**5))
    with pytest.raises(semidet.UserError, match="has 0 MB free"):
        semidet.train(**scenes, **TINY, steps=1, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "stage", ["build_teacher_student", "compute_initial_budget", "evaluate_and_save_best"]
)
def test_out_of_memory_error_names_the_batch_size_at_any_stage(scenes, tmp_path, monkeypatch, stage):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(f"semidet.experiments.training_run.{stage}", fail)
    with pytest.raises(semidet.UserError, match="ran out of memory on cpu, with batch_size=4"):
        semidet.train(**scenes | {"unlabeled": None}, **TINY, steps=1, out=tmp_path)
