"""A way to the API from the node's loopback, for sandboxes, which can call nothing beyond it.

Bytes pass as they are. TLS runs from the task to the server, so the relay adds no rights and sees no token. Nothing
else is passed on, since it would cross the network before the server could refuse it.
"""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import closing, suppress

from berth.agent.link.http import CONNECT_TIMEOUT_S
from berth.net.addresses import ServerAddress
from berth.net.shares import Shares
from berth.system.cancellation import TaskSet

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 256
"""For the whole node, and shared between namespaces. One more is closed at once."""

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_CHUNK_BYTES = 64 * 1024
_IDLE_CHECK_S = 15
_TLS_HANDSHAKE = b"\x16"


class ApiRelay:
    def __init__(self, server: Callable[[], ServerAddress], namespace_at: Callable[[str], str] = lambda _: "") -> None:
        """`namespace_at` knows each sandbox by its address."""
        self._server, self._namespace_at, self._shares = server, namespace_at, Shares()
        self._calls = TaskSet(log)

    async def listen(self, bind_host: str, port: int) -> asyncio.Server:
        return await asyncio.start_server(self._accept, bind_host, port)

    async def close(self) -> None:
        await self._calls.close()

    def _accept(self, from_task: asyncio.StreamReader, to_task: asyncio.StreamWriter) -> None:
        namespace = self._namespace_at((to_task.get_extra_info("peername") or [""])[0])
        if not self._has_room(namespace):
            to_task.close()
        else:
            self._shares.add(namespace, 1)
            relaying = self._calls.start(self._relay(from_task, to_task))
            relaying.add_done_callback(lambda _: self._shares.add(namespace, -1))

    def _has_room(self, namespace: str) -> bool:
        return self._shares.has_room(namespace, MAX_CONNECTIONS)

    async def _connect(self, server: ServerAddress, caller: asyncio.StreamReader) -> Streams:
        if await caller.read(1) != _TLS_HANDSHAKE:
            raise ConnectionRefusedError("Only TLS is passed on.")
        from_server, to_server = await asyncio.open_connection(server.host, server.port)
        to_server.write(_TLS_HANDSHAKE)
        return from_server, to_server

    async def _relay(self, from_task: asyncio.StreamReader, to_task: asyncio.StreamWriter) -> None:
        server = self._server()
        with closing(to_task), suppress(OSError):
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                from_server, to_server = await self._connect(server, from_task)
            # A sandbox that is removed does not close its connections.
            to_task.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            to_task.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _IDLE_CHECK_S)
            with closing(to_server):
                await asyncio.gather(_copy(from_task, to_server), _copy(from_server, to_task))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Closing the writer also ends the copy in the other direction."""
    with closing(writer), suppress(OSError):
        while chunk := await reader.read(_CHUNK_BYTES):
            writer.write(chunk)
            await writer.drain()
