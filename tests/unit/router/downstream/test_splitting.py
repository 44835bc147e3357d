"""However the two byte streams are cut into packets, the same messages come out."""

import asyncio
from itertools import cycle

import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.unit.router.rig import Rig, request, until

TRAILER = b"Digest: abc\r\n"

pieces = st.lists(st.binary(min_size=1, max_size=40) | st.sampled_from([b"\r\n", b"0\r\n\r\n"]), max_size=4)
bodies = st.tuples(st.sampled_from(["sized", "chunked", "trailers"]), pieces)
sizes = st.lists(st.integers(1, 9) | st.integers(1, 400), min_size=1, max_size=8)


def framed(framing, pieces):
    """The last header line, the blank line and the body."""
    if framing == "sized":
        return b"Content-Length: %d\r\n\r\n%b" % (sum(map(len, pieces)), b"".join(pieces))
    chunks = b"".join(b"%X;x=1\r\n%b\r\n" % (len(piece), piece) for piece in pieces)
    trailers = TRAILER + b"Content-Length: 1\r\n" if framing == "trailers" else b""
    return b"Transfer-Encoding: chunked\r\n\r\n%b0\r\n%b\r\n" % (chunks, trailers)


def meaning(framing, pieces):
    return b"".join(pieces), TRAILER if framing == "trailers" else b""


async def dribble(peer, data, sizes):
    for size in cycle(sizes):
        if not data:
            return
        peer.send(data[:size])
        data = data[size:]
        for _ in range(2):  # One turn of the loop sends the piece, and in the next the router reads it.
            await asyncio.sleep(0)


async def converse(exchanges, request_sizes, response_sizes):
    async with Rig(pooled_s=60) as rig, asyncio.TaskGroup() as tasks:
        program, client = await rig.program(), await rig.client()
        pipeline = b"".join(request("POST /")[:-2] + framed(*upload) for upload, _ in exchanges)
        tasks.create_task(dribble(client, pipeline, request_sizes))
        peer = await program.accept()
        for upload, download in exchanges:
            seen = await peer.message()
            assert (seen.body, seen.trailers) == meaning(*upload)
            await dribble(peer, b"HTTP/1.1 103 X\r\n\r\nHTTP/1.1 200 OK\r\n" + framed(*download), response_sizes)
            hint, answer = await client.head(), await client.message()
            assert (hint.status, answer.status) == (103, 200)
            assert (answer.body, answer.trailers) == meaning(*download)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.lists(st.tuples(bodies, bodies), min_size=1, max_size=4), sizes, sizes)
def test_pipelined_messages_survive_any_split(exchanges, request_sizes, response_sizes):
    uvloop.run(converse(exchanges, request_sizes, response_sizes))


async def relayed(ask, head, body, *, whole):
    """What the client gets, whether the program's connection is kept, and whether the client's is."""
    async with Rig(pooled_s=60) as rig:
        client, peer = await rig.connected(ask)
        await peer.answer(head + body if whole else head)
        answer = await client.through(b"\r\n\r\n")
        if not whole:
            peer.send(body)
        answer += await client.read(len(body))
        await until(lambda: "idle a1" in rig.agent.calls)
        kept = bool(rig.table._routes["c1.default"].exclusive.pool._idle)
        client.send(b"GET / HTTP/1.0\r\n\r\n")
        return answer, kept, await client.rest()


@pytest.mark.parametrize("version", ["1.0", "1.1"])
@pytest.mark.parametrize("start", ["1.1 200 OK", "1.1 400 No", "1.0 200 OK", "1.1 200 OK\r\nConnection: close"])
@pytest.mark.parametrize("field", ["A: b", "Connection: close", "Connection: keep-alive", "Content-Length: 1"])
async def test_response_in_one_read_is_treated_like_one_in_two(version, start, field):
    ask = request("POST /", field, version=version, body=b"x" if "Length" in field else b"")
    head = f"HTTP/{start}\r\nContent-Length: 2\r\n\r\n".encode()
    assert await relayed(ask, head, b"ok", whole=True) == await relayed(ask, head, b"ok", whole=False)


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 204), ("GET", 304)])
async def test_body_where_none_may_be_is_not_passed_on(rig, method, status):
    client, peer = await rig.connected(request(f"{method} /"))
    await peer.answer(b"HTTP/1.1 %d X\r\nContent-Length: 2\r\n\r\nno" % status)
    await client.head()
    client.writer.write_eof()
    assert (await client.rest(), await peer.rest()) == (b"", b"")
