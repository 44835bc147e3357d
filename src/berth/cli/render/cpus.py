"""How `berth get cpus` draws a node: a strip with a mark for each core, then a line for each set of like cores."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from berth.cli.render.columns import condition, reference
from berth.cli.render.output import Table, echo, echo_lines
from berth.client import Json
from berth.model.cpus import read_cpus, show_cpus
from berth.model.names import Kind

_MARKS = {"held": "#", "exclusive": ".", "shared": "s", "default": "d", None: "-"}
_LEGEND = "Each mark is a core: # held, . free in an exclusive pool, s shared, d default, - in no pool."


def draw(nodes: Iterator[Json]) -> bool:
    """False if there was no node to draw."""
    drawn = marked = False
    for node in nodes:
        if drawn:
            echo()
        _draw_node(node)
        drawn, marked = True, marked or bool(node["status"].get("cpus"))
    if marked:
        echo()
        echo(_LEGEND)
    return drawn


def _draw_node(node: Json) -> None:
    name, status = reference(Kind.NODE, node["metadata"]["name"]), node["status"]
    if not (view := status.get("cpus")):
        echo(f"{name} has not described its CPUs.")
        return
    echo(f"{name} follows {reference(Kind.CPU_POOLS, view['source']) if view['source'] else 'no CpuPools'}.")
    if status["state"] != "Ready":
        echo_lines(f"  It is {condition(status)}")
    if view["shared"]:
        echo(f"  Shared tasks run on {view['shared']}.")
    echo(f"  What asks for no pool {'runs on ' + view['default'] if view['default'] else 'is not confined'}.")
    if not view["enforced"] and (view["source"] or view["default"]):
        echo("  Not enforced: without cpusets the node pins by affinity, which a task can undo, and binds no memory.")
    cores = sorted(view["cores"], key=lambda core: (core["numa"], core["cache"], read_cpus(core["cpus"])))
    if lent := [cpu for core in cores if _is_lent(core, view) for cpu in read_cpus(core["cpus"])]:
        echo(f"  CPU {show_cpus(lent)} is lent to the default pool until held cores are released.")
    for numa, neighbours in groupby(cores, lambda core: core["numa"]):
        caches = groupby(neighbours, lambda core: core["cache"])
        echo(f"  NUMA {numa}   {' '.join(''.join(_mark(core, view) for core in each) for _, each in caches)}")
    _print_table(cores, view)


def _type(pool: str | None, view: Json) -> str | None:
    return pool and view["types"].get(pool, "default")


def _mark(core: Json, view: Json) -> str:
    if core.get("holder"):
        return _MARKS["held"]
    return _MARKS.get("default" if _is_lent(core, view) else _type(core["pool"], view), "?")


def _is_lent(core: Json, view: Json) -> bool:
    """Where all pools are exclusive, helpers run on free cores without keeping tasks from them."""
    if core.get("holder") or _type(core["pool"], view) != "exclusive" or set(view["types"].values()) == {"exclusive"}:
        return False
    return not set(read_cpus(core["cpus"])).isdisjoint(read_cpus(view["default"]))


def _print_table(cores: list[Json], view: Json) -> None:
    alike: dict[tuple[int, int, str | None, str | None, str | None], list[str]] = defaultdict(list)
    for core in cores:
        alike[core["numa"], core["cache"], core["pool"], core.get("holder"), core.get("attempt")].append(core["cpus"])
    several_caches = len({key[:2] for key in alike}) > len({key[0] for key in alike})
    places = ["NUMA", "CACHE"] if several_caches else ["NUMA"]
    rows = []
    for (numa, cache, pool, holder, attempt), lists in alike.items():
        cpus = show_cpus(cpu for each in lists for cpu in read_cpus(each))
        rows.append([*(numa, cache)[: len(places)], len(lists), cpus, pool, _type(pool, view), holder, attempt])
    Table([*places, "CORES", "CPUS", "POOL", "TYPE", "HOLDER", "ATTEMPT"], indent="  ").print(rows)
