"""Offers the last stage's events to subscriptions, each through a tap that applies its query.

A tap works only when it is asked for lines. One that falls behind loses its oldest events, so all that are behind hold
the same batches, and memory does not grow with their number. Publishing never waits.
"""

import asyncio
import math
import time
from collections import deque
from typing import TYPE_CHECKING

import msgspec

from berth.stream.events.codec import MAX_BATCH_BYTES, Batch
from berth.stream.events.stats import Stats
from berth.stream.worker.notifier import Notifier
from berth.stream.worker.transport.messages import PEER_TIMEOUT_S, Fetch, Hangup, Lines, TapState
from berth.stream.worker.transport.sockets import Reply

if TYPE_CHECKING:
    from berth.stream.mql import Query

MAX_TAPS = 256
BACKLOG_BYTES = 8 * 2**20
REPLAY_S = 5.0
"""A worker keeps its first events this long, for subscriptions that have yet to discover it."""
LAST_FETCH_S = 5.0
"""At the end, a tap that has fetched nothing for this long is not waited for."""

_REPLY_BYTES = 256 * 1024
_BATCH_OVERHEAD_BYTES = 128
_TURN_S = 0.002


async def compiled(query: str) -> "Query":
    """On a thread, since the first also imports the parser. Raises `BadQuery`."""

    def compile_it() -> "Query":
        from berth.stream.mql import compile_query

        return compile_query(query)

    return await asyncio.to_thread(compile_it)


class Backlog:
    def __init__(self) -> None:
        self.batches: deque[Batch] = deque()
        self._bytes = 0

    def put(self, batch: Batch) -> int:
        """Returns how many events it has pushed out."""
        self.batches.append(batch)
        self._bytes += len(batch.data) + _BATCH_OVERHEAD_BYTES
        lost = 0
        while self._bytes > BACKLOG_BYTES:
            lost += self.take().events
        return lost

    def take(self) -> Batch:
        batch = self.batches.popleft()
        self._bytes -= len(batch.data) + _BATCH_OVERHEAD_BYTES
        return batch


class Tap:
    def __init__(self, fetch: Fetch, reply: Reply, stats: Stats) -> None:
        self.counted, self.reply = fetch.counted, reply
        self.seen_at = self.fetched_at = time.monotonic()
        self.wanted = self.end_sent = False
        self.offset = 0
        self.changed = Notifier()
        self._backlog, self._stats = Backlog(), stats
        self._selected: deque[bytes] = deque()
        self._working = False
        self._task = asyncio.create_task(self._serve(fetch.query))

    @property
    def drained(self) -> bool:
        return not (self._backlog.batches or self._selected or self._working)

    def put(self, batch: Batch) -> None:
        if lost := self._backlog.put(batch):
            self.lose(lost)
        self.changed.notify()

    def lose(self, events: int) -> None:
        self.offset += events
        self._stats.count("unsent", events)

    def give_up(self) -> None:
        self.close()
        self.lose(len(self._selected) + sum(batch.events for batch in self._backlog.batches))
        self._selected, self._backlog = deque(), Backlog()

    def close(self) -> None:
        self._task.cancel()

    async def _serve(self, text: str | None) -> None:
        query = None if text is None else await compiled(text)
        while True:
            await self.changed.until(lambda: self.wanted and not self.drained)
            room = 0 if self._selected else _REPLY_BYTES
            while self._backlog.batches and room > 0:
                batch = self._backlog.take()
                room -= len(batch.data)
                await self._select(batch, query)
            self._send()
            await asyncio.sleep(0)

    async def _select(self, batch: Batch, query: "Query | None") -> None:
        if query is None:
            self._selected += batch.data.splitlines()
            return
        self._working, due, skipped = True, time.monotonic() + _TURN_S, query.skipped
        for line in batch.data.splitlines():
            try:
                if (chosen := query(msgspec.json.decode(line))) is not None:
                    self._selected.append(msgspec.json.encode(chosen))
            except (msgspec.DecodeError, RecursionError):
                self.lose(1)
            if query.skipped > skipped:
                skipped = query.skipped
                self.lose(1)
            if time.monotonic() > due:
                await asyncio.sleep(0)
                due = time.monotonic() + _TURN_S
        self._working = False

    def _send(self) -> None:
        lines, size = [], 0
        while self._selected and size < _REPLY_BYTES:
            if len(line := self._selected.popleft()) > MAX_BATCH_BYTES:
                self.lose(1)
            else:
                lines.append(line)
                size += len(line)
        self.fetched_at = time.monotonic()
        if lines:
            self.reply(Lines(len(lines), b"\n".join(lines), self.offset))
            self.offset += len(lines)
            self.wanted = False


class Taps:
    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._taps: dict[bytes, Tap] = {}
        self._expired: dict[bytes, tuple[int, int]] = {}
        """The offset and `_published` at which taps timed out, to tell one that comes back what it has missed."""
        self._published = 0
        self._replay: Backlog | None = Backlog()
        self._first_event_at, self._lost_from_replay = math.inf, 0
        self._stopping = self._ended = False
        self._changed = Notifier()

    @property
    def subscribers(self) -> int:
        return sum(tap.counted for tap in self._taps.values())

    def publish(self, batch: Batch) -> None:
        self._published += batch.events
        if self._replay:
            self._first_event_at = min(self._first_event_at, time.monotonic())
            self._lost_from_replay += self._replay.put(batch)
        for tap in self._taps.values():
            tap.put(batch)

    def handle(self, request: Fetch | Hangup, reply: Reply) -> None:
        if isinstance(request, Hangup):
            self._remove(request.link)
        elif tap := self._taps.get(request.link) or self._add(request, reply):
            tap.reply, tap.seen_at, tap.wanted = reply, time.monotonic(), request.wanted
            tap.changed.notify()
            self._send_state(tap)
        self._changed.notify()

    def stop(self) -> None:
        self._stopping = True
        for tap in self._taps.values():
            self._send_state(tap)

    async def end(self) -> None:
        """Returns once each tap has had the rest, or has been given up on."""
        self._ended, began_at = True, time.monotonic()

        def over(tap: Tap) -> bool:
            if not tap.end_sent and time.monotonic() - max(began_at, tap.fetched_at) > LAST_FETCH_S:
                tap.give_up()
                self._send_state(tap, cut_short=True)
            elif tap.drained and not tap.end_sent:
                self._send_state(tap)
            return tap.end_sent

        await self._changed.until(lambda: sum(not over(tap) for tap in self._taps.values()) == 0)

    def tick(self) -> None:
        now = time.monotonic()
        if now - self._first_event_at > REPLAY_S:
            self._replay = None
        for link in [link for link, tap in self._taps.items() if now - tap.seen_at > PEER_TIMEOUT_S]:
            (tap := self._taps.pop(link)).give_up()
            self._expired[link] = (tap.offset, self._published)
            if len(self._expired) > MAX_TAPS:
                del self._expired[next(iter(self._expired))]

    def _add(self, fetch: Fetch, reply: Reply) -> Tap | None:
        if len(self._taps) >= MAX_TAPS:
            return None
        tap = self._taps[fetch.link] = Tap(fetch, reply, self._stats)
        if expired := self._expired.pop(fetch.link, None):
            tap.offset, published = expired
            tap.lose(self._published - published)
        elif fetch.from_start and self._replay:
            tap.lose(self._lost_from_replay)
            for batch in self._replay.batches:
                tap.put(batch)
        return tap

    def _remove(self, link: bytes) -> None:
        if tap := self._taps.pop(link, None):
            tap.close()

    def _send_state(self, tap: Tap, *, cut_short: bool = False) -> None:
        tap.end_sent |= cut_short or (self._ended and tap.drained)
        tap.reply(TapState(self._stopping, tap.end_sent, tap.offset))
