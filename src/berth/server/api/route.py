"""Binds an operation to a route. Its signature gives the parsing of the request and the entry in the OpenAPI document.

After the context and the grant, each positional parameter is filled by its type:

    Key                     `{name}`, the query's `namespace`, and `{kind}` unless the operation is for one kind
    Kind, str               `{kind}`; the last blank of the path
    AsyncIterable[bytes]    the body, as it comes
    web.Request             the request, for a function of this package that stands in for an operation
    any other               the body, as JSON

The keyword-only parameters are the query string. A request is refused in this order: for its token (401), its
share (429), its role (403), its query or body (400), its path (404, 400), and then by the operation.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import KW_ONLY, dataclass
from functools import cache, partial
from inspect import Parameter, signature
from typing import Any
from urllib.parse import parse_qsl

import msgspec
from aiohttp import web

from berth.model.errors import Invalid, NotFound, Unauthorized
from berth.model.link import calls
from berth.model.names import DEFAULT_NAMESPACE, Key, Kind, check_name
from berth.net.sockets import TCP_ESTABLISHED, keep_alive, tcp_state
from berth.server import turns
from berth.server.api import bodies
from berth.server.api.admission import abort, admitted
from berth.server.api.responses import BYTES, json_response, response, send_stream
from berth.server.auth.grants import Grant
from berth.server.auth.tokens import Tokens
from berth.server.operations.actors.files import GuestPath
from berth.server.operations.base import OPERATIONS, AnyOperation, Chunks, Context

MAX_BODY_BYTES = 16 * 2**20

_NOT_JSON = (Key, Kind, str, AsyncIterable[bytes], web.Request)
_PATHS = (GuestPath, GuestPath | None)
_QUERY_NAMES = {"goal": "for", "cursor": "continue", "delay": "in"}


@dataclass
class Route:
    method: str
    path: str
    operation: AnyOperation
    _: KW_ONLY
    via: AnyOperation | None = None
    """Called in the operation's place, where the request or the response has another shape than its signature."""
    reply: Any = None
    """The response's type, by default the one returned. A result of None is sent as `{}`."""
    takes: str | None = None
    sends: str | None = None
    """These two are the content types of a body and of a response that have no schema."""
    probe_client: bool = False
    """For a request that keeps an actor awake, and would for ever if its client vanished."""

    def __post_init__(self) -> None:
        self.access, self._handler = OPERATIONS[self.operation], self.via or self.operation
        self.summary = self._handler.__doc__ or self.operation.__doc__
        declared = signature(self._handler)
        self.reply = self.reply or declared.return_annotation
        _, _, *parameters = declared.parameters.values()
        self._positional = [each.annotation for each in parameters if each.kind is not Parameter.KEYWORD_ONLY]
        self._keywords = {each.name: each for each in parameters if each.kind is Parameter.KEYWORD_ONLY}
        self._paths = [name for name, each in self._keywords.items() if each.annotation in _PATHS]
        own = (each for each in self._keywords.values() if each.name != "namespace")
        self.query = _query_type(self.operation, *own) if self._keywords or Key in self._positional else None
        self.body = next((each for each in self._positional if each not in _NOT_JSON), None)

    async def serve(self, context: Context, http: web.Request) -> web.StreamResponse:
        check = partial(authenticate, context.tokens, http)
        async with admitted(context, grant := check(), http), AsyncExitStack() as stack:
            self.access.check_role(grant)
            if self.probe_client:
                stack.callback(asyncio.create_task(watch_client(http)).cancel)
            holding_body = await stack.enter_async_context(AsyncExitStack())
            query, body = await self._decode(http, grant, lambda: holding_body.enter_async_context(turns.large_body()))
            arguments = [self._argument(each, http, query, body) for each in self._positional]
            options = {name: getattr(query, name) for name in self._keywords}
            result = self._handler(context, grant, *arguments, **options)
            if isinstance(result, AsyncGenerator):
                await holding_body.aclose()
                return await send_stream(http, result, self.sends or BYTES, check)
            result = await result
        if isinstance(result, bytes) and self.sends:
            return response(result, self.sends)
        return result if isinstance(result, web.StreamResponse) else json_response({} if result is None else result)

    async def _decode(
        self, http: web.Request, grant: Grant, if_large: Callable[[], Awaitable[object]]
    ) -> tuple[Any, Any]:
        fields = {"namespace": grant.namespace or DEFAULT_NAMESPACE, **http.query}
        if self._paths:  # aiohttp's decoding spoils a path that is not UTF-8.
            pairs = parse_qsl(http.raw_path.partition("?")[2], keep_blank_values=True, errors="surrogateescape")
            fields |= {name: value for name, value in reversed(pairs) if name in self._paths}
        try:
            query = self.query and msgspec.convert(fields, self.query, strict=False)
            return query, self.body and _decoder(self.body).decode(
                await bodies.read_whole(http, MAX_BODY_BYTES, if_large)
            )
        except (msgspec.DecodeError, UnicodeError) as error:
            raise Invalid(f"The request cannot be read: {error}.") from None
        except RecursionError:
            raise Invalid("The request is nested too deeply.") from None
        except bodies.TooLarge:
            raise Invalid(f"The request is larger than {MAX_BODY_BYTES >> 20} MiB. Send it in parts.") from None

    def _argument(self, annotation: Any, http: web.Request, query: Any, body: Any) -> Any:
        if annotation is Key:
            kind, name = self.access.kind or _kind(http), http.match_info["name"]
            return Key.of(kind, name if kind is Kind.WORKER else check_name(name), check_name(query.namespace))
        if annotation is Kind:
            return _kind(http)
        if annotation is str:
            return http.match_info[self.path.rpartition("{")[2].partition("}")[0]]
        if annotation is web.Request:
            return http
        return body if annotation is self.body else upload(http)


def bearer_token(http: web.Request) -> str | None:
    scheme, _, token = http.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def authenticate(tokens: Tokens, http: web.Request) -> Grant:
    if (token := bearer_token(http)) is None:
        raise Unauthorized("This needs a token, sent as `Authorization: Bearer TOKEN`.")
    return tokens.authenticate(token)


def _query_type(operation: AnyOperation, *parameters: Parameter) -> type[msgspec.Struct]:
    """Every query may name a namespace. If it does not, `_decode` puts in the token's."""
    fields: list[Any] = [("namespace", str, DEFAULT_NAMESPACE)]
    for each in parameters:
        fields.append((each.name, each.annotation, msgspec.NODEFAULT if each.default is each.empty else each.default))
    return msgspec.defstruct(f"{operation.__name__}_query", fields, kw_only=True, rename=_name_in_query)


def _name_in_query(parameter: str) -> str:
    first, *others = parameter.removesuffix("_s").split("_")
    return _QUERY_NAMES.get(parameter) or first + "".join(map(str.title, others))


@cache
def _decoder(body: Any) -> msgspec.json.Decoder[Any]:
    """In a manifest an untyped `1.10` stays as it was written, as in a file. A command's numbers are numbers."""
    return msgspec.json.Decoder(body, float_hook=None if body == dict[str, Any] else str)


def _kind(http: web.Request) -> Kind:
    try:
        return Kind.parse(http.match_info["kind"])
    except Invalid as error:
        raise NotFound(error.message) from None


async def upload(http: web.Request) -> Chunks:
    try:
        async with aclosing(bodies.chunks(http)) as body:
            async for chunk in body:
                yield chunk
    except Exception as error:
        if isinstance(error, Invalid) and not http.content.exception():
            raise
        abort(http)
        raise ConnectionResetError from error


async def watch_client(http: web.Request) -> None:
    """Notices a client that has vanished, or has left while its body was not being read."""
    while True:
        await asyncio.sleep(calls.TUNNEL_BEAT_S)
        if http.transport and (sock := http.transport.get_extra_info("socket")):
            with suppress(OSError):
                keep_alive(sock)
                if tcp_state(http.transport) != TCP_ESTABLISHED:
                    abort(http)
