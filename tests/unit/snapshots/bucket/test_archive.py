"""The object store's archive, on a store in memory."""

import asyncio
import os
import random
import sys
from contextlib import aclosing
from types import SimpleNamespace as Stub

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from berth.model.attempts import RestoreNeeds
from berth.model.errors import Invalid, NotFound, Unavailable
from berth.model.runtimes import RuntimeName
from berth.server import snapshot_store
from berth.server.snapshot_store import SnapshotStore
from berth.snapshots import transfer_format
from berth.snapshots.archive import open_archive
from berth.snapshots.chunks.offers import Owner
from berth.snapshots.directory import SnapshotDirectory
from berth.snapshots.local import Damaged, Missing, SnapshotFolder
from berth.snapshots.location import parse_location

obstore = pytest.importorskip("obstore")
bucket = pytest.importorskip("berth.snapshots.bucket.archive", exc_type=ModuleNotFoundError)

PAGES = random.Random(0).randbytes(3 * transfer_format.CHUNK_BYTES + 17)


async def copy(snapshot, source, target):
    async with aclosing(source.get(snapshot.id)) as chunks:
        await target.put(snapshot, transfer_format.reader(chunks))


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.setattr(bucket, "PART_BYTES", transfer_format.CHUNK_BYTES)
    folder, store = SnapshotFolder(tmp_path / "a"), obstore.store.MemoryStore()
    (folder.begin("s") / "pages").write_bytes(PAGES)
    return Stub(
        snapshot=folder.commit("s", RestoreNeeds(runtime=RuntimeName.GVISOR)),
        source=open_archive(folder.path, bytes),
        bucket=bucket.BucketArchive(bucket.Objects(store), "s3://bucket", b"key"),
        store=store,
        paths=lambda: sorted(each["path"] for each in store.list().collect()),
    )


async def test_a_snapshot_goes_in_and_out_and_its_removal_spares_other_files(world, tmp_path):
    world.store.put("s/notes.txt", b"Someone else's.")
    await copy(world.snapshot, world.source, world.bucket)
    await copy(world.snapshot, world.source, world.bucket)  # As when the answer was lost.
    await copy(world.snapshot, world.bucket, open_archive(str(tmp_path / "b"), bytes))

    assert (tmp_path / "b/s/pages").read_bytes() == PAGES
    assert (await world.bucket.ids(), await world.bucket.has("s")) == (["s"], True)
    await world.bucket.remove("s")
    assert (world.paths(), await world.bucket.has("s")) == (["s/notes.txt"], False)
    with pytest.raises(Missing):
        await anext(world.bucket.get("s"))


async def test_a_stream_that_fails_its_checksum_leaves_nothing(world, tmp_path):
    (tmp_path / "a/s/pages").write_bytes(PAGES[::-1])
    with pytest.raises(Damaged, match="does not match its checksum"):
        await copy(world.snapshot, world.source, world.bucket)
    assert world.paths() == []


async def test_a_cancelled_upload_leaves_nothing(world):
    read, stalled = transfer_format.reader(world.source.get("s")), asyncio.Event()

    async def stall(count):
        if world.paths():
            stalled.set()
            await asyncio.Future()
        return await read(count)

    putting = asyncio.create_task(world.bucket.put(world.snapshot, stall))
    await stalled.wait()
    assert await world.bucket.ids() == []
    putting.cancel()
    await asyncio.wait([putting])
    assert world.paths() == []


async def test_a_write_is_awaited_however_often_its_upload_is_cancelled(world, monkeypatch):
    put, sent, may_land = obstore.put_async, asyncio.Event(), asyncio.Event()

    async def slow_put(*arguments, **options):
        sent.set()
        await may_land.wait()
        await put(*arguments, **options)

    monkeypatch.setattr(obstore, "put_async", slow_put)
    writing = asyncio.create_task(bucket.Objects(world.store).write("late", b""))
    await sent.wait()
    for _ in range(5):
        writing.cancel()
        await asyncio.sleep(0)
    may_land.set()
    await asyncio.wait([writing])

    assert (writing.cancelled(), world.paths()) == (True, ["late"])


async def test_what_lands_after_its_upload_was_given_up_is_collected(world, monkeypatch):
    under_way = ["_packs/a/1/data", "_packs/a/1/s@x", "s/x-claims"]
    for path in under_way:
        world.store.put(path, b"")
    monkeypatch.setattr(snapshot_store, "LATE_WRITE_S", 0.01)
    snapshots = SnapshotStore(world.bucket)
    running = asyncio.create_task(snapshots.run(None))

    async def cut(_count):
        raise EOFError

    for late in (["_packs/b/1/data"], ["_packs/c/1/data", "_packs/c/1/gone@x"]):
        for path in late:
            world.store.put(path, b"")
        with pytest.raises(Unavailable):
            await snapshots.receive(None, world.snapshot, cut)
        while world.paths() != under_way:
            assert set(under_way) <= set(world.paths())
            await asyncio.sleep(0.01)
    running.cancel()
    await asyncio.wait([running])


async def test_damage_that_is_found_too_late_for_one_reply_is_told_in_the_next(world):
    await copy(world.snapshot, world.source, world.bucket)
    world.store.delete(next(path for path in world.paths() if path.endswith("-2")))
    snapshots = SnapshotStore(world.bucket)

    await anext(reply := snapshots.send("s", 0))
    with pytest.raises(NotFound):
        [chunk async for chunk in reply]
    with pytest.raises(NotFound, match="damaged: a part of it is missing"):
        await anext(snapshots.send("s", 0))


async def test_a_pack_shows_the_store_nothing_and_is_not_shared_once_it_is_found_damaged(world, tmp_path):
    (directory := SnapshotDirectory(tmp_path / "a")).packed.begin("s")
    directory.pack("s", Owner("shop", "actor"))
    await copy(world.snapshot, world.source, world.bucket)
    (name,) = await world.bucket.packs_held(manifest := directory.smallest("s"))
    (data,) = [path for path in world.paths() if path.endswith("/data")]
    stored = bytes(world.store.get(data).bytes())
    assert name.removeprefix("pack-") not in data
    assert PAGES[:64] not in stored

    world.store.put(data, stored[:-1] + bytes([stored[-1] ^ 1]))
    with pytest.raises(Damaged, match="is not as it was written"):
        await copy(world.snapshot, world.bucket, open_archive(str(tmp_path / "b"), bytes))
    assert await world.bucket.packs_held(manifest) == []

    world.store.delete(data)
    assert (await world.bucket.audit()).incomplete == ["s"]


@pytest.mark.parametrize("text", ["s3://me:hunter2@bucket", "s3://bucket?key=hunter2", "ftp://hunter2@x", "s3://"])
def test_a_wrong_place_is_refused_without_being_repeated(text):
    with pytest.raises(Invalid) as refusal:
        parse_location(text)
    assert "hunter2" not in str(refusal.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "berth.snapshots.bucket.archive")
    monkeypatch.setitem(sys.modules, "obstore.exceptions", None)
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(Unavailable, match=r"obstore.*berth-orchestrator\[s3\]"):
        open_archive("s3://bucket", bytes)


@pytest.fixture
async def other_region(monkeypatch):
    """An endpoint that answers as S3 does for a bucket that is elsewhere. Credentials are looked for only there too."""

    async def moved(request):
        return web.Response(status=301, text="<Error><Code>PermanentRedirect</Code></Error>")

    async with RawTestServer(moved) as server:
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name in ("AWS_ENDPOINT_URL", "AWS_METADATA_ENDPOINT"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.port}")
        monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
        yield


async def test_a_profile_is_not_passed_over_and_a_redirect_is_a_wrong_region(other_region, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "production")
    with pytest.raises(Invalid, match="reads no profile"):
        open_archive("s3://bucket", lambda _: b"key")

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "berth")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "only-for-tests")
    archive = open_archive("s3://bucket", lambda _: b"key")
    for call in (archive.ids, lambda: archive.has("s")):
        with pytest.raises(OSError, match="another region, so set AWS_REGION"):
            await call()
