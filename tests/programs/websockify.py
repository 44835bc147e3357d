"""Plain TCP to an actor. The router carries only HTTP, so the bytes go in a WebSocket, to websockify in the sandbox."""

import asyncio
from contextlib import closing, suppress

import aiohttp

from tests.programs.install import PYTHON

# NumPy is optional to it, and would be most of its start and of every snapshot.
WITHOUT_NUMPY = "import runpy, sys; sys.modules['numpy'] = None; runpy.run_module('websockify', run_name='__main__')"


def companion(port):
    command = [f"{PYTHON}/bin/python", "-c", WITHOUT_NUMPY, "$(PORT)", f"127.0.0.1:{port}"]
    return {"name": "websockify", "command": command}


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
