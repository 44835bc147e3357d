"""A gVisor that restores in the background runs a program while its memory is still being read."""

import pytest

from berth.agent.runtimes.gvisor.releases.runsc import find_runsc
from berth.model.api.status import Reason
from berth.model.spec.tasks import Mount
from tests.contract.test_gvisor import wrap_runsc

pytestmark = pytest.mark.gvisor

FILL = "setattr(__import__('builtins'), 'ballast', __import__('os').urandom(64 << 20))"
DIGEST = "__import__('zlib').crc32(ballast)"


@pytest.fixture
async def saved(gvisor):
    actor = await gvisor.actor()
    await gvisor.ask(actor, FILL)
    return await gvisor.ask(actor, DIGEST), await gvisor.suspend(actor)


async def test_memory_is_whole_though_its_snapshot_is_removed_and_another_taken_straight_after_a_wake(gvisor, saved):
    digest, snapshot = saved
    actor = await gvisor.actor("a", snapshot)
    gvisor.snapshots.remove(snapshot.id)
    gvisor.runtime.freeze(actor)
    gvisor.runtime.thaw(actor)

    assert await gvisor.ask(await gvisor.actor("a", await gvisor.suspend(actor)), DIGEST) == digest


async def test_damage_to_the_last_page_is_found_before_anyone_learns_the_address(gvisor, saved):
    _, snapshot = saved
    pages = max(gvisor.snapshots.folder(snapshot.id).iterdir(), key=lambda path: path.stat().st_size)
    sound = pages.read_bytes()
    pages.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))

    error = await gvisor.refusal(gvisor.actor_launch("a", snapshot))

    assert (error.reason, "checksum" in str(error)) == (Reason.RESTORE_FAILED, True)


@pytest.mark.parametrize("read_only", [True, False])
async def test_only_a_task_that_could_damage_nothing_outside_runs_early(new_node, tmp_path, monkeypatch, read_only):
    early = read_only and find_runsc().restores_in_background
    wrap_runsc(tmp_path / "runsc", monkeypatch, f'echo "$*" >>{tmp_path}/calls')
    (tmp_path / "mounted").mkdir()
    gvisor, mounts = await new_node("gvisor"), (Mount(host=str(tmp_path / "mounted"), path="/m", read_only=read_only),)

    await gvisor.actor("a", await gvisor.suspend(await gvisor.actor(mounts=mounts)), mounts=mounts)

    assert ("--background" in (tmp_path / "calls").read_text()) == early
