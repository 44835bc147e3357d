"""One node's CPUs: how its pools divide them, which are held, and where everything else runs meanwhile.

A *division* is what a CpuPools asks for. An *arrangement* is as much of that as the held cores allow: a held core is
in nobody else's use, whatever pool it has been given to since, and joins that pool when it is let go. Nothing here is
stored. It all follows from the manifest, the node's cores and the attempts on it.
"""

from collections.abc import Iterable, Mapping, Set

from msgspec import Struct, field

from berth.model.cpus import Core, CpuLayout, Cpus, Pin, Pinning, read_cpus, show_cpus
from berth.model.errors import Invalid
from berth.model.quantities import CPU, CPU_POOL, amount
from berth.model.spec.cluster_objects import CpuPoolsSpec, CpuPoolType
from berth.model.spec.tasks import Task, TaskSpec

ByPool = dict[str, list[Core]]

CORE_MILLIS = 1000
IMPLIED_DEFAULT = "default"


class Division(Struct, frozen=True):
    types: dict[str, CpuPoolType]
    pool_of: dict[Core, str]
    threads: dict[Core, Cpus]
    """Those of each core that its pool uses."""

    def named(self, wanted: CpuPoolType) -> str | None:
        return next((name for name, its in self.types.items() if its is wanted), None)

    def cpus(self, wanted: CpuPoolType) -> set[int]:
        return {cpu for core, pool in self.pool_of.items() if self.types[pool] is wanted for cpu in self.threads[core]}


def divide(spec: CpuPoolsSpec, cores: tuple[Core, ...]) -> Division:
    """Raises `Invalid` if the pools do not suit these cores. With no default pool, those that none lists are it."""
    core_of = {cpu: core for core in cores for cpu in core.threads}
    division = Division({name: pool.type for name, pool in spec.pools.items()}, {}, {})
    for name, pool in spec.pools.items():
        listed, path = set(read_cpus(pool.cpus)), ("spec", "pools", name, "cpus")
        if lacking := listed - core_of.keys():
            raise Invalid(f"lacks CPU {show_cpus(lacking)}. It has {show_cpus(core_of) or 'none'}.", path=path)
        for core in sorted({core_of[cpu] for cpu in listed}):
            if (other := division.pool_of.setdefault(core, name)) != name:
                siblings = show_cpus(core.threads)
                cause = f'has CPUs {siblings} as siblings, which are split between "{other}" and "{name}"'
                raise Invalid(f"{cause}. Give a core to one pool.", path=path)
            used = tuple(cpu for cpu in core.threads if cpu in listed)
            if pool.type is CpuPoolType.EXCLUSIVE:
                used = core.threads if pool.policy == "multiThreaded" else used[:1]
            division.threads[core] = used
    unlisted = [core for core in cores if core not in division.pool_of]
    if unlisted and division.named(CpuPoolType.DEFAULT) is None:
        name = IMPLIED_DEFAULT if IMPLIED_DEFAULT not in spec.pools else f"({IMPLIED_DEFAULT})"
        division.types[name] = CpuPoolType.DEFAULT
        for core in unlisted:
            division.pool_of[core], division.threads[core] = name, core.threads
    return division


class Arrangement(Struct, frozen=True):
    layout: CpuLayout = field(default_factory=CpuLayout)
    exclusive: ByPool = {}
    """The cores that each exclusive pool may hand out, whether or not it has."""
    capacity: dict[str, int] = {}
    rivals: dict[str, str] = {}
    """Where other tasks run on the shared pool, each of the two resources draws on the other."""
    takes_others: bool = True
    """Whether a task that asks for no pool has anywhere to run."""


def arrange(
    cores: tuple[Core, ...], division: Division | None, cpu_millis: int, held: Set[int], floating: bool
) -> Arrangement:
    """`floating` says that some task on the node needs CPUs that are not its own."""
    everything = {cpu for core in cores for cpu in core.threads}
    if not everything or (division is None and not held):
        return Arrangement()
    division = division or divide(CpuPoolsSpec(pools={}), cores)
    due_shared, due_default = division.cpus(CpuPoolType.SHARED), division.cpus(CpuPoolType.DEFAULT)
    shared, default, lent = due_shared - held, due_default - held, set[int]()
    if not (shared or default):
        # Its own cores are all held, or it has none. What runs there cannot wait, so it borrows free ones.
        for core in sorted(cores, key=lambda core: core in division.pool_of):
            if held.isdisjoint(core.threads) and len(lent) < (len(due_default or due_shared) or floating):
                lent.update(core.threads)
    others = default or shared or lent
    takes_others = bool(others and (due_default or due_shared))

    exclusive: ByPool = {name: [] for name, its in division.types.items() if its is CpuPoolType.EXCLUSIVE}
    for core, pool in sorted(division.pool_of.items()):
        if pool in exclusive and lent.isdisjoint(core.threads):
            exclusive[pool].append(core)
    capacity = {CPU_POOL + name: len(its) * CORE_MILLIS for name, its in exclusive.items()}
    capacity[CPU] = cpu_millis * len(others) // len(everything) if takes_others else 0
    rivals = {}
    if name := division.named(CpuPoolType.SHARED):
        capacity[CPU_POOL + name] = len(shared) * CORE_MILLIS
        rivals = {CPU: CPU_POOL + name, CPU_POOL + name: CPU} if others == shared else {}

    helpers = others or everything - held or everything
    layout = CpuLayout(tuple(sorted(shared or helpers)), tuple(sorted(helpers)))
    return Arrangement(layout, exclusive, capacity, rivals, takes_others)


class NodeCpus:
    def __init__(self) -> None:
        self.source: str | None = None
        """The CpuPools that matches the node."""
        self.problem: str | None = None
        """Why that does not suit it."""
        self.division: Division | None = None
        self.holders: dict[int, str] = {}
        """The attempt that holds each CPU."""
        self.when_empty = Arrangement()
        self._cores: tuple[Core, ...] = ()
        self._cpu_millis = self._floating = 0
        self._arrangement: Arrangement | None = None

    def follow(self, source: str | None, spec: CpuPoolsSpec | None, cores: tuple[Core, ...], cpu_millis: int) -> None:
        self.source, self.problem, self.division, self._arrangement = source, None, None, None
        self._cores, self._cpu_millis = cores, cpu_millis
        try:
            self.division = divide(spec, cores) if spec else None
        except Invalid as error:
            self.problem = error.message
        self.when_empty = arrange(cores, self.division, cpu_millis, set(), False)

    def count(self, attempt: str, pinning: Pinning | None, sign: int) -> None:
        was_floating = bool(self._floating)
        if pinning is None or pinning.whole.shared_millis:
            self._floating += sign
        for cpu in pinning.held if pinning else ():
            if sign > 0:
                self.holders[cpu] = attempt
            else:
                del self.holders[cpu]
        if pinning or was_floating != bool(self._floating):
            self._arrangement = None

    @property
    def now(self) -> Arrangement:
        if self._arrangement is None:
            held, floating = self.holders.keys(), bool(self._floating)
            self._arrangement = arrange(self._cores, self.division, self._cpu_millis, held, floating)
        return self._arrangement

    def pinning(self, task: Task, cores: Mapping[str, list[Core]]) -> Pinning:
        """For a task that has been given these cores. Its processes take them in order."""
        division, unused = self.division, {pool: list(its) for pool, its in cores.items()}
        assert division

        def pin(its: Iterable[Core], shared_millis: int) -> Pin:
            its = list(its)
            threads = sorted(cpu for core in its for cpu in division.threads[core])
            return Pin(tuple(threads), shared_millis, tuple(sorted({core.numa for core in its})))

        def part(pool: str, text: str | None) -> Pin:
            millis = amount(CPU, text or task.cpu_pools[pool])
            if pool not in cores:
                return pin((), millis)
            return pin([unused[pool].pop(0) for _ in range(millis // CORE_MILLIS)], 0)

        all_cores = [core for its in cores.values() for core in its]
        whole = pin(all_cores, sum(amount(CPU, text) for pool, text in task.cpu_pools.items() if pool not in cores))
        parts = tuple(part(process.pool, process.cpus) for process in task.processes)
        apart = []
        for companion in (each for each in task.companions if each.pinned_apart):
            asked = {pool: amount(CPU, text) for pool, text in companion.cpu_pools.items()}
            own = [unused[pool].pop() for pool in asked if pool in cores for _ in range(asked[pool] // CORE_MILLIS)]
            apart.append(pin(own, sum(millis for pool, millis in asked.items() if pool not in cores)))
        shared_left = whole.shared_millis - sum(each.shared_millis for each in apart)
        rest = pin((core for its in unused.values() for core in its), shared_left)
        held = tuple(sorted(cpu for core in all_cores for cpu in core.threads))
        return Pinning(whole, (*(parts or (rest,)), *apart), held)


def fractions(task: Task | TaskSpec) -> dict[str, str]:
    """The pools of which a task, or one of its processes, asks for a part of a CPU, and how it is written."""
    asked = [(process.pool, process.cpus) for process in task.processes]
    asked += [*(part for each in task.companions for part in each.cpu_pools.items()), *task.cpu_pools.items()]
    return {pool: text for pool, text in asked if text and amount(CPU, text) % CORE_MILLIS}
