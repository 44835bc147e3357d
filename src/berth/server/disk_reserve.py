"""Disk space that is set aside for the next start, since it takes a running server to delete things and make room."""

import os
from pathlib import Path

from berth.store.database import WAL_RESERVE_BYTES

RESERVE_FILE = "reserve"
RESERVE_BYTES = WAL_RESERVE_BYTES + 2**20
"""For the database's log, which is removed at a clean exit, and for the few small files that a start writes."""


def release(folder: Path) -> None:
    (folder / RESERVE_FILE).unlink(missing_ok=True)


def allocate(folder: Path) -> None:
    """Take all of it, or none if there is not that much."""
    path = folder / RESERVE_FILE
    try:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)
    except OSError:
        path.unlink(missing_ok=True)
