"""Which runtimes this host can offer."""

from pathlib import Path

from berth.agent.host import NodeHome
from berth.agent.linux import cgroups
from berth.agent.linux.delegation import own_cgroup_for_tasks
from berth.agent.linux.disk import names_in
from berth.agent.linux.processes import become_reaper
from berth.agent.linux.spawn import set_close_on_exec
from berth.agent.runtimes.base import Runtime
from berth.agent.runtimes.common.cpu_assignment import CpuAssigner
from berth.agent.runtimes.common.ports import Ports
from berth.agent.runtimes.doctor import examine
from berth.agent.runtimes.gvisor.runtime import GvisorRuntime
from berth.agent.runtimes.gvisor.sandbox.sandbox import sandboxes_folder
from berth.agent.runtimes.podman.runtime import PodmanRuntime
from berth.agent.runtimes.process.runtime import ProcessRuntime
from berth.agent.volumes.disks import Disks
from berth.model.runtimes import RuntimeName


def open_runtimes(
    home: NodeHome, assigner: CpuAssigner, disks: Disks, parent: cgroups.Cgroup | None = None
) -> tuple[dict[RuntimeName, Runtime], dict[RuntimeName, str]]:
    """The runtimes that work here, and for each of the others, why not and how to get it.

    Tasks' cgroups are below `parent`, or else this process's own. Also readies this process to be the parent of tasks.
    """
    become_reaper()
    set_close_on_exec()
    findings = examine()
    parent = parent or own_cgroup_for_tasks()
    ports = Ports()
    assigner.has_cpusets = parent is not None and cgroups.CPUSET in parent.paths
    runtimes: dict[RuntimeName, Runtime] = {RuntimeName.PROCESS: ProcessRuntime(home, parent, ports, assigner, disks)}
    if parent and findings.runsc and findings.gvisor:
        runtimes[RuntimeName.GVISOR] = GvisorRuntime(home, parent, Path(findings.runsc), assigner, disks)
    if parent and findings.podman:
        runtimes[RuntimeName.PODMAN] = PodmanRuntime(home, parent, ports, assigner, disks)
    reasons = {RuntimeName.GVISOR: findings.why_not_gvisor, RuntimeName.PODMAN: findings.why_not_podman}
    return runtimes, {name: reason for name, reason in reasons.items() if reason}


def has_spares(home: NodeHome) -> bool:
    """Whether a runtime has left anything on the host that it made ahead of need, and so is in no journal."""
    return bool(names_in(sandboxes_folder(home)))
