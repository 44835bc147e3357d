"""Pending work, grouped by its scheduling request.

Whatever keeps the head of a group waiting keeps the rest waiting too. Freed room therefore costs one try for each
group, however much work waits.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from berth.core.records.attempts import Attempt
from berth.model.api.status import Reason
from berth.model.attempts import Ending
from berth.model.names import Key
from berth.model.runtimes import RuntimeName
from berth.model.spec.workloads import Closeness


class DiskDemand(Struct, frozen=True):
    """What an attempt's volumes need of a node."""

    size_bytes: int = 0
    """Of those that are not sparse."""
    present: tuple[tuple[str, int], ...] = ()
    """The nodes that have set some of that aside already, and how much."""

    def on(self, node: str) -> int:
        return self.size_bytes - sum(size_bytes for name, size_bytes in self.present if name == node)


class Demand(Struct, frozen=True, kw_only=True):
    """What `count` identical attempts need."""

    runtime: RuntimeName
    release: str = ""
    """That of the runtime, if it restores a snapshot that needs one."""
    claims: tuple[tuple[str, int], ...]
    charged: tuple[tuple[str, int], ...] = ()
    """What its queue is charged in place of a claim."""
    cpu_pools: tuple[str, ...] = ()
    """Those among its claims."""
    fractions: tuple[str, ...] = ()
    """Those of them that cannot be exclusive, as it asks for part of a CPU."""
    one_numa_node: bool = False
    selector: tuple[tuple[str, str], ...] = ()
    tolerations: tuple[str, ...] = ()
    pool: str | None = None
    only_node: str | None = None
    disks: DiskDemand | None = None
    count: int = 1
    packed: bool = False
    """Fill nodes one by one, and so leave whole ones for the demands that follow. Otherwise they are spread."""
    spread_by: str | None = None
    """A node label, over whose values its attempts are spread first."""
    group: str = ""
    closeness: Closeness | None = None
    flavor: str | None = None
    """Set for members that must have the flavor of the gang that they rejoin."""


class SchedulingRequest(Struct, frozen=True, kw_only=True):
    """Demands that are met all at once, or not at all."""

    demands: tuple[Demand, ...]
    queue: str | None = None
    priority: int = 0
    namespace: str = ""
    min_count: int | None = None
    closeness: Closeness | None = None
    """Of all its demands together."""
    urgent: bool = False
    """It fills a gap in a gang that is running, and goes before everything that is not."""
    spread: bool = False
    """Several demands are packed onto few nodes only if they do not fit when spread."""
    evicts_idle: bool = False
    """It is for evictable attempts, for which the idle ones among those make room."""

    @property
    def needs_disk_room(self) -> bool:
        return any(demand.disks and demand.disks.size_bytes for demand in self.demands)


class Waiter(NamedTuple):
    at: float
    uid: str
    key: Key


class PendingGroup(Struct, eq=False):
    request: SchedulingRequest
    waiters: list[Waiter] = []
    blocked: Reason | None = None
    preempting: bool = False
    """Victims are stopping for it. It goes first until they have, so that they cannot get back in before it."""
    next_claim_at: float = 0
    """A long search for its namespace's share has failed, and is not repeated before this."""
    explained: tuple[int, Ending] | None = None
    """Why it waits, as worked out at a revision."""

    @property
    def head(self) -> Key:
        return self.waiters[0].key

    @property
    def order(self) -> tuple[bool, bool, int, Waiter]:
        return not self.request.urgent, not self.preempting, -self.request.priority, self.waiters[0]


class Hold(NamedTuple):
    """Why a slot may not be filled, for the sake of its data."""

    cause: Ending
    brief: bool = False
    """It ends unaided, with a stop or a copy that is under way."""


class PendingWork:
    def __init__(self) -> None:
        self.on_dependencies: dict[Key, Ending] = {}
        """Workloads that would ask for room but for a dependency, and which."""
        self.on_volumes: dict[Key, Hold] = {}
        self.owed: dict[Key, list[Attempt]] = {}
        """Those that go first, for their namespace's share, and the attempts that are giving way to each."""
        self.for_disks = 0
        """How many wait that need room on a node's disk."""
        self._by_queue: dict[str | None, dict[SchedulingRequest, PendingGroup]] = {}
        self._by_key: dict[Key, tuple[PendingGroup, Waiter]] = {}
        self._by_pool: Counter[str | tuple[str, str]] = Counter()
        """And by pool and namespace."""

    def join(self, waiter: Waiter, request: SchedulingRequest) -> bool:
        """Join the group for `request`. Making the same request again keeps the position, and gives False."""
        if (group := self.of(waiter.key)) and group.request == request:
            return False
        self.leave(waiter.key)
        group = self._by_queue.setdefault(request.queue, {}).setdefault(request, PendingGroup(request))
        insort(group.waiters, waiter)
        self._by_key[waiter.key] = group, waiter
        if pool := request.demands[0].pool:
            self._by_pool.update((pool, (pool, request.namespace)))
        self.for_disks += request.needs_disk_room
        return True

    def leave(self, key: Key) -> None:
        if key not in self._by_key:
            return
        group, waiter = self._by_key.pop(key)
        self.for_disks -= group.request.needs_disk_room
        self.owed.pop(key, None)
        for each in (pool, (pool, key.namespace)) if (pool := group.request.demands[0].pool) else ():
            self._by_pool[each] -= 1
            if not self._by_pool[each]:
                del self._by_pool[each]
        del group.waiters[bisect_left(group.waiters, waiter)]
        if not group.waiters:
            del self._by_queue[group.request.queue][group.request]
            if not self._by_queue[group.request.queue]:
                del self._by_queue[group.request.queue]

    def of(self, key: Key) -> PendingGroup | None:
        return self._by_key[key][0] if key in self._by_key else None

    def unpromised(self, group: PendingGroup) -> Iterator[Waiter]:
        """Its waiters to whom nothing is giving way."""
        return (each for each in group.waiters if not self.owed.get(each.key))

    def in_queue(self, queue: str | None) -> list[PendingGroup]:
        return list(self._by_queue.get(queue, {}).values())

    def all(self) -> list[PendingGroup]:
        return [group for groups in self._by_queue.values() for group in groups.values()]

    def waiting_for(self, pool: str, namespace: str | None = None) -> int:
        return self._by_pool[pool if namespace is None else (pool, namespace)]

    def position_of(self, key: Key) -> tuple[int, int]:
        """Its number, and how many wait: in its queue or, if it has none, for the same room."""
        own, waiter = self._by_key[key]
        groups = self.in_queue(own.request.queue) if own.request.queue else [own]
        ahead = sum(len(group.waiters) for group in groups if group.request.priority > own.request.priority)
        peers = (group for group in groups if group.request.priority == own.request.priority)
        ahead += sum(bisect_left(group.waiters, waiter) for group in peers)
        return ahead + 1, sum(len(group.waiters) for group in groups)
