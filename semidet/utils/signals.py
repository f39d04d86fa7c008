"""Deferral of SIGINT, SIGTERM and SIGHUP until a run has saved its state."""

import signal
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn, Self

from semidet.errors import UserError

# One Ctrl-C can arrive twice: from the terminal, and forwarded by a launcher.
DEBOUNCE_SECONDS = 1.0


class DeferredSignals:
    """Records a signal within the context and raises it on exit. A second SIGINT is raised immediately."""

    def __init__(self, on_signal: Callable[[int], None] = lambda signal_number: None) -> None:
        self.signal_number = 0
        self._on_signal = on_signal
        self._first_signal_time = 0.0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # only it receives signals
            signal_numbers = [signal.SIGINT, signal.SIGTERM]
            # Windows has no SIGHUP, and `nohup` asks for it to be ignored.
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                signal_numbers.append(signal.SIGHUP)
            self._handlers = {
                signal_number: signal.signal(signal_number, self._handle_signal)
                for signal_number in signal_numbers
            }
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        for signal_number, handler in self._handlers.items():
            signal.signal(signal_number, handler or signal.SIG_DFL)
        if self.signal_number and not isinstance(error, UserError | KeyboardInterrupt | SystemExit):
            raise_for_signal(self.signal_number)

    def _handle_signal(self, signal_number: int, frame: object) -> None:
        self._on_signal(signal_number)
        if not self.signal_number:
            self.signal_number = signal_number
            self._first_signal_time = time.monotonic()
        elif signal_number == signal.SIGINT and time.monotonic() - self._first_signal_time > DEBOUNCE_SECONDS:
            raise KeyboardInterrupt


def raise_for_signal(signal_number: int) -> NoReturn:
    """Raise the exception equivalent to `signal_number`, so that files and locks are cleaned up."""
    raise KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit(128 + signal_number)
