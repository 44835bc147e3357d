"""Volumes' copies travel as snapshots do, and a node need not keep one in order to make the next."""

import asyncio
import os
from types import SimpleNamespace as Stub

import pytest

from berth.agent.volumes.bases import Bases
from berth.agent.volumes.restoring import unpack
from berth.model.errors import Conflict, NotFound
from berth.server.stored_trees import StoredTrees
from berth.snapshots.chunks import packs
from berth.snapshots.chunks.offers import Owner
from berth.snapshots.trees import views
from berth.snapshots.trees.copying import copying
from tests.unit.agent.storage.test_transfers import eventually, world  # noqa: F401
from tests.unit.snapshots.trees.stores import Writers, overwrite, picture

MIB = 1 << 20


class Volume:
    """On node a."""

    def __init__(self, world):  # noqa: F811
        self.world, self.node, self.root = world, world.a, world.path / "volume"
        (self.root / "folder").mkdir(parents=True)
        (self.root / "folder/db").write_bytes(os.urandom(MIB))
        world.control.cluster.nodes["a"] = world.control.cluster.nodes["b"] = Stub(attempts={})

    async def copy(self, name, base=None):
        (scratch := self.world.path / f"scratch-{name}").mkdir()
        packed = self.node.folder.packed
        found = await Bases(packed, self.node.uploader, self.node.request).find(base, scratch) if base else None
        with copying(packed, name, self.root, Owner("shop", "volume"), found) as copy:
            copy.take(Writers())
            made = copy.publish({})
        self.world.control.cluster.files.unreplicated[name] = Stub(saved=Stub(snapshot=made, nodes=["a"]))
        return made

    async def stored(self, name, base=None):
        made = await self.copy(name, base)
        await self.node.uploads(name)
        self.world.volume_copies.add(name)
        return made

    async def on_node_b(self, copy):
        await self.world.b.fetches.fetch(copy, packs_only=True)
        (folder := self.world.path / f"disk-{copy.id}").mkdir()
        await unpack(self.world.b.folder, copy, folder)
        return folder


@pytest.fixture
def volume(world):  # noqa: F811
    return Volume(world)


def bytes_in(directory):
    return sum({path.name: path.stat().st_size for path in directory.path.rglob("pack-*")}.values())


def largest_pack(directory, name):
    return max(directory.packed.folder(name).glob("pack-*"), key=lambda path: path.stat().st_size)


async def test_after_an_eviction_a_node_holds_only_what_has_changed(volume):
    await volume.stored("c1")
    volume.node.folder.remove("c1")
    for name, base in (("c2", "c1"), ("c3", "c2")):
        overwrite(volume.root / "folder/db", 0, name.encode())
        copy = await volume.stored(name, base)
        await volume.world.snapshots.archive.remove(base)

    assert bytes_in(volume.node.folder) < MIB / 10
    assert picture(await volume.on_node_b(copy)) == picture(volume.root)


async def test_what_the_server_has_lost_of_an_evicted_base_is_stored_again(volume):
    await volume.stored("c1")
    volume.node.folder.remove("c1")
    overwrite(largest_pack(volume.world.stored, "c1"), 5000, b"rot")
    (volume.root / "new").touch()

    assert picture(await volume.on_node_b(await volume.stored("c2", "c1"))) == picture(volume.root)


async def test_a_copy_whose_shared_packs_go_before_it_is_sent_is_hopeless(volume):
    await volume.stored("c1")
    volume.node.folder.remove("c1")
    (volume.root / "new").touch()
    await volume.copy("c2", "c1")
    await volume.world.snapshots.archive.remove("c1")

    volume.node.uploader.add(["c2"])
    await eventually(lambda: volume.node.uploader.problems)

    assert (volume.node.uploader.problems["c2"].hopeless, volume.world.stored.ids()) == (True, set())


async def test_the_server_lists_a_copy_without_its_data_and_reads_a_file_from_it(volume, monkeypatch):
    copy, read, read_chunks = await volume.stored("c1"), [], packs.read_chunks
    data = largest_pack(volume.world.stored, "c1").name
    monkeypatch.setattr(packs, "read_chunks", lambda path: read.append(path.name) or read_chunks(path))

    async with StoredTrees().open(volume.world.snapshots.archive, copy) as tree:
        [item] = views.listing(tree, [b"folder"], b"", 10).items
        assert (item.name, item.size_bytes, data in read) == (b"db", MIB, False)
        pieces = await asyncio.to_thread(list, views.download(tree, [b"folder", b"db"], as_archive=False))
        with pytest.raises(NotFound):
            views.listing(tree, [b"db"], b"", 10)
        with pytest.raises(Conflict):
            views.listing(tree, [b"folder", b"db"], b"", 10)

    assert b"".join(pieces) == (volume.root / "folder/db").read_bytes()
