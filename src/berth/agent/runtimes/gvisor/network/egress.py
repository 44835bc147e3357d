"""A sandbox's outbound traffic: keeps its filter up to date, and its relay, its resolver and its gateway running.

`outbound` has the filter's rules. A sandbox gets a relay when it is first allowed anything, and keeps it whatever its
rule becomes. Without a relay nothing passes, so every failure to set the filter ends by killing the relay.
"""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from ipaddress import IPv4Address
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from berth.agent.host import HostError
from berth.agent.linux.disk import read_record, write_record
from berth.agent.linux.processes import Process
from berth.agent.linux.sockets import in_network
from berth.agent.linux.spawn import run
from berth.agent.names.gateway import Gateway
from berth.agent.names.rules import DNS_PORT, RESOLVER
from berth.agent.runtimes.common.forbidden import ForbiddenHosts
from berth.agent.runtimes.gvisor.network import outbound
from berth.agent.runtimes.gvisor.network.answers import Answer, Answers, NamedAddresses
from berth.agent.runtimes.gvisor.network.namespace import Network
from berth.agent.runtimes.gvisor.network.relay import Relay
from berth.model.backoff import delays
from berth.model.destinations import Destinations
from berth.model.spec.tasks import Outbound
from berth.system.cancellation import TaskSet

_ANSWERS = "answers.json"
"""In the sandbox's folder, and in its snapshots."""
_FIRST_TIME = 'printf %s "$1" | ip -batch - && exec nft --file outlet.nft'
_RETRY_S = 0.5
_MAX_RETRY_S = 30

logger = logging.getLogger(__name__)


class _Filter(NamedTuple):
    """All that decides its rules."""

    rule: Outbound
    forbidden: frozenset[str]
    named: NamedAddresses


class Egress:
    def __init__(self, folder: Path, network: Network, forbidden: ForbiddenHosts, join: Sequence[Path]) -> None:
        self._folder, self._network, self._number, self._forbidden = folder, network, network.number, forbidden
        self.gateway: Gateway | None = None
        """If it is to call by name. It is opened with the rest."""
        self.relay = Relay(folder, network, join)
        self._rule, self.allowed, self.answers = Outbound(), Destinations(Outbound()), Answers()
        self._is_needed = False
        """Something has been allowed. Until then there is nothing to do."""
        self._inhabitant: Process | None = None
        """A process in its namespace, from when there is one until it is stopped."""
        self._namespace: int | None = None
        self._has_tap = self._has_resolver = self._has_upkeep = False
        self._enforced: _Filter | None = None
        self._filtering, self._relaying = asyncio.Lock(), asyncio.Lock()
        self._opening: asyncio.Task[None] | None = None
        self._upkeep = TaskSet(logger)

    def want(self, rule: Outbound) -> None:
        """It takes effect at `open` or `enforce`."""
        if rule != self._rule:
            self._rule, self.allowed = rule, Destinations(rule)
            self._is_needed |= bool(rule.allow)

    # Starting and stopping.

    def prepare(self, inhabitant: Callable[[], Awaitable[Process]]) -> None:
        """Begin what `open` will wait for, in a sandbox that runs nothing yet."""

        async def prepare() -> None:
            with suppress(HostError, OSError):  # `open` tries again, and has somebody to tell.
                first = await inhabitant()
                self._inhabitant = self._inhabitant or first
                await self.enforce()

        if self._is_needed:
            self._upkeep.start(prepare())

    def open(self, sentry: Process | None, then: Callable[[], None]) -> None:
        """Call `then` once the task may run, since its first step may be a connection. `opened` must follow."""

        async def open_first() -> None:
            if not sentry:
                raise HostError("Could not open the sandbox's outbound network: it died before it was started.")
            await self.enforce()
            then()

        self._inhabitant = sentry
        self._open_gateway()
        if self._is_needed:
            self._opening = asyncio.create_task(open_first())
        else:
            then()

    async def opened(self) -> None:
        if self._opening:
            await self._opening

    def adopt(self, sentry: Process | None) -> None:
        self._inhabitant, self._has_tap = sentry, self.relay.adopt()
        self._is_needed |= self._has_tap
        if sentry and (self._is_needed or self.gateway):
            self.read_answers(self._folder)
        if sentry and self.gateway:
            self.gateway.was_used = True
            with suppress(HostError):  # It has died, which its agent is about to notice.
                self._open_gateway()
        if sentry and self._is_needed:
            self._maintain()

    def stop(self) -> None:
        """It holds the namespace, and so the link, of a sandbox that may be dead."""
        if self._opening:
            self._opening.cancel()
        self._upkeep.cancel()
        self.relay.kill()
        self._leave_namespace()

    async def stopped(self) -> None:
        """After `stop`, once the cgroup is thawed."""
        await asyncio.gather(*filter(None, [self._opening]), *self._upkeep, return_exceptions=True)
        await self.relay.ended()
        if self.gateway:
            await self.gateway.closed()
            if self.gateway.was_used:  # A socket that is still closing would hold the namespace, and so the link.
                await run("ip", "link", "delete", self._network.link)

    async def close(self) -> None:
        """Leave the filter and the relay to the next agent."""
        self._leave_namespace()
        if self.gateway:
            await self.gateway.closed()
        await self._upkeep.close()
        self.relay.close()

    # What names have resolved to.

    def read_answers(self, folder: Path) -> None:
        """A snapshot's program may go on using them."""
        self.answers = Answers(read_record(folder / _ANSWERS, list[Answer]) or (), monotonic())
        if self.gateway:
            self.gateway.read_addresses(folder)

    def write_answers(self, folder: Path) -> None:
        if record := self.answers.record:
            write_record(folder / _ANSWERS, record)
        if self.gateway:
            self.gateway.write_addresses(folder)

    # Enforcing.

    async def enforce(self) -> None:
        """Returns when the rule that is wanted holds, unless the sandbox has yet to be opened, or has been stopped."""
        await self.apply_filter()
        if self._rule.allow:
            await self._ensure_relay()
        if self._has_tap and self._inhabitant:
            self._maintain()

    async def _ensure_relay(self) -> None:
        """In a frozen sandbox that has none, it waits for the thaw."""
        async with self._relaying:
            if not self.relay.is_up:
                await self.relay.ended()
                await self.apply_filter()  # The last relay may have been killed meanwhile, for want of one.
                if self._has_tap and self._inhabitant:
                    await self.relay.start(self._held_namespace())

    async def apply_filter(self) -> bool:
        """The part of `enforce` that closes things, and works on a frozen sandbox. False if nothing had changed."""
        async with self._filtering:
            if not (self._inhabitant and (self._rule.allow or self._has_tap)):
                return False
            try:
                forbidden = await self._forbidden.addresses()
                wanted = _Filter(self._rule, forbidden, self.answers.open_under(self.allowed))
                if is_new := wanted != self._enforced:
                    await self._replace_filter(wanted, self.allowed)
                return is_new
            except (HostError, OSError):
                self.relay.kill()
                raise

    async def _replace_filter(self, wanted: _Filter, allowed: Destinations) -> None:
        before, self._enforced = self._enforced, None
        if not self._has_tap and (obstacle := outbound.obstacle()):
            raise HostError(f"This node cannot give a sandbox a network. {' '.join(obstacle)}")
        if allowed.goes_by_name and not (self._has_resolver or self._network.has_gateway):
            self._start_resolver()
        self.write_answers(self._folder)
        rules = outbound.sandbox_rules(self._network, allowed, wanted.forbidden, wanted.named)
        (self._folder / "outlet.nft").write_text(rules if self._has_tap else outbound.HOOK_TAP + rules)
        command = (
            ("nft", "--file", "outlet.nft") if self._has_tap else ("sh", "-c", _FIRST_TIME, "sh", outbound.ADD_TAP)
        )
        enter = ("nsenter", "--net=/proc/self/fd/3")  # From outside the cgroup, which may be frozen.
        outcome = await run(*enter, *command, folder=self._folder, lend=self._held_namespace())
        outcome.require("Could not set the sandbox's outbound rules:")
        self._has_tap, self._enforced = True, wanted
        if not before or (before.rule, before.forbidden) != (wanted.rule, wanted.forbidden):
            named = wanted.named.current | wanted.named.retired
            self.relay.reset_connections(
                lambda host: host in wanted.forbidden or not (host in named or allowed.allows(IPv4Address(host)))
            )

    def _open_gateway(self) -> None:
        if self.gateway and self._inhabitant:
            self.gateway.open(self._held_namespace(), self._serve_queries)

    async def _serve_queries(self, udp: socket.socket, tcp: socket.socket) -> None:
        from berth.agent.runtimes.gvisor.network.resolver import SandboxResolver  # Not every node needs its library.

        await SandboxResolver(self, self.gateway).serve(udp, tcp)

    def _start_resolver(self) -> None:
        with ExitStack() as stack:
            with in_network(self._held_namespace()):
                udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK))
                tcp = stack.enter_context(socket.create_server((RESOLVER, DNS_PORT)))
            udp.bind((RESOLVER, DNS_PORT))
            tcp.setblocking(False)
            sockets = stack.pop_all()
        self._upkeep.start(self._serve_queries(udp, tcp)).add_done_callback(lambda _: sockets.close())
        self._has_resolver = True

    def _held_namespace(self) -> int:
        if self._namespace is None and (inhabitant := self._inhabitant):
            with suppress(FileNotFoundError, ProcessLookupError):
                self._namespace = os.open(f"/proc/{inhabitant.pid}/ns/net", os.O_RDONLY)
            if not inhabitant.alive:  # Its pid may have been reused.
                self._leave_namespace()
        if self._namespace is None:
            raise HostError("Could not open the sandbox's outbound network: it has died.")
        return self._namespace

    def _leave_namespace(self) -> None:
        if self.gateway:
            self.gateway.close()
        if self._namespace is not None:
            os.close(self._namespace)
        self._namespace = self._inhabitant = None

    # Upkeep.

    def _maintain(self) -> None:
        if not self._has_upkeep:
            self._has_upkeep = True
            self._upkeep.start(self._keep_filter())
            self._upkeep.start(self._keep_relay())

    async def _keep_filter(self) -> None:
        pauses = delays(_RETRY_S, _MAX_RETRY_S)
        while self._inhabitant:
            try:
                await self.apply_filter()
                pauses = delays(_RETRY_S, _MAX_RETRY_S)
                known = self._enforced.forbidden if self._enforced else await self._forbidden.addresses()
                await self._forbidden.wait_for_change(known)
            except (HostError, OSError) as error:
                logger.warning("Sandbox %s is cut off until its rules can be set. %s", self._number, error)
                await asyncio.sleep(next(pauses))

    async def _keep_relay(self) -> None:
        pauses = delays(_RETRY_S, _MAX_RETRY_S)
        while True:
            await self.relay.ended()
            await asyncio.sleep(next(pauses))
            try:
                await self.enforce()
                if self.relay.is_up:
                    pauses = delays(_RETRY_S, _MAX_RETRY_S)
            except (HostError, OSError) as error:
                logger.warning("Sandbox %s is cut off until its relay starts. %s", self._number, error)
