"""`image: host`: the host's /usr, Berth's Python, and the few public parts of /etc that programs in /usr rely on."""

import os
import stat
import sys
from collections import deque
from contextlib import suppress
from functools import cache
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from berth.agent.runtimes.common.accounts import Account
from berth.agent.runtimes.common.tasks import host_path
from berth.agent.runtimes.gvisor.images.store import Image

_BESIDE_USR = ("/bin", "/sbin", "/lib", "/lib32", "/lib64")
_ETC = Path("/etc")
_PUBLIC_SETTINGS = (
    # Mere indexes of /usr, without which `awk` and the libraries in /usr/local would not be found.
    *("alternatives", "ld.so.cache"),
    # Certificate authorities, where Debian, Fedora and Arch keep them.
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates/extracted", "crypto-policies"),
    *("pki/ca-trust", "pki/java", "pki/tls/cert.pem", "pki/tls/certs", "pki/tls/openssl.cnf"),
    # Parts of packages that distributions have moved out of /usr.
    *("java", "java-*", "chromium.d", "fonts"),
    *("R/ldpaths", "R/Makeconf", "R/Renviron"),  # Not its `.site` files, which may hold logins.
    *("mime.types", "os-release", "protocols", "services"),
)
_NOBODY = 65534
_FILES = {
    "/etc/passwd": "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/nonexistent:/bin/false\n",
    "/etc/group": "root:x:0:\nnogroup:x:65534:\n",
}


class _Scan(Struct, frozen=True):
    image: Image
    changed_at: dict[Path, int]
    """When an entry was last added to each folder that was looked through, or removed from it."""


_scans: deque[_Scan] = deque(maxlen=1)


def host_image() -> Image:
    """It follows packages as they are installed."""
    if not _scans or any(_changed_at(folder) != then for folder, then in _scans[0].changed_at.items()):
        _scans.append(_with_settings(_programs()))
    return _scans[0].image


def _with_settings(image: Image) -> _Scan:
    """A file or a folder that not every user of the host may read is shown as an empty file."""
    host_paths, links, files = dict(image.host_paths), dict(image.links), dict(image.files)
    changed_at = {folder: _changed_at(folder) for folder in (_ETC, _ETC / "ssl")}
    found = [path for pattern in _PUBLIC_SETTINGS for path in sorted(_ETC.glob(pattern)) if _is_public(path)]
    for path in found:
        if path.is_symlink():
            links[str(path)] = str(path.readlink())
        else:
            host_paths[str(path)] = str(path)
    for folder in (folders := [path for path in found if path.is_dir() and not path.is_symlink()]):
        changed_at[folder] = _changed_at(folder)
        for entry in sorted(folder.iterdir()):
            if not _is_public(entry):
                files[str(entry)] = ""
            elif entry.is_dir() and not entry.is_symlink():
                folders.append(entry)
    return _Scan(replace(image, host_paths=host_paths, links=links, files=files), changed_at)


def _is_public(path: Path) -> bool:
    with suppress(FileNotFoundError):
        return bool(path.lstat().st_mode & stat.S_IROTH)
    return False


def _changed_at(folder: Path) -> int:
    with suppress(FileNotFoundError):
        return folder.stat().st_mtime_ns
    return 0


@cache
def _programs() -> Image:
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
    return Image(
        host_paths={str(folder): str(folder) for folder in folders},
        links=links,
        files=_FILES,
        environment={"PATH": host_path(), "HOME": "/root", "LANG": "C.UTF-8"},
        working_folder="/app",
    )


def with_account(image: Image, account: Account) -> Image:
    """The sandbox learns of this one account, and of no other of the host's."""
    name = account.name or "user"
    if account.uid in (0, _NOBODY):
        return image.run_as(account)
    entry = f"{name}:x:{account.uid}:{account.gid}::/home/{name}:/bin/sh\n"
    files = image.files | {"/etc/passwd": _FILES["/etc/passwd"] + entry}
    return replace(image, files=files).run_as(replace(account, home=f"/home/{name}"))


def _hops(path: Path) -> list[Path]:
    return [path, *_hops(Path(os.path.normpath(path.parent / path.readlink())))] if path.is_symlink() else []
