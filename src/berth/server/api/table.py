"""The table of routes. From each handler's signature come its parsing, its access check and its OpenAPI entry."""

import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_type_hints

import msgspec
from aiohttp import HttpVersion11, web

from berth.model.api.access import Role
from berth.model.errors import BerthError, Invalid, NotFound
from berth.model.link.metrics import Histogram
from berth.model.names import DEFAULT_NAMESPACE, Key, Kind, check_name
from berth.net.sockets import reset
from berth.server.auth.actor_tokens import ActorTokens
from berth.server.auth.authority import Authority
from berth.server.auth.grants import Grant
from berth.server.auth.sealing import Sealer
from berth.server.auth.tokens import Tokens
from berth.server.control import Control
from berth.server.nodes.snapshot_store import Vault
from berth.server.nodes.tunnels import Tunnels

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 * 2**20
KEEP_ALIVE_S = 15.0
ALL_NAMESPACES = "*"
JSON, JSON_LINES, BYTES = "application/json", "application/x-ndjson", "application/octet-stream"

Seconds = Annotated[float, msgspec.Meta(ge=0, le=10 * 365 * 86400)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


@dataclass(kw_only=True)
class Services:
    """What the routes work with."""

    control: Control
    tokens: Tokens
    actor_tokens: ActorTokens
    sealer: Sealer
    authority: Authority
    vault: Vault
    tunnels: Tunnels
    address: str
    local_address: str
    """Where this machine reaches the API, which others may do at `address` only."""
    disks: tuple[Path, ...]
    """The data folder, and the folder of a SQLite file."""
    loop_lag: Histogram
    own_node: str | None = None
    """Under `berth up`, the node without which this server cannot take work."""
    standbys: Callable[[], list[str] | None] = lambda: None
    """The other servers' addresses. None on a database that only one can use."""


class Query(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """A route's query string."""

    namespace: str = DEFAULT_NAMESPACE

    @property
    def scope(self) -> str | None:
        """The namespace, or None for all."""
        return None if self.namespace == ALL_NAMESPACES else check_name(self.namespace).lower()


@dataclass
class Request:
    http: web.Request
    grant: Grant
    services: Services

    @property
    def control(self) -> Control:
        return self.services.control

    @property
    def kind(self) -> Kind:
        try:
            return Kind.parse(self.http.match_info["kind"])
        except Invalid as error:
            raise NotFound(error.message) from None

    def key(self, query: Query, kind: Kind | None = None) -> Key:
        """The object that the path names, if the token may see it."""
        kind, name = kind or self.kind, self.http.match_info["name"]
        key = Key.of(kind, name if kind is Kind.WORKER else check_name(name), check_name(query.namespace))
        self.grant.require_read(key.kind, key.namespace)
        return key


@dataclass
class Stream:
    """A reply that is sent as it is made. An error before its first chunk is still an ordinary error reply."""

    chunks: AsyncGenerator[bytes, None]
    content_type: str = JSON_LINES


Handler = Callable[..., Awaitable[Any]]
H = TypeVar("H", bound=Handler)


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    role: Role
    handler: Handler
    query: type[Query] | None
    body: Any
    reply: Any
    nodes_only: bool
    takes: str | None
    sends: str

    async def serve(self, services: Services, http: web.Request) -> web.StreamResponse:
        check = partial(services.tokens.check, http.headers.get("Authorization", ""))
        grant = check()
        grant.require(self.role)
        if self.nodes_only:
            grant.require_node()
        with services.tokens.in_use(grant, lambda: _cut(http)):
            reply = await self.handler(Request(http, grant, services), **await self._arguments(http))
            if isinstance(reply, Stream):
                return await _send_stream(http, reply, check)
        return reply if isinstance(reply, web.StreamResponse) else json_response(reply)

    async def _arguments(self, http: web.Request) -> dict[str, Any]:
        arguments = {}
        try:
            if self.query:
                arguments["query"] = msgspec.convert(dict(http.query), self.query, strict=False)
            if self.body:
                # An untyped `1.10` stays as it was written, as it does in a file.
                arguments["body"] = msgspec.json.Decoder(self.body, float_hook=str).decode(await http.read())
        except (msgspec.DecodeError, UnicodeError) as error:
            raise Invalid(f"The request cannot be read: {error}.") from None
        except RecursionError:
            raise Invalid("The request is nested too deeply.") from None
        except web.HTTPRequestEntityTooLarge:
            raise Invalid(f"The request is larger than {MAX_BODY_BYTES >> 20} MiB. Send it in parts.") from None
        return arguments


ROUTES: list[Route] = []


def route(
    method: str,
    path: str,
    role: Role = Role.VIEWER,
    *,
    before_joining: bool = False,
    takes: str | None = None,
    sends: str = JSON_LINES,
) -> Callable[[H], H]:
    """A route for agents takes only a node's own credential, unless it is open to them `before_joining`.

    `takes` and `sends` are the content types of a body and of a reply that the signature does not describe.
    """
    nodes_only = role is Role.AGENT and not before_joining

    def register(handler: H) -> H:
        hints = get_type_hints(handler, include_extras=True)
        types = hints.get("query"), hints.get("body"), hints["return"]
        ROUTES.append(Route(method, path, role, handler, *types, nodes_only, takes, sends))
        return handler

    return register


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


def json_line(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"


async def _send_stream(http: web.Request, stream: Stream, check: Callable[[], Grant]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": stream.content_type})
    async with aclosing(stream.chunks) as chunks:
        first = await anext(chunks, b"")
        try:
            await response.prepare(http)
            await response.write(first)
            async for chunk in chunks:
                check()  # A task's token ends with its attempt, and nothing announces that.
                await response.write(chunk)
        except (BerthError, ConnectionError):
            # Too late for an error reply. An unfinished body tells the client that it has not had everything.
            if http.transport and http.version < HttpVersion11:
                reset(http.transport)  # With no chunks, a plain close is how a whole body ends.
            elif http.transport:
                http.transport.close()
    return response


def _cut(http: web.Request) -> None:
    """Losing its connection cancels a handler."""
    if http.transport:
        http.transport.abort()


class Failure(msgspec.Struct, omit_defaults=True):
    code: str
    message: str
    document: int | None = None
    path: tuple[str | int, ...] = ()


class ErrorReply(msgspec.Struct):
    error: Failure


@web.middleware
async def errors_as_json(request: web.Request, handler: Callable[[web.Request], Awaitable[Any]]) -> Any:
    try:
        return await handler(request)
    except Invalid as error:
        status, failure = error.http_status, Failure(error.code, error.message, error.document, error.path)
    except BerthError as error:
        status, failure = error.http_status, Failure(error.code, error.message)
    except web.HTTPException as error:
        code = NotFound.code if error.status == NotFound.http_status else Invalid.code
        status, failure = error.status, Failure(code, f"{error.reason}. /v1/openapi.json lists the routes.")
    except Exception as error:
        caller_left = isinstance(error, ConnectionError) and (not request.transport or request.transport.is_closing())
        if not caller_left:
            log.exception("%s %r failed", request.method, request.path)
        status, failure = 500, Failure(BerthError.code, f"The server met an internal error: {error!r}")
    failure.message = failure.message.encode(errors="replace").decode()
    return json_response(ErrorReply(failure), status)
