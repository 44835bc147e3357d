"""A task's DNS server. It runs in the agent, on sockets in the task's network namespace.

It answers for the names that the task may call inside the cluster. No query is passed on as it came: one for a name
outside is asked anew of the node's resolvers, so only its name and its type leave the node. The work is paced, and a
flood waits in the task's own socket.
"""

import asyncio
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from ipaddress import IPv4Address
from time import monotonic
from typing import Any, NamedTuple

import dns.asyncresolver
import dns.exception
import dns.message
import dns.name
import dns.resolver
import dns.reversename
import dns.rrset
from dns.opcode import Opcode
from dns.rcode import Rcode
from dns.rdataclass import RdataClass
from dns.rdatatype import RdataType, is_metatype

from berth.agent.names import addresses
from berth.agent.names.gateway import Gateway
from berth.model.directory import DOMAIN, is_cluster_name
from berth.model.timeouts import stretched

MAX_MESSAGE_BYTES = 1232
"""Of a query, and of an answer by UDP."""
MAX_AT_ONCE = 32
"""Of queries by UDP, and of connections."""
MAX_ALIASES = 8
LOOKUP_TIMEOUT_S = stretched(4)
CONNECTION_TIMEOUT_S = stretched(15)
TTL_S = 30

_CLASSIC_UDP_BYTES, _MAX_TCP_BYTES = 512, 65535
_QUERY_COST_S, _LOOKUP_COST_S = 0.001, 0.004
_BURST_S = 5.0


class Found(NamedTuple):
    code: Rcode
    records: list[dns.rrset.RRset]
    """The aliases that lead from the name, and then what they lead to."""

    @property
    def addresses(self) -> list[str]:
        return [each.address for rrset in self.records if rrset.rdtype == RdataType.A for each in rrset]

    @property
    def ttl_s(self) -> int:
        return min((each.ttl for each in self.records), default=0)


class Resolver:
    """As it stands, it resolves any name outside."""

    def __init__(self, gateway: Gateway | None) -> None:
        self._gateway = gateway
        self._paid_until = 0.0

    async def serve(self, udp: socket.socket, tcp: socket.socket) -> None:
        """Until it is cancelled. The sockets must not block."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._take_turns(group, udp, self._serve_datagram))
            group.create_task(self._take_turns(group, tcp, self._serve_connection))

    async def answer(self, wire: bytes, *, by_tcp: bool) -> bytes | None:
        """None for what is no query."""
        try:
            query = dns.message.from_wire(wire)
            response = dns.message.make_response(query, recursion_available=True, our_payload=MAX_MESSAGE_BYTES, pad=0)
        except Exception:  # The bytes are the task's, and no error in reading them may stop its server.
            return None
        code, response.answer = await self._resolve(query)
        response.set_rcode(code)
        by_udp_bytes = min(max(query.payload, _CLASSIC_UDP_BYTES), MAX_MESSAGE_BYTES)
        with suppress(dns.exception.DNSException):
            return response.to_wire(max_size=_MAX_TCP_BYTES if by_tcp else by_udp_bytes, prefer_truncation=True)
        return None

    async def _resolve(self, query: dns.message.Message) -> Found:
        if query.opcode() != Opcode.QUERY or len(query.question) != 1:
            return Found(Rcode.NOTIMP, [])
        question = query.question[0]
        if question.rdclass != RdataClass.IN or is_metatype(question.rdtype):
            return Found(Rcode.NOTIMP, [])
        name, kind = question.name.canonicalize(), question.rdtype
        try:
            found = await self._inside(self._gateway, name, kind) if self._gateway else None
        except OSError:
            return Found(Rcode.SERVFAIL, [])
        return found or await self._outside(name, kind)

    async def _inside(self, gateway: Gateway, name: dns.name.Name, kind: RdataType) -> Found | None:
        """None if it is not the cluster's to answer."""
        text = name.to_text(omit_final_dot=True)
        if address := _cluster_address_in(name):
            full_name = gateway.name_at(address)
            return _found(name, kind, RdataType.PTR, [f"{full_name}.{DOMAIN}."] if full_name else [])
        if not (known := gateway.look_up(text)):
            return Found(Rcode.NXDOMAIN, []) if is_cluster_name(text) else None
        full_name, its_addresses = known
        # Or a service `example` of a namespace `org` could take over a name of the world's.
        is_foreign = full_name == text and not text.endswith(f".{gateway.caller.namespace}")
        if is_foreign and not gateway.caller.lists(text) and (await self._outside(name, RdataType.A)).records:
            return None
        return _found(name, kind, RdataType.A, its_addresses)

    async def _outside(self, name: dns.name.Name, kind: RdataType) -> Found:
        self._charge(_LOOKUP_COST_S)
        return await look_up(name, kind)

    # Pacing.

    def _charge(self, cost_s: float) -> None:
        self._paid_until = max(self._paid_until, monotonic() - _BURST_S) + cost_s

    async def _pace(self) -> None:
        self._charge(_QUERY_COST_S)
        await asyncio.sleep(self._paid_until - monotonic())

    async def _take_turns(
        self,
        group: asyncio.TaskGroup,
        server: socket.socket,
        serve: Callable[[socket.socket], Coroutine[Any, Any, None]],
    ) -> None:
        room = asyncio.Semaphore(MAX_AT_ONCE)
        while True:
            await room.acquire()
            await _readable(server)
            group.create_task(serve(server)).add_done_callback(lambda _: room.release())
            await self._pace()

    # Transports.

    async def _serve_datagram(self, server: socket.socket) -> None:
        with suppress(OSError):
            query, client = server.recvfrom(MAX_MESSAGE_BYTES)
            if answer := await self.answer(query, by_tcp=False):
                server.sendto(answer, client)

    async def _serve_connection(self, server: socket.socket) -> None:
        with suppress(OSError, asyncio.IncompleteReadError):
            reader, writer = await asyncio.open_connection(sock=server.accept()[0], limit=MAX_MESSAGE_BYTES)
            try:
                async with asyncio.timeout(CONNECTION_TIMEOUT_S):
                    while (size := int.from_bytes(await reader.readexactly(2))) <= MAX_MESSAGE_BYTES:
                        if not (answer := await self.answer(await reader.readexactly(size), by_tcp=True)):
                            return
                        writer.write(len(answer).to_bytes(2) + answer)
                        await writer.drain()
                        await self._pace()
            finally:
                writer.transport.abort()  # A gentle close could wait for ever, and hold the namespace.


def _cluster_address_in(name: dns.name.Name) -> str | None:
    """The one that a reverse lookup is for."""
    with suppress(dns.exception.DNSException, ValueError):
        if (address := IPv4Address(dns.reversename.to_address(name))) in addresses.ALL:
            return str(address)
    return None


def _found(name: dns.name.Name, asked: RdataType, kind: RdataType, values: list[str]) -> Found:
    """Of a name that has only records of one kind, or does not exist."""
    if not (values and asked == kind):
        return Found(Rcode.NOERROR if values else Rcode.NXDOMAIN, [])
    return Found(Rcode.NOERROR, [dns.rrset.from_text_list(name, TTL_S, RdataClass.IN, kind, values)])


async def look_up(name: dns.name.Name, kind: RdataType) -> Found:
    """Records that the name does not lead to are left out. A resolver may leave it to its client to follow an alias."""
    records: list[dns.rrset.RRset] = []
    try:
        async with asyncio.timeout(LOOKUP_TIMEOUT_S):
            resolver = dns.asyncresolver.Resolver()  # It reads /etc/resolv.conf, which may have changed.
            resolver.timeout = LOOKUP_TIMEOUT_S / 3
            while len(records) <= MAX_ALIASES:
                chain = (await resolver.resolve(name, kind, search=False, raise_on_no_answer=False)).chaining_result
                records += chain.cnames
                if chain.answer is not None or not chain.cnames:
                    return Found(Rcode.NOERROR, [*records, *filter(None, [chain.answer])])
                name = chain.canonical_name
    except dns.resolver.NXDOMAIN:
        return Found(Rcode.NXDOMAIN, [])
    except (dns.exception.DNSException, OSError):
        pass
    return Found(Rcode.SERVFAIL, [])


async def _readable(server: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(server.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(server.fileno())
