"""A worker's HTTP server: one request at a time on each connection, parsed by the router's `http` package.

It uses no framework because every worker would pay for the import, in CPU time at its start and in memory: aiohttp
adds 81% and 11.5 MiB, and uvicorn 17% and 2.8 MiB, to a worker of 29 MiB.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus

import msgspec

from berth.net.addresses import LOOPBACK
from berth.router.errors import HttpError, ParseError, json_head
from berth.router.http.heads import CLOSE, RequestHead
from berth.router.http.sender import Sender
from berth.router.http.syntax import check_start, head_length

MAX_CONNECTIONS = 1024
MAX_HEAD_BYTES = 64 * 1024
MAX_BODY_BYTES = 4 * 2**20
STALL_S = 60.0
"""For a client to send a request, or to take more of its response."""

_CHUNK_BYTES = 64 * 1024
_NOT_HTTP = HttpError(400, "BadRequest", "That is not an HTTP request.")


class HttpCall:
    """A request, and the means to respond to it."""

    head: RequestHead

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.method = ""
        self.body = bytearray()
        self._reader, self._writer = reader, writer
        self._keep_alive = False

    @property
    def abandoned(self) -> bool:
        return self._reader.at_eof() or self._writer.is_closing()

    async def serve(self, handle: "Handler") -> bool:
        """Returns whether the connection can take another request."""
        try:
            async with asyncio.timeout(STALL_S):
                await self._read_body(await self._read_head())
            await handle(self)
        except (HttpError, ParseError) as cause:
            error = cause if isinstance(cause, HttpError) else _NOT_HTTP
            await self._write(error.response(connection=self._connection_field, head_only=self.method == "HEAD"))
        return self._keep_alive

    async def respond(self, status: HTTPStatus, content: object) -> None:
        body = msgspec.json.encode(content)
        await self._write(json_head(status, body, self._connection_field) + body)

    async def begin_events(self) -> None:
        self._keep_alive = False
        fields = b"Content-Type: text/event-stream\r\nCache-Control: no-cache\r\nTransfer-Encoding: chunked\r\n"
        await self._write(b"HTTP/1.1 200 OK\r\n%b%b\r\n" % (fields, CLOSE))

    async def send(self, chunk: bytes) -> None:
        """An empty one ends the response."""
        await self._write(b"%x\r\n%b\r\n" % (len(chunk), chunk))

    async def _read_head(self) -> bytes:
        """Returns what came after it."""
        data = b""
        while not (length := head_length(data, MAX_HEAD_BYTES)):
            if len(data) >= MAX_HEAD_BYTES:
                raise HttpError(431, "TooLarge", f"A request's head may have at most {MAX_HEAD_BYTES} bytes.")
            check_start(data)
            data += await self._receive()
        self.head = RequestHead(data[:length], Sender(LOOPBACK.encode()))
        self.method = self.head.method.decode()
        if self.head.expects_continue:
            self._writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        return data[length:]

    async def _read_body(self, data: bytes) -> None:
        body = self.head.body()
        while not body.done:
            payload, data = body.read(data or await self._receive())
            self.body += payload
            if len(self.body) > MAX_BODY_BYTES:
                raise HttpError(413, "TooLarge", f"A request may hold {MAX_BODY_BYTES >> 20} MiB. Send several.")
        self._keep_alive = self.head.keep_alive and not data  # Of pipelined requests, only the first is served.

    async def _receive(self) -> bytes:
        if not (data := await self._reader.read(_CHUNK_BYTES)):
            raise ConnectionResetError
        return data

    @property
    def _connection_field(self) -> bytes:
        return b"" if self._keep_alive else CLOSE

    async def _write(self, data: bytes) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(data)
        async with asyncio.timeout(STALL_S):
            await self._writer.drain()


Handler = Callable[[HttpCall], Awaitable[None]]


async def listen(host: str, port: int, handle: Handler) -> asyncio.Server:
    connections: set[asyncio.Task[None]] = set()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(OSError):
                while await HttpCall(reader, writer).serve(handle):
                    pass
        finally:
            writer.transport.abort()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(connections) >= MAX_CONNECTIONS:
            writer.close()
            return
        # What has been written is then with the kernel, and is not lost when the worker exits.
        writer.transport.set_write_buffer_limits(0)
        connections.add(task := asyncio.create_task(serve(reader, writer)))
        task.add_done_callback(connections.discard)

    return await asyncio.start_server(accept, host, port)
