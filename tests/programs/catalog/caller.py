"""Keeps a WebSocket to an echo server, and opens another when it closes. It runs in uvicorn and in a Jupyter kernel."""

import asyncio
from contextlib import suppress

from websockets import WebSocketException, connect


class Caller:
    def __init__(self, url):
        self._socket = None
        self._dialling = asyncio.create_task(self._dial(url))

    async def _dial(self, url):
        while True:
            with suppress(OSError, WebSocketException):
                # With no pings, only the kernel can tell it that the connection has ended.
                async with connect(url, ping_interval=None) as self._socket:
                    await self._socket.wait_closed()
            self._socket = None
            await asyncio.sleep(0.1)

    async def call(self):
        with suppress(WebSocketException):
            if socket := self._socket:
                await socket.send("hello")
                return await socket.recv() == "hello"
        return False
