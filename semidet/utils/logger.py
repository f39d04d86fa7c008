"""Default log output for callers that have not configured logging."""

import logging
import sys

from semidet.utils.cluster import is_main_process
from semidet.utils.events import EventLog
from semidet.utils.text import escape_lines


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is resolved on each call, because a progress bar replaces it while it is shown.
        if not logging.getLogger().handlers:
            sys.stderr.write(escape_lines(self.format(record)) + "\n")


# The command line sets a formatter on it, which `launch` passes on to spawned ranks.
STDERR_HANDLER = _StderrHandler()


def setup_logging() -> None:
    log = logging.getLogger("semidet")
    if all(isinstance(handler, EventLog) for handler in log.handlers):
        log.addHandler(STDERR_HANDLER)
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO if is_main_process() else logging.WARNING)
