"""Checks for command-line mistakes that typer would ignore, or would report without a remedy."""

import difflib
from collections import Counter
from itertools import takewhile
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from semidet.cli.option_names import FORMATTER
from semidet.errors import UserError
from semidet.utils.foreign_names import translate_foreign_name
from semidet.utils.text import quote_text

PATH_METAVARS = ("PATH", "DIR", "RUN", "FILE")
ANNOTATION_OPTIONS = ("--val", "--data")
MERGE_REMEDY = "To use several annotation sets of one format, move them into one directory and pass that."
MIN_OPTION_SIMILARITY = 0.7


class Command(TyperCommand):
    """A subcommand that rejects unknown options, repeated paths and options written as `key=value`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        params = self.get_params(ctx)
        options = {name: param for param in params for name in param.opts if name.startswith("--")}
        FORMATTER.options = list(options)
        takes_settings = any("KEY=VALUE" in (param.metavar or "") for param in params)
        arguments = takewhile(lambda argument: argument != "--", args)
        for name, count in Counter(argument.partition("=")[0] for argument in arguments).items():
            option = options.get(name)
            if name.startswith("--") and not option:
                raise UserError(self._format_unknown_option(name, list(options), takes_settings))
            # typer keeps the last value, so the earlier paths would be dropped silently.
            if option and count > 1 and option.metavar in PATH_METAVARS and not option.multiple:
                remedy = MERGE_REMEDY if name in ANNOTATION_OPTIONS else "Keep one."
                raise UserError(f"{name} is given {count} times, and takes one value. {remedy}")
            option_name = "--" + name.replace("_", "-")
            hint = self._format_translation(name, list(options), takes_settings)
            if (hint or option_name in options) and not takes_settings:
                for argument in args:
                    if argument.startswith(f"{name}=") and not Path(argument).exists():
                        raise UserError(
                            f"{self.name} takes no settings such as {quote_text(argument)}. "
                            + (hint or f"Use {option_name}.")
                        )
        return super().parse_args(ctx, args)

    def _format_unknown_option(self, name: str, option_names: list[str], takes_settings: bool) -> str:
        key = name.removeprefix("--")
        known_keys = [option_name.removeprefix("--") for option_name in option_names]
        message = f"{self.name} has no option {name}."
        if hint := self._format_translation(name, option_names, takes_settings):
            return f"{message} {hint}"
        if close_matches := difflib.get_close_matches(key, known_keys, n=1, cutoff=MIN_OPTION_SIMILARITY):
            return f"{message} The nearest is --{close_matches[0]}."
        message += f" `semidet {self.name} --help` lists them."
        if takes_settings:
            message += f" A setting has no dashes, as in {key.replace('-', '_')}=VALUE."
        return message

    def _format_translation(self, name: str, option_names: list[str], takes_settings: bool) -> str | None:
        """Return what to use for another tool's argument `name`, or None if it is not one."""
        if not (keys := translate_foreign_name(name)):
            return None
        if options := [option for key in keys if (option := "--" + key.replace("_", "-")) in option_names]:
            return f"Use {' or '.join(options)}."
        if takes_settings:
            return f"Use {keys[0]}=VALUE."
        return f"semidet's name for it is {keys[0]}, which {self.name} does not take."
