"""The heads of requests and responses: parsed by httptools, checked, and rewritten for the next hop.

Fields that concern one hop, framing among them, are never copied. They are read, and written anew from what
was understood, so that the router and the next hop cannot disagree on where a message ends.

Parsing is the larger part of a request's cost, and heads repeat: a client sends the same fields with one target
after another, and a program gives the same answer to many. So a parsed head never changes, and is used again
for the same bytes. That takes 1 µs for a request and its response, against 17 µs to parse them.
"""

import re
from functools import lru_cache
from hashlib import sha256

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, HttpResponseParser

from berth.router.errors import HttpError, ParseError
from berth.router.http.bodies import NO_BODY, Body, Chunked, Sized, UntilClose

CLOSE = b"Connection: close\r\n"

_CHUNKED = b"Transfer-Encoding: chunked\r\n"
_UPGRADE = b"Connection: Upgrade\r\nUpgrade: %b\r\n"
_IDEMPOTENT = frozenset({b"GET", b"HEAD", b"OPTIONS", b"TRACE", b"PUT", b"DELETE"})
_PER_HOP = frozenset(
    b"connection content-length keep-alive proxy-authenticate proxy-authorization proxy-connection te "
    b"transfer-encoding upgrade".split()
)
_PER_HOP_IN_REQUESTS = _PER_HOP | set(
    b"host expect x-berth-token x-forwarded-for x-forwarded-host x-forwarded-proto".split()
)
_TOKEN_START = b"berth_actor_"
_BEARER = re.compile(rb"(?i:authorization: bearer)[ \t]+(%b.*)\r\n" % _TOKEN_START)

_BLANK_LINE = re.compile(rb"\n\r?\n")
_PLAIN_TARGET = re.compile(rb"/[!-~]*")
_ABSOLUTE_TARGET = re.compile(rb"(?i)https?://([^/?#@]+)(?:/|(?=\?)|$)(.*)")
_HOST = re.compile(rb"(?![\d.]+(?::|$))([\w-]{1,63}\.[\w-]{1,63})(?:\.[pP](\d{1,62}))?(?:\.[\w.-]*)?(?::\d*)?")


def head_length(data: bytes, limit: int) -> int:
    """The length of the head that `data` begins with; 0 if none ends within `limit` bytes."""
    blank = _BLANK_LINE.search(data, 0, limit)
    return blank.end() if blank else 0


def check_start(data: bytes) -> None:
    """Refuse an unfinished head that can never become a request, such as a TLS handshake."""
    _feed(HttpRequestParser(None), data[:64])


def _feed(parser: HttpRequestParser | HttpResponseParser, head: bytes) -> None:
    try:
        parser.feed_data(head)
    except HttpParserUpgrade:
        pass
    except HttpParserError as error:
        raise ParseError(str(error)) from None


class _Head:
    """What requests and responses share. `on_*` methods are called by the parser."""

    def _parse(self, parser: HttpRequestParser | HttpResponseParser, head: bytes, rewritten: frozenset[bytes]) -> None:
        self._rewritten = rewritten
        self._passed: list[bytes] = []
        self._own: dict[bytes, bytes] = {}
        _feed(parser, head)

        version = parser.get_http_version()
        self.http11 = version == "1.1"
        if not self.http11 and version != "1.0":
            raise ParseError(f"the version is {version}")

        self._options = self._connection_options()
        self.keep_alive = b"close" not in self._options and (self.http11 or b"keep-alive" in self._options)

        length, coding = self._own.get(b"content-length"), self._own.get(b"transfer-encoding")
        self.chunked = coding is not None
        if coding is not None and (coding.lower() != b"chunked" or length is not None):
            raise ParseError('Transfer-Encoding must be just "chunked", with no Content-Length')
        if length is not None and not length.isdigit():
            raise ParseError("Content-Length must be one number")
        self._length = None if length is None else int(length.lstrip(b"0") or 0)

    def on_header(self, name: bytes, value: bytes) -> None:
        folded = name.lower()
        if folded not in self._rewritten:
            self._passed.append(name + b": " + value + b"\r\n")
        elif folded in self._own:
            self._own[folded] += b", " + value.strip()
        else:
            self._own[folded] = value.strip()

    def _connection_options(self) -> tuple[bytes, ...]:
        """The words of the Connection field. The fields that they name are for this hop, and are dropped."""
        connection = self._own.get(b"connection", b"").lower()
        if connection in (b"", b"keep-alive", b"close"):
            return (connection,)
        options = {word.strip() for word in connection.split(b",")}
        self._passed = [line for line in self._passed if line.partition(b":")[0].lower() not in options]
        return tuple(options)

    def _framing(self, *, chunked: bool) -> bytes:
        if self._length is not None:
            return b"Content-Length: %d\r\n" % self._length
        return _CHUNKED if chunked else b""


class RequestHead(_Head):
    def __init__(self, head: bytes, sender: bytes) -> None:
        self.target = b""
        parser = HttpRequestParser(self)
        self._parse(parser, head, _PER_HOP_IN_REQUESTS)
        self.method = parser.get_method()
        if self.method == b"CONNECT":
            raise HttpError(501, "NotImplemented", "The router is not a forward proxy. Send it the request.")
        if self.chunked and not self.http11:
            raise ParseError("HTTP/1.0 has no Transfer-Encoding")

        self._lead = self.method + b" "
        start = self._lead + self.target
        self._tail = head[len(start) :] if head.startswith(start) and self.target.startswith(b"/") else None

        self._authority = self._find_authority()
        named = _HOST.fullmatch(self._authority)
        self.host = named[1].decode().lower() if named else ""
        self.port = int(named[2]) if named and named[2] else None
        if self.port is not None and not 0 < self.port < 2**16:
            self.host = ""
        self.token_digests = self._take_tokens() if _TOKEN_START in head else ()
        self.forwarded_for = self._own.get(b"x-forwarded-for")
        self.has_body = self.chunked or bool(self._length)

        # An upgrade to HTTP/2 is declined here: later requests would pass unread, and so unchecked.
        offer = self._own.get(b"upgrade", b"") if self.http11 and b"upgrade" in self._options else b""
        self.upgrade = offer if offer and b"h2c" not in offer.lower() else b""

        self._forwarded_tail = self._rewrite(sender)
        self.forwarded = self._lead + self.target + self._forwarded_tail

    def repeated(self, data: bytes, limit: int) -> tuple[bytes, int] | None:
        """If `data` begins with this head again, but for the target: its forwarded form, and its length."""
        if not (self._tail and data.startswith(self._lead) and (target := _PLAIN_TARGET.match(data, len(self._lead)))):
            return None
        end = target.end()
        length = end + len(self._tail)
        if length > limit or not data.startswith(self._tail, end):
            return None
        return data[:end] + self._forwarded_tail, length

    def body(self) -> Body:
        return Chunked() if self.chunked else Sized(self._length) if self._length else NO_BODY

    def on_url(self, part: bytes) -> None:
        self.target += part

    def _take_tokens(self) -> tuple[str, ...]:
        """Actors' tokens are for the router, even where it demands none. Other credentials are the program's."""
        bearers = {line: match[1].strip() for line in self._passed if (match := _BEARER.fullmatch(line))}
        self._passed = [line for line in self._passed if line not in bearers]
        tokens = filter(None, (*bearers.values(), self._own.get(b"x-berth-token")))
        return tuple(sha256(token).hexdigest() for token in tokens)

    def _find_authority(self) -> bytes:
        authority = self._own.get(b"host", b"")
        if b"," in authority or (self.http11 and b"host" not in self._own):
            raise ParseError("there must be exactly one Host")
        if self.target.startswith(b"/") or self.target == b"*":
            return authority
        if not (absolute := _ABSOLUTE_TARGET.fullmatch(self.target)):
            raise ParseError("the target is neither a path nor an http URL")
        self.target = b"/" + absolute[2]
        return absolute[1]

    @property
    def expects_continue(self) -> bool:
        return self.http11 and self._own.get(b"expect", b"").lower() == b"100-continue"

    @property
    def repeatable(self) -> bool:
        """Whether sending it twice is allowed, and possible: a body is streamed, not kept."""
        return self.method in _IDEMPOTENT and not self.has_body

    def connection_field(self, *, keep_alive: bool) -> bytes:
        """The line that tells this request's sender what becomes of its connection."""
        if not keep_alive:
            return CLOSE
        return b"" if self.http11 else b"Connection: keep-alive\r\n"

    def _rewrite(self, sender: bytes) -> bytes:
        """All that follows the target."""
        return (
            b" HTTP/1.1\r\nHost: %b\r\n%b%b%b"
            b"X-Forwarded-For: %b\r\nX-Forwarded-Host: %b\r\nX-Forwarded-Proto: http\r\n\r\n"
        ) % (
            self._authority,
            b"".join(self._passed),
            self._framing(chunked=self.chunked),
            _UPGRADE % self.upgrade if self.upgrade else b"",
            b"%b, %b" % (self.forwarded_for, sender) if self.forwarded_for else sender,
            self._authority,
        )


class ResponseHead(_Head):
    def __init__(self, head: bytes) -> None:
        self._phrase = b""
        parser = HttpResponseParser(self)
        # Small programs end their lines with a bare LF. That is harmless in a head that is written anew.
        parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True)
        self._parse(parser, head, _PER_HOP)
        self.status = parser.get_status_code()
        if self.status < 100:
            raise ParseError(f"the status is {self.status}")
        self._start = b"HTTP/1.1 %d %b\r\n%b" % (self.status, self._phrase, b"".join(self._passed))
        self.plain = self.forwarded()

    def on_status(self, part: bytes) -> None:
        self._phrase += part

    def body(self, method: bytes = b"GET") -> Body:
        if method == b"HEAD" or self.status in (204, 304):
            return NO_BODY
        if self._length is not None:
            return Sized(self._length)
        return Chunked() if self.chunked else UntilClose()

    def forwarded(self, *, chunked: bool = False, connection: bytes = b"") -> bytes:
        if self.status == 101:
            connection = _UPGRADE % self._own.get(b"upgrade", b"")
        return b"%b%b%b\r\n" % (self._start, self._framing(chunked=chunked), connection)


response_head = lru_cache(maxsize=64)(ResponseHead)
