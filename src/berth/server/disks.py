"""Watches the server's own disks: those of its data folder, its SQLite file and its snapshot folder."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from berth.core.state.cluster import Cluster
from berth.model.disks import Disk
from berth.model.errors import Unavailable
from berth.server.control.loop import ControlLoop
from berth.snapshots.archive import RESERVED_BYTES
from berth.system.disks import LOOK_EVERY_S, DiskWatch

_WHOSE = "The server's"


class ServerDisks:
    def __init__(self, folders: Sequence[Path], snapshots: Path | None) -> None:
        """`folders` are the data folder and that of a SQLite file. `snapshots` is None for an object store."""
        self.folders, self._snapshots = folders, snapshots
        self._watch = DiskWatch(_WHOSE)

    @property
    def latest(self) -> list[Disk]:
        return self._watch.disks

    def warnings(self, cluster: Cluster, own_node: str | None) -> list[str]:
        """Under `berth up`, a disk that its node has reported is not named twice."""
        own = cluster.nodes.get(own_node or "")
        named = {disk.device for disk in own.full_disks} if own else set()
        return [disk.describe(_WHOSE) for disk in self.latest if disk.pressure and disk.device not in named]

    async def run(self, control: ControlLoop) -> None:
        coming_bytes = 0
        while True:
            with suppress(Unavailable):  # As after a commit that has failed on this very disk.
                coming_bytes = _copies_to_come(control.cluster)
            snapshots = {self._snapshots: coming_bytes} if self._snapshots else {}
            await asyncio.to_thread(self._watch.look, dict.fromkeys(self.folders, 0) | snapshots)
            await asyncio.sleep(LOOK_EVERY_S)


def _copies_to_come(cluster: Cluster) -> int:
    """The room for those that are overdue, and for the drain of any one node. A node that shares it counts its own."""
    senders = [node for node in cluster.nodes.working.values() if not cluster.shares_store(node)]
    if not senders:
        return 0
    uncopied_bytes = sum(each.saved.snapshot.size_bytes for each in cluster.files.unreplicated.values())
    drain_bytes = max((disk.saves_bytes for node in senders for disk in node.disks), default=0)
    return RESERVED_BYTES + uncopied_bytes + drain_bytes
