"""Disk work that is too slow for the event loop, and the small records that are not."""

from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from berth.system import files
from berth.system.cancellation import in_thread

T = TypeVar("T")


async def remove_tree(path: Path) -> None:
    await in_thread(lambda: files.remove_tree(path))


def remove_if_bare(folder: Path, *subfolders: str) -> bool:
    """Remove a folder of a few small files, if these subfolders are empty. That costs less than a hop to a thread."""
    try:
        for name in subfolders:
            (folder / name).rmdir()
        for path in folder.iterdir():
            path.unlink()
        folder.rmdir()
    except OSError:
        return False
    return True


def names_in(folder: Path) -> set[str]:
    with suppress(FileNotFoundError):
        return {path.name for path in folder.iterdir()}
    return set()


def read_link(path: Path) -> str | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        return str(path.readlink())
    return None


def write_record(path: Path, record: object) -> None:
    """Replace a record in one step. It is not synced, for what it describes does not outlast the kernel."""
    draft = path.with_suffix(".draft")
    draft.write_bytes(msgspec.json.encode(record))
    draft.replace(path)


def read_record(path: Path, shape: type[T]) -> T | None:
    """None if it was never written, or a power cut tore it."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=shape)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        return None
