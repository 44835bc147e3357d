"""The machine: getting what a benchmark needs of it, and describing it beside the results."""

import os
import platform
import re
import shutil
from contextlib import suppress
from pathlib import Path

from benchmarks.harness.processes import run
from benchmarks.harness.results import Failure, say
from berth.agent.linux.spawn import SYSTEM_PATH
from berth.agent.runtimes.doctor import examine
from berth.agent.runtimes.gvisor.releases.runsc import find_runsc

_PACKAGES = {"h2load": "nghttp2-client", "nginx": "nginx-light", "wrk": "wrk"}
_APT_TIMEOUT_S = 600
_LOAD_AT_START = os.getloadavg()[0]


def require_gvisor() -> None:
    if why := examine().why_not_gvisor:
        raise Failure(why)


def program(name: str) -> str:
    """The path of a system program, which root installs if need be."""
    if not _find(name):
        _install(_PACKAGES[name])
    if path := _find(name):
        return path
    raise Failure(f"{name} is not installed. Install the package {_PACKAGES[name]}, or run this as root on Debian.")


def _install(package: str) -> None:
    if os.geteuid() != 0 or not (apt := _find("apt-get")):
        return
    say(f"  Installing {package}.")
    environment = os.environ | {"PATH": SYSTEM_PATH, "DEBIAN_FRONTEND": "noninteractive"}
    # One broken third-party source fails the update, and need not keep this from being installed.
    with suppress(Failure):
        run([apt, "update"], env=environment, timeout_s=_APT_TIMEOUT_S)
    run([apt, "install", "--yes", "--no-install-recommends", package], env=environment, timeout_s=_APT_TIMEOUT_S)


def _find(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=SYSTEM_PATH)


def description() -> str:
    findings = examine()
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    parts = [
        f"{len(os.sched_getaffinity(0))} CPUs ({model[1] if model else platform.machine()})",
        f"{memory_gib:.0f} GiB",
        f"Linux {platform.release()}",
        f"cgroup {findings.cgroups or 'none'}",
        f"Python {platform.python_version()}",
    ]
    if findings.runsc:
        parts.append(f"runsc {find_runsc().version}")
    if nginx := _find("nginx"):
        parts.append(f"nginx {run([nginx, '-v']).rpartition('/')[2].strip()}")
    return f"Hardware: {', '.join(parts)}. Load average at the start: {_LOAD_AT_START:.2f}."
