import pytest

import semidet


def test_settings_are_separated_from_sources(command, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(semidet, "autolabel", lambda **arguments: calls.append(arguments))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "day=1").mkdir()
    (tmp_path / "day=1/a.png").touch()
    line = "autolabel frames flip=false --labeled l.json day=1 day=1/*.png steps=5 --out o device=cpu"
    assert command(*line.split())[0] == 0
    options = {"labeled": "l.json", "out": "o", "format": "coco"}
    settings = {"flip": False, "steps": 5, "device": "cpu"}
    assert calls == [{"source": ["frames", "day=1", "day=1/*.png"]} | options | settings]


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("format=yolo", "Use --format."),
        ("threshold=0.3", "Use --threshold."),
        ("labeled=b.json", "given twice"),
        ("--batch-size=2", "batch_size=VALUE"),
    ],
)
def test_options_and_settings_are_not_confused(command, tmp_path, argument, expected):
    status, _, message = command("autolabel", "--labeled", "a.json", "frames", "--out", tmp_path, argument)
    assert status == 2 and expected in message
