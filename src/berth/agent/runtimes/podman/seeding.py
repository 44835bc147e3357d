"""A new volume gets what the container's image and `files` have at its path, and belongs to the container's user."""

import errno
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path, PurePosixPath

from berth.agent.host import TaskFault
from berth.agent.linux.spawn import spawn
from berth.agent.runtimes.common import accounts, oci, tasks, volumes
from berth.agent.runtimes.common.volumes import View
from berth.agent.runtimes.podman import options
from berth.agent.runtimes.podman.images import Image
from berth.agent.runtimes.podman.tool import Podman
from berth.agent.volumes.disk import copy_into
from berth.system.cancellation import in_thread, uninterrupted

_MAX_LINK_HOPS = 40

# It unmounts the image when its input ends, so also if the agent dies.
_WHILE_MOUNTED = """\
trap '' PIPE; answer=$1 image=$2; shift 2
"$@" image mount "$image" >"$answer" </dev/null || exit
echo mounted; read -r _
exec "$@" image unmount "$image" >/dev/null 2>&1
"""


async def seed(podman: Podman, views: Sequence[View], image: Image, scratch: Path) -> None:
    """For root, the files keep the owners that they have in the image, whose entry point may become one of those."""
    task = views[0].program.launch.task
    user = [task.user or image.config.user, *options.values_of(task.podman_options, "--user", "-u")][-1]
    async with _mounted(podman, image, scratch / "image-root") as root:
        account = await in_thread(lambda: accounts.in_image(user or "0", root))
        owner = (account.uid, account.gid) if account.uid else None
        await in_thread(lambda: volumes.seed(views, partial(_fill, image, root), owner))


def _fill(image: Image, root: Path, view: View) -> None:
    launch = view.program.launch
    folder = options.working_folder(launch.task, image.config.working_dir)
    target = options.place(folder, view.entry.path)
    with tasks.placing(view.entry.path):
        source = _resolve(root, target)
    if source.is_dir():
        copy_into(source, view.folder)
    elif source.exists():
        raise TaskFault(f'The image has a file at "{target}", where a volume is to be. Choose another path.')
    for name, contents in tasks.files_of(launch.task).items():
        if (path := options.place(folder, name)).is_relative_to(target) and name not in launch.secrets.files:
            with tasks.placing(name):
                file = _resolve(view.folder, path.relative_to(target))
                file.parent.mkdir(parents=True, exist_ok=True)
                tasks.write_task_file(file, contents)


def _resolve(root: Path, path: PurePosixPath) -> Path:
    """Follow links as if `root` were `/`."""
    resolved, ahead, hops = root, list(reversed(path.parts)), 0
    while ahead:
        if (part := ahead.pop()).startswith("/"):
            resolved = root
        elif part == "..":
            resolved = resolved if resolved == root else resolved.parent
        elif not (resolved / part).is_symlink():
            resolved /= part
        elif (hops := hops + 1) > _MAX_LINK_HOPS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        else:
            ahead.extend(reversed((resolved / part).readlink().parts))
    return resolved


@asynccontextmanager
async def _mounted(podman: Podman, image: Image, answer: Path) -> AsyncIterator[Path]:
    holder = spawn((answer, image.id, *podman.command), script=_WHILE_MOUNTED, environment=oci.tool_environment())
    try:
        holder.release()
        if not await holder.expect("mounted"):
            (await holder.outcome()).require("Could not read the image for a new volume. Podman says:")
        yield Path(os.fsdecode(await in_thread(answer.read_bytes)).removesuffix("\n"))
    finally:
        holder.close_pipes()
        await uninterrupted(holder.wait())
