"""The `runtimeConfig` of a `podman-kube` workload. Each Pod is a Service, of which the first has the workload's name.

`podman kube play` runs one Pod for each document, whatever its kind, and knows no namespaces.
"""

from typing import Any

from berth.formats.foreign import kubernetes
from berth.formats.foreign.ankaios.containers import check_tool_options
from berth.formats.foreign.context import Converted, ReadContext, manifest
from berth.formats.foreign.cursor import Cursor
from berth.formats.foreign.kubernetes.containers import Scope
from berth.formats.foreign.kubernetes.metadata import Siblings, berth_name, labels_of
from berth.formats.foreign.kubernetes.pods import read_pod

_POD_KINDS = ("Pod", "Deployment", "DaemonSet", "Job")
_RESTARTS = {"Never": "never", "OnFailure": "onFailure", "Always": "always"}


def read_pods(
    config: Cursor, workload: Cursor, outline: dict[str, Any], files: dict[str, dict[str, str]], context: ReadContext
) -> list[Converted]:
    """`outline` is the workload's Service, without a task."""
    for field in ("generalOptions", "playOptions", "downOptions"):
        check_tool_options(config[field])
    documents = config["manifest"].embedded()
    pods = [each for each in documents if each["kind"].text() in _POD_KINDS]
    if not pods:
        config["manifest"].refuse("there is no Pod or Deployment here. Add one.")
    converted = kubernetes.read([each for each in documents if each not in pods], context)
    for each in converted:
        each.origin["metadata"]["namespace"].warn()
        each.document["metadata"].pop("namespace", None)
    for index, document in enumerate(pods):
        name = outline["metadata"]["name"]
        if index:
            name = berth_name(f"{name}-{document['metadata']['name'].text()}")
            document["metadata"]["name"].warn(f'this Pod is a Service of its own in Berth, named "{name}".')
        converted.append(_service(document, name, outline, Siblings(context, documents)))
        task = converted[-1].document["spec"]["task"]
        for program in (task, *task.get("companions", ())):
            program |= {field: program.get(field, {}) | added for field, added in files.items()}
    if workload["files"].value:
        workload["files"].warn("Ankaios starts no podman-kube workload with files. Berth gives them to its containers.")
    return converted


def _service(document: Cursor, name: str, outline: dict[str, Any], siblings: Siblings) -> Converted:
    document.skip("apiVersion", "status")
    template = document
    if document["kind"].value != "Pod":
        template = document["spec"]["template"]
        document["spec"].skip("selector")
        if document["spec"]["replicas"].integer(1) != 1:
            document["spec"]["replicas"].warn("this has no effect: as under Podman, one Pod runs.")
    labels = labels_of(document["metadata"]) | labels_of(template["metadata"])
    annotations, namespace = template["metadata"]["annotations"].entries(), siblings.namespace_of(document)
    scope = Scope(siblings, document["metadata"]["name"].text(name), namespace, labels, annotations)
    pod = read_pod(template["spec"], scope, serves=True)
    for field in ("nodeSelector", "affinity", "nodeName", "tolerations"):
        template["spec"][field].warn("this has no effect, since the workload's agent says where it runs.")
    # Podman restarts a Pod's containers by the Pod's policy, and Ankaios restarts what has ended by the workload's.
    own = template["spec"]["restartPolicy"].choice(_RESTARTS, "never" if document["kind"].value == "Job" else "always")
    restart = max(own, outline["spec"]["restart"], key=list(_RESTARTS.values()).index)
    spec = outline["spec"] | {"task": pod.task, "restart": restart, "recovery": {"startTimeout": pod.start_timeout}}
    service = manifest("Service", name, spec, labels=labels | outline["metadata"].get("labels", {}))
    return Converted(service, document, {("spec", "task", *path): cursor for path, cursor in pod.origins.items()})
