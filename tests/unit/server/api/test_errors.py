"""What the server logs and sends when a route fails."""

import asyncio
from unittest.mock import Mock

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer, make_mocked_request

from berth.server.api.responses import BYTES, errors_as_json, send_stream


@pytest.mark.parametrize(
    ("error", "closing", "logged"),
    [(ConnectionResetError, True, False), (ConnectionResetError, False, True), (KeyError, True, True)],
)
async def test_a_caller_that_has_left_is_no_fault_of_the_servers(caplog, error, closing, logged):
    async def failing(_):
        raise error

    await errors_as_json(make_mocked_request("GET", "/v1/link", transport=Mock(is_closing=lambda: closing)), failing)

    assert ("Traceback" in caplog.text) == logged


async def test_an_internal_error_in_mid_stream_cuts_the_body_and_adds_nothing_to_it(caplog):
    async def chunks():
        yield b"begun"
        raise KeyError

    async def streaming(http):
        return await send_stream(http, chunks(), BYTES, lambda: None)

    (application := web.Application(middlewares=[errors_as_json])).router.add_get("/", streaming)
    async with TestServer(application) as server:
        reader, writer = await asyncio.open_connection(server.host, server.port)
        writer.write(b"GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
        assert (await reader.read()).partition(b"\r\n\r\n")[2] == b"5\r\nbegun\r\n"
        writer.close()
    assert "KeyError" in caplog.text
