"""What a standby answers by itself: its health and its metrics. A connection's first line tells if it is for those."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

from aiohttp import web

from berth.model.api.access import Role
from berth.model.errors import Unavailable
from berth.model.link.metrics import Histogram
from berth.model.timeouts import stretched
from berth.net import health
from berth.server.api.routes.metrics import METRICS_PATH
from berth.server.api.table import errors_as_json
from berth.server.auth.tokens import Tokens
from berth.server.ha.forwarding import Forwarder
from berth.server.metrics import totals
from berth.server.metrics.page import Page

FIRST_LINE_BYTES = 256
FIRST_LINE_TIMEOUT_S = stretched(10.0)
TOKEN_TIMEOUT_S = stretched(3.0)


def application(folder: Path, lag: Histogram, forwarder: Forwarder, tokens: Callable[[], Tokens]) -> web.Application:
    """`tokens` gives a set that knows none yet. Only the leader hears of a revocation, so none may be remembered."""

    async def checks() -> dict[str, bool]:
        return {"leader": await forwarder.leader_answers(), "disk": health.has_free_space(folder)}

    async def metrics(request: web.Request) -> web.Response:
        known, authorization = tokens(), request.headers.get("Authorization", "")
        try:
            await asyncio.wait_for(known.look_up(authorization), TOKEN_TIMEOUT_S)
        except TimeoutError:
            raise Unavailable("The database does not answer, so the token cannot be checked.") from None
        grant = known.check(authorization)
        grant.require(Role.VIEWER)
        grant.require_namespace(None)
        totals.of_server(page := Page(), folder, lag, await checks(), leads=False)
        return await page.response()

    own = web.Application(middlewares=[_one_request, errors_as_json])
    health.mount(own, checks)
    own.router.add_get(METRICS_PATH, metrics)
    return own


@web.middleware
async def _one_request(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    """The next might be for the leader, or come when this server leads."""
    reply = await handler(request)
    reply.force_close()
    return reply


class Usher(asyncio.Protocol):
    """Reads as far as a connection's first path, and hands it, with those bytes, to the protocol that `choose` gives.

    `choose` is told whether the request is one that every server answers by itself.
    """

    def __init__(self, choose: Callable[[bool], asyncio.BaseProtocol]) -> None:
        self._choose = choose
        self._read = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._patience = asyncio.get_running_loop().call_later(FIRST_LINE_TIMEOUT_S, self._hand_over)

    def data_received(self, data: bytes) -> None:
        self._read += data
        if b"\n" in self._read or len(self._read) >= FIRST_LINE_BYTES:
            self._hand_over()

    def connection_lost(self, exc: Exception | None) -> None:
        self._patience.cancel()

    def _hand_over(self) -> None:
        self._patience.cancel()
        target = self._read[:FIRST_LINE_BYTES].decode("latin-1").partition(" ")[2].partition(" ")[0]
        path = target.partition("?")[0]
        protocol = self._choose(path == METRICS_PATH or health.is_probe(path))
        assert isinstance(protocol, asyncio.Protocol)
        self._transport.set_protocol(protocol)
        protocol.connection_made(self._transport)
        if self._read:
            protocol.data_received(self._read)
