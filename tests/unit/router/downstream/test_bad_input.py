"""Malformed messages, slow peers and too many of them."""

import socket

import pytest

from berth.model.errors import Unavailable
from berth.router.server import Router
from tests.unit.router.rig import limits, request, until

CHUNKED = "Transfer-Encoding: chunked"

BAD_HEADS = {
    "length and chunks": request("POST /", "Content-Length: 4", CHUNKED),
    "chunks and length": request("POST /", CHUNKED, "Content-Length: 4"),
    "two lengths": request("POST /", "Content-Length: 4", "Content-Length: 5"),
    "signed length": request("POST /", "Content-Length: +4"),
    "huge length": request("POST /", "Content-Length: " + "9" * 5000),
    "chunked twice": request("POST /", CHUNKED, CHUNKED),
    "other coding": request("POST /", "Transfer-Encoding: gzip, chunked"),
    "empty coding": request("POST /", "Transfer-Encoding: "),
    "chunks in 1.0": request("POST /", CHUNKED, version="1.0"),
    "space before colon": request("POST /", "Transfer-Encoding : chunked"),
    "folded line": request("GET /", "A: b", " c"),
    "bare LF": request("GET /", "A: b\nContent-Length: 4"),
    "bare CR": request("GET /", "A: b\rContent-Length: 4"),
    "only LF": request().replace(b"\r", b""),
    "two hosts": request("GET /", "Host: other.default"),
    "no host": b"GET / HTTP/1.1\r\n\r\n",
    "no version": b"GET /\r\n\r\n",
}


@pytest.mark.parametrize("data", BAD_HEADS.values(), ids=BAD_HEADS)
async def test_malformed_head_is_refused_and_wakes_nothing(rig, data):
    client = await rig.client(data)
    assert ((await client.message()).error, await client.rest()) == ((400, "BadRequest"), b"")
    assert rig.agent.calls == []


@pytest.mark.parametrize(
    "body",
    [
        b"1\r\nab\r\n",
        b"0x1\r\n",
        b"-1\r\n",
        b"1\na\r\n",
        b"1;a\rb\r\n",
        b"0\r\nGET / HTTP/1.1\r\n",
        b"1" * 9000,
    ],
    ids=lambda body: repr(body[:12]),
)
async def test_malformed_chunk_is_not_passed_on(rig, body):
    client, program = await rig.connected(request("POST /", CHUNKED))
    await program.head()
    client.send(body)
    assert ((await client.message()).error, await program.rest()) == ((400, "BadRequest"), b"")


async def test_body_cut_short_is_not_completed(rig):
    client, program = await rig.connected(request("POST /", CHUNKED, body=b"1\r\na\r\n"))
    await program.through(b"1\r\na\r\n")
    client.writer.write_eof()
    assert ((await client.message()).error, await program.rest()) == ((400, "BadRequest"), b"")


@pytest.mark.parametrize(
    "response",
    [
        b"SSH-2.0-x\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nnot a chunk\r\n",
        b"HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: chat\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nA: " + b"a" * 40_000,
    ],
    ids=["not HTTP", "two lengths", "bad chunk", "unasked upgrade", "huge head"],
)
async def test_malformed_response_gives_502(rig, response):
    client, program = await rig.connected(request())
    await program.answer(response)
    assert (await client.message()).error == (502, "BadResponse")


@pytest.mark.parametrize("host", ["localhost:7401", "127.0.0.1:7401", "[::1]:7401", "a" * 64 + ".default", ""])
async def test_host_that_names_nothing_is_told_how_to_name_an_actor(rig, host):
    answer = await rig.ask(f"GET / HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
    assert (answer.error, rig.agent.calls) == ((404, "NotFound"), [])
    assert b"NAME.default.localhost" in answer.body


async def test_refusal_of_head_has_no_body(rig):
    client = await rig.client(b"HEAD / HTTP/1.0\r\n\r\n")
    assert ((await client.head()).status, await client.rest()) == (404, b"")


async def test_connect_is_refused(rig):
    assert (await rig.ask(request("CONNECT c1.default:80"))).error == (501, "NotImplemented")


async def test_oversized_head_is_refused(rig):
    assert (await rig.ask(request("GET /", "A: " + "a" * 200_000))).error == (431, "HeadTooLarge")


@limits(head_s=0.3, keep_alive_s=0.1)
async def test_slow_silent_and_idle_clients_are_let_go(rig):
    slow, silent = await rig.client(b"GET / HT"), await rig.client()
    idle = await rig.client(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
    await idle.message()
    assert (await slow.message()).error == (408, "RequestTimeout")
    assert (await silent.rest(), await idle.rest()) == (b"", b"")


@limits(stall_s=0.1)
async def test_stalled_upload_is_given_up(rig):
    client, _ = await rig.connected(request("POST /", "Content-Length: 2", body=b"a"))
    assert (await client.message()).error == (408, "RequestTimeout")


@limits(stall_s=0.1)
async def test_client_that_never_reads_cannot_keep_an_attempt_busy(rig):
    _, program = await rig.connected(request())
    await program.answer(b"HTTP/1.1 200 OK\r\n\r\n" + bytes(2**26))
    await until(lambda: rig.agent.calls == ["busy a1", "idle a1"])


@limits(connections=1)
async def test_connection_past_the_limit_is_told_so(rig):
    await rig.waiter()
    assert (await rig.ask(request())).error == (503, "TooManyConnections")


@limits(connections=8)
async def test_connections_with_half_a_head_make_way_and_one_with_a_request_never_does(rig):
    waiter = await rig.waiter("a.other")
    for _ in range(30):
        await rig.client(b"GET / HTTP/1.1\r\nHo")

    await rig.waiter("a.late")
    await (await (await rig.program("a2", "a.other")).accept()).answer()
    assert (await waiter.message()).status == 200


async def test_port_in_use_is_explained(rig):
    with pytest.raises(Unavailable, match=f"127.0.0.1:{rig.port}: Address already in use"):
        await Router(rig.table).listen("127.0.0.1", rig.port)


async def test_loopback_is_served_on_ipv6_too(rig):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    client = await rig.client(b"GET / HTTP/1.0\r\n\r\n", address="::1")
    assert (await client.message()).status == 404
