"""What a worker reports of its code's errors."""

from types import SimpleNamespace

from berth.stream.processing import ledger


def test_an_error_is_reported_until_it_has_not_recurred_for_a_while(monkeypatch):
    now = 0
    monkeypatch.setattr(ledger, "time", SimpleNamespace(monotonic=lambda: now))
    book = ledger.Ledger()
    book.blame(KeyError("first"))
    now = ledger.ERROR_LAPSES_S - 1
    assert "first" in book.last_error
    now = ledger.ERROR_LAPSES_S
    assert (book.last_error, book.counters.errors) == (None, 1)
    book.blame(KeyError("second"))
    assert "second" in book.last_error
