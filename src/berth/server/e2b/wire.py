"""Reading E2B's JSON requests, and writing its errors: `{"code": STATUS, "message": TEXT}`."""

import logging
import re
from typing import TypeVar

import msgspec
from aiohttp import web

from berth.model.errors import BerthError, Invalid, OverQuota, Unavailable
from berth.server.api import bodies
from berth.server.api.responses import json_response, unless_begun

T = TypeVar("T")
log = logging.getLogger(__name__)

MAX_JSON_BYTES = 2**20

_INTERPRETER_PORT = "49999"
_NOT_IN_A_STATUS_LINE = re.compile("[^ -~]")


class Refused(BerthError):
    """A refusal to which E2B gives a status that none of Berth's errors has."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Request(msgspec.Struct, kw_only=True, rename="camel", forbid_unknown_fields=True):
    """A body or a part of one. A field that a later client adds is refused, and so never ignored."""


class Reply(msgspec.Struct, kw_only=True, rename="camel"):
    pass


def not_running(sandbox_id: str) -> Refused:
    """Clients tell this 502 from others by the words "was not found"."""
    return Refused(502, f'The sandbox "{sandbox_id[:80]}" was not found. It is paused, or it has ended.')


def unsupported(what: str) -> Invalid:
    return Invalid(f"Berth does not support {what}.")


async def read_json(http: web.Request, shape: type[T], max_bytes: int = MAX_JSON_BYTES) -> T:
    """An absent body is an empty object."""
    try:
        return msgspec.json.decode(await bodies.read_whole(http, max_bytes) or b"{}", type=shape)
    except bodies.TooLarge:
        raise Refused(413, f"The request is larger than {max_bytes >> 10} KiB.") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Invalid(f"The request cannot be read: {str(error)[:200]}.") from None


def read_query(http: web.Request, shape: type[T]) -> T:
    try:
        return msgspec.convert(dict(http.query), shape, strict=False)
    except msgspec.ValidationError as error:
        raise Invalid(f"The query cannot be read: {str(error)[:200]}.") from None


def no_content() -> web.Response:
    return web.Response(status=204)


def status_of(error: BerthError) -> int:
    if isinstance(error, Refused):
        return error.status
    if isinstance(error, OverQuota):
        return 429  # Its clients raise their error for a team's limits at this status.
    return 500 if type(error) is BerthError else error.http_status


def error_response(http: web.Request, error: Exception) -> web.Response:
    if isinstance(error, BerthError):
        status, message = status_of(error), error.message
    elif isinstance(error, web.HTTPException):
        status, message = error.status, f"{error.reason}."
    else:
        if not (isinstance(error, ConnectionError) and (not http.transport or http.transport.is_closing())):
            log.exception("%s %r failed", http.method, http.path, exc_info=error)
        status, message = 500, f"The server met an internal error: {error!r}"
    reply = json_response({"code": status, "message": message.encode(errors="replace").decode()}, status)
    if http.headers.get("E2b-Sandbox-Port") == _INTERPRETER_PORT:  # Its JavaScript client shows only the status line.
        reply.set_status(status, _NOT_IN_A_STATUS_LINE.sub(" ", message[:500]))
    if not isinstance(error, Unavailable):  # Or a client would repeat a request that has timed out, and still stands.
        reply.headers["Should-Retry"] = "false"
    return unless_begun(http, reply)
