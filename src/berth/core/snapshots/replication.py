"""Where snapshots are. Each is taken on a node, copied to the server behind its commit, and fetched from there."""

from collections.abc import Iterable

from msgspec.structs import replace

from berth.core.records import SERVER, ActorRecord, Attempt, JobRecord, Revision, Saved, Share
from berth.core.state import Cluster, Node, Uncopied
from berth.model.attempts import Snapshot
from berth.model.link.caches import CacheReport
from berth.model.link.messages import SNAPSHOT, Leftover
from berth.model.timeouts import stretched

COPY_PATIENCE_S = stretched(30.0)


def commit(cluster: Cluster, owner: ActorRecord | JobRecord | Revision, attempt: Attempt, snapshot: Snapshot) -> Saved:
    node, revision = cluster.nodes[attempt.node], attempt.launch.actor.revision if attempt.launch.actor else ""
    saved = Saved(
        snapshot=snapshot, revision=revision, nodes=[node.name], stored=cluster.shares_store(node), taken_at=cluster.now
    )
    if node.cached is not None:
        node.cached.add(snapshot.id)
    if not saved.stored:
        cluster.uncopied[snapshot.id] = Uncopied(saved, owner)
        cluster.news_for(node).upload.append(snapshot.id)
    return saved


def awaited_until(cluster: Cluster, snapshots: Iterable[Saved]) -> float | None:
    """When work stops waiting for the server to have these, and goes on without. None if it does not wait."""
    ends = (max(each.taken_at, cluster.resumed_at) + COPY_PATIENCE_S for each in snapshots if not each.stored)
    return max((end for end in ends if end > cluster.now), default=None)


def copied(cluster: Cluster, snapshot: str) -> None:
    if (uncopied := cluster.uncopied.pop(snapshot, None)) is None:
        return
    saved, owner = uncopied
    saved.stored = True
    cluster.save(owner)
    if isinstance(owner, Revision):
        cluster.stir(owner.template)
    node = cluster.nodes[saved.nodes[0]]
    cluster.news_for(node).copied.append(snapshot)
    cluster.show(node.key)


def note_cache(node: Node, report: CacheReport) -> None:
    if report.whole:
        node.cached = set()
    if node.cached is not None:
        node.cached.update(report.added)
        node.cached.difference_update(report.removed)


def holders(cluster: Cluster, saved: Saved) -> list[str]:
    """The nodes that have it now. The record also keeps those that have evicted it, which a discard does no harm."""
    nodes = filter(None, map(cluster.nodes.get, saved.nodes))
    return [node.name for node in nodes if not saved.stored or node.cached is None or saved.snapshot.id in node.cached]


def share(cluster: Cluster, saved: Saved) -> Saved:
    """One more holder's record of a snapshot that the server has. No byte is copied."""
    assert saved.stored
    shared = cluster.shares.setdefault(saved.snapshot.id, Share(id=saved.snapshot.id, holders=1))
    shared.holders += 1
    cluster.save(shared)
    return replace(saved, nodes=list(saved.nodes))


def discard(cluster: Cluster, saved: Saved) -> None:
    """Let go of a snapshot. Its last holder deletes every copy, the server's too even if it is still on its way."""
    names = saved.nodes
    if shared := cluster.shares.get(saved.snapshot.id):
        shared.holders, shared.nodes = shared.holders - 1, list(dict.fromkeys((*shared.nodes, *names)))
        if shared.holders:
            cluster.save(shared)
            return
        cluster.erase(cluster.shares.pop(shared.id))
        names = shared.nodes
    cluster.uncopied.pop(saved.snapshot.id, None)
    nodes = [cluster.nodes[name] for name in names if name in cluster.nodes]
    for node in nodes:
        if node.cached:
            node.cached.discard(saved.snapshot.id)
    keepers = [node.name for node in nodes] + ([] if any(map(cluster.shares_store, nodes)) else [SERVER])
    for holder in keepers:
        cluster.discard(holder, Leftover(SNAPSHOT, saved.snapshot.id))
    if nodes and not saved.stored:
        cluster.show(nodes[0].key)


def note_needs(cluster: Cluster, job: JobRecord) -> None:
    """Have nodes keep what a job's checkpoints need, for as long as there are any."""
    needs = {
        each for saved in job.snapshots for each in (saved.snapshot.needs.image, saved.snapshot.needs.runtime_version)
    }
    cluster.retention_changed |= cluster.job_needs.pop(job.key, set()) != needs
    if needs:
        cluster.job_needs[job.key] = needs


def only_on(cluster: Cluster, node: Node) -> list[Uncopied]:
    return [each for each in cluster.uncopied.values() if each.saved.nodes[0] == node.name]
