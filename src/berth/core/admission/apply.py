"""Apply and delete. All checks come before any change, so a refusal leaves everything as it was."""

from collections.abc import Sequence
from itertools import groupby

from berth.core.admission.review import Review
from berth.core.events import DeleteAsked
from berth.core.nodes import maintenance
from berth.core.policy.base import policy_for, policy_of
from berth.core.records.objects import Stored, VolumeRecord, Workload
from berth.core.state.cluster import Cluster
from berth.core.volumes import admission, holders
from berth.core.workloads import dependencies, images
from berth.core.workloads.references import users_of
from berth.model.api.status import Applied
from berth.model.errors import Conflict
from berth.model.names import ROUTED, Key, Kind
from berth.model.spec.manifests import Manifest


def concerned(manifest: Manifest) -> list[Key]:
    """The objects, of the kinds that can be dormant, on which applying a manifest depends."""
    key = manifest.key
    namesakes = [key._replace(kind=kind) for kind in ROUTED if key.kind.routed and kind is not key.kind]
    needed = [each for name in manifest.depends_on for each in dependencies.candidates(key, name)]
    return [key, *(each for each in (*namesakes, *needed, *manifest.targets) if each.kind.dormant)]


def apply(cluster: Cluster, manifests: Sequence[Manifest], by: str | None = None) -> None:
    review, order = Review(cluster, manifests), list(cluster.policies)
    if review.implied:
        apply(cluster, review.implied, by)
    changes = (pair for pair in zip(manifests, review.results, strict=True) if pair[1].outcome != "unchanged")
    for kind, alike in groupby(sorted(changes, key=lambda pair: order.index(pair[0].kind)), lambda pair: pair[0].kind):
        for manifest, result in alike:
            _store(cluster, manifest, result, by, restarted=manifest.key in review.restarted)
        policy_for(cluster, kind).handlers.on_changed(cluster)
    for key, source in review.restarted.items():
        if key not in review.coming and (workload := cluster.workload(key)):
            restart(cluster, workload, source, by)


def restart(cluster: Cluster, workload: Workload, source: Key, by: str | None) -> None:
    """Something that its spec refers to has changed."""
    workload.generation += 1
    cluster.save(workload)
    cluster.record_event(workload.key, "Configured", f"Generation {workload.generation}, as {source} changed.", by=by)
    policy_of(cluster, workload).handlers.on_applied(cluster, workload, None)


def _store(cluster: Cluster, manifest: Manifest, result: Applied, by: str | None, *, restarted: bool) -> None:
    key, record = manifest.key, cluster.objects.get(manifest.key)
    before, respecified = record.manifest if record else None, record is None or record.generation != result.generation
    if record is None:
        record = policy_for(cluster, key.kind).record(manifest=manifest, uid=cluster.new_id(), created_at=cluster.now)
    record.manifest, record.generation = manifest, result.generation
    cluster.save(record)
    cluster.record_event(key, result.outcome.title(), f"Generation {result.generation}.", by=by)
    if manifest.tcp_port != (before and before.tcp_port):
        cluster.routes.set_tcp_port(key.host, manifest.tcp_port)
    if isinstance(record, Workload) and respecified:
        policy_of(cluster, record).handlers.on_applied(cluster, record, None if restarted else before)


def losses(cluster: Cluster, event: DeleteAsked) -> list[str]:
    """What a deletion would take with it, in sentences."""
    if event.key.kind is Kind.NODE:
        return maintenance.losses(cluster, event.key)
    return admission.fates_of_own(cluster, event.key) if event.volumes else []


def delete(cluster: Cluster, key: Key, by: str | None, *, volumes: bool = False) -> None:
    (policy := policy_for(cluster, key.kind)).validate_delete(key)
    if volumes and key not in cluster.objects and key in cluster.volumes.claims:
        for left in cluster.volumes.claims[key].values():
            admission.refuse_if_lent(cluster, left)
        admission.delete_own(cluster, key, by)
        return
    if isinstance(record := cluster.require(Stored, key), Workload):
        record.deleting, record.deleting_volumes = True, record.deleting_volumes or volumes
        cluster.save(record)
        cluster.record_event(key, "DeleteAsked", "It is to be deleted.", by=by)
        return
    if user := next(users_of(cluster, {key}), None):
        raise Conflict(f"{key} is used by {user[0].key}. Change or delete that first.")
    if dependents := cluster.dependents.referring_to(key):
        raise Conflict(f"{key} is used by {dependents[0]}. Change or delete that first.")
    if key.kind is Kind.IMAGE and (followers := images.followers(cluster, key)):
        raise Conflict(f"{key} is used by {followers[0].key}. Change or delete that first.")
    if isinstance(record, VolumeRecord):
        admission.validate_delete(cluster, record)
    cluster.erase(record)
    holders.release_all(cluster, record)
    cluster.record_event(key, "Deleted", "It is gone.", by=by)
    policy.handlers.on_changed(cluster)
