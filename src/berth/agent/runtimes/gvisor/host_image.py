"""`image: host`: the host's /usr and Berth's Python, and knowing when an upgrade has spoilt a snapshot.

A snapshot does not hold the files that the task has mapped or open; they are opened again, by path. Those few
are all that it depends on, so they are all that is fingerprinted, and other packages may come and go.
"""

import hashlib
import os
import stat
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import msgspec

from berth.agent.runtimes.accounts import Account
from berth.agent.runtimes.gvisor.images import Image
from berth.agent.runtimes.tasks import host_path

Stamps = dict[str, tuple[int, int]]
"""Size and modification time by path. Packages fix both, so hosts with the same packages agree."""

_BESIDE_USR = ("/bin", "/sbin", "/lib", "/lib32", "/lib64")
# Mere indexes of /usr, without which `awk` and the libraries in /usr/local would not be found.
_INDEXES = ("/etc/alternatives", "/etc/ld.so.cache")
_NOBODY = 65534
_FILES = {
    "/etc/passwd": "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/nonexistent:/bin/false\n",
    "/etc/group": "root:x:0:\nnogroup:x:65534:\n",
}


@cache
def host_image() -> Image:
    system = [Path(name) for name in _BESIDE_USR]
    links = {str(path): str(path.readlink()) for path in system if path.is_symlink()}
    pythons = [Path(sys.prefix), Path(sys.base_prefix)]
    wanted = {Path("/usr"), Path("/usr/local"), *system, *pythons} - {Path("/")}
    folders: list[Path] = []
    for folder in sorted({path.resolve() for path in wanted if path.exists()} - {Path("/")}):
        # A bind mount does not bring along what is mounted below it.
        above = [other for other in folders if other in folder.parents]
        if not above or above[-1].stat().st_dev != folder.stat().st_dev:
            folders.append(folder)
    # A virtual environment's Python is a link, which may lead to the real one by way of others.
    for alias in (*pythons, *_hops(Path(sys.executable))):
        if not any(alias.is_relative_to(shown) for shown in (*folders, *map(Path, links))) and alias != Path("/"):
            links[str(alias)] = str(alias.resolve())
    shown = [*map(str, folders), *(name for name in _INDEXES if Path(name).exists())]
    return Image(
        borrowed={path: path for path in shown},
        links=links,
        files=_FILES,
        environment={"PATH": host_path(), "HOME": "/root", "LANG": "C.UTF-8"},
        working_folder="/app",
    )


def host_image_for(account: Account) -> Image:
    """The sandbox learns of this one account, and of no other of the host's."""
    name, image = account.name or "user", host_image()
    if account.uid in (0, _NOBODY):
        return image.run_as(account)
    entry = f"{name}:x:{account.uid}:{account.gid}::/home/{name}:/bin/sh\n"
    files = image.files | {"/etc/passwd": image.files["/etc/passwd"] + entry}
    return msgspec.structs.replace(image, files=files).run_as(replace(account, home=f"/home/{name}"))


def _hops(path: Path) -> list[Path]:
    return [path, *_hops(Path(os.path.normpath(path.parent / path.readlink())))] if path.is_symlink() else []


def stamps_of(open_files: Mapping[str, os.stat_result], root: Path) -> Stamps:
    """Those of a sandbox's open files that are the host's, and not the task's own, which lie in `root`."""
    folders = tuple(f"{folder}/" for folder in host_image().borrowed)
    return {
        path: _stamp(status)
        for path, status in sorted(open_files.items())
        if stat.S_ISREG(status.st_mode) and path.startswith(folders) and not os.path.lexists(f"{root}{path}")
    }


def is_the_hosts(path: str, status: os.stat_result) -> bool:
    return _current_stamp(path) == _stamp(status)


def without_those_of(roots: Sequence[Path], stamps: Stamps) -> Stamps:
    return {
        path: stamp for path, stamp in stamps.items() if all(_current_stamp(f"{root}{path}") != stamp for root in roots)
    }


def fingerprint(stamps: Stamps) -> str:
    return f"host:{hashlib.sha256(msgspec.json.encode(stamps)).hexdigest()[:16]}"


def changed(stamps: Stamps) -> list[str]:
    return [path for path, stamp in stamps.items() if _current_stamp(path) != stamp]


def _current_stamp(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        return _stamp(Path(path).stat())
    return None


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, int(status.st_mtime)
