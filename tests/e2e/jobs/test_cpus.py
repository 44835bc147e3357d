"""Tasks on CPU pools: where they and everything else run, from the first instruction on."""

import pytest

from tests.e2e.harness.cpus import (
    EXCLUSIVE,
    MIXED,
    REPORT,
    SHARED,
    SLEEP,
    Sleeper,
    affinity,
    described,
    divide,
    needs_cpusets,
    needs_two_cpus,
    pid_of,
    times_throttled,
    without_cgroups,
)
from tests.e2e.harness.manifests import document, job, until_exists
from tests.e2e.harness.waiting import eventually
from tests.e2e.services.test_podman import image  # noqa: F401 (a fixture)

pytestmark = [needs_two_cpus, needs_cpusets]

BOTH_PARTS = "exclusive=1 shared=0 pools=exclusive&shared on=0-1\n"


@pytest.fixture
def berth(cluster):
    cluster.up(*described(cluster))
    divide(cluster, exclusive="1", shared="0")
    return cluster


@pytest.fixture(params=["process", pytest.param("podman", marks=pytest.mark.podman)])
def on_the_host(request):
    """The part of a task that chooses a runtime whose processes are the host's own."""
    if request.param == "process":
        return {"runtime": "process"}
    return {"runtime": "podman", "image": request.getfixturevalue("image")}


def in_parts(name, exclusive, shared, **options):
    """A job with one script on its core, and another on the shared pool."""
    scripts = {"exclusive": exclusive, "shared": shared}
    processes = [{"command": ["sh", "-c", script], "pool": pool} for pool, script in scripts.items()]
    return job(name, "", command=[], cpuPools=MIXED, processes=processes, **options)


def test_every_start_finds_its_variables_and_its_cpus_in_place(berth, on_the_host):
    """CPU-Pooler's reports 36, 44 and 68."""
    starts = 50 if on_the_host["runtime"] == "process" else 2
    berth.apply(job("often", REPORT, cpuPools=MIXED, spec={"completions": starts}, **on_the_host))
    status = berth.wait("job", "often", "Succeeded")
    assert (status["succeeded"], status["failures"]) == (starts, 0)
    assert [berth.logs("job", "often", index=index) for index in range(starts)] == [BOTH_PARTS] * starts


@pytest.mark.gvisor
@pytest.mark.slow
def test_a_sandbox_is_told_its_cpus_and_kept_to_them(berth):
    for name, asks, told, cpus in (
        ("mixed", MIXED, "exclusive=1 shared=0 pools=exclusive&shared", {0, 1}),
        ("exclusive", EXCLUSIVE, "exclusive=1 shared= pools=exclusive", {1}),
        ("shared", SHARED, "exclusive= shared=0 pools=shared", {0}),
        ("plain", None, "exclusive= shared= pools=", {0}),
    ):
        task = Sleeper(berth, name, asks, runtime="gvisor")
        assert task.report.startswith(f"{told} on=")
        assert affinity(pid_of(berth, "runsc-sandbox", task.attempt)) == cpus
        task.delete()


@pytest.mark.gvisor
def test_an_actor_is_pinned_at_each_wake_and_holds_no_core_asleep(berth):
    (actor,) = berth.actors("gvisor", "ada", workers=1, cpuPools=EXCLUSIVE)
    for count in (1, 2):
        assert actor.count() == count
        assert affinity(pid_of(berth, "runsc-sandbox", actor.attempt)) == {1}
        actor.suspend()
        berth.apply(job(f"between-{count}", "true", cpuPools=EXCLUSIVE))
        berth.wait("job", f"between-{count}", "Succeeded")


@pytest.mark.slow
def test_members_get_cores_of_their_own_and_a_node_of_such_cores_takes_nothing_else(cluster):
    """CPU-Pooler's report 29, with one core each."""
    cluster.up(*described(cluster))
    divide(cluster, exclusive="0-1")
    cluster.apply(job("pair", f"{REPORT}; {SLEEP}", count=2, cpuPools=EXCLUSIVE), job("plain", "true"))
    instances = cluster.wait("job", "pair", "Running")["instances"]
    reports = [eventually(lambda index=index: cluster.logs("job", "pair", index=index)) for index in range(2)]
    assert sorted(reports) == [f"exclusive={cpu} shared= pools=exclusive on={cpu}\n" for cpu in "01"]
    assert sorted(instance["exclusiveCpus"] for instance in instances) == ["0", "1"]

    cluster.delete("job", "pair")
    assert cluster.status("job", "plain")["state"] == "Pending"


@pytest.mark.slow
def test_nothing_but_its_holder_runs_on_an_exclusive_core(berth, on_the_host):
    """CPU-Pooler's reports 20 and 21."""
    berth.apply(job("pinned", "exec sleep 601", cpuPools=EXCLUSIVE, **on_the_host))
    berth.apply(job("shared", "exec sleep 602", cpuPools=SHARED, **on_the_host))
    berth.apply(job("plain", "exec sleep 603", **on_the_host))
    pinned, *_ = [pid_of(berth, f"sleep {number}") for number in (601, 602, 603)]

    others = berth.node.processes() | {berth.node.process.pid: "berth up"}
    # A container's init is within it, and so within its cpuset.
    others = {pid: command for pid, command in others.items() if pid != pinned and "podman-init" not in command}
    assert affinity(pinned) == {1}
    assert any("conmon" in command for command in others.values()) == (on_the_host["runtime"] == "podman")
    assert {pid: command for pid, command in others.items() if affinity(pid) - {0}} == {}


@pytest.mark.slow
def test_only_the_shared_part_of_a_mixed_task_is_throttled(berth, on_the_host):
    """CPU-Pooler's report 25."""
    spin = "while :; do :; done"
    berth.apply(in_parts("spinner", f": fast; {spin}", f": slow; {spin}", **on_the_host))
    fast, slow = pid_of(berth, "sh -c : fast"), pid_of(berth, "sh -c : slow")
    eventually(lambda: times_throttled(slow) >= 3)
    assert (affinity(fast), affinity(slow), times_throttled(fast)) == ({1}, {0}, 0)


@pytest.mark.slow
def test_one_process_has_a_quota_only_if_it_has_no_core(berth):
    spin = "while :; do :; done"
    berth.apply(job("mixed", f": mixed; {spin}", cpuPools=MIXED), job("shared", f": shared; {spin}", cpuPools=SHARED))
    mixed, shared = pid_of(berth, "sh -c : mixed"), pid_of(berth, "sh -c : shared")
    eventually(lambda: times_throttled(shared) >= 3)
    assert times_throttled(mixed) == 0


def test_the_failure_of_any_process_ends_the_whole_task(berth, tmp_path):
    for failing in ("first", "last"):
        scripts = [f"{until_exists(tmp_path / failing)}; exit 7", SLEEP]
        berth.apply(in_parts(failing, *(scripts if failing == "first" else reversed(scripts))))
        survivor = pid_of(berth, "sleep 600")
        (tmp_path / failing).touch()
        assert berth.wait("job", failing, "Failed")["exitCode"] == 7
        eventually(lambda survivor=survivor: survivor not in berth.node.processes())


def test_a_command_may_name_its_cpus(berth):
    command = ["echo", "--cores=$(EXCLUSIVE_CPUS)", "--rest=$(SHARED_CPUS)", "$(CPU_POOLS)"]
    berth.apply(job("told", "", command=command, cpuPools=MIXED))
    berth.wait("job", "told", "Succeeded")
    assert berth.logs("job", "told") == "--cores=1 --rest=0 exclusive&shared\n"


@pytest.mark.slow
def test_a_pool_counts_in_quota_and_placement_and_the_user_can_see_who_has_it(cluster):
    cluster.up(*described(cluster))
    divide(cluster, exclusive="0-1")
    cluster.apply(document("Queue", "team", {"quota": [{"resources": {"cpupool/exclusive": {"nominal": 1}}}]}))
    first = Sleeper(cluster, "first", EXCLUSIVE, spec={"queue": "team"}).running()
    second = Sleeper(cluster, "second", EXCLUSIVE, spec={"queue": "team"})
    assert second.status["reason"] == "WaitingForQuota"
    assert "cpupool/exclusive" in cluster.cli("why", "job", "second").stdout

    Sleeper(cluster, "outsider", EXCLUSIVE).running()
    late = Sleeper(cluster, "late", EXCLUSIVE)
    assert late.status["reason"] == "NoCapacity"
    assert "cpupool/exclusive" in cluster.cli("why", "job", "late").stdout
    drawn = cluster.cli("get", "cpus").stdout
    assert [word for word in ("n1", "exclusive", "first", "outsider") if word not in drawn] == []

    freed = first.cpus
    late.delete()
    first.delete()
    assert second.running().cpus == freed


def test_without_cgroups_affinity_stands_in_and_the_status_says_so(cluster):
    cluster.up(*described(cluster), prefix=without_cgroups())
    divide(cluster, exclusive="1", shared="0")
    pinned, plain = Sleeper(cluster, "pinned", EXCLUSIVE).running(), Sleeper(cluster, "plain").running()
    assert pinned.report == "exclusive=1 shared= pools=exclusive on=1"
    assert plain.report == "exclusive= shared= pools= on=0"
    assert (pinned.status["reason"], cluster.status("node", "n1")["cpus"]["enforced"]) == ("NotEnforced", False)
