"""What the soak's users have in common. Each works on a thread of its own, and remembers what Berth told it."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPException
from threading import Event

from berth.model.errors import BerthError, Invalid
from tests.e2e.harness.waiting import eventually

RECOVERY = {"acceptTimeout": "5s", "startTimeout": "30s", "maxFailures": 1000}
"""The storm kills programs, and Berth cannot tell that from a fault of their own."""

MENDING_S = 240
"""Time for the longest chain of deadlines and back-offs that a storm can leave behind."""

SETBACKS = (BerthError, OSError, HTTPException)
"""In a storm any call may fail, with or without having had its effect."""


class User:
    pause_s = 1.0
    """The mean time between its actions."""

    def __init__(self, fleet, chance):
        self.fleet, self.client = fleet, fleet.client
        self.chance = random.Random(chance.random())
        self.tally = Counter()

    def act(self):
        """Do one thing in the storm, and assert what must hold even then."""

    def verify(self):
        """In the calm, require that all of its work is well, and that nothing acknowledged is lost."""

    def finish(self):
        """Before everything is deleted, require that all which it began has ended."""


@contextmanager
def at_work(users):
    """Their failures are raised as the block ends."""

    def work(user):
        while not over.wait(user.chance.uniform(0, 2 * user.pause_s)):
            try:
                user.act()
            except Invalid:
                raise
            except SETBACKS:
                user.tally["calls failed"] += 1

    over = Event()
    with ThreadPoolExecutor(len(users)) as threads:
        working = [threads.submit(work, user) for user in users]
        try:
            yield
        finally:
            over.set()
    for each in working:
        each.result()


def patiently(condition):
    """The first true value that `condition` gives, through any setbacks."""
    return eventually(condition, MENDING_S, despite=SETBACKS, poll_s=0.2)
