"""How objects read in a table or a sentence. Each kind has its own columns, in `berth.kinds`."""

from berth.kinds import module_of
from berth.kinds.table_cells import Columns, Display, Json, age, field, pairs
from berth.model.names import Kind

AGES = ("SEEN", "AGE", "LAST", "NEXT")
"""The columns that change with time alone."""


def reference(kind: str, name: str) -> str:
    """`job/train`, which commands accept in place of a kind and a name."""
    return f"{kind.lower()}/{name}"


def condition(status: Json) -> str:
    """`Pending (NoCapacity): every worker is taken`, or as much of that as there is."""
    reason = f" ({status['reason']})" if status.get("reason") not in (None, status["state"]) else ""
    message = f": {status['message']}" if status.get("message") else ""
    return f"{status['state']}{reason}{message}"


def queue_condition(item: Json) -> str:
    """As `condition`, but what is pending in a queue reads `queued (WaitingForQuota): ...`."""
    status = item["status"]
    queued = status["state"] == "Pending" and item["spec"].get("queue")
    return condition(status | {"state": "queued"} if queued else status)


def display_of(kind: Kind) -> Display:
    display: Display = module_of(kind, "columns").DISPLAYS[kind]
    return display


def columns(kind: Kind, *, wide: bool = False, namespaces: bool = False) -> Columns:
    """SEEN is the age of the status: how long ago the nodes that it rests on were last heard from."""
    display = display_of(kind)
    chosen: Columns = {"NAMESPACE": field("metadata", "namespace")} if namespaces and kind.namespaced else {}
    chosen |= {
        "NAME": field("metadata", "name"),
        "STATE": field("status", "state"),
        "REASON": field("status", "reason"),
        **display.columns,
        "SEEN": lambda item: age(item["status"].get("observedAt")),
        "AGE": lambda item: age(item["metadata"].get("createdAt")),
    }
    if wide:
        chosen |= display.wide | {"LABELS": pairs("metadata", "labels"), "MESSAGE": field("status", "message")}
    return {header: cell for header, cell in chosen.items() if header not in display.hidden}


def row(chosen: Columns, item: Json) -> list[object]:
    if item.get("deleted"):
        known = {"STATE": "Deleted", **{key.upper(): item["metadata"].get(key) for key in ("name", "namespace")}}
        return [known.get(header) for header in chosen]
    return [cell(item) for cell in chosen.values()]
