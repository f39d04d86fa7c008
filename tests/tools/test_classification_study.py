"""A smoke test of tools/classification_study.py. The runs are too short to test its claims."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not (find_spec("sklearn") and find_spec("matplotlib")), reason="needs the study extra")
def test_each_claim_gets_a_table_a_verdict_and_a_plot(tmp_path):
    command = [
        sys.executable,
        "-m",
        "tools.classification_study",
        "--seeds",
        "2",
        "--steps",
        "5",
        "--out",
        tmp_path,
    ]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    sections = result.stdout.split("### ")[1:]
    assert len(sections) == len(list(tmp_path.glob("*.png"))) == 6
    for section in sections:
        assert "| --- |" in section and ("- Held" in section or "- NOT SHOWN" in section)
