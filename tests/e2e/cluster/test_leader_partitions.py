"""Servers on PostgreSQL in network namespaces, cut off from their nodes, from each other or from their database."""

import re

import pytest

from berth.client import Client
from berth.client.location import local_token
from berth.model.errors import Unavailable
from berth.net.addresses import API_PORT
from tests.e2e.harness import manifests
from tests.e2e.harness.cluster import Cluster
from tests.e2e.harness.network import USER, Network
from tests.e2e.harness.waiting import eventually
from tests.servers import postgres


@pytest.mark.slow
def test_the_lead_goes_to_the_server_that_has_both_the_nodes_and_the_database(tmp_path):
    def terms():
        """Who has led, in order."""
        begun = ((int(epoch), each.name) for each in servers for epoch in re.findall(r"in epoch (\d+)", each.output))
        return [name for _, name in sorted(begun)]

    def is_served_by(name):
        client = cluster.clean_ups.enter_context(Client([addresses[name]], local_token(servers[0].folder)))
        eventually(lambda: terms()[-1] == name and not client.check_report()["unchecked"], despite=Unavailable)
        client.apply([manifests.document("Config", f"c{len(terms())}", {"data": {}})])

    with Network() as network, postgres(USER) as database, Cluster(tmp_path) as cluster:
        flags = ("--database", database.new_database(), "--snapshots", tmp_path / "snapshots", "--port", API_PORT)
        addresses = {name: f"https://{network[name].address}:{API_PORT}" for name in "ab"}
        servers = [
            cluster.server(*flags, "--host", site.address, name=name, node_timeout="15s", prefix=site.prefix)
            for name, site in ((name, network[name]) for name in "ab")
        ]
        node = cluster.agent(env={"BERTH_SERVER": ",".join(addresses.values())}, prefix=network["n1"].prefix)
        cluster.apply(manifests.job("long", "exec sleep 600"))
        (instance,) = cluster.wait("job", "long", "Running")["instances"]

        with network["a"].cut_off():
            is_served_by("b")
        with network["b"].cut_off_from(database.port):
            is_served_by("a")

        assert "NodeLost" not in [event["reason"] for event in cluster.client.events()]
        assert cluster.status("job", "long")["instances"][0]["attempt"] == instance["attempt"]

        # With nobody better, it outlasts the node's lease, which is twice what it waits before it gives way.
        before = terms()
        with network["a"].cut_off(), network["n1"].cut_off():
            eventually(lambda: cluster.status("node", node.name)["state"] == "Unknown")
        is_served_by("a")
        assert terms() == before
