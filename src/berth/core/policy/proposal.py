"""The cluster as it would be after an apply, against which a kind validates a manifest."""

from collections.abc import Sequence
from typing import NoReturn

from berth.core.state.cluster import Cluster
from berth.model.errors import FieldPath, Invalid
from berth.model.names import Key, Kind, suggestion
from berth.model.spec.manifests import Manifest
from berth.model.spec.settings import Queue, QueueAlias
from berth.model.spec.workloads import Queued


class Proposal:
    def __init__(self, cluster: Cluster, manifests: Sequence[Manifest]) -> None:
        self.cluster = cluster
        self.coming = {manifest.key: manifest for manifest in manifests}
        self.implied: list[Manifest] = []
        """What is built in, and needed for the first time."""

    def old(self, key: Key) -> Manifest | None:
        record = self.cluster.objects.get(key)
        return record.manifest if record else None

    def new(self, key: Key) -> Manifest | None:
        deleting = (workload := self.cluster.workload(key)) and workload.deleting
        return self.coming.get(key) or (None if deleting else self.old(key))

    def refuse(self, key: Key, path: FieldPath, message: str) -> NoReturn:
        where = ".".join(map(str, path))
        raise Invalid(f"{key}: {where}: {message}", document=list(self.coming).index(key), path=path)

    def require(self, key: Key, path: FieldPath, needed: Key) -> Manifest:
        if (found := self.new(needed)) is None:
            known = (*self.cluster.objects, *self.coming)
            peers = sorted({each.name for each in known if each[:2] == needed[:2] and each != needed})
            hint = suggestion(needed.name, peers[:50]) if peers else "Apply it first, or together with this."
            self.refuse(key, path, f"{needed} does not exist. {hint}")
        return found

    def check_queueing(self, key: Key, spec: Queued) -> None:
        if spec.queue:
            alias = self.new(Key.of(Kind.QUEUE_ALIAS, spec.queue, key.namespace))
            queue = self.new(Key.of(Kind.QUEUE, alias.spec.queue if isinstance(alias, QueueAlias) else spec.queue))
            if isinstance(queue, Queue) and queue.spec.namespaces and key.namespace not in queue.spec.namespaces:
                self.refuse(key, ("spec", "queue"), f'{queue.key} takes no work from the namespace "{key.namespace}".')
        if spec.priority_class:
            self.require(key, ("spec", "priorityClass"), Key.of(Kind.PRIORITY_CLASS, spec.priority_class))
