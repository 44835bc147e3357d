"""Clients in HTTP/2, and programs in HTTP/1.1."""

import asyncio
import os

import pytest
from h2.errors import ErrorCodes
from h2.settings import SettingCodes
from hyperframe.frame import GoAwayFrame

from berth.router.downstream.http2 import connection
from tests.unit.router.http2 import Http2Client, fields
from tests.unit.router.rig import HOST, OK, limits, until

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
KERNEL_BYTES = 32 * 2**20
"""More than the sockets on the way can hold."""


@pytest.fixture
async def client(rig):
    return await Http2Client.of(rig)


@pytest.fixture
async def program(rig):
    return await rig.program()


async def test_request_reaches_the_program_in_http_1_with_its_cookies_rejoined(client, program):
    stream = client.open("GET", "/a?b", ("cookie", "a=1"), ("accept", "*/*"), ("cookie", "b=2"), ("te", "trailers"))
    response = b"HTTP/1.1 201 Made\r\nKeep-Alive: 5\r\nX-Mixed-Case: Yes\r\nContent-Length: 2\r\n\r\nok"
    seen = await (await program.accept()).answer(response)
    assert seen.line == "GET /a?b HTTP/1.1"
    assert seen.fields == {
        "host": f"{HOST}.localhost",
        "accept": "*/*",
        "cookie": "a=1; b=2",
        "x-forwarded-for": "127.0.0.1",
        "x-forwarded-host": f"{HOST}.localhost",
        "x-forwarded-proto": "http",
    }
    answer = await client.answer(stream)
    assert (answer.fields, answer.body) == ({":status": "201", "x-mixed-case": "Yes", "content-length": "2"}, b"ok")


async def test_both_bodies_stream_at_once_and_end_in_trailers(client, program):
    stream = client.open("POST", "/", ("expect", "100-continue"), end=False)
    server, answer = await program.accept(), client.answers[stream]
    assert (await server.head()).fields["transfer-encoding"] == "chunked"
    server.send(b"HTTP/1.1 103 Early Hints\r\n\r\n" + CHUNKED)
    for word in (b"one", b"two"):
        client.send(stream, word)
        server.send(await server.read(8))
        await until(lambda word=word: answer.body.endswith(word))
    client.session.send_headers(stream, [("sum", "1"), ("x-forwarded-for", "1.2.3.4")], end_stream=True)
    client.flush()
    assert await server.through(b"\r\n\r\n") == b"0\r\nsum: 1\r\n\r\n"
    server.send(b"0\r\nSum:  2 \r\nKeep-Alive: 1\r\n\r\n")
    await client.answer(stream)
    assert (answer.informational, answer.body, answer.trailers) == ([100, 103], b"onetwo", {"sum": "2"})

    client.open()
    assert (await server.head()).line == "GET / HTTP/1.1"


@pytest.mark.parametrize(
    ("method", "response", "body"),
    [
        ("HEAD", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n", b""),
        ("GET", b"HTTP/1.1 204 None\r\nContent-Length: 9\r\n\r\n", b""),
        ("GET", b"HTTP/1.0 200 OK\r\n\r\nto the end", b"to the end"),
        ("GET", CHUNKED + b"2\r\nok\r\n0\r\n\r\n", b"ok"),
    ],
)
async def test_every_framing_of_a_response_ends_its_stream(client, program, method, response, body):
    stream, server = client.open(method), await program.accept()
    await server.answer(response)
    server.close()
    answer = await client.answer(stream)
    assert (answer.ended, answer.reset, answer.body) == (True, None, body)


async def test_response_that_is_cut_short_resets_its_stream_alone(client, program):
    cut, server = client.open(), await program.accept()
    await server.answer(CHUNKED + b"2\r\nok\r\n")
    await until(lambda: client.answers[cut].body)
    server.close()
    assert (await client.answer(cut)).reset == ErrorCodes.INTERNAL_ERROR
    assert (await client.answer(client.open(host="x" * 64))).error == (404, "NotFound")


async def test_cancelling_a_stream_ends_its_request_wherever_it_is(rig, client, program):
    waiting, delivered = client.open(host="asleep.default"), client.open("POST", end=False)
    server = await program.accept()
    await server.head()
    assert (rig.agent.hosts, rig.agent.attempts) == ({"asleep.default"}, {"a1"})
    client.cancel(waiting)
    client.cancel(delivered)
    assert await server.rest() == b""
    assert rig.agent.hosts == rig.agent.attempts == set()


async def test_slow_streams_are_bounded_and_hold_up_no_other(rig, client, program):
    asleep = client.open("POST", end=False, host="asleep.default")
    unread, upload = client.open(), client.open("POST", end=False)
    client.unread.add(unread)
    sender, deaf = await program.accept(), await program.accept()
    await sender.answer(b"HTTP/1.1 200 OK\r\n\r\n")
    floods = await asyncio.gather(client.flood(asleep), client.flood(upload), sender.flood())
    assert floods[0] < 2**16
    assert max(floods) < KERNEL_BYTES

    quick = client.open()
    await (await program.accept()).answer()
    assert (await client.answer(quick)).body == b"ok"

    client.unread.clear()
    client.session.increment_flow_control_window(2**28, unread)
    client.send(upload, b"", end=True)
    sender.close()
    assert len((await client.answer(unread)).body) == floods[2]
    assert len((await deaf.message()).body) == floods[1]


async def test_large_responses_take_turns_on_a_slow_connection(rig, program):
    client = await Http2Client.of(rig, window=1)
    client.session.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 2**30})
    client.unread |= {first := client.open(), second := client.open()}
    for server in (await program.accept(), await program.accept()):
        await server.answer(b"HTTP/1.1 200 OK\r\n\r\n")
        await server.flood()
    bodies = [client.answers[stream].body for stream in (first, second)]
    for turn in range(2, 10):
        client.session.increment_flow_control_window(2**16)
        client.flush()
        await until(lambda turn=turn: sum(map(len, bodies)) == turn * 2**16)
    assert min(map(len, bodies)) >= 3 * 2**16


async def test_large_bodies_cross_nodes_whole(rig, far, client):
    program, data = await far.program(), os.urandom(2**20)
    rig.table.set_remote(HOST, [far.endpoint()])
    stream = client.open("PUT", "/", ("content-length", str(len(data))), end=False)
    server = await program.accept()
    _, seen = await asyncio.gather(client.upload(stream, data), server.message())
    client.send(stream, b"", end=True)
    server.send(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(data), seen.body))
    assert (await client.answer(stream)).body == data


@limits(linger_s=0.01)
async def test_client_that_is_answered_early_is_told_to_stop_sending(client, program):
    stream, server = client.open("POST", end=False), await program.accept()
    await server.head()
    server.send(OK)
    answer = await client.answer(stream)
    await until(lambda: answer.reset is not None)
    assert (answer.body, answer.reset, await server.rest()) == (b"ok", ErrorCodes.NO_ERROR, b"")


@pytest.mark.parametrize(
    "request_fields",
    [
        fields("GET", "/", ("a", "b\r\nx-forwarded-for: 1.2.3.4")),
        fields("GET", "/ HTTP/1.1\r\n\r\nGET /"),
        fields("GET /a", "/"),
        fields("GET", "/", ("transfer-encoding", "chunked")),
        fields("GET", "/", ("connection", "upgrade"), ("upgrade", "websocket")),
        fields("POST", "/", ("content-length", "5")),
        fields("POST", "/", ("content-length", "five")),
        fields("GET", "/", ("Upper", "case")),
        fields("GET", "/", (":path", "/again")),
        fields()[1:],
        fields("GET", "/", ("host", "other.default")),
        fields("GET", "http://other.default/"),
    ],
)
async def test_malformed_request_wakes_nothing(rig, client, request_fields):
    client.session.send_headers(1, request_fields, end_stream=True)
    client.flush()
    answer = await client.answer(1)
    assert answer.reset or answer.error == (400, "BadRequest")
    assert rig.agent.calls == []
    assert (await client.answer(client.open(host="x" * 64))).error == (404, "NotFound")


async def test_body_longer_than_its_length_cannot_become_a_second_request(client, program):
    stream, server = client.open("POST", "/", ("content-length", "2"), end=False), await program.accept()
    await server.head()
    client.send(stream, b"okGET /smuggled HTTP/1.1\r\nHost: a\r\n\r\n", end=True)
    assert await server.rest() == b""
    assert ((await client.answer(stream)).reset, client.goaway) == (ErrorCodes.PROTOCOL_ERROR, None)


async def test_large_head_is_refused_and_a_huge_one_ends_the_connection(client):
    assert (await client.answer(client.open("GET", "/", *[("a", "b" * 1000)] * 40))).error == (431, "HeadTooLarge")
    client.open("GET", "/", *[("a", "b" * 1000)] * 70)
    await until(lambda: client.closed)


@limits(streams=4, connections=2)
async def test_streams_are_bounded_for_a_connection_and_for_the_router(rig, client):
    streams = [client.open() for _ in range(3)]
    assert (await client.answer(streams[2])).error == (503, "TooManyConnections")
    assert (rig.table.waiting, client.session.remote_settings.max_concurrent_streams) == (2, 4)


@limits(streams=2)
async def test_stream_too_many_is_refused_alone(rig, client):
    client.session.remote_settings.pop(SettingCodes.MAX_CONCURRENT_STREAMS, None)  # As before it has read them.
    streams = [client.open() for _ in range(3)]
    assert (await client.answer(streams[2])).reset == ErrorCodes.REFUSED_STREAM
    await until(lambda: rig.table.waiting == 2)


async def test_client_that_says_goaway_still_gets_its_answer(client, program):
    stream, server = client.open(), await program.accept()
    client.peer.send(GoAwayFrame().serialize())
    assert (await client.answer(client.open(host="x" * 64))).status == 404
    await server.answer()
    await until(lambda: client.closed)
    assert (client.answers[stream].body, client.goaway) == (b"ok", ErrorCodes.NO_ERROR)


async def test_burst_on_one_connection_lets_another_be_served(rig, client, monkeypatch):
    monkeypatch.setattr(connection, "PASS_S", 0)
    other = await Http2Client.of(rig)
    for _ in range(2000):
        client.session.increment_flow_control_window(1)
    behind = client.open(host="x" * 64)
    assert (await other.answer(other.open(host="x" * 64))).status == 404
    assert not client.answers[behind].fields
    assert (await client.answer(behind)).status == 404


@limits(resets=10, resets_per_s=1)
async def test_flood_of_resets_wakes_nothing_and_ends_the_connection(rig, client):
    for stream in range(1, 100, 2):
        client.session.send_headers(stream, fields(), end_stream=True)
        client.session.reset_stream(stream)
    client.flush()
    await until(lambda: client.closed)
    assert (rig.agent.calls, client.goaway) == ([], ErrorCodes.ENHANCE_YOUR_CALM)


@limits(stall_s=0.01, keep_alive_s=0.3)
async def test_stalled_streams_and_then_the_idle_connection_are_ended(rig, client, program):
    unread, sender = client.open(), await program.accept()
    client.unread.add(unread)
    await sender.answer(b"HTTP/1.1 200 OK\r\n\r\n" + bytes(2**17))
    unsent = client.open("POST", end=False)
    assert (await client.answer(unsent)).error == (408, "RequestTimeout")
    assert (await client.answer(unread)).reset == ErrorCodes.CANCEL
    await until(lambda: client.closed)
    assert client.goaway == ErrorCodes.NO_ERROR


async def test_stopping_router_answers_each_stream(rig, client, program):
    waiting, delivered = client.open(host="asleep.default"), client.open()
    await (await program.accept()).head()
    await rig.router.close()
    assert (await client.answer(waiting)).error == (503, "ShuttingDown")
    assert (await client.answer(delivered)).error == (502, "ShuttingDown")


@limits(connections=1)
async def test_client_that_is_one_too_many_is_told_in_its_own_protocol(rig, client):
    client.open()  # An idle client would lose its place.
    await until(lambda: rig.table.waiting)
    extra = await Http2Client.of(rig)
    assert (await extra.answer(extra.open())).error == (503, "TooManyConnections")
