"""Which snapshots, disks and logs the records still refer to. Any other on a node is garbage, or has leaked."""

from collections.abc import Iterator
from typing import NamedTuple

from berth.core.records.cluster import SERVER
from berth.core.records.objects import KindRow, Stored, Workload
from berth.core.state.cluster import Cluster
from berth.model.link.messages import DISK, LOG, SNAPSHOT, Artifact
from berth.model.names import Key


class FileRef(NamedTuple):
    node: str
    artifact: Artifact
    owner: Key | None
    needed: bool = False
    """The records count on this very copy being there."""


def files_of(record: Stored) -> Iterator[FileRef]:
    if isinstance(record, Workload):
        for slot in record.slots.values():
            yield from (FileRef(summary.node, Artifact(LOG, summary.attempt), record.key) for summary in slot.history)
    yield from _snapshots(record)
    for volume in record.volumes:
        yield from (FileRef(each.node, Artifact(DISK, each.disk), record.key) for each in volume.replicas)
        if volume.node and volume.disk:
            needed = volume.required and not volume.missing  # Of one that is known to be missing, its status tells.
            yield FileRef(volume.node, Artifact(DISK, volume.disk), record.key, needed)
        if volume.node and volume.copying:
            ordered = Artifact(SNAPSHOT, volume.copying.snapshot)
            yield from (FileRef(holder, ordered, record.key) for holder in (volume.node, SERVER))


def files_of_live_work(cluster: Cluster) -> Iterator[FileRef]:
    yield from (file for row in cluster.side_rows() for file in _snapshots(row))
    for shared in cluster.files.shared.values():
        yield from (FileRef(node, Artifact(SNAPSHOT, shared.id), None) for node in shared.nodes)
    for attempt in cluster.attempts.values():
        yield FileRef(attempt.node, Artifact(LOG, attempt.id), attempt.launch.workload)
        yield from (FileRef(attempt.node, Artifact(DISK, each.disk), None) for each in attempt.launch.volumes)


def _snapshots(row: KindRow) -> Iterator[FileRef]:
    yield from (FileRef(SERVER, Artifact(SNAPSHOT, draft), row.key) for draft in row.drafts)
    for saved in row.all_snapshots:
        owner, artifact = row.key, Artifact(SNAPSHOT, saved.snapshot.id)
        yield FileRef(SERVER, artifact, owner, needed=saved.stored)
        yield from (FileRef(node, artifact, owner, needed=not saved.stored) for node in saved.nodes)
