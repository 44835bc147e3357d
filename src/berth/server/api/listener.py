"""The API's port. It always speaks TLS, and on loopback plain HTTP too: a connection's first byte tells which."""

import asyncio
import json
import logging
import socket
from collections.abc import Callable
from contextlib import suppress

from berth.model.errors import Invalid, Unavailable
from berth.model.timeouts import stretched
from berth.net.addresses import host_and_port
from berth.server.auth.tls import ServerTls
from berth.system.cancellation import uninterrupted

log = logging.getLogger(__name__)

BACKLOG = 1024
HANDSHAKE_TIMEOUT_S = stretched(10.0)
MAX_HANDSHAKES = 1024
"""Connections that have yet to finish their handshake. Beyond this the oldest is dropped."""
ACCEPT_PAUSE_S = 0.5

_TLS_HANDSHAKE = b"\x16"
_USE_TLS = (
    "HTTP/1.1 400 Bad Request\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n"
    + json.dumps({"error": {"code": Invalid.code, "message": "This server speaks only TLS. Write https://."}})
).encode()


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::")
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        hint = "Choose another with --host or --port."
        raise Unavailable(f"The API cannot listen on {host_and_port(host, port)}: {cause}. {hint}") from None
    listener.setblocking(False)
    return listener


async def accept(
    listener: socket.socket, protocol: Callable[[], asyncio.BaseProtocol], tls: ServerTls, *, plain_too: bool
) -> None:
    """Hand connections to `protocol` until cancelled."""
    loop = asyncio.get_running_loop()
    handshakes: dict[asyncio.Task[None], None] = {}
    try:
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError as error:
                log.warning("The API cannot accept a connection: %s", error)
                await asyncio.sleep(ACCEPT_PAUSE_S)
                continue
            if len(handshakes) >= MAX_HANDSHAKES:
                next(iter(handshakes)).cancel()
            task = asyncio.create_task(_handshake(connection, protocol, tls, plain_too))
            handshakes[task] = None
            task.add_done_callback(handshakes.pop)
    finally:
        for task in handshakes:
            task.cancel()


async def _handshake(
    connection: socket.socket, protocol: Callable[[], asyncio.BaseProtocol], tls: ServerTls, plain_too: bool
) -> None:
    loop = asyncio.get_running_loop()
    with connection, suppress(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # On loopback a client may connect long before it has anything to ask.
        async with asyncio.timeout(None if plain_too else HANDSHAKE_TIMEOUT_S):
            first = await _first_byte(connection)
        if first == _TLS_HANDSHAKE:
            secured = socket.socket(fileno=connection.detach())
            await loop.connect_accepted_socket(
                protocol, secured, ssl=tls.context, ssl_handshake_timeout=HANDSHAKE_TIMEOUT_S
            )
        elif plain_too:
            # If this were cancelled, uvloop would close the connection and not tell a protocol that already has it.
            await uninterrupted(loop.connect_accepted_socket(protocol, socket.socket(fileno=connection.detach())))
        else:
            connection.recv(65536)  # Closing with bytes unread would reset the connection, and lose the reply.
            connection.send(_USE_TLS)


async def _first_byte(connection: socket.socket) -> bytes:
    """It stays unread."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(connection.fileno())
    return connection.recv(1, socket.MSG_PEEK)
