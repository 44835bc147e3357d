"""Queues, flavors and topologies in the CLI's tables."""

from berth.kinds.table_cells import Display, Json, each, field, joined, pairs
from berth.model.names import Kind


def _share(queue: Json) -> str:
    share = queue["status"]["share"]
    return "infinite" if share is None else f"{share:.3g}"


DISPLAYS = {
    Kind.QUEUE: Display(
        {
            "PARENT": field("spec", "parent"),
            "RUNNING": field("status", "running"),
            "WAITING": field("status", "waiting"),
            "FLAVOR": each("usage", field("flavor")),
            "RESOURCE": each("usage", field("resource")),
            "USED": each("usage", lambda use: f"{use['used']}/{use['nominal']}"),
            "BORROWED": each("usage", field("borrowed")),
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
    Kind.TOPOLOGY: Display({"LEVELS": joined("spec", "levels")}, hidden=("REASON", "SEEN")),
    **dict.fromkeys((Kind.QUEUE_ALIAS, Kind.PRIORITY_CLASS), Display({})),
}
