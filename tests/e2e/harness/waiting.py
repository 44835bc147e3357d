"""Waiting for a condition. The time limit only ends a test that has already failed."""

import inspect
import time

PATIENCE_S = 60
POLL_S = 0.02


def eventually(condition, within_s=PATIENCE_S, *, despite=(), poll_s=POLL_S):
    """The first true value that `condition` gives. To raise an exception in `despite` is to say "not yet"."""
    deadline, setback = time.monotonic() + within_s, None
    while True:
        try:
            if value := condition():
                return value
        except despite as error:
            setback = error
        if time.monotonic() > deadline:
            raise AssertionError(f"not so after {within_s} s: {inspect.getsource(condition).strip()}") from setback
        time.sleep(poll_s)


def through_a_change_of_leader(condition):
    """As `eventually`, for plain HTTP to a server. A change cuts the connections that it finds open."""
    return eventually(condition, despite=ConnectionError)
