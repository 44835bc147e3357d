"""The form that a snapshot has in an object store: compressed, encrypted and authenticated, a chunk at a time.

    header   "BERTHSNP", the snapshot's format (1 byte), the key's fingerprint (4), a random salt (16)
    frame    whether it is the last (1), the length of the rest (4), AES-256-GCM of one checksummed zstd frame

Each envelope has a key of its own, from the header and its snapshot's or pack's name, so a frame opens in no other.
A frame's nonce is its number and whether it is the last, so none can be moved, dropped or repeated, and an envelope
that is cut short has no last frame. The store still sees ids, times and compressed sizes. Every method blocks.
"""

import hmac
import os
from typing import BinaryIO

import zstandard
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from berth.snapshots.local import IMAGE, PACKED, Damaged

MAGIC = b"BERTHSNP"
MAX_CHUNK_BYTES = 2 << 20
LEVEL = 1

_FINGERPRINT_BYTES = 4
_SALT_BYTES = 16
_PREFIX_BYTES = 5
HEADER_BYTES = len(MAGIC) + 1 + _FINGERPRINT_BYTES + _SALT_BYTES


class _Envelope:
    def __init__(self, key: bytes, name: str, header: bytes) -> None:
        self.header, self.salt = header, header[-_SALT_BYTES:].hex()
        self._cipher = AESGCM(hmac.digest(key, header + name.encode(), "sha256"))
        self._frames = 0

    def _next_nonce(self, flag: bytes) -> bytes:
        self._frames += 1
        return self._frames.to_bytes(11) + flag


class Writer(_Envelope):
    def __init__(self, key: bytes, name: str, version: int) -> None:
        super().__init__(key, name, MAGIC + bytes([version]) + _fingerprint(key) + os.urandom(_SALT_BYTES))
        self._zstd = zstandard.ZstdCompressor(LEVEL, write_checksum=True)

    def frame(self, chunk: bytes, *, last: bool = False) -> bytes:
        assert len(chunk) <= MAX_CHUNK_BYTES
        flag = bytes([last])
        sealed = self._cipher.encrypt(self._next_nonce(flag), self._zstd.compress(chunk), None)
        return flag + len(sealed).to_bytes(_PREFIX_BYTES - 1) + sealed


class Reader(_Envelope):
    def __init__(self, key: bytes, name: str, header: bytes) -> None:
        if len(header) != HEADER_BYTES or not header.startswith(MAGIC):
            raise Damaged("it does not begin as a snapshot does")
        if (version := header[len(MAGIC)]) not in (IMAGE, PACKED):
            raise Damaged(f"it has format {version}, and this version of Berth reads formats up to {PACKED}")
        if not header.startswith(_fingerprint(key), len(MAGIC) + 1):
            raise Damaged("it was written with another sealing key")
        super().__init__(key, name, header)
        self._zstd = zstandard.ZstdDecompressor()
        self.version = version
        self.ended = False
        """Until it is, what has been read may be only a part."""

    def chunk(self, frames: memoryview) -> tuple[bytes, memoryview]:
        """What the first of these frames holds, and the others."""
        end = _PREFIX_BYTES + int.from_bytes(frames[1:_PREFIX_BYTES])
        if len(frames) < end:
            raise Damaged("it has been cut short")
        flag = bytes(frames[:1])
        try:
            packed = self._cipher.decrypt(self._next_nonce(flag), frames[_PREFIX_BYTES:end], None)
            chunk = self._zstd.decompress(packed)
        except (InvalidTag, zstandard.ZstdError):
            raise Damaged(f"its chunk {self._frames} is not as it was written") from None
        self.ended = flag == b"\1"
        if self.ended and len(frames) > end:
            raise Damaged("something follows its end")
        return chunk, frames[end:]

    def read_chunk(self, file: BinaryIO) -> bytes:
        """What the next frame in a file holds."""
        prefix = file.read(_PREFIX_BYTES)
        rest = file.read(min(int.from_bytes(prefix[1:]), 2 * MAX_CHUNK_BYTES))
        return self.chunk(memoryview(prefix + rest))[0]


def opened(key: bytes, name: str, start: memoryview) -> tuple[Reader, memoryview]:
    """A reader for the envelope that begins so, and the frames after its header."""
    return Reader(key, name, bytes(start[:HEADER_BYTES])), start[HEADER_BYTES:]


def sealed(key: bytes, pack: str, chunks: list[bytes]) -> bytes:
    writer = Writer(key, pack, PACKED)
    return b"".join([writer.header, *map(writer.frame, chunks), writer.frame(b"", last=True)])


def unsealed(key: bytes, pack: str, whole: memoryview) -> list[bytes]:
    (reader, frames), chunks = opened(key, pack, whole), []
    while not reader.ended:
        chunk, frames = reader.chunk(frames)
        chunks.append(chunk)
    return list(filter(None, chunks))


def _fingerprint(key: bytes) -> bytes:
    return hmac.digest(key, b"fingerprint", "sha256")[:_FINGERPRINT_BYTES]
