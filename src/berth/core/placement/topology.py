"""Placing a gang's members close together in a tree of domains, such as blocks, racks and hosts.

The rules are Kueue's. First find where to start: the smallest domain that holds the whole gang, or failing that
several. Then go down a level at a time, sharing the members among the children. Berth adds one step, from a leaf
domain to its nodes. Room is counted in slices, and a gang that has none counts each member as one.

Ties go to the domain with less room left over, then to the smaller path, so the order of the input never matters.
Each level is sorted at most a few times, so the cost is O(n log n) in the number of nodes.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

Path = tuple[str, ...]
"""A domain: the values of its level's label and of each wider one's, widest first."""
Room = Mapping[Path, Mapping[str, int]]


class Request(Struct, frozen=True, kw_only=True):
    """A depth is the length of a domain's path, so 1 is the widest level."""

    count: int
    depth: int | None = None
    """The level that is required or preferred. None is unconstrained."""
    required: bool = False
    slice_depth: int | None = None
    slice_size: int = 1


class Miss(Struct, frozen=True):
    """The domain that comes nearest to holding a gang, and how many members it holds. An empty path is all nodes."""

    nearest: Path
    holds: int


class _Domain(NamedTuple):
    """A domain that has room, or a node, whose path ends in its name. Domains sort by their fields, smallest first."""

    slices: int
    members: int
    path: Path
    children: Sequence["_Domain"] = ()
    """A leaf has none. Its nodes are looked at one by one only if it is chosen."""


_Shares = list[tuple[_Domain, int]]
"""Domains, each with how much of the gang it takes."""


def assign(room: Room, request: Request) -> list[str] | Miss:
    """A node for each member, given how many members each node of each leaf domain has room for.

    Members come in the order of their domains' paths, so each run of `slice_size` is one slice. A short last slice
    needs the room of a whole one.
    """
    if not request.count:
        return []
    leaf_depth = len(next(iter(room), ()))
    slice_depth, size = (leaf_depth, 1) if request.slice_depth is None else (request.slice_depth, request.slice_size)
    slices = -(-request.count // size)
    levels = _levels(room, slice_depth, size)
    if not levels:
        return Miss((), 0)
    nearest = min(levels[request.depth or 0] if request.required else levels[0], key=_largest_first)
    if nearest.slices < slices:
        return Miss(nearest.path, nearest.slices * size)

    shares = _start(levels, request, slices)
    share = _smallest_first if request.depth is None else _best_fit
    while len(shares[0][0].path) < slice_depth:
        # The split among the parents is dropped: their children, taken together, may allow a tighter one.
        shares = share([child for domain, _ in shares for child in domain.children], slices)
    nodes = sorted(node for domain, taken in shares for node in _onto_nodes(domain, taken * size, room))
    return [path[-1] for path, members in nodes for _ in range(members)][: request.count]


def _levels(room: Room, slice_depth: int, size: int) -> list[list[_Domain]]:
    """The domains of each depth, from the root to the leaves. There are none if no node has room."""
    totals = ((path, sum(each for each in nodes.values() if each > 0)) for path, nodes in room.items())
    level = [_Domain(members // size, members, path) for path, members in totals if members]
    levels = [level] if level else []
    while level and level[0].path:
        families = defaultdict(list)
        for domain in level:
            families[domain.path[:-1]].append(domain)
        level = []
        for path, children in families.items():
            members = sum(child.members for child in children)
            slices = sum(child.slices for child in children) if len(path) < slice_depth else members // size
            level.append(_Domain(slices, members, path, children))
        levels.insert(0, level)
    return levels


def _start(levels: Sequence[Sequence[_Domain]], request: Request, slices: int) -> _Shares:
    """Where the way down begins, for a gang that is known to fit."""
    if request.depth is None:
        level = levels[-1] if request.slice_depth is None else levels[1]
        whole = _smallest_holding(level, slices)
        return [(whole, slices)] if whole else _smallest_first(level, slices)
    # A required level holds the gang, so only a preferred one is ever widened. At the widest, the root holds it.
    candidates = (_smallest_holding(level, slices) for level in levels[request.depth :: -1])
    return [(next(filter(None, candidates)), slices)]


def _onto_nodes(domain: _Domain, members: int, room: Room) -> Iterator[tuple[Path, int]]:
    """Place members inside a domain that keeps their slices whole, wherever in it they go."""
    if not domain.children:
        nodes = [_Domain(holds, holds, (*domain.path, name)) for name, holds in room[domain.path].items() if holds > 0]
        yield from ((node.path, taken) for node, taken in _best_fit(nodes, members))
        return
    unsliced = [child._replace(slices=child.members) for child in domain.children]
    for child, taken in _smallest_first(unsliced, members):
        yield from _onto_nodes(child, taken, room)


def _best_fit(domains: Sequence[_Domain], slices: int) -> _Shares:
    """Use few domains: fill the largest, until one can take the rest. That goes to the smallest that can."""
    ordered = sorted(domains, key=_largest_first)
    *full, (_, rest) = _fill(ordered, slices)
    return [*full, (min(domain for domain in ordered[len(full) :] if domain.slices >= rest), rest)]


def _smallest_first(domains: Sequence[_Domain], slices: int) -> _Shares:
    """Use up the scraps, which keeps large domains whole for the gangs that need them."""
    return _fill(sorted(domains), slices)


def _fill(domains: Sequence[_Domain], slices: int) -> _Shares:
    shares = []
    for domain in domains:
        if taken := min(domain.slices, slices):
            shares.append((domain, taken))
            slices -= taken
        if not slices:
            break
    return shares


def _smallest_holding(domains: Sequence[_Domain], slices: int) -> _Domain | None:
    return min((domain for domain in domains if domain.slices >= slices), default=None)


def _largest_first(domain: _Domain) -> tuple[int, int, Path]:
    return -domain.slices, domain.members, domain.path
