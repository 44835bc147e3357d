"""Heads and trailers between HTTP/2's lists of fields and HTTP/1.1's text.

A request is written out as HTTP/1.1 and then read like any other, so every check exists once, and the body is framed by
what that reading found. The HTTP/2 library has refused malformed fields already. Nothing here relies on that.
"""

import re
from collections.abc import Sequence

from berth.router.errors import HttpError, ParseError
from berth.router.http.bodies import Chunked

Fields = Sequence[tuple[bytes, bytes]]

_FIELD = re.compile(rb"\r\n([^:\r]+): ([^\r]*)")
_TRAILER = re.compile(rb"([^:]+):[ \t]*([^\r]*?)[ \t]*\r\n")
_ONE_HOP = frozenset({b"connection", b"keep-alive", b"proxy-connection", b"te", b"transfer-encoding", b"upgrade"})
_SPACE = ord(" ")
_join = b": ".join


def request_as_text(fields: Fields, *, has_body: bool) -> bytes:
    named = dict(fields)
    method, path = named.get(b":method", b""), named.get(b":path", b"")
    if method == b"CONNECT":
        raise HttpError(501, "NotImplemented", "The router is not a forward proxy. Send it the request.")
    if not (path[:1] == b"/" or path == b"*") or _SPACE in method + path:
        raise ParseError("the method is not a word, or the target is not a path")
    if not _ONE_HOP.isdisjoint(named) and any(n in _ONE_HOP and (n, v) != (b"te", b"trailers") for n, v in fields):
        raise ParseError("it has a field that is for HTTP/1.1 alone")
    if not has_body and named.get(b"content-length", b"").strip(b"0"):
        raise ParseError("it has a Content-Length and no body")

    authority = named.get(b":authority")
    lines = [b"%b %b HTTP/1.1" % (method, path), *map(_join, fields[3 if authority is None else 4 :])]
    if b"cookie" in named and len(named) < len(fields):
        lines = [line for line in lines if not line.startswith(b"cookie: ")]
        lines.append(b"cookie: " + b"; ".join([value for name, value in fields if name == b"cookie" and value]))
    if authority is not None and b"host" not in named:
        lines.append(b"host: " + authority)
    elif authority is not None and authority.lower() != named[b"host"].lower():
        raise ParseError("Host and :authority differ")
    if has_body and b"content-length" not in named:
        lines.append(b"transfer-encoding: chunked")
    text = b"\r\n".join(lines)
    if text.count(b"\n") >= len(lines) or text.count(b"\r") >= len(lines):
        raise ParseError("a field has a line break in it")
    return text + b"\r\n\r\n"


def fields_of(head: bytes) -> list[tuple[bytes, bytes]]:
    """Of a head that the router has written. Names keep their letter case, which the HTTP/2 library lowers."""
    return _FIELD.findall(head)


def response_as_fields(head: bytes) -> Fields:
    """Of a head that the router has written, with no chunks and no Connection."""
    status, fields = head[9:12], fields_of(head)
    if status == b"204" or status < b"200":
        fields = [field for field in fields if field[0] != b"Content-Length"]
    return [(b":status", status), *fields]


def trailers_as_text(fields: Fields) -> bytes:
    """Those that an HTTP/1.1 client's could have been."""
    if any(b"\n" in name + value for name, value in fields):
        raise ParseError("a trailer has a line break in it")
    body = Chunked()
    body.read(b"0\r\n%b\r\n" % b"".join([b"%b: %b\r\n" % field for field in fields]))
    return body.trailers


def trailers_as_fields(text: bytes) -> Fields:
    return [field for field in _TRAILER.findall(text) if field[0].lower() not in _ONE_HOP]
