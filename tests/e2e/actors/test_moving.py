"""Actors on several nodes: reached from any, woken where there is room, and safe when a node goes."""

import pytest

from berth.model.errors import Conflict, TimedOut
from tests.e2e.harness.actors import talk_over_websocket
from tests.e2e.harness.cluster import SHORT_NODE_TIMEOUT
from tests.e2e.harness.faults import SmallDisk
from tests.e2e.harness.waiting import eventually


def saved_at_five_and_now_at_seven(cluster, runtime):
    """An actor, its node, and the other node."""
    nodes = cluster.agents(n1=(), n2=())
    (a,) = cluster.actors(runtime, "a")
    a.count(5)
    a.save()
    assert a.count(2) == 7
    return a, a.node, next(node for node in nodes if node is not a.node)


@pytest.mark.gvisor
@pytest.mark.slow
def test_an_actor_wakes_where_its_snapshot_is_and_elsewhere_when_that_node_is_full(cluster):
    nodes = [cluster.up("--capacity", "cpu=1"), cluster.agent("n2", "--capacity", "cpu=1")]
    (a,) = cluster.actors("gvisor", "a", resources={"cpu": "1"})
    assert [a.via(node).count() for node in nodes] == [1, 2]

    for count in (3, 5):  # There and back: one of the two nodes keeps its snapshots in the server's own folder.
        home, other = a.node, next(node for node in nodes if node is not a.node)
        a.save()
        assert (a.via(other).count(), a.node) == (count, home)
        snapshot = a.save()
        cluster.service("hog", node=home.name, task={"resources": {"cpu": "1"}})

        assert talk_over_websocket(home.router_url, a.host, "one", "två") == ["one", "två"]

        assert (a.via(home).ask()["inMemory"], a.node) == (count + 1, other)
        assert snapshot in other.snapshots()
        cluster.delete("service", "hog")

    a.delete()
    cluster.delete("template", "counter")
    eventually(lambda: not any(node.snapshots() for node in nodes))


@pytest.mark.gvisor
@pytest.mark.slow
def test_an_actor_whose_node_dies_goes_on_elsewhere_from_its_last_save_and_says_so(cluster):
    cluster.server(node_timeout=SHORT_NODE_TIMEOUT)
    a, home, other = saved_at_five_and_now_at_seven(cluster, "gvisor")
    a.via(other).request("GET", "/")  # So that the other router has a route which is about to be stale.
    a.until_saved()

    home.lose_power()

    assert a.via(other).ask()["inMemory"] == 8
    assert (a.node, a.status["rollbacks"], "RolledBack" in a.events) == (other, 1, True)
    assert cluster.status("node", home.name)["state"] == "Unknown"
    home.start()
    assert a.via(home).count() == 9


@pytest.mark.gvisor
@pytest.mark.slow
def test_a_drain_moves_everything_and_loses_nothing(cluster):
    cluster.server()
    a, home, other = saved_at_five_and_now_at_seven(cluster, "gvisor")
    cluster.cli("node", "cordon", other.name)
    web = cluster.service("web", replicas=2)
    assert (web.places, cluster.status("node", other.name)["reason"]) == ([home.name] * 2, "Cordoned")
    cluster.cli("node", "uncordon", other.name)

    cluster.cli("node", "drain", home.name)

    assert (a.state, cluster.status("node", home.name)["onlyCopies"]) == ("Suspended", 0)
    cluster.cli("delete", "node", home.name)
    home.retired = True
    assert home.process.wait() == 1
    assert (a.via(other).ask()["inMemory"], a.status["rollbacks"]) == (8, 0)
    web.wait("Running")
    assert web.places == [other.name] * 2


@pytest.mark.slow
def test_a_node_with_an_only_copy_is_deleted_only_by_force_and_then_removes_its_tasks(cluster):
    disk = cluster.clean_ups.enter_context(SmallDisk(cluster.folder / "copies", "96m"))
    cluster.server("--snapshots", cluster.folder / "copies")
    a, home, other = saved_at_five_and_now_at_seven(cluster, "process")
    assert "only copy" in cluster.cli("delete", "node", home.name, code=1).stderr
    a.until_saved()
    assert a.via(home).count() == 8

    with disk.full():
        with pytest.raises(TimedOut, match="still draining"):
            cluster.client.drain(home.name, timeout_s=1)
        assert not a.wait("Suspended")["snapshot"]["stored"]
        with pytest.raises(Conflict, match="only copy"):
            cluster.client.delete("node", home.name)
        cluster.client.uncordon(home.name)
        replica = cluster.service("web", node=home.name).who(other.router)
        assert replica.pid in home.processes()

        cluster.cli("delete", "node", home.name, "--force")

    home.retired = True
    assert (home.process.wait(), home.leftovers()) == (1, [])
    assert "was deleted" in home.output
    assert (a.via(other).count(), a.status["rollbacks"]) == (8, 1)
    assert cluster.names("node") == [other.name]
