"""Each namespace's share of the node's CPU, and the right of way for a wake.

Weights alone would give a quiet namespace half of the CPU, and make it wait out a busy one's slice at each of the
hundreds of steps of a restore. So for the moment of a wake, any namespace that has lately had more of the CPU for
its weight runs only on what is left. One that gives way too often soon ceases to have had more.
"""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from berth.agent.linux.cgroup_tree import CgroupTree
from berth.agent.runtimes.common import reservations
from berth.model.attempts import Launch

MEMORY_S = 5.0
"""The time constant of what counts as lately."""
MIN_BUSY_CPUS = 0.25
AFTER_START_S = 0.3
"""For its first request, and for the spare that the next wake needs."""
MAX_WAY_S = 1.0
"""For one wake. A process that is starved may hold a kernel's lock."""


class CpuShares:
    def __init__(self, tree: CgroupTree | None) -> None:
        self._tree = tree
        self._used_s: dict[str, float] = {}
        self._cpus: dict[str, float] = {}
        """By namespace, how many it has lately kept busy."""
        self._sampled_at = monotonic()
        self._giving_way: dict[str, set[object]] = {}
        """By namespace, the wakes that it gives way to."""

    def add(self, launch: Launch) -> None:
        if self._tree:
            self._tree.reserve_cpu(launch.workload.namespace, reservations.cpu_millis(launch))

    def remove(self, launch: Launch) -> None:
        if self._tree:
            self._tree.reserve_cpu(launch.workload.namespace, -reservations.cpu_millis(launch))

    def sample(self) -> None:
        """About once a second."""
        if not self._tree:
            return
        now, before = monotonic(), self._used_s
        span_s, self._sampled_at = max(now - self._sampled_at, 0.001), now
        with suppress(OSError):  # A group went as it was read.
            self._used_s = {name: self._tree.group_of(name).cpu_seconds() for name in self._tree.namespaces}
        kept = math.exp(-span_s / MEMORY_S)
        cpus = {name: each * kept for name, each in self._cpus.items() if each > 0.001}
        for name, used_s in self._used_s.items():
            cpus[name] = cpus.get(name, 0) + (1 - kept) * max(0, used_s - before.get(name, used_s)) / span_s
        self._cpus = cpus

    @contextmanager
    def waking(self, launch: Launch) -> Iterator[None]:
        """Around a start."""
        if not (launch.wakes_on_request and (busier := self.busier_than(launch.workload.namespace))):
            yield
            return
        wake, later = object(), asyncio.get_running_loop().call_later
        for name in busier:
            self._giving_way.setdefault(name, set()).add(wake)
            self._apply(name)
        later(MAX_WAY_S, self._passed, wake)
        try:
            yield
        finally:
            later(AFTER_START_S, self._passed, wake)

    def busier_than(self, namespace: str) -> list[str]:
        if not (tree := self._tree):
            return []
        own = self._cpus.get(namespace, 0) / tree.weight_of(namespace)
        return [name for name, cpus in self._cpus.items() if cpus > max(MIN_BUSY_CPUS, own * tree.weight_of(name))]

    def close(self) -> None:
        while self._giving_way:
            self._apply(self._giving_way.popitem()[0])

    def _passed(self, wake: object) -> None:
        for name, wakes in list(self._giving_way.items()):
            wakes.discard(wake)
            if not wakes:
                del self._giving_way[name]
                self._apply(name)

    def _apply(self, namespace: str) -> None:
        if self._tree:
            self._tree.set_idle(namespace, namespace in self._giving_way)
