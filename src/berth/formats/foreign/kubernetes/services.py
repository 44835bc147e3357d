"""A Kubernetes Service, which is a name for Pods, as a ServiceAlias. Its `nodePort` goes to their workload."""

from typing import Any

from berth.formats.foreign.context import Converted
from berth.formats.foreign.cursor import Cursor
from berth.formats.foreign.kubernetes.metadata import Siblings, identify, present
from berth.formats.foreign.kubernetes.placement import meets

_TYPES = {word: word for word in ("ClusterIP", "NodePort", "LoadBalancer", "ExternalName")}
# `kubectl get -o yaml` spells these out.
_DEFAULTS = {"sessionAffinity": "None", "internalTrafficPolicy": "Cluster", "externalTrafficPolicy": "Cluster"}
_FROM_OUTSIDE = "From outside, reach the workload through the router, or by a Route."


def read_service(document: Cursor, siblings: Siblings) -> Converted | None:
    spec = document["spec"]
    ports = [each for each in spec["ports"] if each["protocol"].text("TCP").upper() == "TCP"]
    headless = spec["clusterIP"].value == "None"
    if not spec["selector"].value or spec["type"].value == "ExternalName":
        document.warn("this document has no effect in Berth, where a name leads only to workloads. Use the host's own.")
        return None
    if not (ports or headless):
        document.warn("this document has no effect in Berth, which passes on only TCP.")
        return None
    if spec["type"].choice(_TYPES, "ClusterIP") == "LoadBalancer":
        spec["type"].warn(f"Berth makes no load balancer. {_FROM_OUTSIDE}")
    for port in spec["ports"]:
        port.skip("name", "appProtocol")
        if port.path not in {each.path for each in ports}:
            port.warn("Berth passes on only TCP.")
    spec.skip("ipFamilies", "ipFamilyPolicy", *(name for name, usual in _DEFAULTS.items() if spec[name].value == usual))
    if headless:
        spec.skip("clusterIP", "clusterIPs", "publishNotReadyAddresses")
    mapped = [_port(each) for each in ports]
    alias: dict[str, Any] = {"selector": spec["selector"].text_map(), "ports": mapped, "headless": headless or None}
    return identify(document, siblings).converted("ServiceAlias", present(alias), {("spec", "ports"): spec["ports"]})


def _port(port: Cursor) -> dict[str, Any]:
    target = None if (written := port["targetPort"].text("0")) in ("0", "") else written
    return present({"port": port["port"].integer(), "name": port["name"].text("") or None, "targetPort": target})


def node_port(siblings: Siblings, namespace: str, labels: dict[str, str]) -> int | None:
    """That of a Service that selects Pods with these labels, and has only one port."""
    for service in siblings.all("Service"):
        selector, ports = service["spec"]["selector"].value, service["spec"]["ports"].value
        if not (isinstance(selector, dict) and selector and isinstance(ports, list) and len(ports) == 1):
            continue
        selects = all(meets(labels, key, "In", [value]) for key, value in selector.items())
        near = siblings.namespace_of(service) == namespace
        if selects and near and (port := service["spec"]["ports"].items()[0]["nodePort"].integer(None)):
            return port
    return None
