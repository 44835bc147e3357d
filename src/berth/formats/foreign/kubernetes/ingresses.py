"""An Ingress becomes a Route for each of its hosts."""

import re
from dataclasses import dataclass
from typing import Any

from berth.formats.foreign.context import Converted, manifest
from berth.formats.foreign.cursor import Cursor
from berth.formats.foreign.kubernetes.metadata import Siblings, berth_name, identify, present, reference
from berth.model.link.sites import wildcard_over
from berth.validation.wording import quoted

_GUARDS = re.compile(r".*/(auth-.*|(whitelist|allowlist|denylist)-source-range|router\.middlewares)")
_ISSUERS = ("cert-manager.io/cluster-issuer", "cert-manager.io/issuer", "kubernetes.io/tls-acme")
_PATH_TYPES = {"Prefix": False, "ImplementationSpecific": False, "Exact": True}

Paths = dict[str, str]
"""The workload behind each prefix."""


def read_ingress(document: Cursor, siblings: Siblings, others: list[Converted]) -> list[Converted]:
    """`others` are what the documents that came with it have become."""
    identity, spec = identify(document, siblings), document["spec"]
    by_acme = _read_annotations(document["metadata"]["annotations"])
    spec.skip("ingressClassName")
    backends = _Backends(siblings, siblings.namespace_of(document), others)
    fallback = spec.first("defaultBackend", "backend")
    hosts = _read_rules(spec["rules"], backends)
    if not hosts:
        spec.warn("a Route needs a host, so this has no effect in Berth. Give a rule a `host`.")
        return []
    default = {"/": backends.target(fallback)} if fallback else {}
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


def _read_rules(rules: Cursor, backends: "_Backends") -> dict[str, tuple[Cursor, Paths]]:
    hosts: dict[str, tuple[Cursor, Paths]] = {}
    for rule in rules:
        if not (host := rule["host"].text("").lower()):
            rule.warn("a Route needs a host, so this rule has no effect in Berth.")
            continue
        _, paths = hosts.setdefault(host, (rule, {}))
        for entry in rule["http"]["paths"]:
            prefix, to = entry["path"].text("").removesuffix("/") or "/", backends.target(entry["backend"])
            if entry["pathType"].choice(_PATH_TYPES, False):
                entry["pathType"].warn("in Berth it is a prefix, so the paths below it match too.")
            if paths.setdefault(prefix, to) != to:
                entry["path"].refuse("an earlier entry has this path, and in Berth both are prefixes. Remove one.")
    return hosts


@dataclass
class _Backends:
    """Finds the workload behind a backend, among those that came with the Ingress."""

    siblings: Siblings
    namespace: str
    converted: list[Converted]

    def target(self, backend: Cursor) -> str:
        """The workload that the backend's Service selects, or else the one of that Service's name."""
        backend["resource"].forbid("a Route leads only to a workload. Name a Service.")
        name = (backend["service"]["name"] if backend["service"] else backend["serviceName"]).text()
        port = backend["service"]["port"].first("number", "name") if backend["service"] else backend["servicePort"]
        port.skip()
        service = self.siblings.find("Service", name, self.namespace)
        if service is None or not (selected := self._selected_by(service["spec"]["selector"].value)):
            return berth_name(name)
        if len(selected) > 1:
            backend.refuse("its Service selects several workloads, and a path leads to one. Narrow the selector.")
        _settle_port(port, service, selected[0])
        return str(selected[0].document["metadata"]["name"])

    def _selected_by(self, selector: Any) -> list[Converted]:
        def is_selected(origin: Cursor) -> bool:
            labels = _pod_of(origin)["metadata"]["labels"].value
            is_near = self.siblings.namespace_of(origin) == self.namespace
            return is_near and isinstance(labels, dict) and all(labels.get(key) == selector[key] for key in selector)

        services = (each for each in self.converted if each.document["kind"] == "Service")
        return (
            [each for each in services if is_selected(each.origin)] if isinstance(selector, dict) and selector else []
        )


def _pod_of(workload: Cursor) -> Cursor:
    return workload if workload["kind"].value == "Pod" else workload["spec"]["template"]


def _settle_port(port: Cursor, service: Cursor, workload: Converted) -> None:
    """A Route leads to a service's `PORT`, which must be the port that the backend means. It becomes that if unset."""
    listed = next(
        (each for each in service["spec"]["ports"] if port.value in (each["port"].value, each["name"].value)), None
    )
    if listed is None:
        port.refuse("its Service has no such port. Name one that it has.")
    declared = (each for container in _pod_of(workload.origin)["spec"]["containers"] for each in container["ports"])
    meant = listed.first("targetPort", "port").value
    meant = next((each["containerPort"].value for each in declared if each["name"].value == meant), meant)
    task = workload.document["spec"]["task"]
    served = task["ports"][0]["container"] if task.get("ports") else task.get("env", {}).get("PORT")
    if served is None and str(meant).isdecimal():
        task["env"] = task.get("env", {}) | {"PORT": meant}
    elif str(served) != str(meant):
        cause = f"this is the workload's port {quoted(str(meant))}, and a Route leads only to its PORT"
        port.refuse(f"{cause}. Set PORT to that in its `env`, or take this path out.")
