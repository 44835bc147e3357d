"""CPU pools under running tasks: changed, refused, tampered with, and found again after a restart."""

import pytest

from berth.model.errors import Invalid
from tests.e2e.harness.cpus import (
    EXCLUSIVE,
    SHARED,
    SIBLINGS,
    Sleeper,
    affinity,
    cgroup_of,
    cores,
    described,
    divide,
    needs_cpusets,
    needs_two_cpus,
    pools,
)
from tests.e2e.harness.manifests import job
from tests.e2e.harness.waiting import eventually

pytestmark = [needs_two_cpus, needs_cpusets]


@pytest.fixture
def berth(cluster):
    cluster.up(*described(cluster))
    return cluster


def refusal(cluster, manifest):
    with pytest.raises(Invalid) as caught:
        cluster.apply(manifest)
    return str(caught.value)


def test_running_tasks_follow_their_pools_until_there_are_none(berth):
    plain = Sleeper(berth, "plain").running()
    unconfined = plain.cpus

    divide(berth, default="0", shared="1")
    shared = Sleeper(berth, "shared", SHARED).running()
    assert (plain.cpus, shared.cpus, affinity(berth.node.process.pid)) == ({0}, {1}, {0})

    divide(berth, default="1", shared="0")
    assert (plain.cpus, shared.cpus, affinity(berth.node.process.pid)) == ({1}, {0}, {1})

    divide(berth, exclusive="1", shared="0")
    assert (plain.cpus, shared.cpus, affinity(berth.node.process.pid)) == ({0}, {0}, {0})

    berth.delete("cpupools", "cores")
    eventually(lambda: plain.cpus == affinity(berth.node.process.pid) == unconfined)
    assert [(each.status["state"], each.status["failures"]) for each in (plain, shared)] == [("Running", 0)] * 2


@pytest.mark.parametrize("change", ["given to another pool", "deleted"])
@pytest.mark.slow
def test_a_held_core_stays_with_its_holder_until_it_is_released(berth, change):
    divide(berth, exclusive="1", shared="0")
    holder, plain = Sleeper(berth, "holder", EXCLUSIVE).running(), Sleeper(berth, "plain").running()

    if change == "deleted":
        berth.client.delete("cpupools", "cores")
        eventually(lambda: berth.status("node", "n1")["cpus"].get("source") is None)
    else:
        berth.apply(pools(shared="0-1"))
        eventually(lambda: berth.status("cpupools", "cores")["reason"] == "CoresHeld")
    newcomer = Sleeper(berth, "newcomer").running()
    assert (holder.cpus, plain.cpus, newcomer.cpus) == ({1}, {0}, {0})

    holder.delete()
    eventually(lambda: plain.cpus >= {0, 1} and newcomer.cpus >= {0, 1})
    if change != "deleted":
        eventually(lambda: berth.status("cpupools", "cores").get("reason") != "CoresHeld")


def test_bad_pools_are_refused_whole_and_the_last_good_ones_stay(berth):
    """With CPU-Pooler's report 10."""
    divide(berth, exclusive="1", shared="0")
    misspelt = pools(exclusive="0", shared="1")
    misspelt["spec"]["pools"]["exclusive"]["policy"] = "hyperThreaded"
    for manifest, names in (
        (pools(exclusive="0-1", shared="1"), ("exclusive", "shared", "1")),
        (pools(exclusive="1,7", shared="0"), ("n1", "7")),
        (pools(shared="0", shared_too="1"), ("shared", "shared-too")),
        (misspelt, ("hyperThreaded",)),
        (job("half", "true", cpuPools={"exclusive": "500m"}), ("exclusive", "500m")),
    ):
        error = refusal(berth, manifest)
        assert all(name in error for name in names), error
        assert cores(berth) == {"0": ("shared", None), "1": ("exclusive", None)}
    assert Sleeper(berth, "pinned", EXCLUSIVE).running().cpus == {1}

    berth.delete("job", "pinned")
    divide(berth, exclusive="0", shared="1")
    node = berth.status("node", "n1")
    assert node["cpus"]["types"] == {"exclusive": "exclusive", "shared": "shared"}
    assert {name for name in node["capacity"] if "/" in name} == {"cpupool/exclusive", "cpupool/shared"}


@pytest.mark.slow
def test_the_threads_of_one_core_cannot_be_in_two_pools(cluster):
    cluster.up(*described(cluster, SIBLINGS))
    divide(cluster, shared="0-1")
    error = refusal(cluster, pools(exclusive="1", shared="0"))
    assert all(name in error for name in ("exclusive", "shared", "0", "1")), error
    assert cores(cluster) == {"0-1": ("shared", None)}


@pytest.mark.parametrize("drift", ["rewritten", "moved"])
@pytest.mark.slow
def test_drift_is_mended_and_reported(berth, drift):
    divide(berth, exclusive="1", shared="0")
    pinned, plain = Sleeper(berth, "pinned", EXCLUSIVE).running(), Sleeper(berth, "plain").running()
    own, other = cgroup_of(pinned.pid, "cpuset"), cgroup_of(plain.pid, "cpuset")
    assert all(berth.node.installation in str(cpuset) for cpuset in (own, other))

    if drift == "rewritten":
        (own / "cpuset.cpus").write_text("0")
    elif (other / "tasks").exists():
        (other / "cgroup.procs").write_text(str(pinned.pid))
    else:
        pytest.skip("under cgroup v2 a process that leaves its cpuset leaves its task")

    eventually(lambda: "CpuDrift" in pinned.events and pinned.cpus == {1})
    assert (cgroup_of(pinned.pid, "cpuset"), pinned.status["failures"]) == (own, 0)
    assert "CpuDrift" not in plain.events


@pytest.mark.slow
def test_holders_keep_their_cores_through_a_restart_of_the_agent(cluster):
    """CPU-Pooler's report 58."""
    cluster.server()
    node = cluster.agent("n1", *described(cluster))
    divide(cluster, exclusive="0-1")
    first = Sleeper(cluster, "first", EXCLUSIVE).running()
    attempt, held = first.attempt, first.cpus

    node.kill()
    node.start()
    second = Sleeper(cluster, "second", EXCLUSIVE).running()
    third = Sleeper(cluster, "third", EXCLUSIVE)
    assert (first.attempt, first.cpus, second.cpus) == (attempt, held, {0, 1} - held)
    assert third.status["reason"] == "NoCapacity"

    first.delete()
    assert third.running().cpus == held


@pytest.mark.parametrize("records", ["cpus.json", "journal/*.json"])
@pytest.mark.slow
def test_nothing_runs_unpinned_after_damage_to_the_agents_records(cluster, records):
    """CPU-Pooler's report 64."""
    cluster.server()
    node = cluster.agent("n1", *described(cluster))
    divide(cluster, exclusive="1", shared="0")
    Sleeper(cluster, "holder", EXCLUSIVE, max_failures=3).running()
    cluster.apply(job("plain", "exec sleep 601", max_failures=3))
    cluster.wait("job", "plain", "Running")

    node.kill()
    paths = list(node.node_folder.glob(records))
    assert paths
    for path in paths:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    node.start()

    def sleepers():
        """Each is where it belongs whenever it is seen, be it the old process or a new one."""
        found = [(line.strip(), affinity(pid)) for pid, line in node.processes().items() if line.startswith("sleep")]
        assert all(cpus <= ({1} if line == "sleep 600" else {0}) for line, cpus in found), found
        return sorted(line for line, _ in found)

    cluster.apply(job("newcomer", "exec sleep 602"))
    eventually(lambda: sleepers() == ["sleep 600", "sleep 601", "sleep 602"])
    assert Sleeper(cluster, "rival", EXCLUSIVE).status["reason"] == "NoCapacity"
    assert affinity(node.process.pid) == {0}
