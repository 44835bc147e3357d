"""Checks an apply against the cluster as it would be afterwards, and works out what it would do. Changes nothing."""

from collections.abc import Collection, Iterator, Sequence
from typing import NoReturn

from berth.core.admission.references import Use, uses
from berth.core.dependencies import refuse_cycles
from berth.core.kinds.builtin import python_template
from berth.core.kinds.catalog import policy_of
from berth.core.nodes import cpu_pools
from berth.core.records import Workload
from berth.core.state import Cluster
from berth.model.api.status import Applied
from berth.model.errors import Conflict, FieldPath, Invalid
from berth.model.names import PYTHON_TEMPLATE, ROUTED, Key, Kind, suggestion
from berth.model.quantities import amount
from berth.model.spec.manifests import (
    Actor,
    ActorTemplate,
    Config,
    CronJob,
    Document,
    Job,
    Manifest,
    Queue,
    QueueAlias,
    Secret,
    Service,
    Stream,
    tasks_in,
)

MAX_QUEUE_DEPTH = 16
MAX_VARIABLE_BYTES = 127 * 1024
"""Linux passes a program no variable of 128 KiB or more."""


def users_of(cluster: Cluster, sources: Collection[Key]) -> Iterator[tuple[Workload, Use]]:
    """Each use of these Configs and Secrets by a workload that may still run."""
    for record in cluster.objects.values() if sources else ():
        if isinstance(record, Workload) and not record.deleting:
            for task in policy_of(record).tasks(record):
                yield from ((record, use) for use in uses(record.key.namespace, task) if use.source in sources)


class Review:
    """Raises from its constructor if the apply would be refused."""

    def __init__(self, cluster: Cluster, manifests: Sequence[Manifest]) -> None:
        self._cluster = cluster
        self.coming = {manifest.key: manifest for manifest in manifests}
        self.implied: list[Manifest] = []
        """What is built in, and needed for the first time."""
        self.restarted: dict[Key, Key] = {}
        """The workloads for which a value changes, each with a Config or Secret that is the cause."""
        self._restarts_by: dict[Key, dict[Key, None]] = {}
        for manifest in manifests:
            self._check_identity(manifest)
            if (old := self._old(manifest.key)) is None or old.spec != manifest.spec:
                self._check_references(manifest)
        self._check_values_in_use()
        self._check_tcp_ports()
        for fault in cpu_pools.faults(cluster, self.coming):
            self._refuse(*fault)
        refuse_cycles(cluster, manifests)
        self.results = [self._result(manifest) for manifest in manifests]

    def _old(self, key: Key) -> Document | None:
        record = self._cluster.objects.get(key)
        return record.manifest if record else None

    def _new(self, key: Key) -> Document | None:
        deleting = (workload := self._cluster.workload(key)) and workload.deleting
        return self.coming.get(key) or (None if deleting else self._old(key))

    def _refuse(self, key: Key, path: FieldPath, message: str) -> NoReturn:
        where = ".".join(map(str, path))
        raise Invalid(f"{key}: {where}: {message}", document=list(self.coming).index(key), path=path)

    def _result(self, manifest: Manifest) -> Applied:
        key, record = manifest.key, self._cluster.objects.get(manifest.key)
        if record is None:
            outcome, generation = "created", 1
        else:
            generation = record.generation + (record.manifest.spec != manifest.spec or key in self.restarted)
            outcome = "unchanged" if (record.manifest, record.generation) == (manifest, generation) else "configured"
        return Applied(
            kind=key.kind,
            namespace=key.namespace or None,
            name=manifest.metadata.name,
            generation=generation,
            outcome=outcome,
            restarts=[f"{user.kind.lower()}/{user.name}" for user in self._restarts_by.get(key, ())],
        )

    def _check_identity(self, manifest: Manifest) -> None:
        key, old, name = manifest.key, self._old(manifest.key), ("metadata", "name")
        for namesake in (key._replace(kind=kind) for kind in ROUTED if key.kind in ROUTED and kind is not key.kind):
            if namesake in self.coming or self._old(namesake):
                cause = "actors, services and streams share one set of names"
                self._refuse(key, name, f"{namesake} has this name, and {cause}.")
        if old and old.metadata.name != manifest.metadata.name:
            self._refuse(key, name, f'"{old.metadata.name}" exists, and names are unique whatever their letter case.')
        if (workload := self._cluster.workload(key)) and workload.deleting:
            raise Conflict(f"{key} is being deleted. Apply it again when it is gone.")
        if isinstance(old, Actor) and isinstance(manifest, Actor):
            template = old.spec.template
            if template.lower() != manifest.spec.template.lower():
                cause = f'it was made from "{template}" and its memory belongs to that program.'
                self._refuse(key, ("spec", "template"), f"{cause} Delete it first, or choose another name.")

    def _check_references(self, manifest: Manifest) -> None:
        key = manifest.key
        if isinstance(manifest, Actor):
            template = Key.of(Kind.ACTOR_TEMPLATE, manifest.spec.template, key.namespace)
            if template.name == PYTHON_TEMPLATE and not (self._old(template) or template in self.coming):
                self.implied.append(self.coming.setdefault(template, python_template(key.namespace)))
            self._require(key, ("spec", "template"), template)
        if isinstance(manifest, ActorTemplate):
            self._require(key, ("spec", "pool"), Key.of(Kind.WORKER_POOL, manifest.spec.pool))
        for task_path, task in tasks_in(manifest).items():
            for use in uses(key.namespace, task):
                path = (*task_path, *use.path)
                if problem := _unusable(use, _data(self._require(key, path, use.source))):
                    self._refuse(key, path, f"{use.source} {problem}")
        if isinstance(manifest, ActorTemplate | Job | Service | Stream) and manifest.spec.queue:
            alias = self._new(Key.of(Kind.QUEUE_ALIAS, manifest.spec.queue, key.namespace))
            queue = self._new(
                Key.of(Kind.QUEUE, alias.spec.queue if isinstance(alias, QueueAlias) else manifest.spec.queue)
            )
            if (
                isinstance(queue, Queue)
                and queue.spec.namespaces is not None
                and key.namespace not in queue.spec.namespaces
            ):
                self._refuse(key, ("spec", "queue"), f'{queue.key} takes no work from the namespace "{key.namespace}".')
        if isinstance(manifest, ActorTemplate | Job | Service | Stream) and manifest.spec.priority_class:
            self._require(key, ("spec", "priorityClass"), Key.of(Kind.PRIORITY_CLASS, manifest.spec.priority_class))
        if isinstance(manifest, CronJob) and (name := manifest.spec.job.priority_class):
            self._require(key, ("spec", "job", "priorityClass"), Key.of(Kind.PRIORITY_CLASS, name))
        if isinstance(manifest, Queue):
            self._check_parents(manifest)
            self._check_lending(manifest)

    def _check_parents(self, queue: Queue) -> None:
        names, ancestor = [queue.key.name], self._new(queue.key)
        while isinstance(ancestor, Queue) and ancestor.spec.parent:
            names.append(ancestor.spec.parent.lower())
            if names[-1] in names[:-1]:
                self._refuse(
                    queue.key, ("spec", "parent"), f"these form a cycle: {' -> '.join(names)}. Remove a parent."
                )
            if len(names) > MAX_QUEUE_DEPTH:
                self._refuse(
                    queue.key, ("spec", "parent"), f"it has over {MAX_QUEUE_DEPTH} ancestors. Use fewer levels."
                )
            ancestor = self._new(Key.of(Kind.QUEUE, names[-1]))

    def _check_lending(self, queue: Queue) -> None:
        """A parent lends what its children do too, so only a queue with none is held to its own nominal quota."""
        account = self._cluster.ledger.accounts.get(queue.key.name)
        parents = (each.spec.parent or "" for each in self.coming.values() if isinstance(each, Queue))
        for index, quota in enumerate(queue.spec.quota):
            for resource, limits in quota.resources.items():
                if amount(resource, limits.lending_limit or "0") <= amount(resource, limits.nominal):
                    continue
                if (account and account.children) or queue.key.name in map(str.lower, parents):
                    return
                path = ("spec", "quota", index, "resources", resource, "lendingLimit")
                self._refuse(queue.key, path, f"it cannot lend more than its nominal {limits.nominal}. Lower it.")

    def _require(self, key: Key, path: FieldPath, needed: Key) -> Document:
        if (found := self._new(needed)) is None:
            known = (*self._cluster.objects, *self.coming)
            peers = sorted({each.name for each in known if each[:2] == needed[:2] and each != needed})
            mend = suggestion(needed.name, peers[:50]) if peers else "Apply it first, or together with this."
            self._refuse(key, path, f"{needed} does not exist. {mend}")
        return found

    def _check_values_in_use(self) -> None:
        sources = {key for key, new in self.coming.items() if isinstance(new, Config | Secret) and self._old(key)}
        for workload, use in users_of(self._cluster, sources):
            if (new := self.coming.get(workload.key)) and new.spec != workload.manifest.spec:
                continue
            before, after = _data(self._old(use.source)), _data(self.coming[use.source])
            if problem := _unusable(use, after):
                self._refuse(use.source, ("spec", "data"), f"{workload.key} uses it, and it {problem}")
            if before[use.key] != after[use.key]:
                self.restarted[workload.key] = use.source
                self._restarts_by.setdefault(use.source, {})[workload.key] = None

    def _check_tcp_ports(self) -> None:
        services = {key.host: each for key, each in self.coming.items() if isinstance(each, Service)}
        taken = {port: host for port, host in self._cluster.tcp_ports.items() if host not in services}
        for host, service in services.items():
            if (port := service.spec.tcp_port) and taken.setdefault(port, host) != host:
                self._refuse(service.key, ("spec", "tcpPort"), f"another service has port {port}. Choose another.")


def _data(source: Document | None) -> dict[str, str]:
    assert isinstance(source, Config | Secret)
    return source.spec.data


def _unusable(use: Use, data: dict[str, str]) -> str | None:
    if use.key not in data:
        return f'has no key "{use.key}". {suggestion(use.key, list(data)[:50]) if data else "Add it."}'
    if use.path[0] == "env" and len(data[use.key].encode()) > MAX_VARIABLE_BYTES:
        return f'has a value for "{use.key}" that is too long for a variable. Use it in `files`.'
    return None
