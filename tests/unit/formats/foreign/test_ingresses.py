import pytest
import yaml

from berth.formats.foreign import read_data
from berth.formats.foreign.context import ReadContext
from berth.model.errors import Invalid

PORTS = [{"name": "http", "containerPort": 8080}, {"containerPort": 9090}]
POD = {
    "metadata": {"labels": {"app": "shop"}},
    "spec": {"containers": [{"name": "app", "image": "app:1", "ports": PORTS}]},
}
WORKLOAD = [
    {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "shop-v2"}, "spec": {"template": POD}},
    {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": "shop"},
        "spec": {"selector": {"app": "shop"}, "ports": [{"port": 80, "targetPort": "http"}, {"port": 9090}]},
    },
]


def backend(name, port=80):
    return {"service": {"name": name, "port": {"number": port}}}


def rule(host, path="/", to="shop", path_type="Prefix"):
    return {"host": host, "http": {"paths": [{"path": path, "pathType": path_type, "backend": backend(to)}]}}


def routes(*rules, annotations=None, **spec):
    metadata = {"name": "front", "annotations": annotations}
    ingress = {"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": metadata}
    text = yaml.safe_dump_all([*WORKLOAD, ingress | {"spec": {"rules": list(rules)} | spec}])
    read = read_data("f.yaml", text.encode(), context := ReadContext("apply")).manifests()
    found = {each.metadata.name: each.spec for each in read if each.kind == "Route"}
    return found, [line for line in context.warnings if "Ingress" in line]


def test_each_host_becomes_a_route_to_the_workloads_that_its_services_select():
    found, warnings = routes(
        rule("a.example.com", "/shop/"),
        rule("b.example.com", to="elsewhere"),
        tls=[{"hosts": ["a.example.com"], "secretName": "a.tls"}],
        defaultBackend=backend("rest"),
    )

    first, second = found["front-a_example_com"], found["front-b_example_com"]
    assert [(each.prefix, each.to) for each in first.paths] == [("/", "rest"), ("/shop", "shop-v2")]
    assert (first.tls.secret, first.allow_http) == ("a_tls", False)
    assert ([each.to for each in second.paths], second.tls.secret, second.allow_http) == (["elsewhere"], None, True)
    assert warnings == []


def test_what_a_route_does_otherwise_is_warned_of():
    found, warnings = routes(
        rule("a.example.com", "/only", path_type="Exact"),
        rule(None),
        annotations={"cert-manager.io/cluster-issuer": "public"},
        tls=[{"hosts": ["a.example.com"], "secretName": "made"}],
    )

    assert found["front"].tls.acme
    assert [sum(word in line for line in warnings) for word in ("a prefix", "needs a host", "--acme")] == [1, 1, 1]


@pytest.mark.parametrize(("port", "cause"), [(9090, "leads only to its PORT"), (81, "no such port")])
def test_a_backend_is_refused_if_its_requests_would_reach_another_port(port, cause):
    with pytest.raises(Invalid, match=cause):
        routes(rule("a.example.com", "/shop"), defaultBackend=backend("shop", port))


def test_an_ingress_that_restricts_its_callers_is_refused():
    with pytest.raises(Invalid, match="would let everyone in"):
        routes(rule("a.example.com"), annotations={"nginx.ingress.kubernetes.io/auth-url": "https://a.example.com"})
