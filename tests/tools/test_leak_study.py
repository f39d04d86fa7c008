"""tools/leak_study.py, on two tasks with small models."""

import runpy
from pathlib import Path

import pytest


def test_leaking_teacher_inflates_the_score_and_eligible_teacher_does_not(tmp_path, capsys):
    pytest.importorskip("sklearn", reason="needs the study extra")
    study = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "leak_study.py"))
    study["main"](["--seeds", "2", "--pools", "1500", "--trees", "30", "--out", str(tmp_path / "plot.png")])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[3:5]]
    eligible, shortcut = (float(row[-1].split()[0]) for row in rows)
    assert abs(eligible) < 0.02 < shortcut
    assert (tmp_path / "plot.png").stat().st_size > 5000
