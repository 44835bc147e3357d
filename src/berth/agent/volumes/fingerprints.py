"""A digest of all that is in a small tree, which is equal later only if nothing in it has changed."""

import os
import stat
from itertools import islice
from pathlib import Path

import xxhash

MAX_NAMES, MAX_BYTES = 200, 4 << 20
"""So much is read in a few milliseconds, while a task is paused."""


def fingerprint(folder: Path) -> str | None:
    """None for a larger tree, or one that cannot be read. Nothing may be writing it. No link is followed."""
    digest, paths, size_bytes = xxhash.xxh3_128(), [folder], 0
    try:
        for path in paths:  # It grows meanwhile.
            status = path.lstat()
            digest.update(os.fsencode(f"{path.relative_to(folder)}\0{status.st_size}\0{status.st_ctime_ns}\0"))
            size_bytes += status.st_size
            if size_bytes > MAX_BYTES or len(paths) > MAX_NAMES:
                return None
            if stat.S_ISDIR(status.st_mode):
                with os.scandir(path) as entries:
                    paths += sorted(path / entry.name for entry in islice(entries, MAX_NAMES))
            elif stat.S_ISREG(status.st_mode):
                digest.update(path.read_bytes())
    except OSError:
        return None
    return digest.hexdigest()
