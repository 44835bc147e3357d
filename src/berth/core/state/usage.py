"""The attempts, and the workers that they hold. Usage is never allocated or released: it follows from phases."""

from bisect import bisect_left, insort
from collections import defaultdict

from berth.core.records.attempts import Attempt
from berth.core.state.nodes import Node
from berth.model.attempts import Phase

VACATING = (Phase.CHECKPOINTING, Phase.STOPPING)


class Attempts(dict[str, Attempt]):
    """By id, all that have not ended."""

    def __init__(self) -> None:
        self.by_owner: defaultdict[str, dict[str, Attempt]] = defaultdict(dict)
        self.vacating: dict[str, Attempt] = {}
        """Those that will give their room back unasked."""
        self.frozen: set[str] = set()
        self.by_disk: dict[tuple[str, bool], dict[str, Attempt]] = {}
        """By disk, and by whether they only read it."""

    def writing(self, disk: str | None) -> list[Attempt]:
        return list(its.values()) if (its := self.by_disk.get((disk or "", False))) else []

    def reading(self, disk: str | None) -> list[Attempt]:
        return list(its.values()) if (its := self.by_disk.get((disk or "", True))) else []

    def count(self, node: Node, attempt: Attempt, sign: int) -> None:
        for resource, claimed in attempt.claims.items():
            node.used[resource] += sign * claimed
            if not node.used[resource]:
                del node.used[resource]
        node.cpus.count(attempt.id, attempt.launch.pinning, sign)
        indexes = [self, node.attempts, self.by_owner[attempt.owner]]
        if attempt.phase in VACATING:
            indexes.append(self.vacating)
        disks = [(each.disk, each.read_only) for each in attempt.launch.volumes]
        indexes += [self.by_disk.setdefault(disk, {}) for disk in disks]
        for index in indexes:
            if sign > 0:
                index[attempt.id] = attempt
            else:
                del index[attempt.id]
        if not self.by_owner[attempt.owner]:
            del self.by_owner[attempt.owner]
        if sign < 0:
            self.frozen.discard(attempt.id)
            for disk in disks:
                if not self.by_disk[disk]:
                    del self.by_disk[disk]


class WorkerPools:
    """Each by the pool's name."""

    def __init__(self) -> None:
        self.taken: defaultdict[str, dict[int, Attempt]] = defaultdict(dict)
        self.idle: defaultdict[str, dict[str, Attempt]] = defaultdict(dict)
        """The attempts that may be evicted, least recently used first."""
        self.next_in_line: dict[str, Attempt] = {}
        """By id, those of all full pools that the next wakes would evict."""
        self.sizes: dict[str, int] = {}
        """Those that have been summed over the nodes since a node or a pool last changed."""
        self._gaps: defaultdict[str, list[int]] = defaultdict(list)
        """In order, the workers that are free below the highest that has been taken."""

    def free_worker(self, pool: str) -> int:
        gaps = self._gaps.get(pool)
        return gaps[0] if gaps else len(self.taken.get(pool, ()))

    def count(self, node: Node, pool: str, attempt: Attempt, sign: int) -> None:
        node.workers[pool] += sign
        taken, gaps = self.taken[pool], self._gaps[pool]
        if sign > 0:
            gaps.extend(range(len(taken) + len(gaps), attempt.worker + 1))
            del gaps[bisect_left(gaps, attempt.worker)]
            taken[attempt.worker] = attempt
            return
        del taken[attempt.worker]
        insort(gaps, attempt.worker)
        self.idle[pool].pop(attempt.id, None)
        if not node.workers[pool]:
            del node.workers[pool]
        if not taken:
            del self.taken[pool], self._gaps[pool], self.idle[pool]


def worker_name(pool: str, index: int) -> str:
    return f"{pool}-{index}"
