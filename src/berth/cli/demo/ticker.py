"""An ordinary asyncio server with an endless event stream at /events. Any other path says what it remembers."""

import asyncio
import json
import os
from contextlib import closing, suppress

state = {"ticks": 0, "open": 0, "closed": 0}


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError, asyncio.IncompleteReadError):
        if (await reader.readuntil(b"\r\n\r\n")).startswith(b"GET /events "):
            await stream(writer)
        else:
            writer.write(b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n" + json.dumps(state).encode())


async def stream(writer: asyncio.StreamWriter) -> None:
    writer.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
    state["open"] += 1
    try:
        while True:
            await writer.drain()  # It raises once the connection is gone.
            state["ticks"] += 1
            writer.write(b"data: %d\n\n" % state["ticks"])
            await asyncio.sleep(0.1)
    finally:
        state["open"] -= 1
        state["closed"] += 1


async def main() -> None:
    async with await asyncio.start_server(serve, "0.0.0.0", int(os.environ["PORT"])) as server:
        await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
