"""What passes through, in both directions, and in what form."""

import asyncio
import hashlib
import random
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from aiohttp import web

from tests.unit.router.rig import OK, request, until

CHUNKED = "Transfer-Encoding: chunked"
UPGRADE = ("Connection: keep-alive, Upgrade", "Upgrade: chat")


async def test_hop_by_hop_fields_are_dropped_and_forwarding_fields_added(rig):
    fields = ["Connection: X-Hop, Content-Length", "X-Hop: 1", "Keep-Alive: 5", "TE: gzip", "X-Kept: 2"]
    fields += ["X-Forwarded-For: 192.0.2.1", "X-Forwarded-Host: other", "Content-Length: 1"]
    client, program = await rig.connected(request("POST /a?b", *fields, host="C1.Default", body=b"x"))
    seen = await program.answer(b"HTTP/1.1 204 Fine\r\nConnection: close, X-Hop\r\nX-Hop: 1\r\nA: b\r\n\r\n")
    assert seen.fields == {
        "host": "C1.Default.localhost:7401",
        "x-kept": "2",
        "content-length": "1",
        "x-forwarded-for": "127.0.0.1",
        "x-forwarded-host": "C1.Default.localhost:7401",
        "x-forwarded-proto": "http",
    }
    assert await client.through(b"\r\n\r\n") == b"HTTP/1.1 204 Fine\r\nA: b\r\n\r\n"


async def test_absolute_target_outranks_host(rig):
    _, program = await rig.connected(request("GET http://c1.default.localhost?q", host="other.default"))
    seen = await program.message()
    assert (seen.line, seen.fields["host"]) == ("GET /?q HTTP/1.1", "c1.default.localhost")


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 304), ("GET", 204)])
@pytest.mark.parametrize("framing", ["Content-Length: 9", CHUNKED, "A: b"])
async def test_response_that_has_no_body_ends_with_its_head(rig, method, status, framing):
    client, program = await rig.connected(request(f"{method} /") + request())
    await program.answer(f"HTTP/1.1 {status} X\r\n{framing}\r\n\r\n".encode())
    await program.answer()
    assert ((await client.head()).status, await client.read(len(OK))) == (status, OK)


async def test_keep_alive_survives_a_response_that_ends_by_closing(rig):
    program = await rig.program()
    client = await rig.client()
    for _ in range(2):
        client.send(request())
        peer = await program.accept()
        await peer.answer(b"HTTP/1.0 200 OK\nServer: sh\n\nall of it")
        peer.close()
        assert (await client.message()).body == b"all of it"


async def test_http_10_client_gets_no_chunks_and_no_interim_responses(rig):
    client, program = await rig.connected(request("GET /", "Connection: keep-alive", version="1.0"))
    await program.answer()
    assert (await client.message()).fields["connection"] == "keep-alive"
    client.send(request("GET /", "Connection: keep-alive", version="1.0"))
    await program.answer(f"HTTP/1.1 103 X\r\n\r\nHTTP/1.1 200 OK\r\n{CHUNKED}\r\n\r\n2\r\nok\r\n0\r\n\r\n".encode())
    assert await client.rest() == b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nok"


async def test_continue_is_sent_once_the_program_is_reached_and_hints_pass(rig):
    client, program = await rig.connected(request("POST /", "Expect: 100-continue", "Content-Length: 2"))
    assert (await client.head()).status == 100
    client.send(b"hi")
    seen = await program.answer(b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + OK)
    assert (seen.body, "expect" in seen.fields) == (b"hi", False)
    assert ((await client.head()).fields, (await client.message()).body) == ({"link": "</a>"}, b"ok")


async def test_half_closed_client_gets_the_whole_of_a_quiet_stream(rig):
    client, program = await rig.connected(request())
    await program.answer(b"HTTP/1.1 200 OK\r\n\r\n")
    await client.head()
    client.writer.write_eof()
    assert await client.read(1) == b"0"
    program.send(b"late")
    program.close()
    assert await client.rest() == b"4\r\nlate\r\n0\r\n\r\n"


@pytest.mark.parametrize("framing", ["Content-Length: 9\r\n\r\nab", f"{CHUNKED}\r\n\r\n2\r\nab\r\n"])
async def test_truncated_response_does_not_look_complete(rig, framing):
    client, program = await rig.connected(request())
    await program.answer(f"HTTP/1.1 200 OK\r\n{framing}".encode())
    await client.through(b"ab")
    program.close()
    with pytest.raises(ConnectionResetError):
        await client.rest()


async def test_slow_client_slows_the_program(rig):
    client, program = await rig.connected(request(version="1.0"))
    await program.answer(b"HTTP/1.1 200 OK\r\n\r\n")
    sent = await program.flood()
    assert sent < 128 * 2**20
    program.close()
    await client.head()
    assert len(await client.rest()) == sent


async def test_slow_program_slows_the_client(rig):
    client, program = await rig.connected(request("PUT /", f"Content-Length: {2**40}"))
    sent = await client.flood()
    assert sent < 128 * 2**20
    await program.head()
    assert await program.read(sent) == bytes(sent)


async def test_early_answer_of_a_program_that_closes_reaches_an_uploading_client(rig):
    class TooLarge(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.send_error(413)

    rig.threaded_program(HTTPServer, TooLarge)
    for _ in range(10):
        answer = await rig.ask(request("PUT /", f"Content-Length: {2**23}", body=bytes(2**23)))
        assert answer.status == 413


async def test_large_body_is_echoed_while_it_is_still_being_sent(rig):
    async def echo(request):
        response = web.StreamResponse()
        await response.prepare(request)
        async for piece in request.content.iter_any():
            await response.write(piece)
        return response

    async def blocks():
        for _ in range(32):
            yield block

    block = random.Random(1).randbytes(2**20)
    await rig.aiohttp_program(echo)
    async with (await rig.session()).post("/", data=blocks()) as response:
        assert hashlib.sha256(await response.read()).digest() == hashlib.sha256(block * 32).digest()


async def test_events_arrive_one_by_one_and_keep_the_attempt_busy(rig):
    events = asyncio.Queue()

    async def stream(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        while event := await events.get():
            await response.write(event)
        return response

    await rig.aiohttp_program(stream)
    async with (await rig.session()).get("/") as response:
        for event in (b"data: 1\n\n", b"data: 2\n\n"):
            events.put_nowait(event)
            assert (await response.content.readuntil(b"\n\n"), rig.agent.attempts) == (event, {"a1"})
        events.put_nowait(None)
        assert (await response.read(), rig.agent.attempts) == (b"", set())


async def test_websocket_keeps_the_attempt_busy_until_it_closes(rig):
    async def echo(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        async for message in socket:
            await socket.send_bytes(message.data)
        return socket

    await rig.aiohttp_program(echo)
    async with (await rig.session()).ws_connect("/") as socket:
        for data in (b"hi", bytes(2**21)):
            await socket.send_bytes(data)
            assert (await socket.receive_bytes(), rig.agent.attempts) == (data, {"a1"})
    await until(lambda: not rig.agent.attempts)


async def test_tunnel_carries_early_bytes_and_a_half_close(rig):
    client, program = await rig.connected(request("GET /", *UPGRADE, body=b"early"))
    await program.answer(b"HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: chat\r\n\r\nhello")
    client.writer.write_eof()
    assert await program.rest() == b"early"
    program.send(b", bye")
    program.close()
    assert ((await client.head()).fields["upgrade"], await client.rest()) == ("chat", b"hello, bye")


@pytest.mark.parametrize(("offer", "passed"), [("chat", "chat"), ("h2c", None)])
async def test_declined_upgrade_is_an_ordinary_request_with_its_body(rig, offer, passed):
    first = request("POST /", "Connection: Upgrade", f"Upgrade: {offer}", "Content-Length: 2", body=b"hi")
    client, program = await rig.connected(first + request("GET /next"))
    seen = await program.answer()
    assert (seen.body, seen.fields.get("upgrade")) == (b"hi", passed)
    assert "x-forwarded-for" in (await program.answer()).fields
    assert await client.read(2 * len(OK)) == OK + OK
