"""What a caller gives to be sent to an actor, as a stream of pieces. No source holds up an event loop."""

import os
import stat
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator
from functools import partial
from io import BytesIO, FileIO, TextIOBase
from typing import IO, cast

from berth.client.transport.io import CHUNK_BYTES, Io, is_readable
from berth.model.errors import BerthError, Invalid

Data = bytes | str | IO[bytes] | Iterable[bytes] | AsyncIterable[bytes]
"""Text is sent as UTF-8. An asynchronous iterable is for the asynchronous client alone."""

_Piece = bytes | str
_SILENCE_S = 1.0
_END = object()


async def pieces(data: Data, io: Io) -> AsyncGenerator[bytes, None]:
    """`data` in pieces, none of them large. A pipe's come as they are written.

    A pipe also gives an empty piece for each second of silence, and before each read. A reader that stops there has
    taken nothing from it in vain.
    """
    async for piece in data if isinstance(data, AsyncIterable) else _local_pieces(data, io):
        for part in _split(piece):
            yield part


async def _local_pieces(data: bytes | str | IO[bytes] | Iterable[bytes], io: Io) -> AsyncGenerator[_Piece, None]:
    try:
        if isinstance(data, bytes | bytearray | memoryview | str):
            yield cast(bytes, data)
        elif type(data) in (list, tuple, BytesIO):
            for each in _blocking_pieces(data):
                yield each
        elif _is_pipe(getattr(data, "buffer", data)):
            async for piece in _as_written(cast(IO[bytes], data), io):
                yield piece
        else:
            items = _blocking_pieces(data)
            while (item := await io.offload(partial(next, items, _END))) is not _END:
                yield cast(bytes, item)
    except OSError as error:
        # As an `OSError` it would be taken for a broken connection.
        raise BerthError(f"Cannot read what was to be sent: {error}.") from error


def _blocking_pieces(data: IO[bytes] | Iterable[bytes]) -> Iterator[_Piece]:
    if hasattr(data, "read"):
        read = _reader(cast(IO[bytes], data))
        while piece := read():
            yield piece
    else:
        yield from data


def _reader(file: IO[bytes]) -> Callable[[], bytes]:
    return partial(getattr(file, "read1", file.read), CHUNK_BYTES)


def _is_pipe(file: object) -> bool:
    """A pipe, a socket or a terminal, with nothing between it and the caller but a buffer."""
    if not isinstance(raw := getattr(file, "raw", file), FileIO):
        return False
    mode = os.fstat(raw.fileno()).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or raw.isatty()


async def _as_written(pipe: IO[bytes], io: Io) -> AsyncGenerator[_Piece, None]:
    """It waits outside `read`, where it would hold a lock that closing the pipe and leaving Python both need."""
    read, descriptor, is_text = _reader(pipe), pipe.fileno(), isinstance(pipe, TextIOBase)
    while not (is_text or is_readable(descriptor, 0)) and (buffered := _without_waiting(read, descriptor)):
        yield buffered
    while True:
        ready = await io.readable(descriptor, _SILENCE_S)
        yield b""
        if ready:
            if not (piece := await io.offload(read) if is_text else read()):  # Text waits for a whole piece.
                return
            yield piece


def _without_waiting(read: Callable[[], bytes], descriptor: int) -> bytes:
    was_blocking = os.get_blocking(descriptor)
    os.set_blocking(descriptor, False)
    try:
        return read()
    finally:
        os.set_blocking(descriptor, was_blocking)


def _split(piece: _Piece) -> Iterator[bytes]:
    try:
        whole = memoryview(piece.encode(errors="surrogateescape") if isinstance(piece, str) else piece).cast("B")
    except (TypeError, UnicodeError) as error:
        raise Invalid(f"That cannot be sent to an actor: {error}. Give bytes, text, a file or pieces.") from None
    return (bytes(whole[at : at + CHUNK_BYTES]) for at in range(0, len(whole) or 1, CHUNK_BYTES))
