"""The status of nodes and of CpuPools."""

from collections.abc import Iterator

from berth.core.nodes.cpu_pools import redivide
from berth.core.placement.room import matches
from berth.core.policy.base import DerivedPolicy, Notes, Policy
from berth.core.policy.handlers import Handlers
from berth.core.records.objects import SchedulingRecord
from berth.core.snapshots import replication
from berth.core.state.cluster import Cluster
from berth.core.state.cpus import IMPLIED_DEFAULT
from berth.core.state.nodes import Node
from berth.core.volumes import holders
from berth.core.workloads import quarantine
from berth.core.workloads.status import not_enforced
from berth.model.api.status import (
    Action,
    CoreView,
    CpusView,
    NodeStatus,
    Object,
    ObjectMetadata,
    Reason,
    State,
    Status,
    WarmView,
)
from berth.model.attempts import Phase
from berth.model.cpus import Core, show_cpus
from berth.model.names import Key, Kind
from berth.model.quantities import MEMORY, show_amount, show_amounts
from berth.model.spec.cluster_objects import CpuPools, CpuPoolType


class NodePolicy(DerivedPolicy):
    status_type = NodeStatus
    actions = (Action.CORDON, Action.UNCORDON, Action.DRAIN, Action.DELETE)

    def keys(self, cluster: Cluster, /) -> Iterator[Key]:
        return (Key.of(Kind.NODE, name) for name in sorted(cluster.nodes))

    def view(self, cluster: Cluster, key: Key, /) -> Object | None:
        return _view(cluster, cluster.nodes[key.name]) if key.name in cluster.nodes else None

    def explain(self, cluster: Cluster, record: None, status: Status, target: str, /) -> Notes:
        releases = status.releases.values() if isinstance(status, NodeStatus) else ()
        advice = next((f"On that node: {each.mend}" for each in releases if each.mend), None)
        lines = [risk for each in releases for risk in each.risks.values()]
        if isinstance(status, NodeStatus) and status.unsaved_volumes and status.state is State.UNKNOWN:
            lines.append(f"It alone has the latest data of {status.unsaved_volumes} volumes, whose work waits for it.")
            advice = f"Bring it back, or run `berth volume recover node/{target}` to go on from their last copies."
        return Notes(after=lines, advice=advice)


def _view(cluster: Cluster, node: Node) -> Object:
    record, info = node.record, node.record.info
    capacity = info.capacity | node.cpus.now.capacity
    status = NodeStatus(
        state=State.READY if node.takes_work else State.UNKNOWN,
        observed_generation=1,
        observed_at=cluster.moment(record.heard_at),
        capacity=show_amounts(capacity),
        used=show_amounts({resource: node.used[resource] for resource in capacity}),
        warm=_warm_view(node),
        disks=node.disks,
        runtimes=sorted(info.runtimes),
        releases={str(runtime): each for runtime, each in info.releases.items()},
        router=info.router,
        taints=info.taints,
        cordoned=record.cordoned,
        version=info.version,
        only_copies=len(replication.only_on(cluster, node)),
        unsaved_volumes=len(holders.unsaved_on(cluster, node)),
        cpus=_cpus_view(node),
        lost=[attempt.id for attempt in node.attempts.values() if attempt.phase is Phase.LOST],
    )
    if record.absence:
        status.reason, status.message = record.absence.reason, record.absence.message
        if node.link and record.absence.reason is Reason.NODE_LEFT:
            status.state = State.STOPPING
    elif node.link is None:
        status.message = "Its link is down. Its tasks count as running until its lease ends."
    elif record.cordoned:
        leaving = sum(attempt.draining for attempt in node.attempts.values())
        status.reason = Reason.DRAINING if leaving else Reason.CORDONED
        status.message = f"Tasks still to leave: {leaving}." if leaving else "It takes no new work."
    elif node.quarantined:
        status.reason, status.message = Reason.SET_ASIDE, quarantine.WHY
    elif node.cpus.problem:
        status.reason = Reason.POOLS_UNFIT
        status.message = f'CpuPools "{node.cpus.source}" does not suit it, as it {node.cpus.problem}'
    elif node.troubles:
        status.reason, status.message = Reason.HOST_ERROR, "\n".join(trouble.message for trouble in node.troubles)
    if node.full_disks:
        # What an admin has asked for stays the reason. A full disk is the likely cause of the other two.
        if status.reason in (None, Reason.HOST_ERROR, Reason.SET_ASIDE):
            status.reason = Reason.DISK_PRESSURE
        status.message = "\n".join(filter(None, (*(disk.describe() for disk in node.full_disks), status.message)))
    created_at = cluster.moment(record.created_at)
    metadata = ObjectMetadata(name=info.name, labels=info.labels, uid=record.uid, created_at=created_at)
    return Object(kind=Kind.NODE, metadata=metadata, spec={}, status=status)


def _warm_view(node: Node) -> WarmView | None:
    if not (node.link and (pools := node.link.pools)):
        return None
    memory = show_amount(MEMORY, -(-pools.memory_bytes >> 20) << 20)
    return WarmView(instances=pools.instances, spares=pools.spares, memory=memory)


def _cpus_view(node: Node) -> CpusView:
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


class CpuPoolsStatus(Status, kw_only=True):
    nodes: list[str] = []
    """Those whose CPUs it divides."""


class CpuPoolsHandlers(Handlers):
    def on_changed(self, cluster: Cluster) -> None:
        redivide(cluster, cluster.nodes.values())

    on_resumed = on_changed


class CpuPoolsPolicy(Policy[SchedulingRecord]):
    record, status_type, handlers = SchedulingRecord, CpuPoolsStatus, CpuPoolsHandlers()

    def status(self, cluster: Cluster, record: SchedulingRecord, /) -> CpuPoolsStatus:
        assert isinstance(record.manifest, CpuPools)
        selector = record.manifest.spec.node_selector.items()
        matching = [node for _, node in sorted(cluster.nodes.items()) if matches(node, selector)]
        own = [node for node in matching if node.cpus.source == record.key.name]
        names = [node.record.info.name for node in own if node.cpus.division]
        status = CpuPoolsStatus(state=State.READY, observed_generation=record.generation, nodes=names)
        if unfit := [node for node in own if node.cpus.problem]:
            status.state, status.reason = State.FAILED, Reason.POOLS_UNFIT
            status.message = f"{unfit[0].key} has no pools, as it {unfit[0].cpus.problem}"
        elif late := [node for node in own if node.link and node.link.layout_in_force != node.cpus.now.layout]:
            status.state, status.message = State.STARTING, f"{late[0].key} has yet to move its tasks."
        elif held := next(((node, cpus) for node in own if (cpus := _held_outside_pools(node))), None):
            status.reason = Reason.CORES_HELD
            status.message = f"On {held[0].key}, CPU {show_cpus(held[1])} stays with its holder until that ends."
        elif weak := [node for node in own if not node.record.info.has_cpusets]:
            status.reason, status.message = Reason.NOT_ENFORCED, not_enforced(weak[0])
        elif others := [node for node in matching if node.cpus.source != record.key.name]:
            status.message = f'{others[0].key} matches, but follows CpuPools "{others[0].cpus.source}".'
        elif not matching:
            status.message = "No node matches its selector."
        return status


def _held_outside_pools(node: Node) -> set[int]:
    """Held CPUs that no exclusive pool has any more."""
    exclusive = {cpu for cores in node.cpus.when_empty.exclusive.values() for core in cores for cpu in core.threads}
    return node.cpus.holders.keys() - exclusive


POLICIES = {Kind.NODE: NodePolicy(), Kind.CPU_POOLS: CpuPoolsPolicy()}
