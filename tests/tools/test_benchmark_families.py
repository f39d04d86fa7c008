import re

import numpy as np

from semidet.data.synthetic import write_labeled_scenes, write_unlabeled_scenes
from tests.support import TINY
from tools.benchmark_families import main


def test_prints_ap_and_step_times_per_family(tmp_path, capsys):
    rng = np.random.default_rng(0)
    write_unlabeled_scenes(tmp_path / "images/train", 4, rng)
    for name in ("labeled-0", "val"):
        write_labeled_scenes(tmp_path / "images" / name, 6, rng).rename(tmp_path / f"{name}.json")
    settings = [f"{key}={value}" for key, value in TINY.items() if key != "model"]
    options = ["--models", "compact_ssdlite", "--precisions", "float32", "--timed-steps", "1"]
    main(
        [str(tmp_path), "--folds", "0", "--steps", "3", *settings, "--out", str(tmp_path / "runs"), *options]
    )
    assert re.search(r"\| compact_ssdlite( \| [\d.]+){3} \| [+-].* \| \d+ / \d+ \|", capsys.readouterr().out)
