"""Nodes' transfers against the server's snapshot store, over HTTP."""

import asyncio
import errno
import random
import shutil
import tracemalloc
from collections import defaultdict
from contextlib import asynccontextmanager
from types import SimpleNamespace as Stub

import aiohttp
import msgspec
import pytest
from msgspec.structs import replace

from berth.agent.host import HostError
from berth.agent.monitoring import progress
from berth.agent.storage import packer, uploads
from berth.agent.storage.fetches import Fetches
from berth.core.events import SnapshotCopied, StoreDiscarded
from berth.core.volumes import copies
from berth.model.api.status import Reason
from berth.model.attempts import RestoreNeeds
from berth.model.link.messages import SNAPSHOT, Artifact
from berth.model.runtimes import RuntimeName
from berth.server import snapshot_store
from berth.snapshots import archive, transfer_format
from berth.snapshots.chunks import packs, reader
from berth.snapshots.chunks.offers import Owner
from berth.snapshots.directory import SnapshotDirectory
from berth.snapshots.local import File
from tests.unit.served import served

PAGES = random.Random(0).randbytes(2 * transfer_format.CHUNK_BYTES + 17)


async def eventually(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


def files_in(folder):
    return {str(path.relative_to(folder.path)) for path in folder.path.rglob("*") if path.is_file()}


def pages_of(directory, name):
    return directory.images.folder(name) / "pages.img"


def packs_in(directory):
    return {path.name for path in directory.path.rglob("pack-*")}


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def flip_a_pack(directory, name):
    flip(min(directory.packed.folder(name).glob("pack-*")))


class Control:
    def __init__(self):
        self.cluster = Stub(files=Stub(unreplicated={}), nodes=defaultdict(lambda: Stub(attempts={})))
        self.steps = []

    def step(self, event):
        self.steps.append(event)
        if isinstance(event, SnapshotCopied):
            self.cluster.files.unreplicated.pop(event.snapshot, None)

    async def committed(self):
        pass


class Node:
    def __init__(self, world, name):
        self.world, self.name = world, name
        self.folder = SnapshotDirectory(world.path / name)
        self.packer = packer.Packer(self.folder)
        self.uploader = uploads.Uploads(self.folder, self.packer, self.request)
        self.fetches = Fetches(self.folder, self.packer, self.request)
        self.requests, self.open_requests, self.cut_off = 0, 0, False
        """Only those that carry a snapshot are counted, and any that finds the node cut off."""

    @asynccontextmanager
    async def request(self, method, path, headers=(), **options):
        self.requests += self.cut_off or not path.endswith(("/packs", "?packs=0"))
        if self.cut_off:
            raise aiohttp.ClientConnectionError("no route to the server")
        self.open_requests += 1
        try:
            headers = dict(headers, Authorization=self.name)
            async with self.world.session.request(method, path, headers=headers, **options) as reply:
                yield reply
        finally:
            self.open_requests -= 1

    def takes(self, name, pages=PAGES, namespace=None):
        partial = self.folder.images.begin(name)
        (partial / "pages.img").write_bytes(pages)
        (partial / "empty").touch()
        snapshot = self.folder.images.commit(name, RestoreNeeds(runtime=RuntimeName.GVISOR))
        if namespace:
            self.packer.add(name, Owner(namespace, "actor"), "attempt", None)
        self.world.control.cluster.files.unreplicated[name] = Stub(saved=Stub(snapshot=snapshot, nodes=[self.name]))
        return snapshot

    def is_to_restore(self, snapshot):
        attempts = self.world.control.cluster.nodes[self.name].attempts
        attempts[snapshot.id] = Stub(launch=Stub(restore=snapshot, task=Stub(layers=())))

    async def uploads(self, *names):
        before = asyncio.all_tasks()
        self.uploader.add(names)
        async with asyncio.timeout(30):
            await asyncio.gather(*asyncio.all_tasks() - before)

    async def puts(self, name, body):
        async with self.request("PUT", f"/v1/snapshots/{name}", data=body) as reply:
            return reply.status, await reply.text()

    async def stalls_half_way(self, name):
        async def body():
            stream = transfer_format.send(self.folder, transfer_format.Head.of(self.folder.smallest(name), ()))
            yield await anext(stream) + await anext(stream)
            await asyncio.Future()

        putting = asyncio.create_task(self.puts(name, body()))
        await eventually(lambda: files_in(self.world.stored))
        return putting


@pytest.fixture
async def world(tmp_path, monkeypatch):
    monkeypatch.setattr(packer, "SMALL_BYTES", 2**30)  # So that no process has to start.
    for module in (uploads, snapshot_store):
        monkeypatch.setattr(module, "MAX_RETRY_PAUSE_S", 0.01)
    world = Stub(
        path=tmp_path,
        control=Control(),
        volume_copies=set(),
        snapshots=snapshot_store.SnapshotStore(archive.FolderArchive(tmp_path / "server")),
    )
    monkeypatch.setattr(copies, "may_fetch", lambda _cluster, _node, name: name in world.volume_copies)
    world.stored, world.a, world.b = SnapshotDirectory(tmp_path / "server"), Node(world, "a"), Node(world, "b")
    deleting = asyncio.create_task(world.snapshots.run(world.control))
    async with served(control=world.control, snapshots=world.snapshots) as world.session:
        yield world
        for node in (world.a, world.b):
            for each in (node.uploader, node.fetches, node.packer):
                await each.close()
        await world.snapshots.close()
    deleting.cancel()


@pytest.fixture
async def copied(world):
    """A snapshot that has come from a to the server, and that b is to restore."""
    snapshot = world.a.takes("s")
    await world.a.uploads("s")
    world.b.is_to_restore(snapshot)
    return snapshot


@pytest.fixture
def slow_server(monkeypatch):
    """It sends the start of each stream, and the rest once this is set."""
    go_on, send = asyncio.Event(), transfer_format.send

    async def slowly(*arguments):
        stream = send(*arguments)
        yield await anext(stream)
        await go_on.wait()
        async for chunk in stream:
            yield chunk

    monkeypatch.setattr(transfer_format, "send", slowly)
    return go_on


async def test_a_snapshot_travels_from_node_to_node_through_the_server(world, copied):
    await asyncio.gather(world.b.fetches.fetch(copied), world.b.fetches.fetch(copied))
    await world.b.fetches.fetch(copied)

    assert (world.control.steps, list(world.stored.ids()), world.b.requests) == ([SnapshotCopied("s")], ["s"], 1)
    assert files_in(world.b.folder) == files_in(world.a.folder) > files_in(world.stored)
    assert pages_of(world.b.folder, "s").read_bytes() == PAGES
    assert {(world.stored.path / name).stat().st_mode & 0o777 for name in files_in(world.stored)} == {0o600}


async def test_only_what_has_changed_is_stored_and_sent_either_way(world, monkeypatch):
    changed, heads, send = PAGES[:8192] + b"!" + PAGES[8193:], [], transfer_format.send
    monkeypatch.setattr(transfer_format, "send", lambda directory, head: heads.append(head) or send(directory, head))
    for name, pages in (("first", PAGES), ("second", changed)):
        heads.clear()
        world.b.is_to_restore(snapshot := world.a.takes(name, pages, "shop"))
        await world.a.uploads(name)
        await world.b.fetches.fetch(snapshot)
        assert pages_of(world.b.folder, name).read_bytes() == pages

    assert max(head.sent_bytes for head in heads) < 5000
    assert packs_in(world.a.folder) == packs_in(world.stored) == packs_in(world.b.folder)
    assert len({path.stat().st_ino for path in world.stored.path.rglob("pack-*")}) == 2


async def test_two_namespaces_share_nothing(world):
    for name in ("shop", "bank"):
        world.a.takes(name, PAGES, name)
        await world.a.uploads(name)
    shop, bank = (world.stored.packed.manifest(name).files.keys() for name in ("shop", "bank"))
    assert shop & bank == {"layout"}


async def test_a_pack_that_goes_between_the_question_and_the_upload_is_sent_after_all(world, monkeypatch):
    world.a.takes("first", PAGES, "shop")
    await world.a.uploads("first")
    stored, packs_held = world.snapshots.archive, world.snapshots.archive.packs_held

    async def and_then_deleted(manifest):
        held = await packs_held(manifest)
        await stored.remove("first")
        return held

    monkeypatch.setattr(stored, "packs_held", and_then_deleted)
    world.a.takes("second", PAGES, "shop")
    await world.a.uploads("second")
    assert (world.a.requests, world.stored.is_sound_packed("second")) == (3, True)


async def test_a_pack_that_is_damaged_at_the_server_is_not_passed_on_to_the_next_snapshot(world):
    world.a.takes("first", PAGES, "shop")
    await world.a.uploads("first")
    flip_a_pack(world.stored, "first")
    world.a.takes("second", PAGES, "shop")
    await world.a.uploads("second")
    assert world.stored.is_sound_packed("second")


async def test_packs_that_are_damaged_before_their_upload_are_written_again(world):
    world.a.takes("s")
    assert await world.a.packer.packed("s")
    flip_a_pack(world.a.folder, "s")
    await world.a.uploads("s")
    assert world.stored.is_sound_packed("s")


async def test_a_snapshot_that_there_is_no_room_to_pack_travels_whole(world, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(packs, "encode_pack", full)
    world.b.is_to_restore(snapshot := world.a.takes("s"))
    await world.a.uploads("s")
    await world.b.fetches.fetch(snapshot)
    assert files_in(world.b.folder) == files_in(world.stored) == files_in(world.a.folder)
    assert pages_of(world.b.folder, "s").read_bytes() == PAGES


async def test_an_agent_that_cannot_read_packs_is_told_to_upgrade(world, copied):
    async with world.b.request("GET", "/v1/snapshots/s") as reply:
        assert (reply.status, "Upgrade it" in await reply.text()) == (503, True)


@pytest.mark.parametrize(("spoil", "requests"), [(lambda *_: None, 0), (flip_a_pack, 1)])
async def test_an_evicted_image_is_assembled_from_the_nodes_own_packs_if_they_are_sound(world, copied, spoil, requests):
    world.a.is_to_restore(copied)
    world.a.folder.images.remove("s")
    spoil(world.a.folder, "s")
    world.a.requests = 0
    await world.a.fetches.fetch(copied)
    assert (pages_of(world.a.folder, "s").read_bytes(), world.a.requests) == (PAGES, requests)


async def test_a_large_snapshot_is_never_whole_in_memory(world, monkeypatch):
    for name, size in (("PACK_BYTES", 1 << 20), ("MAX_PACK_BYTES", 2 << 20)):
        monkeypatch.setattr(packs, name, size)
    monkeypatch.setattr(reader, "THREADS", 2)
    world.b.is_to_restore(snapshot := world.a.takes("s", random.Random(0).randbytes(32 << 20)))
    tracemalloc.start()
    try:
        await world.a.uploads("s")
        await world.b.fetches.fetch(snapshot)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


async def test_uploads_go_two_at_a_time_and_once_each(world, slow_server):
    names = [world.a.takes(name).id for name in "pqrs"]
    world.a.uploader.add(names + names)
    await eventually(lambda: len(list(world.stored.path.glob(".packed/.incoming/*"))) == 2)
    assert world.a.requests == 2

    slow_server.set()
    await eventually(lambda: len(world.control.steps) == 4)
    assert world.a.requests == 4


async def test_an_upload_outlasts_an_outage_unless_it_is_forgotten(world):
    world.a.cut_off = True
    world.a.uploader.add([world.a.takes("kept").id, world.a.takes("dropped").id])
    await eventually(lambda: world.a.requests > 8)
    await world.a.uploader.forget("dropped")

    world.a.cut_off = False
    await eventually(lambda: world.control.steps and not world.a.open_requests)
    assert list(world.stored.ids()) == ["kept"]


async def test_an_upload_that_stalls_is_begun_again(world, slow_server, monkeypatch):
    monkeypatch.setattr(transfer_format, "STALL_S", 0.05)
    world.a.uploader.add([world.a.takes("s").id])
    await eventually(lambda: world.a.requests > 1)
    monkeypatch.setattr(transfer_format, "STALL_S", 60)
    slow_server.set()
    await eventually(lambda: world.control.steps)
    world.stored.packed.check_contents("s")


async def test_a_server_without_room_takes_the_copy_when_it_has_some(world, monkeypatch):
    with monkeypatch.context() as full_disk:
        full_disk.setattr(archive, "RESERVED_BYTES", 2**62)
        world.a.uploader.add([world.a.takes("s").id])
        await eventually(lambda: world.a.requests > 2)
        assert not files_in(world.stored)
    await eventually(lambda: world.control.steps == [SnapshotCopied("s")])


async def test_a_node_stops_sending_what_the_server_does_not_want_from_it(world):
    world.b.takes("s")
    world.a.takes("s")
    await world.b.uploads("s")
    assert (world.b.requests, files_in(world.stored), world.control.steps) == (0, set(), [])


async def test_a_damaged_snapshot_is_sent_only_once(world):
    world.a.takes("s")
    flip(pages_of(world.a.folder, "s"))
    await world.a.uploads("s")
    await world.a.uploads("s")
    assert (world.a.requests, files_in(world.stored), world.control.steps) == (1, set(), [])
    assert world.a.uploader.problems["s"].hopeless


async def test_a_truncated_snapshot_is_never_sent_and_holds_up_no_other(world):
    for name in "pq":
        world.a.takes(name)
        pages_of(world.a.folder, name).write_bytes(b"")
    world.a.uploader.add(["p", "q", world.a.takes("s").id])
    await eventually(lambda: world.control.steps)
    assert (world.a.requests, list(world.stored.ids())) == (1, ["s"])


async def test_a_snapshot_that_has_gone_missing_is_not_waited_for(world):
    world.a.uploader.add(["gone"])
    await eventually(lambda: world.a.uploader.problems)
    assert world.a.uploader.problems["gone"].hopeless


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"../out": 4}, "is not a name"),
        ({"manifest.json": 4}, "is not a name"),
        ({"pages": 5}, "do not add up"),
        ({"pages": 9, "less": -5}, "do not add up"),
        ({"pages": 4}, "does not match its checksum"),
    ],
)
async def test_a_stream_that_is_wrong_is_refused_and_leaves_nothing(world, files, words):
    world.a.takes("s", b"1234")
    manifest = replace(world.a.folder.smallest("s"), files={name: File(size, "0") for name, size in files.items()})
    head = msgspec.json.encode(manifest)

    status, text = await world.a.puts("s", len(head).to_bytes(4) + head + b"123456789")

    assert (status, files_in(world.stored)) == (400, set())
    assert words in text


@pytest.mark.parametrize(("body", "status"), [(b"", 503), (b"\xff" * 9, 400), (b"\0\0\0\2\xff{", 400)])
async def test_what_is_no_snapshot_stream_is_refused(world, body, status):
    world.a.takes("s")
    assert (await world.a.puts("s", body))[0] == status


async def test_a_second_upload_takes_over_from_one_that_hangs(world):
    world.a.takes("s")
    hanging = await world.a.stalls_half_way("s")
    await world.a.uploads("s")
    assert ((await hanging)[0], world.control.steps) == (503, [SnapshotCopied("s")])
    world.stored.packed.check_contents("s")


async def test_a_snapshot_discarded_on_its_way_leaves_nothing(world):
    world.a.takes("s")
    hanging = await world.a.stalls_half_way("s")
    world.snapshots.discard([Artifact(SNAPSHOT, "s")])
    await eventually(lambda: world.control.steps)
    assert (world.control.steps, files_in(world.stored)) == ([StoreDiscarded([Artifact(SNAPSHOT, "s")])], set())
    assert (await hanging)[0] == 503


async def test_a_deletion_that_fails_is_tried_again(world, copied, monkeypatch):
    failures, rmtree = [OSError("busy")] * 3, shutil.rmtree

    def stubborn(path, **options):
        if failures:
            raise failures.pop()
        rmtree(path, **options)

    monkeypatch.setattr(shutil, "rmtree", stubborn)
    world.snapshots.discard([Artifact(SNAPSHOT, "s")])
    await eventually(lambda: StoreDiscarded([Artifact(SNAPSHOT, "s")]) in world.control.steps)
    assert (failures, files_in(world.stored)) == ([], set())


async def test_a_server_and_a_node_in_one_folder_leave_each_others_work_alone(world):
    world.a.takes("s")
    hanging = await world.a.stalls_half_way("s")
    incoming = files_in(world.stored)
    world.stored.clear_partial()
    assert files_in(world.stored) == incoming
    hanging.cancel()
    await eventually(lambda: not files_in(world.stored))

    checkpoint = world.stored.images.begin("t")
    assert archive.FolderArchive(world.stored.path).identity == world.stored.images.identity()
    assert checkpoint.exists()


async def test_a_node_gets_only_what_it_is_to_restore(world, copied):
    world.a.folder.remove("s")
    with pytest.raises(HostError, match="Nothing on this node is to be restored"):
        await world.a.fetches.fetch(copied)


async def test_a_server_out_of_reach_is_the_platforms_fault(world, copied):
    world.b.cut_off = True
    with pytest.raises(HostError, match="no route") as failure:
        await world.b.fetches.fetch(copied)
    assert failure.value.reason is Reason.SNAPSHOT_UNAVAILABLE


@pytest.mark.parametrize(("good_chunks", "hangs"), [(0, False), (2, False), (2, True)])
async def test_a_store_that_fails_is_not_the_nodes_fault(world, copied, monkeypatch, good_chunks, hangs):
    chunks = [chunk async for chunk in world.snapshots.archive.get("s")]

    async def failing(snapshot, omit):
        for chunk in chunks[:good_chunks]:
            yield chunk
        if hangs:
            monkeypatch.setattr(transfer_format, "STALL_S", 0.05)
            await asyncio.Future()
        raise OSError("the store is down")

    monkeypatch.setattr(world.snapshots.archive, "get", failing)
    with pytest.raises(HostError, match="could not be fetched") as failure:
        await world.b.fetches.fetch(copied)
    assert failure.value.reason is Reason.SNAPSHOT_UNAVAILABLE


async def test_a_disk_that_cannot_take_a_fetch_is_the_nodes_fault(world, copied, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(transfer_format, "_append_chunk", full)
    with pytest.raises(HostError, match="No space") as failure:
        await world.b.fetches.fetch(copied)
    assert failure.value.reason is Reason.HOST_ERROR


@pytest.mark.parametrize("spoil", [flip_a_pack, SnapshotDirectory.remove])
async def test_with_no_good_copy_on_the_server_a_local_one_is_left_as_it_is(world, copied, spoil):
    spoil(world.stored, "s")
    with pytest.raises(HostError, match="Snapshot s is not on this node") as failure:
        await world.b.fetches.fetch(copied)
    assert (failure.value.reason, files_in(world.b.folder)) == (Reason.RESTORE_FAILED, set())

    world.a.is_to_restore(copied)
    world.a.folder.packed.remove("s")
    (pages := pages_of(world.a.folder, "s")).write_bytes(b"cut")
    await world.a.fetches.fetch(copied)
    assert pages.read_bytes() == b"cut"


async def test_after_a_failed_restore_a_copy_with_a_flipped_byte_is_fetched_again(world, copied):
    world.a.is_to_restore(copied)
    flip(pages_of(world.a.folder, "s"))

    world.a.fetches.mark_suspect("s")
    await world.a.fetches.fetch(copied)

    assert pages_of(world.a.folder, "s").read_bytes() == PAGES


async def test_a_damaged_copy_is_replaced_once_the_new_one_is_whole(world, copied, slow_server):
    world.a.is_to_restore(copied)
    world.a.folder.packed.remove("s")
    (pages := pages_of(world.a.folder, "s")).write_bytes(b"cut")
    first, second = (asyncio.create_task(world.a.fetches.fetch(copied)) for _ in range(2))
    await eventually(lambda: world.a.folder.packed.partial_ids())
    first.cancel()
    await asyncio.wait([first])
    assert pages.read_bytes() == b"cut"

    slow_server.set()
    await second
    assert pages.read_bytes() == PAGES


async def test_a_slow_fetch_tells_each_start_that_waits_how_far_it_has_got(world, copied, monkeypatch):
    go_on, send = asyncio.Event(), transfer_format.send

    async def pausing(*arguments):
        async for chunk in send(*arguments):
            yield chunk
            if len(chunk) == transfer_format.CHUNK_BYTES:
                await go_on.wait()

    async def start(told):
        progress.listen(told.append, timeout_s=0.04)
        await world.b.fetches.fetch(copied)

    monkeypatch.setattr(transfer_format, "send", pausing)
    heard = [], []
    starts = asyncio.gather(*map(start, heard))
    await eventually(lambda: all(told and told[-1].done_bytes > transfer_format.CHUNK_BYTES / 2 for told in heard))
    stored_bytes = sum(file.size_bytes for file in world.stored.smallest("s").files.values())
    assert {(told[-1].total_bytes, told[-1].if_stalled) for told in heard} == {
        (stored_bytes, Reason.SNAPSHOT_UNAVAILABLE)
    }

    go_on.set()
    await starts
    assert [told[-1] for told in heard] == [None, None]


async def test_a_fetch_that_is_cancelled_or_forgotten_leaves_nothing(world, copied, slow_server):
    fetching = asyncio.create_task(world.b.fetches.fetch(copied))
    await eventually(world.b.folder.packed.partial_ids)
    fetching.cancel()
    await asyncio.wait([fetching])
    assert (files_in(world.b.folder), world.b.folder.packed.partial_ids()) == (set(), [])

    fetching = asyncio.create_task(world.b.fetches.fetch(copied))
    await eventually(world.b.folder.packed.partial_ids)
    await world.b.fetches.forget("s")
    assert not files_in(world.b.folder)
    with pytest.raises(HostError, match="discarded"):
        await fetching
