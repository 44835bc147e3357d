"""A node that is deleted while it cannot hear of that, and so goes on showing its certificate."""

import pytest

from berth.agent.linux.record_folder import RecordFolder
from berth.net.addresses import API_PORT
from tests.e2e.cluster.test_partitions import join
from tests.e2e.harness.actors import fetch
from tests.e2e.harness.cluster import Cluster
from tests.e2e.harness.network import Network
from tests.e2e.harness.puppets import diary
from tests.e2e.harness.waiting import eventually

pytestmark = pytest.mark.slow


def ask(node, service, path="/"):
    return fetch(node.router, "GET", path, headers={"Host": service.host})


def see_it_leave(node):
    eventually(lambda: not node.running)
    assert "was deleted" in node.output
    node.retired = True


def test_a_deleted_nodes_connections_end_and_it_gets_no_more(tmp_path):
    with Network() as network, Cluster(tmp_path) as cluster:
        cluster.server("--host", network["server"].address, "--port", API_PORT, prefix=network["server"].prefix)
        deleted, other = join(cluster, network, "n1", "n2")
        web = cluster.service("web", node="n2")
        assert ask(deleted, web).status == 200

        with web.flagged("holding"), network["server"].silent_towards(network["n1"]):
            held = cluster.meanwhile(ask, deleted, web, "/held")
            eventually(lambda: "web holds a request" in diary(cluster))
            cluster.client.delete("node", "n1")

            assert held.result().status == 502
            assert ask(deleted, web, "/held").status in (502, 503)
            assert (diary(cluster).count("web holds a request"), ask(other, web).status) == (1, 200)
        see_it_leave(deleted)


def test_on_loopback_a_deleted_node_is_refused_even_by_an_agent_that_has_restarted_with_no_server(cluster):
    server = cluster.server()
    deleted, other = nodes = cluster.agents(n1=(), n2=())
    web = cluster.service("web", node="n2")
    assert ask(deleted, web).status == 200
    eventually(RecordFolder(deleted.node_folder / "endpoints", tuple[str, list]).load)

    deleted.kill()
    cluster.client.delete("node", "n1")
    cluster.service("later", node="n2")  # So that n2 has had what the server sent before.
    server.kill()
    other.kill()
    for node in nodes:
        node.arguments += ("--router-port", node.router[1])
        node.launch()

    eventually(lambda: ask(other, web).status == 200, despite=ConnectionError)
    assert eventually(lambda: ask(deleted, web), despite=ConnectionError).status in (502, 503)
    server.start()
    see_it_leave(deleted)
