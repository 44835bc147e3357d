"""Saves a paused sandbox on a release of gVisor that cannot save an open connection.

Such a release resets each connection as it comes to it while it writes the kernel's state. That wakes epoll, whose
ready list is then saved half changed, and Node or uvicorn spins for ever after the restore. Only gVisor knows all the
connections, and nothing but a save makes it reset them. So it first saves to /dev/null: that walks the kernel's state
and writes no memory to disk.

runsc insists on creating the files of a checkpoint, so this asks over the sandbox's control socket as runsc would.
"""

import asyncio
import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec

from berth.agent.runtimes.base import HostError

_REQUEST = msgspec.json.encode(
    {
        "method": "containerManager.Checkpoint",
        "arg": {"metadata": {"compression": "none"}, "have_pages_file": True, "Resume": True},
    }
)
_FILES = ("checkpoint.img", "pages_meta.img", "pages.img")
_MAX_REPLY_BYTES = 1 << 20


class _Reply(msgspec.Struct):
    success: bool
    err: str


async def reset_connections(sandbox_folder: Path, name: str) -> None:
    await _save(sandbox_folder, name, [Path(os.devnull)] * len(_FILES))


async def save(sandbox_folder: Path, name: str, into: Path) -> None:
    """What `runsc checkpoint --leave-running` does, without the time that runsc takes to start."""
    await _save(sandbox_folder, name, [into / file for file in _FILES])


async def _save(sandbox_folder: Path, name: str, files: Sequence[Path]) -> None:
    with socket.socket(socket.AF_UNIX) as control:
        _ask(control, sandbox_folder / "state", name, files)
        reply = b""
        while data := await asyncio.get_running_loop().sock_recv(control, _MAX_REPLY_BYTES - len(reply)):
            reply += data
    try:
        outcome = msgspec.json.decode(reply, type=_Reply)
    except msgspec.DecodeError:
        raise HostError("Could not write the snapshot: the sandbox has exited.") from None
    if not outcome.success:
        raise HostError(f"Could not write the snapshot. gVisor says: {outcome.err}")


def _ask(control: socket.socket, state_folder: Path, name: str, files: Sequence[Path]) -> None:
    with ExitStack() as stack:
        stack.callback(os.close, folder := os.open(state_folder, os.O_PATH))
        control.connect(f"/proc/self/fd/{folder}/runsc-{name}.sock")  # The whole path may be too long for a socket.
        socket.send_fds(control, [_REQUEST], [stack.enter_context(file.open("wb")).fileno() for file in files])
    control.shutdown(socket.SHUT_WR)  # So that the connection ends with the reply.
    control.setblocking(False)
