"""Warm instances: sandboxes whose program has already started, each kept for one new actor of its revision.

They are started at a low CPU weight, and frozen once they are ready. An instance has no name yet. So a program that
reads its name or its token while it starts would have read the wrong one: that instance is thrown away, and its
revision gets no more.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Set
from contextlib import suppress
from functools import partial
from time import monotonic

from msgspec import Struct
from msgspec.structs import replace

from berth.agent.host import HostError
from berth.agent.linux.groups import finish_freezing
from berth.agent.linux.inotify import ReadWatcher, Watch
from berth.agent.monitoring import probes
from berth.agent.runtimes.gvisor.bundle.spec import SandboxSpec
from berth.agent.runtimes.gvisor.bundle.writer import identity_files, write_identity
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.agent.runtimes.gvisor.sandbox.sandboxes import Sandboxes
from berth.agent.runtimes.gvisor.start.budget import Holding, memory_of
from berth.agent.runtimes.gvisor.start.pool_size import PoolSize
from berth.agent.runtimes.gvisor.start.spare_pool import REFILL_DELAY_S
from berth.model.attempts import Attachment, Launch, current_mark
from berth.model.destinations import permitted
from berth.system.cancellation import TaskSet, race, uninterrupted

MAX_FAILURES = 3
RETRY_AFTER_S = 60.0
"""After so many warm-ups in a row have failed, the next is for a new actor that comes at least this much later."""

logger = logging.getLogger(__name__)


class _Instance(Struct, eq=False):
    sandbox: Sandbox
    identity: Watch
    """On the files from which it will learn which actor it is."""
    warming: asyncio.Task[None] | None = None
    """None once it is ready."""


class _Revision(Struct, eq=False):
    launch: Launch
    """That of its latest new actor, but for `warm_outbound`. Every instance is started with it."""
    spec: SandboxSpec
    size: PoolSize
    used_at: float
    instance_bytes: int
    instances: list[_Instance] = []
    """Those that have been started, the oldest first."""
    starting: list[asyncio.Task[None]] = []
    """The refills that have yet to add theirs."""
    failures: int = 0
    """In a row."""
    failed_at: float = 0
    reads_identity: bool = False

    @property
    def count(self) -> int:
        return len(self.instances) + len(self.starting)

    @property
    def ready(self) -> int:
        return sum(not each.warming for each in self.instances)

    @property
    def wants_another(self) -> bool:
        """A pool that keeps up with its actors is refilled one at a time, and so is one that has just failed."""
        if self.reads_identity or self.failures >= MAX_FAILURES or self.count >= self.size.target:
            return False
        return self.count == self.ready or (self.size.extra > 0 and not self.failures)

    def serves(self, launch: Launch, spec: SandboxSpec) -> bool:
        if self.launch.task.outbound != launch.task.outbound and not launch.task.runs_only_commands:
            return False
        return (self.spec, self.launch.restore, _disks_of(self.launch)) == (spec, launch.restore, _disks_of(launch))

    def is_cut_off(self, retained: Set[str]) -> bool:
        """Its namespace has lost some of its rule since its latest actor came."""
        rule = self.launch.task.outbound
        return permitted(rule, self.launch.workload.namespace, retained) != rule

    @property
    def name(self) -> str:
        return f"the program of {self.launch.workload}"


def _disks_of(launch: Launch) -> list[Attachment]:
    """What its blank disks are like."""
    return [replace(each, disk="", required=False) for each in launch.volumes]


class WarmPool:
    def __init__(
        self,
        sandboxes: Sandboxes,
        start: Callable[[Sandbox, Launch], Awaitable[None]],
        admit: Callable[[int, bool], bool],
        first_guess_bytes: Callable[[Launch], int],
        at_once: int,
    ) -> None:
        """`admit` is asked for each instance, with its size and whether it is beyond its revision's `warm`."""
        self._sandboxes, self._start, self._admit = sandboxes, start, admit
        self._first_guess_bytes, self._at_once = first_guess_bytes, at_once
        self._reads = ReadWatcher()
        self._revisions: dict[str, _Revision] = {}
        self._retired: Set[str] = frozenset()
        self._refills = TaskSet(logger)
        self._refill_timer: asyncio.TimerHandle | None = None
        self.hits = self.misses = 0

    @property
    def in_use(self) -> bool:
        return bool(self._revisions)

    @property
    def ready(self) -> int:
        return sum(each.ready for each in self._revisions.values())

    @property
    def snapshots(self) -> set[str]:
        return {each.launch.restore.id for each in self._revisions.values() if each.launch.restore}

    @property
    def holding(self) -> Holding:
        return self._holding(lambda revision: revision.count)

    @property
    def within_floors(self) -> Holding:
        """What it would hold if no revision had grown."""
        return self._holding(lambda revision: min(revision.count, revision.size.floor))

    def _holding(self, count: Callable[[_Revision], int]) -> Holding:
        revisions = self._revisions.values()
        return Holding(sum(map(count, revisions)), sum(count(each) * each.instance_bytes for each in revisions))

    # Taking.

    async def take(self, launch: Launch, spec: SandboxSpec) -> Sandbox | None:
        """An instance that has been given this launch's outbound filter, and then its identity. It may be frozen."""
        if not (launch.routed and (revision := self._note_use(launch, spec))):
            return None
        revision.size.note_arrival(revision.ready, revision.used_at)
        if revision.failures >= MAX_FAILURES and revision.used_at - revision.failed_at > RETRY_AFTER_S:
            revision.failures -= 1
        while revision.instances:
            instance, taken = min(revision.instances, key=lambda each: each.warming is not None), False
            revision.instances.remove(instance)
            try:
                if instance.warming and instance.warming.cancel():
                    await asyncio.wait([instance.warming])
                instance.sandbox.egress.want(launch.task.outbound)
                await instance.sandbox.egress.apply_filter()
                write_identity(instance.sandbox.folder, launch)
                if taken := not self._reads.was_read(instance.identity) and bool(instance.sandbox.kernel.pid):
                    self.hits += 1
                    return instance.sandbox
            finally:
                if not taken:
                    self._discard_instance(instance)
        self.misses += 1
        return None

    def replenish(self, launch: Launch, spec: SandboxSpec) -> None:
        """Note that a revision is in use, and soon start the instances that it lacks."""
        if self._note_use(launch, spec) and not self._refill_timer:
            # The actor that took the last one has a request to answer.
            self._refill_timer = asyncio.get_running_loop().call_later(REFILL_DELAY_S, self._delay_ended)

    def _note_use(self, launch: Launch, spec: SandboxSpec) -> _Revision | None:
        if not (launch.actor and launch.actor.warm) or (name := launch.actor.revision) in self._retired:
            return None
        floor = launch.actor.warm
        if (rule := launch.actor.warm_outbound) is not None:
            launch = launch.with_outbound(rule)
        if (old := self._revisions.get(name)) and not old.serves(launch, spec):
            self._drop(name)
        now = monotonic()
        if name not in self._revisions:
            size = PoolSize(floor, now)
            self._revisions[name] = _Revision(launch, spec, size, now, self._first_guess_bytes(launch))
        revision = self._revisions[name]
        revision.launch, revision.used_at = launch, now
        return revision

    # Giving up.

    def review(self, unused_after_s: float) -> None:
        """Drop what has died or is no longer needed, and start what there is now room for."""
        now = monotonic()
        for name, revision in list(self._revisions.items()):
            if now - revision.used_at >= unused_after_s:
                self._drop(name)
                continue
            for instance in list(revision.instances):
                if instance.warming:
                    with suppress(OSError):
                        revision.instance_bytes = max(revision.instance_bytes, memory_of(instance.sandbox))
                elif not instance.sandbox.kernel.pid:
                    self._remove(revision, instance)
                else:
                    with suppress(OSError):
                        finish_freezing(instance.sandbox.cgroup)
            revision.size.review(now)
            while revision.count > revision.size.target:
                self._shed_from(revision)
        if not self._revisions:
            self._reads.close()
        elif not self._refill_timer:
            self._begin_refills()

    def shed(self) -> bool:
        """Give up one instance, of the revision that has most to spare. False if there is none."""
        holders = [each for each in self._revisions.values() if each.count]
        if holders:
            self._shed_from(max(holders, key=lambda each: (each.count > each.size.floor, each.count, -each.used_at)))
        return bool(holders)

    async def retain(self, wanted: Set[str]) -> None:
        """A revision that is kept only for the sake of its actors gets no new ones."""
        self._retired = {each for each in wanted if current_mark(each) not in wanted}
        for name, revision in list(self._revisions.items()):
            if current_mark(name) not in wanted or revision.is_cut_off(wanted):
                self._drop(name)
        if ending := [each for each in self._refills if each.cancelling() or not self._revisions]:
            await asyncio.wait(ending)
        if not self._revisions:
            self._reads.close()

    def _drop(self, name: str) -> None:
        revision = self._revisions.pop(name)
        while revision.count:
            self._shed_from(revision)

    def _shed_from(self, revision: _Revision) -> None:
        if revision.starting:
            revision.starting.pop().cancel()
        else:
            self._remove(revision, revision.instances[-1])

    def _remove(self, revision: _Revision, instance: _Instance) -> None:
        revision.instances.remove(instance)
        self._discard_instance(instance)

    def _discard_instance(self, instance: _Instance) -> None:
        if instance.warming:
            instance.warming.cancel()
        self._sandboxes.discard(instance.sandbox, after=instance.warming)  # Its probe writes in the folder.

    # Refilling.

    def _delay_ended(self) -> None:
        self._refill_timer = None
        self._begin_refills()

    def _begin_refills(self) -> None:
        while len(self._refills) < self._at_once and (revision := self._most_depleted()):
            revision.starting.append(refill := self._refills.start(self._add_to(revision)))
            refill.add_done_callback(partial(self._refill_ended, revision))

    def _most_depleted(self) -> _Revision | None:
        lacking = (each for each in self._revisions.values() if each.wants_another)
        in_turn = sorted(lacking, key=lambda each: (each.count >= each.size.floor, each.count))
        return next((each for each in in_turn if self._admit(each.instance_bytes, each.count >= each.size.floor)), None)

    def _refill_ended(self, revision: _Revision, refill: asyncio.Task[None]) -> None:
        if refill in revision.starting:
            revision.starting.remove(refill)
        if not refill.cancelled() and (error := refill.exception()):
            self._note_failure(revision, error)  # A fault of Berth's own is not repeated without end.
        self._begin_refills()

    async def _add_to(self, revision: _Revision) -> None:
        try:
            async with asyncio.timeout(revision.launch.start_timeout_s):
                instance = await self._started(revision)
        except (HostError, OSError) as error:
            self._note_failure(revision, error)
            return
        revision.instances.append(instance)
        instance.warming = warming = asyncio.create_task(self._warm_up(revision, instance))
        revision.starting = [each for each in revision.starting if each is not asyncio.current_task()]
        await uninterrupted(asyncio.wait([warming]))
        if not warming.cancelled():
            warming.result()

    async def _started(self, revision: _Revision) -> _Instance:
        sandbox = await self._sandboxes.build_unclaimed(revision.spec)
        try:
            instance = _Instance(sandbox, self._reads.watch(identity_files(sandbox.folder)))
            await self._start(sandbox, revision.launch)
        except BaseException:
            self._sandboxes.discard(sandbox)
            raise
        return instance

    async def _warm_up(self, revision: _Revision, instance: _Instance) -> None:
        """Cancelled if the instance is taken or dropped first."""
        sandbox, is_good = instance.sandbox, False
        target = probes.Target(revision.launch, sandbox.network.address, partial(sandbox.probe, revision.spec.secrets))
        try:
            async with asyncio.timeout(revision.launch.start_timeout_s):
                await race(target.await_ready(), sandbox.kernel.died())
            if sandbox.guest and revision.launch.task.passive:
                await sandbox.guest.warm_up()
            if not sandbox.kernel.pid:
                raise HostError("It exited.")
            sandbox.freeze()
            revision.failures, revision.instance_bytes, is_good = 0, memory_of(sandbox), True
        except (HostError, OSError) as error:
            self._note_failure(revision, error)
        instance.warming = None
        if self._reads.was_read(instance.identity):
            revision.reads_identity, is_good = True, False
            logger.warning("No warm instances are kept, since %s reads its name or token as it starts.", revision.name)
        if not is_good and instance in revision.instances:
            self._remove(revision, instance)

    def _note_failure(self, revision: _Revision, error: BaseException) -> None:
        revision.failures, revision.failed_at = min(revision.failures + 1, MAX_FAILURES), monotonic()
        logger.warning("A warm instance of %s failed: %s", revision.name, str(error) or "it was not ready in time.")
