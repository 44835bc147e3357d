"""Apply and delete. All checks come before any change, so a refusal leaves everything as it was."""

from collections.abc import Sequence

from berth.core import dependencies
from berth.core.admission.review import Review, users_of
from berth.core.kinds.catalog import RECORDS, policy_of
from berth.core.nodes import cpu_pools
from berth.core.records import PoolRecord, Stored, Workload
from berth.core.state import Cluster
from berth.model.errors import Conflict, Invalid, NotFound
from berth.model.names import DEFAULT_POOL, ROUTED, Key, Kind
from berth.model.spec.manifests import CronJob, Manifest, Metadata, WorkerPool
from berth.model.spec.specs import JobSpec, ServiceSpec

_SCHEDULING = (Kind.QUEUE, Kind.FLAVOR, Kind.TOPOLOGY)
_STANDING = (Kind.QUEUE_ALIAS, Kind.PRIORITY_CLASS)


def concerned(manifest: Manifest) -> list[Key]:
    """The objects, of the kinds that can be dormant, on which applying a manifest depends."""
    key = manifest.key
    spec = manifest.spec.job if isinstance(manifest, CronJob) else manifest.spec
    names = spec.depends_on if isinstance(spec, ServiceSpec | JobSpec) else {}
    namesakes = [key._replace(kind=Kind.ACTOR)] if key.kind in ROUTED and key.kind is not Kind.ACTOR else []
    return [key, *namesakes, *(dependencies.candidates(key, name)[1] for name in names)]


def apply(cluster: Cluster, manifests: Sequence[Manifest], by: str | None = None) -> None:
    review, order = Review(cluster, manifests), list(RECORDS)
    if review.implied:
        apply(cluster, review.implied, by)
    for manifest, result in sorted(
        zip(manifests, review.results, strict=True), key=lambda pair: order.index(pair[0].kind)
    ):
        if result.outcome == "unchanged":
            continue
        record = cluster.objects.get(manifest.key)
        respecified = record is None or record.generation != result.generation
        before = record.manifest if record and manifest.key not in review.restarted else None
        if record is None:
            record = RECORDS[manifest.kind](manifest=manifest, uid=cluster.new_id(), created_at=cluster.now)
        record.manifest, record.generation = manifest, result.generation
        cluster.save(record)
        cluster.announce(manifest.key, result.outcome.title(), f"Generation {result.generation}.", by=by)
        if (
            isinstance(record, Workload)
            and respecified
            and not (before and policy_of(record).is_retuned(before, record))
        ):
            policy_of(record).applied(cluster, record)
        if isinstance(record, PoolRecord):
            _pool_changed(cluster)
    if any(result.kind in _SCHEDULING and result.outcome != "unchanged" for result in review.results):
        cluster.rebuild_ledger()
    if any(result.kind in _STANDING and result.outcome != "unchanged" for result in review.results):
        _standing_changed(cluster)
    if divided := {manifest.key for manifest in manifests if manifest.kind is Kind.CPU_POOLS}:
        cluster.cpu_pools |= divided
        cpu_pools.redivide(cluster, cluster.nodes.values())
    for key, source in review.restarted.items():
        if key not in review.coming and (workload := cluster.workload(key)):
            workload.generation += 1
            cluster.save(workload)
            cluster.announce(key, "Configured", f"Generation {workload.generation}, as {source} changed.", by=by)
            policy_of(workload).applied(cluster, workload)


def delete(cluster: Cluster, key: Key, by: str | None) -> None:
    record = require(cluster, key)
    if isinstance(record, Workload):
        record.deleting = True
        cluster.save(record)
        cluster.announce(key, "DeleteAsked", "It is to be deleted.", by=by)
        return
    if key == Key.of(Kind.WORKER_POOL, DEFAULT_POOL):
        raise Invalid(f"{key} always exists. Apply it with `workers: 0` to stop its use.")
    if user := next(users_of(cluster, {key}), None):
        raise Conflict(f"{key} is used by {user[0].key}. Change or delete that first.")
    cluster.erase(record)
    cluster.announce(key, "Deleted", "It is gone.", by=by)
    if key.kind in _STANDING:
        _standing_changed(cluster)
    if key.kind is Kind.CPU_POOLS:
        cluster.cpu_pools.remove(key)
        cpu_pools.redivide(cluster, cluster.nodes.values())
    if key.kind in _SCHEDULING:
        cluster.rebuild_ledger()
    if isinstance(record, PoolRecord):
        _pool_changed(cluster)


def require(cluster: Cluster, key: Key) -> Stored:
    if (record := cluster.objects.get(key)) is None:
        raise NotFound(f"{key} does not exist.")
    return record


def ensure_default_pool(cluster: Cluster) -> None:
    if cluster.pool(DEFAULT_POOL) is None:
        apply(cluster, [WorkerPool(metadata=Metadata(name=DEFAULT_POOL))])


def _pool_changed(cluster: Cluster) -> None:
    """A pool's selector is part of its actors' demand, so those who wait must ask again."""
    cluster.to_schedule = True
    for line in cluster.lines.all():
        if line.ask.may_evict:
            cluster.to_plan |= dict.fromkeys(arrival.key for arrival in line.arrivals)


def _standing_changed(cluster: Cluster) -> None:
    """What waits may belong in another line now. What runs stays in the queue that admitted it."""
    cluster.to_plan |= dict.fromkeys(key for key, record in cluster.objects.items() if isinstance(record, Workload))
