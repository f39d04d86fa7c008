import json

import numpy as np
import pytest

import semidet
from semidet.data.synthetic import write_labeled_scenes
from tests.support import TINY
from tools import benchmark_accuracy, harder_set


@pytest.fixture
def data(tmp_path):
    data, rng = tmp_path / "data", np.random.default_rng(0)
    for split, count in (("train", 24), ("val", 3)):
        write_labeled_scenes(data / "images" / split, count, rng).rename(data / f"{split}.json")
    (data / "labeled-0.json").write_text(
        json.dumps(harder_set.subsample_labels(read_json(data / "train.json"), 6))
    )
    return data


def read_json(path):
    return json.loads(path.read_text())


def test_subsampled_dataset_is_benchmarked_in_three_arms(data, tmp_path, capsys):
    harder_set.main([str(data), str(tmp_path / "few"), "--labeled", "3"])
    options = [tmp_path / "few", "--out", tmp_path / "runs", "--folds", 0, "--steps", 2]
    benchmark_accuracy.main([*map(str, options), *(f"{key}={value}" for key, value in TINY.items())])
    assert len(read_json(tmp_path / "few/labeled-0.json")["images"]) == 3
    assert {path.name for path in (tmp_path / "runs/few").iterdir()} == {
        f"{arm}-seed0" for arm in ("labels-0", "pool-0", "all")
    }
    assert "nan" not in capsys.readouterr().out


def test_replacing_unlabeled_images_preserves_labeled_images(data, tmp_path, monkeypatch):
    monkeypatch.setattr(harder_set, "NUM_UNLABELED_IMAGES", 10)
    harder_set.main([str(data), str(tmp_path / "foreign"), "--foreign", str(data)])
    harder_set.main([str(data), str(tmp_path / "empty"), "--empty"])
    assert len(list(tmp_path.glob("foreign/images/train/foreign-*"))) == 8
    for directory in (tmp_path / "foreign", tmp_path / "empty"):
        summary = semidet.check(
            directory / "labeled-0.json",
            directory / "images/train",
            directory / "val.json",
            directory / "images",
        )
        assert summary["labeled"]["images"] == 6 and summary["unlabeled"]["images"] > 0
