"""A disk that fills is named wherever a user would look, and before anything fails."""

import pytest

from tests.e2e.harness import manifests
from tests.e2e.harness.faults import SmallDisk
from tests.e2e.harness.scraping import scrape
from tests.e2e.harness.waiting import eventually

MIB = 2**20


def why(cluster, kind, name):
    return "\n".join(cluster.client.why(kind, name)["lines"])


def overview(cluster):
    return cluster.api("GET", "/v1/overview").json


@pytest.mark.parametrize(
    "runtime", [pytest.param("gvisor", marks=pytest.mark.gvisor), pytest.param("process", marks=pytest.mark.slow)]
)
def test_an_actor_that_outgrows_the_disk_is_told_of_while_it_can_still_be_saved(cluster, runtime):
    disk = cluster.clean_ups.enter_context(SmallDisk(cluster.folder / "n1", "400m"))
    node = cluster.up(name="n1", node_timeout="15s")
    (a,) = cluster.actors(runtime, "a", spec={"warm": 0})
    a.count()
    a.suspend()
    a.count()
    disk.leave_free(180 * MIB)  # Room for an automatic save and a suspend, but not for the margin too.
    eventually(lambda: [each for each in cluster.status("node", "n1")["disks"] if each["sizeBytes"] < 400 * MIB])
    assert (cluster.status("node", "n1")["reason"], cluster.client.status()["warnings"]) == (None, [])

    # In a sandbox this takes memory, and nothing of the disk.
    ballast = "/dev/shm/ballast" if runtime == "gvisor" else "ballast"
    cluster.client.actors.named("a").exec(["sh", "-c", f"yes | head -c 60000000 > {ballast}"], check=True)
    eventually(lambda: cluster.status("node", "n1")["reason"] == "DiskPressure")

    named = f"The disk at {node.node_folder} is nearly full"
    assert cluster.cli("status").stdout.count(named) == 1
    assert named in why(cluster, "node", "n1")
    assert named in why(cluster, "actor", "a")
    assert [(each["names"], each["reason"]) for each in overview(cluster)["failing"]] == [(["n1"], "DiskPressure")]
    metrics = scrape(node)
    assert metrics("berth_node_disk_pressure", node="n1") == metrics("berth_nodes", state="disk_pressure") == 1
    a.suspend()

    disk.leave_free(400 * MIB)
    eventually(lambda: cluster.status("node", "n1")["reason"] is None)
    assert (cluster.client.status()["warnings"], overview(cluster)["failing"]) == ([], [])
    events = [each["reason"] for each in cluster.client.events(kind="node")]
    assert [each for each in events if "Disk" in each] == ["DiskPressure", "DiskRelieved"]
    assert a.count() == 3


@pytest.mark.slow
def test_an_actor_that_waits_for_one_that_cannot_be_saved_names_the_disk(cluster, runtime):
    disk = cluster.clean_ups.enter_context(SmallDisk(cluster.folder / "n1", "192m"))
    cluster.up(name="n1")
    a, b = cluster.actors(runtime, "a", "b", workers=1)
    a.count()

    with disk.full():
        a.count()
        waiting = cluster.meanwhile(b.count)
        eventually(lambda: b.status["reason"] == "DiskPressure")
        assert 'On node "n1": The disk at' in b.status["message"]
        assert "Free some space" in cluster.cli("why", "actor", "b").stdout
        assert "The disk at" in why(cluster, "actor", "a")

    assert (waiting.result(), a.count()) == (1, 3)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--snapshots", "--database"])
def test_the_servers_own_disks_count_too(cluster, option):
    disk = cluster.clean_ups.enter_context(SmallDisk(folder := cluster.folder / "small", "192m"))
    server = cluster.server(option, folder / "stored")
    cluster.apply(manifests.job("waits", "true"))
    assert cluster.client.status()["warnings"] == []

    disk.leave_free(24 * MIB)
    (warning,) = eventually(lambda: cluster.client.status()["warnings"])

    named = f"The server's disk at {folder}"
    assert warning.startswith(named)
    assert named in why(cluster, "job", "waits")
    assert named in overview(cluster)["warnings"][0]
    assert sorted(each.value for each in scrape(server).samples("berth_disk_pressure")) == [0, 1]
    disk.leave_free(100 * MIB)
    eventually(lambda: not cluster.client.status()["warnings"])
