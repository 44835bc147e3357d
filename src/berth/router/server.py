"""The listening sockets, the set of clients, and the one timer that enforces all their deadlines."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic

from berth.model.errors import Unavailable
from berth.net.sockets import cause_of, keep_alive
from berth.router.downstream.call import CallConnection, Calls
from berth.router.downstream.client import Client, Listener
from berth.router.downstream.peer import IncomingPeer
from berth.router.downstream.tcp import TcpConnection
from berth.router.errors import HttpError
from berth.router.peer_protocol import Tls
from berth.router.routing.table import RouteTable
from berth.router.tls.certificates import Certificates

SWEEP_S = 0.25
BACKLOG = 4096
MAX_REJECTING = 128
"""Connections past the limit that are kept long enough to be told so. Any more are reset."""


class Router:
    def __init__(self, table: RouteTable) -> None:
        self.certificates = Certificates()
        self._table = table
        self._servers: list[asyncio.Server] = []
        self._clients: dict[Client | TcpConnection, None] = {}
        """The oldest first."""
        self._idle: list[Client] = []
        """Those that had no request when they were last looked through, the oldest last."""
        self._looked_at = 0.0
        self._peers: set[IncomingPeer] = set()
        self._listener = Listener(table, self.certificates, self._admit, self._forget)
        self._sweeper: asyncio.TimerHandle | None = None

    async def listen(self, host: str, port: int) -> int:
        """Start serving, and return the port. Raises `Unavailable` if the address cannot be had."""
        try:
            port = await self._listen(host, port)
        except OSError as error:
            raise Unavailable(
                f"The router cannot listen on {host}:{port}: {cause_of(error)}. Choose another port with --router-port."
            ) from error
        if host == "127.0.0.1":
            # *.localhost may resolve to ::1. A machine without IPv6 loses nothing by this failing.
            with suppress(OSError):
                await self._listen("::1", port)
        return port

    async def listen_peers(self, bind_host: str, port: int, tls: Tls) -> int:
        """Serve other nodes' routers, and reach them with the same credentials. Otherwise like `listen`."""
        try:
            sock = _bind(bind_host, port)
        except OSError as error:
            raise Unavailable(
                f"The router cannot listen for other nodes on {bind_host}:{port}: {cause_of(error)}. "
                "Stop what uses that port, or choose another."
            ) from error
        self._table.peers.tls = tls
        server = await asyncio.get_running_loop().create_server(
            lambda: IncomingPeer(self._table, self._admit_peer, self._peers.discard),
            sock=sock,
            backlog=BACKLOG,
            ssl=tls.server,
            ssl_handshake_timeout=self._table.limits.handshake_s,
        )
        self._servers.append(server)
        return int(sock.getsockname()[1])

    async def listen_tcp(self, bind_host: str, port: int, host: str) -> asyncio.Server:
        """Pass each connection to `host`, unread. The caller closes the listener, which ends none of them.

        Raises OSError if the address cannot be had.
        """
        return await _serve(_bind(bind_host, port), lambda: TcpConnection(self._table, host, self._admit, self._forget))

    def drop_revoked_peers(self) -> None:
        """End the connections, in both directions, with nodes whose certificates have just been revoked."""
        for peer in list(filter(self._table.peers.is_revoked, self._peers)):
            peer.close()
        self._table.peers.drop_revoked()

    async def listen_calls(self, sock: socket.socket, calls: Calls) -> asyncio.Server:
        """Pass on each connection that one task makes by name. Otherwise like `listen_tcp`."""
        return await _serve(sock, lambda: CallConnection(self._table, calls, self._admit, self._forget))

    async def close(self) -> None:
        """Stop listening, refuse those who have no answer yet, and end every connection."""
        servers, self._servers = self._servers, []
        for server in servers:
            server.close()
        for client in list(self._clients):
            client.shut_down()
        await asyncio.sleep(0)  # Lets those answers out.
        for client in list(self._clients):
            client.transport.abort()
        for peer in list(self._peers):
            peer.close()
        self._table.peers.close()
        self._table.close_idle_connections()
        if self._sweeper:
            self._sweeper.cancel()
            self._sweeper = None
        await asyncio.sleep(0)  # Lets the sockets close.

    async def _listen(self, host: str, port: int) -> int:
        sock = _bind(host, port)
        self._servers.append(await _serve(sock, partial(Client, self._listener)))
        return int(sock.getsockname()[1])

    def _admit(self, client: Client | TcpConnection) -> None:
        limit = self._table.limits.connections
        if len(self._clients) >= limit:
            self._drop_an_idle_client()
        self._clients[client] = None
        self._sweep_soon()
        if len(self._clients) > limit + MAX_REJECTING:
            client.reset()
        elif len(self._clients) > limit:
            message = f"The router already has {limit} connections. Try again shortly."
            client.refuse(HttpError(503, "TooManyConnections", message))

    def _forget(self, client: Client | TcpConnection) -> None:
        self._clients.pop(client, None)

    def _drop_an_idle_client(self) -> None:
        """Or those who connect and send nothing, or half a head, could keep everybody else out."""
        if not self._idle and monotonic() >= self._looked_at + SWEEP_S:
            self._idle = [each for each in reversed(self._clients) if isinstance(each, Client) and each.is_idle]
            self._looked_at = 0.0 if len(self._idle) > len(self._clients) // 16 else monotonic()
        while self._idle:
            if (client := self._idle.pop()) in self._clients and client.is_idle:
                self._forget(client)
                client.reset()
                return

    def _admit_peer(self, peer: IncomingPeer) -> bool:
        self._peers.add(peer)
        if self._table.peers.is_revoked(peer):
            return False
        # A handshake that was under way when the router closed can end afterwards.
        return bool(self._servers) and len(self._peers) <= self._table.limits.connections

    def _sweep_soon(self) -> None:
        if self._clients and not self._sweeper:
            self._sweeper = asyncio.get_running_loop().call_later(SWEEP_S, self._sweep)

    def _sweep(self) -> None:
        self._sweeper, self._idle = None, []
        self._sweep_soon()
        now = monotonic()
        for client in list(self._clients):
            client.check(now)


def _bind(host: str, port: int) -> socket.socket:
    sock = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    keep_alive(sock)
    return sock


async def _serve(sock: socket.socket, protocol: Callable[[], asyncio.BaseProtocol]) -> asyncio.Server:
    return await asyncio.get_running_loop().create_server(protocol, sock=sock, backlog=BACKLOG)
