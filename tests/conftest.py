import os

import numpy as np
import pytest
import torch

from semidet.data.synthetic import write_labeled_scenes, write_unlabeled_scenes
from semidet.ops import dispatch


def pytest_configure(config):
    # The xdist workers start later and inherit this. With a thread per core each, they would contend.
    if config.getoption("numprocesses", None):
        os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    # xdist aborts on the surrogates that a logged non-UTF-8 file name contains. stderr escapes them likewise.
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


@pytest.fixture(autouse=True, scope="session")
def _isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEMIDET_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A small synthetic dataset, as keyword arguments of `train`."""
    root = tmp_path_factory.mktemp("scenes")
    rng = np.random.default_rng(0)
    write_unlabeled_scenes(root / "frames", 12, rng)
    labeled = write_labeled_scenes(root / "labeled", 12, rng)
    val = write_labeled_scenes(root / "val", 12, rng)
    return {"labeled": labeled, "unlabeled": root / "frames", "val": val, "images": root}


@pytest.fixture(params=["cpu methods", "gpu methods"])
def methods(request, monkeypatch):
    """Run a test with the CPU code paths, and again on the CPU with those that a GPU would select."""
    if request.param == "gpu methods":
        monkeypatch.setattr(dispatch, "is_cpu", lambda tensor: False)
