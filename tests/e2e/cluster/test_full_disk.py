"""The whole data folder, database and all, on a disk that fills up."""

import pytest

from berth.model.errors import Unavailable
from berth.store.database import WAL_RESERVE_BYTES
from tests.e2e.harness import manifests
from tests.e2e.harness.cases import slow_on_gvisor
from tests.e2e.harness.faults import SmallDisk
from tests.e2e.harness.waiting import eventually


@pytest.fixture
def disk(cluster):
    disk = cluster.clean_ups.enter_context(SmallDisk(cluster.folder / "n1", "192m"))
    cluster.up(name="n1")
    return disk


@slow_on_gvisor
def test_a_full_disk_fails_the_suspend_and_the_actor_runs_on(cluster, disk, runtime):
    (a,) = cluster.actors(runtime, "a")
    a.count(2)
    saved = a.suspend()
    a.count()

    with disk.full():
        assert "the actor runs on" in cluster.cli("actor", "suspend", "a", code=1).stderr
        status = a.status
        assert (status["state"], status["reason"], status["snapshot"]["id"]) == ("Running", "SuspendFailed", saved)
        assert a.count() == 4

    a.suspend()
    assert a.count() == 5
    assert (a.status["reason"], a.status["rollbacks"]) == (None, 0)


@pytest.mark.slow
def test_a_wake_on_a_full_disk_waits_for_room(cluster, disk, runtime):
    (a,) = cluster.actors(runtime, "a")
    a.count(2)
    a.suspend()

    with disk.full():
        waiting = cluster.meanwhile(a.count)
        eventually(lambda: waiting.done() or "HostError" in a.events)

    assert waiting.result() == 3


def test_a_commit_that_fails_changes_nothing_and_the_server_carries_on(cluster, disk):
    (a,) = cluster.actors("process", "a")
    a.count()
    ballast = {"ballast": "x" * 1_000_000}
    too_much = [manifests.job(f"j{n}", "true", files=ballast) for n in range((WAL_RESERVE_BYTES >> 20) + 2)]

    with disk.full():
        with pytest.raises(Unavailable, match="disk is full"):
            cluster.apply(*too_much)
        assert a.ask()["inMemory"] == 2
        eventually(lambda: cluster.api("GET", "/v1/status").json.get("ready"))
        assert cluster.names("job") == []

    cluster.apply(*too_much[:2])
    cluster.wait("job", "j1", "Succeeded")
    assert a.ask()["inMemory"] == 3


@pytest.mark.gvisor
@pytest.mark.slow
def test_a_shutdown_on_a_full_disk_leaves_the_actor_alive_for_the_next_start(cluster, disk):
    (a,) = cluster.actors("gvisor", "a")
    a.count(2)

    with disk.full():
        assert cluster.node.interrupt() == 1
    assert "could not be suspended" in cluster.node.output
    cluster.node.start()

    assert a.count() == 3


@pytest.mark.parametrize("end", ["kill", "terminate"])
@pytest.mark.slow
def test_berth_starts_on_a_full_disk_so_that_room_can_be_made(cluster, disk, end):
    kept, spare = cluster.actors("process", "kept", "spare")
    kept.count()
    spare.count()
    snapshot = spare.suspend()
    getattr(cluster.node, end)()

    with disk.full():
        cluster.node.start()
        assert kept.ask()["inMemory"] == 2
        spare.delete()
        eventually(lambda: snapshot not in cluster.node.snapshots())


@pytest.mark.parametrize("end", ["kill", "terminate"])
@pytest.mark.slow
def test_a_server_on_postgresql_starts_and_leads_on_a_full_disk(database, cluster, tmp_path, end):
    disk = cluster.clean_ups.enter_context(SmallDisk(cluster.folder / "s1", "32m"))
    server = cluster.server("--database", database.new_database(), "--snapshots", tmp_path / "snapshots", name="s1")
    getattr(server, end)()

    with disk.full():
        server.start()
        eventually(lambda: cluster.client.apply([manifests.pool("new", 1)]), despite=Unavailable)
        assert cluster.client.get("workerpool", "new")["spec"]["workers"] == 1
