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

Target = dict[str, str]
"""The fields `to` and `port` of a Route's path."""
Paths = dict[str, Target]


def read_ingress(document: Cursor, siblings: Siblings) -> list[Converted]:
    identity, spec = identify(document, siblings), document["spec"]
    by_acme = _read_annotations(document["metadata"]["annotations"])
    spec.skip("ingressClassName")
    fallback = spec.first("defaultBackend", "backend")
    hosts = _read_rules(spec["rules"])
    if not hosts:
        spec.warn("a Route needs a host, so this has no effect in Berth. Give a rule a `host`.")
        return []
    default = {"/": _target(fallback)} if fallback else {}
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
            "paths": [{"prefix": prefix} | to for prefix, to in paths.items()],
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


def _read_rules(rules: Cursor) -> dict[str, tuple[Cursor, Paths]]:
    hosts: dict[str, tuple[Cursor, Paths]] = {}
    for rule in rules:
        if not (host := rule["host"].text("").lower()):
            rule.warn("a Route needs a host, so this rule has no effect in Berth.")
            continue
        _, paths = hosts.setdefault(host, (rule, {}))
        for entry in rule["http"]["paths"]:
            prefix, to = entry["path"].text("").removesuffix("/") or "/", _target(entry["backend"])
            if entry["pathType"].choice(_PATH_TYPES, False):
                entry["pathType"].warn("in Berth it is a prefix, so the paths below it match too.")
            if paths.setdefault(prefix, to) != to:
                entry["path"].refuse("an earlier entry has this path, and in Berth both are prefixes. Remove one.")
    return hosts


def _target(backend: Cursor) -> Target:
    """A Service becomes an alias of its name and with its ports, so it may come in any file."""
    backend["resource"].forbid("a Route leads only to a workload. Name a Service.")
    name = backend["service"]["name"] if backend["service"] else backend["serviceName"]
    port = backend["service"]["port"].first("number", "name") if backend["service"] else backend["servicePort"]
    return present({"to": berth_name(name.text()), "port": port.text(None)})
