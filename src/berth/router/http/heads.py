"""The heads of requests and responses: checked, and rewritten for the next hop.

Fields that concern one hop, framing among them, are never copied. They are cut out, read, and written anew from what
was understood, so that the router and the next hop cannot disagree on where a message ends. The other fields pass
in one piece, so their number costs no Python. Here a field begins with its CRLF, as `syntax` gives it.
"""

import re
from hashlib import sha256

from berth.model.guards import Origin
from berth.router.errors import HttpError, ParseError, tls_required
from berth.router.http.bodies import NO_BODY, Body, Chunked, Sized, UntilClose
from berth.router.http.hosts import named_by, named_by_target_actor
from berth.router.http.provenance import FORWARDING, TELLING_FIELDS, Provenance
from berth.router.http.sender import Sender
from berth.router.http.syntax import split_request, split_response

CLOSE = b"Connection: close\r\n"
MAX_LENGTH_DIGITS = 19
"""So that a Content-Length fits the next hop's 64 bits."""

_LENGTH = b"Content-Length: %d\r\n"
_CHUNKED = b"Transfer-Encoding: chunked\r\n"
_UPGRADE = b"Connection: Upgrade\r\nUpgrade: %b\r\n"
_BODILESS = (204, 304)
_IDEMPOTENT = frozenset({b"GET", b"HEAD", b"OPTIONS", b"TRACE", b"PUT", b"DELETE"})
_COMMA = ord(",")  # `in` takes a number for one byte far more quickly than it takes bytes.
_TOKEN_START = b"berth_actor_"
_BEARER = re.compile(rb"\r\n(?i:authorization: bearer)[ \t]+(%b[^\r]*)" % _TOKEN_START)
_ABSOLUTE_TARGET = re.compile(rb"(?i)https?://([^/?#@]+)(?:/|(?=\?)|$)(.*)")
_BROWSERS_PORTS = (80, 443)


def _any_field(names: bytes) -> re.Pattern[bytes]:
    """Captures the name and the value. `re` passes over a choice at once if it begins with a set of letters."""
    starts = (bytes(sorted({name[at] for name in names.split()})) for at in (0, 1))
    start = b"".join(b"[%b]" % re.escape(letters + letters.upper()) for letters in starts)
    choices = b"|".join(b"[%b%b](?i:%b)" % (name[:1], name[:1].upper(), name[1:]) for name in names.split())
    return re.compile(rb"\r\n(?=%b)(%b): ([^\r]*)" % (start, choices))


def _without(fields: bytes, names: set[bytes]) -> bytes:
    lines = fields.split(b"\r\n")[1:]
    return b"".join([b"\r\n" + line for line in lines if line.partition(b":")[0].lower() not in names])


_PER_HOP = (
    b"connection content-length keep-alive proxy-authenticate proxy-authorization proxy-connection te "
    b"transfer-encoding upgrade"
)
_OWN_IN_RESPONSES = _any_field(_PER_HOP)
_FOR_THE_ROUTER = b"host expect e2b-traffic-access-token x-berth-token " + _PER_HOP
_OWN_IN_REQUESTS = _any_field(_FOR_THE_ROUTER + b" " + TELLING_FIELDS)
_NOT_TELLING = frozenset(_FOR_THE_ROUTER.split())

_PASSED = rb"((?:\r\n(?!(?=[cCkKpPtTuU])(?i:%b):)[-0-9A-Z_a-z]++: [!-~][ -~]*+(?<! ))*)" % b"|".join(_PER_HOP.split())
_KEEP_ALIVE = rb"(?:\r\n[cC]onnection: keep-alive%b)?" % _PASSED
_USUAL_RESPONSE = re.compile(
    rb"(HTTP/1\.1 2(?!04)\d\d [ -~]*+)%b%b\r\n[cC]ontent-[lL]ength: (0|[1-9]\d{0,8})%b%b\r\n\r\n"
    % (_PASSED, _KEEP_ALIVE, _PASSED, _KEEP_ALIVE)
)


def whole_response(data: bytes, limit: int) -> tuple[bytes, bytes] | None:
    """The head to forward and the body, if `data` is exactly one success that keeps its connection. Not after HEAD.

    Most responses are, and one match then does all that `ResponseHead` would, in a third of the time.
    """
    if not (usual := _USUAL_RESPONSE.match(data, 0, limit)):
        return None
    start, first, second, length, third, fourth = usual.groups(b"")
    if len(body := data[usual.end() :]) != int(length):
        return None
    return b"".join((start, first, second, third, fourth, b"\r\nContent-Length: ", length, b"\r\n\r\n")), body


class _Head:
    """What requests and responses share."""

    def _read_fields(self, version: bytes, fields: bytes, own_field: re.Pattern[bytes]) -> None:
        pieces = own_field.split(fields)  # Other fields, a name, its value, other fields, and so on.
        passed = pieces.pop()
        own: dict[bytes, bytes] = {}
        while pieces:
            value, name = pieces.pop(), pieces.pop().lower()
            own[name] = value + b", " + own[name] if name in own else value
            passed = pieces.pop() + passed

        self.http11 = http11 = version == b"1.1"
        connection = own.get(b"connection", b"keep-alive" if http11 else b"").lower()
        if connection == b"keep-alive":
            self.keep_alive, self._upgrading = True, False
        else:
            options = {word.strip() for word in connection.split(b",")}
            self.keep_alive = b"close" not in options and (http11 or b"keep-alive" in options)
            self._upgrading = b"upgrade" in options
            if connection != b"close":
                passed = _without(passed, options)  # The fields that it names are for this hop too.

        self.chunked = chunked = b"transfer-encoding" in own
        length = own.get(b"content-length")
        if chunked and (own[b"transfer-encoding"].lower() != b"chunked" or length is not None):
            raise ParseError('Transfer-Encoding must be just "chunked", with no Content-Length')
        if length is None:
            self.length = None
        elif length.isdigit() and len(digits := length.lstrip(b"0")) <= MAX_LENGTH_DIGITS:
            self.length = int(digits or 0)
        else:
            raise ParseError(f"Content-Length must be one number, of at most {MAX_LENGTH_DIGITS} digits")
        self._passed, self._own = passed, own


class RequestHead(_Head):
    def __init__(self, head: bytes, sender: Sender) -> None:
        self.method, self.target, version, fields = split_request(head)
        self._read_fields(version, fields, _OWN_IN_REQUESTS)
        if self.method == b"CONNECT":
            raise HttpError(501, "NotImplemented", "The router is not a forward proxy. Send it the request.")
        if self.chunked and not self.http11:
            raise ParseError("HTTP/1.0 has no Transfer-Encoding")

        self.authority = authority = self._find_authority()
        self.sender, self.origin = sender, sender.origin
        provenance = target_actor = None
        if not _NOT_TELLING.issuperset(self._own):
            provenance = Provenance({n: v for n, v in self._own.items() if n not in _NOT_TELLING}, sender)
            target_actor, self.origin = provenance.target_actor, provenance.origin()
        self.provenance = provenance
        self.actor_only = target_actor is not None
        """Substrate's header has chosen the host, which must not get a client past a proxy's choice of service."""
        named = named_by(authority) if target_actor is None else named_by_target_actor(target_actor, authority)
        self.host, self.port, self.port_first, self._localhost, self._bare = named
        self.token_digests = self._take_tokens() if fields.find(_TOKEN_START) >= 0 else ()
        if self.token_digests and not self.is_confidential():
            raise tls_required()
        self.has_body = self.chunked or bool(self.length)

        # An upgrade to HTTP/2 is declined here: later requests would pass unread, and so unchecked.
        offer = self._own.get(b"upgrade", b"") if self._upgrading and self.http11 else b""
        self.upgrade = offer if offer and b"h2c" not in offer.lower() else b""

        if provenance:
            forwarding = provenance.forwarded(authority)
        else:
            forwarding = FORWARDING % (sender.address, authority, b"https" if sender.secure else b"http")
        self.forwarded = b"%b %b HTTP/1.1\r\nHost: %b%b\r\n%b%b%b\r\n" % (
            self.method,
            self.target,
            authority,
            self._passed,
            _CHUNKED if self.chunked else b"" if self.length is None else _LENGTH % self.length,
            _UPGRADE % self.upgrade if self.upgrade else b"",
            forwarding,
        )

    def route_to(self, host: str, port: int | None = None, *, port_first: bool = False) -> None:
        """A Route has its `Host`. That is then no stranger's name, and no header may choose another target."""
        self.host, self.port, self.port_first, self._localhost, self.actor_only = host, port, port_first, True, False
        self.origin = Origin.TRUSTED

    def is_confidential(self) -> bool:
        return self.provenance.is_confidential() if self.provenance else self.sender.is_confidential

    def is_local(self) -> bool:
        """Whether a user of this machine has sent it, and no proxy or other site's page has done so for another."""
        # On its usual ports a browser writes a bare name too, and `NAME.NAMESPACE` may be somebody's domain.
        if not (self._localhost or (self._bare and self.sender.router[1] not in _BROWSERS_PORTS)):
            return False
        if (told := self.provenance) and (told.proxied or told.is_from_another_site(self.host, self.authority)):
            return False
        if not self.http11 and self._own.get(b"connection") == b"close":  # As nginx writes, when it is told nothing.
            return False
        return self.sender.is_local_user

    def body(self) -> Body:
        return Chunked() if self.chunked else Sized(self.length) if self.length else NO_BODY

    def _take_tokens(self) -> tuple[str, ...]:
        """Actors' tokens are for the router, even where it demands none. Other credentials are the program's."""
        pieces = _BEARER.split(self._passed)
        self._passed = b"".join(pieces[::2])
        of_e2b = self._own.get(b"e2b-traffic-access-token", b"").partition(b".")[0]
        tokens = filter(None, (*pieces[1::2], self._own.get(b"x-berth-token"), of_e2b))
        return tuple(sha256(token).hexdigest() for token in tokens)

    def _find_authority(self) -> bytes:
        authority = self._own.get(b"host", b"")
        if _COMMA in authority or (self.http11 and b"host" not in self._own):
            raise ParseError("there must be exactly one Host")
        if self.target[:1] == b"/" or self.target == b"*":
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


class ResponseHead(_Head):
    def __init__(self, head: bytes) -> None:
        version, status, self._phrase, fields = split_response(head)
        self._read_fields(version, fields, _OWN_IN_RESPONSES)
        self.status = int(status)

    def body(self, method: bytes = b"GET") -> Body:
        if method == b"HEAD" or self.status in _BODILESS:
            return NO_BODY
        if self.length is not None:
            return Sized(self.length)
        return Chunked() if self.chunked else UntilClose()

    def forwarded(self, *, chunked: bool = False, connection: bytes = b"") -> bytes:
        if self.status == 101:
            connection = _UPGRADE % self._own.get(b"upgrade", b"")
        framing = _LENGTH % self.length if self.length is not None else _CHUNKED if chunked else b""
        return b"HTTP/1.1 %d %b%b\r\n%b%b\r\n" % (self.status, self._phrase, self._passed, framing, connection)
