"""The answers that the router gives in its own name."""

import os
import ssl
from http import HTTPStatus

import msgspec

RETRY_AFTER_S = 1


class Refusal(Exception):
    """A request cannot be served. Raised by the parsers, and passed as a value elsewhere."""

    def __init__(self, status: int, reason: str, message: str) -> None:
        super().__init__(message)
        self.status = HTTPStatus(status)
        self.reason = reason
        self.message = message

    def response(self, *, connection: bytes, head_only: bool = False) -> bytes:
        """The whole HTTP response. `connection` is the Connection field's line, or empty."""
        body = msgspec.json.encode({"reason": self.reason, "message": self.message}) + b"\n"
        head = (
            f"HTTP/1.1 {self.status.value} {self.status.phrase}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
        )
        if self.status is HTTPStatus.SERVICE_UNAVAILABLE:
            head += f"Retry-After: {RETRY_AFTER_S}\r\n"
        elif self.status is HTTPStatus.UNAUTHORIZED:
            head += 'WWW-Authenticate: Bearer realm="berth"\r\n'
        return head.encode() + connection + b"\r\n" + (b"" if head_only else body)


def token_needed(host: str) -> Refusal:
    message = (
        f'"{host}" takes only requests with its own token, which `POST /v1/actors/NAME/token` gives. '
        "Send it as `Authorization: Bearer TOKEN` or `X-Berth-Token: TOKEN`."
    )
    return Refusal(401, "Unauthorized", message)


def no_other_ports(host: str) -> Refusal:
    return Refusal(404, "NotFound", f'"{host}" is not an actor, so it has no other ports. Leave the port out of Host.')


def shutting_down(*, delivered: bool) -> Refusal:
    """A 503 invites the client to try again, so it is only for a request that the program has not seen."""
    if delivered:
        return Refusal(502, "ShuttingDown", "The router stopped before the answer came. The program may have acted.")
    return Refusal(503, "ShuttingDown", "The router is stopping. Try again shortly.")


def cause_of(error: OSError) -> str:
    """A failure to listen or connect, in a few words."""
    if isinstance(error, TimeoutError):
        return "no answer"
    if error.errno and error.errno > 0 and not isinstance(error, ssl.SSLError):
        return os.strerror(error.errno)
    return str(error) or "the connection was closed"


class Malformed(Exception):
    """Bytes that are not HTTP/1.1, or could be read in two ways. Whoever catches it knows who sent them."""
