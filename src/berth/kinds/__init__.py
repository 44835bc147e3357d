"""The kinds of object, each in a package with its relatives, and the table that registers them.

A package has three modules that Berth looks for. Each is imported only when it is needed, so that `berth get` loads
no parser and `berth apply` no scheduler:

    columns      DISPLAYS: how the CLI shows each kind
    validation   MANIFESTS: the manifests' types; RULES: what their parts must obey beyond those types
    policy       POLICIES: what the core asks of each kind
"""

from importlib import import_module
from types import ModuleType
from typing import Literal, NamedTuple

from berth.model.names import Kind


class Registration(NamedTuple):
    package: str
    deleted: int = 0
    """`berth delete` begins with the lowest, so that nothing goes while something that uses it is left."""
    listed: int | None = 2
    """The dashboard's overview begins with the lowest, whose trouble may cause the others'. None leaves it out."""


REGISTRY = {
    # In the order of application: each may refer to those before it.
    Kind.NODE: Registration(".node", deleted=2, listed=0),
    Kind.WORKER_POOL: Registration(".actor", deleted=2, listed=None),
    Kind.WORKER: Registration(".actor", listed=None),
    Kind.CPU_POOLS: Registration(".node", deleted=2, listed=1),
    Kind.TOPOLOGY: Registration(".queue", deleted=4, listed=None),
    Kind.FLAVOR: Registration(".queue", deleted=3, listed=None),
    Kind.QUEUE: Registration(".queue", deleted=2, listed=1),
    Kind.QUEUE_ALIAS: Registration(".queue", listed=None),
    Kind.PRIORITY_CLASS: Registration(".queue", listed=None),
    Kind.QUOTA: Registration(".quota", deleted=4, listed=None),
    Kind.CONFIG: Registration(".config", deleted=2, listed=None),
    Kind.SECRET: Registration(".config", deleted=2, listed=None),
    Kind.VOLUME: Registration(".volume", deleted=2, listed=1),
    Kind.IMAGE: Registration(".image", deleted=2, listed=None),
    Kind.SERVICE_ALIAS: Registration(".service_alias", deleted=2, listed=None),
    Kind.ACTOR_TEMPLATE: Registration(".actor", deleted=1, listed=3),
    Kind.ACTOR: Registration(".actor", listed=5),
    Kind.JOB: Registration(".job", listed=4),
    Kind.CRON_JOB: Registration(".job", deleted=-1, listed=3),
    Kind.SERVICE: Registration(".service"),
    Kind.STREAM: Registration(".stream"),
    Kind.ROUTE: Registration(".route", deleted=-1),
}


def module_of(kind: Kind, name: Literal["columns", "validation", "policy"]) -> ModuleType:
    return import_module(f"{REGISTRY[kind].package}.{name}", __name__)
