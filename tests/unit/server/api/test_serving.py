"""How the API lets go of its connections, at a shutdown or at the end of a term."""

import asyncio
import time

import pytest
from aiohttp import web

from berth.server.api.application import SHUTDOWN_GRACE_S, serving


@pytest.mark.parametrize("work_s", [SHUTDOWN_GRACE_S / 4, 3600], ids=["ends as time runs out", "never ends"])
async def test_a_request_under_way_is_ended_with_no_error_logged(caplog, work_s):
    loop, begun, ended = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

    async def handler(request):
        begun.set()
        # A stalled loop finds both this work and the time for it over in one turn.
        loop.call_later(SHUTDOWN_GRACE_S / 8, time.sleep, 2 * SHUTDOWN_GRACE_S)
        try:
            await asyncio.sleep(work_s)
            return web.Response()
        finally:
            ended.set()

    application = web.Application()
    application.router.add_get("/", handler)
    async with asyncio.timeout(30):
        async with serving(application) as protocol:
            listener = await loop.create_server(protocol, "127.0.0.1", 0)
            reader, writer = await asyncio.open_connection(*listener.sockets[0].getsockname())
            writer.write(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
            await begun.wait()
        await asyncio.gather(ended.wait(), reader.read())
    writer.close()
    listener.close()

    assert [record.getMessage() for record in caplog.records if record.name.startswith("aiohttp")] == []
