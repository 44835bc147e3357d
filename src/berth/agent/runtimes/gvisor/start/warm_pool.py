"""Warm instances: sandboxes whose program has already started, each kept for one new actor of its revision.

They are started one at a time, at a low CPU weight, and frozen once they are ready. An instance has no name yet. So
a program that reads its name or its token while it starts would have read the wrong one: that instance is thrown
away, and its revision gets no more.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Set
from functools import partial

from msgspec import Struct

from berth.agent.host import HostError
from berth.agent.linux.inotify import ReadWatcher, Watch
from berth.agent.monitoring import probes
from berth.agent.runtimes.gvisor.bundle.spec import SandboxSpec
from berth.agent.runtimes.gvisor.bundle.writer import identity_files, write_identity
from berth.agent.runtimes.gvisor.sandbox.resources import OVERHEAD_BYTES
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.agent.runtimes.gvisor.sandbox.sandboxes import Sandboxes
from berth.agent.runtimes.gvisor.start.spare_pool import REFILL_DELAY_S
from berth.model.attempts import Launch
from berth.system.cancellation import race, uninterrupted

UNUSED_AFTER_S = 600.0
"""A revision that has had no new actor on this node for so long is not in use here."""
MEMORY_SHARE = 0.1
"""Of the node's memory, how much all warm instances together may take."""
MAX_FAILURES = 3
"""After so many warm-ups in a row have failed, a revision gets no more for as long as it stays in use."""

logger = logging.getLogger(__name__)


class _Instance(Struct):
    sandbox: Sandbox
    identity: Watch
    """On the files from which it will learn which actor it is."""
    warming: asyncio.Task[None] | None = None


class _Revision(Struct):
    launch: Launch
    """That of its latest new actor. Every instance is started with it."""
    spec: SandboxSpec
    expiry: asyncio.TimerHandle
    instances: list[_Instance] = []
    """The oldest first. The last may not be ready yet."""
    instance_bytes: int = OVERHEAD_BYTES
    failures: int = 0
    """In a row."""

    @property
    def lacks_one(self) -> bool:
        assert self.launch.actor
        return self.failures < MAX_FAILURES and len(self.instances) < self.launch.actor.warm

    @property
    def name(self) -> str:
        return f"the program of {self.launch.workload}"

    def suits(self, launch: Launch, spec: SandboxSpec) -> bool:
        return (self.spec, self.launch.restore) == (spec, launch.restore)


class WarmPool:
    def __init__(
        self, node_memory_bytes: int, sandboxes: Sandboxes, start: Callable[[Sandbox, Launch], Awaitable[None]]
    ) -> None:
        self._budget_bytes = node_memory_bytes * MEMORY_SHARE
        self._sandboxes, self._start = sandboxes, start
        self._reads = ReadWatcher()
        self._revisions: dict[str, _Revision] = {}
        self._refill: asyncio.Task[None] | None = None
        self._refilling: _Revision | None = None

    async def take(self, launch: Launch, spec: SandboxSpec) -> Sandbox | None:
        """An instance that has been given this launch's identity. It may be frozen."""
        revision = self._revisions.get(launch.actor.revision) if launch.actor and launch.actor.warm else None
        while revision and revision.instances and revision.suits(launch, spec):
            instance, taken = revision.instances.pop(0), False
            try:
                if instance.warming and instance.warming.cancel():
                    await asyncio.wait([instance.warming])
                write_identity(instance.sandbox.folder, launch)
                if taken := not self._reads.was_read(instance.identity) and bool(instance.sandbox.kernel.pid):
                    return instance.sandbox
            finally:
                if not taken:
                    self._discard_instance(instance)
        return None

    def replenish(self, launch: Launch, spec: SandboxSpec) -> None:
        """Note that a revision is in use, and soon start the instances that it lacks."""
        if not (launch.actor and launch.actor.warm):
            return
        name = launch.actor.revision
        if name in self._revisions and not self._revisions[name].suits(launch, spec):
            self._drop(name)
        expiry = asyncio.get_running_loop().call_later(UNUSED_AFTER_S, self._drop, name)
        if revision := self._revisions.get(name):
            revision.expiry.cancel()
            revision.launch, revision.expiry = launch, expiry
        else:
            self._revisions[name] = _Revision(launch, spec, expiry)
        self._begin_refill()

    async def retain(self, revisions: Set[str]) -> None:
        for name in self._revisions.keys() - revisions:
            self._drop(name)
        if self._refill and self._refill.cancelling():
            await asyncio.wait([self._refill])
        if not self._revisions:
            self._reads.close()

    def _begin_refill(self) -> None:
        if not self._refill and (revision := self._most_depleted()):
            self._refilling, self._refill = revision, asyncio.create_task(self._add_to(revision))
            self._refill.add_done_callback(self._refill_ended)

    def _refill_ended(self, refill: asyncio.Task[None]) -> None:
        self._refill = self._refilling = None
        if not refill.cancelled():
            refill.result()  # A fault of Berth's own is logged, and not repeated without end.
        self._begin_refill()

    def _most_depleted(self) -> _Revision | None:
        room_bytes = self._room_bytes()
        lacking = (each for each in self._revisions.values() if each.lacks_one and each.instance_bytes <= room_bytes)
        return min(lacking, key=lambda each: len(each.instances), default=None)

    def _room_bytes(self) -> float:
        return self._budget_bytes - sum(len(each.instances) * each.instance_bytes for each in self._revisions.values())

    async def _add_to(self, revision: _Revision) -> None:
        await asyncio.sleep(REFILL_DELAY_S)  # The actor that took the last one has a request to answer.
        try:
            async with asyncio.timeout(revision.launch.start_timeout_s):
                instance = await self._started(revision)
        except (HostError, OSError) as error:
            self._note_failure(revision, error)
            return
        revision.instances.append(instance)
        instance.warming = asyncio.create_task(self._warm_up(revision, instance))
        await uninterrupted(asyncio.wait([instance.warming]))  # If it is dropped, its probe must first be killed.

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
        """Cancelled if the instance is taken first."""
        sandbox = instance.sandbox
        target = probes.Target(revision.launch, sandbox.network.address, partial(sandbox.probe, revision.spec.secrets))
        try:
            async with asyncio.timeout(revision.launch.start_timeout_s):
                await race(target.await_ready(), sandbox.kernel.died())
            if not sandbox.kernel.pid:
                raise HostError("It exited.")
            sandbox.freeze()
        except (HostError, OSError) as error:
            self._note_failure(revision, error)
        else:
            revision.failures = 0
            revision.instance_bytes = OVERHEAD_BYTES + (sandbox.cgroup.shared_memory_bytes() or 0)
        if self._reads.was_read(instance.identity):
            revision.failures = MAX_FAILURES
            logger.warning("No warm instances are kept, since %s reads its name or token as it starts.", revision.name)
        if revision.failures or self._room_bytes() < 0:
            revision.instances.remove(instance)
            self._sandboxes.discard(instance.sandbox)

    def _note_failure(self, revision: _Revision, error: Exception) -> None:
        revision.failures += 1
        logger.warning("A warm instance of %s failed: %s", revision.name, str(error) or "it was not ready in time.")

    def _drop(self, name: str) -> None:
        revision = self._revisions.pop(name)
        revision.expiry.cancel()
        if self._refill and self._refilling is revision:
            self._refill.cancel()
        for instance in revision.instances:
            self._discard_instance(instance)
        revision.instances = []

    def _discard_instance(self, instance: _Instance) -> None:
        if instance.warming and instance.warming.cancel():  # Until its probe is killed, that writes in the folder.
            instance.warming.add_done_callback(lambda _: self._sandboxes.discard(instance.sandbox))
        else:
            self._sandboxes.discard(instance.sandbox)
