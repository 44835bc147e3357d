"""Kubernetes' own kinds, and the two add-ons that build on them: Kueue and CPU-Pooler.

`read` also takes documents that are nested in another format's. A format that has only a Pod's spec calls
`pods.read_pod`.
"""

from collections.abc import Callable
from typing import Any

from berth.formats.foreign.context import Converted, ReadContext
from berth.formats.foreign.cursor import Cursor
from berth.formats.foreign.kubernetes import claims, cpu_pooler, data, ingresses, kueue, services, workloads
from berth.formats.foreign.kubernetes.metadata import Siblings
from berth.model.names import nearest
from berth.validation.wording import quoted

_GROUPS = ("apps", "batch", "autoscaling", "policy", "extensions", "kueue.x-k8s.io", "config.kueue.x-k8s.io")

_MISSPELT = 0.85
"""A word that is less like a known kind is probably a real one, as `ReplicationController` is."""

_READERS: dict[str, Callable[[Cursor, Siblings], Converted | None]] = {
    "Pod": workloads.read_bare_pod,
    "Job": workloads.read_job,
    "CronJob": workloads.read_cron_job,
    "Deployment": workloads.read_deployment,
    "ReplicaSet": workloads.read_deployment,
    "StatefulSet": workloads.read_stateful_set,
    "Service": services.read_service,
    claims.CLAIM: claims.read_claim,
    "ConfigMap": data.read_config_map,
    "Secret": data.read_secret,
    "Namespace": data.read_namespace,
    "ResourceFlavor": kueue.read_flavor,
    "Topology": kueue.read_topology,
    "ClusterQueue": kueue.read_cluster_queue,
    "Cohort": kueue.read_cohort,
    "LocalQueue": kueue.read_local_queue,
    "WorkloadPriorityClass": kueue.read_priority_class,
    "PriorityClass": kueue.read_priority_class,
    "Configuration": kueue.read_configuration,
}

_TOKENS = "Access is by token: see `berth token`."
_WITHOUT_EFFECT = {
    **dict.fromkeys(("ServiceAccount", "Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding"), _TOKENS),
    "IngressClass": "Every router serves every Ingress.",
    "HorizontalPodAutoscaler": "Use `berth scale`.",
    "PodDisruptionBudget": "A drained node's work is placed again.",
    "RuntimeClass": "A Pod's runtimeClassName is read by its name.",
    "StorageClass": claims.NO_CLASSES,
}
_ONE_CLUSTER = "Join the nodes to one server, and take it out of the file."
_REFUSED = {
    "DaemonSet": "Write a Deployment with as many replicas as there are nodes, over which they spread.",
    "NetworkPolicy": "Take it out of the file, and use `runtimeClassName: gvisor` for what must not call out.",
    "ResourceQuota": "Write a ClusterQueue, and name it in the namespace's work.",
    "LimitRange": "Write the requests and limits in each container, and take it out of the file.",
    "PersistentVolume": "Take it out of the file. Then fill its claim with `berth volume cp`, or mount a hostPath.",
    "AdmissionCheck": "Take it out of the file, and hold work back with `berth job suspend` or `berth queue hold`.",
    "Workload": "Apply the Job that it was made for.",
    "MultiKueueCluster": _ONE_CLUSTER,
    "MultiKueueConfig": _ONE_CLUSTER,
}


def owns(document: dict[str, Any]) -> bool:
    group, slash, _ = str(document.get("apiVersion")).rpartition("/")
    if not slash:
        return cpu_pooler.is_pool_config(document) or (document.get("apiVersion") == "v1" and "kind" in document)
    return group in _GROUPS or group.endswith(".k8s.io")


def read(documents: list[Cursor], context: ReadContext) -> list[Converted]:
    siblings = Siblings(context, documents)
    converted: list[Converted] = []
    pool_configs: list[tuple[str, Cursor]] = []
    pod_groups: dict[tuple[str, str], list[Cursor]] = {}
    for document in documents:
        document.skip("apiVersion", "kind", "status")
        if configs := cpu_pooler.configs_in(document):
            pool_configs += configs
        elif group := workloads.pod_group_of(document):
            pod_groups.setdefault((siblings.namespace_of(document), group), []).append(document)
        elif document["kind"].value == "Ingress":
            converted += ingresses.read_ingress(document, siblings)
        elif one := _read_one(document, siblings):
            converted.append(one)
    converted += [workloads.read_pod_group(pods, siblings) for pods in pod_groups.values()]
    return converted + cpu_pooler.read_pool_configs(pool_configs)


def _read_one(document: Cursor, siblings: Siblings) -> Converted | None:
    field = document["kind"]
    if (kind := field.text()) in _READERS:
        return _READERS[kind](document, siblings)
    if kind not in _WITHOUT_EFFECT:
        if kind not in _REFUSED and (
            near := nearest(kind, ["Ingress", *_READERS, *_WITHOUT_EFFECT, *_REFUSED], _MISSPELT)
        ):
            field.refuse(f'{quoted(kind)} is not a kind. Did you mean "{near}"?')
        hint = _REFUSED.get(kind, "Write what it runs as a Job or a Deployment, or take it out of the file.")
        field.refuse(f"Berth has nothing that acts on {quoted(kind)}. {hint}")
    document.warn(f"this document has no effect in Berth. {_WITHOUT_EFFECT[kind]}")
    return None
