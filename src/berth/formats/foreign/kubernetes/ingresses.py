"""An Ingress becomes a Route for each of its hosts."""

import re
from typing import Any

from berth.formats.foreign.context import Converted, manifest
from berth.formats.foreign.cursor import Cursor
from berth.formats.foreign.kubernetes.metadata import Siblings, berth_name, identify, present, reference
from berth.model.link.sites import wildcard_over

_GUARDS = re.compile(r".*/(auth-.*|(whitelist|allowlist|denylist)-source-range|router\.middlewares)")
_ISSUERS = ("cert-manager.io/cluster-issuer", "cert-manager.io/issuer", "kubernetes.io/tls-acme")
_PATH_TYPES = {"Prefix": False, "ImplementationSpecific": False, "Exact": True}
_SERVED = ("Deployment", "StatefulSet", "ReplicaSet", "Pod")

Paths = dict[str, str]
"""The workload behind each prefix."""


def read_ingress(document: Cursor, siblings: Siblings) -> list[Converted]:
    identity, spec = identify(document, siblings), document["spec"]
    by_acme = _read_annotations(document["metadata"]["annotations"])
    spec.skip("ingressClassName")
    namespace, fallback = siblings.namespace_of(document), spec.first("defaultBackend", "backend")
    hosts = _read_rules(spec["rules"], siblings, namespace)
    if not hosts:
        spec.warn("a Route needs a host, so this has no effect in Berth. Give a rule a `host`.")
        return []
    default = {"/": _target(fallback, siblings, namespace)} if fallback else {}
    secrets = {
        host.lower(): reference(each["secretName"]) for each in spec["tls"] for host in each["hosts"].texts() or [""]
    }

    def converted(host: str, rule: Cursor, paths: Paths) -> Converted:
        listed = next((each for each in (host, wildcard_over(host), "") if each in secrets), None)
        tls = {} if listed is None else {"acme": True} if by_acme else present({"secret": secrets[listed]})
        if not (paths := default | paths):
            rule.refuse("this rule leads nowhere. Give it `http.paths`, or the Ingress a `defaultBackend`.")
        fields: dict[str, Any] = {
            "host": host,
            "paths": [{"prefix": prefix, "to": to} for prefix, to in paths.items()],
            "tls": tls,
        }
        spec = present(fields | {"allowHttp": listed is None or None})
        name = identity.name if len(hosts) == 1 else berth_name(f"{identity.name}-{host.replace('*', '_')}")
        made = manifest("Route", name, spec, namespace=identity.namespace, labels=identity.labels)
        return Converted(made, document, {("spec", "host"): rule["host"], ("spec", "paths"): rule})

    return [converted(host, *its) for host, its in hosts.items()]


def _read_annotations(annotations: Cursor) -> bool:
    """Whether it asks for its certificates to be ordered."""
    annotations.skip("kubernetes.io/ingress.class")
    for name, value in annotations.entries().items():
        if _GUARDS.fullmatch(name):
            value.refuse("a Route would let everyone in. Have the program check its callers, and remove this.")
    asking = [annotations[name] for name in _ISSUERS if annotations[name].value not in (None, "false")]
    for each in asking:
        each.warn("in Berth the certificates come from the server's --acme-directory, and not into a Secret.")
    return bool(asking)


def _read_rules(rules: Cursor, siblings: Siblings, namespace: str) -> dict[str, tuple[Cursor, Paths]]:
    hosts: dict[str, tuple[Cursor, Paths]] = {}
    for rule in rules:
        if not (host := rule["host"].text("").lower()):
            rule.warn("a Route needs a host, so this rule has no effect in Berth.")
            continue
        _, paths = hosts.setdefault(host, (rule, {}))
        for entry in rule["http"]["paths"]:
            prefix, to = entry["path"].text("").removesuffix("/") or "/", _target(entry["backend"], siblings, namespace)
            if entry["pathType"].choice(_PATH_TYPES, False):
                entry["pathType"].warn("in Berth it is a prefix, so the paths below it match too.")
            if paths.setdefault(prefix, to) != to:
                entry["path"].refuse("an earlier entry has this path, and in Berth both are prefixes. Remove one.")
    return hosts


def _target(backend: Cursor, siblings: Siblings, namespace: str) -> str:
    """The workload that the backend's Service selects, or else the one of that Service's name."""
    backend["resource"].forbid("a Route leads only to a workload. Name a Service.")
    name = (backend["service"]["name"] if backend["service"] else backend["serviceName"]).text()
    port = backend["service"]["port"] if backend["service"] else backend["servicePort"]
    port.skip()
    if (service := siblings.find("Service", name, namespace)) is None:
        return berth_name(name)
    if isinstance(ports := service["spec"]["ports"].value, list) and len(ports) > 1:
        port.warn("a Route leads to the workload's first port, whichever of its Service's is named here.")
    workloads = (each for kind in _SERVED for each in siblings.all(kind) if siblings.namespace_of(each) == namespace)
    selected = [each for each in workloads if _selects(service["spec"]["selector"].value, each)]
    if len(selected) > 1:
        backend.refuse("its Service selects several workloads, and a path leads to one. Narrow the selector.")
    return berth_name(str(selected[0]["metadata"]["name"].value) if selected else name)


def _selects(selector: Any, workload: Cursor) -> bool:
    pod = workload if workload["kind"].value == "Pod" else workload["spec"]["template"]
    labels = pod["metadata"]["labels"].value
    return (
        isinstance(selector, dict)
        and isinstance(labels, dict)
        and bool(selector)
        and selector.items() <= labels.items()
    )
