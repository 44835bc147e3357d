"""WorkerPools, which bound how many actors are awake, and their Workers. The scheduler counts who holds which."""

from collections.abc import Iterator

from berth.core.admission.apply import apply
from berth.core.placement.room import pool_size
from berth.core.policy.base import DerivedPolicy, Policy
from berth.core.policy.handlers import Handlers
from berth.core.records.objects import PoolRecord
from berth.core.state.cluster import Cluster
from berth.core.state.usage import worker_name
from berth.core.workloads.status import state_of
from berth.model.api.status import Object, ObjectMetadata, State, Status
from berth.model.errors import Invalid
from berth.model.names import DEFAULT_POOL, Key, Kind
from berth.model.spec.cluster_objects import WorkerPool
from berth.model.spec.manifests import Metadata


class PoolStatus(Status, kw_only=True):
    workers: int = 0
    busy: int = 0
    waiting: int = 0


class WorkerStatus(Status, kw_only=True):
    pool: str
    actor: str | None = None
    node: str | None = None


_DEFAULT = Key.of(Kind.WORKER_POOL, DEFAULT_POOL)


class PoolHandlers(Handlers):
    def on_changed(self, cluster: Cluster) -> None:
        """A pool's selector is part of its actors' demand, so those who wait must ask again."""
        cluster.dirty.schedule = True
        for group in cluster.pending.all():
            if group.request.evicts_idle:
                cluster.dirty.workloads |= dict.fromkeys(waiter.key for waiter in group.waiters)

    def on_nodes_changed(self, cluster: Cluster) -> None:
        cluster.mark_changed(_DEFAULT)

    def on_resumed(self, cluster: Cluster) -> None:
        if _DEFAULT not in cluster.objects:
            apply(cluster, [WorkerPool(metadata=Metadata(name=DEFAULT_POOL))])


class PoolPolicy(Policy[PoolRecord]):
    record, status_type, handlers = PoolRecord, PoolStatus, PoolHandlers()

    def validate_delete(self, key: Key, /) -> None:
        if key == _DEFAULT:
            raise Invalid(f"{key} always exists. Apply it with `workers: 0` to stop its use.")

    def status(self, cluster: Cluster, pool: PoolRecord, /) -> PoolStatus:
        return PoolStatus(
            state=State.READY,
            observed_generation=pool.generation,
            workers=pool_size(cluster, pool.key.name),
            busy=len(cluster.pools.taken.get(pool.key.name, ())),
            waiting=cluster.pending.waiting_for(pool.key.name),
        )


class WorkerPolicy(DerivedPolicy):
    status_type, actions = WorkerStatus, ()

    def validate_delete(self, key: Key, /) -> None:
        raise Invalid("A Worker is a place in its pool, and cannot be deleted. Apply the pool with fewer workers.")

    def keys(self, cluster: Cluster, /) -> Iterator[Key]:
        for pool in sorted({*(each.key.name for each in cluster.settings(WorkerPool)), *cluster.pools.taken}):
            indexes = {*range(pool_size(cluster, pool)), *cluster.pools.taken.get(pool, ())}
            yield from (Key.of(Kind.WORKER, worker_name(pool, index)) for index in sorted(indexes))

    def rank(self, key: Key, /) -> tuple[str, int]:
        """A pool's tenth worker comes after its ninth."""
        pool, _, index = key.name.rpartition("-")
        return (pool, int(index)) if index.isdecimal() and len(index) < 10 else (key.name, -1)

    def view(self, cluster: Cluster, key: Key, /) -> Object | None:
        pool, index = self.rank(key)
        status = WorkerStatus(state=State.READY, pool=pool, observed_generation=1)
        if attempt := cluster.pools.taken.get(pool, {}).get(index):
            actor, node = cluster.objects[attempt.launch.workload], cluster.nodes[attempt.node].record
            status.state = state_of(cluster, attempt)
            status.actor = f"{actor.key.namespace}/{actor.manifest.metadata.name}"
            status.node, status.observed_at = node.info.name, cluster.moment(node.heard_at)
        elif not 0 <= index < pool_size(cluster, pool):
            return None
        metadata = ObjectMetadata(name=worker_name(pool, index))
        return Object(kind=Kind.WORKER, metadata=metadata, spec={"pool": pool}, status=status)
