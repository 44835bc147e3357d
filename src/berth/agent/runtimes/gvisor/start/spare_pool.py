"""Spares: sandboxes that are created ahead of need and run no program yet, so that a wake pays for the restore alone.

Building one slows whatever runs beside it, so pools are refilled in the quiet between wakes. Only a pool that has
run empty is refilled at once, since wakes that come back to back leave no quiet.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Set
from contextlib import contextmanager

from msgspec import Struct

from berth.agent.host import HostError
from berth.agent.runtimes.gvisor.bundle.spec import SandboxSpec
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.system.cancellation import TaskSet

MAX_PER_REVISION = 2
MAX_REVISIONS = 4
REFILL_DELAY_S = 0.12
"""After the last start has ended: time for its readiness probe, and for the request that caused it."""

logger = logging.getLogger(__name__)


class _Pool(Struct):
    spec: SandboxSpec
    sandboxes: list[Sandbox] = []
    """The oldest first. The last may still be under construction."""
    refill: asyncio.Task[None] | None = None


class SparePool:
    def __init__(self, build: Callable[[SandboxSpec], Awaitable[Sandbox]], discard: Callable[[Sandbox], None]) -> None:
        self._build, self._discard = build, discard
        self._pools: dict[str, _Pool] = {}
        """By revision, the least recently used first."""
        self._refills = TaskSet(logger)
        self._starts = 0
        self._refill_timer: asyncio.TimerHandle | None = None

    def take(self, revision: str, spec: SandboxSpec) -> Sandbox | None:
        pool = self._pools.get(revision)
        return pool.sandboxes.pop(0) if pool and pool.sandboxes and pool.spec == spec else None

    def replenish(self, revision: str, spec: SandboxSpec) -> None:
        """Note that a revision is in use, and soon build the spares that it lacks."""
        if revision in self._pools and self._pools[revision].spec != spec:
            self._drop(revision)
        pool = self._pools[revision] = self._pools.pop(revision, _Pool(spec))
        if len(self._pools) > MAX_REVISIONS:
            self._drop(next(iter(self._pools)))
        if not (self._starts or self._refill_timer):
            self._begin_refill(pool)

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Put off refills until this start, and its first request, are over."""
        if self._refill_timer:
            self._refill_timer.cancel()
        self._starts, self._refill_timer = self._starts + 1, None
        for pool in self._pools.values():
            if not pool.sandboxes:
                self._begin_refill(pool)
        try:
            yield
        finally:
            self._starts -= 1
            if not self._starts:
                self._refill_timer = asyncio.get_running_loop().call_later(REFILL_DELAY_S, self._refill_all)

    async def retain(self, revisions: Set[str]) -> None:
        for revision in self._pools.keys() - revisions:
            self._drop(revision)
        if cancelled := [refill for refill in self._refills if refill.cancelling()]:
            await asyncio.wait(cancelled)  # Each discards what it had half built.

    def _refill_all(self) -> None:
        self._refill_timer = None
        for pool in self._pools.values():
            self._begin_refill(pool)

    def _begin_refill(self, pool: _Pool) -> None:
        if not pool.refill or pool.refill.done():
            pool.refill = self._refills.start(self._refill(pool))

    async def _refill(self, pool: _Pool) -> None:
        try:
            while len(pool.sandboxes) < MAX_PER_REVISION:
                pool.sandboxes.append(await self._build(pool.spec))
        except (OSError, HostError) as error:
            logger.warning("No spare sandbox could be built, so the next wake will be slower: %s", error)

    def _drop(self, revision: str) -> None:
        pool = self._pools.pop(revision)
        if pool.refill:
            pool.refill.cancel()
        for sandbox in pool.sandboxes:
            self._discard(sandbox)
