"""Which snapshots and logs the records still refer to. Any other on a node is garbage, or has leaked."""

from collections.abc import Iterator
from typing import NamedTuple

from berth.core.records import SERVER, ActorRecord, JobRecord, Saved, Stored, Workload
from berth.core.state import Cluster
from berth.model.link.messages import LOG, SNAPSHOT, Leftover
from berth.model.names import Key


class Kept(NamedTuple):
    node: str
    leftover: Leftover
    owner: Key | None
    needed: bool = False
    """The records count on this very copy being there."""


def kept_by(record: Stored) -> Iterator[Kept]:
    if isinstance(record, Workload):
        for slot in record.slots.values():
            yield from (Kept(past.node, Leftover(LOG, past.attempt), record.key) for past in slot.history)
    if isinstance(record, ActorRecord | JobRecord):
        yield from _snapshots(record.key, record.snapshots)


def kept_for_live_work(cluster: Cluster) -> Iterator[Kept]:
    for revision in cluster.revisions.values():
        yield from _snapshots(revision.template, revision.snapshots)
    for shared in cluster.shares.values():
        yield from (Kept(node, Leftover(SNAPSHOT, shared.id), None) for node in shared.nodes)
    for attempt in cluster.attempts.values():
        yield Kept(attempt.node, Leftover(LOG, attempt.id), attempt.launch.workload)


def _snapshots(owner: Key, snapshots: list[Saved]) -> Iterator[Kept]:
    for saved in snapshots:
        leftover = Leftover(SNAPSHOT, saved.snapshot.id)
        yield Kept(SERVER, leftover, owner, needed=saved.stored)
        yield from (Kept(node, leftover, owner, needed=not saved.stored) for node in saved.nodes)
