"""SIGKILL at seeded moments under load. The seed fixes what each user does; the scheduler adds its own chance.

`KILL_SEED=N` tries other moments.
"""

import os
import random
import time
from http.client import HTTPException
from itertools import count
from threading import Event

import pytest

from berth.model.errors import Unavailable
from tests.e2e.harness import manifests

SEED = int(os.environ.get("KILL_SEED", "1"))
KILLS = 4
MAX_LOAD_S = 1.2


class CountingUser:
    """Counts with one actor, suspends it now and then, and remembers what Berth has acknowledged."""

    def __init__(self, berth, actor, seed):
        self._berth, self._actor, self._random = berth, actor, random.Random(seed)
        self._counted = self._saved = self._rollbacks = 0

    def act(self):
        if self._random.random() < 0.3:
            self._berth.client.suspend(self._actor.name)
            self._saved = self._counted
        else:
            assert self._actor.count() == self._counted + 1
            self._counted += 1

    def verify(self):
        found, rollbacks = self._actor.count() - 1, self._actor.status["rollbacks"]
        assert rollbacks == self._actor.events.count("RolledBack")
        least = self._saved if rollbacks > self._rollbacks else self._counted
        assert least <= found <= self._counted + 1, "one request may have been counted and never answered"
        self._counted, self._rollbacks = found + 1, rollbacks


class ApplyingUser:
    """Applies actors in pairs, and remembers which pairs Berth has acknowledged."""

    def __init__(self, berth):
        self._berth, self._numbers, self._stored = berth, count(), set()

    def act(self):
        number = next(self._numbers)
        self._berth.apply(manifests.actor(f"left-{number}"), manifests.actor(f"right-{number}"))
        self._stored.add(str(number))

    def verify(self):
        names = [name.partition("-") for name in self._berth.names("actor")]
        left, right = ({number for half, _, number in names if half == side} for side in ("left", "right"))
        assert left == right
        assert left >= self._stored


def keep_acting(user, killed):
    try:
        while not killed.is_set():
            user.act()
    except (OSError, HTTPException, Unavailable):
        if not killed.is_set():
            raise


@pytest.mark.slow
def test_a_kill_at_any_moment_loses_nothing_that_was_acknowledged(berth, runtime):
    node, moments = berth.node, random.Random(SEED)
    (bystander,) = berth.actors(runtime, "bystander", template="other")
    actors = berth.actors(runtime, "a", "b", "c", workers=2)
    users = [ApplyingUser(berth), *(CountingUser(berth, actor, moments.random()) for actor in actors)]
    bystander.count()

    for kills in range(1, KILLS + 1):
        killed = Event()
        load = [berth.meanwhile(keep_acting, user, killed) for user in users]
        time.sleep(moments.uniform(0, MAX_LOAD_S))  # This picks the moment, and waits for nothing.
        killed.set()
        node.kill()
        for each in load:
            each.result()
        if moments.random() < 0.4:
            node.launch()
            time.sleep(moments.uniform(0, MAX_LOAD_S))
            node.kill()
        node.start()

        for user in users:
            user.verify()
        assert bystander.ask()["inMemory"] == kills + 1
        assert berth.client.check() == []
