import inspect
import json
import subprocess
import sys

import pytest
from typer.main import get_command

import semidet
from semidet.cli import app
from tests.support import TINY


def test_train_then_eval_prints_one_json_object(command, scenes, tmp_path):
    sources = [argument for key, path in scenes.items() for argument in (f"--{key}", path)]
    settings = [f"{key}={value}" for key, value in TINY.items()]
    status, stdout, _ = command("train", *sources, "--steps", 3, "--out", tmp_path, *settings)
    assert status == 0
    assert "mAP50-95" in stdout
    data = ("--data", scenes["val"], "--images", scenes["images"])
    status, stdout, _ = command("eval", *data, "--model", tmp_path, "--json")
    assert status == 0
    scores = json.loads(stdout)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["val"].items() <= scores.items()
    assert (
        max(entry["threshold"] for entry in scores["class_metrics"].values())
        == summary["thresholds"]["shared"]
    )


def test_user_error_prints_one_line_and_exits_with_2(command, tmp_path):
    status, stdout, message = command("train", "--labeled", "a.json", "--out", tmp_path, "trehshold=0.7")
    assert (status, stdout) == (2, "")
    assert message == "Error: There is no setting 'trehshold'. The nearest is 'threshold'.\n"


def test_libraries_print_nothing_at_startup_or_exit(scenes, tmp_path):
    arguments = [
        "-m",
        "semidet",
        "eval",
        "--data",
        scenes["val"],
        "--images",
        scenes["images"],
        "--model",
        tmp_path,
    ]
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.startswith("Error: ") and result.stderr.count("\n") == 1


def test_help_does_not_load_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "semidet", "train", "--help"],
        capture_output=True,
        text=True,
    )
    assert "Example: semidet train" in result.stdout
    assert "torch" not in result.stderr


@pytest.mark.parametrize(
    ("name", "expected"),
    [("train", "labeled unlabeled val images"), ("crossval", "labeled unlabeled images")],
)
def test_options_match_the_python_signature(name, expected):
    parameters = inspect.signature(getattr(semidet, name)).parameters
    positional = [key for key, value in parameters.items() if value.kind == value.POSITIONAL_OR_KEYWORD]
    assert positional == expected.split()
    assert {"out", "minutes", "seed", "teacher", "generations", "config"} <= parameters.keys()
    assert {param.name for param in get_command(app).commands[name].params} - {"as_json"} == parameters.keys()


def test_zero_and_flags_reach_the_python_function(command, monkeypatch):
    calls = []

    def train(**arguments):
        calls.append(arguments)
        raise semidet.UserError

    monkeypatch.setitem(vars(semidet), "train", train)
    command("train", "--out", "o", "--seed", 0, "--no-baseline", "--teacher", "a", "threshold=null")
    assert calls == [{"out": "o", "seed": 0, "no_baseline": True, "teacher": ["a"], "threshold": None}]
