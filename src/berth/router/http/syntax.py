"""The syntax of a head: where it ends, the parts of its first line, and its fields in canonical form.

In that form each field is CRLF, its name, a colon, one space and its value, with no other white space around the
value. No next hop can read it in two ways, and a field can be found by searching for it.

Nearly every head is sent in that form, and one match of a strict pattern proves it. All others go to httptools, which
calls back for each field and takes several times as long. The patterns match nothing that it would read differently.
"""

import re
from collections.abc import Sequence

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, HttpResponseParser

from berth.router.errors import ParseError

_BLANK_LINE = re.compile(rb"\n\r?\n")
_FIELDS = rb"((?:\r\n[-0-9A-Z_a-z]++: [!-~][ -~]*+(?<! ))*)\r\n\r\n"
_CANONICAL_REQUEST = re.compile(rb"(GET|POST|PUT|PATCH|DELETE|HEAD|OPTIONS) (/[!-~]*+) HTTP/(1\.[01])" + _FIELDS)
_CANONICAL_RESPONSE = re.compile(rb"HTTP/(1\.[01]) ([2-9]\d\d) ([ -~]*+)" + _FIELDS)


def head_length(data: bytes, limit: int) -> int:
    """The length of the head that `data` begins with; 0 if none ends within `limit` bytes."""
    blank = _BLANK_LINE.search(data, 0, limit)
    return blank.end() if blank else 0


def check_start(data: bytes) -> None:
    """Refuse an unfinished head that can never become a request."""
    _feed(HttpRequestParser(None), data[:64])


def split_request(head: bytes) -> Sequence[bytes]:
    """The method, the target, the version and the fields."""
    if canonical := _CANONICAL_REQUEST.fullmatch(head):
        return canonical.groups()
    parts = _Parts()
    parser = HttpRequestParser(parts)
    _feed(parser, head)
    return parser.get_method(), parts.target, _version(parser), b"".join(parts.fields)


def split_response(head: bytes) -> Sequence[bytes]:
    """The version, the status, the reason phrase and the fields."""
    if canonical := _CANONICAL_RESPONSE.fullmatch(head):
        return canonical.groups()
    parts = _Parts()
    parser = HttpResponseParser(parts)
    # Small programs end their lines with a bare LF. That is harmless in a head that is written anew.
    parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True)
    _feed(parser, head)
    version, status = _version(parser), parser.get_status_code()
    if status < 100:
        raise ParseError(f"the status is {status}")
    return version, b"%d" % status, parts.phrase, b"".join(parts.fields)


class _Parts:
    """Takes httptools' calls."""

    def __init__(self) -> None:
        self.target = self.phrase = b""
        self.fields: list[bytes] = []

    def on_url(self, part: bytes) -> None:
        self.target += part

    def on_status(self, part: bytes) -> None:
        self.phrase += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self.fields.append(b"\r\n%b: %b" % (name, value.strip()))


def _feed(parser: HttpRequestParser | HttpResponseParser, head: bytes) -> None:
    try:
        parser.feed_data(head)
    except HttpParserUpgrade:
        pass
    except HttpParserError as error:
        raise ParseError(str(error)) from None


def _version(parser: HttpRequestParser | HttpResponseParser) -> bytes:
    version = parser.get_http_version()
    if version not in ("1.0", "1.1"):
        raise ParseError(f"the version is {version}")
    return version.encode()
