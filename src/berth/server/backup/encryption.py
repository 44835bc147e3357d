"""A backup that is encrypted with a passphrase: a line that names it, a salt, and the backup in an envelope.

The envelope is the one that snapshots have in an object store, so no part can be changed, moved or cut off unnoticed.
"""

import io
import os
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from berth.model.errors import Invalid
from berth.server.auth.passphrase import PASSPHRASE_VARIABLE, SALT_BYTES, derive_key
from berth.snapshots.bucket import envelope
from berth.snapshots.local import PACKED, Damaged

MAGIC = b"Berth encrypted backup\n"

_NAME = "backup"


def encrypted(backup: Iterable[bytes], passphrase: str) -> Iterator[bytes]:
    salt = os.urandom(SALT_BYTES)
    writer = envelope.Writer(derive_key(os.fsencode(passphrase), salt), _NAME, PACKED)
    yield MAGIC + salt + writer.header
    for chunk in backup:
        for at in range(0, len(chunk), envelope.MAX_CHUNK_BYTES):
            yield writer.frame(chunk[at : at + envelope.MAX_CHUNK_BYTES])
    yield writer.frame(b"", last=True)


def decrypted(file: BinaryIO, name: str, passphrase: str) -> BinaryIO:
    """The backup in a file, from its start, whether it is encrypted or not."""
    file.seek(0)
    if file.read(len(MAGIC)) != MAGIC:
        file.seek(0)
        return file
    if not passphrase:
        raise Invalid(f"{name} is encrypted. Set {PASSPHRASE_VARIABLE} to the passphrase that it was made with.")
    key = derive_key(os.fsencode(passphrase), file.read(SALT_BYTES))
    try:
        reader = envelope.Reader(key, _NAME, file.read(envelope.HEADER_BYTES))
    except Damaged:
        raise Invalid(f"{name} was made with another {PASSPHRASE_VARIABLE}, or is damaged.") from None
    return io.BufferedReader(_Decrypting(file, name, reader))


class _Decrypting(io.RawIOBase):
    def __init__(self, file: BinaryIO, name: str, reader: envelope.Reader) -> None:
        self._file, self._name, self._reader = file, name, reader
        self._unread, self._position = memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        try:
            while not (self._unread or self._reader.ended):
                self._unread = memoryview(self._reader.read_chunk(self._file))
        except Damaged as damage:
            raise Invalid(f"{self._name} is damaged: {damage}. Use another copy, or another backup.") from None
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        self._position += count
        return count
