"""The real archives, with several servers that store and remove related snapshots at once, and crash at any step.

Each request to the object store waits until the seed chooses it, so a server can be paused for any time between two.
A folder's steps are its system calls. Throughout, a snapshot that was stored and not removed must read back whole. At
the end all are removed, as the server's tombstones would have it, and nothing may be left.
"""

import asyncio
import os
import random
import threading
from contextlib import aclosing, asynccontextmanager, suppress

import pytest

from berth.model.attempts import RestoreNeeds
from berth.model.runtimes import RuntimeName
from berth.snapshots import transfer_format
from berth.snapshots.archive import FolderArchive
from berth.snapshots.audit import Audit
from berth.snapshots.chunks.offers import Owner
from berth.snapshots.directory import SnapshotDirectory
from berth.snapshots.local import Damaged, Missing
from berth.snapshots.packed import PackedFolder

bucket = pytest.importorskip("berth.snapshots.bucket.archive", exc_type=ModuleNotFoundError)
claims = pytest.importorskip("berth.snapshots.bucket.claims")

SNAPSHOTS, SERVERS, CRASH_CHANCE = 8, 3, 0.01


class Crash(BaseException):
    """A server that has crashed raises this at every step, so none of its clean-up has any effect."""


@pytest.fixture(scope="module")
def streams(tmp_path_factory):
    """Snapshots that each share most of their packs with the one before: the stream of each, by what it leaves out."""
    directory, dice = SnapshotDirectory(tmp_path_factory.mktemp("node")), random.Random(0)
    pages = b""
    for name in map(str, range(SNAPSHOTS)):
        (directory.images.begin(name) / "pages.img").write_bytes(pages := pages[-2 * 4096 :] + dice.randbytes(4096))
        directory.images.commit(name, RestoreNeeds(runtime=RuntimeName.GVISOR))
        directory.packed.begin(name)
        directory.packed.inherit(name, str(int(name) - 1), "actor")
        directory.pack(name, Owner("shop", "actor"))

    def stream(name, omitted=()):
        head = transfer_format.Head.of(directory.smallest(name), omitted)
        return head.encode() + b"".join((directory.packed.folder(name) / file).read_bytes() for file in head.sent)

    stream.manifest = directory.smallest
    return stream


async def once(data):
    yield data


class World:
    def __init__(self, seed, streams):
        self.dice, self.streams = random.Random(seed), streams
        self.stored, self.waiting = set(), [str(name) for name in range(SNAPSHOTS)]
        self.crashed = set()

    def may_crash(self, server):
        if server in self.crashed or self.dice.random() < CRASH_CHANCE:
            self.crashed.add(server)
            raise Crash

    async def work(self, server):
        """Each snapshot has one server at a time, as the core sees to, but its packs have many."""
        while self.waiting or self.stored:
            with suppress(Crash):
                self.crashed.discard(server)
                archive = await self.restart(server)
                while self.waiting or self.stored:
                    if self.waiting and (not self.stored or self.dice.random() < 0.5):
                        await self.store(archive, self.waiting.pop(0))
                    else:
                        self.stored.remove(name := self.dice.choice(sorted(self.stored)))
                        await self.check(name)
                        await archive.remove(name)

    async def store(self, archive, name):
        manifest = self.streams.manifest(name)
        try:
            stream = self.streams(name, await archive.packs_held(manifest))
            await archive.put(manifest.snapshot, transfer_format.reader(once(stream)))
        except (transfer_format.PackGone, Crash) as error:
            self.waiting.insert(0, name)
            if isinstance(error, Crash):
                raise
        else:
            self.stored.add(name)

    async def check(self, name):
        async with aclosing(self.observer.get(name)) as chunks:
            assert b"".join([chunk async for chunk in chunks]) == self.streams(name)

    async def finish(self):
        await self.observer.collect()
        for name in map(str, range(SNAPSHOTS)):
            await self.observer.remove(name)
        assert await self.observer.audit() == Audit([], [])


class Store:
    """What `Objects` does, on a dictionary."""

    def __init__(self, objects, turn=None):
        self.objects, self.turn = objects, turn or (lambda: asyncio.sleep(0))

    async def paths(self, prefix, limit=None):
        await self.turn()
        return sorted(path for path in self.objects if not prefix or path.startswith(f"{prefix}/"))[:limit]

    async def exists(self, path):
        await self.turn()
        return path in self.objects

    async def read(self, path):
        await self.turn()
        if path not in self.objects:
            raise Missing
        return memoryview(self.objects[path])

    async def write(self, path, body):
        await self.turn()
        self.objects[path] = body

    async def delete(self, paths):
        for path in paths:
            await self.turn()
            self.objects.pop(path, None)


class BucketWorld(World):
    async def restart(self, server):
        async def turn():
            for _ in range(self.dice.choice([1, 1, 1, 2, 5, 60])):
                await asyncio.sleep(0)
            self.may_crash(server)

        # A real listing is not of one instant, so any copy may seem unused in it.
        store = Store(self.objects, turn)
        if packs := sorted(path for path in self.objects if path.startswith(claims.PACKS)):
            await claims.Claims(store).sweep(self.dice.choice(packs).rpartition("/")[0])
        return bucket.BucketArchive(store, "s3://bucket", b"key")

    async def run(self, monkeypatch):
        async def at_once(work, *arguments):
            return work(*arguments)

        monkeypatch.setattr(asyncio, "to_thread", at_once)
        monkeypatch.setattr(os, "urandom", self.dice.randbytes)
        monkeypatch.setattr(claims.secrets, "token_hex", lambda size: self.dice.randbytes(size).hex())
        self.objects = {}
        self.observer = bucket.BucketArchive(Store(self.objects), "s3://bucket", b"key")
        workers = [asyncio.create_task(self.work(server)) for server in range(SERVERS)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)
        await self.finish()
        assert self.objects == {}


class FolderWorld(World):
    """Each server is a thread, and only the one that holds the baton runs."""

    async def restart(self, server):
        archive = FolderArchive.__new__(FolderArchive)
        archive._directory = SnapshotDirectory(self.path, partial=f".server{server}")
        archive._directory.clear_partial()
        await archive.collect()
        return archive

    async def check(self, name):
        SnapshotDirectory(self.path).packed.check_contents(name)

    def run(self, monkeypatch, path):
        self.path, self.observer, self.me = path, FolderArchive(path), threading.local()
        self.batons, errors = {server: threading.Semaphore(0) for server in range(SERVERS)}, []

        def serve(server):
            self.me.server = server
            self.batons[server].acquire()
            try:
                asyncio.run(self.work(server), debug=False)
            except BaseException as error:
                errors.append(error)
            del self.batons[server]
            if self.batons:
                self.batons[min(self.batons)].release()

        with monkeypatch.context() as patched:
            self.take_turns(patched)
            threads = [threading.Thread(target=serve, args=(server,)) for server in range(SERVERS)]
            for thread in threads:
                thread.start()
            self.batons[0].release()
            for thread in threads:
                thread.join()
        if errors:
            raise errors[0]
        for server in range(SERVERS):
            SnapshotDirectory(path, partial=f".server{server}").clear_partial()
        asyncio.run(self.finish())
        assert [each for each in path.rglob("*") if each.is_file()] == []

    def take_turns(self, patched):
        def stepwise(call):
            def step(*arguments, **options):
                if (server := getattr(self.me, "server", None)) is not None:
                    self.batons[self.dice.choice([server] * 4 + sorted(self.batons))].release()
                    self.batons[server].acquire()
                    self.may_crash(server)
                return call(*arguments, **options)

            return step

        def inline(loop, executor, work, *arguments):
            (future := loop.create_future()).set_result(work(*arguments))
            return future

        for name in ("link", "unlink", "rename", "replace", "rmdir"):
            patched.setattr(os, name, stepwise(getattr(os, name)))
        patched.setattr(os, "fsync", lambda _: None)
        patched.setattr(asyncio.BaseEventLoop, "run_in_executor", inline)
        patched.setattr(transfer_format, "_own_thread", on_this_thread)


@asynccontextmanager
async def on_this_thread(last):
    try:
        yield None
    finally:
        last()


@pytest.mark.parametrize("seed", range(100))
async def test_an_object_store_loses_no_pack_and_keeps_none(seed, streams, monkeypatch):
    await BucketWorld(seed, streams).run(monkeypatch)


@pytest.mark.parametrize("seed", range(25))
def test_a_folder_loses_no_pack_and_keeps_none(seed, streams, monkeypatch, tmp_path):
    FolderWorld(seed, streams).run(monkeypatch, tmp_path / "snapshots")


async def never_looking_again(self, upload, copies, shared, make=claims.Claims.make):
    await make(self, upload, copies, {})


async def never_listing(self, upload, copies, make=claims.Claims.confirm):
    await make(self, upload, [])
    await self._objects.delete([upload.list_path("claims")])


@pytest.mark.parametrize(("method", "careless"), [("make", never_looking_again), ("confirm", never_listing)])
async def test_the_simulation_of_a_store_fails_without_a_guard(method, careless, streams, monkeypatch):
    async def run_seeds():
        for seed in range(100):
            await BucketWorld(seed, streams).run(monkeypatch)

    monkeypatch.setattr(claims.Claims, method, careless)
    with pytest.raises((Damaged, AssertionError)):
        await run_seeds()


def test_the_simulation_of_a_folder_fails_without_its_collection(streams, monkeypatch, tmp_path):
    def run_seeds():
        for seed in range(25):
            FolderWorld(seed, streams).run(monkeypatch, tmp_path / str(seed))

    monkeypatch.setattr(PackedFolder, "release", lambda *_: None)
    with pytest.raises(AssertionError, match="unused_packs"):
        run_seeds()
