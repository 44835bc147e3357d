"""Kinds, names and keys: how an object is identified. The CLI imports this on every run, so it stays light."""

import re
from enum import Flag, StrEnum, auto
from typing import NamedTuple, Self

from berth.model.errors import Invalid

API_VERSION = "berth/v1"
HEARTBEAT_PATH = "/berth/heartbeat"
DEFAULT_NAMESPACE = "default"
DEFAULT_POOL = "default"
PYTHON_TEMPLATE, BASE_TEMPLATE, INTERPRETER_TEMPLATE = "python", "base", "code-interpreter-v1"
"""Each is made in a namespace when an actor first names it there."""
DEFAULT_TOPOLOGY = "default"
HOSTNAME_LABEL = "kubernetes.io/hostname"

_NAME = re.compile(r"[A-Za-z0-9_-]{1,63}")


class Trait(Flag):
    """What any part of Berth may need to know of a kind, with none of that kind's code loaded."""

    NONE = 0
    CLUSTER_WIDE = auto()
    DERIVED = auto()
    """Berth makes its objects, and nobody applies them."""
    CROSS_NAMESPACE = auto()
    """It is cluster-wide, but shows work of every namespace."""
    IMPOSED = auto()
    """It lies in a namespace, but only an admin of all namespaces may write it."""
    ROUTED = auto()
    """A `Host` header may name it. All such kinds share one set of names."""
    DEPENDABLE = auto()
    """`dependsOn` may name it. If it is routed too, its dependents are given a TCP address for it."""
    LISTED = auto()
    """Tasks or routers go by its name with no server, so every node has its `Manifest.listing`."""
    DORMANT = auto()
    """At rest it leaves the server's memory, and lives only in the store."""
    COUNTED = auto()
    """A Quota's `actors` bounds how many there are. Its policy keeps count."""


class Kind(StrEnum):
    # Each has its name, its plural and any short names, and its traits. `berth.kinds` has all the rest.
    ACTOR = "Actor", "actors", Trait.ROUTED | Trait.DORMANT | Trait.COUNTED
    ACTOR_TEMPLATE = "ActorTemplate", "actortemplates template"
    CONFIG = "Config", "configs"
    CPU_POOLS = "CpuPools", "cpupools cpupool", Trait.CLUSTER_WIDE
    CRON_JOB = "CronJob", "cronjobs"
    FLAVOR = "Flavor", "flavors", Trait.CLUSTER_WIDE
    IMAGE = "Image", "images"
    JOB = "Job", "jobs", Trait.DEPENDABLE | Trait.DORMANT
    NODE = "Node", "nodes", Trait.CLUSTER_WIDE | Trait.DERIVED
    PRIORITY_CLASS = "PriorityClass", "priorityclasses", Trait.CLUSTER_WIDE
    QUEUE = "Queue", "queues", Trait.CLUSTER_WIDE
    QUEUE_ALIAS = "QueueAlias", "queuealiases"
    QUOTA = "Quota", "quotas", Trait.IMPOSED
    ROUTE = "Route", "routes"
    SECRET = "Secret", "secrets"
    SERVICE = "Service", "services svc", Trait.ROUTED | Trait.DEPENDABLE | Trait.LISTED
    SERVICE_ALIAS = "ServiceAlias", "servicealiases", Trait.LISTED
    STREAM = "Stream", "streams", Trait.ROUTED | Trait.LISTED
    TOPOLOGY = "Topology", "topologies", Trait.CLUSTER_WIDE
    VOLUME = "Volume", "volumes"
    WORKER = "Worker", "workers", Trait.CLUSTER_WIDE | Trait.DERIVED | Trait.CROSS_NAMESPACE
    WORKER_POOL = "WorkerPool", "workerpools pool", Trait.CLUSTER_WIDE

    def __new__(cls, name: str, *_: object) -> Self:
        kind = str.__new__(cls, name)
        kind._value_ = name
        return kind

    def __init__(self, name: str, other_names: str = "", traits: Trait = Trait.NONE) -> None:
        self.aliases = (name.lower(), *other_names.split())
        self.plural, self.traits = self.aliases[1], traits
        self.namespaced, self.derived = Trait.CLUSTER_WIDE not in traits, Trait.DERIVED in traits
        self.routed, self.dormant, self.listed = (
            each in traits for each in (Trait.ROUTED, Trait.DORMANT, Trait.LISTED)
        )

    @classmethod
    def parse(cls, word: str) -> Self:
        """The kind that a user means: singular or plural, any letter case, or a short form."""
        kinds = {spelling: kind for kind in cls for spelling in kind.aliases}
        if kind := kinds.get(word.lower()) or kinds.get(word.lower().removesuffix("s")):
            return kind
        raise Invalid(f'"{word}" is not a kind. {suggestion(word, [kind.value for kind in cls])}')


ROUTED = tuple(kind for kind in Kind if kind.routed)
COUNTED = tuple(kind for kind in Kind if Trait.COUNTED in kind.traits)
DEPENDABLE = tuple(sorted((kind for kind in Kind if Trait.DEPENDABLE in kind.traits), key=lambda kind: not kind.routed))
"""In the order in which a name is looked up."""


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

    def seen_from(self, namespace: str | None) -> str:
        """How a message for that namespace's readers names it. None is a reader of all."""
        return str(self) if namespace is None or self.namespace in ("", namespace) else "work of another namespace"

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
    """A sentence that corrects a misspelt word: the nearest choice, or else all of them."""
    if near := nearest(word, choices):
        return f'Did you mean "{near}"?'
    return f"Use one of: {', '.join(choices)}."
