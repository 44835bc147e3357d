"""The `podman` program: what this host needs it to be told, and running it."""

import re
import resource
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from berth.agent.linux.cgroups import Cgroup, CgroupV1
from berth.agent.linux.processes import has_capabilities
from berth.agent.linux.spawn import SYSTEM_PATH, Outcome, missing_tools, run, run_blocking
from berth.agent.runtimes.common import oci
from berth.model.timeouts import stretched

INSTALLATION_LABEL = "berth.installation"
ATTEMPT_LABEL = "berth.attempt"

OLDEST_VERSION = (4, 3)

_SLIMMED_VERSION = (6, 0)
"""It has dropped slirp4netns and cgroup v1."""
_ANSWER_TIMEOUT_S = stretched(20)
_CAP_SYS_RESOURCE = 24
_INIT_PROGRAMS = ("/usr/libexec/podman/catatonit", "/usr/lib/podman/catatonit")


def missing(cgroups: Cgroup | None) -> list[str]:
    """The programs that the runtime needs and this host lacks."""
    needs_runc = isinstance(cgroups, CgroupV1) or missing_tools(["crun"])
    tools = ["podman", "slirp4netns", *(["runc"] if needs_runc else [])]
    return missing_tools(tools if any(Path(path).exists() for path in _INIT_PROGRAMS) else [*tools, "catatonit"])


def version() -> tuple[int, int] | None:
    """None if there is no Podman that tells it. It is asked once, and again after an upgrade."""
    if path := shutil.which("podman", path=SYSTEM_PATH):
        with suppress(OSError, subprocess.TimeoutExpired):
            return _version(path, Path(path).stat().st_ctime_ns)
    return None


@lru_cache(maxsize=4)
def _version(path: str, _changed_at_ns: int) -> tuple[int, int] | None:
    found = re.search(r"version (\d+)\.(\d+)", run_blocking(path, "--version", timeout_s=_ANSWER_TIMEOUT_S).stdout)
    return (int(found[1]), int(found[2])) if found else None


def unsuitable(cgroups: Cgroup | None) -> tuple[str, str] | None:
    """Why the Podman that is installed cannot be used here, and the mend."""
    if (found := version()) is None:
        return "`podman --version` gives no version.", "Install Podman again."
    if found < OLDEST_VERSION:
        oldest = "{}.{}".format(*OLDEST_VERSION)
        mend = f"Install Podman {oldest} or newer, as Debian 12 and Ubuntu 24.04 have, or use `runtime: gvisor`."
        return "Podman {}.{} lacks options that Berth needs.".format(*found), mend
    if found >= _SLIMMED_VERSION and isinstance(cgroups, CgroupV1):
        return "Podman 6 and newer refuse cgroup v1.", "Boot this host with cgroup v2, or install Podman 5."
    return None


def has_slirp() -> bool:
    return (version() or OLDEST_VERSION) < _SLIMMED_VERSION


class Podman:
    def __init__(self, cgroups: Cgroup) -> None:
        # systemd would put containers in a slice of its own. And under v1 only runc will do: crun refuses a host
        # that has a v2 tree as well, and cannot place a container relative to its caller in each hierarchy.
        runtime = ["--runtime=runc"] if isinstance(cgroups, CgroupV1) else []
        self.command = ("podman", "--log-level=error", "--cgroup-manager=cgroupfs", *runtime)

    async def run(self, *arguments: str | Path, folder: Path = Path("/"), join: Sequence[Path] = ()) -> Outcome:
        return await run(*self.command, *arguments, folder=folder, environment=oci.tool_environment(), join=join)

    async def containers(self, installation: str) -> set[str]:
        """The attempts for which Podman has a container."""
        ours = f"--filter=label={INSTALLATION_LABEL}={installation}"
        outcome = await self.run("ps", "--all", ours, '--format={{index .Labels "' + ATTEMPT_LABEL + '"}}')
        return set(outcome.output.split()) if outcome.code == 0 else set()


def ulimit_options() -> list[str]:
    """Podman's own limits are higher than the agent's, and are refused where root may not raise a limit."""
    if has_capabilities(_CAP_SYS_RESOURCE):
        return []
    files, processes = (resource.getrlimit(kind)[1] for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC))
    pid_max = int(Path("/proc/sys/kernel/pid_max").read_bytes())  # Podman lowers its own limit to this.
    processes = pid_max if processes == resource.RLIM_INFINITY else min(processes, pid_max)
    return [f"--ulimit=nofile={files}:{files}", f"--ulimit=nproc={processes}:{processes}"]
