"""The error responses that Berth gives in its own name, as opposed to a program's."""

from http import HTTPStatus

import msgspec

_FIELDS = {401: b'WWW-Authenticate: Bearer realm="berth"\r\n', 503: b"Retry-After: 1\r\n"}


class HttpError(Exception):
    """A request cannot be served. Raised by the parsers, and passed as a value elsewhere.

    A message may quote a log or name a node. That is for the API's callers, and the router's are told `public`.
    """

    def __init__(self, status: int, reason: str, message: str, *, public: str = "", **details: object) -> None:
        super().__init__(message)
        self.status = HTTPStatus(status)
        self.reason = reason
        self.message = message
        self.public = public or message
        self._content = {"reason": reason, "message": self.public, **details}

    def response(self, *, connection: bytes, head_only: bool = False) -> bytes:
        """The whole HTTP response. `connection` is the Connection field's line, or empty."""
        body = msgspec.json.encode(self._content) + b"\n"
        return json_head(self.status, body, _FIELDS.get(self.status, b"") + connection) + (b"" if head_only else body)


def json_head(status: HTTPStatus, body: bytes, fields: bytes) -> bytes:
    start = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return b"%b\r\n%b\r\n" % (start.encode(), fields)


def token_needed(host: str) -> HttpError:
    message = (
        f'"{host}" takes this request only with its own token, which `POST /v1/actors/NAME/token` gives. '
        "Send it as `Authorization: Bearer TOKEN` or `X-Berth-Token: TOKEN`."
    )
    return HttpError(401, "Unauthorized", message)


def suspended(host: str) -> HttpError:
    message = f'"{host}" was suspended before it had finished, and may have acted on the request. The next wakes it.'
    return HttpError(502, "Suspended", message)


def tls_required() -> HttpError:
    return HttpError(403, "TlsRequired", "A token is not taken in the clear off loopback. Write https://.")


def reason_alone(host: str, status: int, reason: str, message: str) -> HttpError:
    return HttpError(status, reason, message, public=f'"{host}" cannot be served ({reason}). Ask `berth why`.')


def as_e2b_expects(error: HttpError, host: str) -> HttpError:
    """For a request whose `Host` has the port first."""
    if error.status is HTTPStatus.UNAUTHORIZED:
        message = f'"{host}" takes only requests with its traffic token. Send it as `E2B-Traffic-Access-Token`.'
        return HttpError(403, "Forbidden", message, code=403)
    if error.status is HTTPStatus.NOT_FOUND:
        return HttpError(502, error.reason, "The sandbox was not found", code=502, sandboxId=host.partition(".")[0])
    return error


class ParseError(Exception):
    """Bytes that are not HTTP/1.1, or could be read in two ways. Whoever catches it knows who sent them."""
