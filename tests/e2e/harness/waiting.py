"""Waiting for a condition. The time limit only ends a test that has already failed."""

import inspect
import time

PATIENCE_S = 60
POLL_S = 0.02
LONGEST_POLL_S = 0.1
"""A long wait asks less often, since asking takes the CPU from what it waits for."""


def eventually(condition, within_s=PATIENCE_S, *, despite=(), poll_s=POLL_S):
    """The first true value that `condition` gives. To raise an exception in `despite` is to say "not yet"."""
    began, setback = time.monotonic(), None
    while True:
        try:
            if value := condition():
                return value
        except despite as error:
            setback = error
        if (waited_s := time.monotonic() - began) > within_s:
            raise AssertionError(f"not so after {within_s} s: {inspect.getsource(condition).strip()}") from setback
        time.sleep(max(poll_s, min(waited_s / 20, LONGEST_POLL_S)))


def through_a_change_of_leader(condition):
    """As `eventually`, for plain HTTP to a server. A change cuts the connections that it finds open."""
    return eventually(condition, despite=ConnectionError)
