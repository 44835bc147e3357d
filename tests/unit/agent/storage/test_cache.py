"""A node's cache against the server's routes, over HTTP."""

import asyncio
import os
import random
import shutil
from types import SimpleNamespace as Stub

import pytest

from berth.agent.storage import cache
from berth.agent.storage.packer import Packer
from berth.core.snapshots import replication
from berth.model.attempts import RestoreNeeds
from berth.model.runtimes import RuntimeName
from berth.server.snapshot_store import SnapshotStore
from berth.snapshots.archive import FolderArchive
from berth.snapshots.directory import SnapshotDirectory
from tests.unit.served import served

SIZE = 100_000
"""Of an image. Its packs are a little larger."""


class World:
    """A node with snapshots a to d, last used in that order, all of which the server has."""

    def __init__(self, path):
        self.folder, self.in_use, self.shared = SnapshotDirectory(path / "node"), set(), False
        for used_at, name in enumerate("abcd"):
            (self.folder.images.begin(name) / "pages").write_bytes(random.Random(name).randbytes(SIZE))
            self.folder.images.commit(name, RestoreNeeds(runtime=RuntimeName.GVISOR))
            os.utime(self.folder.images.folder(name), (used_at, used_at))
        self.snapshots = SnapshotStore(FolderArchive(shutil.copytree(self.folder.path, path / "server")))
        self.node = Stub(name="n", link=object(), cached=None)
        self.cluster = Stub(
            nodes={"n": self.node}, files=Stub(unreplicated={}), attempts={}, shares_store=lambda _: self.shared
        )

    def step(self, event):
        replication.note_cache(self.node, event.report)

    async def committed(self):
        pass

    def start_agent(self):
        def request(method, path, **options):
            return self.session.request(method, path, headers={"Authorization": "n"}, **options)

        self.cache = cache.SnapshotCache(self.folder, Packer(self.folder), request, lambda: self.in_use, asyncio.Lock())

    async def left_after_trimming_to(self, sizes):
        """In capitals if it has an image."""
        await self.cache.trim(int(sizes * SIZE))
        images = set(self.folder.images.ids())
        return "".join(name.upper() if name in images else name for name in sorted(self.folder.ids()))


@pytest.fixture
async def world(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "space_at", lambda _: Stub(size_bytes=1 << 40, free_bytes=1 << 39))
    world = World(tmp_path)
    async with served(control=world, snapshots=world.snapshots) as world.session:
        world.start_agent()
        yield world


async def test_the_least_recently_used_go_first_also_after_a_restart(world):
    await world.cache.use("a")
    assert await world.left_after_trimming_to(4) == "ABCD"
    assert await world.left_after_trimming_to(3.5) == "AcD"
    world.start_agent()
    assert await world.left_after_trimming_to(1.5) == "a"
    assert world.node.cached == {"a"}


async def test_an_only_copy_and_one_in_use_are_kept_whatever_the_limit(world):
    world.cluster.files.unreplicated["a"] = None
    await world.snapshots.archive.remove("b")  # On record as durable, and yet not there.
    world.in_use.add("c")
    assert await world.left_after_trimming_to(0) == "abC"

    world.cluster.files.unreplicated.clear()
    world.in_use.clear()
    assert await world.left_after_trimming_to(0) == "b"


async def test_a_wake_that_begins_while_the_server_is_being_asked_keeps_its_snapshot(world):
    async def wake():
        world.in_use.add("a")

    world.committed = wake
    assert await world.left_after_trimming_to(1.5) == "a"


async def test_only_images_are_evicted_from_the_servers_own_folder(world):
    world.shared = True
    assert await world.left_after_trimming_to(2) == "abCD"
    assert await world.left_after_trimming_to(0) == "abcd"


async def test_an_image_goes_only_once_its_packs_are_known_to_be_sound(world):
    world.shared = True
    for name in "ab":
        assert await Packer(world.folder).packed(name)
        (pack,) = world.folder.packed.folder(name).glob("pack-*")
        pack.write_bytes(pack.read_bytes()[::-1])
    (world.folder.images.folder("b") / "pages").write_bytes(bytes(SIZE))

    assert await world.left_after_trimming_to(0) == "aBcd"
    assert world.folder.is_sound_packed("a")


async def test_images_give_way_to_a_disk_that_is_filling(world, monkeypatch):
    def space_at(_folder):
        images = len(list(world.folder.images.ids()))
        return Stub(size_bytes=1 << 40, free_bytes=cache.FREE_BYTES + (2 - images) * SIZE)

    world.shared = True
    monkeypatch.setattr(cache, "space_at", space_at)
    assert await world.left_after_trimming_to(100) == "abCD"

    world.cache.needed_bytes = cache.FREE_BYTES + SIZE
    assert await world.left_after_trimming_to(100) == "abcD"


async def test_a_new_server_is_told_everything_again(world):
    await world.left_after_trimming_to(4)
    world.node.cached = None
    world.cache.reconnected()
    await world.left_after_trimming_to(4)
    assert world.node.cached == set("abcd")
