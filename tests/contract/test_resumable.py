"""A gVisor job that is checkpointed, and goes on from there in a later attempt."""

import asyncio
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from berth.agent.host import HostError
from berth.agent.runtimes.base import Exit
from berth.agent.runtimes.gvisor.releases.runsc import find_runsc
from berth.model.api.status import Reason
from berth.model.attempts import Resumable
from berth.model.spec.tasks import Mount
from tests.contract.node import eventually

pytestmark = pytest.mark.gvisor

UNTIL_GO = "echo ready; until [ -e shared/go ]; do sleep 0.05; done"


@pytest.fixture
def shared(tmp_path):
    (tmp_path / "shared").mkdir()
    return tmp_path / "shared"


class Job:
    """A shell script, with a folder of the host's mounted in it."""

    def __init__(self, script, shared, at="shared", mounts=(), **task):
        self.script, self.task = script, task | {"mounts": (Mount(host=str(shared), path=at), *mounts)}

    async def start(self, node):
        return await node.script(self.script, resumable=Resumable(), **self.task)

    def launch_from(self, node, snapshot):
        return node.launch("sh", "-c", self.script, resumable=Resumable(restore=snapshot), **self.task)

    async def resume(self, node, snapshot):
        return await node.start(self.launch_from(node, snapshot))


def is_waiting_for_the_exit_code(pid):
    """Whether this is `runsc wait`, and has reached the sandbox. Until then only the agent would learn the code."""
    with suppress(OSError):
        process = Path(f"/proc/{pid}")
        connected = any(str(each.readlink()).startswith("socket:") for each in (process / "fd").iterdir())
        return connected and b"\0wait\0" in (process / "cmdline").read_bytes()
    return False


async def test_a_job_goes_on_elsewhere_with_its_memory_its_files_and_a_new_log(new_node, shared):
    here, there = await new_node("gvisor"), await new_node("gvisor")
    job = Job(f"word=memory; echo file >note; {UNTIL_GO}; echo $word; cat note >&2; exit 7", shared)
    first = await job.start(here)
    snapshot = await here.suspend(first)
    shutil.copytree(here.snapshots.folder(snapshot.id), there.snapshots.folder(snapshot.id))

    (shared / "go").touch()
    second = await job.resume(there, snapshot)
    assert await there.runtime.wait(second) == Exit(7)
    assert (here.log(first), there.log(second)) == ("ready\n", "memory\nfile\n")
    assert not any((here.home.folder / "gvisor/sandboxes").iterdir())
    assert len(list((there.home.folder / "gvisor/sandboxes").iterdir())) == 1, "a job has no spares"


@pytest.mark.parametrize("ends", ["between agents", "under the next agent"])
async def test_a_restored_job_keeps_its_exit_code_across_an_agent_restart(gvisor, shared, ends):
    job = Job(f"{UNTIL_GO}; exit 7", shared)
    attempt = await job.resume(gvisor, await gvisor.suspend(await job.start(gvisor)))
    await eventually(lambda: any(map(is_waiting_for_the_exit_code, gvisor.runtime._attempts[attempt].cgroup.pids())))
    await gvisor.restart()
    if ends == "between agents":
        (shared / "go").touch()
        await eventually(lambda: not gvisor.processes())
    assert await gvisor.runtime.adopt(gvisor.launches[attempt])
    (shared / "go").touch()
    assert await gvisor.runtime.wait(attempt) == Exit(7)


@pytest.mark.parametrize("at", ["/results", "/usr/local/results"])
@pytest.mark.slow
async def test_open_input_and_results_go_on_with_no_line_lost_or_repeated(gvisor, shared, tmp_path, at):
    lines = "".join(f"{number}\n" for number in range(2000))
    (tmp_path / "input").write_text(lines)
    copy = f"while read line; do echo $line; echo $line >&3; [ -e {at}/go ] || sleep 0.02; done"
    job = Job(
        f"echo ready; {copy} <input >>{at}/appended 3>{at}/written",
        shared,
        at,
        mounts=[Mount(host=str(tmp_path / "input"), path="input", read_only=True)],
    )
    attempt, appended = await job.start(gvisor), shared / "appended"
    for _ in range(2):
        size = appended.stat().st_size if appended.exists() else 0
        await eventually(lambda size=size: appended.exists() and appended.stat().st_size > size)
        attempt = await job.resume(gvisor, await gvisor.suspend(attempt))

    (shared / "go").touch()
    assert await gvisor.runtime.wait(attempt) == Exit(0)
    assert appended.read_text() == (shared / "written").read_text() == lines


async def test_a_saved_job_does_nothing_more_whatever_comes_next(gvisor, shared):
    attempt = await Job(f"trap 'touch shared/termed' TERM; {UNTIL_GO}; touch shared/done", shared).start(gvisor)
    await gvisor.runtime.checkpoint(attempt, "saved")
    (shared / "go").touch()
    await gvisor.restart()
    await gvisor.runtime.adopt(gvisor.launches[attempt])
    await gvisor.runtime.stop(attempt, grace_s=600)
    await gvisor.run("sleep", "0.2")  # Another job's whole life is time enough.
    assert [path.name for path in shared.iterdir()] == ["go"]


async def test_a_job_goes_on_if_its_agent_died_before_the_snapshot_was_whole(gvisor, shared):
    attempt = await Job(f"{UNTIL_GO}; exit 7", shared).start(gvisor)
    await gvisor.runtime.checkpoint(attempt, "unfinished")
    gvisor.snapshots.remove("unfinished")
    await gvisor.restart()
    await gvisor.runtime.adopt(gvisor.launches[attempt])
    (shared / "go").touch()
    assert await gvisor.runtime.wait(attempt) == Exit(7)


async def test_a_job_goes_on_whenever_its_checkpoint_is_cancelled(gvisor, shared):
    attempt = await Job(f"{UNTIL_GO}; exit 7", shared).start(gvisor)
    for after_s in (0, 0.01, 0.05, 0.1):
        saving = asyncio.create_task(gvisor.runtime.checkpoint(attempt, "cancelled"))
        await asyncio.wait([saving], timeout=after_s)
        if not saving.cancel():
            attempt = await Job(f"{UNTIL_GO}; exit 7", shared).resume(gvisor, saving.result())
            break
        await asyncio.wait([saving])
        assert not gvisor.snapshots.find("cancelled")
    (shared / "go").touch()
    assert await gvisor.runtime.wait(attempt) == Exit(7)


@pytest.mark.parametrize("inside", ["rm shared/scratch", ":"], ids=["by the job", "by another"])
async def test_an_open_file_deleted_from_a_mount_fails_the_checkpoint_and_the_job_goes_on(gvisor, shared, inside):
    attempt = await Job(f"exec 3>shared/scratch; {inside}; {UNTIL_GO}; echo more >&3 && exit 7", shared).start(gvisor)
    (shared / "scratch").unlink(missing_ok=True)
    with pytest.raises(HostError, match=f'{shared}/scratch" open, which has been deleted'):
        await gvisor.runtime.checkpoint(attempt, "refused")
    assert [*gvisor.snapshots.ids(), *gvisor.snapshots.partial_ids()] == []
    (shared / "go").touch()
    assert await gvisor.runtime.wait(attempt) == Exit(7)


async def test_a_restore_names_an_open_file_that_its_mount_no_longer_has(gvisor, shared):
    job = Job(f"exec 3>shared/result; {UNTIL_GO}", shared)
    snapshot = await gvisor.suspend(await job.start(gvisor))
    (shared / "result").unlink()
    error = await gvisor.refusal(job.launch_from(gvisor, snapshot))
    assert error.reason is Reason.RESTORE_FAILED
    assert str(shared / "result") in str(error)


async def test_files_that_a_job_has_closed_may_come_and_go(gvisor, shared):
    script = f"echo >shared/new; mv shared/new shared/old; exec 3>shared/$(printf '\\377'); {UNTIL_GO}; ls shared/old"
    job = Job(script, shared)
    attempt = await job.start(gvisor)
    (shared / "old").unlink()
    snapshot = await gvisor.suspend(attempt)
    (shared / "old").touch()
    (shared / "go").touch()
    assert await gvisor.runtime.wait(await job.resume(gvisor, snapshot)) == Exit(0)


async def test_a_restored_job_that_is_stopped_gets_sigterm_and_its_grace(gvisor, shared):
    job = Job(f"trap 'sleep 0.1; echo tidied; exit 3' TERM; {UNTIL_GO}", shared)
    attempt = await job.resume(gvisor, await gvisor.suspend(await job.start(gvisor)))
    await gvisor.runtime.stop(attempt, grace_s=60)
    assert (await gvisor.runtime.wait(attempt), gvisor.log(attempt)) == (Exit(3), "tidied\n")


async def test_a_jobs_snapshot_pins_its_image_and_its_runsc(layout, gvisor, shared):
    job = Job(f"{UNTIL_GO}; cat index.html", shared, image=layout.reference)
    snapshot = await gvisor.suspend(await job.start(gvisor))
    assert (snapshot.needs.image[:7], snapshot.needs.runtime_version) == ("sha256:", find_runsc().version)
    assert (gvisor.home.folder / "gvisor/runsc" / snapshot.needs.runtime_version).exists()

    layout.build("second")
    await gvisor.runtime.retain({snapshot.needs.image})
    (shared / "go").touch()
    attempt = await job.resume(gvisor, snapshot)
    assert (await gvisor.runtime.wait(attempt), gvisor.log(attempt).strip()) == (Exit(0), "first")
