"""Kinds, names and keys: how an object is identified. The CLI imports this on every run, so it stays light."""

import re
from enum import StrEnum
from typing import NamedTuple, Self

from berth.model.errors import Invalid

API_VERSION = "berth/v1"
HEARTBEAT_PATH = "/berth/heartbeat"
DEFAULT_NAMESPACE = "default"
DEFAULT_POOL = "default"
PYTHON_TEMPLATE = "python"
"""It is made in a namespace when an actor first names it there."""
DEFAULT_TOPOLOGY = "default"
HOSTNAME_LABEL = "kubernetes.io/hostname"

_NAME = re.compile(r"[A-Za-z0-9_-]{1,63}")


class Kind(StrEnum):
    ACTOR = "Actor"
    ACTOR_TEMPLATE = "ActorTemplate"
    CONFIG = "Config"
    CPU_POOLS = "CpuPools"
    CRON_JOB = "CronJob"
    FLAVOR = "Flavor"
    JOB = "Job"
    NODE = "Node"
    PRIORITY_CLASS = "PriorityClass"
    QUEUE = "Queue"
    QUEUE_ALIAS = "QueueAlias"
    SECRET = "Secret"
    SERVICE = "Service"
    STREAM = "Stream"
    TOPOLOGY = "Topology"
    WORKER = "Worker"
    WORKER_POOL = "WorkerPool"

    @property
    def plural(self) -> str:
        return _PLURALS.get(self, f"{self.lower()}s")

    @property
    def namespaced(self) -> bool:
        return self not in _CLUSTER_WIDE

    @classmethod
    def parse(cls, word: str) -> Self:
        """The kind that a user means: singular or plural, any letter case, or a short form."""
        spellings = {word: kind for kind in cls for word in (kind.lower(), kind.plural)}
        spellings |= {"template": cls("ActorTemplate"), "pool": cls("WorkerPool"), "svc": cls("Service")}
        spellings["cpupool"] = cls("CpuPools")
        if kind := spellings.get(word.lower()) or spellings.get(word.lower().removesuffix("s")):
            return kind
        raise Invalid(f'"{word}" is not a kind. {suggestion(word, [kind.value for kind in cls])}')


ROUTED = (Kind.ACTOR, Kind.SERVICE, Kind.STREAM)
"""The kinds that a `Host` header may name, which therefore share one set of names."""

_PLURALS = {
    Kind.CPU_POOLS: "cpupools",
    Kind.PRIORITY_CLASS: "priorityclasses",
    Kind.QUEUE_ALIAS: "queuealiases",
    Kind.TOPOLOGY: "topologies",
}
_CLUSTER_WIDE = {
    Kind.CPU_POOLS,
    Kind.PRIORITY_CLASS,
    Kind.FLAVOR,
    Kind.NODE,
    Kind.QUEUE,
    Kind.TOPOLOGY,
    Kind.WORKER,
    Kind.WORKER_POOL,
}


class Key(NamedTuple):
    """An object's identity. Names are unique whatever their letter case, so a key holds them folded."""

    kind: Kind
    namespace: str
    name: str

    @classmethod
    def of(cls, kind: Kind, name: str, namespace: str = DEFAULT_NAMESPACE) -> Self:
        return cls(kind, namespace.lower() if kind.namespaced else "", name.lower())

    @property
    def host(self) -> str:
        """The first two labels of the `Host` header that reaches this workload."""
        return f"{self.name}.{self.namespace}"

    def __str__(self) -> str:
        usual = self.namespace in ("", DEFAULT_NAMESPACE)
        return f'{self.kind} "{self.name}"' if usual else f'{self.kind} "{self.namespace}/{self.name}"'


def variable_prefix(service: str) -> str:
    """How a dependency's `_HOST`, `_PORT` and `_ADDR` variables begin."""
    prefix = service.upper().replace("-", "_")
    return f"_{prefix}" if prefix[0].isdigit() else prefix


def check_name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise Invalid(f'"{text[:80]}" is not a name. Use 1 to 63 letters, digits, "-" or "_".')
    return text


def nearest(word: str, choices: list[str], likeness: float = 0.6) -> str | None:
    from difflib import get_close_matches  # Only a mistake pays for this import.

    folded = {choice.lower(): choice for choice in choices}
    return next(map(folded.get, get_close_matches(word[:80].lower(), folded, n=1, cutoff=likeness)), None)


def suggestion(word: str, choices: list[str]) -> str:
    """A sentence that mends a misspelt word: the nearest choice, or else all of them."""
    if near := nearest(word, choices):
        return f'Did you mean "{near}"?'
    return f"Use one of: {', '.join(choices)}."
