"""`image: host`: snapshots outlast the host's upgrades, and a sandbox has what stock tools expect."""

import shlex
import shutil
import ssl
from collections import deque
from pathlib import Path

import pytest
from msgspec.structs import replace

from berth.agent.runtimes.gvisor.images import host_files, host_image
from berth.model.api.status import Reason
from berth.model.attempts import ActorLaunch
from berth.model.spec.tasks import Bounds, Companion
from berth.snapshots.chunks.offers import Owner
from berth.snapshots.directory import SnapshotDirectory
from tests.contract.guest import passive

pytestmark = pytest.mark.gvisor


@pytest.fixture
def packages(tmp_path, monkeypatch):
    """A folder that sandboxes see as they do /usr."""
    folder = tmp_path / "packages"
    (folder / "v1/share").mkdir(parents=True)
    for name in ("in-use", "once-read", "v1/library"):
        (folder / name).write_text("version 1")
    shutil.copy(shutil.which("cat"), folder / "cat")
    real = host_image._programs()
    image = replace(real, host_paths={**real.host_paths, str(folder): str(folder)})
    monkeypatch.setattr(host_image, "_programs", lambda: image)
    monkeypatch.setattr(host_image, "_scans", deque(maxlen=1))
    return folder


def install(path, contents):
    """As dpkg does."""
    (draft := path.with_name(f"{path.name}.dpkg-new")).write_bytes(contents)
    draft.chmod(0o755)
    draft.replace(path)


def upgrade(packages):
    for name in ("in-use", "once-read"):
        install(packages / name, b"version 2")
    install(packages / "cat", Path(shutil.which("false")).read_bytes())
    (packages / "v1").rename(packages / "v2")
    shutil.rmtree(packages / "v2/share")
    (packages / "v1").symlink_to("v2")


async def using(node, packages, **task):
    """An actor with files open, and a child that runs a program of the packages in one of their folders."""
    actor = await node.actor(**task)
    child = f"subprocess.Popen('{packages}/cat', cwd='{packages}/v1/share', stdin=-1, stdout=-1, bufsize=0)"
    await node.ask(actor, f"memory.extend([open('{packages}/in-use'), open('{packages}/v1/library'), {child}])")
    await node.ask(actor, f"Path('{packages}/once-read').read_text()")
    return actor


async def assert_whole(node, actor, packages):
    assert await node.ask(actor, "[os.pread(file.fileno(), 99, 0) for file in memory[:2]]") == [b"version 1"] * 2
    assert await node.ask(actor, "memory[2].stdin.write(b'x'), memory[2].stdout.read(1)") == (1, b"x")
    assert await node.ask(actor, f"Path('{packages}/once-read').read_text()") == "version 2"


@pytest.mark.parametrize("moment", ["awake", "asleep"])
async def test_an_actor_wakes_whole_however_the_host_has_replaced_its_files(gvisor, packages, moment):
    actor = await using(gvisor, packages)
    if moment == "awake":
        upgrade(packages)
    snapshot = await gvisor.suspend(actor)
    if moment == "asleep":
        upgrade(packages)

    for _ in range(2):
        await assert_whole(gvisor, actor := await gvisor.actor("a", snapshot), packages)
        older, snapshot = snapshot, await gvisor.suspend(actor)
        gvisor.snapshots.remove(older.id)


@pytest.mark.slow
@pytest.mark.parametrize(("moment", "user"), [("awake", None), ("asleep", "nobody")])
async def test_after_a_wake_a_folder_that_is_in_use_lists_what_the_host_has(gvisor, packages, moment, user):
    listing = f"sorted(os.listdir('{packages}'))"
    actor = await using(gvisor, packages, user=user)
    await gvisor.ask(actor, listing)
    snapshot = await gvisor.suspend(actor) if moment == "asleep" else None
    (packages / "once-read").rename(packages / "new")

    actor = await gvisor.actor("a", snapshot or await gvisor.suspend(actor), user=user)

    assert await gvisor.ask(actor, listing) == ["cat", "in-use", "new", "v1"]
    assert await gvisor.ask(await gvisor.actor("a", await gvisor.suspend(actor), user=user), "len(memory)") == 3


@pytest.mark.slow
async def test_a_file_that_is_no_longer_used_gives_way_to_the_hosts(gvisor, packages):
    snapshot = await gvisor.suspend(await using(gvisor, packages))
    upgrade(packages)
    actor = await gvisor.actor("a", snapshot)
    await gvisor.ask(actor, "memory[0].close()")

    actor = await gvisor.actor("a", await gvisor.suspend(actor))

    assert await gvisor.ask(actor, f"Path('{packages}/in-use').read_text()") == "version 2"


async def test_a_snapshot_takes_the_files_to_a_node_that_never_had_them(new_node, packages):
    first, second = await new_node("gvisor"), await new_node("gvisor")
    snapshot = await first.suspend(await using(first, packages))
    shutil.copytree(first.snapshots.folder(snapshot.id), second.snapshots.folder(snapshot.id))
    upgrade(packages)

    await assert_whole(second, await second.actor("a", snapshot), packages)

    (copy,) = [
        each for each in second.snapshots.folder(snapshot.id).glob("copy-*") if each.read_bytes() == b"version 1"
    ][:1]
    copy.write_text("version 0")
    shutil.rmtree(second.snapshots.path / ".host-files")
    error = await second.refusal(second.actor_launch("a", snapshot))
    assert (error.reason, "does not match its checksum" in str(error)) == (Reason.RESTORE_FAILED, True)


@pytest.mark.slow
async def test_an_image_that_was_assembled_takes_from_its_packs_only_the_files_that_the_host_has_lost(gvisor, packages):
    snapshot, directory = await gvisor.suspend(await using(gvisor, packages)), SnapshotDirectory(gvisor.snapshots.path)
    directory.packed.begin(snapshot.id)
    directory.pack(snapshot.id, Owner("default", "actor"))
    every_copy = set(directory.images.folder(snapshot.id).glob("copy-*"))
    directory.images.remove(snapshot.id)
    shutil.rmtree(directory.path / ".host-files")
    directory.assemble(snapshot.id)
    upgrade(packages)

    await assert_whole(gvisor, await gvisor.actor("a", snapshot), packages)
    assert set() < set(directory.images.folder(snapshot.id).glob("copy-*")) < every_copy


@pytest.mark.slow
async def test_a_substitute_is_read_again_only_if_it_has_changed(gvisor, packages, monkeypatch):
    snapshot = await gvisor.suspend(await using(gvisor, packages))
    upgrade(packages)
    await gvisor.actor("a", snapshot)
    read, describe = [], host_files.describe
    monkeypatch.setattr(host_files, "describe", lambda path: read.append(path) or describe(path))

    await gvisor.actor("a", snapshot)
    assert read == []

    for substitute in (gvisor.snapshots.path / ".host-files").glob("*.stand-in"):
        substitute.write_bytes(bytes(substitute.stat().st_size))
    await assert_whole(gvisor, await gvisor.actor("a", snapshot), packages)


@pytest.mark.slow
async def test_each_container_gets_back_the_version_that_it_had(gvisor, packages):
    script = (
        "until test -e /dev/shm/upgraded; do sleep 0.05; done; "
        f"exec 3<{packages}/in-use; touch /dev/shm/opened; "
        "until test -e /dev/shm/woken; do sleep 0.05; done; cat <&3 >/dev/shm/read; exec sleep 600"
    )
    task = {"companions": (Companion(name="late", command=("sh", "-c", script)),)}
    actor = await using(gvisor, packages, **task)
    upgrade(packages)
    await gvisor.ask(actor, "shell('cd /dev/shm; touch upgraded; until test -e opened; do sleep 0.05; done')")
    snapshot = await gvisor.suspend(actor)
    install(packages / "in-use", b"version 3.0")

    await assert_whole(gvisor, actor := await gvisor.actor("a", snapshot, **task), packages)
    wait = "cd /dev/shm; touch woken; until test -s read; do sleep 0.05; done; cat read"
    assert await gvisor.ask(actor, f"shell({wait!r})") == "version 2"


async def test_a_golden_snapshot_is_not_kept_alive_on_old_files(gvisor, packages):
    golden = await gvisor.suspend(await using(gvisor, packages))
    install(packages / "in-use", b"version 2")
    launch = gvisor.actor_launch("a", golden)

    error = await gvisor.refusal(
        replace(launch, actor=ActorLaunch(name="a", revision="r1", restore=golden, golden=True))
    )

    assert (error.reason, f"{packages}/in-use" in str(error)) == (Reason.SNAPSHOT_UNFIT, True)


async def test_snapshots_share_their_copies_which_go_after_the_last(gvisor):
    first = await gvisor.suspend(await gvisor.actor())
    second = await gvisor.suspend(await gvisor.actor("a", first))
    pool = gvisor.snapshots.path / ".host-files"
    assert {copy.stat().st_nlink for copy in pool.iterdir()} == {3}

    gvisor.snapshots.remove(first.id)
    await gvisor.restart()
    assert {copy.stat().st_nlink for copy in pool.iterdir()} == {2}
    gvisor.snapshots.remove(second.id)
    await gvisor.restart()
    assert list(pool.iterdir()) == []


async def test_damage_to_a_shared_copy_that_is_not_needed_stops_no_wake_and_is_not_passed_on(gvisor):
    first = await gvisor.suspend(await gvisor.actor())
    next(gvisor.snapshots.folder(first.id).glob("copy-*")).write_bytes(b"")

    second = await gvisor.suspend(await gvisor.actor("a", first))

    assert min(copy.stat().st_size for copy in gvisor.snapshots.folder(second.id).glob("copy-*")) > 0
    gvisor.snapshots.check_contents(second.id)


async def test_settings_follow_the_hosts_and_what_is_private_there_is_hidden(gvisor, tmp_path, monkeypatch):
    monkeypatch.setattr(host_image, "_ETC", etc := tmp_path / "etc")
    monkeypatch.setattr(host_image, "_scans", deque(maxlen=1))
    (etc / "shadow").parent.mkdir()
    (etc / "shadow").write_text("secret")
    host_image.host_image()
    for name, mode in {"java.security": 0o644, "jmx/password": 0o600, "keys/key": 0o644}.items():
        (file := etc / "java-21" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(name)
        file.chmod(mode)
    (etc / "java-21/keys").chmod(0o700)

    _, output = await gvisor.run("find", str(etc), "-type", "f", "-exec", "cat", "{}", "+")

    assert output == "java.security"


async def test_a_sandbox_trusts_the_hosts_authorities_and_knows_its_own_limits(gvisor):
    box = await passive(gvisor, limits=Bounds(memory="1Gi"))
    box = await passive(gvisor, await gvisor.suspend(box.attempt), limits=Bounds(memory="1Gi"))
    authorities = "import ssl; print(len(ssl.create_default_context().get_ca_certs()))"

    assert 0 < int(await box.says(f"python3 -c '{authorities}'")) <= len(ssl.create_default_context().get_ca_certs())
    assert (await box.says("free --bytes")).splitlines()[1].split()[1] == str(1 << 30)
    assert (await box.says("df -BG --output=size / /tmp /dev/shm")).split()[1:] == ["10G", "10G", "1G"]
    assert await box.says("chroot / echo inside") == "inside\n"


@pytest.mark.slow
async def test_the_user_of_a_passive_sandbox_has_sudo_and_nobody_else_does(gvisor):
    box = await passive(gvisor, await gvisor.suspend((await passive(gvisor)).attempt))

    async def as_user(script):
        return await box.says(f"su user -c {shlex.quote(script)}")

    assert await as_user("id -un; touch ~/mine; sudo id -un; sudo -u nobody id -un") == "user\nroot\nnobody\n"
    assert await as_user("cd /tmp; echo kept | sudo tee /etc/note; sudo pwd") == "kept\n/tmp\n"
    assert await as_user("export A=1; sudo B=2 printenv A B SUDO_USER; sudo -E printenv A") == "2\nuser\n1\n"
    assert await as_user('sudo sh -c "exit 7"; echo $?; sudo absent 2>&1; sudo -i pwd') == (
        "7\nsudo: absent: command not found\n/root\n"
    )
    signalled = (
        'sudo sh -c "touch /tmp/up; exec sleep 600" & until test -e /tmp/up; do sleep 0.05; done; kill $!; wait $!'
    )
    assert await as_user(f"{signalled}; echo $?") == "143\n"
    assert (
        await as_user("export A=1 B=2; sudo --preserve-env=A printenv A B; sudo -l") == "1\n    (ALL) NOPASSWD: ALL\n"
    )
    assert await box.says("su - user -c 'command -v python3'") == await box.says("command -v python3")
    state = "until ps -o stat= -C tail | grep -q {}; do sleep 0.05; done"
    stopped = (
        f"exec 2>/dev/null; set -m; sudo tail -f /dev/null & {state.format('S')}; kill -TSTP $!; {state.format('T')}"
    )
    assert await as_user(f"{stopped}; kill -CONT $!; {state.format('S')}; kill $!; wait -f $!; echo $?") == "143\n"
    refused = await box.run("sudo -u nobody sudo id")
    assert (refused.code, refused.out, b'only the account "user"' in refused.err) == (1, b"", True)
