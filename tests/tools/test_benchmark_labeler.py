import json

import numpy as np

from semidet.data.synthetic import write_labeled_scenes
from tests.support import TINY
from tests.teachers.offline.tiny_models import enable_offline_labeler, get_tiny_foundation_models
from tools import benchmark_labeler
from tools.benchmark_suggest import write_label_subset


def test_table_has_a_row_for_each_combination_of_parts(tmp_path, monkeypatch, capsys):
    data, rng = tmp_path / "data", np.random.default_rng(0)
    for split, count in (("train", 10), ("val", 2)):
        write_labeled_scenes(data / "images" / split, count, rng).rename(data / f"{split}.json")
    labeled_names = {f"train/{index}.png" for index in range(8)}
    write_label_subset(json.loads((data / "train.json").read_text()), labeled_names, data / "labeled-0.json")
    enable_offline_labeler(monkeypatch, get_tiny_foundation_models().select(["crop_encoder"]))
    options = [data, "--out", tmp_path, "--folds", 0, "--steps", 1]
    benchmark_labeler.main([*map(str, options), *(f"{key}={value}" for key, value in TINY.items())])
    output = capsys.readouterr().out
    assert "AP on 2 calibration images" in output
    titles = [row.split("|")[1].strip() for row in output.splitlines()[-7:]]
    assert titles[:2] == ["selected", "detector"] and len(set(titles)) == 7
