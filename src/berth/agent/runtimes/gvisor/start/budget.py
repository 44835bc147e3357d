"""How much of its node the warm instances and spares may hold: only what the node offers and no work has.

The server places work without regard to them, so none ever waits for one. They give way as it starts.
"""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from berth.agent.fingerprint.capacity import host_capacity, physical_memory_bytes
from berth.agent.runtimes.common.reservations import OVERHEAD_BYTES, memory_request
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.model.attempts import Launch
from berth.model.quantities import MEMORY, TASKS, Amounts
from berth.model.runtimes import RuntimeName

MAX_SHARE = 0.5
"""Of the memory that the node offers."""
HOST_SHARE_LEFT = 0.1
"""Of the host's memory. Work that has no `resources`, and programs that are not Berth's, are counted only by this."""
VACATED_S = 10.0
SHELTERED_BYTES = 256 << 20
"""About what all the spares that a node can have really hold."""


class Holding(NamedTuple):
    sandboxes: int
    memory_bytes: int

    def plus(self, other: "Holding") -> "Holding":
        return Holding(self.sandboxes + other.sandboxes, self.memory_bytes + other.memory_bytes)

    def fits_in(self, room: "Holding") -> bool:
        return self.sandboxes <= room.sandboxes and self.memory_bytes <= room.memory_bytes


class Budget:
    def __init__(self, attempts: Mapping[str, Sandbox]) -> None:
        self._attempts = attempts
        self.offered: Amounts = host_capacity()
        self.launches: Mapping[str, Launch] = {}
        """All the node's, of every runtime."""
        self._vacated_for, self._vacated_until = "", 0.0
        self._greediest, self._has_unclaimed_room = "", False
        self._measured: dict[str, int] = {}
        self._host_room_bytes = physical_memory_bytes()

    def room(self) -> Holding:
        """For the pools in all."""
        if monotonic() < self._vacated_until:
            return Holding(0, 0)
        # A launch that has no sandbox yet may be about to take an instance, which must not be shed for its sake.
        work = [
            each
            for each in self.launches.values()
            if each.runtime is not RuntimeName.GVISOR or each.attempt in self._attempts
        ]
        offered_bytes = self.offered[MEMORY]
        unused_bytes = offered_bytes - sum(map(self._charge, work))
        room_bytes = min(unused_bytes, int(offered_bytes * MAX_SHARE), self._host_room_bytes)
        return Holding(max(0, self.offered[TASKS] - len(work)), max(0, room_bytes))

    def vacate(self, namespace: str) -> None:
        """Its tasks have overrun, and the node is short."""
        self._vacated_for, self._vacated_until = namespace, monotonic() + VACATED_S

    def shelters(self, namespace: str) -> bool:
        """Whether room is short only because another namespace has overrun."""
        if not (greediest := self._vacated_for if monotonic() < self._vacated_until else self._greediest):
            return False
        return namespace != greediest and self._has_unclaimed_room

    def first_guess_bytes(self, launch: Launch) -> int:
        """What an instance is counted as until one has been measured."""
        if sandbox := self._attempts.get(launch.attempt) if not launch.routed else None:
            return memory_of(sandbox)  # A trial run that has got ready.
        return max(OVERHEAD_BYTES, min(memory_request(launch.task), self.offered[MEMORY] // 4))

    def measure(self, attempts: Mapping[str, Sandbox], held_bytes: int) -> None:
        """For another thread, with a copy of the attempts, and what the pools hold."""
        self._measured = {attempt: memory_of(sandbox) for attempt, sandbox in attempts.items()}
        if available := re.search(r"^MemAvailable: +([0-9]+) kB", Path("/proc/meminfo").read_text(), re.MULTILINE):
            left_bytes = int(physical_memory_bytes() * HOST_SHARE_LEFT)
            self._host_room_bytes = held_bytes + (int(available[1]) << 10) - left_bytes

    def review(self) -> None:
        """After each `measure`."""
        excess: Counter[str] = Counter()
        for launch in self.launches.values():
            excess[launch.workload.namespace] += self._charge(launch) - memory_request(launch.task)
        self._greediest = next((name for name, size in excess.most_common(1) if size > SHELTERED_BYTES), "")
        claimed_bytes = sum(memory_request(launch.task) for launch in self.launches.values())
        self._has_unclaimed_room = claimed_bytes + SHELTERED_BYTES <= self.offered[MEMORY]

    def _charge(self, launch: Launch) -> int:
        """A sandbox may use more than it has claimed, up to its limit."""
        if launch.runtime is not RuntimeName.GVISOR:
            return memory_request(launch.task)
        return max(memory_request(launch.task), self._measured.get(launch.attempt, OVERHEAD_BYTES))


def memory_of(sandbox: Sandbox) -> int:
    """gVisor's own, and its programs' memory. The cgroup's total would count the page cache too."""
    return OVERHEAD_BYTES + (sandbox.cgroup.shared_memory_bytes() or 0)
