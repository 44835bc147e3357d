"""What every runtime does for an actor: freezing it, saving it and bringing it back."""

import asyncio
import stat

import pytest
from msgspec.structs import replace

from berth.agent.host import HostError
from berth.model.api.status import Reason
from berth.model.runtimes import RuntimeName
from berth.snapshots.local import is_essential
from tests.contract.node import small_disk


@pytest.fixture(
    params=["process", "process-no-cgroups", "process-v2", pytest.param("gvisor", marks=pytest.mark.gvisor)]
)
async def node(request, new_node):
    """Podman is never given actors."""
    return await new_node(request.param)


def largest_file(node, snapshot):
    """Of those that every restore reads."""
    files = [path for path in node.snapshots.folder(snapshot.id).iterdir() if is_essential(path.name)]
    return max(files, key=lambda path: path.stat().st_size)


async def test_a_frozen_actor_answers_only_once_thawed(node):
    actor = await node.actor()
    node.runtime.freeze(actor)
    asking = asyncio.create_task(node.ask(actor, "6 * 7"))
    done, _ = await asyncio.wait([asking], timeout=0.3)
    assert not done
    node.runtime.thaw(actor)
    assert await asking == 42


@pytest.mark.slow
async def test_each_copy_of_a_golden_snapshot_reads_its_own_name(node):
    golden = await node.suspend(await node.actor("golden"))
    for name in ("a", "a-longer-name-than-the-golden-one"):
        actor = await node.actor(name, golden)
        assert await node.ask(actor, "NAME_FILE.read_text()") == name
        assert await node.ask(actor, "os.pread(held_open.fileno(), 99, 0)") == name.encode()


async def test_files_survive_and_the_snapshot_stays_as_it_was_for_a_rollback(node):
    actor = await node.actor()
    await node.ask(actor, "shell('echo 5 >count; ln -s count link; echo \"# edited\" >>actor.py')")
    snapshot = await node.suspend(actor)
    assert node.snapshots.find(snapshot.id) == snapshot
    for _ in range(2):
        actor = await node.actor("a", snapshot)
        assert await node.ask(actor, "shell('cat link; tail -1 actor.py; echo 7 >count')") == "5\n# edited\n"
        await node.runtime.destroy(actor)


async def test_memory_survives_only_in_a_sandbox(node):
    actor = await node.actor()
    await node.ask(actor, "memory.append(1)")
    actor = await node.actor("a", await node.suspend(actor))
    assert await node.ask(actor, "memory") == ([1] if node.name is RuntimeName.GVISOR else [])


@pytest.mark.slow
async def test_a_restored_actor_writes_to_its_own_log(node):
    first = await node.actor()
    await node.ask(first, "print('before', flush=True)")
    second = await node.actor("a", await node.suspend(first))
    await node.ask(second, "print('after', flush=True)")
    assert (node.log(first), node.log(second)) == ("before\n", "after\n")


async def test_only_its_owner_can_read_a_snapshot(node):
    folder = node.snapshots.folder((await node.suspend(await node.actor())).id)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())} == {0o700, 0o600}


async def test_a_damaged_snapshot_is_refused_and_kept_and_restores_once_mended(node):
    snapshot = await node.suspend(await node.actor())
    file = largest_file(node, snapshot)
    sound = file.read_bytes()
    for damaged, sign in ((sound[:-100], "bytes, not"), (sound[:-1] + bytes([sound[-1] ^ 1]), "checksum")):
        file.write_bytes(damaged)
        launch = node.actor_launch("a", snapshot)
        error = await node.refusal(launch)
        assert (error.reason, sign in str(error)) == (Reason.RESTORE_FAILED, True)
        assert not [thing for thing in (await node.runtime.inventory()).get(launch.attempt, []) if "process " in thing]
    file.write_bytes(sound)
    assert await node.ask(await node.actor("a", snapshot), "1") == 1


async def test_a_missing_snapshot_fails_the_restore(node):
    snapshot = await node.suspend(await node.actor())
    node.snapshots.remove(snapshot.id)
    assert (await node.refusal(node.actor_launch("a", snapshot))).reason is Reason.RESTORE_FAILED


async def test_another_runtimes_snapshot_is_unfit(node):
    snapshot = await node.suspend(await node.actor())
    (other,) = {RuntimeName.PROCESS, RuntimeName.GVISOR} - {node.name}
    foreign = replace(snapshot, needs=replace(snapshot.needs, runtime=other))
    error = await node.refusal(node.actor_launch("a", foreign))
    assert (error.reason, other in str(error)) == (Reason.SNAPSHOT_UNFIT, True)


async def test_a_full_disk_fails_the_checkpoint_and_the_actor_runs_on(node):
    actor = await node.actor()
    await node.ask(actor, "memory.append(Path('big').write_bytes(os.urandom(2 << 20)))")
    with small_disk(node.home.snapshots, "1m") as disk:
        with pytest.raises(HostError, match=r"(?i)no space left|wrote only"):
            await node.runtime.checkpoint(actor, "too-big")
        assert [path for path in disk.rglob("*") if path.name != ".partial"] == []
    assert await node.ask(actor, "memory") == [2 << 20]
    actor = await node.actor("a", await node.suspend(actor))
    assert await node.ask(actor, "Path('big').stat().st_size") == 2 << 20


async def test_a_cancelled_checkpoint_leaves_no_snapshot_and_the_actor_runs_on(node):
    actor = await node.actor()
    for delay_s in (0, 0.003, 0.05):
        saving = asyncio.create_task(node.runtime.checkpoint(actor, "abandoned"))
        await asyncio.sleep(delay_s)
        if not saving.cancel():
            break
        await asyncio.wait([saving])
        assert list(node.snapshots.ids()) == []
        assert await node.ask(actor, "1") == 1


async def test_the_checkpoint_of_a_dead_actor_does_not_claim_success(node):
    actor = await node.actor()
    await node.kill(actor)
    with pytest.raises(HostError):
        await node.runtime.checkpoint(actor, "of-the-dead")
    assert list(node.snapshots.ids()) == []


async def test_an_adopted_actor_answers_and_can_be_suspended(node):
    actor = await node.actor("a", await node.suspend(await node.actor()))
    await node.ask(actor, "Path('note').write_text('kept')")
    assert await node.restart() == {actor}
    assert await node.runtime.adopt(node.launches[actor]) == node.addresses[actor]
    assert await node.ask(actor, "1") == 1
    actor = await node.actor("a", await node.suspend(actor))
    assert await node.ask(actor, "Path('note').read_text()") == "kept"
