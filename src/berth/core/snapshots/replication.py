"""Where snapshots are. Each is taken on a node, copied to the server behind its commit, and fetched from there."""

from collections.abc import Iterable

from msgspec.structs import replace

from berth.core.records.attempts import Attempt
from berth.core.records.cluster import SERVER, SharedSnapshot
from berth.core.records.objects import KindRow, SnapshotRef
from berth.core.state.cluster import Cluster
from berth.core.state.indexes import Unreplicated
from berth.core.state.nodes import Node
from berth.model.attempts import Snapshot, attempt_of
from berth.model.link.caches import CacheReport
from berth.model.link.messages import SNAPSHOT, Artifact
from berth.model.timeouts import stretched

COPY_TIMEOUT_S = stretched(30.0)


def commit(cluster: Cluster, owner: KindRow, attempt: Attempt, snapshot: Snapshot, revision: str = "") -> SnapshotRef:
    return commit_on(cluster, owner, cluster.nodes[attempt.node], snapshot, revision)


def commit_on(cluster: Cluster, owner: KindRow, node: Node, snapshot: Snapshot, revision: str = "") -> SnapshotRef:
    saved = SnapshotRef(
        snapshot=snapshot, revision=revision, nodes=[node.name], stored=cluster.shares_store(node), taken_at=cluster.now
    )
    if node.cached is not None:
        node.cached.add(snapshot.id)
    if not saved.stored:
        cluster.files.unreplicated[snapshot.id] = Unreplicated(saved, owner)
        cluster.nodes.news_for(node).upload.append(snapshot.id)
    return saved


def awaited_until(cluster: Cluster, snapshots: Iterable[SnapshotRef]) -> float | None:
    """When work stops waiting for the server to have these, and goes on without. None if it does not wait."""
    ends = (max(each.taken_at, cluster.resumed_at) + COPY_TIMEOUT_S for each in snapshots if not each.stored)
    return max((end for end in ends if end > cluster.now), default=None)


def copied(cluster: Cluster, snapshot: str) -> None:
    if (unreplicated := cluster.files.unreplicated.pop(snapshot, None)) is None:
        return
    saved, owner = unreplicated
    saved.stored = True
    cluster.save(owner)
    cluster.mark_dirty(owner.key)
    node = cluster.nodes[saved.nodes[0]]
    cluster.nodes.news_for(node).copied.append(snapshot)
    cluster.mark_changed(node.key)
    if saved.automatic and (attempt := cluster.attempts.get(attempt_of(snapshot))):
        cluster.order(attempt)  # It may now be saved again.


def is_durable(cluster: Cluster, saved: SnapshotRef) -> bool:
    return saved.stored and saved.snapshot.id not in cluster.files.missing


def note_cache(node: Node, report: CacheReport) -> None:
    if report.whole:
        node.cached = set()
    if node.cached is not None:
        node.cached.update(report.added)
        node.cached.difference_update(report.removed)


def holders(cluster: Cluster, saved: SnapshotRef) -> list[str]:
    """The nodes that have it now. The record also keeps those that have evicted it, which a discard does no harm."""
    nodes = filter(None, map(cluster.nodes.get, saved.nodes))
    return [node.name for node in nodes if not saved.stored or node.cached is None or saved.snapshot.id in node.cached]


def share(cluster: Cluster, saved: SnapshotRef) -> SnapshotRef:
    """One more holder's record of a snapshot that the server has. No byte is copied."""
    assert saved.stored
    shared = cluster.files.shared.setdefault(saved.snapshot.id, SharedSnapshot(id=saved.snapshot.id, holders=1))
    shared.holders += 1
    cluster.save(shared)
    return replace(saved, nodes=list(saved.nodes), automatic=False)


def discard(cluster: Cluster, saved: SnapshotRef) -> None:
    """Release a snapshot. Its last holder deletes every copy, the server's too even if it is still on its way."""
    names = saved.nodes
    if shared := cluster.files.shared.get(saved.snapshot.id):
        shared.holders, shared.nodes = shared.holders - 1, list(dict.fromkeys((*shared.nodes, *names)))
        if shared.holders:
            cluster.save(shared)
            return
        cluster.erase(cluster.files.shared.pop(shared.id))
        names = shared.nodes
    cluster.files.unreplicated.pop(saved.snapshot.id, None)
    nodes = [cluster.nodes[name] for name in names if name in cluster.nodes]
    for node in nodes:
        if node.cached:
            node.cached.discard(saved.snapshot.id)
    keepers = [node.name for node in nodes] + ([] if any(map(cluster.shares_store, nodes)) else [SERVER])
    for holder in keepers:
        cluster.discard(holder, Artifact(SNAPSHOT, saved.snapshot.id))
    if nodes and not saved.stored:
        cluster.mark_changed(nodes[0].key)


def only_on(cluster: Cluster, node: Node) -> list[Unreplicated]:
    return [each for each in cluster.files.unreplicated.values() if each.saved.nodes[0] == node.name]
