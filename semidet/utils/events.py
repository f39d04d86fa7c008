"""Collect a run's warnings and notable messages for its checkpoint, `summary.json` and report."""

import logging
from collections.abc import Iterable
from typing import Self

log = logging.getLogger("semidet")


class EventLog(logging.Handler):
    """As a context manager, collects every warning of the package and every `log_event` message.

    Messages keep their order, and a repeated message is stored once.
    """

    def __init__(self, messages: Iterable[str] = ()) -> None:
        super().__init__(logging.WARNING)
        self._messages = dict.fromkeys(messages)

    def __enter__(self) -> Self:
        log.addHandler(self)
        return self

    def __exit__(self, *exception: object) -> None:
        log.removeHandler(self)

    @property
    def messages(self) -> list[str]:
        return list(self._messages)

    def extend(self, messages: Iterable[str]) -> None:
        self._messages.update(dict.fromkeys(messages))

    def emit(self, record: logging.LogRecord) -> None:
        self.extend([record.getMessage()])


def log_event(message: str) -> None:
    """Log `message` at INFO level, and add it to each active `EventLog` regardless of the logger's level."""
    log.info("%s", message)
    for handler in log.handlers:
        if isinstance(handler, EventLog):
            handler.extend([message])
