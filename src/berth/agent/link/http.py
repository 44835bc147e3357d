"""The agent's HTTP to a server. No token leaves before the server has matched that token's pin."""

import os
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import aiohttp
import msgspec

from berth.model.errors import ERRORS_BY_CODE, BerthError, Unavailable
from berth.model.link.messages import MAX_FRAME_BYTES, PROTOCOL
from berth.model.timeouts import stretched
from berth.model.version import VERSION
from berth.net import trust
from berth.net.addresses import ServerAddress

T = TypeVar("T")

CONNECT_TIMEOUT_S = stretched(5.0)
SILENCE_TIMEOUT_S = stretched(120.0)

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S, sock_read=SILENCE_TIMEOUT_S)
_VERSIONS = {"protocol": str(PROTOCOL), "version": VERSION}
_MAX_ERROR_BYTES = 64 * 1024


class ServerClient:
    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None
        self._trusted: dict[str, ssl.SSLContext] = {}

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    @asynccontextmanager
    async def request(
        self, server: ServerAddress, token: str, method: str, path: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        options.setdefault("timeout", _TIMEOUT)
        server = server._replace(tls=trust.needs_tls(server))
        options |= await self._access(server, token, options.get("headers") or {})
        if self._http.closed:  # Other work may outlast the link, as when the node is deleted.
            raise Unavailable("The link to the server has ended.")
        async with self._http.request(method, server.url + path, allow_redirects=False, **options) as response:
            yield response

    async def post(self, server: ServerAddress, token: str, path: str, body: msgspec.Struct, reply: type[T]) -> T:
        async with self.request(server, token, "POST", path, params=_VERSIONS, data=msgspec.json.encode(body)) as got:
            if got.status != 200:
                raise await _error_in(got)
            return msgspec.json.decode(await got.read(), type=reply)

    async def leads_to_leader(self, server: ServerAddress, token: str) -> bool:
        """The query tells a standby that it is a node that has reached it."""
        async with self.request(server, token, "GET", trust.AUTHORITY_PATH, params=_VERSIONS) as got:
            return got.status == 200

    async def open_socket(self, server: ServerAddress, token: str, path: str) -> aiohttp.ClientWebSocketResponse:
        closing = aiohttp.ClientWSTimeout(ws_close=1)
        server = server._replace(tls=trust.needs_tls(server))
        access = await self._access(server, token, {})
        try:
            socket: aiohttp.ClientWebSocketResponse = await self._http.ws_connect(
                server.url + path, params=_VERSIONS, max_msg_size=MAX_FRAME_BYTES, timeout=closing, **access
            )
        except aiohttp.WSServerHandshakeError as error:
            # A failed handshake drops the reply's body, which has the reason.
            async with self.request(server, token, "GET", path, params=_VERSIONS) as got:
                raise (await _error_in(got) if got.status == error.status else error) from None
        return socket

    @property
    def _http(self) -> aiohttp.ClientSession:
        # Each tunnel holds a connection, and those have bounds of their own.
        self._session = self._session or aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        return self._session

    async def _access(self, server: ServerAddress, token: str, headers: dict[str, str]) -> dict[str, Any]:
        access = {"headers": {**headers, "Authorization": f"Bearer {token}"}}
        if not server.tls:
            return access
        if (pin := trust.require_pin(token)) not in self._trusted:
            url, unverified = server.url + trust.AUTHORITY_PATH, trust.unverified_context()
            async with self._http.get(url, params=_VERSIONS, ssl=unverified, allow_redirects=False) as got:
                if got.status != 200:
                    raise Unavailable(f"HTTP status {got.status}")
                offered = await _read_at_most(got, trust.MAX_AUTHORITY_BYTES)
            self._trusted[pin] = trust.pinned_context(offered, pin, str(server))
        return access | {"ssl": self._trusted[pin], "server_hostname": trust.SERVER_NAME}


def describe_error(error: Exception) -> str:
    """aiohttp's own words for a failed connection include the `repr` of its TLS context."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return str(error.certificate_error)
    if isinstance(error, aiohttp.ClientConnectorError):
        cause = error.os_error
        if cause.errno and cause.errno > 0 and not isinstance(cause, ssl.SSLError):
            return os.strerror(cause.errno)
        return cause.strerror or str(cause) or type(cause).__name__
    return str(error) or type(error).__name__


async def _read_at_most(response: aiohttp.ClientResponse, limit: int) -> bytes:
    data = b""
    while len(data) < limit and (chunk := await response.content.read(limit - len(data))):
        data += chunk
    return data


async def _error_in(response: aiohttp.ClientResponse) -> BerthError:
    """The error that Berth's server sent. Whatever else may have answered, a proxy for one, decides nothing."""
    try:
        error = msgspec.json.decode(await _read_at_most(response, _MAX_ERROR_BYTES))["error"]
        if response.status < 500:
            return ERRORS_BY_CODE[error["code"]](error["message"])
        return Unavailable(error["message"])
    except (msgspec.DecodeError, LookupError, TypeError):
        return Unavailable(f"HTTP status {response.status}")
