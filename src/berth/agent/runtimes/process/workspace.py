"""A process task's working folder: whose it is, what it starts with, and the archive of it that is a snapshot.

That leaves out its volumes, which are other file systems.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from berth.agent.host import HostError, TaskFault, host_action
from berth.agent.linux.spawn import run
from berth.agent.runtimes.base import Written
from berth.agent.runtimes.common import tasks
from berth.agent.runtimes.common.accounts import Account
from berth.agent.runtimes.process.task import ProcessTask
from berth.model.attempts import Launch, RestoreNeeds, Snapshot
from berth.model.runtimes import RuntimeName
from berth.model.spec.tasks import SCRATCH_STORE
from berth.snapshots.local import SnapshotFolder
from berth.system.cancellation import in_thread

USER_FOLDERS = Path("/var/lib/berth-tasks")
"""Where the tasks of other users work, since they may not pass through the data folder. Nobody can list it."""

ARCHIVE = "work.tar"
EXITED = "Could not write the snapshot: the task has exited."
_PASSABLE = 0o711


def make_user_folder(user_folder: Path) -> None:
    for folder in (user_folder.parent, user_folder):
        folder.mkdir(exist_ok=True)
        folder.chmod(_PASSABLE)


def populate(work: Path, launches: Sequence[Launch]) -> None:
    """Berth's own links are relative, since a snapshot is restored at another path."""
    links: dict[tuple[str, Path], None] = {}
    for launch in launches:
        task = launch.task
        for name, contents in tasks.files_of(task).items():
            with tasks.placing(name):
                tasks.write_task_file(make_room(work, name), contents, private=name in launch.secrets.files)
        for mount in task.mounts:
            tasks.check_mount(mount)
            if mount.read_only:
                raise TaskFault(f'The process runtime cannot make "{mount.path}" read-only. Use gVisor or Podman.')
            links[mount.path, Path(mount.host)] = None
        for name, path in task.scratch.items():
            (work / SCRATCH_STORE / name).mkdir(parents=True, exist_ok=True)
            links[path, _way_back(path) / SCRATCH_STORE / name] = None
        if task.actor_file:
            links[task.actor_file, _way_back(task.actor_file) / "../actor"] = None
    for path, target in links:
        with tasks.placing(path):
            make_room(work, path).symlink_to(target)
    for folder in filter(None, (launch.task.working_folder for launch in launches)):
        if not (Path(folder).is_absolute() or (work / folder).is_dir()):
            with tasks.placing(folder):
                make_room(work, folder).mkdir()


def _way_back(path: str) -> Path:
    return Path(*[".."] * path.count("/"))


def chown_tree(work: Path, account: Account) -> None:
    """Nothing is followed through a link, for what is mounted stays its owner's."""
    os.chown(work, account.uid, account.gid)
    for parent, folders, files in os.walk(work):
        for name in (*folders, *files):
            os.lchown(Path(parent, name), account.uid, account.gid)


def make_room(work: Path, name: str) -> Path:
    path = Path(os.path.normpath(work / name))
    if work not in path.parents or not path.parent.resolve().is_relative_to(work.resolve()):
        raise TaskFault(f'"{name}" is outside the working folder. Give it a relative path that is not within a mount.')
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


async def save(snapshots: SnapshotFolder, task: ProcessTask, snapshot: str, written: Written | None) -> Snapshot:
    """Without `written` it stays frozen. If this fails, the task is left thawed."""
    group = task.record.group
    assert group
    with host_action("write the snapshot"):
        try:
            group.freeze()
            await tasks.await_frozen(group, "task")
            archive = snapshots.begin(snapshot) / ARCHIVE
            outcome = await run("tar", "--one-file-system", "-cf", archive, ".", folder=task.work)
            outcome.require("Could not write the snapshot:")
            if not task.alive:
                raise HostError(EXITED)
            if written and not await written():
                group.thaw()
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
    # The archive is as it was written, so the fault is the host's.
    outcome.require(f"Could not unpack snapshot {snapshot.id}:")
