"""Translation of the Python argument names in messages into the options of the running command.

`semidet.errors` describes the notation.
"""

import logging
import re
from collections.abc import Collection

ARGUMENT_PATTERN = re.compile(r"`(?P<name>[a-z_]+)(=(?P<value>[^`]+))?`")


class OptionNameFormatter(logging.Formatter):
    """Formats log records and other messages for a command that accepts `options`, such as "--out"."""

    options: Collection[str] = ()

    def format(self, record: logging.LogRecord) -> str:
        return self.translate(super().format(record))

    def translate(self, message: str) -> str:
        return ARGUMENT_PATTERN.sub(self._format_option, message)

    def _format_option(self, match: re.Match[str]) -> str:
        prefix = "--no-" if match["value"] == "False" else "--"
        option = prefix + match["name"].replace("_", "-")
        if option not in self.options:
            return match[0]
        return option if match["value"] in (None, "True", "False") else f"{option} {match['value']}"


# One for the process, which runs one command. It translates nothing until a command sets its options.
FORMATTER = OptionNameFormatter()


def translate_argument_names(message: str) -> str:
    """Return `message` with each backticked argument replaced by the running command's option for it."""
    return FORMATTER.translate(message)
