"""Reading a request's body. It is decompressed here, since aiohttp takes half of a gzip stream for a whole one."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager

from aiohttp import MultipartReader, StreamReader, web
from aiohttp.base_protocol import BaseProtocol
from aiohttp.http import HttpProcessingError

from berth.model.errors import Invalid
from berth.model.timeouts import stretched
from berth.server import turns
from berth.server.operations.base import Chunks

CHUNK_BYTES = 256 * 1024
SMALL_BYTES = 64 * 1024
WHOLE_TIMEOUT_S = stretched(120.0)

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


class TooLarge(Exception):
    pass


def unreadable(error: Exception) -> Invalid:
    return Invalid(f"The request's body cannot be read: {' '.join(str(error)[:200].split())}.")


def chunks(http: web.Request) -> Chunks:
    """As it comes, and decompressed."""
    return _decompressed(http, encoding) if (encoding := _encoding(http)) else _as_sent(http)


async def read_whole(
    http: web.Request, max_bytes: int, if_large: Callable[[], Awaitable[object]] | None = None
) -> bytearray:
    """`if_large` is awaited before more than a small body is held."""
    data = bytearray()
    try:
        async with asyncio.timeout(WHOLE_TIMEOUT_S), aclosing(chunks(http)) as body:
            async for chunk in body:
                if if_large and len(data) <= SMALL_BYTES < len(data) + len(chunk):
                    await if_large()
                data += chunk
                if len(data) > max_bytes:
                    raise TooLarge
    except TimeoutError:
        raise Invalid(f"The request's body did not arrive within {WHOLE_TIMEOUT_S:g} s.") from None
    return data


@asynccontextmanager
async def form(http: web.Request) -> AsyncIterator[MultipartReader]:
    feeder = _Feeder(asyncio.get_running_loop())
    try:
        parts = MultipartReader(http.headers, feeder.reader) if _encoding(http) else await http.multipart()
    except ValueError as error:
        raise unreadable(error) from None
    if not _encoding(http):
        yield parts
        return
    feeding = asyncio.create_task(feeder.feed(chunks(http)))
    try:
        yield parts
        while await feeder.reader.readany():  # The checksum comes after the last part.
            pass
    finally:
        feeding.cancel()
        await asyncio.wait([feeding])


def _encoding(http: web.Request) -> str:
    return "" if (encoding := http.headers.get("Content-Encoding", "").lower()) == "identity" else encoding


async def _as_sent(http: web.Request) -> Chunks:
    try:
        while chunk := await http.content.read(CHUNK_BYTES):
            yield chunk
            await turns.pace()
    except (web.RequestPayloadError, HttpProcessingError) as error:
        raise unreadable(error) from None


async def _decompressed(http: web.Request, encoding: str) -> Chunks:
    if encoding not in _WINDOW_BITS:
        raise Invalid(f'A body cannot be in the encoding "{encoding[:40]}". Send it plain, or as gzip.')
    member = zlib.decompressobj(_WINDOW_BITS[encoding])
    async with aclosing(_as_sent(http)) as body:
        async for data in body:
            piece = b""
            while data or (piece and not member.eof):
                if member.eof:
                    member = zlib.decompressobj(_WINDOW_BITS[encoding])
                try:
                    piece = member.decompress(data, CHUNK_BYTES)
                except zlib.error as error:
                    raise unreadable(error) from None
                data = member.unused_data if member.eof else member.unconsumed_tail
                if piece:
                    yield piece
                await asyncio.sleep(0)  # A few bytes can stand for very many.
                await turns.pace()
    if not member.eof:
        raise Invalid(f"The request's body cannot be read: its {encoding} stream is cut short.")


class _Feeder(BaseProtocol):
    """Fills a `StreamReader`, in the place of a connection."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self.reader, self._has_room = StreamReader(self, CHUNK_BYTES, loop=loop), asyncio.Event()
        self._has_room.set()

    @property
    def connected(self) -> bool:
        return True

    def pause_reading(self) -> None:
        self._has_room.clear()

    def resume_reading(self, resume_parser: bool = True) -> None:
        self._has_room.set()

    async def feed(self, body: Chunks) -> None:
        try:
            async with aclosing(body):
                async for chunk in body:
                    self.reader.feed_data(chunk)
                    await self._has_room.wait()
            self.reader.feed_eof()
        except Exception as error:
            self.reader.set_exception(error)
