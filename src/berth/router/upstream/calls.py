"""Connections to any port of a replica or of a gang's member, for calls by name and for Routes."""

import socket
from typing import Protocol
from weakref import WeakKeyDictionary

from berth.model.attempts import Address
from berth.model.directory import Call
from berth.router.limits import Limits
from berth.router.request import ProxyRequest
from berth.router.upstream.pool import Pool, Upstream


class Callees(Protocol):
    """What only the agent knows of the attempts on its node."""

    def port_in_actor(self, attempt: str, port: int) -> int | None:
        """The port that its guest is to connect to, or None if the call is for its program's own."""

    def socket_to(self, attempt: str, call: Call) -> tuple[socket.socket, Address]:
        """A socket that is yet to be connected, and where to. Raises OSError if there is no way."""


class NoCallees:
    def port_in_actor(self, attempt: str, port: int) -> int | None:
        return port

    def socket_to(self, attempt: str, call: Call) -> tuple[socket.socket, Address]:
        raise ConnectionRefusedError


class CallPool(Pool):
    """The program may see who calls, so a connection serves only calls like the one that it was made for."""

    def __init__(self, attempt: str, port: int, callees: Callees, limits: Limits) -> None:
        super().__init__(Address("", port), limits)
        self._attempt, self._callees = attempt, callees
        self._made_for: WeakKeyDictionary[Upstream, Call] = WeakKeyDictionary()

    async def _connect(self, timeout_s: float) -> Upstream:
        call = next(iter(self._queue)).call
        assert call
        upstream = await self._connect_by(*self._callees.socket_to(self._attempt, call), timeout_s)
        self._made_for[upstream] = call
        return upstream

    def _next(self, upstream: Upstream) -> ProxyRequest | None:
        alike = (each for each in self._queue if each.call == self._made_for[upstream])
        if request := next((each for each in alike if not (each.fresh and upstream.reused)), None):
            del self._queue[request]
        return request
