"""News of what has been committed, for watches and waits.

The feed holds keys and never objects. A reader looks each object up when it is ready to send it, so a slow
reader skips states but is never shown an old one, and costs the server no queue.
"""

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

from berth.model.errors import Expired
from berth.model.names import Key

MAX_CHANGES = 50_000
REVIEW_EVERY_S = 1.0
"""How often a reader looks unprompted, for a status that has changed with others. `watching` says why."""


class Feed:
    def __init__(self) -> None:
        # Beginning at the time makes every revision of an earlier run older than this run's first.
        self.revision = time.time_ns() // 1000
        self.event_seq = 0
        self._changes: deque[Key] = deque(maxlen=MAX_CHANGES)
        self._bells: dict[Key | None, set[asyncio.Event]] = {}

    def publish(self, keys: Iterable[Key], event_seq: int) -> None:
        self.event_seq = event_seq
        for key in (*keys, None):
            if key:
                self._changes.append(key)
                self.revision += 1
            for bell in self._bells.get(key, ()):
                bell.set()

    def since(self, revision: int) -> dict[Key, int]:
        """What has changed after a revision, each with its latest revision, in that order."""
        count = self.revision - revision
        if not 0 <= count <= len(self._changes):
            raise Expired(f"Revision {revision} is no longer kept. List again, and watch from the list's revision.")
        latest: dict[Key, int] = {}
        for age, key in enumerate(islice(reversed(self._changes), count)):
            latest.setdefault(key, self.revision - age)
        return dict(reversed(latest.items()))

    @contextmanager
    def bell(self, *keys: Key | None) -> Iterator[asyncio.Event]:
        """An event that is set at each change to one of these objects; with None, at each commit."""
        bell = asyncio.Event()
        for key in keys:
            self._bells.setdefault(key, set()).add(bell)
        try:
            yield bell
        finally:
            for key in set(keys):
                self._bells[key].discard(bell)
                if not self._bells[key]:
                    del self._bells[key]


async def rung(bell: asyncio.Event, timeout_s: float) -> bool:
    """Wait for a bell and reset it. False if the time ran out first."""
    try:
        async with asyncio.timeout(timeout_s):
            await bell.wait()
    except TimeoutError:
        return False
    bell.clear()
    return True
