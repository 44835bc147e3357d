import pytest
import yaml

from berth.formats.foreign import read_data
from berth.formats.foreign.context import ReadContext
from berth.model.errors import Invalid


def backend(name, port=80):
    return {"service": {"name": name, "port": {"name" if isinstance(port, str) else "number": port}}}


def rule(host, path="/", to="shop", path_type="Prefix"):
    return {"host": host, "http": {"paths": [{"path": path, "pathType": path_type, "backend": backend(to)}]}}


def routes(*rules, annotations=None, **spec):
    metadata = {"name": "front", "annotations": annotations}
    ingress = {"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": metadata}
    text = yaml.safe_dump_all([ingress | {"spec": {"rules": list(rules)} | spec}])
    read = read_data("f.yaml", text.encode(), context := ReadContext("apply")).manifests()
    found = {each.metadata.name: each.spec for each in read if each.kind == "Route"}
    return found, [line for line in context.warnings if "Ingress" in line]


def test_each_host_becomes_a_route_to_the_aliases_that_its_services_become():
    found, warnings = routes(
        rule("a.example.com", "/shop/"),
        rule("b.example.com", to="elsewhere"),
        tls=[{"hosts": ["a.example.com"], "secretName": "a.tls"}],
        defaultBackend=backend("rest", "http"),
    )

    first, second = found["front-a_example_com"], found["front-b_example_com"]
    assert [(p.prefix, p.to, p.port) for p in first.paths] == [("/", "rest", "http"), ("/shop", "shop", "80")]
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


@pytest.mark.parametrize("port", [0, 70000, "no name"])
def test_a_backend_with_no_usable_port_is_refused(port):
    with pytest.raises(Invalid, match="is not a port"):
        routes(rule("a.example.com", "/shop"), defaultBackend=backend("shop", port))


def test_an_ingress_that_restricts_its_callers_is_refused():
    with pytest.raises(Invalid, match="would let everyone in"):
        routes(rule("a.example.com"), annotations={"nginx.ingress.kubernetes.io/auth-url": "https://a.example.com"})
