"""Queues, gangs and `berth run`, with the examples followed as their comments say."""

import signal

import pytest

from berth.model.errors import Invalid
from tests.e2e.harness.manifests import document, job, until_exists
from tests.e2e.harness.waiting import PATIENCE_S, eventually
from tests.paths import EXAMPLES

RACKS = {"n1": "a", "n2": "a", "n3": "b"}

shared = pytest.mark.shares_berth


def queue(name, parent=None, **cpu):
    return document("Queue", name, {"parent": parent, "quota": [{"resources": {"cpu": cpu}}]})


def table(berth, *arguments):
    header, *lines = (line.split() for line in berth.cli("get", *arguments).stdout.splitlines())
    return {line[0]: dict(zip(header, line, strict=False)) for line in lines}


@pytest.mark.slow
def test_a_gang_that_loses_a_node_holds_up_no_other_job(cluster, tmp_path):
    """Kueue's report 3693."""
    cluster.server()
    _, n2, _ = cluster.agents(
        **{name: ("--capacity", "cpu=1", "--label", f"rack={rack}") for name, rack in RACKS.items()}
    )
    in_one_rack = {"queue": "team", "topology": {"required": "rack"}}
    cluster.apply(
        document("Topology", "hall", {"levels": ["rack", "kubernetes.io/hostname"]}),
        document("Flavor", "racked", {"topology": "hall"}),
        document("Queue", "team", {"quota": [{"flavor": "racked", "resources": {"cpu": {"nominal": 3}}}]}),
        job("gang", until_exists(tmp_path / "go"), count=2, resources={"cpu": "1"}, spec=in_one_rack),
    )
    cluster.wait("job", "gang", "Running")
    assert cluster.places("job", "gang") == ["n1", "n2"]

    cluster.delete("node", "n2")
    n2.retired = True
    assert n2.process.wait(PATIENCE_S) == 1
    on_n3 = in_one_rack | {"nodeSelector": {"rack": "b"}}
    cluster.apply(job("next", "echo $BERTH_NODE", resources={"cpu": "1"}, spec=on_n3))
    cluster.wait("job", "next", "Succeeded")
    assert cluster.logs("job", "next") == "n3\n"
    eventually(lambda: cluster.places("job", "gang") == [])
    assert cluster.status("job", "gang")["state"] == "Pending"

    cluster.agent("n4", "--capacity", "cpu=1", "--label", "rack=a")
    cluster.wait("job", "gang", "Running")
    assert cluster.places("job", "gang") == ["n1", "n4"]
    (tmp_path / "go").touch()
    assert cluster.wait("job", "gang", "Succeeded")["failures"] == 0


@shared
def test_the_members_of_the_gang_example_find_each_other(berth):
    berth.cli("apply", "-f", EXAMPLES / "gang.yaml")
    berth.wait("job", "pi", "Succeeded")
    members = enumerate(["leader 0", "worker 0", "worker 1", "worker 2"])
    assert berth.logs("job", "pi").splitlines() == [f"{who}, rank {n} of 4: pi is 3.14159265" for n, who in members]
    shown = table(berth, "jobs", "-o", "wide")["pi"]
    assert (shown["DONE"], shown["RUNTIME"]) == ("4/4", "process")


@shared
def test_the_queues_example_lends_and_takes_back(berth):
    example = EXAMPLES / "queues.yaml"
    assert "job/sweep-3 is queued (WaitingForQuota)" in berth.cli("apply", "-f", example).stdout
    assert "200m" in berth.cli("why", "job", "sweep-3").stdout
    research = table(berth, "queues")["research"]
    shown = [research[column] for column in ("PARENT", "RUNNING", "WAITING", "USED", "BORROWED")]
    assert shown == ["company", "2", "1", "400m/200m", "200m"]

    urgent = berth.cli("run", "--name", "urgent", "--queue", "production", "--cpu", "200m", "--", "echo", "urgent")
    assert urgent.stdout == "urgent\n"
    assert [berth.status("job", f"sweep-{n}")["evictions"] for n in (1, 2, 3)] == [0, 1, 0]
    assert "urgent" in berth.wait("job", "sweep-2", "Running")["lastEviction"]

    berth.cli("delete", "-f", example)
    assert (berth.names("job"), berth.names("queue")) == ([], [])


@shared
def test_the_cron_example_knows_its_next_turn(berth):
    berth.cli("apply", "-f", EXAMPLES / "cron.yaml")
    assert " in " in berth.cli("get", "cronjobs").stdout
    berth.cli("delete", "-f", EXAMPLES / "cron.yaml")
    eventually(lambda: berth.names("job") == [])


@shared
def test_run_prints_the_output_and_exits_with_the_code(berth, tmp_path):
    script = "echo $WORD | tee -a out/result; exit 7"
    done = berth.cli("run", "--env", "WORD=once", "--mount", f"{tmp_path}:out", "--", "sh", "-c", script, code=7)
    assert (done.stdout, (tmp_path / "result").read_text(), berth.names("job")) == ("once\n", "once\n", [])


@shared
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_takes_its_job_with_it(berth, number):
    run = berth.follow("run", "--", "sh", "-c", "echo begun; exec sleep 600")
    assert run.stdout.readline() == "begun\n"
    run.send_signal(number)
    assert (run.wait(PATIENCE_S), berth.names("job")) == (130, [])


@shared
def test_a_suspended_job_leaves_its_quota_to_the_next(berth):
    first, second = (job(name, "exec sleep 600", resources={"cpu": "100m"}, spec={"queue": "team"}) for name in "ab")
    berth.apply(queue("team", nominal="100m"), first)
    berth.wait("job", "a", "Running")
    berth.apply(second)

    assert berth.cli("job", "suspend", "a").stdout == "job/a is Suspended\n"
    berth.wait("job", "b", "Running")
    assert "job/a is queued (WaitingForQuota)" in berth.cli("job", "resume", "a").stdout
    berth.delete("job", "b")
    assert berth.wait("job", "a", "Running")["failures"] == 0

    berth.cli("queue", "drain", "team")
    eventually(lambda: berth.status("job", "a")["reason"] == "QueueStopped" and not berth.places("job", "a"))
    berth.cli("queue", "release", "team")
    berth.wait("job", "a", "Running")


@shared
@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ([queue("a", nominal=-1)], "is negative"),
        ([queue("a", "all", nominal=1, lendingLimit=2)], "cannot lend more"),
        ([queue("a", "all", lendingLimit=2)], "lend"),
        ([queue("a", "b"), queue("b", "a")], "parent"),
    ],
)
def test_a_quota_that_cannot_be_right_is_refused_whole(berth, wrong, cause):
    with pytest.raises(Invalid, match=cause):
        berth.apply(queue("sound", nominal=1), *wrong)
    assert berth.names("queue") == []
