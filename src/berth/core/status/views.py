"""Objects as the API shows them, computed from the records at the moment of asking."""

from berth.core.policy.base import DerivedPolicy, policy_for
from berth.core.records.images import ImageRecord
from berth.core.records.objects import SLOTS_PER_STAGE, Stored, Workload
from berth.core.state.cluster import Cluster
from berth.core.workloads.images import versions
from berth.model.api.status import Object, ObjectMetadata, PastAttempt, Reason, Status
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
        status=_status(cluster, record),
    )


def _status(cluster: Cluster, record: Stored) -> Status:
    status = policy_for(cluster, record.key.kind).status(cluster, record)
    if missing := _missing_snapshots(cluster, record):
        words = (
            f"The server's snapshot store lacks {missing[0]}{f' and {len(missing) - 1} more' * (len(missing) > 1)}, "
            "which it needs. Put the store's files back, or restore a backup that has them."
        )
        if status.reason in (None, Reason.ROLLED_BACK):
            status.reason = Reason.SNAPSHOT_MISSING
        status.message = f"{status.message}\n{words}" if status.message else words
    return status


def _missing_snapshots(cluster: Cluster, record: Stored) -> list[str]:
    """Of its own snapshots, its volumes' copies, or its image's layer."""
    if not cluster.files.missing:
        return []
    version = versions(cluster).get(record.version or "") if isinstance(record, ImageRecord) else None
    return sorted({each.snapshot.id for each in (version or record).all_snapshots} & cluster.files.missing)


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
