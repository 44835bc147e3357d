"""Requests that go straight to a sandbox's control socket, which spares them the start of runsc."""

import asyncio
import os
import signal
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import msgspec

from berth.agent.host import HostError
from berth.agent.linux.spawn import spawn
from berth.agent.runtimes.gvisor.sandbox.control import Control, to_completion
from berth.system.cancellation import uninterrupted

_MAX_REPLY_BYTES = 1 << 20
# The first line says that the pause has been answered. Without it, gVisor might read both requests as one.
_KEEPER = 'printf %s "$1" >&3; read -r _ || sleep 1; read -r _; printf %s "$2" >&3'


class _Reply(msgspec.Struct):
    success: bool
    err: str


@asynccontextmanager
async def paused(control: Control) -> AsyncIterator[None]:
    """gVisor counts pauses, and panics at a resume too many. So a later agent could not safely undo one.

    Both requests are therefore sent by one small shell, the second when its input ends, as it does if the agent dies.
    A sandbox that is frozen by then finds that request waiting when it is thawed.
    """
    with _connect(control) as connection:
        keeper = spawn(
            [_request("Pause").decode(), _request("Resume").decode()], script=_KEEPER, lend=connection.fileno()
        )
        try:
            keeper.release()
            if not (reply := await _read_reply(connection)).success:
                keeper.signal(signal.SIGKILL)
                raise HostError(f"Could not pause the task for its snapshot. gVisor says: {reply.err}")
            keeper.send_line("")
            yield
        finally:
            keeper.close_pipes()
            await uninterrupted(keeper.wait())


async def checkpoint(control: Control, files: Sequence[Path]) -> None:
    """In the form of the 2024 release. runsc would insist on creating the files."""
    argument = {"metadata": {"compression": "none"}, "have_pages_file": True, "Resume": True}
    with _connect(control) as connection:
        with ExitStack() as stack:
            descriptors = [stack.enter_context(file.open("wb")).fileno() for file in files]
            socket.send_fds(connection, [_request("Checkpoint", argument)], descriptors)
        if not (reply := await to_completion(_read_reply(connection))).success:
            raise HostError(f"Could not write the snapshot. gVisor says: {reply.err}")


def _request(method: str, argument: object = None) -> bytes:
    return msgspec.json.encode({"method": f"containerManager.{method}", "arg": argument or {}})


def _connect(control: Control) -> socket.socket:
    with ExitStack() as stack, ExitStack() as unless_connected:
        connection = unless_connected.enter_context(socket.socket(socket.AF_UNIX))
        # The whole path may be too long for a socket's.
        stack.callback(os.close, folder := os.open(control.folder / "state", os.O_PATH))
        connection.connect(f"/proc/self/fd/{folder}/runsc-{control.name}.sock")
        connection.setblocking(False)
        unless_connected.pop_all()
    return connection


async def _read_reply(connection: socket.socket) -> _Reply:
    """Nothing marks its end but that it parses."""
    reply = b""
    with suppress(ConnectionError):
        while data := await asyncio.get_running_loop().sock_recv(connection, _MAX_REPLY_BYTES - len(reply)):
            reply += data
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(reply, type=_Reply)
    raise HostError("Could not write the snapshot: the sandbox has exited.")
