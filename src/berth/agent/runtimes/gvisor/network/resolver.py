"""The DNS server of a sandbox that is allowed host names. It runs in the agent, on sockets in the sandbox's namespace.

No query is passed on as it came. One for a name that is allowed is asked anew of the node's resolvers, so only its name
and its type leave the node, and any other is answered here. The work is paced, and a flood waits in the sandbox's own
socket. While there is no agent, no name resolves.
"""

import asyncio
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple, Protocol

import dns.asyncresolver
import dns.exception
import dns.message
import dns.name
import dns.resolver
import dns.rrset
from dns.opcode import Opcode
from dns.rcode import Rcode
from dns.rdataclass import RdataClass
from dns.rdatatype import RdataType, is_metatype

from berth.agent.host import HostError
from berth.agent.runtimes.gvisor.network.answers import Answers
from berth.model.destinations import Destinations
from berth.model.timeouts import stretched

MAX_MESSAGE_BYTES = 1232
"""Of a query, and of an answer by UDP."""
MAX_AT_ONCE = 32
"""Of queries by UDP, and of connections."""
MAX_ALIASES = 8
LOOKUP_TIMEOUT_S = stretched(4)
CONNECTION_TIMEOUT_S = stretched(15)
REVIEW_EVERY_S = 60.0
MAX_NAMES_PER_REVIEW = 16

_CLASSIC_UDP_BYTES, _MAX_TCP_BYTES = 512, 65535
_QUERY_COST_S, _LOOKUP_COST_S, _OPENING_COST_S = 0.002, 0.02, 0.1
_BURST_S = 5.0


class Filter(Protocol):
    """What a resolver needs of its sandbox's egress."""

    allowed: Destinations
    answers: Answers

    async def apply_filter(self) -> bool: ...


class _Found(NamedTuple):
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
    def __init__(self, its_filter: Filter) -> None:
        self._filter = its_filter
        self._paid_until = 0.0

    async def serve(self, udp: socket.socket, tcp: socket.socket) -> None:
        """Until it is cancelled. The sockets must not block."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._take_turns(group, udp, self._serve_datagram))
            group.create_task(self._take_turns(group, tcp, self._serve_connection))
            group.create_task(self._review())

    async def answer(self, wire: bytes, *, by_tcp: bool) -> bytes | None:
        """None for what is no query. Any address in the answer has been opened by then."""
        try:
            query = dns.message.from_wire(wire)
            response = dns.message.make_response(query, recursion_available=True, our_payload=MAX_MESSAGE_BYTES, pad=0)
        except Exception:  # The bytes are the sandbox's, and no error in reading them may stop its server.
            return None
        code, response.answer = await self._resolve(query)
        response.set_rcode(code)
        by_udp_bytes = min(max(query.payload, _CLASSIC_UDP_BYTES), MAX_MESSAGE_BYTES)
        with suppress(dns.exception.DNSException):
            return response.to_wire(max_size=_MAX_TCP_BYTES if by_tcp else by_udp_bytes, prefer_truncation=True)
        return None

    async def _resolve(self, query: dns.message.Message) -> _Found:
        if query.opcode() != Opcode.QUERY or len(query.question) != 1:
            return _Found(Rcode.NOTIMP, [])
        question, allowed = query.question[0], self._filter.allowed
        name = question.name.canonicalize().to_text(omit_final_dot=True)
        if not ((is_listed := allowed.lists_name(name)) or allowed.resolves_any_name):
            return _Found(Rcode.NXDOMAIN, [])
        if question.rdclass != RdataClass.IN or is_metatype(question.rdtype):
            return _Found(Rcode.NOTIMP, [])
        if question.rdtype == RdataType.AAAA:  # A sandbox has no IPv6.
            return _Found(Rcode.NOERROR, [])
        self._charge(_LOOKUP_COST_S)
        found = await _look_up(question.name.canonicalize(), question.rdtype)
        if is_listed and question.rdtype == RdataType.A and found.code != Rcode.SERVFAIL:
            self._filter.answers.add(name, found.addresses, found.ttl_s, monotonic())
            try:
                self._charge(_OPENING_COST_S * await self._filter.apply_filter())
            except (HostError, OSError):
                return _Found(Rcode.SERVFAIL, [])
        return found

    async def _review(self) -> None:
        """An address that its name has left is retired even if the sandbox never asks again."""
        while True:
            await asyncio.sleep(REVIEW_EVERY_S)
            for name in self._filter.answers.overdue(self._filter.allowed, monotonic())[:MAX_NAMES_PER_REVIEW]:
                if not self._filter.allowed.lists_name(name):
                    continue
                if (found := await _look_up(dns.name.from_text(name), RdataType.A)).code != Rcode.SERVFAIL:
                    self._filter.answers.confirm(name, found.addresses, monotonic())
            with suppress(HostError, OSError):
                await self._filter.apply_filter()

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


async def _look_up(name: dns.name.Name, kind: RdataType) -> _Found:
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
                    return _Found(Rcode.NOERROR, [*records, *filter(None, [chain.answer])])
                name = chain.canonical_name
    except dns.resolver.NXDOMAIN:
        return _Found(Rcode.NXDOMAIN, [])
    except (dns.exception.DNSException, OSError):
        pass
    return _Found(Rcode.SERVFAIL, [])


async def _readable(server: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(server.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(server.fileno())
