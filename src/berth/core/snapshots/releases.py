"""Which release of its runtime a snapshot needs, and what follows when nodes have different ones.

An actor's or a job's own snapshot goes only to a node that has its release. A golden snapshot holds nothing that a
cold start loses, so it ties no new actor to an old release: it is restored only where its release is the current one.
"""

from berth.core.state.cluster import Cluster
from berth.core.state.nodes import Node
from berth.model.attempts import Profile, Snapshot
from berth.model.releases import release_of


def release_needed(profile: Profile) -> str:
    return release_of(profile.restore.needs.runtime_version) if profile.restore and not profile.cold_start else ""


def as_launched_on(node: Node, profile: Profile) -> Profile:
    outdated = profile.restore and not _is_current_on(node, profile.restore)
    return (profile.cold_start if outdated else None) or profile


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
