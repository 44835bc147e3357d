"""A durable folder as release 0.1.0 kept it: a folder beside the sandbox, and a tar file in its snapshot.

It is a volume now, which gets that file's contents when it is new. Only a sandbox that 0.1.0 started is still packed.
The sandbox chose every name and link, so the host uses only tools that follow no link.
"""

from pathlib import Path

from berth.agent.host import HostError
from berth.agent.linux.spawn import Outcome, run, run_blocking
from berth.model.timeouts import stretched

FOLDER = "durable"
ARCHIVE = "durable.tar"
MAX_PATH_BYTES = 3000
"""Within the folder. tar would pack a path that is too long for the kernel, and then fail to unpack it."""

_TAR = ("tar", "--numeric-owner", "--force-local")
_UNPACK_TIMEOUT_S = stretched(3600)


def unpack(archive: Path, folder: Path) -> None:
    """It blocks, and ends if the agent does."""
    result = run_blocking(
        "setpriv", "--pdeathsig=KILL", *_TAR, "-xpf", archive, cwd=folder, timeout_s=_UNPACK_TIMEOUT_S
    )
    Outcome(result.returncode, result.stderr).require("Could not unpack the durable folder:")


async def pack(folder: Path, archive: Path) -> None:
    """While its sandbox is frozen."""
    too_long = ("-path", "?" * MAX_PATH_BYTES + "???*")
    if await _run(folder, "find", ".", *too_long, "-printf", "found", "-quit"):
        problem = f"a path in the durable folder is longer than {MAX_PATH_BYTES} bytes. Remove it"
        raise HostError(f"Could not write the snapshot: {problem}.")
    await _run(folder, *_TAR, "--format=posix", "--sparse", "--one-file-system", "-cf", archive, ".")


async def _run(folder: Path, *command: str | Path) -> str:
    outcome = await run(*command, folder=folder)
    outcome.require("Could not write the snapshot:")
    return outcome.output
