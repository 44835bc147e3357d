"""Objects as the API shows them, computed from the records at the moment of asking."""

from berth.core.policy.base import DerivedPolicy, policy_for
from berth.core.records.objects import SLOTS_PER_STAGE, Stored, Workload
from berth.core.state.cluster import Cluster
from berth.model.api.status import Object, ObjectMetadata, PastAttempt
from berth.model.names import Key, Kind


def view(cluster: Cluster, key: Key) -> Object | None:
    """An object that is in memory, or is derived from what is."""
    if key.kind.derived:
        return derived(cluster, key.kind).view(cluster, key)
    record = cluster.objects.get(key)
    return view_record(cluster, record) if record else None


def derived(cluster: Cluster, kind: Kind) -> DerivedPolicy:
    policy: DerivedPolicy = cluster.policies[kind]
    return policy


def view_record(cluster: Cluster, record: Stored) -> Object:
    manifest, metadata = record.manifest, record.manifest.metadata
    return Object(
        kind=record.key.kind,
        metadata=ObjectMetadata(
            name=metadata.name,
            namespace=record.key.namespace or None,
            labels=metadata.labels,
            annotations=metadata.annotations,
            generation=record.generation,
            uid=record.uid,
            created_at=cluster.moment(record.created_at),
        ),
        spec=manifest.shown_spec,
        status=policy_for(cluster, record.key.kind).status(cluster, record),
    )


def history(cluster: Cluster, record: Stored | None) -> list[PastAttempt]:
    if not isinstance(record, Workload):
        return []
    attempts = [
        PastAttempt(
            index=index % SLOTS_PER_STAGE,
            stage=summary.stage,
            attempt=summary.attempt,
            generation=summary.generation,
            node=summary.node,
            began_at=cluster.moment(summary.began_at),
            ended_at=cluster.moment(summary.ended_at),
            reason=summary.ending.reason,
            message=summary.ending.message,
            exit_code=summary.ending.exit_code,
        )
        for index, slot in record.slots.items()
        for summary in slot.history
    ]
    return sorted(attempts, key=lambda summary: summary.began_at)
