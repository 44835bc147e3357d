"""A wildcard Route gives sandboxes HTTPS addresses, on a server and a router that are off loopback."""

import ssl
import sys
from pathlib import Path

import pytest

from tests.e2e.harness.actors import fetch
from tests.e2e.harness.cluster import Cluster
from tests.e2e.harness.e2b import E2b
from tests.e2e.harness.network import USER, Network
from tests.e2e.harness.routes import authority_of, resolving, route, visit
from tests.e2e.harness.waiting import eventually
from tests.programs.e2b_clients import OLD_PYTHON

JOB = Path(__file__).with_name("jobs") / "ports.py"


@pytest.mark.gvisor
@pytest.mark.parametrize(
    "python", [OLD_PYTHON, pytest.param(sys.executable, marks=pytest.mark.slow)], ids=["2.8", "new"]
)
def test_clients_reach_a_sandbox_at_its_own_address_and_trust_the_cluster_for_nothing_else(tmp_path, python):
    (resolver := tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    with_dns = ("unshare", "--mount", "sh", "-ec", 'mount --bind "$0" /etc/resolv.conf; exec "$@"', resolver)
    with Network(), resolving("apps.example.test", USER, port=53), Cluster(tmp_path) as berth:
        berth.up("--host", USER, "--router-host", USER, env={"XDG_CACHE_HOME": tmp_path / "cache"})
        berth.apply(route("apps", "*.apps.example.test"), route("bank", "bank.test", ("/a", "web"), namespace="other"))
        berth.wait("route", "apps", "Ready")
        e2b, port = E2b(berth), berth.router[1]

        printed = e2b.run(*with_dns, python, JOB).splitlines()
        assert printed == [f"42 3000-ID.apps.example.test:{port}", "b'served'"]

        plain = fetch(berth.router, "GET", "/a?b", headers={"Host": (host := f"x.apps.example.test:{port}")})
        assert (plain.status, plain.headers["Location"]) == (308, f"https://{host}/a?b")
        authority, bundle = authority_of(berth), Path(e2b.variables["SSL_CERT_FILE"]).read_text()
        assert visit(berth.router, "49999-x.apps.example.test", "/contexts", trusting=bundle).status == 401
        eventually(lambda: visit(berth.router, "bank.test", trusting=authority), despite=ssl.SSLError)
        with pytest.raises(ssl.SSLCertVerificationError, match="permitted subtree"):
            visit(berth.router, "bank.test", trusting=bundle)
