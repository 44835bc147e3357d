"""Queues, flavors and topologies in the CLI's tables."""

from collections.abc import Callable

from berth.kinds.cells import Display, Json, field, joined, pairs
from berth.model.names import Kind


def _usage(cell: Callable[[Json], object]) -> Callable[[Json], object]:
    """A line for each flavor and resource of a queue."""
    return lambda queue: [cell(use) for use in queue["status"]["usage"]]


def _share(queue: Json) -> str:
    share = queue["status"]["share"]
    return "infinite" if share is None else f"{share:.3g}"


DISPLAYS = {
    Kind.QUEUE: Display(
        {
            "PARENT": field("spec", "parent"),
            "RUNNING": field("status", "running"),
            "WAITING": field("status", "waiting"),
            "FLAVOR": _usage(field("flavor")),
            "RESOURCE": _usage(field("resource")),
            "USED": _usage(lambda use: f"{use['used']}/{use['nominal']}"),
            "BORROWED": _usage(field("borrowed")),
        },
        wide={"ORDER": field("spec", "order"), "WEIGHT": field("spec", "weight"), "SHARE": _share},
        hidden=("SEEN",),
    ),
    Kind.FLAVOR: Display(
        {
            "NODE-LABELS": pairs("spec", "nodeLabels"),
            "TAINTS": pairs("spec", "taints"),
            "TOPOLOGY": field("spec", "topology"),
        },
        wide={"TOLERATIONS": joined("spec", "tolerations")},
        hidden=("REASON", "SEEN"),
    ),
    Kind.TOPOLOGY: Display({"LEVELS": joined("spec", "levels")}, wide={}, hidden=("REASON", "SEEN")),
    **dict.fromkeys((Kind.QUEUE_ALIAS, Kind.PRIORITY_CLASS), Display({}, wide={})),
}
