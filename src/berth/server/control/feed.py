"""Which objects have changed since a revision, for watches and waits.

The feed holds keys and never objects. A reader looks each object up when it is ready to send it, so a slow
reader skips states but is never shown an old one, and costs the server no queue.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile

from berth.model.errors import Expired
from berth.model.names import Key, Kind
from berth.server import turns

MAX_OBJECTS = 50_000
"""The feed keeps the latest change to each of this many."""
POLL_INTERVAL_S = 1.0
"""A derived status can change without a write to its object, so watches and waits also poll."""


class ChangeFeed:
    def __init__(self) -> None:
        # Beginning at the time makes every revision of an earlier run older than this run's first.
        self.revision = self._kept_since = time.time_ns() // 1000
        self.event_seq = 0
        self._latest: OrderedDict[Key, int] = OrderedDict()
        self._subscribers: dict[Key | Kind | None, set[asyncio.Event]] = {}

    def publish(self, keys: Iterable[Key], event_seq: int) -> None:
        self.event_seq = event_seq
        keys = list(keys)
        for key in keys:
            self._record(key)
        for subject in (*keys, *{key.kind for key in keys}, None):
            for changed in self._subscribers.get(subject, ()):
                changed.set()

    def _record(self, key: Key) -> None:
        self.revision += 1
        self._latest[key] = self.revision
        self._latest.move_to_end(key)
        if len(self._latest) > MAX_OBJECTS:
            _, self._kept_since = self._latest.popitem(last=False)

    def since(self, revision: int) -> dict[Key, int]:
        """What has changed after a revision, each with its latest revision, in that order."""
        if not self._kept_since <= revision <= self.revision:
            raise Expired(f"Revision {revision} is no longer kept. List again, and watch from the list's revision.")
        newest_first = list(takewhile(lambda change: change[1] > revision, reversed(self._latest.items())))
        return dict(reversed(newest_first))

    @contextmanager
    def subscribe(self, key: Key | Kind | None) -> Iterator[asyncio.Event]:
        """An event that is set at each change to this object, or to any of this kind; with None, at each commit."""
        subscribers = self._subscribers.setdefault(key, set())
        subscribers.add(changed := asyncio.Event())
        try:
            yield changed
        finally:
            subscribers.remove(changed)
            if not subscribers:
                del self._subscribers[key]


async def wait_and_clear(event: asyncio.Event, timeout_s: float) -> bool:
    """Wait for the event, and clear it. False if the time ran out first."""
    try:
        async with asyncio.timeout(timeout_s):
            await event.wait()
    except TimeoutError:
        await turns.pace()
        return False
    await turns.pace()
    event.clear()
    return True
