"""Kubernetes Services."""

import pytest

from berth.model.errors import Invalid
from tests.unit.formats.foreign.test_kubernetes import container, document, pod, read, spec_of


def service(**spec):
    return document("Service", spec={"selector": {"app": "web"}, "ports": [{"port": 80}]} | spec)


def test_a_service_becomes_an_alias_whose_named_ports_its_pods_define():
    ports = [
        {"name": "a", "port": 80, "targetPort": "http"},
        {"name": "b", "port": 81, "targetPort": 8081},
        {"port": 82},
    ]
    served = pod({"containers": [container(ports=[{"name": "http", "containerPort": 8080}, {"containerPort": 8081}])]})
    (alias, web), warnings = read(service(ports=ports, type="ClusterIP"), served)

    assert (alias.listing.selector, alias.listing.ports) == ({"app": "web"}, {80: "http", 81: "8081", 82: "82"})
    assert alias.listing.port_names == {"a": 80, "b": 81}
    assert (web.listing.port_names, warnings) == ({"http": 8080}, [])


def test_a_headless_service_keeps_its_ports_for_routes():
    spec = spec_of(service(clusterIP="None", publishNotReadyAddresses=True))
    assert (spec.headless, [each.port for each in spec.ports]) == (True, [80])


@pytest.mark.parametrize(
    ("spec", "aliases", "words"),
    [
        ({"type": "LoadBalancer"}, 1, "no load balancer"),
        ({"sessionAffinity": "ClientIP"}, 1, "no effect"),
        ({"ports": [{"port": 53}, {"port": 53, "protocol": "UDP"}]}, 1, "only TCP"),
        ({"ports": [{"port": 53, "protocol": "UDP"}]}, 0, "only TCP"),
        ({"selector": None, "type": "ExternalName", "externalName": "db.example"}, 0, "only to workloads"),
    ],
)
def test_what_is_not_kept_gives_a_warning(spec, aliases, words):
    manifests, (warning,) = read(service(**spec))
    assert (len(manifests), words in warning) == (aliases, True)


@pytest.mark.parametrize("ports", [[{"port": 80}] * 2, [{"port": 80, "targetPort": 70000}], [{"port": 0}]])
def test_a_bad_port_is_refused(ports):
    with pytest.raises(Invalid, match="port"):
        read(service(ports=ports))
