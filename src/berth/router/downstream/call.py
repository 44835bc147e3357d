"""A TCP connection that a task makes to another workload by name.

The listener that took it belongs to that one task, which is the caller's identity, and the address that it dialled
stands for the callee. No token plays a part.
"""

import asyncio
from collections.abc import Sequence
from time import monotonic
from typing import Protocol, cast

from berth.model.attempts import Address
from berth.model.directory import Call, is_member_host
from berth.net.shares import namespace_of
from berth.net.sockets import TCP_CLOSE_WAIT, reset, tcp_state
from berth.router.downstream.tcp import Callback, TcpConnection
from berth.router.errors import HttpError
from berth.router.routing.table import RouteTable

MAX_PER_LISTENER = 4096


class Calls(Protocol):
    """What a listener knows of its task."""

    connections: set["CallConnection"]

    def callees(self, dialled: Address) -> Sequence[tuple[str, Call]]:
        """The hosts that may take this call, each with the call as it is to get it. None if it is not allowed."""


class CallConnection(TcpConnection):
    def __init__(self, table: RouteTable, calls: Calls, on_open: Callback, on_close: Callback) -> None:
        super().__init__(table, "", on_open, on_close)
        self._calls = calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.dialled = Address(*transport.get_extra_info("sockname"))
        has_room = len(self._calls.connections) < MAX_PER_LISTENER
        if not (has_room and self.dialled.port and (callees := self._calls.callees(self.dialled))):
            self.finished = True
            reset(self.transport)
            return
        self.host, self.call = self._table.pick(callees)
        self._calls.connections.add(self)
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.call:
            self._calls.connections.discard(self)
            super().connection_lost(exc)

    def has_token(self, digest: str) -> bool:
        return True

    def connect_failed(self, error: HttpError) -> None:
        """A member has no readiness to wait for, and its caller believes that it is connected, so it gets more time."""
        if is_member_host(self.host):
            self.refused_since = None
        super().connect_failed(error)

    def reset_unless_allowed(self, namespace: str) -> None:
        """Within the caller's own namespace, a change to the callee's name or ports leaves a call alone."""
        if namespace_of(self.host) != namespace and not self._calls.callees(self.dialled):
            self.reset()

    def caller_ended(self, *, kernel_survives: bool) -> None:
        """What it has sent in full, or its kernel goes on sending, still reaches the callee. The rest is reset."""
        if self.transport.is_closing():
            return
        state = tcp_state(self.transport)
        if kernel_survives or self._input_ended or state == TCP_CLOSE_WAIT:
            self._close_by = min(self._close_by, monotonic() + self._table.limits.wait_s)
        else:
            self.reset()
