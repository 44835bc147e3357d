"""Spares: sandboxes that are created ahead of need and run no program yet, so that a wake pays for the restore alone.

Building one slows whatever runs beside it, so pools are refilled in the quiet between their namespace's wakes.
Another's starts do not count, since it can make them last. Only a pool that has run empty is refilled at once, since
wakes that come back to back leave no quiet.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Set
from contextlib import contextmanager
from time import monotonic

from msgspec import Struct

from berth.agent.host import HostError
from berth.agent.runtimes.common.reservations import OVERHEAD_BYTES
from berth.agent.runtimes.gvisor.bundle.spec import SandboxSpec
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.agent.runtimes.gvisor.start.budget import Holding
from berth.model.spec.tasks import Outbound
from berth.system.cancellation import TaskSet

MAX_PER_REVISION = 2
MAX_REVISIONS = 4
"""Beyond this, the namespace that has most loses the one that it used longest ago."""
REFILL_DELAY_S = 0.12
"""After the last start has ended: time for its readiness probe, and for the request that caused it."""

logger = logging.getLogger(__name__)


class _Pool(Struct):
    spec: SandboxSpec
    sandboxes: list[Sandbox] = []
    """The oldest first. The last may still be under construction."""
    refill: asyncio.Task[None] | None = None
    used_at: float = 0
    outbound: Outbound = Outbound()
    """That of its last wake, which the next is likely to share."""
    has_failed: bool = False
    """Since it was last used."""

    @property
    def is_refilling(self) -> bool:
        return bool(self.refill and not self.refill.done() and not self.refill.cancelling())

    @property
    def count(self) -> int:
        return len(self.sandboxes) + self.is_refilling


def _holding_of(pools: Iterable[_Pool]) -> Holding:
    count = sum(pool.count for pool in pools)
    return Holding(count, count * OVERHEAD_BYTES)


class SparePool:
    def __init__(
        self,
        build: Callable[[SandboxSpec, Outbound], Awaitable[Sandbox]],
        discard: Callable[[Sandbox], None],
        admit: Callable[[int], bool],
        is_sheltered: Callable[[str], bool] = lambda _: False,
    ) -> None:
        """`admit` is asked for each spare, with its size. Those of a sheltered namespace are outside the budget."""
        self._build, self._discard, self._admit, self._is_sheltered = build, discard, admit, is_sheltered
        self._pools: dict[str, _Pool] = {}
        """By revision, the least recently used first."""
        self._refills = TaskSet(logger)
        self._starts: Counter[str] = Counter()
        """By namespace, those that are under way or have only just ended."""

    @property
    def in_use(self) -> bool:
        return bool(self._pools)

    @property
    def holding(self) -> Holding:
        return _holding_of(self._pools.values())

    @property
    def budgeted(self) -> Holding:
        return _holding_of(self._budgeted_pools())

    def holds(self, sandbox: Sandbox) -> bool:
        return any(sandbox in pool.sandboxes for pool in self._pools.values())

    def _budgeted_pools(self) -> list[_Pool]:
        return [pool for pool in self._pools.values() if not self._is_sheltered(pool.spec.namespace)]

    def take(self, revision: str, spec: SandboxSpec) -> Sandbox | None:
        pool = self._pools.get(revision)
        return pool.sandboxes.pop(0) if pool and pool.sandboxes and pool.spec == spec else None

    def replenish(self, revision: str, spec: SandboxSpec, outbound: Outbound) -> None:
        """Note that a revision is in use, and soon build the spares that it lacks."""
        if revision in self._pools and self._pools[revision].spec != spec:
            self._drop(revision)
        pool = self._pools[revision] = self._pools.pop(revision, _Pool(spec))
        pool.used_at, pool.has_failed, pool.outbound = monotonic(), False, outbound
        if len(self._pools) > MAX_REVISIONS:
            counts = Counter(each.spec.namespace for each in self._pools.values())
            self._drop(max(self._pools, key=lambda name: counts[self._pools[name].spec.namespace]))
        if not self._starts[spec.namespace]:
            self._begin_refill(pool)

    @contextmanager
    def starting(self, namespace: str) -> Iterator[None]:
        """Put off the namespace's refills until this start, and its first request, are over."""
        self._starts[namespace] += 1
        for pool in self._pools.values():
            if not pool.sandboxes:
                self._begin_refill(pool)
        try:
            yield
        finally:
            asyncio.get_running_loop().call_later(REFILL_DELAY_S, self._start_passed, namespace)

    def note_use(self, revision: str) -> bool:
        """Keep its spares as they are. False if it has lost them."""
        if pool := self._pools.get(revision):
            pool.used_at = monotonic()
        return pool is not None

    def review(self, unused_after_s: float) -> None:
        """Drop the revisions that are no longer in use, and build what there is now room for."""
        for revision in [name for name, pool in self._pools.items() if monotonic() - pool.used_at >= unused_after_s]:
            self._drop(revision)
        self._refill_quiet()

    def shed(self) -> None:
        """Give up one spare, of the revision that was used longest ago among those that have most."""
        pool = max(self._budgeted_pools(), key=lambda each: each.count)
        if pool.refill and pool.is_refilling:
            pool.refill.cancel()
        else:
            self._discard(pool.sandboxes.pop())

    async def retain(self, revisions: Set[str]) -> None:
        for revision in self._pools.keys() - revisions:
            self._drop(revision)
        if cancelled := [refill for refill in self._refills if refill.cancelling()]:
            await asyncio.wait(cancelled)  # Each discards what it had half built.

    def _start_passed(self, namespace: str) -> None:
        self._starts -= Counter([namespace])
        self._refill_quiet()

    def _refill_quiet(self) -> None:
        for pool in self._pools.values():
            if not self._starts[pool.spec.namespace]:
                self._begin_refill(pool)

    def _begin_refill(self, pool: _Pool) -> None:
        if pool.is_refilling or pool.has_failed or pool.count >= MAX_PER_REVISION:
            return
        if self._is_sheltered(pool.spec.namespace) or self._admit(OVERHEAD_BYTES):
            pool.refill = self._refills.start(self._refill(pool))

    async def _refill(self, pool: _Pool) -> None:
        try:
            pool.sandboxes.append(await self._build(pool.spec, pool.outbound))
        except (OSError, HostError) as error:
            pool.has_failed = True
            logger.warning("No spare sandbox could be built, so the next wake will be slower: %s", error)
        else:
            pool.refill = None
            self._begin_refill(pool)

    def _drop(self, revision: str) -> None:
        pool = self._pools.pop(revision)
        if pool.refill:
            pool.refill.cancel()
        for sandbox in pool.sandboxes:
            self._discard(sandbox)
