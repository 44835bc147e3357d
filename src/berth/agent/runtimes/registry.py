"""Which runtimes this host can offer."""

from pathlib import Path

from berth.agent.fingerprint.doctor import examine
from berth.agent.linux import cgroups
from berth.agent.linux.delegation import own_cgroup_for_tasks
from berth.agent.linux.processes import become_reaper
from berth.agent.linux.spawn import seal_descriptors
from berth.agent.runtimes.base import Runtime, Site
from berth.agent.runtimes.common.cpu_assignment import Pinner
from berth.agent.runtimes.common.ports import Ports
from berth.agent.runtimes.gvisor.runtime import GvisorRuntime
from berth.agent.runtimes.podman.runtime import PodmanRuntime
from berth.agent.runtimes.process.runtime import ProcessRuntime
from berth.model.spec.tasks import RuntimeName


def open_runtimes(
    site: Site, pinner: Pinner, parent: cgroups.Cgroup | None = None
) -> tuple[dict[RuntimeName, Runtime], dict[RuntimeName, str]]:
    """The runtimes that work here, and for each of the others, why not and how to get it.

    Tasks' cgroups are below `parent`, or else this process's own. Also readies this process to be the parent of tasks.
    """
    become_reaper()
    seal_descriptors()
    findings = examine()
    parent = parent or own_cgroup_for_tasks()
    ports = Ports()
    pinner.has_cpusets = parent is not None and cgroups.CPUSET in parent.paths
    runtimes: dict[RuntimeName, Runtime] = {RuntimeName.PROCESS: ProcessRuntime(site, parent, ports, pinner)}
    if parent and findings.runsc and findings.gvisor:
        runtimes[RuntimeName.GVISOR] = GvisorRuntime(site, parent, Path(findings.runsc), pinner)
    if parent and findings.podman:
        runtimes[RuntimeName.PODMAN] = PodmanRuntime(site, parent, ports, pinner)
    reasons = {RuntimeName.GVISOR: findings.why_not_gvisor, RuntimeName.PODMAN: findings.why_not_podman}
    return runtimes, {name: reason for name, reason in reasons.items() if reason}
