"""The warm pool and the spares together: kept within their budget, and emptied when they are not used.

What gives way first is what a pool has grown by, then its other instances, and last the spares, which are small and
serve every wake. They do not give way to what another namespace has overrun, or any tenant could slow every wake.
"""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Mapping, Set
from contextlib import suppress
from functools import partial
from time import monotonic

from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.agent.runtimes.gvisor.sandbox.sandboxes import Sandboxes
from berth.agent.runtimes.gvisor.start.budget import Budget, Holding
from berth.agent.runtimes.gvisor.start.spare_pool import SparePool
from berth.agent.runtimes.gvisor.start.warm_pool import WarmPool
from berth.model.attempts import Launch
from berth.model.link.metrics import PoolUsage
from berth.model.quantities import Amounts
from berth.system.cancellation import TaskSet, in_thread

UNUSED_AFTER_S = 600.0
REVIEW_EVERY_S = 1.0
MAX_MEASURING_SHARE = 0.02
MAX_REVIEW_PAUSE_S = 5.0
MAX_STARTS_AT_ONCE = 8

logger = logging.getLogger(__name__)


class Pools:
    def __init__(
        self, sandboxes: Sandboxes, attempts: Mapping[str, Sandbox], start: Callable[[Sandbox, Launch], Awaitable[None]]
    ) -> None:
        self._sandboxes, self._attempts, self._budget = sandboxes, attempts, Budget(attempts)
        at_once = min(len(os.sched_getaffinity(0)) + 1, MAX_STARTS_AT_ONCE)
        self.warm = WarmPool(sandboxes, start, self._admit, self._budget.first_guess_bytes, at_once)
        self.spares = SparePool(
            sandboxes.build_spare, sandboxes.discard, partial(self._admit, is_extra=False), self._budget.shelters
        )
        self._reviews = TaskSet(logger)

    def offer(self, capacity: Amounts, launches: Mapping[str, Launch]) -> None:
        self._budget.offered, self._budget.launches = capacity, launches

    def usage(self) -> PoolUsage:
        return PoolUsage(
            instances=self.warm.ready,
            spares=self.spares.holding.sandboxes,
            memory_bytes=self.warm.holding.plus(self.spares.holding).memory_bytes,
            hits=self.warm.hits,
            misses=self.warm.misses,
        )

    def snapshots(self) -> set[str]:
        return self.warm.snapshots

    def make_room(self) -> None:
        if not self._holding.sandboxes:
            return
        room = self._budget.room()
        while not self._holding.fits_in(room):
            if not self.warm.shed():
                self.spares.shed()

    def vacate(self, namespace: str) -> int:
        self._budget.vacate(namespace)
        self.make_room()
        owned = set(self._attempts.values())
        return sum(
            each.cgroup.held_bytes() for each in self._sandboxes if not (each in owned or self.spares.holds(each))
        )

    def keep_reviewed(self) -> None:
        """For as long as either has a revision in use. An idle node does nothing for them."""
        if (self.warm.in_use or self.spares.in_use) and all(each.done() or each.cancelling() for each in self._reviews):
            self._reviews.start(self._review())

    async def retain(self, wanted: Set[str]) -> None:
        await self.warm.retain(wanted)
        await self.spares.retain(wanted)
        if not (self.warm.in_use or self.spares.in_use):
            await self._reviews.close()

    @property
    def _holding(self) -> Holding:
        return self.warm.holding.plus(self.spares.budgeted)

    def _admit(self, memory_bytes: int, is_extra: bool) -> bool:
        """Whether one more sandbox may be made. One template's growth gives way to another's `warm`, and to spares."""
        room, added = self._budget.room(), Holding(1, memory_bytes)
        if not (is_extra or self.warm.within_floors.plus(self.spares.budgeted).plus(added).fits_in(room)):
            return False
        while not self._holding.plus(added).fits_in(room):
            if is_extra or not self.warm.shed():
                return False
        return True

    async def _review(self) -> None:
        took_s = 0.0
        while self.warm.in_use or self.spares.in_use:
            await asyncio.sleep(min(max(REVIEW_EVERY_S, took_s / MAX_MEASURING_SHARE), MAX_REVIEW_PAUSE_S))
            began = monotonic()
            with suppress(OSError):  # A sandbox went as it was read. The last figures serve until the next turn.
                await in_thread(partial(self._budget.measure, dict(self._attempts), self._holding.memory_bytes))
            took_s = monotonic() - began
            self._budget.review()
            self.warm.review(UNUSED_AFTER_S)
            self.spares.review(UNUSED_AFTER_S)
            self.make_room()
