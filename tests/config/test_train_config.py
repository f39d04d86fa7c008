from pathlib import Path

import pytest

from semidet import UserError
from semidet.config.parsing import parse_overrides
from semidet.config.train_config import SOURCE_KEYS, load_config
from semidet.config.yaml_loader import TEXT_KEYS

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_file_loads_in_any_encoding_and_arguments_override_it(tmp_path, encoding):
    file = tmp_path / "run.yaml"
    file.write_bytes("labeled: é.json\r\nlr: 1e-4\r\nsteps: 9\r\nflip: no\r\n".encode(encoding))
    config = load_config(file, parse_overrides(["minutes=2", "scale=[0.5,2]"]))
    assert config.labeled == str(tmp_path / "é.json")
    assert (config.lr, config.steps, config.minutes) == (1e-4, None, 2)
    assert (config.flip, config.scale) == (False, (0.5, 2))


def test_each_invalid_setting_gets_one_line():
    with pytest.raises(UserError) as error:
        load_config(None, {"labeled": "a", "learning_rate": 1, "batch_size": 0})
    batch_size_line, learning_rate_line = str(error.value).splitlines()
    assert batch_size_line.startswith("batch_size=0")
    assert learning_rate_line.endswith("The nearest is 'lr'.")


@pytest.mark.parametrize("example", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_example_config_changes_the_defaults(example):
    assert load_config(example, {"labeled": "a"}) != load_config(None, {"labeled": "a"})


@pytest.mark.parametrize("stages", [[], [0, 1], [2, 4], [3, 2], [4, 5], [2, 2], [-1], [1, 2, 3, 4, 5]])
def test_stages_must_be_consecutive_and_in_range(stages):
    with pytest.raises(UserError, match="Give consecutive stages"):
        load_config(None, {"labeled": "a", "stages": stages})


@pytest.mark.parametrize("name", ["2024-05-01", "2024-31-01", "007", "1.10", "no", "12:30", "1e3", "1_000"])
def test_paths_and_class_names_stay_text(tmp_path, name):
    file = tmp_path / "run.yaml"
    file.write_text(f"labeled: {name}\nunlabeled: [{name}]\nunflipped: [{name}]\nval: null\n")
    config = load_config(file, {})
    assert [config.labeled, *config.unlabeled] == [str(tmp_path / name)] * 2
    assert (config.unflipped, config.val) == ((name,), None)
    pairs = [f"weights={name}", f"unflipped=[{name}]", f"student={{weights: {name}}}", "teacher=a: b #1"]
    expected = {"weights": name, "unflipped": [name], "student": {"weights": name}, "teacher": "a: b #1"}
    assert parse_overrides(pairs) == expected


def test_numbers_are_decimal():
    values = parse_overrides(["steps=0100", "seed=1_000", "lr=1e-4", "flip=No", "minutes=1:30", "val=null"])
    assert values == {"steps": 100, "seed": 1000, "lr": 1e-4, "flip": False, "minutes": "1:30", "val": None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("unlabeled: a\nunlabeled: b", "'unlabeled' is given twice, on lines 1 and 2"),
        ("student: {lr: 1, lr: 2}", "'lr' is given twice"),
        ("scale: " + "[" * 600 + "]" * 600, "nested too deeply"),
        ("steps: !!int a", "not valid YAML"),
    ],
    ids=["repeated", "repeated_nested", "deep", "tag"],
)
def test_invalid_yaml_is_rejected(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "run.yaml", {"labeled": "a"})


def test_a_later_pair_overrides_a_setting_but_not_an_input():
    assert parse_overrides(["lr=1", "lr=2"]) == {"lr": 2}
    with pytest.raises(UserError, match="unlabeled is given twice"):
        parse_overrides(["unlabeled=a", "unlabeled=b"])


def test_every_path_setting_is_a_text_key():
    assert set(SOURCE_KEYS) <= TEXT_KEYS
