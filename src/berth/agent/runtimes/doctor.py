"""What `berth doctor` reports: which runtimes work on this host, and how to mend the rest. It changes nothing."""

import os
import platform
from datetime import date
from pathlib import Path

from msgspec import Struct

from berth.agent.fingerprint.cores import isolated_cpus
from berth.agent.linux import cgroups, delegation
from berth.agent.linux.processes import NAMESPACE_CAPABILITIES, has_capabilities
from berth.agent.linux.spawn import missing_tools
from berth.agent.linux.systemd import Systemd
from berth.agent.runtimes.gvisor.images import store
from berth.agent.runtimes.gvisor.network import namespace, outbound
from berth.agent.runtimes.gvisor.releases.risks import mend_for, risks_of
from berth.agent.runtimes.gvisor.releases.runsc import SETUP, Runsc, UnsuitableRunsc, find_runsc
from berth.agent.runtimes.podman import tool as podman
from berth.agent.volumes import support as volumes
from berth.model.cpus import show_cpus
from berth.system import pidfds


class Check(Struct, frozen=True):
    name: str
    ok: bool
    detail: str
    mend: str | None = None


class Findings(Struct, frozen=True, kw_only=True):
    runsc: str | None
    gvisor: bool
    why_not_gvisor: str | None
    podman: bool
    why_not_podman: str | None
    cgroups: str | None
    """`v1`, `v2`, or null if Berth may not make any."""
    checks: list[Check]


def examine() -> Findings:
    own = delegation.expected_cgroup()
    runsc, runsc_check = _runsc()
    rights, cgroup_check, podman_check = _rights(), _cgroups(own), _podman(own)
    network_tools = _tools("network tools", (*namespace.TOOLS, "mount", "flock"), "gVisor")
    for_gvisor = [_kernel(), rights, runsc_check, cgroup_check, network_tools]
    why_not_gvisor, why_not_podman = _obstacle(for_gvisor), _obstacle([rights, cgroup_check, podman_check])
    return Findings(
        runsc=str(runsc.path) if runsc else None,
        gvisor=why_not_gvisor is None,
        why_not_gvisor=why_not_gvisor,
        podman=why_not_podman is None,
        why_not_podman=why_not_podman,
        cgroups=None if own is None else _version(own),
        checks=[
            *for_gvisor,
            *([_release(runsc)] if runsc else []),
            _limits(own),
            _cpusets(own),
            _shutdown(),
            _overlay(),
            _outbound(),
            _tools("image tools", store.TOOLS, "an OCI image"),
            podman_check,
            _volumes(),
        ],
    )


def unenforced_limits(own: cgroups.Cgroup | None) -> str | None:
    """What to tell the user, if tasks below this cgroup cannot have every limit."""
    return _obstacle([_limits(own)])


def _obstacle(checks: list[Check]) -> str | None:
    return next((f"{check.detail} {check.mend}" for check in checks if not check.ok), None)


def _kernel() -> Check:
    if platform.system() != "Linux":
        return Check("kernel", False, f"This is {platform.system()}.", "Use Linux 5.4 or newer.")
    try:
        os.close(pidfds.open_pidfd(os.getpid()))
    except OSError:
        return Check("kernel", False, "This system has no pidfds.", "Use Linux 5.4 or newer.")
    if platform.machine() not in ("x86_64", "aarch64"):
        return Check("kernel", False, f"gVisor does not run on {platform.machine()}.", "Use x86-64 or Arm64.")
    return Check("kernel", True, f"Linux {platform.release()} on {platform.machine()}.")


def _rights() -> Check:
    if os.geteuid() != 0:
        return Check("rights", False, "Sandboxes and containers need root.", "Run Berth as root, as with sudo.")
    if not has_capabilities(*NAMESPACE_CAPABILITIES):
        detail = "Sandboxes and containers need CAP_SYS_ADMIN and CAP_NET_ADMIN, which this root lacks."
        return Check("rights", False, detail, "If this is a container, run it with --privileged.")
    return Check("rights", True, "Root, with the right to make namespaces.")


def _runsc() -> tuple[Runsc | None, Check]:
    try:
        runsc = find_runsc()
    except UnsuitableRunsc as error:
        return None, Check("runsc", False, error.problem, error.mend)
    return runsc, Check("runsc", True, f"Version {runsc.version}, at {runsc.path}.")


def _release(runsc: Runsc) -> Check:
    if risks := risks_of(runsc, date.today()):
        return Check("gVisor release", False, " ".join(risks.values()), mend_for(runsc))
    return Check("gVisor release", True, "No risk is known in it.")


def _podman(own: cgroups.Cgroup | None) -> Check:
    if missing := podman.missing(own):
        return Check("podman", False, f"Not installed, and needed for Podman: {', '.join(missing)}.", SETUP)
    if obstacle := podman.unsuitable(own):
        return Check("podman", False, *obstacle)
    return Check("podman", True, "Podman is installed, with the programs that it runs.")


def _cgroups(own: cgroups.Cgroup | None) -> Check:
    if own is None:
        detail = "No cgroup can be made here, so only processes can run, and a process can outlive its task."
        return Check("cgroups", False, detail, delegation.mend("memory"))
    return Check("cgroups", True, f"Cgroup {_version(own)}, below {own.paths['freezer']}.")


def _limits(own: cgroups.Cgroup | None) -> Check:
    if lacking := [name for name in cgroups.LIMITING if own is None or name not in own.paths]:
        detail = (
            f"Limits on {', '.join(lacking)} cannot be enforced. "
            "A process runs without them, and a sandbox or container that asks for one is refused."
        )
        return Check("limits", False, detail, delegation.mend(lacking[0]))
    return Check("limits", True, "Limits on cpu, memory and pids are enforced.")


def _cpusets(own: cgroups.Cgroup | None) -> Check:
    if own is None or cgroups.CPUSET not in own.paths:
        detail = "CPU pools pin by affinity alone, which a task can undo."
        return Check("cpusets", False, detail, delegation.mend(cgroups.CPUSET))
    allowed = os.sched_getaffinity(0)
    if unreached := isolated_cpus() - allowed:
        detail = f"CPU {show_cpus(unreached)} is isolated and not in Berth's affinity, so no pool can have it."
        return Check("cpusets", False, detail, f"Start Berth under `taskset -c {show_cpus(allowed | unreached)}`.")
    return Check("cpusets", True, f"CPU pools are enforced, and may use CPU {show_cpus(allowed)}.")


def _shutdown() -> Check:
    if Systemd.own():
        return Check("shutdown", True, "systemd has Berth save its actors before the machine shuts down.")
    detail = "Berth has no systemd to ask, so a shutdown may end actors before they are saved."
    return Check("shutdown", False, detail, "Have `berth down` run before it, or stop Berth with SIGINT.")


def _overlay() -> Check:
    loaded = "overlay" in Path("/proc/filesystems").read_text().split()
    if loaded or any(Path("/lib/modules", platform.release()).glob("kernel/fs/overlayfs/overlay.ko*")):
        return Check("overlayfs", True, "This kernel has it.")
    detail = "This kernel has no overlayfs, which `image: host` needs."
    return Check("overlayfs", False, detail, "Run `modprobe overlay` on the host.")


def _outbound() -> Check:
    if obstacle := outbound.obstacle():
        return Check("outbound", False, *obstacle)
    return _tools("outbound", outbound.TOOLS, "a sandbox that may call out")


def _volumes() -> Check:
    if obstacle := volumes.obstacle():
        return Check("volumes", False, *obstacle)
    return Check("volumes", True, "Each is a file system of its size, on a loop device.")


def _tools(name: str, tools: tuple[str, ...], user: str) -> Check:
    if missing := missing_tools(tools):
        return Check(name, False, f"Not installed, and needed for {user}: {', '.join(missing)}.", SETUP)
    return Check(name, True, f"Installed: {', '.join(tools)}.")


def _version(own: cgroups.Cgroup) -> str:
    return "v1" if isinstance(own, cgroups.CgroupV1) else "v2"
