"""The router's way to the server, for the calls that E2B's older clients send to a sandbox's own address."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from functools import cache

from berth.agent.link.credentials import Credentials
from berth.agent.network.api_relay import ApiRelay, Streams
from berth.model.attempts import Address
from berth.net.addresses import LOOPBACK, ServerAddress
from berth.net.trust import SERVER_NAME
from berth.router.routing.sites import INTERPRETER
from berth.router.routing.table import RouteTable


class InterpreterRelay(ApiRelay):
    """The router speaks plain HTTP, so the TLS to the server begins here. It adds no credential."""

    def __init__(self, server: Callable[[], ServerAddress], credentials: Credentials, table: RouteTable) -> None:
        super().__init__(server)
        self._credentials, self._table = credentials, table

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        with closing(await self.listen(LOOPBACK, 0)) as listener:
            address = Address(LOOPBACK, listener.sockets[0].getsockname()[1])
            self._table.open(INTERPRETER, INTERPRETER, address, exclusive=False)
            try:
                yield
            finally:
                await self.close()

    def _has_room(self, namespace: str) -> bool:
        """For all the router's calls, which that shares between namespaces, and for its idle connections."""
        return self._shares.total < self._table.limits.interpreter_calls + self._table.limits.pooled

    async def _connect(self, server: ServerAddress, caller: asyncio.StreamReader) -> Streams:
        if (held := self._credentials.held) is None:
            raise ConnectionRefusedError("This node has not joined.")
        context = _trusting(held.authority)
        return await asyncio.open_connection(server.host, server.port, ssl=context, server_hostname=SERVER_NAME)


@cache
def _trusting(authority: str) -> ssl.SSLContext:
    return ssl.create_default_context(cadata=authority)
