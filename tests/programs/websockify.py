"""Plain TCP to an actor. The router carries only HTTP, so the bytes go in a WebSocket, to websockify in the sandbox."""

import asyncio
from contextlib import closing, suppress

import aiohttp

from tests.programs.install import PYTHON


def companion(port):
    return {"name": "websockify", "command": [f"{PYTHON}/bin/websockify", "$(PORT)", f"127.0.0.1:{port}"]}


async def local_port(client, stack):
    """A port on loopback that takes one connection, and leads it to the program."""
    websocket = await client.websocket(stack, protocols=["binary"])

    async def send(reader):
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                await websocket.send_bytes(data)

    async def relay(reader, writer):
        listener.close()
        sending = asyncio.create_task(send(reader))
        with closing(writer):
            async for message in websocket:
                if message.type is aiohttp.WSMsgType.BINARY:
                    writer.write(message.data)
            sending.cancel()

    listener = await asyncio.start_server(relay, "127.0.0.1")
    stack.callback(listener.close)
    return listener.sockets[0].getsockname()[1]
