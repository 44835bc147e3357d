"""Installs the Debian packages that the tests need beyond those of `berth setup`: `python -m tests.packages`."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from uv import find_uv_bin

FOR_TESTS = (
    "apache2-utils",
    "busybox-static",
    "chromium",
    "docker-registry",
    "e2fsprogs",
    "nginx",
    "pebble",
    "pgbouncer",
)

PROGRAM_ONLY = {
    "docker-registry": Path("usr/bin/docker-registry"),
    "nginx": Path("usr/sbin/nginx"),
    "pgbouncer": Path("usr/sbin/pgbouncer"),
}
"""Installing one of these would start a service, open to the network, now and at every boot. Its program is copied
out of the package instead, so none of the package's scripts runs."""
PROGRAMS_FOLDER = Path("/usr/local/bin")

APT_TIMEOUT_S = 900


def ensure(packages: Iterable[str]) -> list[str]:
    """Install those that are missing, if this user may. Says what is left out, and returns it."""
    missing = [package for package in packages if not _is_installed(package)]
    if not missing:
        return []
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        obstacle = "That takes root and apt."
    else:
        print(f"Installing {', '.join(missing)}.", flush=True)
        update()
        obstacle = _install(missing)
        missing = [package for package in missing if not _is_installed(package)]
    if obstacle is None:
        return []
    print(f"Could not install {', '.join(missing)}. {obstacle} Going on: what needs a missing program is skipped.")
    return missing


def unpack(packages: Iterable[str], folder: Path) -> None:
    """Put their files below `folder`, and run none of their scripts, so that no service is started or enabled."""
    with tempfile.TemporaryDirectory() as scratch:
        if obstacle := _apt("download", *packages, folder=scratch):
            raise OSError(obstacle)
        for archive in Path(scratch).glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", archive, folder], check=True)


def dependencies(*packages: str) -> list[str]:
    """What these depend on directly."""
    listing = subprocess.run(["apt-cache", "depends", *packages], capture_output=True, text=True, check=True).stdout
    return sorted(set(re.findall(r"^  Depends: (\w\S*)", listing, re.MULTILINE)))


def python_environment(folder: Path, *requirements: str | Path) -> None:
    """A virtual environment of this Python. It is compiled, since a sandbox cannot cache bytecode."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    options = ("--quiet", "--system-certs", "--compile-bytecode", "--link-mode=copy", "--python", folder / "bin/python")
    subprocess.run([find_uv_bin(), "pip", "install", *options, *requirements], stdin=subprocess.DEVNULL, check=True)


def update() -> None:
    _apt("update")  # One broken source fails the update, and need not keep anything from being installed.


def _install(packages: list[str]) -> str | None:
    """What went wrong, if anything did."""
    obstacles = [_copy_program(package) for package in packages if package in PROGRAM_ONLY]
    needed = (each for package in packages if package in PROGRAM_ONLY for each in dependencies(package))
    libraries = [each for each in needed if each.startswith("lib") and not _is_installed(each)]
    if whole := [package for package in packages if package not in PROGRAM_ONLY] + libraries:
        obstacles.append(_apt("install", "--yes", "--no-install-recommends", "-o", "DPkg::Lock::Timeout=120", *whole))
    return " ".join(filter(None, obstacles)) or None


def _copy_program(package: str) -> str | None:
    program = PROGRAM_ONLY[package]
    try:
        with tempfile.TemporaryDirectory(dir=PROGRAMS_FOLDER, prefix=".download-") as scratch:
            unpack([package], Path(scratch, "files"))
            Path(scratch, "files", program).replace(PROGRAMS_FOLDER / program.name)
    except (OSError, subprocess.CalledProcessError) as error:
        return f"{package} could not be unpacked: {str(error).rstrip('.')}."
    return None


def _is_installed(package: str) -> bool:
    if package in PROGRAM_ONLY:
        return shutil.which(PROGRAM_ONLY[package].name) is not None
    if not shutil.which("dpkg-query"):
        return False
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}", package]
    return subprocess.run(query, capture_output=True, text=True).stdout == "installed"


def _apt(*arguments: str, folder: str | None = None) -> str | None:
    """What went wrong, if anything did."""
    try:
        result = subprocess.run(
            ["apt-get", *arguments],
            cwd=folder,
            env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=APT_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return f"apt-get did not finish in {APT_TIMEOUT_S} s."
    return f"apt-get says: {' '.join(result.stderr.split())[-300:]}." if result.returncode else None


if __name__ == "__main__":
    ensure(FOR_TESTS)
