"""Waiting for a condition. The time limit only ends a test that has already failed."""

import inspect
import time

PATIENCE_S = 60
POLL_S = 0.02


def eventually(condition):
    """The first true value that `condition` gives."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not so after {PATIENCE_S} s: {inspect.getsource(condition).strip()}"
        time.sleep(POLL_S)
    return value
