"""A workload's queue and priority, once aliases and classes have been followed."""

from berth.core.state import Cluster
from berth.model.names import Key, Kind
from berth.model.spec.manifests import PriorityClass, QueueAlias


def queue_of(cluster: Cluster, namespace: str, name: str | None) -> str | None:
    if name is None:
        return None
    record = cluster.objects.get(Key.of(Kind.QUEUE_ALIAS, name, namespace))
    return (record.manifest.spec.queue if record and isinstance(record.manifest, QueueAlias) else name).lower()


def priority_of(cluster: Cluster, priority: int, class_name: str | None) -> int:
    record = cluster.objects.get(Key.of(Kind.PRIORITY_CLASS, class_name)) if class_name else None
    return record.manifest.spec.value if record and isinstance(record.manifest, PriorityClass) else priority
