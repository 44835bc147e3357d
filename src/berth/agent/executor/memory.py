"""Keeps the sum of a node's tasks within the memory that it offers, and within what its host has left.

Only a task that holds more than it has reserved ever gives way, and by the step that loses least:

1. Warm instances go, and its namespace's spares.
2. A frozen actor is suspended. That begins as soon as others could claim what it holds.
3. In the namespace that has overrun most, the task that has overrun most loses its largest command.
4. If it has none, or that is not enough, it is killed.

The cgroup of all tasks is the backstop, for what outruns the agent and for while it is down. The page cache counts
there, since the kernel drops it when it must, and does not count here.
"""

import asyncio
import logging
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from berth.agent.executor.launches import Launches
from berth.agent.executor.monitors import Monitors
from berth.agent.host import HostError
from berth.agent.linux.groups import poll_until
from berth.agent.machine.events import MemoryWanted, Tell
from berth.agent.runtimes.common import reservations
from berth.model.attempts import Launch
from berth.model.timeouts import stretched
from berth.system.logs import about

log = logging.getLogger(__name__)

MIN_PAUSE_S, MAX_PAUSE_S = 0.01, 1.0
MAX_BYTES_PER_S = 4 << 30
"""It looks as often as the fastest program could use up what is left."""
MAX_MEASURING_SHARE = 0.1
REVIEW_EVERY_S = 1.0
HOST_RESERVE_BYTES = 256 << 20
"""Of the host's memory and swap. Below this, Linux is about to choose for itself."""
GIVE_WAY_S = stretched(2.0)
"""For a guest to kill a command, and for its memory to come back."""
SUSPEND_S = stretched(30.0)


class Overrun(NamedTuple):
    launch: Launch
    used_bytes: int
    excess_bytes: int


def worst_of(overruns: list[Overrun]) -> Overrun:
    """Many small ones are no way for a namespace to hide behind another's single task."""
    sums: Counter[str] = Counter()
    for each in overruns:
        sums[each.launch.workload.namespace] += each.excess_bytes
    return max(overruns, key=lambda each: (sums[each.launch.workload.namespace], each.excess_bytes))


def host_room_bytes() -> int:
    found = re.findall(rb"^(?:MemAvailable|SwapFree): +([0-9]+) kB", Path("/proc/meminfo").read_bytes(), re.MULTILINE)
    return (sum(map(int, found)) << 10) - HOST_RESERVE_BYTES


class MemoryMonitor:
    def __init__(self, launches: Launches, monitors: Monitors, is_frozen: Callable[[str], bool], tell: Tell) -> None:
        self._launches, self._monitors, self._is_frozen, self._tell = launches, monitors, is_frozen, tell
        self._tree = launches.cgroups
        self._offered_bytes = 0
        """Known once it runs."""
        self._guaranteed_bytes = 0
        self._elastic: dict[str, Launch] = {}
        """Those that may overrun."""
        self._has_elastic = asyncio.Event()
        self._leaving: dict[str, float] = {}
        """Those that are being suspended or killed, and until when their memory counts as on its way back."""
        self._reviewed_at = 0.0

    def add(self, launch: Launch) -> None:
        self._count(launch, 1)
        if reservations.may_overrun(launch.task):
            self._elastic[launch.attempt] = launch
            self._has_elastic.set()

    def remove(self, launch: Launch) -> None:
        self._count(launch, -1)
        self._elastic.pop(launch.attempt, None)
        self._leaving.pop(launch.attempt, None)
        if not self._elastic:
            self._has_elastic.clear()

    def _count(self, launch: Launch, sign: int) -> None:
        self._guaranteed_bytes += sign * reservations.guaranteed_bytes(launch.task)
        self._set_backstop()

    def _set_backstop(self) -> None:
        """The scheduler does not count gVisor's own memory, so on a full node that comes on top."""
        if self._tree and self._offered_bytes:
            self._tree.limit_memory(max(self._offered_bytes, self._guaranteed_bytes + self._headroom_bytes))

    @property
    def _headroom_bytes(self) -> int:
        return reservations.headroom_bytes(self._offered_bytes)

    async def run(self) -> None:
        """To be called once the tasks of an earlier agent have been added."""
        if not (self._tree and self._tree.offered_bytes and "memory" in self._tree.all_tasks.paths):
            return
        self._offered_bytes = self._tree.offered_bytes
        self._set_backstop()
        while await self._has_elastic.wait():
            began, room_bytes = monotonic(), 0
            with suppress(OSError):  # A task went as it was read.
                room_bytes = await self._look(self._tree.all_tasks.held_bytes())
            rest_s = (monotonic() - began) / MAX_MEASURING_SHARE if room_bytes else 0
            await asyncio.sleep(min(max(room_bytes / MAX_BYTES_PER_S, rest_s, MIN_PAUSE_S), MAX_PAUSE_S))

    async def _look(self, used_bytes: int) -> int:
        """Returns the room that is left, and 0 if it has had to act."""
        on_node, on_host = self._offered_bytes - self._headroom_bytes - used_bytes, host_room_bytes()
        if (room_bytes := min(on_node, on_host)) >= 0:
            if room_bytes < self._guaranteed_bytes and monotonic() >= self._reviewed_at + REVIEW_EVERY_S:
                self._reviewed_at, overruns = monotonic(), self._overruns()
                if self._guaranteed_bytes + sum(each.excess_bytes for each in overruns) > self._offered_bytes:
                    self._suspend_frozen(overruns)
            return room_bytes
        # What is short on the host may be another program's doing, which a small task's death would not mend.
        overruns = [each for each in self._overruns() if on_node < 0 or each.excess_bytes > HOST_RESERVE_BYTES]
        if not overruns:
            return room_bytes
        pools = self._launches.pools
        returning_bytes = pools.vacate(worst_of(overruns).launch.workload.namespace) if pools else 0
        self._suspend_frozen(overruns)
        staying = [each for each in overruns if monotonic() >= self._leaving.get(each.launch.attempt, 0)]
        returning_bytes += sum(each.used_bytes for each in overruns if each not in staying)
        if staying and room_bytes + returning_bytes < 0:
            await self._give_way(worst_of(staying))
            return 0
        return room_bytes

    def _overruns(self) -> list[Overrun]:
        measured = ((launch, self._held_by(launch)) for launch in self._elastic.values())
        overruns = (Overrun(it, used, used - reservations.guaranteed_bytes(it.task)) for it, used in measured)
        return [each for each in overruns if each.excess_bytes > 0]

    def _held_by(self, launch: Launch) -> int:
        cgroup = self._launches.cgroup_of(launch)
        return cgroup.held_bytes() if cgroup else 0

    def _suspend_frozen(self, overruns: list[Overrun]) -> None:
        for attempt in (each.launch.attempt for each in overruns):
            # One that was not suspended in its time is like any other for as long again.
            if self._is_frozen(attempt) and monotonic() >= self._leaving.get(attempt, -SUSPEND_S) + SUSPEND_S:
                self._leaving[attempt] = monotonic() + SUSPEND_S
                self._tell(MemoryWanted(attempt))

    async def _give_way(self, overrun: Overrun) -> None:
        launch, attempt = overrun.launch, overrun.launch.attempt
        if await self._loses_a_command(overrun):
            what = "its largest command has been killed"
        elif self._monitors.evict(attempt):
            what, self._leaving[attempt] = "has been killed", monotonic() + GIVE_WAY_S
        else:
            return  # It is still starting, or already gone.
        words = "The node is short of memory. %s held %d MiB more than it reserves, and %s."
        log.warning(words, launch.workload, overrun.excess_bytes >> 20, what, extra=about(attempt=attempt))

    async def _loses_a_command(self, overrun: Overrun) -> bool:
        """The guest is the tenant's to tamper with, so only the memory that comes back counts."""
        launch, wanted_bytes = overrun.launch, min(overrun.excess_bytes, self._headroom_bytes) // 2
        if not launch.actor or self._is_frozen(launch.attempt):
            return False
        with suppress(HostError, OSError):
            async with asyncio.timeout(GIVE_WAY_S):
                if await self._launches.runtime_of(launch).kill_largest_command(launch.attempt, wanted_bytes):
                    return await poll_until(
                        lambda: self._held_by(launch) < overrun.used_bytes - wanted_bytes, GIVE_WAY_S
                    )
        return False
