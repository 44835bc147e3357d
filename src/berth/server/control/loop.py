"""Runs the engine against the store: load what a step needs, step, commit in groups, and only then act.

Memory runs ahead of the store by at most two groups, the one being written and the one that is pending. Nothing
from either is shown or sent before its commit. If a commit fails, or a step hits a bug, memory is thrown away
and read again from the store, which is the path that a restart takes too. Among several servers the same happens
as soon as this one's term is over, and for good.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import TypeVar

from berth.core.engine import Engine
from berth.core.events import (
    ROUTINE,
    ClockSet,
    FrameArrived,
    FramesArrived,
    Input,
    KindRequest,
    ObjectsDue,
    ServerResumed,
    TimePassed,
)
from berth.core.records.objects import Stored
from berth.core.state.cluster import Cluster
from berth.core.state.outcome import CompleteOperation, DiscardStored, Fire, HangUp, Outcome, Send
from berth.kinds.catalog import policies
from berth.model.errors import BerthError, Unavailable
from berth.model.link.calls import Question
from berth.model.link.messages import Artifact
from berth.model.names import Key, Kind
from berth.server.control.event_log import log_outcome
from berth.server.control.feed import ChangeFeed
from berth.server.metrics.meters import Meters
from berth.server.nodes.links import NodeLinks
from berth.store.batch import Batch
from berth.store.leadership import TERM_OVER
from berth.store.store import Store
from berth.system.clock import AlarmClock, clock_offset_s, epoch_now, new_id, uptime

T = TypeVar("T")
log = logging.getLogger(__name__)

TICKS_PER_LEASE = 5
"""The loop steps at least this often. If it misses a tick it was paused, so a node's silence proves nothing."""
RELOAD_PAUSE_S = 0.5
EXPIRY_POLL_S = 1.0
EXPIRY_BATCH = 200
CLOCK_TOLERANCE_S = 0.5
"""The time of day has been set if it has moved by more than this against the core's clock."""
MAX_FRAMES_PER_STEP = 256

_Result = asyncio.Future[BerthError | None]


@dataclass
class _CommitGroup:
    """Steps that share a commit."""

    outcome: Outcome = field(default_factory=Outcome)
    results: list[tuple[_Result, BerthError | None]] = field(default_factory=list)
    done: _Result = field(default_factory=asyncio.Future)


class ControlLoop:
    def __init__(
        self, store: Store, links: NodeLinks, lease_s: float, store_id: str, token_digest: Callable[[str], str]
    ) -> None:
        self.store, self.links, self.feed = store, links, ChangeFeed()
        self.meters = Meters()
        self.on_discard: Callable[[list[Artifact]], None] = lambda _: None
        self.on_change: Callable[[Iterable[Key]], None] = lambda _: None
        self.on_fire: Callable[[Fire], None] = lambda _: None
        self.missing_snapshots: set[str] = set()
        """Shared with the core, and kept through a reload."""
        self._lease_s, self._term = lease_s, store.term
        self._new_engine = partial(
            Engine, policies=policies(), lease_s=lease_s, new_id=new_id, store_id=store_id, token_digest=token_digest
        )
        self._engine: Engine | None = None
        self._outage = Unavailable("The server is starting.")
        self._pending: _CommitGroup | None = None
        self._writing: _CommitGroup | None = None
        self._work = asyncio.Event()
        self._event_seq = 0
        self._alarm = AlarmClock(epoch_now, self._on_alarm)
        self._tick_at = 0.0
        self._frames: list[FrameArrived] = []
        self._waiters: dict[tuple[Key, Enum | None], list[_Result]] = {}
        self._overlays: dict[object, list[_CommitGroup]] = {}
        """For each query under way, the groups that it may not have seen, oldest first."""

    @property
    def engine(self) -> Engine:
        if self._term:
            self._require_lead()
        if self._engine is None:
            raise self._outage
        return self._engine

    @property
    def deposed(self) -> bool:
        return self._term is not None and self._term.over

    def resign(self) -> None:
        """The term is over: fail all that waits, and keep nothing."""
        if self._engine:
            self._abandon(Unavailable(TERM_OVER))

    def _require_lead(self) -> None:
        if self.deposed:
            self.resign()
            raise Unavailable(TERM_OVER)

    @property
    def cluster(self) -> Cluster:
        """For reading. What is read here may be shown once `committed` has returned."""
        cluster = self.engine.cluster
        cluster.now = epoch_now()
        return cluster

    # Changing.

    async def submit(self, event: Input, before: Callable[[Cluster], None] = lambda _: None) -> None:
        """Take a step, without waiting for its commit. `before` sees what the step will, and may refuse it."""
        with self.loaded(await self.fetch(Engine.needs(event))):
            self._take_frames()  # Or they would come between `before` and the step.
            before(self.cluster)
            self.step(event)

    async def receive(self, arrived: FrameArrived) -> None:
        """As `submit`, but routine frames that come in one turn of the event loop share a step."""
        if not isinstance(arrived.frame.message, ROUTINE):
            await self.submit(arrived)
            return
        self._frames.append(arrived)
        if len(self._frames) == 1:
            asyncio.get_running_loop().call_soon(self._take_frames)
        elif len(self._frames) >= MAX_FRAMES_PER_STEP:
            self._take_frames()

    def _take_frames(self) -> None:
        if frames := self._frames:
            self._frames = []
            with suppress(Unavailable):  # Every link has then been closed.
                self.step(FramesArrived(frames))

    async def read(self, keys: Iterable[Key], reader: Callable[[Cluster], T]) -> T:
        """Call `reader` with these objects in memory, and return its result once all that it saw is committed."""
        try:
            with self.loaded(await self.fetch(keys)):
                self.settle()
                return reader(self.cluster)
        finally:
            await self.committed()

    async def submit_and_wait(self, event: KindRequest, timeout_s: float) -> bool:
        """Take a step and wait for the operation that it begins. False if it is still under way, as it stays."""
        operation = (event.key, event.operation)
        result: _Result = asyncio.Future()
        try:
            await self.submit(event, lambda _: self._waiters.setdefault(operation, []).append(result))
            await asyncio.wait([result], timeout=timeout_s)
            if result.done() and (error := result.result()):
                raise error
            return result.done()
        finally:
            if result in (waiting := self._waiters.get(operation, [])):
                waiting.remove(result)
            if not waiting:
                self._waiters.pop(operation, None)

    async def committed(self) -> None:
        """Return when every step taken so far is on disk."""
        if (group := self._pending or self._writing) and (error := await asyncio.shield(group.done)):
            raise error
        self._require_lead()

    @contextmanager
    def loaded(self, records: list[Stored]) -> Iterator[None]:
        """Have in memory what `fetch` has just given. Another's block may let go of a dormant object sooner."""
        for record in records:
            self.engine.load(record)
        try:
            yield
        finally:
            self._unload(record.key for record in records)

    def step(self, event: Input) -> None:
        """For events that need nothing from the store."""
        self._take_frames()
        engine, now = self.engine, epoch_now()
        tick_s = self._lease_s / TICKS_PER_LEASE
        paused, self._tick_at = now > self._tick_at + tick_s, now + tick_s
        try:
            for each in (*_clock_change(engine.cluster), *([ServerResumed()] if paused else []), event):
                self._add_to_group(engine.step(each, now, lazily=not isinstance(each, TimePassed)))
            if engine.unsettled:
                self._work.set()
        except BerthError:
            raise
        except Exception as error:
            log.exception("A step failed, so the server reads its state again")
            self._abandon(Unavailable(f"The server met an internal error and is recovering: {error!r}"))
            raise self._outage from error
        finally:
            self._alarm.set_no_later_than(min(engine.next_alarm() or self._tick_at, self._tick_at))

    def settle(self) -> None:
        """Do the planning and scheduling that steps have left, before anything is shown or committed."""
        if self.engine.unsettled:
            self.step(TimePassed())

    def _on_alarm(self) -> None:
        with suppress(Unavailable):
            self.step(TimePassed())

    def _add_to_group(self, outcome: Outcome) -> None:
        if not (outcome.rows or outcome.events or outcome.effects or outcome.changed):
            return
        if (group := self._pending) is None:
            group = self._pending = _CommitGroup()
            for overlay in self._overlays.values():
                overlay.append(group)
        group.outcome.rows |= outcome.rows
        group.outcome.changed |= outcome.changed
        group.outcome.events += outcome.events
        group.outcome.observations += outcome.observations
        for effect in outcome.effects:
            if isinstance(effect, CompleteOperation):
                # Paired now, so that an answer still on its way to disk is never taken for a later question's.
                waiting = self._waiters.pop((effect.key, effect.operation), ())
                group.results += [(result, effect.error) for result in waiting]
            else:
                group.outcome.effects.append(effect)
        self._work.set()

    # Reading.

    async def fetch(self, keys: Iterable[Key]) -> list[Stored]:
        """Those of the objects that exist, as they stand on return."""
        keys = list(keys)
        if absent := [key for key in keys if key not in self.engine.cluster.objects]:
            return await self._query(self.store.objects(absent), also=keys)
        return [self.engine.cluster.objects[key] for key in keys]

    async def page(
        self, kind: Kind, namespace: str | None, after: Key | None, limit: int
    ) -> tuple[list[Stored], Key | None]:
        """The next objects in order, as they stand on return, and the key to go on from if there may be more."""
        query = asyncio.ensure_future(self.store.page(kind, namespace, after, limit))
        records, stored = await self._query(query), query.result()
        return records, stored[-1].key if len(stored) == limit else None

    async def _query(self, query: Awaitable[list[Stored]], also: Iterable[Key] = ()) -> list[Stored]:
        """Run a query, then correct its answer by whatever it could not have seen, since steps go on meanwhile."""
        engine, reading = self.engine, object()
        overlay = self._overlays[reading] = list(filter(None, (self._writing, self._pending)))
        try:
            found = {record.key: record for record in await query}
        finally:
            del self._overlays[reading]
        if engine is not self._engine:
            raise self._outage
        keys = dict.fromkeys((*found, *also))
        current = (engine.cluster.objects.get(key) or _latest(key, overlay, found.get(key)) for key in keys)
        return [record for record in current if record]

    def has_removed(self, record: Stored) -> bool:
        """Whether a step since it was read has removed it."""
        return self._pending is not None and self._pending.outcome.rows.get(record.key, record) is None

    async def ask(self, node: str, question: Question, answer: type[T], extra_s: float = 0) -> T:
        link = found.link if (found := self.cluster.nodes.get(node)) else None
        return await self.links.ask(node, link.connection if link else None, question, answer, extra_s)

    # Committing.

    async def load(self) -> None:
        rows = await self.store.live_rows()
        self._event_seq = await self.store.last_event_seq()
        self._engine, self._tick_at = self._new_engine(rows), 0
        self._engine.cluster.files.missing = self.missing_snapshots
        self.step(TimePassed())

    async def run(self) -> None:
        """Commit groups until cancelled."""
        try:
            while True:
                await self._work.wait()
                self._work.clear()
                try:
                    await (self._commit() if self._engine else self._reload())
                except BerthError as error:
                    log.error("%s", error)
                    self._abandon(Unavailable(error.message))
        finally:
            self._abandon(Unavailable("The server is shutting down."))

    async def run_expiry(self) -> None:
        """Poll the store for dormant objects whose deadline has passed. They are not in memory, and so on no timer."""
        while True:
            pause_s = EXPIRY_POLL_S
            with suppress(Unavailable):
                if due := await self.store.due(epoch_now(), EXPIRY_BATCH):
                    await self.submit(ObjectsDue(due))
                    await self.committed()
                    pause_s = 0 if len(due) == EXPIRY_BATCH else EXPIRY_POLL_S
            await asyncio.sleep(pause_s)

    async def _reload(self) -> None:
        self.meters.reloads += 1
        await asyncio.sleep(RELOAD_PAUSE_S)
        await self.load()

    async def _commit(self) -> None:
        self.settle()
        if (group := self._pending) is None:
            return
        self._writing, self._pending, outcome = group, None, group.outcome
        if outcome.rows or outcome.events:
            for event in outcome.events:
                event.seq = self._event_seq = self._event_seq + 1
            batch = Batch()
            batch.add_rows(outcome.rows, self.engine.dormant)
            batch.add_events(outcome.events)
            began_at = uptime()
            await self.store.commit(batch)
            self.meters.commits.observe(uptime() - began_at)
        self._require_lead()
        self._writing = None
        for effect in outcome.effects:
            if isinstance(effect, Send):
                self.links.send(effect.connection, effect.frame)
            elif isinstance(effect, HangUp):
                self.links.close(effect.connection)
            elif isinstance(effect, DiscardStored):
                self.on_discard(effect.artifacts)
            elif isinstance(effect, Fire):
                self.on_fire(effect)
        _resolve([*group.results, (group.done, None)])
        self.feed.publish(outcome.changed, self._event_seq)
        self.on_change(outcome.changed)
        self._unload([key for key in outcome.rows if isinstance(key, Key)])
        self.meters.record_outcome(outcome)
        log_outcome(outcome)

    def _unload(self, keys: Iterable[Key]) -> None:
        unwritten = [group.outcome.rows for group in (self._writing, self._pending) if group]
        for key in keys:
            if self._engine and not any(key in rows for rows in unwritten):
                self._engine.unload(key)

    def _abandon(self, outage: Unavailable) -> None:
        """Drop all that is not on disk. Nodes reconnect, and report again whatever was lost with it."""
        waiting = [result for results in self._waiters.values() for result in results]
        for group in filter(None, (self._writing, self._pending)):
            waiting += [group.done, *(result for result, _ in group.results)]
        _resolve((result, outage) for result in waiting)
        self._engine, self._outage, self._pending, self._writing = None, outage, None, None
        self._frames = []
        self._alarm.set(None)
        self.links.close_all()
        self._work.set()


def _clock_change(cluster: Cluster) -> list[ClockSet]:
    offset_s = clock_offset_s()
    if abs(step_s := offset_s - cluster.clock_offset_s) <= CLOCK_TOLERANCE_S:
        return []
    log.warning("The time of day has moved by %+.1f s. Schedules follow it; leases and deadlines do not.", step_s)
    return [ClockSet(offset_s)]


def _latest(key: Key, groups: list[_CommitGroup], stored: Stored | None) -> Stored | None:
    row = next((group.outcome.rows[key] for group in reversed(groups) if key in group.outcome.rows), stored)
    return row if isinstance(row, Stored) else None


def _resolve(results: Iterable[tuple[_Result, BerthError | None]]) -> None:
    for result, error in results:
        if not result.done():
            result.set_result(error)
