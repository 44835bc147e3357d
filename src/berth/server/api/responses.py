"""Encoding what an operation returns, streams or raises as an HTTP response."""

import json
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any

import msgspec
from aiohttp import HttpVersion11, web
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong

from berth.model.errors import BerthError, Invalid, NotFound
from berth.net.sockets import reset
from berth.server import turns

log = logging.getLogger(__name__)

JSON, JSON_LINES, BYTES = "application/json", "application/x-ndjson", "application/octet-stream"

_encoder = msgspec.json.Encoder()


def response(body: bytes, content_type: str, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, headers={"Content-Type": content_type})


def json_response(value: object, status: int = 200) -> web.Response:
    try:
        return response(_encoder.encode(value), JSON, status)
    except UnicodeEncodeError:  # A lone surrogate stands for a byte of a name that is not UTF-8.
        return response(json.dumps(msgspec.to_builtins(value)).encode(), JSON, status)


async def send_stream(
    http: web.Request,
    items: AsyncGenerator[Any, None],
    content_type: str,
    check: Callable[[], object],
    *,
    status: int = 200,
    headers: Mapping[str, str] = {},
) -> web.StreamResponse:
    """Send `Chunks` or `Batches` as they come. An error before the first is still an ordinary error response."""
    stream = web.StreamResponse(status=status, headers={"Content-Type": content_type, **headers})
    async with aclosing(items):
        first = await anext(items, b"")
        try:
            await stream.prepare(http)
            await stream.write(_encode_item(first))
            async for item in items:
                check()  # A task's token ends with its attempt, and nothing announces that.
                await stream.write(_encode_item(item))
                await turns.pace()
        except (BerthError, ConnectionError):
            _cut(http)
    return stream


def unless_begun(http: web.Request, error: web.Response) -> web.Response:
    """Once a part of another response has been sent, an error's would be taken for more of that one's body."""
    if http.writer.output_size:
        _cut(http)
    return error


def _cut(http: web.Request) -> None:
    """An unfinished body tells the client that it has not had everything."""
    if http.transport and http.version < HttpVersion11:
        reset(http.transport)  # With no chunks, a plain close is how a whole body ends.
    elif http.transport:
        http.transport.close()


def _encode_item(item: bytes | list[object] | None) -> bytes:
    if isinstance(item, list):
        return _encoder.encode_lines(item)
    return b"\n" if item is None else item


class Failure(msgspec.Struct, omit_defaults=True):
    code: str
    message: str
    document: int | None = None
    path: tuple[str | int, ...] = ()


class ErrorReply(msgspec.Struct):
    error: Failure


def malformed(error: HttpProcessingError) -> web.Response:
    """It quotes nothing of the request, which may hold a token."""
    if isinstance(error, LineTooLong):
        status, message = 431, "The request's target, or one of its headers, is longer than 8,190 bytes."
    elif "too many headers" in error.message.lower():
        status, message = 431, "The request has more than 128 headers."
    else:
        status, message = 400, "The request is not sound HTTP/1.1."
    (reply := json_response(ErrorReply(Failure(Invalid.code, message)), status)).force_close()
    return reply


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
    finally:
        if request.content.exception():  # aiohttp would read on in a body that is broken, and log that as a fault.
            request.content.feed_eof()
            request.protocol.close()
    failure.message = failure.message.encode(errors="replace").decode()
    return unless_begun(request, json_response(ErrorReply(failure), status))
