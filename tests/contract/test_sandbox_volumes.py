"""What is particular to volumes in a sandbox: its short cuts to a start, and files that stay open through a suspend."""

import shutil
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from berth.model.attempts import ActorLaunch, Attachment
from berth.model.spec.tasks import Mount, VolumeMount
from tests.contract.guest import Guest, passive
from tests.contract.node import eventually
from tests.contract.test_gvisor import full_pool
from tests.contract.test_volumes import volume

pytestmark = pytest.mark.gvisor

DATABASE = """
import sqlite3
db = sqlite3.connect("/data/db", isolation_level=None, timeout=0)
db.execute("pragma journal_mode=wal")
db.execute("create table if not exists t(n)")
"""


def workspace(disk):
    entries = tuple(VolumeMount(name="files", path=f"/{name}", sub_path=name) for name in ("app", "root", "home"))
    return {"volumes": entries, "disks": [Attachment(name="files", disk=disk, size_bytes=64 << 20, implied=True)]}


async def test_a_wake_goes_into_a_spare_with_its_database_locked_and_its_socket_bound(gvisor):
    actor = await gvisor.actor(**volume(gvisor))
    held = "import socket; s = socket.socket(socket.AF_UNIX); s.bind('/data/s'); s.listen()\n" + DATABASE
    held += "db.execute('begin immediate'); db.execute('insert into t values (1)'); memory += [db, s]"
    await gvisor.ask(actor, f"exec({held.replace('timeout=0', 'check_same_thread=False')!r}, dict(memory=memory))")
    snapshot = await gvisor.suspend(actor)
    spares = await full_pool(gvisor)

    actor = await gvisor.actor("a", snapshot, **volume(gvisor, required=True))

    assert any((spare / "attempt").is_symlink() for spare in spares)
    other = Guest(gvisor, actor)
    assert b"locked" in (await other.run(["python3", "-c", DATABASE + "db.execute('insert into t values (2)')"])).err
    await gvisor.ask(actor, "bool(memory[0].execute('commit'))")
    script = "import socket; socket.socket(socket.AF_UNIX).connect('/data/s'); print(*db.execute('select n from t'))"
    assert await other.says(["python3", "-c", DATABASE + script]) == "(1,)\n"


async def test_open_files_are_found_again_on_a_disk_that_was_rebuilt(gvisor):
    actor = await gvisor.actor(**volume(gvisor))
    await gvisor.ask(actor, "shell('mkdir /data/d; echo one >/data/d/log'), memory.append(open('/data/d/log', 'a+'))")
    snapshot = await gvisor.suspend(actor)
    async with gvisor.disks.borrowed("d1") as old, gvisor.disks.borrowed(volume(gvisor, disk="d2")["disks"][0]) as new:
        (new.files / "takes-an-inode").touch()
        new.seed(None, None)
        shutil.copytree(old.files, new.files, dirs_exist_ok=True)
        assert (old.files / "d/log").stat().st_ino != (new.files / "d/log").stat().st_ino
        new.seals.add([snapshot.id], intact=True)

    actor = await gvisor.actor("a", snapshot, **volume(gvisor, disk="d2", required=True))

    await gvisor.ask(actor, "memory[0].write('two'), memory[0].flush()")
    assert await gvisor.ask(actor, "shell('cat /data/d/log')") == "one\ntwo"


async def test_a_new_actor_takes_a_warm_instance_with_a_disk_of_its_own(gvisor):
    golden = await gvisor.suspend((await passive(gvisor, files={"given": "first\n"}, **workspace("trial"))).attempt)
    actor = ActorLaunch(name="a", revision="passive", restore=golden, golden=True, warm=1)

    async def new(disk):
        launch = gvisor.launch(actor=actor, passive=True, files={"given": "first\n"}, **workspace(disk))
        return Guest(gvisor, await gvisor.start(replace(launch, routed=True)))

    await (await new("d1")).says("echo theirs | tee given ~/note")
    await eventually(lambda: gvisor.runtime.pools.usage().instances)
    second = await new("d2")

    assert gvisor.runtime.pools.usage().hits == 1
    assert await second.says("cat given; ls ~; stat -c %U /home/user; echo mine >~/note") == "first\nuser\n"
    await gvisor.destroy(second.attempt)
    assert await (await new("d2")).says("cat ~/note") == "mine\n"


WATCHFUL = """
import mmap, os, socket
os.makedirs("/app/gone/deep"), os.chdir("/app/gone"), os.mkfifo("deep/pipe")
(listener := socket.socket(socket.AF_UNIX)).bind("deep/socket")
with open("mapped", "w+") as file, open("/root/log", "w", buffering=1) as log:
    file.write("real"), file.flush()
    pages = mmap.mmap(file.fileno(), 0)
    log.write("begun\\n")
    while pages[:] == b"real":
        pass
    open("/misled", "w").close(), log.write("old memory")
"""


async def test_a_sandbox_gets_its_layer_back_over_a_changed_volume_and_its_commands_take_no_step(gvisor):
    box = await passive(gvisor, files={"watchful.py": WATCHFUL}, **workspace("d1"))
    await box.says("echo installed >/usr/local/tool; python3 watchful.py >/dev/null 2>&1 &")
    await box.says("until [ -s /root/log ]; do sleep 0.02; done")
    snapshot = await gvisor.suspend(box.attempt)
    async with gvisor.disks.borrowed("d1", write=True) as disk:
        shutil.rmtree(disk.files / "app/gone")
        (disk.files / "app/gone").write_text("newer\n")
    actor = ActorLaunch(name="a", revision="passive", restore=snapshot, salvage=True)
    launch = gvisor.launch(actor=actor, passive=True, files={"watchful.py": WATCHFUL}, **workspace("d1"))

    box = Guest(gvisor, await gvisor.start(launch))

    found = await box.says(
        "cat /usr/local/tool gone /root/log; ls -A . /mis* 2>/dev/null; grep -l watchfu[l] /proc/*/cmdline; :"
    )
    assert found == "installed\nnewer\nbegun\n.:\ngone\nwatchful.py\n"
    await box.says("python3 -c ''; echo more >>gone")
    box = await passive(gvisor, await gvisor.suspend(box.attempt), files={"watchful.py": WATCHFUL}, **workspace("d1"))
    assert await box.says("cat /usr/local/tool gone") == "installed\nnewer\nmore\n"


async def test_a_volume_does_not_hide_berths_python_within_it(gvisor):
    around = Path(sys.base_prefix).parent
    if around in (Path("/"), Path("/usr")):
        pytest.skip("Python is the system's")
    task = volume(gvisor) | {"volumes": (VolumeMount(name="data", path=str(around)),)}
    box = await passive(gvisor, **task)
    await box.says(f"echo volume >{around}/note; echo layer >{sys.base_prefix}/note")

    box = await passive(gvisor, await gvisor.suspend(box.attempt), **task)

    assert await box.says(f"python3 -S -c ''; cat {around}/note {sys.base_prefix}/note") == "volume\nlayer\n"


async def test_a_volume_and_a_mount_may_lie_within_a_volume(gvisor, tmp_path):
    (tmp_path / "host").mkdir()
    disks = [Attachment(name=name, disk=name, size_bytes=8 << 20) for name in ("outer", "inner")]
    entries = (VolumeMount(name="outer", path="/data"), VolumeMount(name="inner", path="/data/wal"))
    mounts = (Mount(host=str(tmp_path / "host"), path="/data/host"),)

    await gvisor.run("touch", "/data/a", "/data/wal/b", "/data/host/c", disks=disks, volumes=entries, mounts=mounts)

    async with gvisor.disks.borrowed("outer") as outer, gvisor.disks.borrowed("inner") as inner:
        found = [
            sorted(path.name for path in each.rglob("*")) for each in (outer.files, inner.files, tmp_path / "host")
        ]
    assert found == [["a", "host", "wal"], ["b"], ["c"]]
