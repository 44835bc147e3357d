"""Asking a task whether it is ready, and whether it is alive."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import closing, suppress
from urllib.parse import quote

from msgspec import Struct

from berth.agent.host import HostError
from berth.model.attempts import Address, Launch
from berth.model.quantities import seconds
from berth.model.spec.tasks import Probe
from berth.model.timeouts import stretched
from berth.system.clock import uptime

# With no probe, a task is ready when its port opens or, since it need not listen at all, when it has lived this long.
ACTOR_GRACE_S = 5.0
SERVICE_GRACE_S = 1.0
MAX_PAUSE_S = 0.25


class Target(Struct, frozen=True):
    launch: Launch
    address: Address
    run: Callable[[Sequence[str]], Awaitable[bool]]
    """Whether a command succeeds beside the task."""

    async def await_ready(self) -> None:
        """The machine's start deadline bounds this."""
        began, probe = uptime(), self.launch.task.ready
        if self.launch.task.passive:
            return  # Its start has waited for its guest, and nothing else need listen.
        while not await self.passes(probe or Probe(tcp=True)):
            waited_s = uptime() - began
            if probe is None and waited_s > (ACTOR_GRACE_S if self.launch.evictable else SERVICE_GRACE_S):
                return
            # A twentieth of the time so far: quick for a quick program, and cheap for a slow one.
            await asyncio.sleep(min(MAX_PAUSE_S, max(0.002, waited_s / 20)))

    async def health_changes(self, probe: Probe, healthy: bool) -> AsyncIterator[bool]:
        """It takes several failures in a row to become unhealthy, and one pass to become healthy."""
        failures = 0 if healthy else probe.failures
        while True:
            await asyncio.sleep(seconds(probe.every))
            failures = 0 if await self.passes(probe) else failures + 1
            if healthy != (failures < probe.failures):
                yield (healthy := not healthy)

    async def passes(self, probe: Probe) -> bool:
        with suppress(OSError, ValueError, HostError):  # A timeout is an OSError too.
            async with asyncio.timeout(stretched(seconds(probe.timeout))):
                if probe.exec:
                    return await self.run(probe.exec)
                reader, writer = await asyncio.open_connection(self.address.host, self.address.port)
                with closing(writer):
                    return probe.http is None or await _http_ok(probe.http, reader, writer)
        return False


class ActorProbe:
    """Asks whether an actor that was ready still is.

    The kernel completes a connection even for a program that is hung. So, short of a `ready` probe that asks the
    program something, this opens one and ends it at once. A server that runs accepts it and hangs up, and its request
    handlers never know. Until it does, that one connection is waited on: more would fill a busy server's backlog.
    """

    def __init__(self, target: Target) -> None:
        self._target, self._launch, self._address = target, target.launch, target.address
        self._connection: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def passes(self) -> bool:
        probe = self._launch.task.ready
        if probe and not probe.tcp:
            return await self._target.passes(probe)
        try:
            async with asyncio.timeout(stretched(seconds(self._launch.actor_probe.timeout))):
                if self._connection is None:
                    self._connection = await asyncio.open_connection(self._address.host, self._address.port)
                    self._connection[1].write_eof()
                await self._connection[0].read(1)
        except TimeoutError:
            return False
        except OSError:
            if self._connection is None:
                return probe is None  # It need not listen at all, and its callers are told that it does not.
        self.close()
        return True

    def close(self) -> None:
        if self._connection:
            self._connection[1].transport.abort()
            self._connection = None


async def fetch(address: Address, path: str, max_bytes: int) -> bytes | None:
    """The beginning of the body of a good answer. It asks in HTTP/1.0, so that the body comes plain."""
    reader, writer = await asyncio.open_connection(address.host, address.port)
    with closing(writer):
        if not await _ask(path, "1.0", reader, writer):
            return None
        length = max_bytes
        while header := (await reader.readline()).strip():
            if header.lower().startswith(b"content-length:"):
                length = min(length, int(header.partition(b":")[2]))
        try:
            return await reader.readexactly(length)
        except asyncio.IncompleteReadError as ended:
            return ended.partial


async def _http_ok(path: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
    healthy = await _ask(path, "1.1", reader, writer)
    # Hanging up on an unread reply would fill the task's log with broken pipes.
    with suppress(TimeoutError):
        async with asyncio.timeout(0.1):
            while await reader.read(65536):
                pass
    return healthy


async def _ask(path: str, version: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
    target = quote(path, safe="/?&=%:@+,;")
    writer.write(f"GET {target} HTTP/{version}\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode())
    status = (await reader.readline()).split()[1:2]
    return bool(status) and 200 <= int(status[0]) < 400
