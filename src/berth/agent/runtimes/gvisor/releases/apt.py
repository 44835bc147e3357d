"""Debian's packages: the system's tools, and a runsc for a host that cannot have gVisor's own."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from berth.agent.linux.spawn import SYSTEM_PATH, missing_tools, run_blocking
from berth.model.errors import BerthError

DEBIAN_SUITE = "trixie"
DEBIAN_RELEASE = "20240729.0"
"""The release of gVisor in that suite."""
DEBIAN_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")

_APT_TIMEOUT_S = 900


def install(packages: Sequence[str]) -> None:
    # One broken third-party source fails the update, and need not keep these from being installed.
    with suppress(BerthError):
        _run("apt-get", "update")
    _run("apt-get", "install", "--yes", "--no-install-recommends", "-o", "DPkg::Lock::Timeout=120", *packages)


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


def fetch_runsc(mirror: str, scratch: Path, release: Path) -> None:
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
    (scratch / "package/usr/bin/runsc").rename(release / "runsc")


def _run(program: str, *arguments: str, folder: Path | None = None) -> str:
    environment = {**os.environ, "PATH": SYSTEM_PATH, "DEBIAN_FRONTEND": "noninteractive"}
    try:
        result = run_blocking(program, *arguments, cwd=folder, environment=environment, timeout_s=_APT_TIMEOUT_S)
    except subprocess.TimeoutExpired as error:
        raise BerthError(f"{program} did not finish in {_APT_TIMEOUT_S} s. Check the network.") from error
    if result.returncode != 0:
        raise BerthError(f"{program} failed: {' '.join(result.stderr.split())[-500:]}")
    return result.stdout
