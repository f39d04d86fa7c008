"""Runs the commands of a sample in this process. An unknown command fails the test."""

import argparse
import configparser
import re
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
from torch.distributed.run import get_args_parser

from semidet.cli import main
from tests.docs.pages import ROOT

# All other tools need minutes and external datasets, so they are stopped after argument parsing.
FULLY_RUN_MODULES = {"tools.split_protocol"}


class ArgumentsParsed(Exception):
    """Stops a tool after its arguments were parsed successfully."""


def run_command(argv):
    match argv:
        case ["semidet", *_]:
            with mock.patch.object(sys, "argv", argv), pytest.raises(SystemExit) as exit_info:
                main()
            assert exit_info.value.code == 0
        case ["srun", *command]:
            run_command(command)
        case ["torchrun", *arguments]:
            launch = get_args_parser().parse_args(arguments)
            assert launch.module
            run_command([launch.training_script, *launch.training_script_args])
        case ["python", "-m", module, *arguments]:
            _run_module(module, arguments)
        case ["pip", "install", *_, package]:
            setup = configparser.ConfigParser()
            setup.read(ROOT / "setup.cfg")
            name, *extras = re.findall(r"[\w.-]+", package)
            assert name in (".", setup["metadata"]["name"])
            assert set(extras) <= set(setup["options.extras_require"])
        case ["pytest", "-n", _, *paths] | ["pytest", *paths]:
            assert all((ROOT / path).exists() for path in paths)
        case _ if argv == [".ci/run"] or " ".join(argv) in (ROOT / ".ci/run").read_text().splitlines():
            pass  # CI runs this command.
        case _:
            pytest.fail(f"{__name__} can't run {argv}. Call a tool as `python -m tools.NAME`, or add a case.")


def _run_module(module, arguments):
    spec = find_spec(module)
    assert spec, f"The module {module} does not exist."
    path = spec.origin
    with mock.patch.object(sys, "argv", [path, *arguments]):
        if module in FULLY_RUN_MODULES:
            runpy.run_path(path, run_name="__main__")
        elif re.search(r"parse_(intermixed_)?args\(", Path(path).read_text("utf-8")):
            with (
                _stop_after("parse_args"),
                _stop_after("parse_intermixed_args"),
                pytest.raises(ArgumentsParsed),
            ):
                runpy.run_path(path, run_name="__main__")
        else:
            assert not arguments, f"{module} needs argparse, so that its arguments can be checked."


def _stop_after(method):
    parse = getattr(argparse.ArgumentParser, method)

    def parse_and_stop(*arguments):
        raise ArgumentsParsed(parse(*arguments))

    return mock.patch.object(argparse.ArgumentParser, method, parse_and_stop)
