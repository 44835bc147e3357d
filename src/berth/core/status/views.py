"""Objects as the API shows them, computed from the records at the moment of asking."""

from collections.abc import Iterator

from berth.core.kinds.catalog import policy_of
from berth.core.kinds.progress import state_of
from berth.core.nodes import cpu_pools, quarantine
from berth.core.records import SLOTS_PER_STAGE, PoolRecord, Stored, Workload
from berth.core.scheduling.placement.room import pool_size
from berth.core.scheduling.status import queue_status
from berth.core.snapshots import replication
from berth.core.state import Cluster, Node, worker_name
from berth.model.api.status import (
    NodeStatus,
    Object,
    ObjectMetadata,
    PastAttempt,
    PoolStatus,
    Reason,
    State,
    Status,
    WorkerStatus,
)
from berth.model.attempts import Phase
from berth.model.names import Key, Kind
from berth.model.quantities import show_amounts
from berth.model.spec.manifests import Secret

DERIVED_KINDS = (Kind.NODE, Kind.WORKER)
"""Kinds that nobody applies. They are listed from memory."""


def view(cluster: Cluster, key: Key) -> Object | None:
    """An object that is in memory, or is derived from what is."""
    if key.kind is Kind.NODE:
        return _node(cluster, cluster.nodes[key.name]) if key.name in cluster.nodes else None
    if key.kind is Kind.WORKER:
        pool, index = rank(key)
        return _worker(cluster, pool, index) if index >= 0 else None
    record = cluster.objects.get(key)
    return view_record(cluster, record) if record else None


def view_record(cluster: Cluster, record: Stored) -> Object:
    manifest, metadata = record.manifest, record.manifest.metadata
    return Object(
        kind=record.key.kind,
        metadata=ObjectMetadata(
            name=metadata.name,
            namespace=record.key.namespace or None,
            labels=metadata.labels,
            generation=record.generation,
            uid=record.uid,
            created_at=cluster.moment(record.created_at),
        ),
        spec={"keys": list(manifest.spec.data)} if isinstance(manifest, Secret) else manifest.spec,
        status=_status(cluster, record),
    )


def derived_keys(cluster: Cluster, kind: Kind) -> Iterator[Key]:
    """All nodes or all workers, in the order in which they are listed."""
    if kind is Kind.NODE:
        yield from (Key.of(kind, name) for name in sorted(cluster.nodes))
        return
    applied = {key.name for key in cluster.objects if key.kind is Kind.WORKER_POOL}
    for pool in sorted(applied | set(cluster.workers)):
        indexes = {*range(pool_size(cluster, pool)), *cluster.workers.get(pool, ())}
        yield from (Key.of(kind, worker_name(pool, index)) for index in sorted(indexes))


def rank(key: Key) -> tuple[str, int]:
    """The order of `derived_keys`, in which a pool's tenth worker comes after its ninth."""
    pool, _, index = key.name.rpartition("-")
    numbered = key.kind is Kind.WORKER and index.isdecimal() and len(index) < 10
    return (pool, int(index)) if numbered else (key.name, -1)


def history(cluster: Cluster, record: Stored | None) -> list[PastAttempt]:
    if not isinstance(record, Workload):
        return []
    attempts = [
        PastAttempt(
            index=index % SLOTS_PER_STAGE,
            stage=past.stage,
            attempt=past.attempt,
            generation=past.generation,
            node=past.node,
            began_at=cluster.moment(past.began_at),
            ended_at=cluster.moment(past.ended_at),
            reason=past.ending.reason,
            message=past.ending.message,
            exit_code=past.ending.exit_code,
        )
        for index, slot in record.slots.items()
        for past in slot.history
    ]
    return sorted(attempts, key=lambda past: past.began_at)


def _status(cluster: Cluster, record: Stored) -> Status:
    if isinstance(record, Workload):
        return policy_of(record).status(cluster, record)
    if record.key.kind is Kind.QUEUE:
        return queue_status(cluster, cluster.ledger.accounts[record.key.name], record.generation)
    if record.key.kind is Kind.CPU_POOLS:
        return cpu_pools.pools_status(cluster, record)
    if not isinstance(record, PoolRecord):
        return Status(state=State.READY, observed_generation=record.generation)
    name = record.key.name
    return PoolStatus(
        state=State.READY,
        observed_generation=record.generation,
        workers=pool_size(cluster, name),
        busy=len(cluster.workers.get(name, ())),
        waiting=cluster.lines.waiting_for(name),
    )


def _worker(cluster: Cluster, pool: str, index: int) -> Object | None:
    status = WorkerStatus(state=State.READY, pool=pool, observed_generation=1)
    if attempt := cluster.workers.get(pool, {}).get(index):
        actor, node = cluster.objects[attempt.launch.workload], cluster.nodes[attempt.node].record
        status.state = state_of(cluster, attempt)
        status.actor = f"{actor.key.namespace}/{actor.manifest.metadata.name}"
        status.node, status.observed_at = node.info.name, cluster.moment(node.heard_at)
    elif index >= pool_size(cluster, pool):
        return None
    metadata = ObjectMetadata(name=worker_name(pool, index))
    return Object(kind=Kind.WORKER, metadata=metadata, spec={"pool": pool}, status=status)


def _node(cluster: Cluster, node: Node) -> Object:
    record, info = node.record, node.record.info
    capacity = info.capacity | node.cpus.now.capacity
    status = NodeStatus(
        state=State.READY if node.takes_work else State.UNKNOWN,
        observed_generation=1,
        observed_at=cluster.moment(record.heard_at),
        capacity=show_amounts(capacity),
        used=show_amounts({resource: node.used[resource] for resource in capacity}),
        runtimes=sorted(info.runtimes),
        releases={str(runtime): each for runtime, each in info.releases.items()},
        router=info.router,
        taints=info.taints,
        cordoned=record.cordoned,
        version=info.version,
        only_copies=len(replication.only_on(cluster, node)),
        cpus=cpu_pools.cpus_view(node),
        lost=[attempt.id for attempt in node.attempts.values() if attempt.phase is Phase.LOST],
    )
    if record.absence:
        status.reason, status.message = record.absence.reason, record.absence.message
        if node.link and record.absence.reason is Reason.NODE_LEFT:
            status.state = State.STOPPING
    elif node.link is None:
        status.message = "Its link is down. Its tasks count as running until its lease ends."
    elif record.cordoned:
        leaving = sum(attempt.vacate for attempt in node.attempts.values())
        status.reason = Reason.DRAINING if leaving else Reason.CORDONED
        status.message = f"Tasks still to leave: {leaving}." if leaving else "It takes no new work."
    elif node.set_aside:
        status.reason, status.message = Reason.SET_ASIDE, quarantine.WHY
    elif node.cpus.problem:
        status.reason = Reason.POOLS_UNFIT
        status.message = f'CpuPools "{node.cpus.source}" does not suit it, as it {node.cpus.problem}'
    elif node.troubles:
        status.reason, status.message = Reason.HOST_ERROR, "\n".join(trouble.message for trouble in node.troubles)
    metadata = ObjectMetadata(
        name=info.name, labels=info.labels, uid=record.uid, created_at=cluster.moment(record.created_at)
    )
    return Object(kind=Kind.NODE, metadata=metadata, spec={}, status=status)
