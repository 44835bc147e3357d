"""Between nodes' labels and the paths of `topology`: which levels apply, and which domain a node is in."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from berth.core.placement import topology
from berth.core.placement.room import Room
from berth.core.state.cluster import Cluster
from berth.core.state.nodes import Node
from berth.core.state.pending import Demand
from berth.model.names import DEFAULT_TOPOLOGY, HOSTNAME_LABEL
from berth.model.spec.cluster_objects import Topology
from berth.model.spec.workloads import Closeness

Domain = tuple[tuple[str, str], ...]


class TopologyRule(Struct, frozen=True):
    """A closeness, read against the levels of a topology."""

    closeness: Closeness
    levels: tuple[str, ...]

    def depth(self, label: str | None) -> int | None:
        return self.levels.index(label) + 1 if label else None

    def domains(self, nodes: Iterable[Node], depth: int) -> dict[topology.Path, list[Node]]:
        """A node that lacks any level's label is in none."""
        found = defaultdict(list)
        for node in nodes:
            labels = node.record.info.labels
            if all(level in labels for level in self.levels):
                found[tuple(labels[level] for level in self.levels[:depth])].append(node)
        return found

    def binding_domain(self, node: Node) -> Domain:
        """The domain in which a member placed on this node must be replaced."""
        slices, labels = self.closeness.slices, node.record.info.labels
        depth = self.depth(slices.label if slices else self.closeness.required) or 0
        return tuple((level, labels[level]) for level in self.levels[:depth])

    def place(self, room: Room, demand: Demand, count: int, nodes: list[Node]) -> list[Node] | str:
        closeness, slices = self.closeness, self.closeness.slices
        request = topology.Request(
            count=count,
            depth=self.depth(closeness.required or closeness.preferred),
            required=closeness.required is not None,
            slice_depth=self.depth(slices.label) if slices else None,
            slice_size=slices.size if slices else 1,
        )
        leaves = self.domains(nodes, len(self.levels))
        if not leaves:
            return f"No node that could take it has all of the labels {', '.join(self.levels)}."
        free = {path: {node.name: room.holds(node, demand) for node in leaf} for path, leaf in leaves.items()}
        if isinstance(found := topology.assign(free, request), topology.Miss):
            return self._miss(found, count)
        by_name = {node.name: node for node in nodes}
        return [by_name[name] for name in found]

    def _miss(self, miss: topology.Miss, count: int) -> str:
        whole = " in whole slices" if self.closeness.slices else ""
        if not (miss.nearest and self.closeness.required):
            return f"All {count} members must start together, and there is room for {miss.holds}{whole}."
        nearest = ",".join(f"{level}={value}" for level, value in zip(self.levels, miss.nearest, strict=False))
        rule = f"All {count} members must share one {self.closeness.required}."
        return f"{rule} The nearest, {nearest}, has room for {miss.holds}{whole}."


def topology_rule(cluster: Cluster, closeness: Closeness, name: str | None) -> TopologyRule | str:
    """With no Topology at all, the labels that are asked for make one."""
    asked = [closeness.required or closeness.preferred, closeness.slices and closeness.slices.label]
    labels = [label for label in asked if label]
    if (named := cluster.setting(Topology, name or DEFAULT_TOPOLOGY)) is None:
        if name:
            return f'Its flavor names the Topology "{name}", which does not exist.'
        return TopologyRule(closeness, tuple(dict.fromkeys((*labels, HOSTNAME_LABEL))))
    levels = named.spec.levels
    if missing := [label for label in labels if label not in levels]:
        return f'It can never fit: {named.key} has no level "{missing[0]}". Its levels are {", ".join(levels)}.'
    if labels != sorted(labels, key=levels.index):
        return f'It can never fit: its slices ask for "{labels[1]}", which is wider than "{labels[0]}".'
    return TopologyRule(closeness, levels)
