import logging

import pytest

import semidet
from semidet.cli.option_names import OptionNameFormatter
from semidet.errors import UserError


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass `start_from` or `out`.", "Pass --start-from or --out."),
        ("`resume=True`, `baseline=False`", "--resume, --no-baseline"),
        ("`generations=2`", "--generations 2"),
        ("`val`, `leaks=drop`, `out:`, `resume=False`", "`val`, `leaks=drop`, `out:`, `resume=False`"),
    ],
)
def test_only_options_of_the_command_are_translated(message, expected):
    formatter = OptionNameFormatter()
    formatter.options = ["--start-from", "--out", "--resume", "--no-baseline", "--generations"]
    assert formatter.translate(message) == expected


def test_errors_and_log_lines_name_options(command, monkeypatch):
    def fail(*_, **__):
        logging.getLogger("semidet.api").warning("Check `seed`.")
        raise UserError("Change `out`, not `labeled`.")

    monkeypatch.setitem(vars(semidet), "demo", fail)
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    assert command("demo") == (2, "", "Check --seed.\nError: Change --out, not `labeled`.\n")
