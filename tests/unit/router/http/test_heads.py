"""The patterns that spare most heads the parser change nothing, and no head gets a field past the rewriting."""

import re
from unittest.mock import patch

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.router.errors import HttpError, ParseError
from berth.router.http import syntax
from berth.router.http.heads import RequestHead, ResponseHead
from berth.router.http.sender import Sender

REQUEST = (
    b"POST /a?b HTTP/1.1\r\nHost: a.b\r\nA: b c\r\nConnection: keep-alive\r\nContent-Length: 12\r\n"
    b"Authorization: Bearer berth_actor_1\r\n\r\n"
)
RESPONSE = b"HTTP/1.1 200 OK\r\nA: b c\r\nTransfer-Encoding: chunked\r\nConnection: keep-alive\r\n\r\n"
NOTHING = re.compile(b"(?!)")

VALUES = {
    "Content-Length": ["0", "12", "007", "+1", "1 1", "0x1", "9" * 19, "9" * 20, "0" * 30 + "1"],
    "Transfer-Encoding": ["chunked", "Chunked", "gzip", "gzip, chunked", "chunked, gzip"],
    "Connection": ["close", "keep-alive", "Keep-Alive", "upgrade", "A, close", "content-length, host", ","],
    "Upgrade": ["websocket", "h2c"],
    "Host": ["a.b", "c.d.p80:1"],
    "Expect": ["100-continue"],
    "Authorization": ["Bearer berth_actor_1", "bearer   berth_actor_2", "Basic x"],
    "X-Berth-Token": ["berth_actor_3"],
    **{name: ["192.0.2.1"] for name in ("X-Forwarded-For", "X_Forwarded_For", "X-Real-IP", "Forwarded")},
    **{name: ["x"] for name in ("TE", "Keep-Alive", "Proxy-Authorization", "Proxy-Connection", "X-Forwarded-Host")},
    **{name: ["b", "", "Host: c.d", "\xe9"] for name in ("A", "Tea", "Content-Lengths", "X-Host", "a.b")},
}


def mostly(usual, *others):
    return st.sampled_from([usual] * (8 * len(others)) + list(others))


@st.composite
def fields(draw):
    name = draw(st.sampled_from(list(VALUES)))
    spelt = draw(st.sampled_from([name, name.lower(), name.upper()]))
    colon, end = draw(mostly(": ", ":", ":  ", ":\t", " : ")), draw(mostly("\r\n", " \r\n", "\t\r\n", "\n", "\r\n "))
    return spelt + colon + draw(st.sampled_from(VALUES[name])) + end


def heads(*first_lines):
    lines = st.tuples(st.sampled_from(first_lines), st.lists(fields(), max_size=5).map("".join))
    return lines.map(lambda parts: f"{parts[0]}\r\n{parts[1]}\r\n".encode("latin-1"))


requests = heads("GET / HTTP/1.1\r\nHost: a.b", "POST /a?b HTTP/1.1\r\nhost: a.b", "PUT / HTTP/1.0", "HEAD / HTTP/1.1")
responses = heads("HTTP/1.1 200 OK", "HTTP/1.0 404 Not Found", "HTTP/1.1 204 ", "HTTP/1.1 101 X", "HTTP/1.1 304")
examples = settings(derandomize=True, deadline=None, max_examples=400, database=None)


def request(head):
    return RequestHead(head, Sender(b"::1"))


def outcome(read, head):
    try:
        return {name: vars(v) if name == "provenance" and v else v for name, v in vars(read(head)).items()}
    except (ParseError, HttpError) as error:
        return type(error)


def without_patterns():
    return patch.multiple(syntax, _CANONICAL_REQUEST=NOTHING, _CANONICAL_RESPONSE=NOTHING)


def assert_read_as_by_the_parser(read, some_heads):
    with without_patterns():
        parsed = {head: outcome(read, head) for head in some_heads}
    assert [head for head in some_heads if outcome(read, head) != parsed[head]] == []


def test_usual_heads_need_no_parser():
    with patch.multiple(syntax, HttpRequestParser=None, HttpResponseParser=None):
        assert (request(REQUEST).host, ResponseHead(RESPONSE).status) == ("a.b", 200)


@pytest.mark.parametrize(("read", "head"), [(request, REQUEST), (ResponseHead, RESPONSE)], ids=["request", "response"])
def test_any_byte_in_any_place_is_read_as_by_the_parser(read, head):
    pieces = [b"", *(bytes([byte]) for byte in range(256))]
    places = range(len(head) - len(b"\r\n\r\n") + 1)
    changed = [head[:at] + piece + head[at + cut :] for at in places for cut in (0, 1) for piece in pieces]
    assert_read_as_by_the_parser(read, changed)


@examples
@given(requests, responses)
def test_any_fields_are_read_as_by_the_parser(request_head, response_head):
    assert_read_as_by_the_parser(request, [request_head])
    assert_read_as_by_the_parser(ResponseHead, [response_head])


@examples
@given(requests)
def test_another_parser_finds_in_a_forwarded_request_just_what_the_router_meant(data):
    try:
        head = request(data)
    except ParseError:
        return
    program = h11.Connection(h11.SERVER)
    program.receive_data(head.forwarded)
    seen = program.next_event().headers
    expected = {b"x-forwarded-proto": b"http"}
    if head.chunked:
        expected[b"transfer-encoding"] = b"chunked"
    if head.length is not None:
        expected[b"content-length"] = b"%d" % head.length
    if head.upgrade:
        expected |= {b"connection": b"Upgrade", b"upgrade": head.upgrade}
    passed = {b"a", b"tea", b"content-lengths", b"x-host", b"a.b", b"authorization"}
    once = [b"host", b"x-forwarded-for", b"x-forwarded-host"]
    assert [name for name, _ in seen if name in once] == once
    assert sorted(field for field in seen if field[0] not in (*passed, *once)) == sorted(expected.items())
    assert b"berth_actor_" not in head.forwarded
    assert program.trailing_data[0] == b""


@pytest.mark.parametrize(
    ("written", "host", "port"),
    [
        ("3000-a-b.c.p.localhost:7401", "a-b.c", 3000),
        ("3000-a.c.localhost", "3000-a.c", None),
        ("3000-a.c.p80.localhost", "3000-a.c", 80),
        ("0-a.c.p.localhost", "", 0),
    ],
)
def test_the_port_comes_first_only_before_a_third_label_p(written, host, port):
    head = RequestHead(f"GET / HTTP/1.1\r\nHost: {written}\r\n\r\n".encode(), Sender(b"::1"))

    assert (head.host, head.port) == (host, port)
