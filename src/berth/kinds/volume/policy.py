"""A Volume's status."""

from datetime import datetime

from berth.core.policy.base import Notes, Policy, Proposal
from berth.core.records.objects import VolumeRecord, VolumeState
from berth.core.state.cluster import Cluster
from berth.core.volumes import admission, holders
from berth.core.volumes import status as volume_status
from berth.model.api.status import Reason, State, Status
from berth.model.attempts import Ending
from berth.model.names import Key, Kind
from berth.model.quantities import MEMORY, amount
from berth.model.spec.cluster_objects import Volume


class VolumeStatus(Status, kw_only=True):
    node: str | None = None
    size_bytes: int | None = None
    """Of its disk, which grows when a task next starts with it."""
    used_bytes: int = 0
    """At its last copy."""
    copied_at: datetime | None = None
    """The server's copy has all that was written until then."""
    unsaved_since: datetime | None = None
    """What was written since is on its node alone. Absent while the copy is current."""
    users: list[str] = []
    """The workloads that have it now, as `kind/name`."""
    writer: str | None = None
    owner: str | None = None
    """The service or stream that it was made for, which may be gone."""


class VolumePolicy(Policy[VolumeRecord]):
    record, status_type = VolumeRecord, VolumeStatus

    def validate(self, proposal: Proposal, volume: Volume, /) -> None:
        if record := proposal.cluster.get(VolumeRecord, volume.key):
            admission.refuse_shrinking(proposal, volume.key, ("spec", "size"), volume.spec.size, record.volumes)
            if volume.spec.sparse != record.manifest.spec.sparse:
                proposal.refuse(
                    volume.key, ("spec", "sparse"), "this cannot be changed. Copy its files to a new Volume."
                )

    def status(self, cluster: Cluster, record: VolumeRecord, /) -> VolumeStatus:
        owner = record.owner and _reference(record.owner)
        status = VolumeStatus(state=State.READY, observed_generation=record.generation, owner=owner)
        if (volume := record.state) is None:
            return status
        view, writers = volume_status.view(cluster, record.key.name, volume), cluster.attempts.writing(volume.disk)
        status.node, status.size_bytes, status.used_bytes = view.node, view.size_bytes, view.used_bytes
        status.copied_at, status.unsaved_since = view.copied_at, view.unsaved_since
        disks = (volume.disk, *(each.disk for each in volume.replicas))
        users = (*writers, *(reader for disk in disks for reader in cluster.attempts.reading(disk)))
        status.users = sorted({_reference(each.launch.workload) for each in users})
        status.writer = _reference(writers[0].launch.workload) if writers else None
        if not volume.current and (node := holders.home(cluster, volume)):
            status.observed_at = cluster.moment(node.record.heard_at)
        if cause := volume_status.out_of_reach(cluster, record, volume):
            status.state = State.FAILED if volume.missing else State.UNKNOWN
            status.reason, status.message = Reason.VOLUME_LOST if volume.missing else Reason.NODE_LOST, cause.message
        elif (
            cause := volume_status.copy_failure(record, volume)
            or _growing(record, volume)
            or volume_status.nearly_full(cluster, record, volume)
        ):
            status.reason, status.message = cause.reason, cause.message
        return status

    def explain(self, cluster: Cluster, record: VolumeRecord, status: Status, target: str, /) -> Notes:
        assert isinstance(status, VolumeStatus)
        if record.state is None:
            return Notes(after=["It is empty, and gets a disk on the node where it is first used."])
        lines = [volume_status.describe(cluster, record, record.state)]
        if status.reason is not Reason.NEARLY_FULL and (
            full := volume_status.nearly_full(cluster, record, record.state)
        ):
            lines.insert(0, full.message)
        lines.append(f"It is used by {', '.join(status.users)}." if status.users else "Nothing has it now.")
        if record.owner and cluster.workload(record.owner) is None:
            lines.append(f"It is kept for {record.owner}, which finds it if it is applied again.")
        return Notes(after=lines)


def _reference(key: Key) -> str:
    return f"{key.kind.lower()}/{key.name}"


def _growing(record: VolumeRecord, volume: VolumeState) -> Ending | None:
    size = record.manifest.spec.size
    if volume.disk and amount(MEMORY, size) > (volume.size_bytes or 0):
        return Ending(Reason.UPDATING, f"It grows to {size} when a task next starts with it.")
    return None


POLICIES = {Kind.VOLUME: VolumePolicy()}
