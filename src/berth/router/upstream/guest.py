"""Connections into an actor by way of its guest: to the guest itself, or through it to any port."""

import asyncio
import socket
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from berth.model.attempts import Address
from berth.net.sockets import cause_of
from berth.router.errors import HttpError
from berth.router.limits import Limits
from berth.router.request import GUEST_PORT
from berth.router.upstream.pool import Pool, Upstream

GUEST_FAILED = "GuestFailed"
MAX_KEPT = 4
"""Idle connections to the guest itself. Each has a thread there."""
KEPT_S = 30.0
"""Half as long as the guest keeps them."""

CallGuest = Callable[[str], Awaitable[socket.socket]]
"""A connection to an attempt's guest. Raises `HttpError` if another try would not help."""

_RELAYING = b"HTTP/1.1 200 OK\r\n\r\n"
_NOT_A_SANDBOX = b"HTTP/1.1 400"


async def no_guests(attempt: str) -> socket.socket:
    raise HttpError(502, GUEST_FAILED, "This router reaches no guests.")


class GuestPool(Pool):
    """The connections to one port of one actor."""

    def __init__(self, attempt: str, port: int, call_guest: CallGuest, limits: Limits) -> None:
        own = replace(limits, pooled=MAX_KEPT, pooled_s=KEPT_S) if port == GUEST_PORT else limits
        super().__init__(Address("", port), own)
        self._attempt, self._port, self._call_guest = attempt, port, call_guest

    async def _add_connection(self) -> None:
        try:
            await super()._add_connection()
        except HttpError as error:
            for request in list(self._queue):
                if request in self._queue:
                    request.refuse(error)

    async def _connect(self, timeout_s: float) -> Upstream:
        sock = await self._call_guest(self._attempt)
        try:
            if self._port != GUEST_PORT:
                async with asyncio.timeout(self._limits.handshake_s):
                    await _ask_for_relay(sock, self._port)
        except BaseException:
            sock.close()
            raise
        loop = asyncio.get_running_loop()
        if sock.family is socket.AF_UNIX:
            return (await loop.create_unix_connection(lambda: Upstream(self, sock), sock=sock))[1]
        return (await loop.create_connection(lambda: Upstream(self, sock), sock=sock))[1]

    def _connect_error(self, error: OSError) -> HttpError:
        if self._port == GUEST_PORT or not isinstance(error, ConnectionRefusedError):
            return HttpError(502, GUEST_FAILED, f"The actor's guest takes no connection ({cause_of(error)}).")
        message = f"Nothing listens on port {self._port} in the actor. Start a server there, or name another port."
        return HttpError(502, "ConnectFailed", message)


async def _ask_for_relay(sock: socket.socket, port: int) -> None:
    """Reads no further than the guest's 200, since what follows is the program's."""
    loop, received = asyncio.get_running_loop(), b""
    await loop.sock_sendall(sock, b"CONNECT :%d HTTP/1.1\r\n\r\n" % port)
    while received != _RELAYING:
        if not (more := await loop.sock_recv(sock, len(_RELAYING) - len(received))):
            raise ConnectionResetError
        received += more
        if received.startswith(_NOT_A_SANDBOX):
            raise HttpError(404, "NotFound", "Only a sandbox has ports of its own. Use `runtime: gvisor`, or $PORT.")
        if len(received) >= len(_NOT_A_SANDBOX) and not _RELAYING.startswith(received):
            raise ConnectionRefusedError
