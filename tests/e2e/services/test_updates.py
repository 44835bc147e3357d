"""Changing a service: what `apply` shows, who answers meanwhile, and the way back."""

import json

import pytest

from tests.e2e.harness.puppets import Puppet, apply_file, diary
from tests.e2e.harness.waiting import eventually

pytestmark = pytest.mark.shares_berth


def until_deleted(watch):
    """The statuses that `get -w -o json` prints, up to the deletion."""
    for item in map(json.loads, watch.stdout):
        if item.get("deleted"):
            return
        yield item["status"]
    raise AssertionError("the watch ended before the deletion")


def test_an_old_instance_that_exits_slowly_and_badly_is_removed_for_good_and_fails_nothing(berth):
    web = Puppet(berth, task={"stopGrace": "60s"}).start()
    (old,) = web.attempts
    watch = berth.follow("get", "service", "web", "-w", "-o", "json")
    watched = until_deleted(watch)
    assert next(watched)["state"] == "Running"

    with web.flagged("lingering", old):
        applying = berth.meanwhile(apply_file, berth, web.document("v2"))
        eventually(lambda: "web stops" in diary(berth))
        assert [(each["attempt"], each["state"]) for each in web.status["instances"]] == [(old, "Stopping")]
        assert not applying.done()
    applied = applying.result()

    (new,) = web.attempts
    assert applied.stdout.splitlines() == [
        "service/web configured",
        f"service/web: replica 0 (attempt {old}, generation 1) removed",
        f"service/web: replica 0 (attempt {new}, generation 2) is Running on n1",
        "service/web is Running",
    ]
    assert diary(berth) == ["web starts", "web stops", "web exits", "web starts"]
    assert (web.get()["version"], web.status["restarts"], web.status["exitCode"]) == ("v2", 0, None)
    assert old not in berth.cli("get", "services", "-o", "yaml").stdout
    assert [(past["attempt"], past["reason"]) for past in web.history] == [(old, "Stopped")]

    berth.delete("service", "web")
    statuses, events = list(watched), web.events
    live = [{each["attempt"] for each in status["instances"]} for status in statuses]
    assert {new} in live
    assert not any(old in each for each in live[[old in each for each in live].index(False) :])
    about = [event["attempt"] for event in events]
    assert old not in about[about.index(new) :]
    told = applied.stderr + json.dumps([statuses, events])
    assert [word for word in ("Failed", "Exited") if word in told] == []


def test_a_rolling_update_and_scaling_fail_no_request(berth):
    web = Puppet(berth, replicas=2, update="rolling").start()

    with web.under_requests() as answers:
        with web.flagged("holding"):
            held = berth.meanwhile(web.get, "/held")
            eventually(lambda: "web holds a request" in diary(berth))
            web.apply("v2")
            eventually(lambda: web.status["updated"])
        assert berth.cli("rollout", "status", "web").stdout.endswith("service/web is Running\n")
        assert (held.result(), web.answering("version")) == ("v1", {"v2"})

        kept = web.attempts
        berth.cli("scale", "service", "web", "--replicas", 3)
        assert (web.attempts[:2], web.status["ready"]) == (kept, 3)
        eventually(lambda: {each["attempt"] for each in answers} >= set(web.attempts))
        berth.cli("scale", "web", "--replicas", 1)
        assert (web.attempts, web.answering()) == (kept[:1], {kept[0]})

        assert "rolled back" in berth.cli("rollout", "undo", "web").stdout
        assert (web.answering("version"), web.status["replicas"], web.status["restarts"]) == ({"v1"}, 1, 0)


@pytest.mark.slow
def test_a_version_that_never_becomes_ready_takes_no_traffic_and_is_undone(berth):
    web = Puppet(berth, replicas=2, update="rolling").start()
    good = web.attempts

    with web.flagged("unready", "v2"), web.under_requests() as answers:
        web.apply("v2", recovery={"startTimeout": "1s", "maxFailures": 1})
        assert "keeps serving" in berth.cli("rollout", "status", "service/web", code=1).stderr
        assert (web.condition, web.status["ready"], web.status["updated"]) == (("Failed", "StartFailed"), 2, 0)
        rows = [line.split()[:3] for line in berth.cli("rollout", "history", "web").stdout.splitlines()]
        assert rows == [["GENERATION", "CURRENT", "PROVEN"], ["1", "-", "yes"], ["2", "yes", "no"]]

        berth.cli("rollout", "undo", "web")

    assert {each["attempt"] for each in answers} == set(good)
    assert (web.condition, web.attempts) == (("Running", None), good)
    assert "no generation 9" in berth.cli("rollout", "undo", "web", "--to-generation", 9, code=1).stderr


def test_a_dry_run_shows_the_difference_and_like_an_identical_apply_changes_nothing(berth):
    web = Puppet(berth).start()

    def everything():
        item = berth.client.get("service", "web")
        return item["metadata"], item["spec"], item["status"]["instances"], web.events, berth.names("service")

    before = everything()

    rehearsal = apply_file(berth, web.document("v2", replicas=2), Puppet(berth, "new").document(), flags=["--dry-run"])
    assert rehearsal.stdout.splitlines()[:4] == [
        "service/web configured (dry run)",
        '  ~ spec.task.env.VERSION: "v1" -> "v2"',
        "  ~ spec.replicas: 1 -> 2",
        "service/new created (dry run)",
    ]
    assert apply_file(berth, web.document()).stdout == "service/web unchanged\nservice/web is Running\n"
    exported = berth.cli("get", "services", "-o", "yaml").stdout
    assert "unchanged" in berth.cli("apply", "-f", "-", stdin=exported).stdout

    assert (everything(), diary(berth)) == (before, ["web starts"])
