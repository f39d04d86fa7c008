import numpy as np
import pytest
from PIL import Image

import semidet
from semidet.api import demo
from semidet.engine.budget import Budget
from semidet.experiments import training_run


def test_demo_compares_two_models_and_draws_detections(tmp_path, monkeypatch):
    monkeypatch.setattr(training_run, "compute_initial_budget", lambda *_: Budget(steps=12))
    monkeypatch.setattr(demo, "UNLABELED_IMAGE_COUNT", 16)
    monkeypatch.setattr(demo, "VALIDATION_IMAGE_COUNT", 16)
    summary = semidet.demo(tmp_path).summary
    assert summary["gain"]["AP"] == pytest.approx(summary["semi"]["AP"] - summary["baseline"]["AP"])
    with Image.open(summary["picture"]) as image:
        assert np.asarray(image).std() > 20
