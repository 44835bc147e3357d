"""How many nodes each group should have. A pure function of what was seen in one pass.

Waiting work is packed, first fit and each workload whole, onto the free room of real nodes, then onto pods that
are starting, then onto new nodes. A member that runs nothing and was given nothing is idle. Idle members
make up the margin, and those beyond it go once their time is up.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from berth.core.placement.room import MEMORY_PER_WORKER_BYTES, SINGULAR, untolerated
from berth.model.api.needs import WORKER, Choice, Need, Needs, NodeRoom, Part
from berth.model.names import HOSTNAME_LABEL
from berth.model.quantities import MEMORY, Amounts

UNKNOWN = "="
"""In place of a label that a pod will take from a machine that it has yet to be given. No label has this value."""


@dataclass(frozen=True, kw_only=True)
class Group:
    name: str
    min: int
    max: int
    margin: int = 0
    idle_s: float = 0
    capacity: Amounts
    runtimes: frozenset[str]
    labels: dict[str, str] = field(default_factory=dict)
    taints: dict[str, str] = field(default_factory=dict)

    def offers(self, resource: str) -> int:
        if resource.startswith(WORKER):
            return max(1, self.capacity.get(MEMORY, 0) // MEMORY_PER_WORKER_BYTES)
        return 1 if resource.startswith(SINGULAR) else self.capacity.get(resource, 0)


@dataclass(frozen=True, kw_only=True)
class Member:
    """A pod that is not leaving. It is starting until there is a node of its name."""

    name: str
    group: str
    idle_s: float = 0
    labels: dict[str, str] | None = None
    """Its node's, known once it has a machine."""


@dataclass(frozen=True)
class Sizes:
    add: Counter[str]
    """By group."""
    idle: set[str]
    retire: list[str]


def size(groups: Sequence[Group], members: Sequence[Member], needs: Needs) -> Sizes:
    """What is added is packed again as if starting, as the next pass will, so that pass adds nothing more."""
    add, planned = Counter[str](), list(members)
    while True:
        packing = _Packing(groups, planned, needs)
        for need in needs.waiting:
            for _ in range(need.copies):
                if not packing.place(need):
                    break
        if not (more := [group.name for group in groups for _ in range(packing.shortfall(group))]):
            break
        add.update(more)
        planned += [Member(name=f"~{len(planned) + n:09}", group=name) for n, name in enumerate(more)]
    idle = {member.name for member in members if packing.is_idle(member)}
    retire = [name for group in groups if not add[group.name] for name in packing.surplus(group)]
    return Sizes(add, idle, retire)


class _Packing:
    def __init__(self, groups: Sequence[Group], members: Sequence[Member], needs: Needs) -> None:
        self._groups, self._nodes = groups, {node.name: node for node in needs.nodes}
        self._members = {group.name: [each for each in members if each.group == group.name] for group in groups}
        self._resources = {resource for need in needs.waiting for part in need.parts for resource in part.claims}
        self._rooms = sorted((node for node in needs.nodes if node.open), key=lambda node: (not node.busy, node.name))
        coming = [(group, each) for group in groups for each in self._members[group.name]]
        for group, each in sorted(coming, key=lambda pair: pair[1].labels is None):
            if each.name not in self._nodes:
                self._rooms.append(self._empty(group, each.name, each.labels))
        self._new: dict[str, str] = {}
        """The group of each node that is to be added."""
        self._taken: dict[str, Counter[str]] = {}

    def is_idle(self, member: Member) -> bool:
        node = self._nodes.get(member.name)
        return member.name not in self._taken and (node is None or (node.open and not node.busy))

    def shortfall(self, group: Group) -> int:
        members, new = self._members[group.name], sum(name == group.name for name in self._new.values())
        margin = max(0, group.margin - sum(map(self.is_idle, members)))
        return max(0, min(group.max - len(members), max(new + margin, group.min - len(members))))

    def surplus(self, group: Group) -> list[str]:
        members = self._members[group.name]
        idle = sorted(filter(self.is_idle, members), key=lambda each: (each.name in self._nodes, -each.idle_s))
        count = max(0, min(len(idle) - group.margin, len(members) - group.min), len(members) - group.max)
        # A working node is not given up for a pod that may never get a machine, so none jumps this order.
        return [each.name for each in idle[:count] if each.idle_s >= group.idle_s]

    def place(self, need: Need) -> bool:
        for grow in (False, True):
            rooms = self._rooms + (list(self._new_nodes(need)) if grow else [])
            for domain in _domains(rooms, need.within):
                if (taken := self._assign_all(need.parts, domain)) is not None:
                    self._taken |= taken
                    opened = [room for room in rooms[len(self._rooms) :] if room.name in taken]
                    self._new |= {room.name: room.name.partition("+")[0] for room in opened}
                    self._rooms += opened
                    return True
        return False

    def _new_nodes(self, need: Need) -> Iterator[NodeRoom]:
        """As many new nodes of each group as it may have, and as the need could use."""
        counts, most = Counter(self._new.values()), sum(part.count for part in need.parts)
        for group in self._groups:
            for index in range(min(most, group.max - len(self._members[group.name]) - counts[group.name])):
                yield self._empty(group, f"{group.name}+{len(self._new)}+{index}", None)

    def _empty(self, group: Group, name: str, labels: dict[str, str] | None) -> NodeRoom:
        labels = (group.labels if labels is None else labels) | {HOSTNAME_LABEL: name}
        free = {resource: group.offers(resource) for resource in self._resources}
        return NodeRoom(name=name, labels=labels, taints=group.taints, runtimes=group.runtimes, free=free)

    def _assign_all(self, parts: Iterable[Part], rooms: list[NodeRoom]) -> dict[str, Counter[str]] | None:
        """All that would then be taken on the nodes that get any of it."""
        taken: dict[str, Counter[str]] = {}
        for part in sorted(parts, key=lambda part: sum(self._capacity_for(room, part, {}) for room in rooms)):
            tries = (
                self._assign(part, domain, taken)
                for choice in part.choices
                for domain in _domains([room for room in rooms if _is_eligible(room, part, choice)], part.within)
            )
            if (assigned := next(filter(None, tries), None)) is None:
                return None
            taken |= assigned
        return taken

    def _assign(self, part: Part, rooms: list[NodeRoom], taken: Mapping[str, Counter[str]]) -> dict[str, Counter[str]]:
        assigned, left = {}, part.count
        for room in rooms:
            if count := min(left, self._capacity_for(room, part, taken)):
                more = Counter({resource: claimed * count for resource, claimed in part.claims.items()})
                assigned[room.name] = more + (taken.get(room.name) or self._taken.get(room.name) or Counter())
                if not (left := left - count):
                    return assigned
        return {}

    def _capacity_for(self, room: NodeRoom, part: Part, taken: Mapping[str, Counter[str]]) -> int:
        used: Mapping[str, int] = taken.get(room.name) or self._taken.get(room.name) or {}
        limits = ((room.free.get(name, 0) - used.get(name, 0)) // n for name, n in part.claims.items() if n)
        return max(0, min(limits, default=part.count))


def _is_eligible(room: NodeRoom, part: Part, choice: Choice) -> bool:
    matches = choice.selector.items() <= room.labels.items()
    return matches and part.runtime in room.runtimes and not untolerated(room.taints, choice.tolerations)


def _domains(rooms: list[NodeRoom], label: str | None) -> Iterator[list[NodeRoom]]:
    """A pod with no machine yet may land in any domain. If it lands in the wrong one, a later pass sees that."""
    if label is None:
        yield rooms
        return
    for value in dict.fromkeys(room.labels[label] for room in rooms if label in room.labels):
        yield [room for room in rooms if room.labels.get(label) in (value, UNKNOWN)]


def with_observed_runtimes(group: Group, nodes: Iterable[NodeRoom]) -> Group:
    """Without the runtimes that none of its nodes turns out to have, for which it would grow in vain."""
    found = [node.runtimes for node in nodes]
    return replace(group, runtimes=group.runtimes & frozenset[str]().union(*found)) if found else group
