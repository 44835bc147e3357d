"""The Connect protocol, in JSON: each function here makes a route's handler of a method.

A unary call's error is an HTTP error. A stream always has the status 200, and its last envelope has the error.
"""

import asyncio
import re
from base64 import b64decode
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import TypeVar

import msgspec
from aiohttp import web

from berth.model.errors import BerthError, Invalid
from berth.server.api import bodies
from berth.server.api.responses import JSON, json_response
from berth.server.e2b.envd.caller import Caller, explained
from berth.server.e2b.envd.envelopes import END_OF_STREAM, MAX_MESSAGE_BYTES, Unpacker, envelope
from berth.server.e2b.sandbox import Sandbox
from berth.server.e2b.wire import Refused, read_json, status_of
from berth.server.operations.base import Context
from berth.system.clock import uptime

T = TypeVar("T")
Message = dict[str, object]
Messages = AsyncGenerator[Message, None]
Handler = Callable[[Context, Sandbox, web.Request], Awaitable[web.StreamResponse]]

STREAM = "application/connect+json"
DEFAULT_KEEP_ALIVE_S = 90

_MILLISECONDS = re.compile(r"[0-9]{1,10}")
_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    409: "failed_precondition",
    413: "invalid_argument",
    429: "resource_exhausted",
    502: "unavailable",
    503: "unavailable",
    504: "deadline_exceeded",
}
_STATUSES = {
    "invalid_argument": 400,
    "failed_precondition": 400,
    "unauthenticated": 401,
    "permission_denied": 403,
    "not_found": 404,
    "already_exists": 409,
    "resource_exhausted": 429,
    "unavailable": 503,
    "deadline_exceeded": 504,
}


class ConnectError(BerthError):
    """One whose code no HTTP status stands for."""

    def __init__(self, connect_code: str, message: str) -> None:
        super().__init__(message)
        self.connect_code = connect_code


def unary(method: Callable[[Caller, T], Awaitable[Message]], shape: type[T]) -> Handler:
    async def handler(context: Context, sandbox: Sandbox, http: web.Request) -> web.StreamResponse:
        _require_type(http, JSON)
        try:
            async with _call(sandbox, http) as caller:
                return json_response(await method(caller, await read_json(http, shape, MAX_MESSAGE_BYTES)))
        except BerthError as error:
            return json_response(failure := _failure(error), _STATUSES.get(failure["code"], 500))

    return handler


def server_stream(method: Callable[[Caller, T], Messages], shape: type[T], keep_alive: Message) -> Handler:
    async def replies(caller: Caller, requests: AsyncIterator[T]) -> Messages:
        if (request := await anext(requests, None)) is None or await anext(requests, None) is not None:
            raise Invalid("This call takes exactly one message.")
        async with aclosing(method(caller, request)) as messages:
            async for message in messages:
                yield message

    return _streaming(replies, shape, keep_alive)


def client_stream(method: Callable[[Caller, AsyncIterator[T]], Awaitable[Message]], shape: type[T]) -> Handler:
    async def replies(caller: Caller, requests: AsyncIterator[T]) -> Messages:
        yield await method(caller, requests)

    return _streaming(replies, shape, None)


def _streaming(
    replies: Callable[[Caller, AsyncIterator[T]], Messages], shape: type[T], keep_alive: Message | None
) -> Handler:
    async def handler(context: Context, sandbox: Sandbox, http: web.Request) -> web.StreamResponse:
        _require_type(http, STREAM)
        stream, ending = _Stream(http, keep_alive), {}
        try:
            async with (
                _call(sandbox, http) as caller,
                aclosing(_requests(http, shape)) as requests,
                aclosing(replies(caller, requests)) as messages,
            ):
                async for message in messages:
                    await stream.send(message)
        except BerthError as error:
            ending = {"error": _failure(error)}
        finally:
            stream.stop_keeping_alive()
        return await stream.end(ending)

    return handler


class _Stream:
    def __init__(self, http: web.Request, keep_alive: Message | None) -> None:
        self._http, self._keep_alive = http, keep_alive
        self._response = web.StreamResponse(headers={"Content-Type": STREAM})
        self._sent_at = 0.0
        self._keeping_alive: asyncio.Task[None] | None = None

    async def send(self, message: Message) -> None:
        await self._response.prepare(self._http)
        if self._keep_alive and not self._keeping_alive:  # Clients take the first message to be the start.
            self._keeping_alive = asyncio.create_task(self._fill_silences(self._keep_alive))
        self._sent_at = uptime()
        await self._response.write(envelope(msgspec.json.encode(message)))

    async def _fill_silences(self, keep_alive: Message) -> None:
        asked = self._http.headers.get("Keepalive-Ping-Interval", "")
        every_s = (asked.isascii() and asked.isdigit() and int(asked[:6])) or DEFAULT_KEEP_ALIVE_S
        with suppress(ConnectionError):
            while True:
                if (left_s := self._sent_at + every_s - uptime()) > 0:
                    await asyncio.sleep(left_s)
                else:
                    await self.send(keep_alive)

    def stop_keeping_alive(self) -> None:
        if self._keeping_alive:
            self._keeping_alive.cancel()

    async def end(self, ending: object) -> web.StreamResponse:
        await self._response.prepare(self._http)
        await self._response.write_eof(envelope(msgspec.json.encode(ending), END_OF_STREAM))
        return self._response


@asynccontextmanager
async def _call(sandbox: Sandbox, http: web.Request) -> AsyncIterator[Caller]:
    caller = Caller(sandbox, _user(http), _timeout_s(http))
    try:
        async with asyncio.timeout(caller.timeout_s) as timer, explained(caller):
            yield caller
    except TimeoutError:
        if not timer.expired():
            raise
        raise Refused(504, f"The call passed its time limit of {caller.timeout_s:g} s.") from None


def _user(http: web.Request) -> str | None:
    if (header := http.headers.get("Authorization")) is None:
        return None
    scheme, _, encoded = header.partition(" ")
    with suppress(ValueError):
        if scheme.lower() == "basic":
            return b64decode(encoded.strip(), validate=True).partition(b":")[0].decode()
    raise Invalid("`Authorization` names the user here, and must be Basic.")


def _timeout_s(http: web.Request) -> float | None:
    if not _MILLISECONDS.fullmatch(text := http.headers.get("Connect-Timeout-Ms", "0")):
        raise Invalid("`Connect-Timeout-Ms` must be a whole number of up to 10 digits.")
    return int(text) / 1000 or None


async def _requests(http: web.Request, shape: type[T]) -> AsyncGenerator[T, None]:
    unpacker = Unpacker()
    async with aclosing(bodies.chunks(http)) as body:
        async for data in body:
            unpacker.feed(data)
            while (message := unpacker.take()) is not None:
                yield decode(message, shape)
    unpacker.finish()


def decode(message: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(message, type=shape)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Invalid(f"A message cannot be read: {str(error)[:200]}.") from None


def _require_type(http: web.Request, wanted: str) -> None:
    if http.content_type != wanted:
        raise Refused(415, f"This call takes {wanted}, and not {http.content_type[:80]}.")


def _failure(error: BerthError) -> dict[str, str]:
    code = error.connect_code if isinstance(error, ConnectError) else _CODES.get(status_of(error), "internal")
    return {"code": code, "message": error.message.encode(errors="replace").decode()}
