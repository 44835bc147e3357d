"""Jobs, from their start to their logs."""

import json

import pytest

from tests.e2e.harness.cases import slow_on_gvisor
from tests.e2e.harness.manifests import job, until_exists
from tests.e2e.harness.waiting import eventually

pytestmark = pytest.mark.shares_berth


def test_each_member_runs_once_and_knows_its_place(berth, runtime):
    berth.apply(job("trio", "echo $BERTH_INDEX of $BERTH_COUNT", count=3, runtime=runtime))
    status = berth.wait("job", "trio", "Succeeded")
    assert (status["succeeded"], status["exitCode"], status["instances"]) == (3, 0, [])
    assert [berth.logs("job", "trio", index=index) for index in range(3)] == ["0 of 3\n", "1 of 3\n", "2 of 3\n"]


@pytest.mark.slow
def test_members_start_together_or_not_at_all(cluster, tmp_path):
    cluster.up("--capacity", "cpu=3")
    cluster.apply(job("first", until_exists(tmp_path / "go"), resources={"cpu": "1"}))
    cluster.wait("job", "first", "Running")

    cluster.apply(job("gang", "true", count=3, resources={"cpu": "1"}))
    status = cluster.status("job", "gang")
    assert (status["state"], status["reason"], status["instances"]) == ("Pending", "NoCapacity", [])
    assert "room for 2" in cluster.cli("why", "job", "gang").stdout

    (tmp_path / "go").touch()
    assert cluster.wait("job", "gang", "Succeeded")["succeeded"] == 3


def test_a_member_that_fails_is_tried_again(berth, tmp_path):
    mark = tmp_path / "tried"
    berth.apply(
        job("shaky", f"[ -e '{mark}' ] && echo better || {{ touch '{mark}'; echo oops; exit 1; }}", max_failures=2)
    )
    berth.wait("job", "shaky", "Succeeded")

    assert [past["exitCode"] for past in berth.client.describe("job", "shaky")["history"]] == [1, 0]
    assert berth.cli("logs", "job", "shaky").stdout == "better\n"
    assert berth.cli("logs", "job", "shaky", "--previous").stdout == "oops\n"


@slow_on_gvisor
def test_a_job_that_keeps_failing_is_failed_with_its_last_output(berth, runtime):
    berth.apply(job("doomed", "echo out of cheese >&2; exit 3", max_failures=2, runtime=runtime))

    assert "out of cheese" in berth.cli("wait", "job", "doomed", "--for", "Succeeded", code=1).stderr
    status = berth.status("job", "doomed")
    assert (status["state"], status["reason"], status["exitCode"], status["failures"]) == ("Failed", "Exited", 3, 2)


@slow_on_gvisor
def test_a_program_that_does_not_exist_fails_its_job_by_name(berth, runtime):
    missing = job("typo", "", runtime=runtime, command=["no-such-program"])
    assert "no-such-program" in berth.cli("apply", "-f", "-", stdin=json.dumps(missing), code=1).stderr


def test_a_log_is_followed_until_the_job_ends(berth, tmp_path):
    berth.apply(job("talker", f"echo one; {until_exists(tmp_path / 'go')}; echo two; echo three"))
    follower = berth.follow("logs", "-f", "job", "talker")
    assert follower.stdout.readline() == "one\n"

    (tmp_path / "go").touch()

    assert (follower.stdout.read(), follower.wait()) == ("two\nthree\n", 0)
    assert berth.cli("logs", "job", "talker", "--tail", 2).stdout == "two\nthree\n"


def test_deleting_a_job_ends_all_of_it_though_it_ignores_sigterm(berth, runtime):
    berth.apply(job("stubborn", "trap '' TERM; sleep 600 & echo begun; wait", runtime=runtime))
    eventually(lambda: berth.logs("job", "stubborn"))

    berth.cli("delete", "job", "stubborn")

    assert (berth.names("job"), berth.node.leftovers()) == ([], [])
