import logging

from semidet.utils.events import EventLog, log_event


def test_event_log_collects_warnings_and_events_once_regardless_of_level(caplog):
    caplog.set_level("WARNING", "semidet")
    log = logging.getLogger("semidet")
    with EventLog(["earlier"]) as events:
        log.info("progress")
        log_event("100% decided")
        for _ in range(2):
            log.warning("skipped %s", "a.png")
    log_event("outside the context")
    assert events.messages == ["earlier", "100% decided", "skipped a.png"]
    assert "decided" not in caplog.text
