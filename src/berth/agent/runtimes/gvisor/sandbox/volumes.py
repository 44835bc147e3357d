"""A sandbox's volumes: giving new ones their first contents, and showing them to a sandbox that already exists.

Each is a bind mount of an empty folder in `volumes/`, which is a shared mount in bootstrap.sh's namespace. What is
mounted on that folder there appears in the gofer's namespace too, and the gofer opens it only at the start or the
restore. So a spare can be made before anyone knows whose disks it will get.
"""

import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from berth.agent.linux import mounts
from berth.agent.runtimes.common import tasks, volumes
from berth.agent.runtimes.common.programs import programs_of
from berth.agent.runtimes.common.volumes import View
from berth.agent.runtimes.gvisor.bundle.mounts import showing_through, volume_source
from berth.agent.runtimes.gvisor.bundle.root import Root
from berth.agent.runtimes.gvisor.bundle.spec import SandboxSpec, key_of
from berth.agent.runtimes.gvisor.bundle.writer import root_folder
from berth.agent.runtimes.gvisor.images.layered import copy_over
from berth.agent.runtimes.gvisor.sandbox import durable
from berth.agent.volumes.disk import Disk
from berth.model.attempts import Launch


class Volumes:
    def __init__(self, launch: Launch, spec: SandboxSpec, disks: Mapping[str, Disk], archive: Path | None) -> None:
        """`archive` is a durable folder as release 0.1.0 saved it."""
        self._views = volumes.views_of(programs_of(launch), disks)
        self._containers = {each.key: each for each in spec.containers}
        self._archive, self._durable = archive, launch.task.durable

    def __bool__(self) -> bool:
        return bool(self._views)

    def mount(self, sandbox: Path, bootstrap_pid: int) -> None:
        """It blocks."""
        self._seed(sandbox)
        self._show(sandbox, bootstrap_pid)

    def _seed(self, sandbox: Path) -> None:
        for views in volumes.to_seed(self._views):
            image = self._containers[key_of(views[0].program)].image
            if self._archive and views[0].entry.path == self._durable:
                views[0].disk.seed(partial(durable.unpack, self._archive), None)
            else:
                volumes.seed(views, partial(self._fill, sandbox), (image.uid, image.gid) if image.uid else None)

    def _fill(self, sandbox: Path, view: View) -> None:
        spec = self._containers[key_of(view.program)]
        root = Root(root_folder(sandbox, spec.key), spec.image)
        for layer in root.layers(PurePosixPath(spec.image.working_folder, view.entry.path)):
            copy_over(layer, view.folder)

    def _show(self, sandbox: Path, bootstrap_pid: int) -> None:
        folders, read_only = dict[Path, int](), set[Path]()
        (staging := sandbox / "staging").mkdir()
        with ExitStack() as stack:
            for view in sorted(self._views, key=lambda each: each.read_only):  # A writer makes a missing folder.
                target = sandbox / volume_source(entry := replace(view.entry, read_only=view.read_only))
                stack.callback(os.close, folder := view.open())
                folders[target] = folder
                read_only |= {target} if view.read_only else set()
                for path in showing_through(self._containers[key_of(view.program)], entry):
                    with tasks.placing(f"{entry.path}/{path}"):
                        _make_folders(folder, path)
            mounts.bind_for(bootstrap_pid, folders, read_only, staging)


def _make_folders(within: int, path: PurePosixPath) -> None:
    """Following no link."""
    with ExitStack() as stack:
        for name in path.parts:
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=within)
            stack.callback(os.close, within := os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=within))
