"""Offers the last stage's events to subscriptions, each through a tap that applies its query.

A tap works only when it is asked for lines. One that falls behind loses its oldest events, so all that are behind hold
the same parcels, and memory does not grow with their number. Publishing never waits.
"""

import asyncio
import math
import time
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from berth.stream.processing.codec import MAX_PARCEL_BYTES, Parcel
from berth.stream.processing.ledger import Ledger
from berth.stream.worker.pulse import Pulse
from berth.stream.worker.transport.messages import SILENCE_S, Fetch, Hangup, Lines, TapState
from berth.stream.worker.transport.sockets import Reply

if TYPE_CHECKING:
    from berth.stream.mql import Query

MAX_TAPS = 256
BACKLOG_BYTES = 8 * 2**20
OPENING_S = 5.0
"""A worker keeps its first events this long, for subscriptions that have yet to hear of it."""
FAREWELL_S = 5.0
"""At the end, a tap that has fetched nothing for this long is not waited for."""

_REPLY_BYTES = 256 * 1024
_PARCEL_OVERHEAD_BYTES = 128
_TURN_S = 0.002


async def compiled(query: str) -> "Query":
    """On a thread, since the first also imports the parser. Raises `BadQuery`."""

    def compile_it() -> "Query":
        from berth.stream.mql import compile_query

        return compile_query(query)

    return await asyncio.to_thread(compile_it)


class Backlog:
    def __init__(self) -> None:
        self.parcels: deque[Parcel] = deque()
        self._bytes = 0

    def put(self, parcel: Parcel) -> int:
        """Returns how many events it has pushed out."""
        self.parcels.append(parcel)
        self._bytes += len(parcel.data) + _PARCEL_OVERHEAD_BYTES
        lost = 0
        while self._bytes > BACKLOG_BYTES:
            lost += self.take().events
        return lost

    def take(self) -> Parcel:
        parcel = self.parcels.popleft()
        self._bytes -= len(parcel.data) + _PARCEL_OVERHEAD_BYTES
        return parcel


class Tap:
    def __init__(self, fetch: Fetch, reply: Reply, ledger: Ledger) -> None:
        self.counted, self.reply = fetch.counted, reply
        self.heard_at = self.fetched_at = time.monotonic()
        self.wanted = self.told_of_end = False
        self.offset = 0
        self.changed = Pulse()
        self._backlog, self._ledger = Backlog(), ledger
        self._selected: deque[bytes] = deque()
        self._working = False
        self._task = asyncio.create_task(self._serve(fetch.query))

    @property
    def drained(self) -> bool:
        return not (self._backlog.parcels or self._selected or self._working)

    def put(self, parcel: Parcel) -> None:
        if lost := self._backlog.put(parcel):
            self.lose(lost)
        self.changed.fire()

    def lose(self, events: int) -> None:
        self.offset += events
        self._ledger.count("unsent", events)

    def give_up(self) -> None:
        self.close()
        self.lose(len(self._selected) + sum(parcel.events for parcel in self._backlog.parcels))
        self._selected, self._backlog = deque(), Backlog()

    def close(self) -> None:
        self._task.cancel()

    async def _serve(self, text: str | None) -> None:
        query = None if text is None else await compiled(text)
        while True:
            await self.changed.until(lambda: self.wanted and not self.drained)
            room = 0 if self._selected else _REPLY_BYTES
            while self._backlog.parcels and room > 0:
                parcel = self._backlog.take()
                room -= len(parcel.data)
                await self._select(parcel, query)
            self._send()
            await asyncio.sleep(0)

    async def _select(self, parcel: Parcel, query: "Query | None") -> None:
        if query is None:
            self._selected += parcel.data.splitlines()
            return
        self._working, due, skipped = True, time.monotonic() + _TURN_S, query.skipped
        for line in parcel.data.splitlines():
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
            if len(line := self._selected.popleft()) > MAX_PARCEL_BYTES:
                self.lose(1)
            else:
                lines.append(line)
                size += len(line)
        self.fetched_at = time.monotonic()
        if lines:
            self.reply(Lines(len(lines), b"\n".join(lines), self.offset))
            self.offset += len(lines)
            self.wanted = False


class Lapse(NamedTuple):
    """Where a tap stood when it was closed for its silence."""

    offset: int
    published: int


class Taps:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._taps: dict[bytes, Tap] = {}
        self._lapses: dict[bytes, Lapse] = {}
        """The latest few, so that a subscription that was only cut off is told what it has missed."""
        self._published = 0
        self._opening: Backlog | None = Backlog()
        self._opened_at, self._lost_of_opening = math.inf, 0
        self._stopping = self._ended = False
        self._changed = Pulse()

    @property
    def subscribers(self) -> int:
        return sum(tap.counted for tap in self._taps.values())

    def publish(self, parcel: Parcel) -> None:
        self._published += parcel.events
        if self._opening:
            self._opened_at = min(self._opened_at, time.monotonic())
            self._lost_of_opening += self._opening.put(parcel)
        for tap in self._taps.values():
            tap.put(parcel)

    def handle(self, request: Fetch | Hangup, reply: Reply) -> None:
        if isinstance(request, Hangup):
            self._remove(request.link)
        elif tap := self._taps.get(request.link) or self._add(request, reply):
            tap.reply, tap.heard_at, tap.wanted = reply, time.monotonic(), request.wanted
            tap.changed.fire()
            self._tell(tap)
        self._changed.fire()

    def stop(self) -> None:
        self._stopping = True
        for tap in self._taps.values():
            self._tell(tap)

    async def end(self) -> None:
        """Returns once each tap has had the rest, or has been given up on."""
        self._ended, began_at = True, time.monotonic()

        def over(tap: Tap) -> bool:
            if not tap.told_of_end and time.monotonic() - max(began_at, tap.fetched_at) > FAREWELL_S:
                tap.give_up()
                self._tell(tap, cut_short=True)
            elif tap.drained and not tap.told_of_end:
                self._tell(tap)
            return tap.told_of_end

        await self._changed.until(lambda: sum(not over(tap) for tap in self._taps.values()) == 0)

    def beat(self) -> None:
        now = time.monotonic()
        if now - self._opened_at > OPENING_S:
            self._opening = None
        for link in [link for link, tap in self._taps.items() if now - tap.heard_at > SILENCE_S]:
            (tap := self._taps.pop(link)).give_up()
            self._lapses[link] = Lapse(tap.offset, self._published)
            if len(self._lapses) > MAX_TAPS:
                del self._lapses[next(iter(self._lapses))]

    def _add(self, fetch: Fetch, reply: Reply) -> Tap | None:
        if len(self._taps) >= MAX_TAPS:
            return None
        tap = self._taps[fetch.link] = Tap(fetch, reply, self._ledger)
        if lapse := self._lapses.pop(fetch.link, None):
            tap.offset = lapse.offset
            tap.lose(self._published - lapse.published)
        elif fetch.from_start and self._opening:
            tap.lose(self._lost_of_opening)
            for parcel in self._opening.parcels:
                tap.put(parcel)
        return tap

    def _remove(self, link: bytes) -> None:
        if tap := self._taps.pop(link, None):
            tap.close()

    def _tell(self, tap: Tap, *, cut_short: bool = False) -> None:
        tap.told_of_end |= cut_short or (self._ended and tap.drained)
        tap.reply(TapState(self._stopping, tap.told_of_end, tap.offset))
