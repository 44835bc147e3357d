"""Which snapshots and logs the records still refer to. Any other on a node is garbage, or has leaked."""

from collections.abc import Iterator
from typing import NamedTuple

from berth.core.records.cluster import SERVER
from berth.core.records.objects import KindRow, SideRow, Stored, Workload
from berth.core.state.cluster import Cluster
from berth.model.link.messages import LOG, SNAPSHOT, Leftover
from berth.model.names import Key


class FileRef(NamedTuple):
    node: str
    leftover: Leftover
    owner: Key | None
    needed: bool = False
    """The records count on this very copy being there."""


def files_of(record: Stored) -> Iterator[FileRef]:
    if isinstance(record, Workload):
        for slot in record.slots.values():
            yield from (FileRef(summary.node, Leftover(LOG, summary.attempt), record.key) for summary in slot.history)
    yield from _snapshots(record)


def files_of_live_work(cluster: Cluster) -> Iterator[FileRef]:
    for table in (its for cls, its in cluster.tables.items() if issubclass(cls, SideRow)):
        yield from (file for row in table.values() for file in _snapshots(row))
    for shared in cluster.files.shared.values():
        yield from (FileRef(node, Leftover(SNAPSHOT, shared.id), None) for node in shared.nodes)
    for attempt in cluster.attempts.values():
        yield FileRef(attempt.node, Leftover(LOG, attempt.id), attempt.launch.workload)


def _snapshots(row: KindRow) -> Iterator[FileRef]:
    for saved in row.snapshots:
        owner, leftover = row.key, Leftover(SNAPSHOT, saved.snapshot.id)
        yield FileRef(SERVER, leftover, owner, needed=saved.stored)
        yield from (FileRef(node, leftover, owner, needed=not saved.stored) for node in saved.nodes)
