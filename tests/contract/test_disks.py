"""The node's disks on the real kernel, with no runtime."""

import asyncio
import errno
import fcntl
import mmap
import os
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from berth.agent.host import HostError, NodeHome
from berth.agent.linux import mounts
from berth.agent.volumes import fingerprinter, fingerprints, seals, support, uses
from berth.agent.volumes.disks import Disks
from berth.agent.volumes.marks import Marks
from berth.agent.volumes.store import has_mounts
from berth.model.api.status import Reason
from berth.model.attempts import ActorLaunch, Attachment, Launch, RestoreNeeds, Snapshot
from berth.model.names import Key, Kind
from berth.model.runtimes import RuntimeName
from berth.model.spec.tasks import Task
from tests import hosts
from tests.contract.node import eventually, small_disk
from tests.e2e.harness.power import drop_unsynced

pytestmark = pytest.mark.skipif(bool(support.obstacle()), reason="this host cannot mount disks")

MIB = 1 << 20
FREEZE = 0xC0045877


def snapshot(name):
    return Snapshot(id=name, size_bytes=0, needs=RestoreNeeds(runtime=RuntimeName.GVISOR))


class Agent:
    def __init__(self, folder):
        self.home, self.launches = NodeHome("0123abcd", folder), {}

    async def restart(self):
        """As after a SIGKILL, in which its tasks died too."""
        self.disks, self.launches = Disks(self.home), {}
        await self.disks.recover()

    async def cut_power(self):
        await self.disks._fingerprinter.close()
        drop_unsynced(self.home.folder)
        await self.restart()

    def launch(self, attempt, restore=None, *, disk="d1", size_mib=8, **fields):
        self.launches[attempt] = Launch(
            attempt=attempt,
            workload=Key.of(Kind.ACTOR, "a"),
            task=Task(runtime=RuntimeName.GVISOR),
            start_timeout_s=60,
            actor=ActorLaunch(name="a", revision="r", restore=restore and snapshot(restore)),
            volumes=(Attachment(name="data", disk=disk, size_bytes=size_mib * MIB, **fields),),
        )
        return self.launches[attempt]

    async def start(self, attempt, restore=None, **fields):
        await self.disks.attach(launch := self.launch(attempt, restore, **fields))
        return (await self.disks.provide(launch))["data"]

    async def save(self, attempt, name, *, final=False):
        await self.disks.seal(self.launches[attempt], name, final=final)
        if final:
            await self.disks.release(attempt)

    async def can_restore(self, name, **fields):
        try:
            await self.start("trial", name, **fields)
        except HostError as error:
            assert error.reason is Reason.VOLUME_CHANGED  # noqa: PT017
            return False
        finally:
            await self.disks.release("trial")
        return True

    async def stop(self):
        for attempt in self.launches:
            await self.disks.release(attempt)
        leaks = await self.disks.store.leaks()
        await self.disks.close()
        left = hosts.disks_in_use(self.home.folder)
        hosts.unmount_all(self.home.installation, self.home.folder)
        assert (leaks, left, has_mounts(self.home)) == ([], [], False)


@pytest.fixture
async def agent(tmp_path):
    await (agent := Agent(tmp_path / "a node, with: signs")).restart()
    yield agent
    await agent.stop()


@pytest.fixture
async def cramped(tmp_path):
    with small_disk(tmp_path / "small", "40m") as folder:
        await (agent := Agent(folder / "node")).restart()
        yield agent
        await agent.stop()


def write_synced(path, data):
    with path.open("wb", buffering=0) as file:
        assert file.write(data) == len(data)
        os.fsync(file.fileno())


def fill(path):
    with suppress(OSError), path.open("wb", buffering=0) as file:
        while file.write(os.urandom(MIB // 4)):
            os.fsync(file.fileno())


def is_sound(disk):
    return subprocess.run(["e2fsck", "-fn", disk.image.file], capture_output=True).returncode == 0


# Seals.


def overwrite_and_hide(file):
    status = file.stat()
    file.write_text("new")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("change", [overwrite_and_hide, os.unlink, lambda file: file.rename(file.with_name("moved"))])
async def test_a_save_suits_a_volume_until_anything_in_it_changes(agent, change):
    disk = await agent.start("a")
    (file := disk.files / "deep/file").parent.mkdir()
    file.write_text("old")
    await agent.save("a", "a-1")
    await agent.save("a", "a-2")
    assert file.read_text() == "old"
    await agent.restart()
    assert [await agent.can_restore(each) for each in ("a-1", "a-2", "other")] == [True, True, False]

    await agent.start("b", "a-2")
    await agent.save("b", "b-1")
    change(file)
    await agent.disks.release("b")
    assert [await agent.can_restore(each) for each in ("a-2", "b-1")] == [False, False]


async def test_a_write_to_a_page_that_was_mapped_and_dirty_at_the_save_is_seen(agent):
    (file := (await agent.start("a")).files / "file").write_bytes(bytes(4096))
    with file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as pages:
        pages[0] = 1
        await agent.save("a", "a-1")
        pages[0] = 2
    await agent.disks.release("a")

    assert not await agent.can_restore("a-1")


@pytest.fixture
def unfingerprinted(monkeypatch):
    monkeypatch.setattr(fingerprints, "SMALL_STEPS", 0)
    monkeypatch.setattr(fingerprinter, "DELAY_S", 600)


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(fingerprinter, "DELAY_S", 0)
    monkeypatch.setattr(fingerprinter, "MAX_SHARE", 1000)


def overwrite_unstamped(file):
    """The data is on the disk, and its ctime is still to be committed."""
    with file.open("r+b", buffering=0) as opened:
        opened.write(b"later")
        os.fdatasync(opened.fileno())


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("size_mib", [0, 5])
@pytest.mark.parametrize("overwritten", [False, True])
async def test_after_a_power_cut_a_disk_suits_a_save_if_its_contents_do(agent, size_mib, overwritten):
    disk = await agent.start("a")
    (file := disk.files / "file").write_bytes(b"saved" + os.urandom(size_mib * MIB))
    await agent.save("a", "a-1")
    await eventually(lambda: not disk.seals.lacks_fingerprint("a-1"))
    await agent.save("a", "a-2")
    if overwritten:
        overwrite_unstamped(file)
    await agent.cut_power()

    assert [await agent.can_restore(each) for each in ("a-2", "a-1")] == [not overwritten] * 2


@pytest.mark.usefixtures("eager")
async def test_a_large_disk_is_fingerprinted_after_a_wake_by_reading_only_what_has_changed(agent, monkeypatch):
    disk, read, read_one = await agent.start("a"), [], fingerprints._read
    for number in range(500):
        (disk.files / str(number)).write_text("old")
    await agent.save("a", "a-1")
    await eventually(lambda: not disk.seals.lacks_fingerprint("a-1"))
    (disk.files / "7").write_text("new")
    await agent.save("a", "a", final=True)
    monkeypatch.setattr(fingerprints, "_read", lambda found, *rest: read.append(found.name) or read_one(found, *rest))

    disk = await agent.start("b", "a")
    await eventually(lambda: not disk.seals.lacks_fingerprint("a"))

    assert read == [b"7"]
    await agent.cut_power()
    assert await agent.can_restore("a")


@pytest.mark.usefixtures("unfingerprinted")
async def test_a_write_while_a_fingerprint_is_taken_leaves_none(agent):
    (file := (disk := await agent.start("a")).files / "file").write_text("saved")
    await agent.save("a", "a-1")

    disk.seals.add_fingerprint("a-1", lambda count: count and overwrite_unstamped(file))

    assert disk.seals.lacks_fingerprint("a-1")


@pytest.mark.usefixtures("unfingerprinted")
async def test_a_suspend_survives_a_power_cut_but_not_once_a_task_has_had_the_volume_since(agent, monkeypatch):
    monkeypatch.setattr(seals, "last_change_ns", lambda _: pytest.fail("It looked at the files."))
    ((await agent.start("a")).files / "file").write_text("never synced by its task")
    await agent.save("a", "a", final=True)
    await agent.cut_power()

    assert ((await agent.start("b", "a")).files / "file").read_text() == "never synced by its task"
    await agent.cut_power()
    assert not await agent.can_restore("a")


@pytest.mark.usefixtures("unfingerprinted")
@pytest.mark.parametrize("thawed", [False, True])
async def test_a_save_is_as_good_as_a_suspend_if_its_task_never_moved_again(agent, thawed):
    await agent.start("a")
    await agent.save("a", "a-1")
    agent.disks.note_still("a", "a-1")
    if thawed:
        agent.disks.note_still("a", None)
    await agent.disks.release("a")
    await agent.cut_power()

    assert await agent.can_restore("a-1") is not thawed


async def test_ctimes_prove_nothing_once_the_clock_has_been_set_back(agent, monkeypatch):
    await agent.start("a")
    await agent.save("a", "a-1")
    await agent.disks.release("a")
    time_ns = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: time_ns() - 10**9)

    assert not await agent.can_restore("a-1")


async def test_files_that_a_user_copies_in_break_a_seal_and_a_copy_brings_its_own(agent):
    async def restore(_copy, folder):
        (folder / "file").write_text("copied")
        return Marks(["a"], is_new=False)

    agent.disks.store.restore = restore
    assert await agent.can_restore("a", origin=snapshot("copy"))
    await agent.start("b", "a")
    await agent.save("b", "b", final=True)
    async with agent.disks.borrowed("d1", write=True) as disk:
        await eventually(lambda: (disk.files / "file").write_text("new") and not disk.seals.holds("b"))

    assert not await agent.can_restore("b")


# Holders.


async def test_a_second_writer_waits_for_the_first_and_a_disk_in_use_is_not_removed(agent):
    await agent.start("a")
    second = asyncio.create_task(agent.start("b"))
    await agent.start("reader", read_only=True)
    with pytest.raises(OSError, match="in use"):
        await agent.disks.remove("d1")
    assert not second.done()

    await agent.disks.release("a")
    disk = await second
    for attempt in ("b", "reader"):
        await agent.disks.release(attempt)
    for _ in range(2):
        await agent.disks.remove("d1")
    assert (agent.disks.store.ids(), disk.folder.exists()) == ([], False)


async def test_only_the_most_recently_used_idle_disks_stay_mounted(agent, monkeypatch):
    monkeypatch.setattr(uses, "MAX_IDLE_MOUNTS", 2)
    disks = {name: await agent.start(name, disk=name, implied=True) for name in "abcde"}
    (disks["b"].files / "file").write_text("kept")
    for name in "badc":
        await agent.disks.release(name)

    await eventually(lambda: len(hosts.loop_devices(agent.home.folder)) == 3)
    assert [name for name, disk in disks.items() if disk.image.is_mounted] == ["c", "d", "e"]
    assert ((await agent.start("b", disk="b", required=True)).files / "file").read_text() == "kept"


async def test_a_blank_is_small_and_is_claimed_where_it_is_or_else_swept(agent):
    launch = agent.launch("a", size_mib=10240, implied=True)
    blank, unused = [await agent.disks.store.make_blank(launch.volumes[0]) for _ in range(2)]
    assert blank.image.file.stat().st_blocks * 512 < MIB
    with (blank.files / "file").open("w") as file:
        await agent.disks.attach(launch)
        assert await agent.disks.provide(launch, {"data": blank}) == {"data": blank}
        file.write("from before its name")
    await agent.disks.store.discard_blank(blank)
    assert await agent.disks.store.leaks() == []
    await agent.restart()

    assert not unused.folder.exists()
    assert ((await agent.start("b", required=True)).files / "file").read_text() == "from before its name"


async def test_a_folder_and_a_loop_device_that_belong_to_no_disk_are_reported(agent):
    await Disks(agent.home).store.make_blank(agent.launch("a").volumes[0])

    assert [thing.split()[0] for thing in await agent.disks.store.leaks()] == ["folder", "loop"]
    await agent.restart()


# Faults.


async def test_a_file_system_that_lives_on_unmounted_is_joined_and_gets_no_second_loop_device(agent):
    disk = await agent.start("a")
    with (disk.files / "file").open("wb", buffering=0) as held:
        mounts.detach(disk.root)
        await agent.restart()
        again = await agent.start("b", required=True)
        held.write(b"still the same")

        assert (again.files / "file").read_bytes() == b"still the same"
        assert len(hosts.loop_devices(agent.home.folder)) == 1


@pytest.mark.parametrize("restart", [False, True])
async def test_a_disk_whose_image_is_deleted_while_it_is_mounted_is_lost(agent, restart):
    disk = await agent.start("a")
    await agent.disks.release("a")
    disk.image.file.unlink()
    if restart:
        await agent.restart()

    with pytest.raises(HostError) as caught:
        await agent.start("a", required=True)
    assert caught.value.reason is Reason.VOLUME_LOST
    assert (await agent.start("a")).is_new


async def test_another_mount_namespace_does_not_keep_a_disk_from_growing(agent):
    await agent.start("a")
    command = ["unshare", "--mount", "--propagation=private", "sh", "-c", "echo; read _"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sandbox:  # noqa: ASYNC220
        sandbox.stdout.readline()
        await agent.disks.release("a")

        space = os.statvfs((await agent.start("b", size_mib=1024, implied=True)).files)

    assert round(space.f_bavail * space.f_frsize / MIB) == 1024


async def test_a_reader_keeps_no_writer_from_starting_with_a_larger_size_and_it_grows_in_the_end(agent):
    with ((await agent.start("reader", read_only=True)).files / "file").open("wb", buffering=0) as held:
        disk = await agent.start("a", size_mib=32)
        held.write(b"still the same")
    for attempt in ("reader", "a"):
        await agent.disks.release(attempt)

    space = os.statvfs((await agent.start("b", size_mib=32)).files)
    assert (round(space.f_bavail * space.f_frsize / MIB), (disk.files / "file").read_text()) == (32, "still the same")


async def test_the_next_agent_thaws_a_disk_and_no_ioctl_reaches_the_file_system_beneath_one(agent):
    disk = await agent.start("a")
    with disk.image.root() as root:
        fcntl.ioctl(root, FREEZE, 0)
    await agent.restart()
    with disk.image.root() as root:
        fcntl.ioctl(root, FREEZE, 0)  # EBUSY, were it still frozen.
    disk.image.thaw()

    mounts.detach(disk.root)
    with pytest.raises(OSError, match="not mounted"), disk.image.root():
        pass


async def test_a_size_is_promised_or_refused_and_a_full_node_then_fails_no_write(cramped):
    with pytest.raises(HostError, match=r"no room for a volume of 64"):
        await cramped.start("big", disk="big", size_mib=64)
    disk = await cramped.start("a", size_mib=16)
    fill(cramped.home.folder / "ballast")

    write_synced(disk.files / "file", os.urandom(15 * MIB))
    await cramped.save("a", "a", final=True)
    assert (await cramped.can_restore("a", size_mib=16), cramped.disks.store.ids()) == (True, ["d1"])


async def test_a_sparse_disk_accepts_no_more_than_its_node_has_room_for(cramped):
    (taken := cramped.home.folder.with_name("taken")).write_bytes(bytes(20 * MIB))
    disk = await cramped.start("a", size_mib=1024, implied=True)
    for expected_mib in (17, 37):
        with pytest.raises(OSError, match="No space"), (disk.files / "file").open("ab") as file:
            file.write(b"x" * 64 * MIB)
        disk.sync()
        assert abs((disk.files / "file").stat().st_size / MIB - expected_mib) < 2
        taken.unlink(missing_ok=True)
        assert await cramped.disks.look() == {}


async def test_a_sparse_disk_on_a_node_that_fills_loses_no_synced_write_and_is_mended(cramped):
    disk, kept = await cramped.start("a", size_mib=1024, implied=True), os.urandom(MIB)
    write_synced(disk.files / "kept", kept)
    fill(cramped.home.folder / "ballast")
    for number in range(3):
        with pytest.raises(OSError) as caught:  # noqa: PT011
            write_synced(disk.files / f"refused{number}", kept)
        assert caught.value.errno in (errno.ENOSPC, errno.EIO, errno.EROFS)
    await cramped.save("a", "a-1")
    assert await cramped.disks.look() == {"a": "data"}
    await cramped.disks.release("a")
    (cramped.home.folder / "ballast").unlink()

    disk = await cramped.start("b", required=True, implied=True)
    write_synced(disk.files / "more", kept)
    assert ((disk.files / "kept").read_bytes() == kept, await cramped.disks.look()) == (True, {})
    assert not disk.seals.holds("a-1")
    await cramped.stop()
    assert is_sound(disk)


async def test_seeding_that_was_cut_short_is_done_again_and_a_users_files_are_never_replaced(agent):
    def half(folder):
        (folder / "half").mkdir()
        raise InterruptedError

    disk, other = await agent.start("a"), await agent.start("b", disk="d2")
    with pytest.raises(InterruptedError):
        disk.seed(half, None)
    (other.files / "copied in").touch()
    for name in ("first", "second"):
        for each in (disk, other):
            each.seed(lambda folder, name=name: (folder / name).touch(), (7, 8))

    assert [(path.name, path.stat().st_uid) for each in (disk, other) for path in each.files.iterdir()] == [
        ("first", 7),
        ("copied in", 7),
    ]


KILLED_AT_A_LINE = """
import asyncio, os, sys, threading
from pathlib import Path
from berth.agent.host import NodeHome
from berth.agent.volumes.disks import Disks
from berth.model.attempts import Attachment

async def work(disks):
    await disks.recover()
    for disk, size in (("kept", 8), ("kept", 300), ("gone", 8)):
        wanted = Attachment(name="v", disk=disk, size_bytes=size << 20, implied=True)
        async with disks.borrowed(wanted, write=True) as one:
            one.seed(lambda folder: (folder / "file").write_text("seeded"), None)
    await disks.remove("gone")
    await disks.close()

def trace(frame, event, _):
    global lines_left
    if frame.f_code.co_filename.endswith(tuple(f"volumes/{name}.py" for name in "disk disks store uses ext4".split())):
        if (lines_left := lines_left - (event == "line")) == 0:
            os.kill(os.getpid(), 9)
        return trace

for number in range(1, 100_000, int(sys.argv[2])):
    if (child := os.fork()) == 0:
        lines_left, disks = number, Disks(NodeHome("0", Path(sys.argv[1], str(number))))
        threading.settrace(trace), sys.settrace(trace)
        asyncio.run(work(disks))
        os._exit(0)
    if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -9:
        sys.exit(code)
"""


@pytest.mark.parametrize("step", [41, pytest.param(3, marks=pytest.mark.slow)])
async def test_an_agent_that_is_killed_at_any_line_leaves_whole_disks_and_no_leak(tmp_path, step):
    killer = await asyncio.create_subprocess_exec(sys.executable, "-c", KILLED_AT_A_LINE, tmp_path, str(step))
    code, folders = await killer.wait(), list(tmp_path.iterdir())
    try:
        for folder in folders:
            await (agent := Agent(folder)).restart()
            disk = await agent.start("a", disk="kept", size_mib=300, implied=True)
            disk.seed(lambda folder: (folder / "file").write_text("seeded"), None)
            space = os.statvfs(disk.files)
            assert ((disk.files / "file").read_text(), round(space.f_bavail * space.f_frsize / MIB)) == ("seeded", 300)
            await agent.disks.remove("gone")
            await agent.stop()
            assert is_sound(disk)
    finally:
        for folder in folders:
            hosts.unmount_all("0", folder)
    assert (code, len(folders) > 10) == (0, True)
