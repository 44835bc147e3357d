"""What a worker reports of its code's errors."""

from types import SimpleNamespace

from berth.stream.events import stats


def test_an_error_is_reported_until_it_has_not_recurred_for_a_while(monkeypatch):
    now = 0
    monkeypatch.setattr(stats, "time", SimpleNamespace(monotonic=lambda: now))
    counts = stats.Stats()
    counts.record_error(KeyError("first"))
    now = stats.ERROR_EXPIRES_S - 1
    assert "first" in counts.last_error
    now = stats.ERROR_EXPIRES_S
    assert (counts.last_error, counts.counters.errors) == (None, 1)
    counts.record_error(KeyError("second"))
    assert "second" in counts.last_error
