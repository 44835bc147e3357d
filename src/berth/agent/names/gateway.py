"""One task's gateway: the addresses that it has been given, and the agent's sockets in its network namespace."""

import logging
import os
import socket
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from berth.agent.linux.disk import read_record, write_record
from berth.agent.linux.sockets import in_network
from berth.agent.names import addresses, rules
from berth.agent.names.addresses import AddressBook
from berth.agent.names.cluster_names import ClusterNames
from berth.model.attempts import Address
from berth.model.directory import Call, Caller
from berth.router.downstream.call import CallConnection
from berth.system.cancellation import TaskSet

ServeQueries = Callable[[socket.socket, socket.socket], Coroutine[Any, Any, None]]

_RECORD = "addresses.json"
"""In the task's folder, and in its snapshots."""
_IP_BIND_ADDRESS_NO_PORT = 24

logger = logging.getLogger(__name__)


class Gateway:
    def __init__(self, names: ClusterNames, caller: Caller, folder: Path, inside: str) -> None:
        """`inside` is the task's own address."""
        self.caller, self._names, self._folder, self._inside = caller, names, folder, inside
        self._book = AddressBook()
        self.connections: set[CallConnection] = set()
        self.was_used = False
        """Some connection has passed, so the kernel may go on closing it for a while."""
        self._namespace: int | None = None
        self._serving = TaskSet(logger)

    def open(self, namespace: int, serve_queries: ServeQueries) -> None:
        """The namespace must have `rules`. The task may call as soon as this returns."""
        with ExitStack() as stack, in_network(namespace):
            udp = stack.enter_context(transparent(rules.RESOLVER, rules.QUERIES_PORT, socket.SOCK_DGRAM))
            tcp = stack.enter_context(transparent(rules.RESOLVER, rules.QUERIES_PORT))
            listener = stack.enter_context(transparent(rules.RESOLVER, rules.CALLS_PORT))
            self._namespace = os.dup(namespace)
            stack.pop_all()
        resolving = self._serving.start(serve_queries(udp, tcp))
        resolving.add_done_callback(lambda _: udp.close())
        resolving.add_done_callback(lambda _: tcp.close())
        self._serving.start(self._names.take_calls(listener, self)).add_done_callback(lambda _: listener.close())
        self._names.watchers.add(self._review)

    def close(self, *, kernel_survives: bool = False) -> None:
        """The task has ended, or is left to the next agent."""
        self._names.watchers.discard(self._review)
        self._serving.cancel()
        for connection in list(self.connections):
            connection.caller_ended(kernel_survives=kernel_survives)
        if self._namespace is not None:
            os.close(self._namespace)
        self._namespace = None

    async def closed(self) -> None:
        await self._serving.wait()

    def read_addresses(self, folder: Path) -> None:
        self._book = AddressBook(read_record(folder / _RECORD, list[tuple[str, str]]) or ())
        if folder != self._folder:
            self.write_addresses(self._folder)

    def write_addresses(self, folder: Path) -> None:
        if record := self._book.record:
            write_record(folder / _RECORD, record)

    # For its resolver.

    def look_up(self, name: str) -> tuple[str, list[str]] | None:
        """The full name and the addresses of what the task may call by this name. Raises OSError."""
        directory = self._names.directory
        if not (full_name := directory.find(self.caller, name)):
            self._names.failed_calls.note(directory.fault_in(self.caller, name))
            return None
        if fellow := directory.fellow(self.caller, full_name):
            return full_name, [addresses.member_address(fellow.index)]
        behind, own = directory.behind(self.caller, full_name), self.caller.member and self.caller.member.full_name
        has_news = any(each != own and each not in self._book for each in behind)
        # A replica may bind to the address of its own name.
        found = [self._inside if each == own else self._book.address_of(each) for each in behind]
        if has_news:
            self.write_addresses(self._folder)
        return full_name, found

    def name_at(self, address: str) -> str | None:
        if (gang := self.caller.gang) and (index := addresses.member_index(address)) is not None:
            return replace(gang, index=index).full_name if index < gang.gang_size else None
        return self._book.name_at(address)

    # For the router.

    def callees(self, dialled: Address) -> list[tuple[str, Call]]:
        self.was_used = True
        if not (name := self.name_at(dialled.host)):
            return []
        source = self._inside if addresses.member_index(dialled.host) is not None else ""
        if not (targets := self._names.directory.targets(self.caller, name, dialled.port)):
            self._names.failed_calls.note(self._names.directory.fault_in(self.caller, name, dialled.port))
        return [(host, Call(port, source)) for host, port in targets]

    def socket_to(self, call: Call) -> tuple[socket.socket, Address]:
        if self._namespace is None:
            raise ConnectionRefusedError
        self.was_used = True
        with ExitStack() as stack, in_network(self._namespace):
            sock = stack.enter_context(socket.socket())
            sock.setsockopt(socket.SOL_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
            sock.bind((call.source or addresses.ANY_CALLER, 0))
            stack.pop_all()
        return sock, Address(self._inside, call.port)

    def _review(self) -> None:
        for connection in list(self.connections):
            connection.reset_unless_allowed(self.caller.namespace)


def transparent(host: str, port: int, kind: socket.SocketKind = socket.SOCK_STREAM) -> socket.socket:
    """A server's socket to which `tproxy` can bring packets that are addressed elsewhere."""
    with ExitStack() as stack:
        sock = stack.enter_context(socket.socket(type=kind | socket.SOCK_NONBLOCK))
        sock.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
        if kind is socket.SOCK_STREAM:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind((host, port))
        if kind is socket.SOCK_STREAM:
            sock.listen(socket.SOMAXCONN)
        stack.pop_all()
    return sock
