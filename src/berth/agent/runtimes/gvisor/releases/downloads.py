"""Fetches a release from gVisor's own site, or from a mirror of it, and checks it before anything of it is read."""

import hashlib
import http.client
import platform
import re
import shutil
import tarfile
import urllib.error
import urllib.request
from pathlib import Path

from berth.agent.runtimes.gvisor.releases.runsc import SIDECARS
from berth.model.errors import BerthError, NotFound

SITE = "https://storage.googleapis.com/gvisor/releases/release"
MAX_DOWNLOAD_BYTES = 512 << 20
MAX_UNPACKED_BYTES = 2 << 30
MAX_MEMBERS = 100

_ARCHIVE = "gvisor.tar.bz2"
_SILENCE_TIMEOUT_S = 20
_WANTED = re.compile(rf"(?:\./)?(runsc|{SIDECARS}/\w[\w.-]*)")


def fetch_release(site: str, number: str, scratch: Path, release: Path) -> None:
    folder = f"{site.rstrip('/')}/{number}/{platform.machine()}"
    try:
        _fetch_checked(f"{folder}/{_ARCHIVE}", scratch / _ARCHIVE)
    except NotFound as missing:
        try:
            _fetch_checked(f"{folder}/runsc", scratch / "runsc")  # Until July 2026 a release was this one file.
        except NotFound:
            raise missing from None
        (scratch / "runsc").rename(release / "runsc")
    else:
        unpack(scratch / _ARCHIVE, release)


def unpack(archive: Path, release: Path) -> None:
    """Take runsc and its sidecars, as plain files. No path, link, owner or mode of the archive's is followed."""
    total_bytes = 0
    try:
        with tarfile.open(archive, "r:bz2") as members:
            for count, member in enumerate(members, 1):
                total_bytes += member.size
                if total_bytes > MAX_UNPACKED_BYTES or count > MAX_MEMBERS:
                    raise BerthError(f"{archive.name} holds too much to be a release of gVisor.")
                if not (wanted := _WANTED.fullmatch(member.name)):
                    continue
                if not (member.isreg() and (contents := members.extractfile(member))):
                    raise BerthError(f"{wanted[1]} in {archive.name} is not a plain file.")
                (release / wanted[1]).parent.mkdir(exist_ok=True)
                with (release / wanted[1]).open("wb") as file:
                    shutil.copyfileobj(contents, file)
    except (tarfile.TarError, EOFError) as error:
        raise BerthError(f"{archive.name} cannot be unpacked: {error}.") from error
    if not (release / "runsc").exists():
        raise BerthError(f"{archive.name} holds no runsc.")


def _fetch_checked(url: str, path: Path) -> None:
    checksum = path.with_name(f"{path.name}.sha512")
    _download(f"{url}.sha512", checksum)
    _download(url, path)
    with path.open("rb") as file:
        actual = hashlib.file_digest(file, "sha512").hexdigest()
    if checksum.read_bytes().split()[:1] != [actual.encode()]:
        raise BerthError(f"{url} does not match its checksum, and was not installed.")


def _download(url: str, path: Path) -> None:
    try:
        with urllib.request.urlopen(url, timeout=_SILENCE_TIMEOUT_S) as response, path.open("wb") as file:
            while chunk := response.read(1 << 20):
                file.write(chunk)
                if file.tell() > MAX_DOWNLOAD_BYTES:
                    raise BerthError(f"{url} is over {MAX_DOWNLOAD_BYTES >> 20} MiB, so it is not gVisor.")
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = error.reason if type(error) is urllib.error.URLError else error
        missing = isinstance(cause, FileNotFoundError) or getattr(error, "code", None) == http.client.NOT_FOUND
        raise (NotFound if missing else BerthError)(f"{url} could not be downloaded: {cause}.") from error
