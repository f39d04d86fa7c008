import pytest

from tests.support import TINY
from tools import benchmark_scale


@pytest.mark.parametrize("is_video", [False, True])
def test_jobs_report_memory_and_training_step_time(tmp_path, monkeypatch, is_video):
    settings = " ".join(f"{key}={value}" for key, value in TINY.items() if key != "image_size")
    command, module = benchmark_scale.JOBS["train"]
    monkeypatch.setitem(benchmark_scale.JOBS, "train", (f"{command} {settings} looks=0", module))
    monkeypatch.setattr(
        benchmark_scale, "call_in_subprocess", lambda function, *arguments: function(*arguments)
    )
    monkeypatch.setenv("SEMIDET_CACHE", "")  # Restores the variable, which run_job overwrites.
    monkeypatch.chdir(tmp_path)
    spec = benchmark_scale.LOW_RESOLUTION._replace(labeled=4, frames=40, is_video=is_video)
    jobs = ("check", "eval-file") if is_video else ("train", "eval", "predict", "suggest")
    for job in jobs:
        cell = benchmark_scale.run_job(job, tmp_path, spec, False, False)
        assert "MiB" in cell and ("a step" in cell) == (job == "train")
