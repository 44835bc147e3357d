"""The API's port. It always speaks TLS, and on loopback plain HTTP too: a connection's first byte tells which."""

import asyncio
import json
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from berth.model.errors import Invalid, Unavailable
from berth.model.timeouts import stretched
from berth.net.addresses import host_and_port
from berth.net.descriptors import connection_budget
from berth.server.api.connections import Connection, Connections
from berth.server.auth.tls import ServerTls
from berth.system.cancellation import TaskSet, uninterrupted

log = logging.getLogger(__name__)

BACKLOG = 1024
HANDSHAKE_TIMEOUT_S = stretched(10.0)
SILENCE_TIMEOUT_S = stretched(60.0)
"""On loopback, where a browser connects long before it has anything to ask."""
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
    connections, handshakes = Connections(connection_budget()), TaskSet(log)

    def begin(connection: Connection, accepted: socket.socket) -> None:
        serve = partial(connection.served_by, protocol)
        connection.handshake = handshakes.start(_handshake(accepted, serve, tls, plain_too))
        connection.handshake.add_done_callback(lambda _: connection.handshake_ended(accepted))

    try:
        while True:
            try:
                accepted, (address, *_) = await loop.sock_accept(listener)
            except OSError as error:
                log.warning("The API cannot accept a connection: %s", error)
                await asyncio.sleep(ACCEPT_PAUSE_S)
                continue
            if connections.make_room():
                begin(Connection(connections, address), accepted)
            else:
                accepted.close()
            await asyncio.sleep(0)  # Those that have been accepted get their turns, however many more there are.
    finally:
        handshakes.cancel()


async def _handshake(
    connection: socket.socket, protocol: Callable[[], asyncio.BaseProtocol], tls: ServerTls, plain_too: bool
) -> None:
    loop = asyncio.get_running_loop()
    with connection, suppress(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        async with asyncio.timeout(SILENCE_TIMEOUT_S if plain_too else HANDSHAKE_TIMEOUT_S):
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
