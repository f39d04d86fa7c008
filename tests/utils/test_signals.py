import signal

import pytest

from semidet.utils import signals
from semidet.utils.signals import DeferredSignals


@pytest.mark.parametrize(
    ("signal_number", "error_type"),
    [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit), (signal.SIGHUP, SystemExit)],
)
def test_signal_is_deferred_and_handler_is_restored(monkeypatch, signal_number, error_type):
    monkeypatch.setattr(signals, "DEBOUNCE_SECONDS", 600)
    original_handler = signal.getsignal(signal_number)
    recorded_signals = []
    if original_handler is signal.SIG_IGN:
        pytest.skip("the tests were started with this signal ignored, as by nohup")
    with pytest.raises(error_type), DeferredSignals() as deferred:
        signal.raise_signal(signal_number)
        signal.raise_signal(signal_number)
        recorded_signals.append(deferred.signal_number)
    assert recorded_signals == [signal_number]
    assert signal.getsignal(signal_number) is original_handler


def test_second_sigint_is_raised_immediately(monkeypatch):
    monkeypatch.setattr(signals, "DEBOUNCE_SECONDS", -1)
    signal_count = 0
    with pytest.raises(KeyboardInterrupt), DeferredSignals():
        while signal_count < 5:
            signal_count += 1
            signal.raise_signal(signal.SIGINT)
    assert signal_count == 2
