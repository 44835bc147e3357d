"""Who has each version of an image, and deleting those that nobody has."""

from collections.abc import Iterator

from berth.core.records.images import ImageVersion
from berth.core.records.objects import KindRow, Workload
from berth.core.snapshots import replication
from berth.core.state.cluster import Cluster
from berth.core.workloads.images import references_of, versions


def holders(cluster: Cluster) -> Iterator[tuple[KindRow, set[str]]]:
    """A pass over all that is in memory. What is dormant has finished, or has its image through a revision."""
    for row in (*cluster.objects.values(), *cluster.side_rows()):
        held = row.images
        if isinstance(row, Workload) and not row.finished:
            held = held | {each.version for _, each in references_of(row.manifest) if each.version}
        if held:
            yield row, held


def unused(cluster: Cluster) -> list[ImageVersion]:
    left = dict(versions(cluster))
    launched = (attempt.launch.task.built.keys() for attempt in cluster.attempts.values())
    for held in (*(held for _, held in holders(cluster)), *launched) if left else ():
        for version in held:
            left.pop(version, None)
    return list(left.values())


def collect(cluster: Cluster) -> None:
    for version in unused(cluster):
        del versions(cluster)[version.id]
        cluster.erase(version)
        cluster.files.retain(version, gone=True)
        if version.layer:
            replication.discard(cluster, version.layer)
        if version.stored_bytes:
            _pass_on_layer(cluster, version)


def _pass_on_layer(cluster: Cluster, gone: ImageVersion) -> None:
    if heir := next((each for each in versions(cluster).values() if each.built.layer == gone.built.layer), None):
        heir.borrows_layer = False
        cluster.save(heir)
