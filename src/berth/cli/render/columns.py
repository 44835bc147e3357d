"""How objects read in a table or a sentence: the columns of each kind, ages and sizes."""

import time
from collections.abc import Callable
from datetime import datetime

from berth.client import Json
from berth.model.names import Kind
from berth.model.quantities import show_seconds

Columns = dict[str, Callable[[Json], object]]

AGES = ("SEEN", "AGE", "LAST", "NEXT")
"""The columns that change with time alone."""


def age(moment: str | None) -> str | None:
    if moment is None:
        return None
    elapsed_s = time.time() - datetime.fromisoformat(moment).timestamp()
    return show_seconds(elapsed_s) if elapsed_s >= 1 else "0s"


def _time_until(moment: str | None) -> str | None:
    return moment and f"in {show_seconds(max(datetime.fromisoformat(moment).timestamp() - time.time(), 1))}"


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.{1 if count < 10 * scale else 0}f} {unit}"
    return f"{count:.0f} B"


def reference(kind: str, name: str) -> str:
    """`job/train`, which commands accept in place of a kind and a name."""
    return f"{kind.lower()}/{name}"


def condition(status: Json) -> str:
    """`Pending (NoCapacity): every worker is taken`, or as much of that as there is."""
    reason = f" ({status['reason']})" if status.get("reason") not in (None, status["state"]) else ""
    message = f": {status['message']}" if status.get("message") else ""
    return f"{status['state']}{reason}{message}"


def standing(item: Json) -> str:
    """As `condition`, but what is pending in a queue reads `queued (WaitingForQuota): ...`."""
    status = item["status"]
    queued = status["state"] == "Pending" and item["spec"].get("queue")
    return condition(status | {"state": "queued"} if queued else status)


def _field(*path: str) -> Callable[[Json], object]:
    def read(item: Json) -> object:
        *parents, last = path
        for parent in parents:
            item = item.get(parent) or {}
        return item.get(last)

    return read


def _pairs(*path: str) -> Callable[[Json], object]:
    def read(item: Json) -> object:
        found = _field(*path)(item)
        return ",".join(f"{key}={value}" for key, value in found.items()) if isinstance(found, dict) else None

    return read


def _snapshot(item: Json) -> str | None:
    snapshot = item["status"].get("snapshot")
    if not snapshot:
        return None
    return f"{size(snapshot['sizeBytes'])} ({'durable' if snapshot['stored'] else 'node only'})"


def _nodes(item: Json) -> str:
    return ",".join(sorted({instance["node"] for instance in item["status"].get("instances", ())}))


def _keys(item: Json) -> list[str]:
    """Of a Config, or of a Secret, which is shown without its values."""
    return list(item["spec"].get("keys") or item["spec"].get("data") or ())


def _taints(node: Json) -> str:
    return ",".join(f"{key}={value}" if value else key for key, value in node["status"].get("taints", {}).items())


def _risks(node: Json) -> str:
    releases = node["status"].get("releases", {})
    return ",".join(f"{runtime}:{'+'.join(each['risks'])}" for runtime, each in releases.items() if each["risks"])


def _runtimes(job: Json) -> str:
    holders = job["spec"].get("groups") or [job["spec"]]
    return ",".join(sorted({holder["task"]["runtime"] for holder in holders}))


def _joined(*path: str) -> Callable[[Json], object]:
    def read(item: Json) -> object:
        found = _field(*path)(item)
        return ",".join(found) if isinstance(found, list) else None

    return read


def _usage(cell: Callable[[Json], object]) -> Callable[[Json], object]:
    """A line for each flavor and resource of a queue."""
    return lambda queue: [cell(use) for use in queue["status"]["usage"]]


def _pools(cell: Callable[[str, Json], object]) -> Callable[[Json], object]:
    """A line for each pool of a CpuPools."""
    return lambda item: [cell(name, pool) for name, pool in item["spec"]["pools"].items()]


def _rate(value: float | None) -> str | None:
    return None if value is None else f"{value:.{1 if 0 < value < 10 else 0}f}/s"


def _stages(cell: Callable[[Json], object]) -> Callable[[Json], object]:
    """A line for each stage of a stream."""
    return lambda stream: [cell(stage) for stage in stream["status"].get("stages", ())]


def _counter(name: str) -> Callable[[Json], object]:
    """A stage whose workers count nothing shows no zeros."""
    return lambda stage: stage["counters"].get(name, 0) if stage.get("counters") else None


STAGE: Columns = {
    "STAGE": _field("name"),
    "WORKERS": lambda stage: f"{stage['running']}/{stage['workers']}",
    "RATE": lambda stage: _rate(stage.get("rate")),
    "DROP-RATE": lambda stage: _rate(stage.get("dropRate")),
    "CPU": lambda stage: None if stage.get("cpu") is None else f"{stage['cpu']:.2f}",
    "MEMORY": lambda stage: None if stage.get("memoryBytes") is None else size(stage["memoryBytes"]),
    **{
        name.upper(): _counter(name)
        for name in ("received", "emitted", "dropped", "unsent", "malformed", "late", "errors")
    },
    "METRICS": lambda stage: ",".join(f"{name}={value:g}" for name, value in stage.get("metrics", {}).items()),
}


def _share(queue: Json) -> str:
    share = queue["status"]["share"]
    return "infinite" if share is None else f"{share:.3g}"


_DATA: Columns = {"KEYS": lambda item: len(_keys(item)), "GENERATION": _field("metadata", "generation")}
_INERT = (Kind.CONFIG, Kind.SECRET, Kind.FLAVOR, Kind.TOPOLOGY)
_WIDE_DATA: Columns = {"NAMES": lambda item: ",".join(_keys(item))}

_USUAL: dict[Kind, Columns] = {
    Kind.ACTOR: {
        "TEMPLATE": _field("spec", "template"),
        "WORKER": _field("status", "worker"),
        "SNAPSHOT": _snapshot,
    },
    Kind.ACTOR_TEMPLATE: {
        "RUNTIME": _field("spec", "task", "runtime"),
        "POOL": _field("spec", "pool"),
        "ACTORS": _field("status", "actors"),
    },
    Kind.CONFIG: _DATA,
    Kind.CPU_POOLS: {
        "NODES": lambda item: len(item["status"].get("nodes", ())),
        "POOL": _pools(lambda name, pool: name),
        "TYPE": _pools(lambda name, pool: pool["type"]),
        "CPUS": _pools(lambda name, pool: pool["cpus"]),
    },
    Kind.CRON_JOB: {
        "SCHEDULE": _field("spec", "schedule"),
        "ZONE": _field("spec", "timeZone"),
        "ACTIVE": lambda cron_job: len(cron_job["status"]["active"]),
        "LAST": lambda cron_job: age(cron_job["status"]["lastAt"]),
        "NEXT": lambda cron_job: _time_until(cron_job["status"]["nextAt"]),
    },
    Kind.FLAVOR: {
        "NODE-LABELS": _pairs("spec", "nodeLabels"),
        "TAINTS": _pairs("spec", "taints"),
        "TOPOLOGY": _field("spec", "topology"),
    },
    Kind.JOB: {
        "QUEUE": _field("spec", "queue"),
        "DONE": lambda job: f"{job['status']['succeeded']}/{job['status']['total']}",
        "FAILURES": _field("status", "failures"),
        "EXIT": _field("status", "exitCode"),
    },
    Kind.NODE: {
        "RUNTIMES": _joined("status", "runtimes"),
        "CAPACITY": _pairs("status", "capacity"),
        "USED": _pairs("status", "used"),
        "CORDONED": lambda node: "yes" if node["status"].get("cordoned") else None,
        "RISKS": _risks,
    },
    Kind.QUEUE: {
        "PARENT": _field("spec", "parent"),
        "RUNNING": _field("status", "running"),
        "WAITING": _field("status", "waiting"),
        "FLAVOR": _usage(_field("flavor")),
        "RESOURCE": _usage(_field("resource")),
        "USED": _usage(lambda use: f"{use['used']}/{use['nominal']}"),
        "BORROWED": _usage(_field("borrowed")),
    },
    Kind.SECRET: _DATA,
    Kind.SERVICE: {
        "READY": lambda service: f"{service['status']['ready']}/{service['status']['replicas']}",
        "UPDATED": _field("status", "updated"),
        "RESTARTS": _field("status", "restarts"),
        "GENERATION": _field("metadata", "generation"),
    },
    Kind.STREAM: {
        **{header: _stages(STAGE[header]) for header in ("STAGE", "WORKERS", "RATE", "DROPPED")},
        "SUBSCRIBERS": _field("status", "subscribers"),
        "RESUBMITS": _field("status", "resubmits"),
        "SERVING": _field("status", "servingGeneration"),
    },
    Kind.TOPOLOGY: {"LEVELS": _joined("spec", "levels")},
    Kind.WORKER: {name.upper(): _field("status", name) for name in ("pool", "actor", "node")},
    Kind.WORKER_POOL: {name.upper(): _field("status", name) for name in ("workers", "busy", "waiting")},
}

_WIDE: dict[Kind, Columns] = {
    Kind.ACTOR: {"NODE": _nodes, "ROLLBACKS": _field("status", "rollbacks")},
    Kind.ACTOR_TEMPLATE: {
        "IMAGE": _field("spec", "task", "image"),
        "START": _field("spec", "start"),
        "SNAPSHOT": _snapshot,
    },
    Kind.CPU_POOLS: {
        "POLICY": _pools(lambda name, pool: pool.get("policy") if pool["type"] == "exclusive" else None),
        "NODE-SELECTOR": _pairs("spec", "nodeSelector"),
        "NODE-NAMES": _joined("status", "nodes"),
    },
    Kind.CRON_JOB: {"OVERLAP": _field("spec", "overlap"), "QUEUE": _field("spec", "job", "queue")},
    Kind.FLAVOR: {"TOLERATIONS": _joined("spec", "tolerations")},
    Kind.JOB: {
        "PRIORITY": _field("spec", "priority"),
        "FLAVORS": _joined("status", "flavors"),
        "EVICTIONS": _field("status", "evictions"),
        "RUNTIME": _runtimes,
        "NODES": _nodes,
    },
    Kind.QUEUE: {"ORDER": _field("spec", "order"), "WEIGHT": _field("spec", "weight"), "SHARE": _share},
    Kind.NODE: {
        "VERSION": _field("status", "version"),
        "GVISOR": _field("status", "releases", "gvisor", "current"),
        "TAINTS": _taints,
        "ONLY-COPIES": _field("status", "onlyCopies"),
        "ROUTER": _field("status", "router"),
    },
    Kind.CONFIG: _WIDE_DATA,
    Kind.SECRET: _WIDE_DATA,
    Kind.SERVICE: {
        "RUNTIME": _field("spec", "task", "runtime"),
        "IMAGE": _field("spec", "task", "image"),
        "NODES": _nodes,
        "TCP": _field("spec", "tcpPort"),
        "EXIT": _field("status", "exitCode"),
    },
    Kind.STREAM: {
        **{header: _stages(STAGE[header]) for header in ("CPU", "MEMORY", "UNSENT", "MALFORMED", "LATE", "ERRORS")},
        "GENERATION": _field("metadata", "generation"),
        "NODES": _nodes,
        "NEXT": lambda stream: _time_until(stream["status"].get("nextAt")),
    },
}


def columns(kind: Kind, *, wide: bool = False, namespaces: bool = False) -> Columns:
    """SEEN is the age of the status: how long ago the nodes that it rests on were last heard from."""
    chosen: Columns = {"NAMESPACE": _field("metadata", "namespace")} if namespaces and kind.namespaced else {}
    chosen |= {
        "NAME": _field("metadata", "name"),
        "STATE": _field("status", "state"),
        "REASON": _field("status", "reason"),
        **_USUAL.get(kind, {}),
        "SEEN": lambda item: age(item["status"].get("observedAt")),
        "AGE": lambda item: age(item["metadata"].get("createdAt")),
    }
    if kind in _INERT:
        del chosen["REASON"]
    if kind in (*_INERT, Kind.CRON_JOB, Kind.QUEUE):  # They rest on no node.
        del chosen["SEEN"]
    if wide:
        chosen |= _WIDE.get(kind, {})
        chosen |= {"LABELS": _pairs("metadata", "labels"), "MESSAGE": _field("status", "message")}
    return chosen


def row(chosen: Columns, item: Json) -> list[object]:
    if item.get("deleted"):
        known = {
            "STATE": "Deleted",
            **{key.upper(): item["metadata"].get(key) for key in ("name", "namespace")},
        }
        return [known.get(header) for header in chosen]
    return [cell(item) for cell in chosen.values()]
