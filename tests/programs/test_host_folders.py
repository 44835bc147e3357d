"""Redis as a service that keeps its data in a folder of its node, and names no node."""

import socket

from redis import Redis

from tests.e2e.harness.cluster import SHORT_NODE_TIMEOUT, Cluster
from tests.e2e.harness.manifests import document
from tests.e2e.harness.waiting import eventually
from tests.programs.catalog.redis import BIN

ROUTERS = {"n1": "127.0.0.2", "n2": "127.0.0.3"}


def test_redis_stays_with_its_folder_through_an_update_and_a_node_timeout(network, tmp_path):
    (folder := tmp_path / "redis").mkdir()
    with socket.create_server((ROUTERS["n1"], 0)) as free:
        port = free.getsockname()[1]

    def redis(**env):
        options = ("--bind", "127.0.0.1", "--port", "$(PORT)", "--dir", "data", "--appendonly", "yes")
        task = {"command": [f"{BIN}/redis-server", *options], "mounts": [{"host": str(folder), "path": "data"}]}
        return document("Service", "db", {"task": task | {"env": env}, "tcpPort": port, "update": "rolling"})

    def count():
        with Redis(ROUTERS["n1"], port) as client:
            return client.incr("counter")

    with Cluster(tmp_path) as cluster:
        cluster.server(node_timeout=SHORT_NODE_TIMEOUT)
        home = cluster.agent("n1", "--router-host", ROUTERS["n1"])
        cluster.apply(redis())
        cluster.wait("service", "db", "Running")
        cluster.service("neighbour")  # So the other node, which is empty, is the better place for anything new.
        other = cluster.agent("n2", "--router-host", ROUTERS["n2"])
        assert [count(), count()] == [1, 2]

        cluster.apply(redis(CHANGED="yes"))
        cluster.wait("service", "db", "Running")
        assert (cluster.places("service", "db"), count()) == (["n1"], 3)

        with home.paused():
            eventually(lambda: cluster.places("service", "neighbour") == ["n2"])
            assert 'may still be writing to its folder on node "n1"' in cluster.cli("why", "service", "db").stdout
            assert cluster.status("service", "db")["reason"] == "WaitingForVolume"
            assert [task["name"] for task in cluster.api("GET", f"/v1/nodes/{other.name}/tasks").json["items"]] == [
                "neighbour"
            ]

        cluster.wait("service", "db", "Running")
        assert (cluster.places("service", "db"), count()) == (["n1"], 4)
