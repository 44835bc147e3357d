"""The attempts on this node as others call them: which of their ports are open, and the routes of those with names.

A task in a network of its own takes calls at any port. One on the host's network shares its ports with everything else
there, so any call goes to its `$PORT`. Only another member of its gang that is on a host's network too may choose.
"""

import asyncio
import socket
from typing import NamedTuple

from berth.agent.names.gateway import Gateway
from berth.model.attempts import DRAIN_S, Address, Launch
from berth.model.directory import Call, member_route
from berth.net.addresses import LOOPBACK
from berth.router.routing.table import RouteTable

_NOWHERE = Address(LOOPBACK, 0)


class Entrance(NamedTuple):
    """The ways into a task that has a network of its own."""

    gateway: Gateway | None
    port: int | None = None
    """Its `$PORT`, which its address on the node leads to even with no gateway."""


class _Callee(NamedTuple):
    launch: Launch
    address: Address
    entrance: Entrance | None


class Callees:
    def __init__(self, table: RouteTable) -> None:
        self._table = table
        self._callees: dict[str, _Callee] = {}
        self._draining: dict[str, asyncio.TimerHandle] = {}

    def add(self, launch: Launch, address: Address, entrance: Entrance | None) -> None:
        self._callees[launch.attempt] = callee = _Callee(launch, address, entrance)
        if launch.member:
            self._close_route(launch.member.host, route := member_route(launch.attempt))
            self._callees[route] = callee
            self._table.open(launch.member.host, route, _NOWHERE, exclusive=False)

    def remove(self, attempt: str) -> None:
        """A member may end with its last words still on their way."""
        if (callee := self._callees.pop(attempt, None)) and (member := callee.launch.member):
            del self._callees[route := member_route(attempt)]
            self._table.hold(member.host, route)
            loop = asyncio.get_running_loop()
            self._draining[route] = loop.call_later(DRAIN_S, self._close_route, member.host, route)

    def _close_route(self, host: str, route: str) -> None:
        if draining := self._draining.pop(route, None):
            draining.cancel()
            self._table.close(host, route)

    def namespace_at(self, host: str) -> str:
        """Of the sandbox that has this address on the node. Empty for one that is still starting."""
        return next(
            (each.launch.workload.namespace for each in self._callees.values() if each.address.host == host), ""
        )

    def port_in_actor(self, attempt: str, port: int) -> int | None:
        entrance = callee.entrance if (callee := self._callees.get(attempt)) else None
        return port if entrance and port != entrance.port else None

    def socket_to(self, attempt: str, call: Call) -> tuple[socket.socket, Address]:
        if not (callee := self._callees.get(attempt)):
            raise ConnectionRefusedError
        launch, address, entrance = callee
        if entrance and entrance.gateway:
            return entrance.gateway.socket_to(call)
        if entrance and call.port != entrance.port:
            raise ConnectionRefusedError
        if not entrance and launch.member and launch.member.gang_size:
            if not (call.from_host or str(call.port) == launch.task.env.get("MASTER_PORT")):
                raise ConnectionRefusedError
            address = Address(LOOPBACK, call.port)
        return socket.socket(), address
