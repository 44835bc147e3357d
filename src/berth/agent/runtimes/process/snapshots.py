"""A plain process's snapshot: an archive of its working folder, taken while it is frozen."""

from pathlib import Path

from berth.agent.host import HostError, host_action
from berth.agent.linux.spawn import run
from berth.agent.runtimes.common import tasks
from berth.agent.runtimes.process.task import ProcessTask
from berth.model.attempts import RestoreNeeds, Snapshot
from berth.model.runtimes import RuntimeName
from berth.snapshots.local import SnapshotFolder
from berth.system.cancellation import in_thread

ARCHIVE = "work.tar"
EXITED = "Could not write the snapshot: the task has exited."


async def save(snapshots: SnapshotFolder, task: ProcessTask, snapshot: str) -> Snapshot:
    group = task.record.group
    assert group
    with host_action("write the snapshot"):
        try:
            group.freeze()
            await tasks.await_frozen(group, "task")
            archive = snapshots.begin(snapshot) / ARCHIVE
            outcome = await run("tar", "-cf", archive, ".", folder=task.work)
            if outcome.code != 0:
                raise HostError(f"Could not write the snapshot: {outcome.summary}")
            if not task.alive:
                raise HostError(EXITED)
            needs = RestoreNeeds(runtime=RuntimeName.PROCESS)
            return await in_thread(lambda: snapshots.commit(snapshot, needs))
        except BaseException:
            group.thaw()
            await in_thread(lambda: snapshots.remove(snapshot))
            raise


async def unpack(snapshots: SnapshotFolder, snapshot: Snapshot, work: Path) -> None:
    tasks.check_runtime(snapshot, RuntimeName.PROCESS)
    with tasks.reading(snapshot):
        await in_thread(lambda: snapshots.check_contents(snapshot.id))
    outcome = await run("tar", "-xpf", snapshots.folder(snapshot.id) / ARCHIVE, folder=work)
    if outcome.code != 0:  # The archive is as it was written, so the fault is the host's.
        raise HostError(f"Could not unpack snapshot {snapshot.id}: {outcome.summary}")
