"""An actor's durable folder: a folder of the host's, mounted in its sandbox, and all that its snapshot holds.

The sandbox chooses every name and link in it. So the host touches it only while the sandbox is frozen, dead or not
yet started, and only with tools that follow no link. It lies in a folder that no other user of the host can enter.
"""

from pathlib import Path, PurePosixPath

from berth.agent.host import HostError
from berth.agent.linux.spawn import run
from berth.agent.runtimes.common import tasks
from berth.agent.runtimes.gvisor.bundle.root import Root
from berth.agent.runtimes.gvisor.bundle.spec import SandboxSpec
from berth.agent.runtimes.gvisor.bundle.writer import DURABLE
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox

ARCHIVE = "durable.tar"
MAX_PATH_BYTES = 3000
"""Within the folder. tar would pack a path that is too long for the kernel, and then fail to unpack it."""

_TAR = ("tar", "--numeric-owner", "--force-local")


async def seed(sandbox: Sandbox, spec: SandboxSpec) -> None:
    """At the first start it gets what the image and the task's `files` have at its path, which the mount hides."""
    assert spec.task.durable
    for layer in Root(sandbox.folder / "root", spec.image).layers(PurePosixPath(spec.task.durable)):
        await _run("fill the durable folder", sandbox, "cp", "-a", "--remove-destination", f"{layer}/.", ".")


async def unpack(sandbox: Sandbox, snapshot_folder: Path) -> None:
    await _run("unpack the durable folder", sandbox, *_TAR, "-xpf", snapshot_folder / ARCHIVE)


async def pack(sandbox: Sandbox, snapshot_folder: Path) -> None:
    """Leaves the sandbox frozen, even if it fails."""
    sandbox.freeze()
    await tasks.await_frozen(sandbox.cgroup, "sandbox")
    too_long = ("-path", "?" * MAX_PATH_BYTES + "???*")
    if await _run("write the snapshot", sandbox, "find", ".", *too_long, "-printf", "found", "-quit"):
        problem = f"a path in the durable folder is longer than {MAX_PATH_BYTES} bytes. Remove it"
        raise HostError(f"Could not write the snapshot: {problem}.")
    options = ("--format=posix", "--sparse", "--one-file-system")
    await _run("write the snapshot", sandbox, *_TAR, *options, "-cf", snapshot_folder / ARCHIVE, ".")


async def _run(purpose: str, sandbox: Sandbox, *command: str | Path) -> str:
    outcome = await run(*command, folder=sandbox.folder / DURABLE)
    outcome.require(f"Could not {purpose}:")
    return outcome.output
