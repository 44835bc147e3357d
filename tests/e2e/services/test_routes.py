"""Routes and their certificates, through real routers."""

import shutil
import ssl
from pathlib import Path

import pytest
import yaml

from berth.agent.linux.record_folder import RecordFolder
from berth.client import Client
from berth.client.location import local_address, local_token
from berth.model.errors import BerthError, Conflict, Invalid, Unavailable
from tests.certificates import self_signed
from tests.e2e.harness.actors import fetch
from tests.e2e.harness.cluster import SHORT_NODE_TIMEOUT
from tests.e2e.harness.manifests import document
from tests.e2e.harness.puppets import apply_file
from tests.e2e.harness.routes import Pebble, authority_of, resolving, route, visit
from tests.e2e.harness.waiting import eventually

SHOP = "shop.example.test"
EXAMPLE = Path(__file__).parents[3] / "examples/routes.yaml"


@pytest.mark.shares_berth
def test_a_host_leads_to_a_service_and_wakes_an_actor_and_its_certificate_is_rotated(berth):
    berth.cli("apply", "-f", EXAMPLE)
    authority, replica = authority_of(berth), berth.status("service", "shop")["instances"]
    assert visit(berth.router, "shop.example.com", "/a", trusting=authority).body == b"The shop has /a\n"

    berth.actors("process", "cart", spec={"access": "token"})
    berth.apply(route("more", SHOP, ("/", "shop"), ("/count", "cart")))
    berth.wait("route", "more", "Ready")
    token = {"X-Berth-Token": berth.api("POST", "/v1/actors/cart/token").json["token"]}
    assert visit(berth.router, SHOP, "/count", trusting=authority, method="POST").status == 401
    assert visit(berth.router, SHOP, "/count", trusting=authority, method="POST", headers=token).json["count"] == 1
    assert visit(berth.router, SHOP, "/counter", trusting=authority).body == b"The shop has /counter\n"
    assert fetch(berth.router, "GET", "/x/../count", headers={"Host": SHOP}).status == 400

    berth.apply(route("more", SHOP, ("/", "shop"), tls={"secret": "own"}))
    assert 'Secret "own" does not exist' in eventually(lambda: _failure(berth, "more"))
    for data in (self_signed(SHOP), last := self_signed("*.example.test", days=3)):
        berth.apply(document("Secret", "own", {"data": data}))
        berth.wait("route", "more", "Ready")
        assert visit(berth.router, SHOP, trusting=data["tls.crt"]).status == 200
    assert berth.status("route", "more")["reason"] == "CertificateExpiring"

    with_old_key = self_signed(SHOP) | {"tls.key": last["tls.key"]}
    for data, cause in ((self_signed("other.test"), f"and not for {SHOP}"), (with_old_key, "is not the key of")):
        with pytest.raises(Invalid, match=f'Route "more" uses it, and it .*{cause}'):
            berth.client.apply([document("Secret", "own", {"data": data})])
    assert visit(berth.router, SHOP, trusting=last["tls.crt"]).status == 200
    assert "secret/own" in berth.cli("get", "routes").stdout
    assert berth.status("service", "shop")["instances"] == replica
    with pytest.raises(Conflict, match='used by Route "more"'):
        berth.delete("secret", "own")

    berth.delete("route", "more")
    eventually(lambda: fetch(berth.router, "GET", "/", headers={"Host": SHOP}).status == 404)
    with pytest.raises(ssl.SSLError):
        visit(berth.router, SHOP, trusting=last["tls.crt"])


def test_a_namespace_publishes_only_its_routes_even_with_the_server_down(cluster):
    """The test is a listed proxy, so that it can speak for any client from loopback."""
    server, entry = cluster.server(), cluster.agent("n1", "--trusted-proxy", "127.0.0.1")
    cluster.service("web")
    cluster.apply(stream := yaml.safe_load(EXAMPLE.with_name("stream.yaml").read_text()))

    def statuses(host="web.default", **headers):
        told = {"Host": host, "X-Forwarded-Proto": "https", **headers}
        clients = ("10.0.0.9", "8.8.8.8")
        return [fetch(entry.router, "GET", "/", headers=told | {"X-Forwarded-For": each}).status for each in clients]

    eventually(lambda: statuses() == [200, 401])
    assert "first Route" in apply_file(cluster, route("shop", SHOP, ("/", "web"))).stderr
    assert not apply_file(cluster, route("all", "*.apps.example.test")).stderr
    token = {"X-Berth-Token": cluster.cli("token", "get", "service", "web").stdout.strip()}
    assert (statuses(), statuses(**token), statuses(SHOP)) == ([401, 401], [200, 200], [200, 200])

    viewer, name = cluster.token("viewer", "default"), stream["metadata"]["name"]
    remote = {"BERTH_SERVER": cluster.api_url, "BERTH_TOKEN": viewer}
    assert statuses(f"{name}.default") == [401, 401]
    assert cluster.cli("tail", name, "--count", "1", env=remote).stdout
    assert "needs the role editor" in cluster.cli("token", "get", "stream", name, env=remote, code=1).stderr

    cluster.actors("process", "g1", "80-g2")
    url = f"https://3000-g1.apps.example.test:{entry.router[1]}"
    assert cluster.cli("actor", "url", "g1", "3000").stdout.strip() == url
    assert cluster.client.actors.named("g1").url() == url.replace("3000-", "")
    assert ".localhost" in cluster.client.actors.named("80-g2").url()

    server.kill()
    entry.kill()
    entry.arguments += ("--router-port", entry.router[1])
    entry.launch()
    eventually(lambda: statuses(**token) == [200, 200], despite=ConnectionError)
    assert (statuses(), statuses(SHOP)) == ([401, 401], [200, 200])


def _failure(cluster, name):
    status = cluster.status("route", name)
    return status["reason"] == "CertificateFailed" and status["message"]


@pytest.mark.slow
def test_a_route_is_served_by_an_agent_that_restarts_while_the_server_is_down(cluster):
    server = cluster.server()
    entry, _ = cluster.agents(n1=(), n2=())
    cluster.service("web", node="n2")
    cluster.apply(route("shop", SHOP, ("/", "web")))
    cluster.wait("route", "shop", "Ready")
    authority, known = authority_of(cluster), entry.node_folder / "endpoints"
    eventually(lambda: RecordFolder(known, tuple[str, list]).load().get("web.default"))

    server.kill()
    entry.kill()
    entry.arguments += ("--router-port", entry.router[1])
    entry.launch()

    def answer():
        return visit(entry.router, SHOP, trusting=authority).status == 200

    eventually(answer, despite=ConnectionError)


@pytest.mark.slow
def test_the_clusters_authority_signs_for_no_host_of_the_servers(cluster):
    server = cluster.server()
    cluster.apply(route("all", "*.example.test"), route("api", "api.example.test", ("/", "web")))
    for name in ("all", "api"):
        eventually(lambda name=name: cluster.status("route", name)["certificate"])

    server.terminate()
    server.arguments += ("--advertise", "api.example.test")
    server.start()

    for name in ("all", "api"):
        assert "would pass for a server's" in eventually(lambda name=name: _failure(cluster, name))
        assert cluster.status("route", name)["certificate"] is None


def test_a_certificate_is_ordered_by_acme_and_a_failure_is_shown(cluster, tmp_path):
    pebble = Pebble(tmp_path)
    cluster.up(*pebble.flags, "--acme-contact", "admin@example.test")
    with resolving("example.test", "127.0.0.1") as dns, pebble.running(dns, cluster.router[1], lifetime_s=3600) as root:
        cluster.apply(
            route("shop", SHOP, ("/here", "web"), tls={"acme": True}),
            route("lost", "lost.elsewhere.test", ("/", "web"), tls={"acme": True}),
        )
        cluster.wait("route", "shop", "settled")
        assert visit(cluster.router, SHOP, trusting=root).status == 404

        failure = eventually(lambda: _failure(cluster, "lost"))
        assert "could not check the host" in failure
        assert "The next try is at" in failure
        stored = b"".join(file.read_bytes() for file in cluster.node.folder.glob("berth.db*"))
        assert (b"BEGIN CERTIFICATE" in stored, b"PRIVATE KEY" in stored) == (True, False)


@pytest.mark.slow
def test_the_next_leader_renews_what_the_last_one_ordered(database, cluster, tmp_path):
    pebble = Pebble(tmp_path)
    flags = ("--database", database.new_database(), "--snapshots", tmp_path / "snapshots", *pebble.flags)
    options = {"node_timeout": "15s", "env": {"BERTH_KEY_PASSPHRASE": "only for tests"}}
    first, second = (cluster.server(*flags, name=name, **options) for name in ("first", "second"))
    addresses = [local_address(each.folder) for each in (first, second)]
    node = cluster.agent(env={"BERTH_SERVER": ",".join(addresses)})
    client = cluster.clean_ups.enter_context(Client(addresses, local_token(first.folder)))
    with resolving("example.test", "127.0.0.1") as dns, pebble.running(dns, node.router[1], lifetime_s=30) as root:
        client.apply([route("shop", SHOP, ("/here", "web"), tls={"acme": True})])
        ordered = client.wait("route", "shop", "settled")["status"]["expiresAt"]

        first.kill()
        assert visit(node.router, SHOP, trusting=root).status == 404
        eventually(lambda: client.get("route", "shop")["status"]["expiresAt"] > ordered, despite=Unavailable)

        client.wait("route", "shop", "settled")
        assert visit(node.router, SHOP, trusting=root).status == 404
        client.delete("route", "shop")


@pytest.mark.slow
def test_a_restored_cluster_serves_its_routes_with_the_same_certificates(cluster, tmp_path):
    machine = cluster.up(node_timeout=SHORT_NODE_TIMEOUT)
    cluster.apply(route("shop", SHOP, ("/here", "web")))
    before, authority = cluster.wait("route", "shop", "settled"), authority_of(cluster)
    cluster.cli("backup", backup := tmp_path / "backup")
    cluster.delete("route", "shop")
    machine.terminate()
    for path in set(machine.folder.iterdir()) - {machine.node_folder}:
        shutil.rmtree(path) if path.is_dir() else path.unlink()

    cluster.cli("restore", backup)
    machine.launch()
    eventually(lambda: cluster.client.status(), despite=BerthError)
    cluster.cli("restore", "--confirm", "--yes")
    machine.wait_until_ready()

    assert cluster.wait("route", "shop", "settled")["expiresAt"] == before["expiresAt"]
    assert visit(machine.router, SHOP, trusting=authority).status == 404
