"""Progress reporting through periodic log lines."""

import logging
import time
from collections.abc import Iterable, Iterator

logger = logging.getLogger("semidet")
_LOG_INTERVAL_SECONDS = 3.0


class ProgressLogger:
    """Logs at most once per `_LOG_INTERVAL_SECONDS`, so a fast operation logs nothing."""

    def __init__(self, action: str, total: int) -> None:
        self._action = action
        self._total = total
        self._last_log_time = time.monotonic()

    def update(self, completed_count: int) -> None:
        if completed_count < self._total and time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            logger.info("%s: %s of %s", self._action, f"{completed_count:,}", f"{self._total:,}")


def log_progress[Item](items: Iterable[Item], action: str, total: int) -> Iterator[Item]:
    progress = ProgressLogger(action, total)
    for completed_count, item in enumerate(items):
        progress.update(completed_count)
        yield item
