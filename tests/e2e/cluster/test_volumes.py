"""A service's volume on two real nodes: one is drained, or lost."""

import pytest

from tests.e2e.harness.cluster import SHORT_NODE_TIMEOUT
from tests.e2e.harness.manifests import document
from tests.e2e.harness.waiting import eventually

JOURNAL = 'echo "start $BERTH_NODE" >>data/log; sync data/log; trap "echo stop >>data/log; exit" TERM; cat data/log'


def keeper(**spec):
    """Each run adds to a file as it starts and as it stops, and prints what it has found."""
    script = f"{JOURNAL}; echo end; while :; do sleep 0.1; done"
    task = {"command": ["sh", "-c", script], "volumes": [{"path": "data", "size": "16Mi"}]}
    return document("Service", "db", {"task": task, **spec})


def found_on(cluster, node):
    eventually(lambda: cluster.places("service", "db") == [node.name])
    cluster.wait("service", "db", "Running")
    eventually(lambda: cluster.logs("service", "db").endswith("end\n"))
    return cluster.logs("service", "db").splitlines()[:-1]


def two_nodes(cluster, **options):
    cluster.server(**options)
    first = cluster.agent("n1")
    cluster.apply(keeper())
    assert found_on(cluster, first) == ["start n1"]
    return first, cluster.agent("n2")


@pytest.mark.slow
def test_a_drain_moves_the_data_and_then_the_work(cluster):
    first, second = two_nodes(cluster)
    assert "alone has the latest data" in cluster.cli("delete", "node", "n1", code=1).stderr

    cluster.cli("node", "drain", "n1")

    assert found_on(cluster, second) == ["start n1", "stop", "start n2"]
    eventually(lambda: not first.disks())
    assert cluster.cli("get", "volumes").stdout.split("\n")[1].split()[:2] == ["db-0-data", "Ready"]

    cluster.client.uncordon("n1")
    assert second.interrupt() == 0
    assert found_on(cluster, first) == ["start n1", "stop", "start n2", "stop", "start n1"]

    second.start()
    cluster.cli("delete", "service", "db", "--volumes")
    eventually(lambda: not any(node.disks() or node.snapshots() for node in (first, second)))
    assert cluster.names("volume") == []


@pytest.mark.slow
def test_work_waits_for_a_lost_node_until_it_is_told_to_go_on_from_the_copy(cluster):
    first, second = two_nodes(cluster, node_timeout=SHORT_NODE_TIMEOUT)
    cluster.apply(keeper(replicas=0))
    eventually(lambda: (status := cluster.status("volume", "db-0-data"))["copiedAt"] and not status["unsavedSince"])
    cluster.apply(keeper())
    assert found_on(cluster, first) == ["start n1", "stop", "start n1"]

    first.kill()

    eventually(lambda: cluster.status("service", "db")["reason"] == "WaitingForVolume")
    assert "`berth volume recover db-0-data`" in cluster.cli("why", "service", "db").stdout
    assert "(dry run)" in cluster.cli("volume", "recover", "db-0-data", "--dry-run").stdout
    assert not second.disks()

    told = cluster.cli("volume", "recover", "db-0-data").stdout

    assert "goes on from its last copy. It loses what was written after" in told
    assert found_on(cluster, second) == ["start n1", "stop", "start n2"]
    first.start()
    eventually(lambda: not (first.disks() or first.programs()))
