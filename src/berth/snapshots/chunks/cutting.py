"""Cutting a file into chunks, and naming each by its content."""

import struct
from collections.abc import Iterable, Iterator
from functools import lru_cache
from hashlib import sha256
from itertools import islice
from operator import attrgetter, itemgetter, methodcaller
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash
from pyfastcdc import FastCDC

PAGE_BYTES = 4096
AVERAGE_CHUNK_BYTES = 8192
BATCH_CHUNKS = 256
DIGEST_BYTES = 16
"""Of SHA-256. A quicker hash would let one sandbox forge a page of another's memory."""


class Cut(NamedTuple):
    """A file's chunks, in order."""

    digests: list[bytes]
    sizes: list[int]
    xxh3: str
    """Of the whole file, as it was read."""


def cut(path: Path, *, paged: bool) -> Cut:
    """Memory is `paged`: it moves by whole pages, and changes in scattered ones. Other files are cut by FastCDC."""
    digests, sizes, whole = list[bytes](), list[int](), xxhash.xxh3_128()
    with path.open("rb") as file:
        for batch in _pages(file) if paged else _content_defined(file):
            whole.update(b"".join(batch))
            digests += map(itemgetter(slice(DIGEST_BYTES)), map(methodcaller("digest"), map(sha256, batch)))
            sizes += map(len, batch)
    return Cut(digests, sizes, whole.hexdigest())


def split(data: bytes, sizes: Iterable[int]) -> tuple[bytes, ...]:
    return _splitter(tuple(sizes)).unpack(data)


@lru_cache(maxsize=4)
def _splitter(sizes: tuple[int, ...]) -> struct.Struct:
    return struct.Struct("".join(map("{}s".format, sizes)))


def _pages(file: BinaryIO) -> Iterator[tuple[bytes, ...]]:
    while data := file.read(BATCH_CHUNKS * PAGE_BYTES):
        pages, rest = divmod(len(data), PAGE_BYTES)
        yield split(data, [PAGE_BYTES] * pages + [rest] * bool(rest))


def _content_defined(file: BinaryIO) -> Iterator[tuple[bytes, ...]]:
    chunks = map(bytes, map(attrgetter("data"), FastCDC(AVERAGE_CHUNK_BYTES).cut_stream(file)))
    while batch := tuple(islice(chunks, BATCH_CHUNKS)):
        yield batch
