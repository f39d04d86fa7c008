import re

import numpy as np

from semidet.data.synthetic import write_labeled_scenes, write_unlabeled_scenes
from semidet.engine.run_directory import read_run
from tests.support import TINY
from tools.benchmark_generations import main


def test_single_run_and_generations_get_equal_total_steps(tmp_path, capsys):
    rng, data = np.random.default_rng(0), tmp_path / "shapes"
    write_unlabeled_scenes(data / "images/train", 4, rng)
    for name in ("labeled-0", "val"):
        write_labeled_scenes(data / "images" / name, 6, rng).rename(data / f"{name}.json")
    settings = ["--settings", "steps=4", "looks=0", *(f"{key}={value}" for key, value in TINY.items())]
    main([str(data), "--out", str(tmp_path), "--folds", "0", "--generations", "2", *settings])
    assert re.search(
        r"\| shapes \| 0 \| [\d.]+ \| [\d.]+, [\d.]+ \| [+-].* \| \d+ / \d+ \|", capsys.readouterr().out
    )
    runs = ("one", "2-generations/generation-1", "2-generations/generation-2")
    assert [read_run(tmp_path / "shapes-fold0" / name).summary["steps"] for name in runs] == [4, 2, 2]
