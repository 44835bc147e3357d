"""A worker's HTTP server, driven byte by byte."""

import asyncio
import json
from contextlib import closing
from http import HTTPStatus

import pytest

from berth.stream.worker import http
from tests.unit.router.rig import Peer, request


@pytest.fixture
async def client():
    async def echo(call):
        await call.respond(HTTPStatus.OK, call.body.decode())

    with closing(await http.listen("127.0.0.1", 0, echo)) as server:
        peer = Peer(*await asyncio.open_connection(*server.sockets[0].getsockname()))
        with closing(peer):
            yield peer


async def test_sized_and_chunked_bodies_share_a_connection(client):
    client.send(request("POST /", "Content-Length: 2", "Expect: 100-continue"))
    assert (await client.head()).status == 100
    client.send(b"ab")
    assert json.loads((await client.message()).body) == "ab"
    client.send(request("POST /", "Transfer-Encoding: chunked", body=b"1\r\nc\r\n1\r\nd\r\n0\r\n\r\n"))
    assert json.loads((await client.message()).body) == "cd"


async def test_of_pipelined_requests_the_first_is_served_and_the_connection_closed(client):
    client.send(request() * 2)
    response = await client.message()
    assert (response.status, response.fields["connection"], await client.rest()) == (200, "close", b"")


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (b"\x16\x03\x01", (400, "BadRequest")),
        (request("POST /", "Transfer-Encoding: chunked", body=b"x\r\n"), (400, "BadRequest")),
        (request("GET /", "A: " + "a" * 200), (431, "TooLarge")),
        (request("POST /", "Content-Length: 11", body=bytes(11)), (413, "TooLarge")),
    ],
    ids=["TLS", "bad chunk", "long head", "long body"],
)
async def test_a_bad_request_is_refused_and_its_connection_closed(client, monkeypatch, data, error):
    monkeypatch.setattr(http, "MAX_HEAD_BYTES", 200)
    monkeypatch.setattr(http, "MAX_BODY_BYTES", 10)
    client.send(data)
    assert ((await client.message()).error, await client.rest()) == (error, b"")
