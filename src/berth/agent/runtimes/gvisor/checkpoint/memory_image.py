"""Has gVisor write a paused sandbox's memory and kernel state. Every workaround for an old release is applied here.

A release that cannot save an open connection resets each as it comes to it while it writes the kernel's state. That
wakes epoll, whose ready list is then saved half changed, and Node or uvicorn spins for ever after the restore. Only
gVisor knows all the connections, and nothing but a save makes it reset them. So it first saves to /dev/null: that
walks the kernel's state and writes no memory to disk.

runsc insists on creating the files of a checkpoint, so that request goes straight to the sandbox's control socket.
"""

import asyncio
import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec

from berth.agent.host import HostError
from berth.agent.runtimes.gvisor.checkpoint.deleted_epoll import silence_deleted_entries
from berth.agent.runtimes.gvisor.releases.runsc import OLDEST_RELEASE
from berth.agent.runtimes.gvisor.sandbox.control import Control
from berth.system.cancellation import in_thread

_ARGUMENT = {"metadata": {"compression": "none"}, "have_pages_file": True, "Resume": True}
_REQUEST = msgspec.json.encode({"method": "containerManager.Checkpoint", "arg": _ARGUMENT})
_FILES = ("checkpoint.img", "pages_meta.img", "pages.img")
_MAX_REPLY_BYTES = 1 << 20


class _Reply(msgspec.Struct):
    success: bool
    err: str


async def write(control: Control, folder: Path) -> None:
    runsc = control.runsc
    if not runsc.saves_open_connections:
        await _save_over_socket(control, [Path(os.devnull)] * len(_FILES))
    if runsc.date == OLDEST_RELEASE:  # The request is known to be all that this one needs, and spares runsc's start.
        await _save_over_socket(control, [folder / file for file in _FILES])
    else:
        options = ("--leave-running", "--compression=none", f"--image-path={folder}")
        if (outcome := await control.run_to_completion("checkpoint", *options, control.name)).code != 0:
            raise HostError(f"Could not write the snapshot. runsc says: {outcome.summary}")
    if not runsc.restores_epoll_soundly:
        await in_thread(lambda: silence_deleted_entries(folder))


async def _save_over_socket(control: Control, files: Sequence[Path]) -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        with ExitStack() as stack:
            # The whole path may be too long for a socket's.
            stack.callback(os.close, folder := os.open(control.folder / "state", os.O_PATH))
            connection.connect(f"/proc/self/fd/{folder}/runsc-{control.name}.sock")
            socket.send_fds(connection, [_REQUEST], [stack.enter_context(file.open("wb")).fileno() for file in files])
        connection.shutdown(socket.SHUT_WR)  # So that the connection ends with the reply.
        connection.setblocking(False)
        reply = b""
        while data := await asyncio.get_running_loop().sock_recv(connection, _MAX_REPLY_BYTES - len(reply)):
            reply += data
    try:
        outcome = msgspec.json.decode(reply, type=_Reply)
    except msgspec.DecodeError:
        raise HostError("Could not write the snapshot: the sandbox has exited.") from None
    if not outcome.success:
        raise HostError(f"Could not write the snapshot. gVisor says: {outcome.err}")
