"""However an HTTP/2 request is made, a program reads one request, and the one that the router read."""

import random

import h11

from berth.router.errors import HttpError, ParseError
from berth.router.http.heads import RequestHead
from berth.router.http.sender import Sender
from berth.router.http.versions import request_as_text, response_as_fields, trailers_as_text

NAMES = b"a cookie cookie content-length transfer-encoding host connection te upgrade expect x-forwarded-for".split()
VALUES = b"1 0 05 a=1 chunked trailers close a.b".split()
POISON = [b"\r\n", b"\n", b"\r", b"\0", b" ", b"\t", b":", b",", b"\xff", b"\r\n\r\nGET / HTTP/1.1\r\nHost: a\r\n\r\n"]
POISON += [b"\r\ntransfer-encoding: chunked", b"\ncontent-length: 7", b" HTTP/1.1\r\nb:"]


def spoilt(rng, text):
    if rng.random() > 0.04:
        return text
    at = rng.randint(0, len(text))
    return text[:at] + rng.choice(POISON) + text[at:]


def some_fields(rng):
    return [(spoilt(rng, rng.choice(NAMES)), spoilt(rng, rng.choice(VALUES))) for _ in range(rng.randint(0, 3))]


def read_as_program(data):
    program, events = h11.Connection(h11.SERVER), []
    program.receive_data(data)
    while not isinstance(event := program.next_event(), h11.EndOfMessage):
        assert event is not h11.NEED_DATA
        events.append(event)
    assert program.trailing_data[0] == b""
    return events[0], b"".join(piece.data for piece in events[1:]), event.headers


def test_program_reads_exactly_the_request_that_was_sent():
    rng, passed = random.Random(9113), 0
    for _ in range(6000):
        pseudo = {b":method": b"POST", b":scheme": b"https", b":authority": b"a.b", b":path": b"/x"}
        pseudo = {name: spoilt(rng, value) for name, value in pseudo.items()}
        others, has_body = some_fields(rng), rng.random() < 0.6
        try:
            head = RequestHead(request_as_text([*pseudo.items(), *others], has_body=has_body), Sender(b"::1"))
            trailers = trailers_as_text(some_fields(rng))
        except (ParseError, HttpError):
            continue
        passed += 1
        body = b"x" * (3 if head.chunked else head.length or 0)
        request, read, after = read_as_program(
            head.forwarded + (b"3\r\nxxx\r\n0\r\n%b\r\n" % trailers if head.chunked else body)
        )

        assert (request.method, request.target, read) == (pseudo[b":method"], pseudo[b":path"], body)
        assert has_body or not body
        names = [name for name, _ in request.headers]
        assert (b"transfer-encoding" in names) + names.count(b"content-length") <= 1
        assert not {b"connection", b"upgrade", b"te"} & set(names)
        assert [value for name, value in request.headers if name == b"x-forwarded-for"] == [b"::1"]
        assert not {b"content-length", b"transfer-encoding", b"host", b"x-forwarded-for"} & set(dict(after))
        if crumbs := [value for name, value in others if name == b"cookie"]:
            assert dict(request.headers)[b"cookie"] == b"; ".join(crumbs).strip()
    assert passed > 1000


def test_response_keeps_repeated_and_empty_fields():
    head = b"HTTP/1.1 200 A: b\r\nSet-Cookie: a: 1\r\nEmpty: \r\nSet-Cookie: b\r\n\r\n"
    expected = [(b":status", b"200"), (b"Set-Cookie", b"a: 1"), (b"Empty", b""), (b"Set-Cookie", b"b")]
    assert response_as_fields(head) == expected
