"""What every runtime does with a task's volumes."""

import os

import pytest

from berth.agent.linux import mounts
from berth.agent.volumes import support
from berth.model.api.status import Reason
from berth.model.attempts import Attachment, Secrets
from berth.model.runtimes import RuntimeName
from berth.model.spec.tasks import VolumeMount
from tests.contract.conftest import GVISOR, PODMAN
from tests.contract.test_companions import place, program
from tests.e2e.harness.power import drop_unsynced

pytestmark = pytest.mark.skipif(bool(support.obstacle()), reason="this host cannot mount disks")

MIB = 1 << 20
FILL = """
import errno, os, sys
with open(sys.argv[1], "ab", buffering=0) as file:
    try:
        while True:
            file.write(bytes(1 << 16))
    except OSError as error:
        print(errno.errorcode[error.errno], round(file.tell() / 2**20))
"""


@pytest.fixture(params=["process", GVISOR, PODMAN])
async def node(request, new_node):
    return await new_node(request.param)


def entry(node, path="data", **fields):
    return VolumeMount(path=place(node, path), name="data", **fields)


def volume(node, size_mib=8, *, read_only=False, required=False, disk="d1", **fields):
    """The fields of a launch with one volume, whose path is in $DATA."""
    attachment = Attachment(name="data", disk=disk, size_bytes=size_mib * MIB, read_only=read_only, required=required)
    mount = entry(node, read_only=read_only, **fields)
    return {"disks": [attachment], "volumes": (mount,), "env": {"DATA": mount.path}}


async def output(node, *command, **task):
    attempt = await node.start(node.launch(*command, **task))
    await node.runtime.wait(attempt)
    await node.destroy(attempt)
    return node.log(attempt)


async def shell(node, script, **task):
    return await output(node, "sh", "-c", script, **task)


async def test_a_synced_write_survives_the_task_the_agent_and_a_power_cut(node):
    script = "echo one >$DATA/log; sync $DATA/log $DATA; echo ready; sleep 600"
    writer = await node.script(script, **volume(node))
    await node.restart(cleanly=False)
    node.disks.adopt(node.launches[writer])
    assert await node.runtime.adopt(node.launches[writer])
    await node.kill(writer)
    await node.destroy(writer)

    script = "echo two >>$DATA/log; sync $DATA/log; touch $DATA/unsynced"
    assert await shell(node, script, **volume(node, required=True)) == ""
    drop_unsynced(node.home.folder)
    await node.restart(cleanly=False)

    assert await shell(node, "cat $DATA/log", **volume(node, required=True)) == "one\ntwo\n"


async def test_a_volume_is_full_at_its_size_and_grows_with_it(node):
    fill = ("python3", "-S", "-c", FILL, f"{place(node, 'data')}/big")

    assert await output(node, *fill, **volume(node, 8)) == "ENOSPC 8\n"
    assert await output(node, *fill, **volume(node, 20, required=True)) == "ENOSPC 20\n"


@pytest.mark.slow
async def test_readers_see_what_the_writer_writes_and_can_change_nothing(node):
    await node.script("echo kept >$DATA/file; sync $DATA/file; echo ready; sleep 600", **volume(node))
    script = "{ echo no >$DATA/file; rm $DATA/file; mkdir $DATA/new; } 2>&1 | grep -c Read-only; cat $DATA/*"

    assert await shell(node, script, **volume(node, read_only=True)) == "3\nkept\n"


async def test_a_required_disk_that_is_missing_is_not_made_afresh(node):
    error = await node.refusal(node.launch("true", **volume(node, required=True)))

    assert (error.reason, node.disks.store.ids()) == (Reason.VOLUME_LOST, [])


async def test_a_new_volume_gets_the_tasks_files_once_and_belongs_to_its_user(node):
    task = volume(node) | {"files": {f"{place(node, 'data')}/etc/conf": "first\n"}, "user": "1234:1235"}
    script = "ls -A $DATA; stat -c %u:%g $DATA $DATA/etc/conf; cat $DATA/etc/conf; echo edited >$DATA/etc/conf"

    assert await shell(node, script, **task) == "etc\n1234:1235\n1234:1235\nfirst\n"
    assert await shell(node, "cat $DATA/etc/conf", **task) == "edited\n"


@pytest.mark.slow
async def test_init_programs_and_companions_share_a_volume_each_on_its_own_terms(node):
    rw, ro = entry(node, "in"), entry(node, "out", read_only=True)
    init = program(node, "init", f"echo prepared >{rw.path}/file", volumes=(rw,))
    reader = program(node, "reader", f"touch {ro.path}/x 2>/dev/null || echo reader: $(cat {ro.path}/*)", volumes=(ro,))

    log = await shell(node, "echo task: $(cat $DATA/file)", init=(init,), companions=(reader,), **volume(node))

    assert sorted(log.splitlines()) == ["reader: prepared", "task: prepared"]


@pytest.mark.slow
async def test_a_sub_path_shows_one_folder_and_a_link_in_its_place_is_not_followed(node, tmp_path):
    (tmp_path / "secret").write_text("the host's")
    assert await shell(node, "echo inside >$DATA/file", **volume(node, sub_path="part")) == ""
    assert await shell(node, f"cat $DATA/part/file; ln -s {tmp_path} $DATA/link", **volume(node)) == "inside\n"

    error = await node.refusal(node.launch("true", **volume(node, sub_path="link")))

    assert error.reason is Reason.START_FAILED


async def test_an_images_files_and_owners_go_into_a_new_volume(boxed, layout):
    def at(path, disk):
        return volume(boxed, disk=disk) | {"volumes": (VolumeMount(path=path, name="data"),), "image": layout.reference}

    script = "cat /srv/index.html; busybox stat -c ' %u:%g' /srv; echo mine >/srv/index.html"
    assert await shell(boxed, script, **at("/srv", "d1")) == "first 1000:2000\n"
    assert await shell(boxed, "cat /srv/index.html", **at("/srv", "d1")) == "mine\n"
    # In the image, this is a link to a folder that only the host has.
    assert await shell(boxed, "busybox ls -A /outside/", **at("/outside", "d2")) == ""


async def test_a_container_that_starts_as_root_finds_the_owners_that_its_image_gave_the_folder(layout, podman):
    """As the images of PostgreSQL and Redis have it."""
    (data := layout.folder / "part/data").mkdir(parents=True)
    os.chown(data, 999, 998)
    data.chmod(0o700)
    layout.add(data.parent, "/var/lib", volume="/var/lib/data")
    task = volume(podman) | {"volumes": (VolumeMount(path="/var/lib/data", name="data"),), "image": layout.reference}
    script = "cd /var/lib/data; busybox stat -c '%u:%g %a' .; busybox ls -A; : >file"

    assert await shell(podman, script, user="0", **task) == "999:998 700\n"
    assert await shell(podman, script, user="0", **task) == "999:998 700\nfile\n"


async def test_a_secret_file_is_never_stored_in_a_volume(podman):
    task = volume(podman) | {"secrets": Secrets(files={"/data/key": "hush"})}

    assert await shell(podman, "cat /data/key", **task) == "hush"
    assert await shell(podman, "cat /data/*", **volume(podman)) == ""


@pytest.mark.parametrize("flavor", ["process", GVISOR])
async def test_a_snapshot_neither_holds_a_volume_nor_takes_it_back(new_node, flavor):
    node = await new_node(flavor)
    data = place(node, "data")
    actor = await node.actor(**volume(node, 96))
    await node.ask(actor, f"Path('{data}/note').write_text('old'), Path('own').write_text('mine')")
    await node.ask(actor, f"shell('yes | head -c 80M >{data}/big')")
    snapshot = await node.suspend(actor)
    assert snapshot.size_bytes < 80 * MIB

    woken = await node.actor("a", snapshot, **volume(node, 96, required=True))
    assert await node.ask(woken, f"Path('{data}/note').read_text(), Path('own').read_text()") == ("old", "mine")
    await node.destroy(woken)  # As after a crash, in which it had changed nothing.
    woken = await node.actor("a", snapshot, **volume(node, 96, required=True))
    await node.ask(woken, f"Path('{data}/note').write_text('new'), shell('sync {data}/note')")
    await node.destroy(woken)

    if node.name is RuntimeName.GVISOR:
        error = await node.refusal(node.actor_launch("a", snapshot, **volume(node, 96, required=True)))
        assert error.reason is Reason.VOLUME_CHANGED
    else:  # It keeps no memory that could be out of date.
        woken = await node.actor("a", snapshot, **volume(node, 96, required=True))
        assert await node.ask(woken, f"Path('{data}/note').read_text()") == "new"


async def test_removing_a_process_leaves_its_volume_whole_wherever_it_has_moved_it(new_node):
    node = await new_node("process")
    task = volume(node) | {"volumes": (entry(node, "deep/data"),)}
    await shell(node, "echo kept >deep/data/file; mv deep moved", **task)

    assert await shell(node, "cat deep/data/file", **task) == "kept\n"
    assert len(mounts.mount_points(node.home.folder)) == 1


async def test_a_node_that_cannot_mount_keeps_an_implied_volume_in_a_folder_and_refuses_a_size(new_node):
    node = await new_node("process")
    node.disks.store.why_not = "Only root can."
    implied = volume(node) | {"disks": [Attachment(name="data", disk="d1", size_bytes=MIB, implied=True)]}
    actor = await node.actor(**implied)
    await node.ask(actor, "Path('data/note').write_text('kept')")

    woken = await node.actor("a", await node.suspend(actor), **implied)

    assert await node.ask(woken, "Path('data/note').read_text()") == "kept"
    assert not any(os.path.ismount(path) for path in node.home.folder.glob("volumes/disks/*/root"))
    assert "Only root can." in str(await node.refusal(node.launch("true", **volume(node, disk="d2"))))
