import json
import sys

import numpy as np
import pytest
from torchvision.models import resnet18

from semidet.data.synthetic import write_labeled_scenes
from semidet.modeling import weights
from tests.support import TINY
from tools import benchmark_suggest


@pytest.mark.parametrize(
    "flags, directory, initial_count", [([], "fold0", 4), (["--cold-start"], "cold-fold0", 0)]
)
def test_random_and_suggested_arms_add_equal_image_counts(
    tmp_path, monkeypatch, capsys, flags, directory, initial_count
):
    monkeypatch.setattr(weights, "download_weights", lambda *_: resnet18().state_dict())
    data, rng = tmp_path / "data", np.random.default_rng(0)
    for split, count in (("train", 12), ("val", 3)):
        write_labeled_scenes(data / "images" / split, count, rng).rename(data / f"{split}.json")
    labeled_names = {f"train/{index}.png" for index in range(4)}
    benchmark_suggest.write_label_subset(
        json.loads((data / "train.json").read_text()), labeled_names, data / "labeled-0.json"
    )
    options = [data, "--out", tmp_path, "--folds", 0, "--count", 3, "--steps", 2, "--labels-only", *flags]
    monkeypatch.setattr(sys, "argv", ["", *map(str, options), *(f"{k}={v}" for k, v in TINY.items())])
    benchmark_suggest.main()
    assert capsys.readouterr().out.splitlines()[-1].startswith("| mean |")
    for arm in ("random", "suggested"):
        images = json.loads((data / f"{directory}-seed0-count3/{arm}-labels.json").read_text())["images"]
        assert len(images) == initial_count + 3
        assert flags or labeled_names < {image["file_name"] for image in images}
