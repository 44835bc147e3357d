"""An actor's durable folder: a folder of the host's, mounted in its sandbox, and all that its snapshot holds.

The sandbox chooses every name and link in it. So the host touches it only while the sandbox is frozen, dead or not
yet started, and only with tools that follow no link. It lies in a folder that no other user of the host can enter.
"""

from pathlib import Path, PurePosixPath

from berth.agent.linux.groups import soon
from berth.agent.linux.spawn import run
from berth.agent.runtimes.base import HostError
from berth.agent.runtimes.gvisor.rootfs.bundle import DURABLE, Recipe
from berth.agent.runtimes.gvisor.rootfs.root import Root
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.model.timeouts import stretched

ARCHIVE = "durable.tar"
MAX_PATH_BYTES = 3000
"""Within the folder. tar would pack a path that is too long for the kernel, and then fail to unpack it."""

_FREEZE_TIMEOUT_S = stretched(10)
_TAR = ("tar", "--numeric-owner", "--force-local")


async def seed(sandbox: Sandbox, recipe: Recipe) -> None:
    """At the first start it gets what the image and the task's `files` have at its path, which the mount hides."""
    assert recipe.task.durable
    for layer in Root(sandbox.folder / "root", recipe.image).layers(PurePosixPath(recipe.task.durable)):
        await _run("fill the durable folder", sandbox, "cp", "-a", "--remove-destination", f"{layer}/.", ".")


async def unpack(sandbox: Sandbox, snapshot_folder: Path) -> None:
    await _run("unpack the durable folder", sandbox, *_TAR, "-xpf", snapshot_folder / ARCHIVE)


async def pack(sandbox: Sandbox, snapshot_folder: Path) -> None:
    """Leaves the sandbox frozen, even if it fails."""
    sandbox.freeze()
    if not await soon(sandbox.cgroup.is_frozen, _FREEZE_TIMEOUT_S):
        raise HostError("Could not write the snapshot: the sandbox would not hold still.")
    too_long = ("-path", "?" * MAX_PATH_BYTES + "???*")
    if await _run("write the snapshot", sandbox, "find", ".", *too_long, "-printf", "found", "-quit"):
        problem = f"a path in the durable folder is longer than {MAX_PATH_BYTES} bytes. Remove it"
        raise HostError(f"Could not write the snapshot: {problem}.")
    options = ("--format=posix", "--sparse", "--one-file-system")
    await _run("write the snapshot", sandbox, *_TAR, *options, "-cf", snapshot_folder / ARCHIVE, ".")


async def remove(sandbox: Sandbox) -> None:
    """It may be deeper than Python can recurse."""
    if (sandbox.folder / DURABLE).exists():
        await sandbox.halt()
        await run("rm", "-rf", "--one-file-system", DURABLE, folder=sandbox.folder)


async def _run(purpose: str, sandbox: Sandbox, *command: str | Path) -> str:
    outcome = await run(*command, folder=sandbox.folder / DURABLE)
    if outcome.code != 0:
        raise HostError(f"Could not {purpose}: {outcome.words}")
    return outcome.output
