"""The commands for jobs and queues, against a scripted server."""

import json

import pytest

from berth.model.errors import Conflict
from tests.unit.cli.test_commands import EXAMPLES, item, page, stores_the_job

JOB = "/v1/jobs/hello"
RUN = ("run", "--name", "hello")


def hello(state, reason=None, **status):
    return item("hello", state, reason=reason, **status) | {"spec": {"queue": "team"}}


QUEUED = hello("Pending", "WaitingForQuota", message="It lacks 2 cpu.")
TOLD = "job/hello is queued (WaitingForQuota): It lacks 2 cpu.\n"


def runs(api, first, *later):
    stores_the_job(api)
    api.reply("GET /v1/jobs", page())
    api.reply(f"GET {JOB}", first)
    changes = ({"type": "CHANGED", "revision": 8, "object": each} for each in later)
    api.reply("GET /v1/watch/jobs", [json.dumps(change).encode() + b"\n" for change in changes])
    api.reply(f"GET {JOB}/logs", [b"output\n"])
    api.reply(f"DELETE {JOB}", {})
    api.reply(f"GET {JOB}/wait", {})


def deleted(api):
    return any(request.route == f"DELETE {JOB}" for request in api.requests)


def test_run_says_why_it_waits_and_exits_with_the_code_of_its_job(api, berth):
    runs(api, QUEUED, hello("Running"), hello("Failed", "Exited", exitCode=7))
    assert berth(*RUN, "--", "false") == (7, "output\n", f"{TOLD}job/hello is Running\n")
    assert deleted(api)


def test_run_tells_of_a_failure_that_the_program_cannot(api, berth):
    runs(api, hello("Failed", "TimeLimit", message="It ran for 1s.", exitCode=None))
    code, _, err = berth(*RUN, "true")
    assert (code, err) == (1, 'Job "hello" is Failed (TimeLimit): It ran for 1s.\n')


def test_the_flags_of_run_become_a_job(api, berth, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs(api, hello("Succeeded"))
    flags = "--keep --queue team --priority -3 --gpu 2 --image host --env A=b=c --mount in:/in:ro"
    assert berth(*RUN, *flags.split(), "ls", "-n", "--keep")[0] == 0
    spec = api.requests[0].body["items"][0]["spec"]
    assert (spec["queue"], spec["priority"], spec["recovery"]["maxFailures"]) == ("team", -3, 1)
    task = spec["task"]
    assert (task["command"], task["env"]) == (["ls", "-n", "--keep"], {"A": "b=c"})
    assert task["resources"] == {"nvidia.com/gpu": "2"}
    assert task["mounts"] == [{"host": str(tmp_path / "in"), "path": "/in", "readOnly": True, "shared": False}]
    assert not deleted(api)


def test_run_leaves_alone_a_job_that_has_the_name_already(api, berth):
    api.refuse("POST /v1/apply", Conflict("It exists."))
    assert berth(*RUN, "true") == (1, "", "It exists.\n")
    assert [request.query["createOnly"] for request in api.requests] == ["true"]


def test_run_outlasts_a_broken_connection(api, berth):
    api.reply(f"GET {JOB}/logs", [b"before\n", None])
    runs(api, hello("Running"), hello("Succeeded"))
    code, out, err = berth(*RUN, "true")
    assert (code, out.count("before")) == (0, 1)
    assert "The job goes on" in err


@pytest.mark.parametrize("flag", ["--env=A", "--mount=/srv", "--cpu=lots", "--count=0", "--time-limit=0", "--name="])
def test_a_bad_flag_submits_nothing(api, berth, flag):
    assert (berth("run", flag, "true")[0], api.requests) == (2, [])


def test_apply_reports_a_queued_job_and_succeeds(api, berth):
    stores_the_job(api)
    api.reply(f"GET {JOB}/wait", QUEUED)
    assert berth("apply", "-f", str(EXAMPLES / "job.yaml")) == (0, f"job/hello created\n{TOLD}", "")


@pytest.mark.parametrize(("verb", "stop"), [("hold", "hold"), ("drain", "drain"), ("release", "none")])
def test_each_verb_of_queue_sets_its_stop(api, berth, verb, stop):
    api.reply("POST /v1/queues/team/stop", item("team", "Ready"))
    assert (berth("queue", verb, "team")[0], api.requests[0].query) == (0, {"stop": stop})


def test_a_queue_has_a_line_for_each_flavor_and_resource(api, berth):
    fields = ("flavor", "resource", "used", "nominal", "borrowed")
    usage = [dict(zip(fields, use.split(), strict=True)) for use in ("spot cpu 3 2 1", "spot memory 0 8Gi 0")]
    queues = item("team", "Ready", usage=usage, running=3, waiting=1), item("bare", "Ready", usage=[])
    api.reply("GET /v1/queues", page(*queues))
    assert berth("get", "queues")[1].splitlines() == [
        "NAME   STATE   REASON   PARENT   RUNNING   WAITING   FLAVOR   RESOURCE   USED    BORROWED   AGE",
        "team   Ready   -        -        3         1         spot     cpu        3/2     1          -",
        "                                                     spot     memory     0/8Gi   0",
        "bare   Ready   -        -        -         -         -        -          -       -          -",
    ]


def test_nothing_is_deleted_before_what_uses_it(api, berth):
    order = ["cronjobs", "jobs", "actortemplates", "queues", "flavors", "topologies"]
    for kind in order:
        api.reply(f"DELETE /v1/{kind}/a", {})
    assert berth("delete", "--no-wait", *(f"{kind}/a" for kind in reversed(order)))[0] == 0
    assert [request.route.split("/")[2] for request in api.requests] == order
