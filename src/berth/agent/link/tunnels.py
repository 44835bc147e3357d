"""The node's end of the tunnels from the API to actors' guests. `berth.model.link.calls.OpenTunnel` has the protocol.

Each call gets its connection from this node's router, so it wakes, waits and travels as a request does. Between calls
a tunnel holds nothing of any actor's.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from weakref import WeakValueDictionary

import aiohttp
import msgspec

from berth.model.errors import Unavailable
from berth.model.link import calls
from berth.model.link.calls import (
    Ended,
    Enter,
    Granted,
    KeepAlive,
    OpenTunnel,
    Refused,
    Release,
    Released,
    TunnelMessage,
    TunnelOpened,
)
from berth.net.shares import Shares, namespace_of
from berth.router.downstream.guest import GuestConnection
from berth.router.errors import HttpError
from berth.router.routing.table import RouteTable
from berth.system.cancellation import TaskSet, race
from berth.system.clock import uptime

log = logging.getLogger(__name__)

MAX_KEEP_AWAKE_BYTES = 2**20
"""Of the answer that nobody is waiting for."""

_SUCCESS = b"HTTP/1.1 200"
_decode = msgspec.json.Decoder(Enter | Release).decode


class Tunnels:
    def __init__(self, table: RouteTable, dial: Callable[[str], Awaitable[aiohttp.ClientWebSocketResponse]]) -> None:
        self._dial, self._guests = dial, _Guests(table)
        self._tasks = TaskSet(log)

    async def open(self, order: OpenTunnel) -> TunnelOpened:
        """The tunnel outlives this call, and the link that brought it."""
        dialled: asyncio.Future[TunnelOpened] = asyncio.Future()

        def ended(_: object) -> None:
            if not dialled.done():
                dialled.set_result(TunnelOpened("it is stopping"))

        self._tasks.start(self._serve(order, dialled)).add_done_callback(ended)
        return await asyncio.shield(dialled)

    async def close(self) -> None:
        await self._tasks.close()
        await self._guests.close()

    async def _serve(self, order: OpenTunnel, dialled: asyncio.Future[TunnelOpened]) -> None:
        if refusal := self._guests.refusal(order.host):
            dialled.set_result(TunnelOpened(refusal))
            return
        # The actor is woken, and its guest is called, while the server is being dialled.
        call = _Call(self._guests, Enter(order.host, order.keep_awake))
        try:
            server = await self._dial(order.ticket)
            dialled.set_result(TunnelOpened())
            await _Tunnel(server, self._guests).run(call)
        except Unavailable as error:
            dialled.set_result(TunnelOpened(error.message))
        finally:
            call.end()


class _Guests:
    """The connections to guests that are in use: those of calls, and those that keep an actor awake."""

    def __init__(self, table: RouteTable) -> None:
        self._table = table
        self._shares = Shares()
        self._by_host: Counter[str] = Counter()
        self._tasks = TaskSet(log)
        self._keep_awakes: WeakValueDictionary[Enter, asyncio.Task[None]] = WeakValueDictionary()

    def refusal(self, host: str) -> str | None:
        if not self._shares.has_room(namespace := namespace_of(host), calls.MAX_TUNNELS):
            return f"its namespace already has {self._shares.held_by(namespace):,} open there, which is its share"
        if self._by_host[host] >= calls.MAX_TUNNELS_PER_ACTOR:
            return f"that actor already has {calls.MAX_TUNNELS_PER_ACTOR} open"
        return None

    @contextmanager
    def connect(self, host: str) -> Iterator[GuestConnection]:
        self._by_host[host] += 1
        try:
            with self._shares.holding(namespace_of(host)), GuestConnection(self._table, host) as guest:
                yield guest
        finally:
            self._by_host[host] -= 1
            if not self._by_host[host]:
                del self._by_host[host]

    def keep_awake(self, order: Enter) -> None:
        # Entered at once, so that the actor is not idle between the call and this.
        entered = ExitStack()
        task = self._tasks.start(_keep_awake(entered.enter_context(self.connect(order.host)), order.keep_awake))
        task.add_done_callback(lambda _: entered.close())
        if superseded := self._keep_awakes.get(order):
            superseded.cancel()  # It has outlived a checkpoint that failed.
        self._keep_awakes[order] = task

    async def close(self) -> None:
        await self._tasks.close()


class _Call:
    """One request to a guest, and its response. The actor is in use from now until `end`."""

    def __init__(self, guests: _Guests, order: Enter) -> None:
        self._entered = ExitStack()
        self.guest = self._entered.enter_context(guests.connect(order.host))
        self._on_success = partial(guests.keep_awake, order) if order.keep_awake else None

    def answer_to(self, server: aiohttp.ClientWebSocketResponse) -> None:
        self._entered.callback(asyncio.create_task(self._download(server)).cancel)

    def end(self) -> None:
        self._entered.close()

    async def _download(self, server: aiohttp.ClientWebSocketResponse) -> None:
        with suppress(ConnectionError):  # The tunnel's next read or beat finds that out too.
            try:
                await _tell(server, Granted(await self.guest.granted(), reusable=True))
                start = b""
                while data := await self.guest.read():
                    if self._on_success and len(start) < len(_SUCCESS):
                        start = (start + data)[: len(_SUCCESS)]
                        if start == _SUCCESS:
                            self._on_success()
                    await server.send_bytes(data)
                await _tell(server, Ended())
            except HttpError as error:
                await _tell(server, Refused(error.status, error.reason, error.message))


class _Tunnel:
    def __init__(self, server: aiohttp.ClientWebSocketResponse, guests: _Guests) -> None:
        self._server, self._guests = server, guests
        self._call: _Call | None = None
        self._idle_since = uptime()

    async def run(self, first: _Call) -> None:
        """Until the server hangs up. Were this end first, input that it had not read could destroy its output."""
        self._begin(first)
        try:
            await race(self._obey(), self._send_beats())
        finally:
            self._end_call()
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._server.close()

    def _begin(self, call: _Call) -> None:
        self._call = call
        call.answer_to(self._server)

    def _end_call(self) -> None:
        if call := self._call:
            self._call, self._idle_since = None, uptime()
            call.end()

    async def _obey(self) -> None:
        async for message in self._server:
            match _decode(message.data) if message.type is aiohttp.WSMsgType.TEXT else message.data, self._call:
                case bytes() as data, _Call() as call:
                    await call.guest.write(data)
                case Release() as release, _Call() as call:
                    if release.keep_guest:
                        call.guest.keep()
                    self._end_call()
                    await _tell(self._server, Released())
                case Enter() as order, None:
                    if refusal := self._guests.refusal(order.host):
                        words = f'Its node makes no connection to "{order.host}": {refusal}. Try again shortly.'
                        await _tell(self._server, Refused(Unavailable.http_status, Unavailable.code, words))
                    else:
                        self._begin(_Call(self._guests, order))
                case _:
                    return

    async def _send_beats(self) -> None:
        """Ends when the tunnel is idle for longer than a server would keep it. That one must be out of reach."""
        while self._call or uptime() < self._idle_since + 2 * calls.TUNNEL_IDLE_S:
            await asyncio.sleep(calls.TUNNEL_BEAT_S)
            if self._call:
                await _tell(self._server, KeepAlive())


async def _tell(server: aiohttp.ClientWebSocketResponse, message: TunnelMessage) -> None:
    await server.send_frame(msgspec.json.encode(message), aiohttp.WSMsgType.TEXT)


async def _keep_awake(guest: GuestConnection, request: bytes) -> None:
    """Until the guest has answered, or the actor is stopped. It is not begun again, which would undo a suspend."""
    with suppress(HttpError):
        await guest.granted()
        await guest.write(request)
        received = 0
        while received < MAX_KEEP_AWAKE_BYTES and (data := await guest.read()):
            received += len(data)
