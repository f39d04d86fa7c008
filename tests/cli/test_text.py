"""Names stay as typed, except for control characters."""

import pytest

from semidet.data.io.output_names import OutputNamer
from semidet.utils.text import escape_controls, format_names


@pytest.mark.parametrize("name", ["می\u200cشود", "10.00\u202fAM", "a\xa0b", "猫\u3000犬", "👩\u200d🔬"])
def test_joiners_and_spaces_are_preserved(name):
    assert (escape_controls(name), format_names([name])) == (name, f"'{name}'")
    assert OutputNamer([f"/a/{name}.png"]).get_file_name(f"/a/{name}.png", None) == f"{name}.png"


def test_an_error_escapes_control_characters(command, tmp_path):
    status, _, message = command("eval", "--data", "a", "--detections", tmp_path / "\x1b[1m\n\u202e\udce9")
    assert status == 2 and r"/\x1b[1m\n\u202e\udce9 can't be read" in message


def test_each_invalid_setting_has_its_own_line(command):
    assert len(command("check", "--labeled", "a", "holdout=9", "video_fps=0")[2].splitlines()) == 2


def test_an_option_and_its_setting_conflict(command):
    assert "labeled is given twice" in command("check", "--labeled", "a", "labeled=b")[2]
