"""Which CpuPools each node follows, and what an apply may therefore not do."""

from collections.abc import Iterable, Iterator

from berth.core.placement.room import matches
from berth.core.policy.base import Proposal
from berth.core.records.objects import Workload
from berth.core.state.cluster import Cluster
from berth.core.state.cpus import divide, fractions
from berth.core.state.nodes import Node
from berth.model.errors import FieldPath, Invalid
from berth.model.quantities import CPU
from berth.model.spec.cluster_objects import CpuPools, CpuPoolType
from berth.model.spec.manifests import Manifest


def redivide(cluster: Cluster, nodes: Iterable[Node]) -> None:
    for node in nodes:
        chosen, info = _followed(node, cluster.settings(CpuPools)), node.record.info
        source, spec = (chosen.key.name, chosen.spec) if chosen else (None, None)
        node.cpus.follow(source, spec, info.cores, info.capacity.get(CPU, 0))
        cluster.nodes.news_for(node)
        cluster.mark_changed(node.key)
    for each in cluster.settings(CpuPools):
        cluster.mark_changed(each.key)
    cluster.dirty.schedule = True


def _followed(node: Node, candidates: Iterable[CpuPools]) -> CpuPools | None:
    matching = (each for each in candidates if matches(node, each.spec.node_selector.items()))
    return min(matching, key=lambda each: (-len(each.spec.node_selector), each.key.name), default=None)


def validate(proposal: Proposal) -> None:
    """Refuse pools that do not suit a node, and tasks that do not suit the pools."""
    cluster, coming = proposal.cluster, proposal.coming
    before = {each.key: each for each in cluster.settings(CpuPools)}
    changed = {key: each for key, each in coming.items() if isinstance(each, CpuPools) and each != before.get(key)}
    after = before | changed
    for node in cluster.nodes.values() if changed else ():
        if (chosen := _followed(node, after.values())) and chosen.key in changed:
            try:
                divide(chosen.spec, node.record.info.cores)
            except Invalid as error:
                proposal.refuse(chosen.key, error.path, f"{node.key} {error.message}")
    for key, manifest in coming.items():
        for path, pool, cause in _misuses(manifest, after.values()):
            proposal.refuse(key, (*path, "cpuPools", pool), cause)
    for workload in (each for each in cluster.each(Workload) if cluster.pending.of(each.key)) if changed else ():
        for _, pool, cause in () if workload.key in coming else _misuses(workload.manifest, after.values()):
            for key in (key for key, each in changed.items() if pool in each.spec.pools):
                proposal.refuse(key, ("spec", "pools", pool), f"{workload.key} waits for this pool, and {cause}")


def _misuses(manifest: Manifest, applied: Iterable[CpuPools]) -> Iterator[tuple[FieldPath, str, str]]:
    """A name may have another type on other nodes, so a request is wrong only if it is wrong everywhere."""
    for path, task in manifest.tasks.items():
        for pool in task.cpu_pools:
            types = {each.spec.pools[pool].type for each in applied if pool in each.spec.pools}
            if types == {CpuPoolType.DEFAULT}:
                yield path, pool, f'"{pool}" is the default pool, which tasks get by asking for none. Remove it.'
            elif types and CpuPoolType.SHARED not in types and (text := fractions(task).get(pool)):
                cause = f'"{text}" is a fraction of a core, and "{pool}" is an exclusive pool'
                yield path, pool, f"{cause}. Ask for whole cores, or use the shared pool."
