"""What the server has told a node, with a file for each key, so that a change costs the same however many there are.

Nothing is synced, since the server sends it all again.
"""

import asyncio
import logging
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from berth.net.sockets import cause_of
from berth.system.files import replace_file

T = TypeVar("T")
log = logging.getLogger(__name__)

SAVE_DELAY_S = 0.2
WRITES_PER_TURN = 16
"""Of the event loop, which a node that has just joined must not hold up with thousands."""


class RecordFolder(Generic[T]):
    def __init__(self, path: Path, shape: type[tuple[str, T]]) -> None:
        """`shape` is that of a key with its record."""
        self._path, self._shape = path, shape
        self._unsaved: dict[str, T | None] = {}
        self._saving: asyncio.TimerHandle | None = None

    def load(self) -> dict[str, T]:
        found = []
        for file in self._path.glob("[!.]*"):
            try:
                found.append(msgspec.json.decode(file.read_bytes(), type=self._shape))
            except (OSError, msgspec.DecodeError) as error:
                log.warning("Cannot read %s: %s. What it held comes back once the server answers.", file, error)
        return dict(found)

    def put(self, key: str, record: T | None) -> None:
        """None removes it."""
        self._unsaved.pop(key, None)
        file = self._path / sha256(key.encode()).hexdigest()
        try:
            if record is None:
                file.unlink(missing_ok=True)
            else:
                self._path.mkdir(mode=0o700, exist_ok=True)
                replace_file(file, msgspec.json.encode((key, record)))
        except OSError as error:
            log.warning("Cannot write %s: %s. The next agent gets %s from the server.", file, cause_of(error), key)

    def put_soon(self, key: str, record: T | None) -> None:
        """No request waits for the disk, and changes to one key share a write."""
        self._unsaved[key] = record
        self._saving = self._saving or asyncio.get_running_loop().call_later(SAVE_DELAY_S, self._save_some)

    def flush(self) -> None:
        if self._saving:
            self._saving.cancel()
        self._saving = None
        for key, record in list(self._unsaved.items()):
            self.put(key, record)

    def _save_some(self) -> None:
        for key, record in list(islice(self._unsaved.items(), WRITES_PER_TURN)):
            self.put(key, record)
        self._saving = asyncio.get_running_loop().call_later(0, self._save_some) if self._unsaved else None
