"""The client's side of HTTP/1.1, as much of it as Berth's API speaks. Every failure is an `OSError`.

It is written by hand because the client may use only the standard library, which has no client for asyncio. The
alternatives also cost CPU time. Importing `http.client` adds 9% to the start of a CLI command, and so does h11,
which takes 95 µs for a call where this takes 12 µs.
"""

from collections.abc import AsyncIterable, Awaitable, Callable, Mapping

from berth.client.transport.io import Socket
from berth.net.addresses import ServerAddress

Body = bytes | AsyncIterable[bytes] | None
Probe = Callable[[], Awaitable[None]]
"""Raises `OSError` unless the server answers on another connection."""

PROBE_AFTER_S = 3.0
"""Of silence. The kernel accepts connections and bytes for a stopped process, so only an answer proves it alive."""

_MAX_LINE_BYTES = 16 * 1024
_MAX_HEADERS = 100


class Connection:
    """One request at a time: `request`, then `read` until it gives nothing."""

    def __init__(self, address: ServerAddress, sock: Socket, timeout_s: float, probe: Probe | None = None) -> None:
        self.address = address
        self.timeout_s: float | None = timeout_s
        """For each wait, and not for the whole."""
        self._socket, self._probe = sock, probe
        self._buffer, self._at = b"", 0
        self._left: int | None = 0
        """Of the body or of its current chunk. None: until the server closes."""
        self._chunks_follow = self._kept_open = False

    def close(self) -> None:
        self._socket.close()

    def is_reusable(self) -> bool:
        # An idle connection has something to read only if the server has closed it.
        finished = self._left == 0 and not self._chunks_follow and self._at == len(self._buffer)
        return self._kept_open and finished and self._socket.receive_now() is None

    async def request(self, method: str, target: str, headers: Mapping[str, str], body: Body = None) -> int:
        """Returns the response's status."""
        lines = [f"{method} {target} HTTP/1.1", f"Host: {self.address}", *(f"{k}: {v}" for k, v in headers.items())]
        self._buffer, self._at, self._kept_open = b"", 0, False
        if body is None or isinstance(body, bytes):
            lines.append(f"Content-Length: {len(body or b'')}\r\n\r\n")
            whole = await self._send("\r\n".join(lines).encode() + (body or b""))
        else:
            lines.append("Transfer-Encoding: chunked\r\n\r\n")
            whole = await self._send("\r\n".join(lines).encode()) and await self._send_chunks(body)
        status = await self._read_head()
        self._kept_open &= whole
        if status < 300 and not whole:
            raise ConnectionError("it answered before it had the whole request")
        return status

    async def read(self) -> bytes:
        """The next piece of the response's body. One that is cut short never passes for whole."""
        if self._left == 0 and self._chunks_follow:
            self._left = _number(((await self._line()) or (await self._line())).partition(b";")[0], 16)
            if self._left == 0:
                await self._read_headers()
                self._chunks_follow = False
        if self._left == 0:
            return b""
        if self._at == len(self._buffer):
            self._buffer, self._at = await self._receive(), 0
        if self._left is None:
            piece, self._at = self._buffer[self._at :], len(self._buffer)
            return piece
        if not (piece := self._buffer[self._at : self._at + self._left]):
            raise ConnectionError("it closed the connection")
        self._at += len(piece)
        self._left -= len(piece)
        return piece

    async def read_all(self, at_most: int) -> bytes:
        whole = bytearray()
        while len(whole) < at_most and (piece := await self.read()):
            whole += piece
        return bytes(whole)

    async def _receive(self) -> bytes:
        timeout_s = self.timeout_s
        while self._probe and (timeout_s is None or timeout_s > PROBE_AFTER_S):
            try:
                return await self._socket.receive(PROBE_AFTER_S)
            except TimeoutError as error:
                if error.errno:  # The kernel's, which has given the connection up.
                    raise
            try:
                await self._probe()
            except OSError:
                if (late := self._socket.receive_now()) is None:
                    raise
                return late
            timeout_s = timeout_s and timeout_s - PROBE_AFTER_S
        return await self._socket.receive(timeout_s)

    async def _send(self, data: bytes) -> bool:
        """False if the server has stopped listening. It may have said why."""
        try:
            await self._socket.send(data, self.timeout_s)
        except TimeoutError:
            raise
        except OSError:
            return False
        return True

    async def _send_chunks(self, chunks: AsyncIterable[bytes]) -> bool:
        async for chunk in chunks:
            early = self._socket.receive_now()
            self._buffer += early or b""
            refused = self._buffer.startswith((b"HTTP/1.1 4", b"HTTP/1.1 5"))
            if refused or early == b"" or (chunk and not await self._send(b"%x\r\n%b\r\n" % (len(chunk), chunk))):
                return False
        return await self._send(b"0\r\n\r\n")

    async def _read_head(self) -> int:
        version, _, rest = (await self._line()).partition(b" ")
        status = _number(rest[:3] if version.startswith(b"HTTP/1.") else b"", 10)
        headers = await self._read_headers()
        self._chunks_follow = headers.get(b"transfer-encoding") == b"chunked"
        length = b"0" if self._chunks_follow or status == 204 else headers.get(b"content-length")
        self._left = None if length is None else _number(length, 10)
        self._kept_open = version == b"HTTP/1.1" and headers.get(b"connection") != b"close"
        return status

    async def _read_headers(self) -> dict[bytes, bytes]:
        headers: dict[bytes, bytes] = {}
        for _ in range(_MAX_HEADERS):
            if not (line := await self._line()):
                return headers
            name, _colon, value = line.lower().partition(b":")
            headers[name] = value.strip()
        raise ConnectionError("its reply has too many headers")

    async def _line(self) -> bytes:
        while (end := self._buffer.find(b"\n", self._at)) < 0:
            if len(self._buffer) - self._at > _MAX_LINE_BYTES:
                raise ConnectionError("its reply is not HTTP")
            if not (more := await self._receive()):
                raise ConnectionError("it closed the connection")
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        line, self._at = self._buffer[self._at : end], end + 1
        return line.removesuffix(b"\r")


def _number(digits: bytes, base: int) -> int:
    try:
        if digits.isalnum():
            return int(digits, base)
    except ValueError:
        pass
    raise ConnectionError("its reply is not HTTP")
