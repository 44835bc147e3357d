"""Keeps the copies that a backup is still to read, though a newer one may take their place every minute.

Such a copy gets its tombstones as ever, but they are not sent. This is in memory alone, and so ends with the server.
"""

from berth.core.state.cluster import Cluster
from berth.core.state.outcome import DiscardStored
from berth.model.link.messages import SNAPSHOT, Artifact

ANY = "~"
"""It sorts after every id."""


def keep(cluster: Cluster, backup: str, before: str | None) -> None:
    """For this backup, keep the copies with lower ids; or with None, no longer any."""
    files = cluster.files
    files.backups.pop(backup, None)
    if before:
        files.backups[backup] = before
    for copy in sorted(each for each in files.withheld if not _is_wanted(cluster, each)):
        files.withheld.remove(copy)
        artifact = Artifact(SNAPSHOT, copy)
        for node in (each for each in cluster.nodes.values() if artifact in each.tombstones):
            cluster.nodes.news_for(node).discard.append(artifact)
        if artifact in files.tombstones:
            cluster.emit(DiscardStored([artifact]))


def note_superseded(cluster: Cluster, copy: str) -> None:
    """Before it is discarded."""
    if _is_wanted(cluster, copy):
        cluster.files.withheld.add(copy)


def _is_wanted(cluster: Cluster, copy: str) -> bool:
    return any(copy < before for before in cluster.files.backups.values())
