"""CpuPools in the cluster: which one each node follows, what an apply may not do, and what users are shown."""

from collections.abc import Iterable, Iterator, Mapping

from berth.core.records import Stored, Workload
from berth.core.scheduling.placement.cpus import IMPLIED_DEFAULT, divide, fractions
from berth.core.scheduling.placement.room import matches
from berth.core.state import Cluster, Node
from berth.model.api.status import CoreView, CpuPoolsStatus, CpusView, Reason, State
from berth.model.cpus import Core, show_cpus
from berth.model.errors import FieldPath, Invalid
from berth.model.names import Key
from berth.model.quantities import CPU
from berth.model.spec.manifests import CpuPools, Document, Manifest, tasks_in
from berth.model.spec.specs import CpuPoolType

Fault = tuple[Key, FieldPath, str]


def redivide(cluster: Cluster, nodes: Iterable[Node]) -> None:
    applied = _applied(cluster)
    for node in nodes:
        chosen, info = _followed(node, applied.values()), node.record.info
        source, spec = (chosen.key.name, chosen.spec) if chosen else (None, None)
        node.cpus.follow(source, spec, info.cores, info.capacity.get(CPU, 0))
        cluster.news_for(node)
        cluster.show(node.key)
    for key in applied:
        cluster.show(key)
    cluster.to_schedule = True


def _applied(cluster: Cluster) -> dict[Key, CpuPools]:
    return {
        key: manifest for key in cluster.cpu_pools if isinstance(manifest := cluster.objects[key].manifest, CpuPools)
    }


def _followed(node: Node, candidates: Iterable[CpuPools]) -> CpuPools | None:
    matching = (each for each in candidates if matches(node, each.spec.node_selector.items()))
    return min(matching, key=lambda each: (-len(each.spec.node_selector), each.key.name), default=None)


# Checks.


def faults(cluster: Cluster, coming: Mapping[Key, Manifest]) -> Iterator[Fault]:
    """What is wrong with an apply, as far as it takes the nodes or other objects to tell."""
    before = _applied(cluster)
    changed = {key: each for key, each in coming.items() if isinstance(each, CpuPools) and each != before.get(key)}
    after = before | changed
    for node in cluster.nodes.values() if changed else ():
        if (chosen := _followed(node, after.values())) and chosen.key in changed:
            try:
                divide(chosen.spec, node.record.info.cores)
            except Invalid as error:
                yield chosen.key, error.path, f"{node.key} {error.message}"
    for key, manifest in coming.items():
        for path, pool, cause in _misuses(manifest, after.values()):
            yield key, (*path, "cpuPools", pool), cause
    waiting = (each for each in cluster.objects.values() if isinstance(each, Workload) and cluster.lines.of(each.key))
    for workload in waiting if changed else ():
        for _, pool, cause in () if workload.key in coming else _misuses(workload.manifest, after.values()):
            for key in (key for key, each in changed.items() if pool in each.spec.pools):
                yield key, ("spec", "pools", pool), f"{workload.key} waits for this pool, and {cause}"


def _misuses(manifest: Document, applied: Iterable[CpuPools]) -> Iterator[tuple[FieldPath, str, str]]:
    """A name may have another type on other nodes, so a request is wrong only if it is wrong everywhere."""
    for path, task in tasks_in(manifest).items():
        for pool in task.cpu_pools:
            types = {each.spec.pools[pool].type for each in applied if pool in each.spec.pools}
            if types == {CpuPoolType.DEFAULT}:
                yield path, pool, f'"{pool}" is the default pool, which tasks get by asking for none. Remove it.'
            elif types and CpuPoolType.SHARED not in types and (text := fractions(task).get(pool)):
                cause = f'"{text}" is a fraction of a core, and "{pool}" is an exclusive pool'
                yield path, pool, f"{cause}. Ask for whole cores, or use the shared pool."


# Views.


def pools_status(cluster: Cluster, record: Stored) -> CpuPoolsStatus:
    assert isinstance(record.manifest, CpuPools)
    selector = record.manifest.spec.node_selector.items()
    matching = [node for _, node in sorted(cluster.nodes.items()) if matches(node, selector)]
    own = [node for node in matching if node.cpus.source == record.key.name]
    status = CpuPoolsStatus(
        state=State.READY,
        observed_generation=record.generation,
        nodes=[node.record.info.name for node in own if node.cpus.division],
    )
    if unfit := [node for node in own if node.cpus.problem]:
        status.state, status.reason = State.FAILED, Reason.POOLS_UNFIT
        status.message = f"{unfit[0].key} has no pools, as it {unfit[0].cpus.problem}"
    elif late := [node for node in own if node.link and node.link.layout_in_force != node.cpus.now.layout]:
        status.state, status.message = State.STARTING, f"{late[0].key} has yet to move its tasks."
    elif held := next(((node, cpus) for node in own if (cpus := _held_astray(node))), None):
        status.reason = Reason.CORES_HELD
        status.message = f"On {held[0].key}, CPU {show_cpus(held[1])} stays with its holder until that ends."
    elif weak := [node for node in own if not node.record.info.has_cpusets]:
        status.reason, status.message = Reason.NOT_ENFORCED, not_enforced(weak[0])
    elif others := [node for node in matching if node.cpus.source != record.key.name]:
        status.message = f'{others[0].key} matches, but follows CpuPools "{others[0].cpus.source}".'
    elif not matching:
        status.message = "No node matches its selector."
    return status


def not_enforced(node: Node) -> str:
    return f"{node.key} may make no cpusets, so it pins by affinity, which a task can undo, and binds no memory."


def _held_astray(node: Node) -> set[int]:
    """Held CPUs that no exclusive pool has any more."""
    exclusive = {cpu for cores in node.cpus.when_empty.exclusive.values() for core in cores for cpu in core.threads}
    return node.cpus.holders.keys() - exclusive


def cpus_view(node: Node) -> CpusView:
    cpus, division = node.cpus, node.cpus.division

    def view(core: Core) -> CoreView:
        pool = division.pool_of.get(core) if division else IMPLIED_DEFAULT
        shown = CoreView(cpus=show_cpus(core.threads), numa=core.numa, cache=core.cache, pool=pool)
        if attempt := next(filter(None, map(cpus.holders.get, core.threads)), None):
            key = node.attempts[attempt].launch.workload
            shown.holder, shown.attempt = f"{key.kind.lower()}/{key.namespace}/{key.name}", attempt
        return shown

    return CpusView(
        source=cpus.source if division else None,
        enforced=node.record.info.has_cpusets,
        types=dict(division.types) if division else {IMPLIED_DEFAULT: CpuPoolType.DEFAULT},
        shared=show_cpus(cpus.now.layout.shared) if division and division.named(CpuPoolType.SHARED) else "",
        default=show_cpus(cpus.now.layout.default),
        cores=list(map(view, node.record.info.cores)),
    )
