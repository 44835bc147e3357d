"""Logs, relayed from the nodes that keep them, a chunk at a time and no faster than the client reads.

Each attempt has a log. A slot shows its newest attempt and any other that is still live, as in a rolling update;
an actor shows all that are kept, as one.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator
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
from berth.server.api.table import BYTES, KEEP_ALIVE_S, Count, Query, Request, Seconds, Stream, route
from berth.server.control import Control
from berth.server.feed import rung
from berth.system.clock import uptime

READ_WAIT_S = 5.0
RETRY_PAUSE_S = 0.5


class LogQuery(Query, frozen=True, kw_only=True):
    follow: bool = False
    previous: bool = False
    tail: Count | None = None
    since: Seconds | None = None
    index: Count | None = None
    stage: str | None = None


class Log(NamedTuple):
    slot: int
    began_at: float
    attempt: str
    node: str


class View(NamedTuple):
    logs: list[Log]
    """By slot, and then the oldest first."""
    live: set[str]
    over: bool
    """There will be no more attempts."""


@dataclass(eq=False)
class Cursor:
    log: Log
    offset: int | None
    """None until its node has said where the wanted part begins."""
    held: bytes = b""
    """The start of a line, kept back so that another log's lines do not land in the middle of it."""
    out_of_reach: bool = False
    done: bool = False


@route("GET", "/v1/{kind}/{name}/logs", sends=BYTES)
async def logs(request: Request, query: LogQuery) -> Stream:
    """A workload's stdout and stderr. An actor's run on across its suspends."""
    key, control = request.key(query), request.control
    await control.preview([key], lambda cluster: _check(cluster, key, query))
    return Stream(Relay(control, key, query).chunks(), BYTES)


def _check(cluster: Cluster, key: Key, query: LogQuery) -> None:
    if not policy_for(cluster, key.kind).runs_tasks:
        raise Invalid(f"A {key.kind} has no logs. `berth events` shows what has happened to it.")
    workload = cluster.require(Workload, key)
    count = workload.slot_count if query.stage is None else workload.stage_size(query.stage)
    if query.index is not None and query.index >= count:
        raise NotFound(f"{key} has no index {query.index}: it has {count}, counted from 0.")
    if query.index is None and query.follow and count > MAX_FOLLOWED_SLOTS:
        raise Invalid(f"At most {MAX_FOLLOWED_SLOTS} logs can be followed at once. Choose one with --index.")
    if query.previous:
        logs_by_slot = Counter(log.slot for log in _look(cluster, key, query).logs)
        if max(logs_by_slot.values(), default=0) < 2:
            where = "" if query.index is None else f" at index {query.index}"
            raise NotFound(f"{key} has no previous attempt{where}. Leave out --previous.")


def _look(cluster: Cluster, key: Key, query: LogQuery) -> View:
    if (workload := cluster.workload(key)) is None:
        return View([], set(), over=True)
    policy, live = policy_of(cluster, workload), cluster.live(workload)
    stages = {Log(each.slot, each.began_at, each.id, each.node): each.stage for each in live}
    for index in workload.slots_with_logs:
        if slot := workload.slots.get(index):
            stages |= {Log(index, past.began_at, past.attempt, past.node): past.stage for past in slot.history}
    over = policy.status(cluster, workload).state in (State.SUCCEEDED, State.FAILED, State.READY)
    in_stage = (log for log, stage in stages.items() if query.stage is None or query.stage.lower() == stage)
    wanted = sorted(log for log in in_stage if query.index in (None, log.slot % SLOTS_PER_STAGE))
    return View(wanted, {each.id for each in live}, over)


class Relay:
    """The answer to one request."""

    def __init__(self, control: Control, key: Key, query: LogQuery) -> None:
        self._control, self._key, self._query = control, key, query
        self._following = query.follow and not query.previous
        self._as_one = policy_for(control.cluster, key.kind).stateful
        self._asked_at = uptime()
        self._view = View([], set(), over=False)

    async def chunks(self) -> AsyncGenerator[bytes, None]:
        with self._control.feed.bell(self._key) as bell:
            await self._look_again()
            yield b""
            cursors: list[Cursor] = []
            for _, slot in groupby(self._view.logs, lambda log: log.slot):
                cursors += await self._opening(list(slot))
            async with aclosing(self._follow(cursors, bell) if self._following else self._one_by_one(cursors)) as read:
                async for chunk in read:
                    yield chunk

    # Choosing.

    async def _look_again(self) -> list[Log]:
        """The logs that are new since the last look."""
        view = await self._control.preview([self._key], lambda cluster: _look(cluster, self._key, self._query))
        seen, self._view = set(self._view.logs), view
        return [log for log in self._view.logs if log not in seen]

    async def _opening(self, slot: list[Log]) -> list[Cursor]:
        """Which of one slot's logs to read, and from where."""
        offset = 0 if self._query.tail is None and self._query.since is None else None
        if self._query.previous:
            return [Cursor(log, offset) for log in slot[-2:-1]]
        if not self._as_one:
            return [Cursor(log, offset) for log in slot if log.attempt in self._view.live or log is slot[-1]]
        if (lines := self._query.tail) is None:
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
        within_s = None if self._query.since is None else self._query.since + uptime() - self._asked_at
        return await self._control.ask(log.node, FindTail(log.attempt, lines, within_s), Tail)

    # Reading.

    async def _read(self, cursor: Cursor) -> bytes:
        log = cursor.log
        if cursor.out_of_reach:
            await asyncio.sleep(RETRY_PAUSE_S)
        # Asked before the read, so that what it wrote just before it ended is not missed.
        growing = self._may_grow(log)
        try:
            if cursor.offset is None:
                cursor.offset = (await self._find_tail(log, self._query.tail)).offset
            question = ReadLog(log.attempt, cursor.offset, READ_WAIT_S if growing else 0)
            chunk = await self._control.ask(log.node, question, LogChunk)
        except Unavailable as error:
            told, cursor.out_of_reach, cursor.done = cursor.out_of_reach, True, not growing or self._view.over
            notice = f"[berth] The log of attempt {log.attempt} is out of reach. {error.message}\n"
            return b"" if told else notice.encode()
        cursor.offset, cursor.out_of_reach = chunk.offset, False
        cursor.done = not growing and len(chunk.data) < MAX_LOG_CHUNK_BYTES
        return chunk.data

    def _may_grow(self, log: Log) -> bool:
        return self._following and log.attempt in self._control.cluster.attempts

    async def _one_by_one(self, cursors: list[Cursor]) -> AsyncGenerator[bytes, None]:
        for cursor in cursors:
            while not cursor.done:
                yield await self._read(cursor)

    async def _follow(self, cursors: list[Cursor], bell: asyncio.Event) -> AsyncGenerator[bytes, None]:
        """Whole lines from each log as they come, taking up new attempts as they begin."""
        reads: dict[Cursor, asyncio.Task[bytes]] = {}
        news = asyncio.create_task(rung(bell, KEEP_ALIVE_S))
        try:
            while cursors or not self._view.over:
                for cursor in self._due(cursors):
                    if cursor not in reads:
                        reads[cursor] = asyncio.create_task(self._read(cursor))
                await asyncio.wait([news, *reads.values()], return_when=asyncio.FIRST_COMPLETED)
                for cursor in [cursor for cursor, read in reads.items() if read.done()]:
                    data = cursor.held + reads.pop(cursor).result()
                    whole = cursor.done or len(cursors) == 1 or len(data) > MAX_LOG_CHUNK_BYTES
                    cut = len(data) if whole else data.rfind(b"\n") + 1
                    cursor.held = data[cut:]
                    if cursor.done:
                        cursors.remove(cursor)
                    yield data[:cut]
                if news.done():
                    news = asyncio.create_task(rung(bell, KEEP_ALIVE_S))
                    cursors += [Cursor(log, 0) for log in await self._look_again()]
        finally:
            for task in (news, *reads.values()):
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
