"""A node's cache against the server's routes, over HTTP."""

import asyncio
import os
import shutil
from types import SimpleNamespace as Stub

import pytest

from berth.agent.storage.cache import SnapshotCache
from berth.core.snapshots import replication
from berth.model.attempts import RestoreNeeds
from berth.model.runtimes import RuntimeName
from berth.server.snapshot_store import SnapshotStore
from berth.snapshots.archive import FolderArchive
from berth.snapshots.local import SnapshotFolder
from tests.unit.served import served


class World:
    """A node with snapshots a to d of 100 bytes each, last used in that order, all of which the server has."""

    def __init__(self, path):
        self.folder, self.in_use, self.shared = SnapshotFolder(path / "node"), set(), False
        for used_at, name in enumerate("abcd"):
            (self.folder.begin(name) / "pages").write_bytes(bytes(100))
            self.folder.commit(name, RestoreNeeds(runtime=RuntimeName.GVISOR))
            os.utime(self.folder.folder(name), (used_at, used_at))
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

        self.cache = SnapshotCache(self.folder, request, lambda: self.in_use, asyncio.Lock())

    async def left_after_trimming_to(self, limit_bytes):
        await self.cache.trim(limit_bytes)
        return "".join(sorted(self.folder.ids()))


@pytest.fixture
async def world(tmp_path):
    world = World(tmp_path)
    async with served(control=world, snapshots=world.snapshots) as world.session:
        world.start_agent()
        yield world


async def test_the_least_recently_used_go_first_also_after_a_restart(world):
    await world.cache.use("a")
    assert await world.left_after_trimming_to(300) == "acd"
    world.start_agent()
    assert await world.left_after_trimming_to(199) == "a"
    assert world.node.cached == {"a"}


async def test_an_only_copy_and_one_in_use_are_kept_whatever_the_limit(world):
    world.cluster.files.unreplicated["a"] = None
    await world.snapshots.archive.remove("b")  # On record as durable, and yet not there.
    world.in_use.add("c")
    assert await world.left_after_trimming_to(0) == "abc"

    world.cluster.files.unreplicated.clear()
    world.in_use.clear()
    assert await world.left_after_trimming_to(0) == "b"


async def test_a_wake_that_begins_while_the_server_is_being_asked_keeps_its_snapshot(world):
    async def wake():
        world.in_use.add("a")

    world.committed = wake
    assert await world.left_after_trimming_to(300) == "acd"


async def test_nothing_is_evicted_from_the_servers_own_folder(world):
    world.shared = True
    assert await world.left_after_trimming_to(0) == "abcd"


async def test_a_new_server_is_told_everything_again(world):
    await world.cache.trim(400)
    world.node.cached = None
    world.cache.reconnected()
    await world.cache.trim(400)
    assert world.node.cached == set("abcd")
