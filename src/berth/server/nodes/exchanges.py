"""One HTTP exchange with an actor's guest, through a tunnel.

A guest is the actor's to tamper with: nothing of its answer is believed but the status, and where the body ends.
"""

import json
import re
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from contextlib import suppress

from berth.model.attempts import MAX_MESSAGE_CHARS
from berth.model.errors import BerthError, Conflict, Invalid, NotFound, Unavailable
from berth.model.link import calls
from berth.model.link.calls import Ended, Granted, KeepAlive, Refused, Release
from berth.model.names import Key
from berth.router.errors import ParseError
from berth.router.http.bodies import Body, UntilClose
from berth.router.http.heads import ResponseHead
from berth.router.http.syntax import head_length
from berth.router.upstream.guest import GUEST_FAILED
from berth.server.nodes.tunnels import Tunnel

MAX_MISSED_BEATS = 15
MAX_HEAD_BYTES = 16 * 1024
MAX_ERROR_BYTES = 64 * 1024

_GUEST_ERRORS = {error.http_status: error for error in (Invalid, NotFound, Conflict)}
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


class Interrupted(BerthError):
    """The connection was cut, as by a suspend, after the guest may have got the request."""


def request_head(method: str, target: str, framing: str = "", connection: str = "close") -> bytes:
    return f"{method} {target} HTTP/1.1\r\nHost: guest\r\nConnection: {connection}\r\n{framing}\r\n".encode()


class Exchange:
    def __init__(self, tunnel: Tunnel, actor: Key, on_beat: Callable[[], None]) -> None:
        self._tunnel, self._node, self._actor, self._on_beat = tunnel, tunnel.node, actor, on_beat
        self._granted = self._reusable = self._sent = False

    async def granted(self) -> str:
        """The attempt that the node has reached. Up to here nothing has been asked of it."""
        if not isinstance(notice := await self._receive(), Granted):
            raise self._lost()
        self._granted, self._reusable = True, notice.reusable
        return notice.attempt

    async def request(self, method: str, target: str, body: bytes | AsyncIterable[bytes]) -> None:
        """If `body` raises, the guest never sees the end of it. If the node has gone, `response` raises.

        Unless the body is short, run this beside `response`, which may come early.
        """
        send, connection = self._tunnel.send, "keep-alive" if self._reusable else "close"
        if isinstance(body, bytes):
            await send(request_head(method, target, f"Content-Length: {len(body)}\r\n", connection) + body)
        else:
            await send(request_head(method, target, "Transfer-Encoding: chunked\r\n", connection))
            async for chunk in body:
                if chunk:  # An empty one would end the body.
                    await send(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            await send(b"0\r\n\r\n")
        self._sent = True

    async def response(self) -> AsyncGenerator[bytes, None]:
        """The body of a successful response, from a first piece that may be empty. It ends only if it is whole."""
        try:
            head, body, data = await self._head()
            error_body = b""
            while True:
                payload, beyond = body.read(data)
                if body.done and self._sent and self._reusable:
                    self._tunnel.release = Release(keep_guest=head.keep_alive and not beyond)
                if head.status < 300:
                    yield payload
                else:
                    error_body += payload
                if body.done or len(error_body) > MAX_ERROR_BYTES:
                    break
                data = await self._read()
        except ParseError as error:
            raise BerthError(f"The guest of {self._actor} did not answer in HTTP/1.1: {error}.") from None
        if head.status >= 300:
            raise self._guest_error(head.status, error_body)

    async def _head(self) -> tuple[ResponseHead, Body, bytes]:
        data = b""
        while not (length := head_length(data, MAX_HEAD_BYTES)):
            if len(data) >= MAX_HEAD_BYTES:
                raise ParseError(f"the head exceeds {MAX_HEAD_BYTES} bytes")
            data += await self._read()
        head = ResponseHead(data[:length])
        if head.status < 200 or isinstance(body := head.body(), UntilClose):
            raise ParseError("nothing says where its body ends")
        return head, body, data[length:]

    async def _read(self) -> bytes:
        if not isinstance(data := await self._receive(), bytes):
            raise Interrupted(f"The guest of {self._actor} hung up before the end of its answer. It may have acted.")
        return data

    async def _receive(self) -> bytes | Granted | Ended:
        while True:
            match message := await self._tunnel.receive(MAX_MISSED_BEATS * calls.TUNNEL_BEAT_S):
                case bytes() | Granted() | Ended():
                    return message
                case KeepAlive():
                    self._on_beat()
                case Refused():
                    raise self._refusal(message)
                case _:
                    raise self._lost()

    # Errors. `Unavailable` invites another try, so it is only for a request of which nothing was sent.

    def _lost(self) -> BerthError:
        if self._granted:
            return Interrupted(f'Node "{self._node}" was lost before {self._actor} had answered. It may have acted.')
        return Unavailable(f'Node "{self._node}" was lost on the way to {self._actor}. Try again.')

    def _refusal(self, refused: Refused) -> BerthError:
        if self._granted:
            return Interrupted(refused.message)
        if refused.reason == GUEST_FAILED:
            return BerthError(f"{self._actor} cannot be entered. {refused.message}")
        if refused.status == NotFound.http_status:
            return NotFound(f"{self._actor} does not exist.")
        if refused.status == Unavailable.http_status:
            return Unavailable(refused.message)
        return Conflict(refused.message)

    def _guest_error(self, status: int, body: bytes) -> BerthError:
        """By its status and not its code, so that a guest cannot pose as the API refusing a token."""
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            message = _UNPRINTABLE.sub("?", (fields := json.loads(body))["message"])
            error = _GUEST_ERRORS.get(status, BerthError)(message[:MAX_MESSAGE_CHARS])
            error.reason = str(fields.get("reason", ""))[:MAX_MESSAGE_CHARS]
            return error
        return BerthError(f"The guest of {self._actor} answered with the status {status}, and no reason.")
