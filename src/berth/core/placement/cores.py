"""Which of a node's free cores a task gets: as close together as possible, in the tightest place that holds them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from berth.core.state.cpus import ByPool
from berth.model.cpus import Core

_LEVELS: tuple[Callable[[Core], int], ...] = (lambda core: core.numa, lambda core: core.cache)


def room_for(free: ByPool, wanted: Mapping[str, int], *, strict: bool) -> int:
    """How many tasks that each want so many cores of each pool would get them, one after another."""
    domains = _by_numa(free) if strict else [free]
    return sum(min(len(domain[pool]) // count for pool, count in wanted.items()) for domain in domains)


def choose(free: ByPool, wanted: Mapping[str, int]) -> ByPool:
    """There must be room. They span NUMA nodes only if no one holds them all, and caches likewise."""

    def take(domain: ByPool) -> ByPool:
        return {pool: sorted(_take(domain[pool], count, _LEVELS)) for pool, count in wanted.items()}

    def cost(domain: ByPool) -> tuple[int, int]:
        caches = {core.cache for cores in take(domain).values() for core in cores}
        return len(caches), sum(map(len, domain.values()))

    roomy = [domain for domain in _by_numa(free) if room_for(domain, wanted, strict=False)]
    return take(min(roomy, key=cost, default=free))


def _take(cores: list[Core], count: int, levels: Sequence[Callable[[Core], int]]) -> list[Core]:
    """The largest groups whole, until one can hold the rest: then the smallest that can."""
    if not levels:
        return cores[:count]
    taken: list[Core] = []
    groups = sorted(_grouped(cores, levels[0]), key=len, reverse=True)
    while len(groups[0]) < count - len(taken):
        taken += groups.pop(0)
    rest = count - len(taken)
    return taken + _take(min((group for group in groups if len(group) >= rest), key=len), rest, levels[1:])


def _grouped(cores: Iterable[Core], level: Callable[[Core], int]) -> list[list[Core]]:
    groups = defaultdict(list)
    for core in cores:
        groups[level(core)].append(core)
    return list(groups.values())


def _by_numa(free: ByPool) -> list[ByPool]:
    numbers = sorted({core.numa for cores in free.values() for core in cores})
    return [{pool: [core for core in cores if core.numa == numa] for pool, cores in free.items()} for numa in numbers]
