"""Which runtimes this host can offer."""

from pathlib import Path

from berth.agent.host import NodeHome
from berth.agent.linux import cgroups
from berth.agent.linux.cgroup_tree import CgroupTree
from berth.agent.linux.disk import names_in
from berth.agent.linux.processes import become_reaper
from berth.agent.linux.spawn import set_close_on_exec
from berth.agent.names.cluster_names import ClusterNames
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
    home: NodeHome, assigner: CpuAssigner, disks: Disks, tree: CgroupTree | None, names: ClusterNames | None = None
) -> tuple[dict[RuntimeName, Runtime], dict[RuntimeName, str]]:
    """The runtimes that work here, and for each of the others, why not and how to get it.

    Also readies this process to be the parent of tasks.
    """
    become_reaper()
    set_close_on_exec()
    findings = examine()
    if tree:
        tree.prune()
    ports, names = Ports(), names or ClusterNames(home.folder)
    assigner.has_cpusets = tree is not None and cgroups.CPUSET in tree.parent.paths
    runtimes: dict[RuntimeName, Runtime] = {RuntimeName.PROCESS: ProcessRuntime(home, tree, ports, assigner, disks)}
    if tree and findings.runsc and findings.gvisor:
        runtimes[RuntimeName.GVISOR] = GvisorRuntime(home, tree, Path(findings.runsc), assigner, disks, names)
    if tree and findings.podman:
        runtimes[RuntimeName.PODMAN] = PodmanRuntime(home, tree, ports, assigner, disks, names)
    reasons = {RuntimeName.GVISOR: findings.why_not_gvisor, RuntimeName.PODMAN: findings.why_not_podman}
    return runtimes, {name: reason for name, reason in reasons.items() if reason}


def has_spares(home: NodeHome) -> bool:
    """Whether a runtime has left anything on the host that it made ahead of need, and so is in no journal."""
    return bool(names_in(sandboxes_folder(home)))
