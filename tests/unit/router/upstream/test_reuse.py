"""Upstream connections: when they are reused, and when a request may be sent again."""

from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer
from itertools import count

import pytest

from tests.unit.router.rig import OK, limits, request, until


async def warmed(rig):
    """A program, a client, and the pooled connection that served that client once."""
    program = await rig.program()
    client, peer = await rig.client(request()), await program.accept()
    await peer.answer()
    await client.message()
    return program, client, peer


@limits(pooled_s=60)
async def test_clients_share_a_pooled_connection(rig):
    program, _, peer = await warmed(rig)
    another = await rig.client(request())
    await peer.answer()
    assert ((await another.message()).status, len(program.peers)) == (200, 1)


@limits(pooled_s=60)
async def test_connections_are_not_reused_across_attempts(rig):
    program, client, old = await warmed(rig)
    rig.table.open("c1.default", "a2", program.address)
    client.send(request())
    await (await program.accept()).answer()
    assert ((await client.message()).status, await old.rest()) == (200, b"")


@limits(pooled_s=0.05)
async def test_idle_connection_is_closed(rig):
    _, _, peer = await warmed(rig)
    assert await peer.rest() == b""


@limits(pooled_s=60)
async def test_get_on_a_stale_connection_is_sent_again_but_only_once(rig):
    program, client, stale = await warmed(rig)
    client.send(request("GET /again"))
    await stale.message()
    stale.close()
    fresh = await program.accept()
    assert (await fresh.message()).line == "GET /again HTTP/1.1"
    fresh.close()
    assert ((await client.message()).error, len(program.peers)) == ((502, "NoResponse"), 2)


@limits(pooled_s=60)
@pytest.mark.parametrize(
    ("data", "reply"),
    [(request("POST /"), b""), (request("PUT /", "Content-Length: 1", body=b"x"), b""), (request(), b"HT")],
    ids=["not idempotent", "has a body", "partly answered"],
)
async def test_request_that_may_have_had_an_effect_is_not_sent_again(rig, data, reply):
    program, client, peer = await warmed(rig)
    client.send(data)
    await peer.answer(reply)
    peer.close()
    assert ((await client.message()).error, len(program.peers)) == ((502, "NoResponse"), 1)


async def test_bytes_after_a_response_reach_nobody(rig):
    client, peer = await rig.connected(request())
    await peer.answer(OK + OK)
    assert await peer.rest() == b""
    client.writer.write_eof()
    assert await client.rest() == OK


@limits(pooled_s=60)
@pytest.mark.parametrize("protocol", ["HTTP/1.0", "HTTP/1.1"])
@pytest.mark.parametrize("server", [HTTPServer, ThreadingHTTPServer])
async def test_burst_of_waiters_is_served_once_each_by_http_server(rig, server, protocol):
    counter = count()

    class Counter(BaseHTTPRequestHandler):
        protocol_version = protocol
        wbufsize = -1

        def do_POST(self):
            self.send_response(200)
            self.send_header("Content-Length", "3")
            self.end_headers()
            self.wfile.write(b"%03d" % next(counter))

    clients = [await rig.client(request("POST /")) for _ in range(100)]
    await until(lambda: rig.table.waiting == 100)
    rig.threaded_program(server, Counter)
    assert sorted([int((await client.message()).body) for client in clients]) == list(range(100))

    clients[0].send(request("POST /"))
    assert (await clients[0].message()).body == b"100"
