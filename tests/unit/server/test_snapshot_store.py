"""What the server lets a node evict."""

import shutil
from types import SimpleNamespace as Stub
from unittest.mock import AsyncMock

from berth.model.attempts import RestoreNeeds
from berth.model.runtimes import RuntimeName
from berth.server.snapshot_store import SnapshotStore
from berth.snapshots.archive import FolderArchive
from berth.snapshots.local import SnapshotFolder


async def test_a_copy_in_a_folder_that_a_node_has_made_anew_is_not_taken_for_a_second_one(tmp_path):
    folder = SnapshotFolder(tmp_path / "snapshots")
    snapshots = SnapshotStore(FolderArchive(folder.path), folder.path)
    control = Stub(cluster=Stub(files=Stub(unreplicated={}), attempts={}), committed=AsyncMock())

    async def evictable(snapshot):
        (folder.begin(snapshot) / "pages").write_bytes(b"memory")
        folder.commit(snapshot, RestoreNeeds(runtime=RuntimeName.GVISOR))
        return await snapshots.evictable(control, [snapshot])

    assert await evictable("a") == ["a"]
    shutil.rmtree(folder.path)
    assert folder.identity() != snapshots.identity
    assert await evictable("b") == []
