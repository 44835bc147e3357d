"""Installs the real programs: `python -m tests.programs.install`.

All lie below /usr, where a sandbox of `image: host` sees them. Debian's servers are only unpacked, since installing
one would start it on the host.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests import packages
from tests.programs import e2b_clients

PREFIX = Path("/usr/local/lib/berth-test-programs")
DEBIAN = PREFIX / "debian"
PYTHON = PREFIX / "python"
NODE_MODULES = PREFIX / "node_modules"

REQUIREMENTS = Path(__file__).with_name("requirements.lock")
FROM_NPM = ("ws@8.23.4",)
FROM_DEBIAN = ("ca-certificates", "chromium", "curl", "default-jdk-headless", "libjetty9-extra-java", "openssh-client")
SERVERS = ("nats-server", "openssh-server", "redis-server", "redis-tools")

_STAMP = PREFIX / "installed"


def is_installed():
    return _STAMP.exists() and _STAMP.read_text() == _fingerprint()


def install():
    print("Installing the real programs.", flush=True)
    os.umask(0o022)  # PostgreSQL does not run as root.
    shutil.rmtree(PREFIX, ignore_errors=True)
    DEBIAN.mkdir(parents=True)
    _from_debian()
    packages.python_environment(PYTHON, "--requirement", REQUIREMENTS)
    quietly = ("--silent", "--no-audit", "--no-fund", "--no-update-notifier")
    _run("npm", "install", "--prefix", PREFIX, "--ignore-scripts", *quietly, *FROM_NPM)
    _STAMP.write_text(_fingerprint())


def _from_debian():
    packages.update()
    (postgres,) = packages.dependencies("postgresql")
    servers = (*SERVERS, postgres, postgres.replace("-", "-client-"))
    libraries = [name for name in packages.dependencies(*servers) if name.startswith("lib")]
    # Node's own packages bring npm along, and conflict with Debian's.
    node = () if all(shutil.which(name, path="/usr/local/bin:/usr/bin") for name in ("node", "npm")) else ("npm",)
    if missing := packages.ensure([*FROM_DEBIAN, *libraries, *node]):
        sys.exit(f"The real programs need {', '.join(missing)}.")
    packages.unpack(servers, DEBIAN)


def _run(*command):
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True)


def _fingerprint():
    """A sandbox sees no Python but the host's and Berth's, so the programs' environment must follow Berth's."""
    wanted = (REQUIREMENTS.read_text(), FROM_NPM, FROM_DEBIAN, SERVERS, sys.base_prefix)
    return hashlib.sha256(repr(wanted).encode()).hexdigest()


if __name__ == "__main__":
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        print("Installing the real programs takes root and apt. Going on without them.")
        sys.exit()
    if not is_installed():
        install()
    if not e2b_clients.is_installed():
        e2b_clients.install()
