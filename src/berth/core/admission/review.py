"""Checks an apply against the cluster as it would be afterwards, and works out what it would do. Changes nothing."""

from collections.abc import Sequence
from functools import cached_property

from berth.core.nodes import cpu_pools
from berth.core.policy.base import Proposal, policy_for
from berth.core.state.cluster import Cluster
from berth.core.state.tenants import admits
from berth.core.tenants import charging, quotas
from berth.core.volumes import admission
from berth.core.workloads import images, outbound
from berth.core.workloads.dependencies import refuse_cycles
from berth.core.workloads.references import Use, users_of, uses
from berth.model.api.status import Applied
from berth.model.errors import Conflict
from berth.model.names import ROUTED, Key, Kind, suggestion
from berth.model.spec.cluster_objects import Config, Queue, QueueAlias, Secret
from berth.model.spec.manifests import Manifest
from berth.model.spec.workloads import Queued

MAX_VARIABLE_BYTES = 127 * 1024
"""Linux passes a program no variable of 128 KiB or more."""


class Review(Proposal):
    """Raises from its constructor if the apply would be refused."""

    def __init__(self, cluster: Cluster, manifests: Sequence[Manifest]) -> None:
        super().__init__(cluster, manifests)
        self.restarted: dict[Key, Key] = {}
        """The workloads for which a value changes, each with a Config or Secret that is the cause."""
        self._restarts_by: dict[Key, dict[Key, None]] = {}
        for manifest in manifests:
            self._check_identity(manifest)
            if (old := self.old(manifest.key)) is None or old.spec != manifest.spec:
                self._check_references(manifest)
                admission.validate(self, manifest)
                policy_for(cluster, manifest.kind).validate(self, manifest)
                if isinstance(manifest.spec, Queued):
                    self._check_queueing(manifest.key, manifest.spec)
                self._check_outbound(manifest, old)
        quotas.validate(self)
        self._check_values_in_use()
        self._check_tcp_ports()
        cpu_pools.validate(self)
        refuse_cycles(cluster, manifests)
        self.results = [self._result(manifest) for manifest in manifests]

    def _result(self, manifest: Manifest) -> Applied:
        key, record = manifest.key, self.cluster.objects.get(manifest.key)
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
            note=None if record else policy_for(self.cluster, key.kind).note_on_creation(self, manifest),
        )

    def _check_identity(self, manifest: Manifest) -> None:
        key, old, name = manifest.key, self.old(manifest.key), ("metadata", "name")
        for namesake in (key._replace(kind=kind) for kind in ROUTED if key.kind.routed and kind is not key.kind):
            if namesake in self.coming or self.old(namesake):
                cause = "actors, services and streams share one set of names"
                self.refuse(key, name, f"{namesake} has this name, and {cause}.")
        if old and old.metadata.name != manifest.metadata.name:
            self.refuse(key, name, f'"{old.metadata.name}" exists, and names are unique whatever their letter case.')
        if (workload := self.cluster.workload(key)) and workload.deleting:
            raise Conflict(f"{key} is being deleted. Apply it again when it is gone.")

    def _check_references(self, manifest: Manifest) -> None:
        for task_path, task in manifest.tasks.items():
            for use in uses(manifest.key.namespace, task):
                path = (*task_path, *use.path)
                if problem := unusable(use, data_of(self.require(manifest.key, path, use.source))):
                    self.refuse(manifest.key, path, f"{use.source} {problem}")
        for path, reference in images.references_of(manifest):
            if not images.find(self.cluster, manifest.key.namespace, reference):
                cause = f'the namespace "{manifest.key.namespace}" has no image {reference}'
                self.refuse(manifest.key, path, f"{cause}. Run `berth build -t {reference.name}` first.")

    def _check_outbound(self, manifest: Manifest, old: Manifest | None) -> None:
        before = old.outbound_rules if old else {}
        for path, rule in manifest.outbound_rules.items():
            outbound.refuse_if_closed(self, manifest.key, rule, before.get(path))
        before |= {path: task.outbound for path, task in old.tasks.items()} if old else {}
        for path, rule in (
            manifest.outbound_rules | {at: task.outbound for at, task in manifest.tasks.items()}
        ).items():
            outbound.refuse_without_leave(self, manifest.key, rule, before.get(path))

    @cached_property
    def _owners(self) -> dict[str, set[str]]:
        namespaces = self.cluster.quotas.keys() | self.quotas.keys()
        return charging.owners_of(quota for each in namespaces for quota in quotas.proposed(self, each))

    def _check_queueing(self, key: Key, spec: Queued) -> None:
        if spec.queue:
            alias = self.new(Key.of(Kind.QUEUE_ALIAS, spec.queue, key.namespace))
            named = Key.of(Kind.QUEUE, alias.spec.queue if isinstance(alias, QueueAlias) else spec.queue)
            listed = queue.spec.namespaces if isinstance(queue := self.new(named), Queue) else None
            if not admits(key.namespace, listed, self._owners.get(named.name, ())):
                self.refuse(key, ("spec", "queue"), f'{named} takes no work from the namespace "{key.namespace}".')
        if spec.priority_class:
            self.require(key, ("spec", "priorityClass"), Key.of(Kind.PRIORITY_CLASS, spec.priority_class))

    def _check_values_in_use(self) -> None:
        sources = {key for key, new in self.coming.items() if isinstance(new, Config | Secret) and self.old(key)}
        for workload, use in users_of(self.cluster, sources):
            if (new := self.coming.get(workload.key)) and new.spec != workload.manifest.spec:
                continue
            before, after = data_of(self.old(use.source)), data_of(self.coming[use.source])
            if problem := unusable(use, after):
                self.refuse(use.source, ("spec", "data"), f"{workload.key} uses it, and it {problem}")
            if before[use.key] != after[use.key]:
                self.restarted[workload.key] = use.source
                self._restarts_by.setdefault(use.source, {})[workload.key] = None

    def _check_tcp_ports(self) -> None:
        routed = {key.host: each for key, each in self.coming.items() if key.kind.routed}
        taken = {port: host for port, host in self.cluster.routes.tcp_ports.items() if host not in routed}
        for host, manifest in routed.items():
            if (port := manifest.tcp_port) and taken.setdefault(port, host) != host:
                self.refuse(manifest.key, ("spec", "tcpPort"), f"another service has port {port}. Choose another.")


def data_of(source: Manifest | None) -> dict[str, str]:
    assert isinstance(source, Config | Secret)
    return source.spec.data


def unusable(use: Use, data: dict[str, str]) -> str | None:
    if use.key not in data:
        return f'has no key "{use.key}". {suggestion(use.key, list(data)[:50]) if data else "Add it."}'
    if use.path[0] == "env" and len(data[use.key].encode()) > MAX_VARIABLE_BYTES:
        return f'has a value for "{use.key}" that is too long for a variable. Use it in `files`.'
    return None
