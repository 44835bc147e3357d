"""Actors, templates, pools and workers in the CLI's tables."""

from berth.kinds.table_cells import Display, Json, field, node_names, size
from berth.model.names import Kind


def _snapshot(item: Json) -> str | None:
    snapshot = item["status"].get("snapshot")
    if not snapshot:
        return None
    where = "durable" if snapshot["stored"] else "missing" if snapshot.get("missing") else "node only"
    return f"{size(snapshot['sizeBytes'])} ({where})"


def _revision(item: Json) -> str:
    own, following = field("status", "revision")(item), field("status", "nextRevision")(item)
    return f"{own}->{following}" if following else str(own)


DISPLAYS = {
    Kind.ACTOR: Display(
        {
            "TEMPLATE": field("spec", "template"),
            "REVISION": _revision,
            "WORKER": field("status", "worker"),
            "SNAPSHOT": _snapshot,
        },
        wide={"NODE": node_names, "DEADLINE": field("status", "deadline"), "ROLLBACKS": field("status", "rollbacks")},
    ),
    Kind.ACTOR_TEMPLATE: Display(
        {
            "RUNTIME": field("spec", "task", "runtime"),
            "POOL": field("spec", "pool"),
            "REVISION": field("status", "revision"),
            "ACTORS": field("status", "actors"),
        },
        wide={"IMAGE": field("spec", "task", "image"), "START": field("spec", "start"), "SNAPSHOT": _snapshot},
    ),
    Kind.WORKER: Display({name.upper(): field("status", name) for name in ("pool", "actor", "node")}),
    Kind.WORKER_POOL: Display({name.upper(): field("status", name) for name in ("workers", "busy", "waiting")}),
}
