"""Work that waits for room, in one line for each shape of what it asks.

Whatever keeps the head of a line waiting keeps the rest waiting too. Freed room therefore costs one try for each
shape, however much work waits.
"""

from bisect import bisect_left, insort
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from berth.model.api.status import Reason
from berth.model.attempts import Ending
from berth.model.names import Key
from berth.model.spec.specs import Closeness
from berth.model.spec.tasks import RuntimeName


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What `count` identical attempts need."""

    runtime: RuntimeName
    release: str = ""
    """That of the runtime, if it restores a snapshot that needs one."""
    claims: tuple[tuple[str, int], ...]
    cpu_pools: tuple[str, ...] = ()
    """Those among its claims."""
    fractions: tuple[str, ...] = ()
    """Those of them that cannot be exclusive, as it asks for part of a CPU."""
    one_numa_node: bool = False
    selector: tuple[tuple[str, str], ...] = ()
    tolerations: tuple[str, ...] = ()
    pool: str | None = None
    only_node: str | None = None
    count: int = 1
    packed: bool = False
    """Fill nodes one by one, and so leave whole ones for the demands that follow. Otherwise they are spread."""
    spread_by: str | None = None
    """A node label, over whose values its attempts are spread first."""
    group: str = ""
    closeness: Closeness | None = None
    flavor: str | None = None
    """Set for members that must have the flavor of the gang that they rejoin."""


@dataclass(frozen=True, kw_only=True)
class Ask:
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
    may_evict: bool = False
    """It is an actor's or a template's, for which idle actors make room."""


class Arrival(NamedTuple):
    at: float
    uid: str
    key: Key


@dataclass(eq=False)
class Line:
    ask: Ask
    arrivals: list[Arrival] = field(default_factory=list)
    blocked: Reason | None = None
    preempting: bool = False
    """Victims are stopping for it. It goes first until they have, so that they cannot get back in before it."""
    explained: tuple[int, Ending] | None = None
    """Why it waits, as worked out at a revision."""

    @property
    def head(self) -> Key:
        return self.arrivals[0].key

    @property
    def order(self) -> tuple[bool, bool, int, Arrival]:
        return not self.ask.urgent, not self.preempting, -self.ask.priority, self.arrivals[0]


class Lines:
    def __init__(self) -> None:
        self._by_queue: dict[str | None, dict[Ask, Line]] = {}
        self._by_key: dict[Key, tuple[Line, Arrival]] = {}
        self._by_pool: Counter[str | None] = Counter()

    def join(self, arrival: Arrival, ask: Ask) -> bool:
        """Stand in the line for `ask`. Asking for the same again keeps the place, and gives False."""
        if (line := self.of(arrival.key)) and line.ask == ask:
            return False
        self.leave(arrival.key)
        line = self._by_queue.setdefault(ask.queue, {}).setdefault(ask, Line(ask))
        insort(line.arrivals, arrival)
        self._by_key[arrival.key] = line, arrival
        self._by_pool[ask.demands[0].pool] += 1
        return True

    def leave(self, key: Key) -> Line | None:
        if key not in self._by_key:
            return None
        line, arrival = self._by_key.pop(key)
        self._by_pool[pool := line.ask.demands[0].pool] -= 1
        if not self._by_pool[pool]:
            del self._by_pool[pool]
        del line.arrivals[bisect_left(line.arrivals, arrival)]
        if not line.arrivals:
            del self._by_queue[line.ask.queue][line.ask]
            if not self._by_queue[line.ask.queue]:
                del self._by_queue[line.ask.queue]
        return line

    def of(self, key: Key) -> Line | None:
        return self._by_key[key][0] if key in self._by_key else None

    def in_queue(self, queue: str | None) -> list[Line]:
        return list(self._by_queue.get(queue, {}).values())

    def all(self) -> list[Line]:
        return [line for lines in self._by_queue.values() for line in lines.values()]

    def waiting_for(self, pool: str) -> int:
        return self._by_pool[pool]

    def place_of(self, key: Key) -> tuple[int, int]:
        """Its number, and how many wait: in its queue or, if it has none, for the same room."""
        own, arrival = self._by_key[key]
        lines = self.in_queue(own.ask.queue) if own.ask.queue else [own]
        ahead = sum(len(line.arrivals) for line in lines if line.ask.priority > own.ask.priority)
        ahead += sum(bisect_left(line.arrivals, arrival) for line in lines if line.ask.priority == own.ask.priority)
        return ahead + 1, sum(len(line.arrivals) for line in lines)
