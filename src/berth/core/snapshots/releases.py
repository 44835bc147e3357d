"""Which release of its runtime a snapshot needs, and what follows when nodes have different ones.

An actor's or a job's own snapshot goes only to a node that has its release. A golden snapshot holds nothing that a
cold start loses, so it ties no new actor to an old release: it is restored only where its release is the current one.
"""

from msgspec.structs import replace

from berth.core.kinds.base import Blueprint
from berth.core.kinds.revisions import drop_golden
from berth.core.state import Cluster, Node
from berth.model.attempts import ActorLaunch, Snapshot
from berth.model.releases import RuntimeReleases, release_of
from berth.model.spec.tasks import RuntimeName


def release_needed(blueprint: Blueprint) -> str:
    part = blueprint.resumable or blueprint.actor
    if not (part and part.restore) or (blueprint.actor and blueprint.actor.golden):
        return ""
    return release_of(part.restore.needs.runtime_version)


def as_launched_on(node: Node, actor: ActorLaunch) -> ActorLaunch:
    if actor.golden and actor.restore and not _is_current_on(node, actor.restore):
        return replace(actor, restore=None, golden=False)
    return actor


def note_releases(cluster: Cluster, node: Node, releases: dict[RuntimeName, RuntimeReleases]) -> None:
    node.record.info = replace(node.record.info, releases=releases)
    cluster.save(node.record)
    cluster.review_node(node)
    drop_outdated_goldens(cluster)


def drop_outdated_goldens(cluster: Cluster) -> None:
    """Those that no node would restore. Their templates take new ones."""
    for revision in cluster.revisions.values():
        if revision.golden and is_outdated(cluster, revision.golden.snapshot):
            cluster.announce(revision.template, "Outdated", "Golden snapshot dropped: no node runs its release.")
            drop_golden(cluster, revision)


def is_outdated(cluster: Cluster, snapshot: Snapshot) -> bool:
    """Whether no node starts tasks on its release. With no node to judge by, as after `berth down`, it is not."""
    verdicts = (
        _is_current_on(node, snapshot)
        for node in cluster.nodes.values()
        if not node.record.absence and snapshot.needs.runtime in node.record.info.runtimes
    )
    return not next(verdicts, True) and not any(verdicts)


def _is_current_on(node: Node, snapshot: Snapshot) -> bool:
    """An agent of Berth 0.1.0 does not say what it has."""
    releases = node.record.info.releases.get(snapshot.needs.runtime)
    return releases is None or release_of(snapshot.needs.runtime_version) in ("", releases.current)
