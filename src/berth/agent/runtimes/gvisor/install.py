"""Installs runsc, from Debian's archive or else from gVisor's own release, and the tools of every runtime."""

import hashlib
import http.client
import os
import platform
import shutil
import subprocess
import tempfile
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from berth.agent.linux.cgroups import own_cgroup
from berth.agent.linux.spawn import SYSTEM_PATH, missing_tools
from berth.agent.runtimes.gvisor.runsc import OLDEST_RELEASE, describe, installed_path
from berth.agent.runtimes.podman import tool as podman
from berth.files import sync
from berth.model.errors import BerthError

RELEASE_URL = f"https://storage.googleapis.com/gvisor/releases/release/{OLDEST_RELEASE}"
"""The release that Berth is tested with, which is also the one in Debian 13."""
DEBIAN_SUITE = "trixie"
DEBIAN_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
PACKAGES = {
    "ip": "iproute2",
    "mount": "mount",
    "nft": "nftables",
    "nsenter": "util-linux",
    "setpriv": "util-linux",
    "skopeo": "skopeo",
    "slirp4netns": "slirp4netns",
    "umoci": "umoci",
    "unshare": "util-linux",
}

_MAX_DOWNLOAD_BYTES = 512 << 20
_SILENCE_TIMEOUT_S = 60
_APT_TIMEOUT_S = 900

Say = Callable[[str], None]


def install_runsc(say: Say) -> Path:
    """Install for the whole machine as root, and otherwise for this user. Does nothing a second time."""
    target = installed_path()
    with suppress(BerthError):
        say(f"runsc {describe(target).version} is already installed at {target}.")
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".download-") as scratch:
            program = _fetch(Path(scratch), say)
            program.chmod(0o755)
            version = describe(program).version
            sync(program)
            program.replace(target)
    except OSError as error:
        raise BerthError(f"runsc could not be installed at {target}: {error}.") from error
    say(f"Installed runsc {version} at {target}.")
    return target


def install_packages(say: Say) -> None:
    """Install the missing system tools if this user may, and otherwise say which they are."""
    # Podman's programs are each in a package of the same name.
    packages = sorted({*(PACKAGES[tool] for tool in missing_tools(PACKAGES)), *podman.missing(own_cgroup())})
    if not packages:
        return
    if os.geteuid() != 0 or missing_tools(["apt-get"]):
        say(f"For gVisor, OCI images and Podman, install these packages as root: {' '.join(packages)}.")
        return
    say(f"Installing {', '.join(packages)}.")
    # One broken third-party source fails the update, and need not keep these from being installed.
    with suppress(BerthError):
        _run("apt-get", "update")
    _run("apt-get", "install", "--yes", "--no-install-recommends", "-o", "DPkg::Lock::Timeout=120", *packages)


def _fetch(scratch: Path, say: Say) -> Path:
    if mirror := debian_mirror():
        say(f"Downloading runsc from Debian's archive ({DEBIAN_SUITE}).")
        try:
            return _from_debian(mirror, scratch)
        except BerthError as error:
            say(error.message)
    say("Downloading runsc from gVisor's release.")
    return _from_release(f"{RELEASE_URL}/{platform.machine()}/runsc", scratch / "runsc")


def debian_mirror() -> str | None:
    """Where this system gets Debian's main archive from, if it does."""
    if missing_tools(["apt-get", "dpkg-deb"]) or not DEBIAN_KEYRING.exists():
        return None
    with suppress(BerthError):
        # The labels are known only once the lists have been fetched, as in a fresh container they have not.
        for line in _run("apt-get", "indextargets", "--format", "$(REPO_URI) $(LABEL)").splitlines():
            if line.endswith(" Debian"):
                return line.split()[0]
        for uri in _run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)").split():
            if uri.rstrip("/").endswith(("/debian", "/debian.list")):
                return uri
    return None


def _from_debian(mirror: str, scratch: Path) -> Path:
    """Use apt, and so its signature checks, with lists of its own: the system's sources stay as they are."""
    for folder in ("lists/partial", "cache/archives/partial", "parts"):
        (scratch / folder).mkdir(parents=True)
    (scratch / "sources.list").write_text(f"deb [signed-by={DEBIAN_KEYRING}] {mirror} {DEBIAN_SUITE} main\n")
    (scratch / "status").touch()
    places = {
        "Dir::Etc::sourcelist": "sources.list",
        "Dir::Etc::sourceparts": "parts",
        "Dir::State::lists": "lists",
        "Dir::State::status": "status",
        "Dir::Cache": "cache",
    }
    apt = ["apt-get", *(f"-o{option}={scratch / place}" for option, place in places.items())]
    _run(*apt, "-oAcquire::Languages=none", "update", folder=scratch)
    _run(*apt, "download", "runsc", folder=scratch)
    for package in scratch.glob("runsc_*.deb"):
        _run("dpkg-deb", "--extract", package.name, "package", folder=scratch)
    return scratch / "package/usr/bin/runsc"


def _from_release(url: str, program: Path) -> Path:
    checksum = program.with_suffix(".sha512")
    _download(f"{url}.sha512", checksum)
    _download(url, program)
    with program.open("rb") as file:
        actual = hashlib.file_digest(file, "sha512").hexdigest()
    if checksum.read_bytes().split()[:1] != [actual.encode()]:
        raise BerthError(f"{url} does not match its checksum, and was not installed. Try again.")
    return program


def _download(url: str, path: Path) -> None:
    try:
        with urllib.request.urlopen(url, timeout=_SILENCE_TIMEOUT_S) as response, path.open("wb") as file:
            while chunk := response.read(1 << 20):
                file.write(chunk)
                if file.tell() > _MAX_DOWNLOAD_BYTES:
                    raise BerthError(f"{url} is over {_MAX_DOWNLOAD_BYTES >> 20} MiB, so it is not runsc.")
    except (OSError, http.client.HTTPException) as error:
        mend = f"Get runsc {OLDEST_RELEASE} or newer by other means, and name it in BERTH_RUNSC."
        raise BerthError(f"{url} could not be downloaded: {error}. {mend}") from error


def _run(program: str, *arguments: str, folder: Path | None = None) -> str:
    try:
        result = subprocess.run(
            [shutil.which(program, path=SYSTEM_PATH) or program, *arguments],
            cwd=folder,
            env={**os.environ, "PATH": SYSTEM_PATH, "DEBIAN_FRONTEND": "noninteractive"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_APT_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired as error:
        raise BerthError(f"{program} did not finish in {_APT_TIMEOUT_S} s. Check the network.") from error
    if result.returncode != 0:
        raise BerthError(f"{program} failed: {' '.join(result.stderr.split())[-500:]}")
    return result.stdout
