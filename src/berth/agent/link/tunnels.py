"""The node's end of the tunnels from the API to actors' guests. `berth.model.link.calls.OpenTunnel` has the protocol.

A tunnel gets its connection from this node's router, so it wakes, waits and travels as a request does.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from weakref import WeakValueDictionary

import aiohttp
import msgspec

from berth.model.errors import Unavailable
from berth.model.link import calls
from berth.model.link.calls import Ended, Granted, KeepAlive, OpenTunnel, Refused, TunnelMessage, TunnelOpened
from berth.router.downstream.guest import GuestConnection
from berth.router.errors import HttpError
from berth.router.routing.table import RouteTable
from berth.system.cancellation import TaskSet, race

log = logging.getLogger(__name__)

MAX_KEEP_AWAKE_BYTES = 2**20
"""Of the answer that nobody is waiting for."""

_SUCCESS = b"HTTP/1.1 200"


class Tunnels:
    def __init__(self, table: RouteTable, dial: Callable[[str], Awaitable[aiohttp.ClientWebSocketResponse]]) -> None:
        self._table, self._dial = table, dial
        self._tasks = TaskSet(log)
        self._by_host: Counter[str] = Counter()
        self._keep_awakes: WeakValueDictionary[tuple[str, bytes], asyncio.Task[None]] = WeakValueDictionary()

    async def open(self, order: OpenTunnel) -> TunnelOpened:
        """The tunnel outlives this call, and the link that brought it."""
        if len(self._tasks) >= calls.MAX_TUNNELS:
            return TunnelOpened(f"it already has {calls.MAX_TUNNELS} open")
        if self._by_host[order.host] >= calls.MAX_TUNNELS_PER_ACTOR:
            return TunnelOpened(f"that actor already has {calls.MAX_TUNNELS_PER_ACTOR} open")
        dialled: asyncio.Future[TunnelOpened] = asyncio.Future()

        def forget(_: object) -> None:
            self._by_host[order.host] -= 1
            if not self._by_host[order.host]:
                del self._by_host[order.host]
            if not dialled.done():
                dialled.set_result(TunnelOpened("it is stopping"))

        self._by_host[order.host] += 1
        self._tasks.start(self._serve(order, dialled)).add_done_callback(forget)
        return await asyncio.shield(dialled)

    async def close(self) -> None:
        await self._tasks.close()

    async def _serve(self, order: OpenTunnel, dialled: asyncio.Future[TunnelOpened]) -> None:
        async with asyncio.TaskGroup() as keep_awakes:

            def succeeded() -> None:
                # Entered at once, so that the actor is not idle between the two.
                entered = ExitStack()
                held = entered.enter_context(GuestConnection(self._table, order.host))
                keep_awake = keep_awakes.create_task(_keep_awake(held, order))
                keep_awake.add_done_callback(lambda _: entered.close())
                if superseded := self._keep_awakes.get((order.host, order.keep_awake)):
                    superseded.cancel()  # It has outlived a checkpoint that failed.
                self._keep_awakes[order.host, order.keep_awake] = keep_awake

            # The actor is woken, and its guest is called, while the server is being dialled.
            with GuestConnection(self._table, order.host) as guest:
                try:
                    server = await self._dial(order.ticket)
                except Unavailable as error:
                    dialled.set_result(TunnelOpened(error.message))
                    return
                dialled.set_result(TunnelOpened())
                await _Relay(server, guest, succeeded if order.keep_awake else None).run()


class _Relay:
    def __init__(
        self, server: aiohttp.ClientWebSocketResponse, guest: GuestConnection, on_success: Callable[[], None] | None
    ) -> None:
        self._server, self._guest, self._on_success = server, guest, on_success

    async def run(self) -> None:
        """Until the server hangs up. Were this end first, input that it had not read could destroy its output."""
        try:
            await race(self._upload(), self._download(), self._send_beats())
        finally:
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._server.close()

    async def _upload(self) -> None:
        async for message in self._server:
            if message.type is not aiohttp.WSMsgType.BINARY:
                return
            await self._guest.write(message.data)

    async def _download(self) -> None:
        try:
            await self._send_control(Granted(await self._guest.granted()))
            start = b""
            while data := await self._guest.read():
                if self._on_success and len(start) < len(_SUCCESS):
                    start = (start + data)[: len(_SUCCESS)]
                    if start == _SUCCESS:
                        self._on_success()
                await self._server.send_bytes(data)
            await self._send_control(Ended())
        except HttpError as error:
            await self._send_control(Refused(error.status, error.reason, error.message))
        await asyncio.Future()

    async def _send_beats(self) -> None:
        while True:
            await asyncio.sleep(calls.TUNNEL_BEAT_S)
            await self._send_control(KeepAlive())

    async def _send_control(self, word: TunnelMessage) -> None:
        await self._server.send_str(msgspec.json.encode(word).decode())


async def _keep_awake(guest: GuestConnection, order: OpenTunnel) -> None:
    """Until the guest has answered, or the actor is stopped. It is not begun again, which would undo a suspend."""
    with suppress(HttpError):
        await guest.granted()
        await guest.write(order.keep_awake)
        received = 0
        while received < MAX_KEEP_AWAKE_BYTES and (data := await guest.read()):
            received += len(data)
