"""Nodes and CpuPools in the CLI's tables."""

from collections.abc import Callable

from berth.kinds.table_cells import Cell, Display, Json, field, joined, pairs
from berth.model.names import Kind


def _taints(node: Json) -> str:
    return ",".join(f"{key}={value}" if value else key for key, value in node["status"].get("taints", {}).items())


def _risks(node: Json) -> str:
    releases = node["status"].get("releases", {})
    return ",".join(f"{runtime}:{'+'.join(each['risks'])}" for runtime, each in releases.items() if each["risks"])


def _warm(node: Json) -> str | None:
    warm = node["status"].get("warm")
    if not (warm and (warm["instances"] or warm["spares"])):
        return None
    return f"instances={warm['instances']},spares={warm['spares']},memory={warm['memory']}"


def _disk_free(node: Json) -> str:
    return ",".join(f"{disk['freeBytes'] / 2**30:.1f}Gi" for disk in node["status"].get("disks", ()))


def _pools(cell: Callable[[str, Json], object]) -> Cell:
    """A line for each pool of a CpuPools."""
    return lambda item: [cell(name, pool) for name, pool in item["spec"]["pools"].items()]


DISPLAYS = {
    Kind.NODE: Display(
        {
            "RUNTIMES": joined("status", "runtimes"),
            "CAPACITY": pairs("status", "capacity"),
            "USED": pairs("status", "used"),
            "CORDONED": lambda node: "yes" if node["status"].get("cordoned") else None,
            "RISKS": _risks,
        },
        wide={
            "WARM": _warm,
            "DISK-FREE": _disk_free,
            "VERSION": field("status", "version"),
            "GVISOR": field("status", "releases", "gvisor", "current"),
            "TAINTS": _taints,
            "ONLY-COPIES": field("status", "onlyCopies"),
            "UNSAVED-VOLUMES": field("status", "unsavedVolumes"),
            "ROUTER": field("status", "router"),
        },
    ),
    Kind.CPU_POOLS: Display(
        {
            "NODES": lambda item: len(item["status"].get("nodes", ())),
            "POOL": _pools(lambda name, pool: name),
            "TYPE": _pools(lambda name, pool: pool["type"]),
            "CPUS": _pools(lambda name, pool: pool["cpus"]),
        },
        wide={
            "POLICY": _pools(lambda name, pool: pool.get("policy") if pool["type"] == "exclusive" else None),
            "NODE-SELECTOR": pairs("spec", "nodeSelector"),
            "NODE-NAMES": joined("status", "nodes"),
        },
    ),
}
