"""A plain process's volumes, which are mounted in its working folder before any of its programs runs."""

import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from berth.agent.host import TaskFault
from berth.agent.runtimes.common import tasks, volumes
from berth.agent.runtimes.common.volumes import View
from berth.agent.runtimes.process.task import ProcessTask
from berth.agent.runtimes.process.workspace import make_room
from berth.agent.volumes.disk import Disk, copy_into
from berth.system.files import remove_tree


def mount_all(task: ProcessTask, disks: Mapping[str, Disk]) -> None:
    """What the working folder has at a volume's path goes into a new volume, and is hidden by any. It blocks."""
    views, account = _one_for_each_path(volumes.views_of(task.programs, disks)), task.record.account
    targets = {view.entry.path: _mount_point(task, view) for view in views}

    def fill(view: View) -> None:
        if any(targets[view.entry.path].iterdir()):
            copy_into(targets[view.entry.path], view.folder)

    for new in volumes.to_seed(views):
        volumes.seed(new, fill, (account.uid, account.gid) if account else None)
    for view in views:
        if view.disk.image:
            view.bind(targets[view.entry.path])
        else:
            _link(view, targets[view.entry.path], task)


def _one_for_each_path(views: list[View]) -> list[View]:
    """A task's programs share one working folder."""
    by_path: dict[PurePosixPath, View] = {}
    for view in views:
        first = by_path.setdefault(PurePosixPath(view.entry.path), view)
        if (first.folder, first.read_only) != (view.folder, view.read_only):
            problem = f'The task\'s programs share a folder, so they cannot differ on what is at "{view.entry.path}".'
            raise TaskFault(f"{problem} Give one another path, or use gVisor or Podman.")
    secrets = [PurePosixPath(name) for view in views for name in view.program.launch.secrets.files]
    for path in (*by_path, *secrets):
        if outer := next((each for each in path.parents if each in by_path), None):
            raise TaskFault(f'"{path}" cannot be within the volume at "{outer}". Choose another path.')
    return list(by_path.values())


def _mount_point(task: ProcessTask, view: View) -> Path:
    with tasks.placing(view.entry.path):
        target = make_room(task.work, view.entry.path)
        if target.is_symlink():  # From a snapshot.
            target.unlink()
        target.mkdir(exist_ok=True)
    if account := task.record.account:
        for parent in target.relative_to(task.work).parents:
            os.lchown(task.work / parent, account.uid, account.gid)
    return target


def _link(view: View, target: Path, task: ProcessTask) -> None:
    """Where nothing can be mounted."""
    if view.read_only or task.record.account or view.folder.is_symlink():
        raise TaskFault(f'This node cannot mount "{view.entry.path}" as the task asks. `berth doctor` says why.')
    view.folder.mkdir(exist_ok=True)
    remove_tree(target)
    target.symlink_to(view.folder)
