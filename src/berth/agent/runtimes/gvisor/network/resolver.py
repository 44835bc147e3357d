"""What a sandbox's DNS server does with a name outside the cluster: it follows the sandbox's outbound rule.

A name that the rule does not allow is answered here, and no query for it leaves the node.
"""

import asyncio
import socket
from contextlib import suppress
from time import monotonic
from typing import Protocol

import dns.name
from dns.rcode import Rcode
from dns.rdatatype import RdataType

from berth.agent.host import HostError
from berth.agent.names.gateway import Gateway
from berth.agent.names.resolver import Found, Resolver, look_up
from berth.agent.runtimes.gvisor.network.answers import Answers
from berth.model.destinations import Destinations

REVIEW_EVERY_S = 60.0
MAX_NAMES_PER_REVIEW = 16

_LISTED_COST_S, _OPENING_COST_S = 0.02, 0.1


class Filter(Protocol):
    """What a resolver needs of its sandbox's egress."""

    allowed: Destinations
    answers: Answers

    async def apply_filter(self) -> bool: ...


class SandboxResolver(Resolver):
    def __init__(self, its_filter: Filter, gateway: Gateway | None = None) -> None:
        super().__init__(gateway)
        self._filter = its_filter

    async def serve(self, udp: socket.socket, tcp: socket.socket) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(super().serve(udp, tcp))
            group.create_task(self._review())

    async def _outside(self, name: dns.name.Name, kind: RdataType) -> Found:
        """Any address in the answer has been opened by the time that it is given."""
        text, allowed = name.to_text(omit_final_dot=True), self._filter.allowed
        if not ((is_listed := allowed.lists_name(text)) or allowed.resolves_any_name):
            return Found(Rcode.NXDOMAIN, [])
        if kind == RdataType.AAAA:  # A sandbox has no IPv6.
            return Found(Rcode.NOERROR, [])
        if not is_listed:
            return await super()._outside(name, kind)
        self._charge(_LISTED_COST_S)
        found = await look_up(name, kind)
        if kind == RdataType.A and found.code != Rcode.SERVFAIL:
            self._filter.answers.add(text, found.addresses, found.ttl_s, monotonic())
            try:
                self._charge(_OPENING_COST_S * await self._filter.apply_filter())
            except (HostError, OSError):
                return Found(Rcode.SERVFAIL, [])
        return found

    async def _review(self) -> None:
        """An address that its name has left is retired even if the sandbox never asks again."""
        while True:
            await asyncio.sleep(REVIEW_EVERY_S)
            for name in self._filter.answers.overdue(self._filter.allowed, monotonic())[:MAX_NAMES_PER_REVIEW]:
                if not self._filter.allowed.lists_name(name):
                    continue
                if (found := await look_up(dns.name.from_text(name), RdataType.A)).code != Rcode.SERVFAIL:
                    self._filter.answers.confirm(name, found.addresses, monotonic())
            with suppress(HostError, OSError):
                await self._filter.apply_filter()
