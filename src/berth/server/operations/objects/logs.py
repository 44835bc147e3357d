"""Logs, relayed from the nodes that keep them, a chunk at a time and no faster than the client reads.

Each attempt has a log. A slot shows its newest attempt and any other that is still live, as in a rolling update;
an actor shows all that are kept, as one.
"""

import asyncio
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from berth.core.policy.base import policy_for, policy_of
from berth.core.records.objects import SLOTS_PER_STAGE, Workload
from berth.core.state.cluster import Cluster
from berth.model.api.status import State
from berth.model.errors import Invalid, NotFound, Unavailable
from berth.model.link.calls import MAX_FOLLOWED_SLOTS, MAX_LOG_CHUNK_BYTES, FindTail, LogChunk, ReadLog, Tail
from berth.model.names import Key
from berth.server.auth.grants import Grant
from berth.server.control.feed import wait_and_clear
from berth.server.control.loop import ControlLoop
from berth.server.operations.base import HEARTBEAT_S, Chunks, Context, Count, Seconds, reads
from berth.system.clock import uptime

READ_WAIT_S = 5.0
RETRY_PAUSE_S = 0.5
DROPPED = b"[berth] Earlier output was dropped, to keep logs within their limits.\n"


class Log(NamedTuple):
    slot: int
    began_at: float
    attempt: str
    node: str


class _Listing(NamedTuple):
    logs: list[Log]
    """By slot, and then the oldest first."""
    live: set[str]
    finished: bool
    """There will be no more attempts."""


@dataclass(eq=False)
class Cursor:
    log: Log
    offset: int | None
    """None until its node has said where the wanted part begins."""
    partial_line: bytes = b""
    """The start of a line, kept back so that another log's lines do not land in the middle of it."""
    in_line: bool = False
    """What has been read ends in the middle of a line."""
    unreachable: bool = False
    done: bool = False


@reads()
def logs(
    context: Context,
    grant: Grant,
    key: Key,
    *,
    follow: bool = False,
    previous: bool = False,
    tail: Count | None = None,
    since_s: Seconds | None = None,
    index: Count | None = None,
    stage: str | None = None,
) -> Chunks:
    """A workload's stdout and stderr. An actor's run on across its suspends."""
    return _Reader(context.control, key, follow, previous, tail, since_s, index, stage).chunks()


@dataclass
class _Reader:
    control: ControlLoop
    key: Key
    follow: bool
    previous: bool
    tail: int | None
    since_s: float | None
    index: int | None
    stage: str | None

    def __post_init__(self) -> None:
        self._following = self.follow and not self.previous
        self._as_one = policy_for(self.control.cluster, self.key.kind).stateful
        self._asked_at = uptime()
        self._listing = _Listing([], set(), finished=False)

    async def chunks(self) -> Chunks:
        await self.control.read([self.key], self._check)
        with self.control.feed.subscribe(self.key) as changed:
            await self._refresh()
            yield b""
            cursors: list[Cursor] = []
            for _, slot in groupby(self._listing.logs, lambda log: log.slot):
                cursors += await self._open_cursors(list(slot))
            chunks = self._follow(cursors, changed) if self._following else self._one_by_one(cursors)
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield chunk

    # Choosing.

    def _check(self, cluster: Cluster) -> None:
        if not policy_for(cluster, self.key.kind).runs_tasks:
            raise Invalid(f"A {self.key.kind} has no logs. `berth events` shows what has happened to it.")
        workload = cluster.require(Workload, self.key)
        count = workload.slot_count if self.stage is None else workload.stage_size(self.stage)
        if self.index is not None and self.index >= count:
            raise NotFound(f"{self.key} has no index {self.index}: it has {count}, counted from 0.")
        if self.index is None and self.follow and count > MAX_FOLLOWED_SLOTS:
            raise Invalid(f"At most {MAX_FOLLOWED_SLOTS} logs can be followed at once. Choose one with --index.")
        if self.previous:
            logs_by_slot = Counter(log.slot for log in self._list_logs(cluster).logs)
            if max(logs_by_slot.values(), default=0) < 2:
                where = "" if self.index is None else f" at index {self.index}"
                raise NotFound(f"{self.key} has no previous attempt{where}. Leave out --previous.")

    def _list_logs(self, cluster: Cluster) -> _Listing:
        if (workload := cluster.workload(self.key)) is None:
            return _Listing([], set(), finished=True)
        policy, live = policy_of(cluster, workload), cluster.live(workload)
        stages = {Log(each.slot, each.began_at, each.id, each.node): each.stage for each in live}
        for index in workload.slots_with_logs:
            if slot := workload.slots.get(index):
                stages |= {Log(index, past.began_at, past.attempt, past.node): past.stage for past in slot.history}
        finished = policy.status(cluster, workload).state in (State.SUCCEEDED, State.FAILED, State.READY)
        in_stage = (log for log, stage in stages.items() if self.stage is None or self.stage.lower() == stage)
        wanted = sorted(log for log in in_stage if self.index in (None, log.slot % SLOTS_PER_STAGE))
        return _Listing(wanted, {each.id for each in live}, finished)

    async def _refresh(self) -> list[Log]:
        """The logs that are new since the last call."""
        listing = await self.control.read([self.key], self._list_logs)
        seen, self._listing = set(self._listing.logs), listing
        return [log for log in self._listing.logs if log not in seen]

    async def _open_cursors(self, slot: list[Log]) -> list[Cursor]:
        """Which of one slot's logs to read, and from where."""
        offset = 0 if self.tail is None and self.since_s is None else None
        if self.previous:
            return [Cursor(log, offset) for log in slot[-2:-1]]
        if not self._as_one:
            return [Cursor(log, offset) for log in slot if log.attempt in self._listing.live or log is slot[-1]]
        if (lines := self.tail) is None:
            return [Cursor(log, offset) for log in slot]
        cursors = []
        for log in reversed(slot):
            try:
                tail = await self._find_tail(log, lines)
            except Unavailable:
                cursors.append(Cursor(log, None))
                continue
            cursors.append(Cursor(log, tail.offset))
            if (lines := lines - tail.lines) <= 0:
                break
        return cursors[::-1]

    async def _find_tail(self, log: Log, lines: int | None) -> Tail:
        # A length of time and not a time of day, so that a node's clock need not agree with anyone's.
        within_s = None if self.since_s is None else self.since_s + uptime() - self._asked_at
        return await self.control.ask(log.node, FindTail(log.attempt, lines, within_s), Tail)

    # Reading.

    async def _read(self, cursor: Cursor) -> bytes:
        log = cursor.log
        if cursor.unreachable:
            await asyncio.sleep(RETRY_PAUSE_S)
        # Asked before the read, so that what it wrote just before it ended is not missed.
        growing = self._may_grow(log)
        try:
            if cursor.offset is None:
                cursor.offset = (await self._find_tail(log, self.tail)).offset
            question = ReadLog(log.attempt, cursor.offset, READ_WAIT_S if growing else 0)
            chunk = await self.control.ask(log.node, question, LogChunk)
        except Unavailable as error:
            reported, cursor.unreachable, cursor.done = cursor.unreachable, True, not growing or self._listing.finished
            notice = f"[berth] The log of attempt {log.attempt} is out of reach. {error.message}\n"
            return b"" if reported else notice.encode()
        cursor.offset, cursor.unreachable = chunk.offset, False
        cursor.done = not growing and len(chunk.data) < MAX_LOG_CHUNK_BYTES
        data = b"\n" * cursor.in_line + DROPPED + chunk.data if chunk.after_gap else chunk.data
        if data:
            cursor.in_line = not data.endswith(b"\n")
        return data

    def _may_grow(self, log: Log) -> bool:
        return self._following and log.attempt in self.control.cluster.attempts

    async def _one_by_one(self, cursors: list[Cursor]) -> Chunks:
        for cursor in cursors:
            while not cursor.done:
                yield await self._read(cursor)

    async def _follow(self, cursors: list[Cursor], changed: asyncio.Event) -> Chunks:
        """Whole lines from each log as they come, taking up new attempts as they begin."""
        reads: dict[Cursor, asyncio.Task[bytes]] = {}
        notified = asyncio.create_task(wait_and_clear(changed, HEARTBEAT_S))
        try:
            while cursors or not self._listing.finished:
                for cursor in self._due(cursors):
                    if cursor not in reads:
                        reads[cursor] = asyncio.create_task(self._read(cursor))
                await asyncio.wait([notified, *reads.values()], return_when=asyncio.FIRST_COMPLETED)
                for cursor in [cursor for cursor, read in reads.items() if read.done()]:
                    data = cursor.partial_line + reads.pop(cursor).result()
                    whole = cursor.done or len(cursors) == 1 or len(data) > MAX_LOG_CHUNK_BYTES
                    cut = len(data) if whole else data.rfind(b"\n") + 1
                    cursor.partial_line = data[cut:]
                    if cursor.done:
                        cursors.remove(cursor)
                    yield data[:cut]
                if notified.done():
                    notified = asyncio.create_task(wait_and_clear(changed, HEARTBEAT_S))
                    cursors += [Cursor(log, 0) for log in await self._refresh()]
        finally:
            for task in (notified, *reads.values()):
                task.cancel()

    def _due(self, cursors: list[Cursor]) -> list[Cursor]:
        """An attempt that has ended is read to its end before its successor, but a live one holds up nothing."""
        due, blocked = [], set()
        for cursor in cursors:
            if cursor.log.slot not in blocked:
                due.append(cursor)
            if not self._may_grow(cursor.log):
                blocked.add(cursor.log.slot)
        return due[: 2 * MAX_FOLLOWED_SLOTS]
