"""What server and agent both do with a data folder: lock it, and write to it so that a crash tears nothing."""

import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from berth.model.errors import Conflict


def replace_file(path: Path, data: bytes, *, durable: bool = False) -> None:
    """Readers see the old file or the new, and only its owner may read it. Durable survives a power cut."""
    draft = path.with_name(f".{path.name}.new")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise
    if durable:
        sync(path.parent)


def sync(path: Path) -> None:
    """Make a file's contents, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_tree(path: Path) -> None:
    """It need not exist, and others may be deleting files in it."""
    try:
        shutil.rmtree(path, onerror=_unless_gone)
    except PermissionError:
        _make_writable(path)  # Tasks leave read-only folders behind: Go's module cache is one.
        shutil.rmtree(path, onerror=_unless_gone)


def _unless_gone(_call: object, _path: str, raised: tuple[object, BaseException, object]) -> None:
    if not isinstance(raised[1], FileNotFoundError):
        raise raised[1]


def _make_writable(path: Path) -> None:
    if stat.S_ISDIR(path.lstat().st_mode):
        path.chmod(0o700)
        for child in path.iterdir():
            _make_writable(child)


@contextmanager
def exclusive_lock(lock: Path, role: str) -> Iterator[None]:
    """Be the only process in this role for a data folder. The kernel drops the lock however the process ends."""
    with os.fdopen(os.open(lock, os.O_RDWR | os.O_CREAT, 0o600), "r+") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            raise Conflict(
                f"Berth's {role} is already running in {lock.parent} (process {file.read().strip()}). "
                "Stop it with `berth down`, or set BERTH_DATA_DIR to another folder."
            ) from None
        file.write(f"{os.getpid():<10}\n")
        file.flush()
        yield


def lock_holder(lock: Path) -> int | None:
    """The other process that holds the lock now, if any does."""
    try:
        with lock.open() as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError:
                return int(file.read())
    except FileNotFoundError:
        pass
    return None
