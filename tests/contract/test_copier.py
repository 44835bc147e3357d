"""The node's copier, on real disks with real writers."""

import asyncio
import mmap
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from berth.agent.host import NodeHome
from berth.agent.linux import process_pool
from berth.agent.linux.spawn import spawn
from berth.agent.storage.packer import Packer
from berth.agent.volumes import copier as copier_module
from berth.agent.volumes.bases import Bases
from berth.agent.volumes.copier import Copier
from berth.agent.volumes.disks import Disks
from berth.agent.volumes.restoring import unpack
from berth.model.attempts import Attachment
from berth.model.link.volumes import CopyOrder
from berth.snapshots.directory import SnapshotDirectory
from tests.contract.test_disks import overwrite_unstamped
from tests.e2e.harness.power import drop_unsynced
from tests.unit.snapshots.trees.stores import picture

LEDGER = """
import itertools, os, sqlite3, sys
os.chdir(sys.argv[1])
db = sqlite3.connect("db", isolation_level=None)
db.executescript("pragma synchronous=off; create table rows (n, padding)")
for n in itertools.count(1):
    db.execute("insert into rows values (?, randomblob(300))", (n,))
    with open("next", "w") as file:
        file.write(str(n))
    os.rename("next", "acknowledged")
    if n == 50:
        print(flush=True)
"""
FREEZER = """
import os, sys
from pathlib import Path
from berth.agent.volumes.ext4 import Image
from berth.agent.volumes.freezing import Freezer
freezer = Freezer()
try:
    with freezer.frozen(Image(*map(Path, sys.argv[2:])), float(sys.argv[1])):
        print(freezer.pid, flush=True)
        input()
except OSError as error:
    print(type(error).__name__, flush=True)
"""


class Node:
    def __init__(self, folder):
        self.folder, self.disks = folder, Disks(NodeHome("0000c0de", folder))
        self.directory, self._reports = SnapshotDirectory(folder / "snapshots"), asyncio.Queue()
        bases, packer = Bases(self.directory.packed, None, None), Packer(self.directory)
        self.copier = Copier(self.directory, self.disks, bases, packer, self._no_uploads, self._reports.put_nowait)

    async def _no_uploads(self, disk):
        pass

    def writing(self):
        return self.disks.borrowed(Attachment(name="data", disk="d1", size_bytes=1 << 30, implied=True), write=True)

    async def copy(self, name, base=None, times=1):
        for _ in range(times):
            self.copier.obey(CopyOrder(disk="d1", snapshot=name, namespace="shop", base=base, urgent=True))
        return await self._reports.get()

    async def restored(self, report):
        assert report.copy, report
        (folder := self.folder / f"restored-{report.snapshot}").mkdir()
        self.seals, self.is_new = await unpack(self.directory, report.copy, folder)
        return folder


@pytest.fixture
async def node(tmp_path):
    made = Node(tmp_path)
    if made.disks.store.why_not:
        pytest.skip(made.disks.store.why_not)
    yield made
    await made.copier.close()
    await made.disks.close()
    assert not list(made.directory.packed.path.glob(".partial/*"))


@contextmanager
def running(program, *arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program, *map(str, arguments)], **pipes) as process:
        try:
            yield process, process.stdout.readline()
        finally:
            process.kill()


async def test_a_write_whose_ctime_was_lost_in_a_power_cut_is_copied(node):
    async with node.writing() as disk:
        (disk.files / "db").write_text("older")
    await node.copy("c1")
    async with node.writing() as disk:
        disk.sync()
        overwrite_unstamped(disk.files / "db")
        drop_unsynced(node.folder)

    assert (await node.restored(await node.copy("c2", "c1")) / "db").read_text() == "later"
    assert (await node.copy("c3", "c2")).copy is None


async def test_a_tiny_disk_costs_no_process_and_an_order_makes_one_copy(node, monkeypatch):
    monkeypatch.setattr(process_pool, "spawn", None)
    async with node.writing() as disk:
        (disk.files / "a").write_text("one")

    first = await node.copy("c1", times=2)
    again = await node.copy("c1")
    async with node.writing():
        unchanged = await node.copy("c2", "c1")
        assert picture(await node.restored(first)) == picture(disk.files)

    assert (again.copy, abs(again.taken_at - first.taken_at) < 1) == (first.copy, True)
    assert (unchanged.snapshot, unchanged.copy, unchanged.error, node.directory.ids()) == ("c2", None, None, {"c1"})


async def test_a_disk_that_is_not_there_is_reported_as_missing(node):
    report = await node.copy("c1")
    assert (report.missing, "no longer has the disk" in report.error, node.disks.store.ids()) == (True, True, [])


async def test_a_database_that_never_rests_is_copied_at_one_instant(node):
    async with node.writing() as disk:
        with running(LEDGER, disk.files):
            reports = [await node.copy(f"c{number}", f"c{number - 1}" if number else None) for number in range(4)]

    counts = []
    for report in reports:
        with closing(sqlite3.connect((folder := await node.restored(report)) / "db")) as db:
            assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
            counts += db.execute("select count(*) from rows").fetchone()
        assert counts[-1] - int((folder / "acknowledged").read_text()) in (0, 1)
    assert counts == sorted(counts)


async def test_a_write_to_a_page_that_is_dirty_already_is_in_the_next_copy(node):
    async with node.writing() as disk:
        (disk.files / "mapped").write_bytes(bytes(4096))
        with (disk.files / "mapped").open("r+b") as file, mmap.mmap(file.fileno(), 4096) as memory:
            memory[:3] = b"one"
            await node.copy("c1")
            memory[:3] = b"two"
            second = await node.copy("c2", "c1")

    assert (await node.restored(second) / "mapped").read_bytes()[:3] == b"two"


async def test_a_seal_travels_only_while_it_holds(node):
    async with node.writing() as disk:
        (disk.files / "a").write_text("one")
        await node.copy("c1")
        disk.seals.add(["save"], intact=False)
        await node.restored(await node.copy("c2", "c1"))
        assert node.seals == ["save"]

        (disk.files / "a").write_text("two")
        await node.restored(await node.copy("c3", "c2"))
        assert node.seals == []


async def test_files_that_no_task_has_had_are_still_new_in_their_copy(node):
    async with node.writing() as disk:
        (disk.files / "a").write_text("copied in")
    await node.restored(await node.copy("c1"))
    assert node.is_new

    async with node.writing() as disk:
        disk.seed(None, (1000, 1000))
    await node.restored(await node.copy("c2", "c1"))
    assert not node.is_new


async def test_a_copy_that_hangs_is_stopped_and_the_next_succeeds(node, monkeypatch):
    def spawn_stopped(*args, **kwargs):
        (process := spawn(*args, **kwargs)).signal(signal.SIGSTOP)
        return process

    async with node.writing() as disk:
        (disk.files / "a").write_bytes(os.urandom(2 << 20))
    with monkeypatch.context() as patched:
        patched.setattr(process_pool, "spawn", spawn_stopped)
        patched.setattr(copier_module, "STALL_S", 0.05)
        assert "read and wrote nothing" in (await node.copy("c1")).error

    assert (await node.copy("c2")).copy


@pytest.mark.parametrize("fate", ["it is killed", "it hangs", "its guard is killed"])
async def test_a_freeze_ends_whatever_becomes_of_whoever_asked(node, fate):
    async with node.writing() as disk:
        limit_s = 0.3 if fate == "it hangs" else 600
        with running(FREEZER, limit_s, disk.image.file, disk.root) as (process, guard):
            write = asyncio.create_task(asyncio.to_thread((disk.files / "a").write_text, "one"))
            try:
                if fate == "it is killed":
                    assert not (await asyncio.wait([write], timeout=0.1))[0]
                    process.kill()
                elif fate == "its guard is killed":
                    os.kill(int(guard), signal.SIGKILL)
                    assert process.communicate("\n")[0].strip() in ("BrokenPipeError", "ConnectionResetError")
                await asyncio.wait_for(asyncio.shield(write), 30)
            finally:
                disk.image.thaw()
            if fate == "it hangs":
                assert process.communicate("\n")[0].strip() == "TimeoutError"


async def test_only_a_mounted_disk_is_ever_frozen(node, monkeypatch):
    async with node.writing() as disk:
        pass
    disk.unmount()
    disk.root.mkdir(exist_ok=True)
    monkeypatch.setattr("fcntl.ioctl", lambda *_: pytest.fail("It reached the file system beneath."))

    with pytest.raises(OSError, match="not mounted"), disk.image.frozen():
        pass
