"""As much of an HTTP/1.1 server as a worker needs. To import a framework would double its time to start."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus

import httptools

MAX_CONNECTIONS = 1024
MAX_HEAD_BYTES = 64 * 1024
MAX_BODY_BYTES = 4 * 2**20
STALL_S = 60.0
"""For a client to send a request, or to take more of its answer."""

_CHUNK_BYTES = 64 * 1024


class Refusal(Exception):
    def __init__(self, status: int, reason: str, message: str, **details: object) -> None:
        self.status = status
        self.body = json.dumps({"reason": reason, "message": message, **details}).encode()


class Exchange:
    """A request, and the means to answer it. The `on_` methods are the parser's."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.method = self.target = ""
        self.headers: dict[bytes, bytes] = {}
        self.body = bytearray()
        self.reusable = False
        self._reader, self._writer = reader, writer
        self._parser = httptools.HttpRequestParser(self)
        self._has_head = self._complete = False

    async def read(self) -> None:
        head_bytes = 0
        while not self._complete:
            if not (chunk := await self._reader.read(_CHUNK_BYTES)):
                raise ConnectionResetError
            try:
                self._parser.feed_data(chunk)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                if not self._complete:
                    raise Refusal(400, "BadRequest", "That is not an HTTP request.") from None
                self.reusable = False
            if not self._has_head and (head_bytes := head_bytes + len(chunk)) >= MAX_HEAD_BYTES:
                raise Refusal(431, "TooLarge", f"A request's head may have at most {MAX_HEAD_BYTES} bytes.")
            if len(self.body) > MAX_BODY_BYTES:
                raise Refusal(413, "TooLarge", f"A request may hold {MAX_BODY_BYTES >> 20} MiB. Send several.")

    async def answer(self, status: int, body: bytes) -> None:
        closing = "" if self.reusable else "Connection: close\r\n"
        fields = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n{closing}"
        await self._write(_head(status, fields) + (b"" if self.method == "HEAD" else body))

    async def begin_events(self) -> None:
        self.reusable = False
        fields = "Content-Type: text/event-stream\r\nCache-Control: no-cache\r\nTransfer-Encoding: chunked\r\n"
        await self._write(_head(200, f"{fields}Connection: close\r\n"))

    async def send(self, chunk: bytes) -> None:
        """An empty one ends the answer."""
        await self._write(b"%x\r\n%b\r\n" % (len(chunk), chunk))

    @property
    def abandoned(self) -> bool:
        return self._reader.at_eof() or self._writer.is_closing()

    def on_message_begin(self) -> None:
        if self._complete:
            raise NotImplementedError("Pipelining: the first request is answered, and the connection closed.")

    def on_url(self, part: bytes) -> None:
        self.target += part.decode(errors="replace")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._has_head:
            self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._has_head, self.method = True, self._parser.get_method().decode()
        if self.headers.get(b"expect", b"").lower() == b"100-continue":
            self._writer.write(_head(100, ""))

    def on_body(self, part: bytes) -> None:
        self.body += part

    def on_message_complete(self) -> None:
        self._complete, self.reusable = True, self._parser.should_keep_alive()

    async def _write(self, data: bytes) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(data)
        async with asyncio.timeout(STALL_S):
            await self._writer.drain()


class Server:
    def __init__(self, handle: Callable[[Exchange], Awaitable[None]]) -> None:
        self._handle = handle
        self._connections: set[asyncio.Task[None]] = set()

    async def listen(self, host: str, port: int) -> asyncio.Server:
        return await asyncio.start_server(self._accept, host, port)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._connections) >= MAX_CONNECTIONS:
            writer.close()
            return
        # What has been written is then with the kernel, and is not lost when the worker exits.
        writer.transport.set_write_buffer_limits(0)
        self._connections.add(task := asyncio.create_task(self._converse(reader, writer)))
        task.add_done_callback(self._connections.discard)

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(OSError):
                while await self._exchange(Exchange(reader, writer)):
                    pass
        finally:
            writer.transport.abort()

    async def _exchange(self, exchange: Exchange) -> bool:
        try:
            async with asyncio.timeout(STALL_S):
                await exchange.read()
            await self._handle(exchange)
        except Refusal as refusal:
            await exchange.answer(refusal.status, refusal.body)
        return exchange.reusable


def _head(status: int, fields: str) -> bytes:
    return f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{fields}\r\n".encode()
