"""Actors in good health: waking, sleeping, sharing workers, and outliving their templates."""

import resource
import socket
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from berth.kinds.actor.wakes import MAX_WAITING_ACTORS
from berth.router.limits import Limits
from tests.e2e.harness import manifests
from tests.e2e.harness.actors import Actor
from tests.e2e.harness.cases import on_gvisor, slow_on_gvisor
from tests.e2e.harness.machine import is_stopped
from tests.e2e.harness.waiting import eventually

pytestmark = pytest.mark.shares_berth


def test_a_request_wakes_an_actor_which_keeps_its_own_count(berth, runtime):
    a, b = berth.actors(runtime, "a", "b")
    assert (a.state, berth.workers()) == ("Suspended", [None] * 4)

    assert (a.count(3), b.count()) == (3, 1)
    a.suspend()
    assert berth.workers() == [None, "b", None, None]

    answer = a.ask()
    assert answer["onFile"] == 4
    assert answer["inMemory"] == (4 if runtime == "gvisor" else 1)


@slow_on_gvisor
def test_requests_that_arrive_together_share_one_wake(berth, runtime):
    (a,) = berth.actors(runtime, "a")
    requests = [berth.meanwhile(a.count) for _ in range(12)]
    assert sorted(request.result() for request in requests) == list(range(1, 13))
    a.wait("Running")
    assert a.events.count("Started") == 1


def test_an_idle_actor_is_frozen_and_a_request_thaws_it(berth, runtime):
    (a,) = berth.actors(runtime, "a", idle={"freezeAfter": "200ms", "suspendAfter": "never"})
    a.count()
    attempt = a.attempt

    a.wait("Frozen")
    eventually(lambda: all(map(is_stopped, berth.node.processes(attempt))))
    assert berth.node.processes(attempt)
    assert "a" in berth.workers()

    assert a.ask()["inMemory"] == 2
    assert a.attempt == attempt


@slow_on_gvisor
def test_an_actor_that_stays_idle_is_suspended(berth, runtime):
    (a,) = berth.actors(runtime, "a", workers=1, idle={"freezeAfter": "100ms", "suspendAfter": "500ms"})
    a.count(2)
    eventually(lambda: a.state == "Suspended" and a.status["snapshot"])
    assert berth.workers() == [None]
    assert a.count() == 3


@slow_on_gvisor
def test_the_least_recently_used_actor_makes_room(berth, runtime):
    a, b, c = berth.actors(runtime, "a", "b", "c", workers=2)
    for actor in (a, b, a, c):
        actor.count()
    assert b.state == "Suspended"
    assert sorted(berth.workers()) == ["a", "c"]


def test_a_busy_actor_is_not_evicted(berth):
    a, b = berth.actors("process", "a", "b", workers=1)
    with a.listening():
        waiting = berth.meanwhile(b.count)
        eventually(lambda: b.status["reason"] == "NoCapacity")
        assert "no free worker" in berth.cli("why", "actor", "b").stdout
        assert a.count(3) == 3
        assert a.events.count("Started") == 1
    assert waiting.result() == 1


@pytest.mark.parametrize(("runtime", "rounds"), [("process", 100), on_gvisor(15)])
@pytest.mark.slow
def test_three_actors_share_two_workers_round_after_round(berth, runtime, rounds):
    actors = berth.actors(runtime, "a", "b", "c", workers=2)
    for round_number in range(1, rounds + 1):
        requests = [berth.meanwhile(actor.count) for actor in actors]
        assert [request.result() for request in requests] == [round_number] * 3
    events = Counter(reason for actor in actors for reason in actor.events)
    assert events.keys() == {"Created", "Started", "Suspended"}
    assert events["Suspended"] >= rounds


@pytest.mark.slow
@pytest.mark.parametrize(("runtime", "lifetimes"), [("process", 25), on_gvisor(50)])
def test_many_lifetimes_leave_the_host_as_it_was(berth, runtime, lifetimes):
    def footprint():
        node = berth.node
        things = Counter(thing.split()[0] for thing in node.leftovers())
        folders = ("snapshots", "snapshots/.packed", "snapshots/.packed/.packs", "logs", "journal")
        files = [path for folder in folders for path in node.node_folder.glob(f"{folder}/*")]
        return things, {path for path in files if path.name not in (".partial", ".host-files", ".packed", ".packs")}

    def descriptors():
        return len(list(Path(f"/proc/{berth.node.process.pid}/fd").iterdir()))

    untouched, open_at_first = footprint(), descriptors()
    berth.template(runtime)
    for _ in range(lifetimes):
        a = berth.actor("a")
        a.resume()
        assert a.count() == 1
        a.suspend()
        a.delete()

    eventually(lambda: not berth.node.snapshots())
    berth.delete("template", "counter")
    eventually(lambda: footprint() == untouched)
    eventually(lambda: descriptors() < open_at_first + 20)


@pytest.mark.slow
def test_running_actors_answer_while_a_pool_and_its_waiting_lines_are_full(cluster):
    cluster.up()
    inside, popular = cluster.actors("process", "inside", "popular", workers=1)
    (elsewhere,) = cluster.actors("process", "elsewhere", template="other")
    crowd = [Actor(cluster, f"w{number}") for number in range(MAX_WAITING_ACTORS - 1)]
    cluster.apply(*(manifests.actor(actor.name) for actor in crowd))
    latecomer = cluster.actor("latecomer")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))

    with inside.listening(), ExitStack() as waiting:
        for actor in [popular] * Limits().waiting_per_host + crowd:
            connection = waiting.enter_context(socket.create_connection(cluster.router))
            connection.sendall(f"GET / HTTP/1.1\r\nHost: {actor.host}\r\n\r\n".encode())
        eventually(lambda: cluster.status("pool", "counter")["waiting"] == MAX_WAITING_ACTORS)

        for actor, reason in ((popular, "TooManyWaiting"), (latecomer, "NoCapacity")):
            refusal = actor.request()
            assert (refusal.status, refusal.json["reason"]) == (503, reason)
            assert "Retry-After" in refusal.headers
        assert (inside.count(50), elsewhere.count(50)) == (50, 50)
        cluster.apply(manifests.pool("counter", 0))  # Or the crowd would be let in as the test ends.


@pytest.mark.slow
def test_a_changed_template_affects_new_actors_only(berth, runtime):
    awake, asleep = berth.actors(runtime, "awake", "asleep", env={"EDITION": "first"})
    awake.count()
    asleep.count()
    asleep.suspend()

    berth.template(runtime, env={"EDITION": "second"})
    new = berth.actor("new")

    answers = [actor.ask() for actor in (awake, asleep, new)]
    assert [(each["edition"], each["count"]) for each in answers] == [("first", 2), ("first", 2), ("second", 1)]
    assert [actor.status["templateGeneration"] for actor in (awake, asleep, new)] == [1, 1, 2]


@pytest.mark.slow
def test_an_actors_log_runs_on_across_its_suspends(berth, runtime):
    (a,) = berth.actors(runtime, "a")
    a.request("POST", "/say", b"before\n")
    a.suspend()
    a.request("POST", "/say", b"after\n")
    assert berth.cli("logs", "actor", "a").stdout == "before\nafter\n"


def test_a_deleted_actor_is_unknown_to_the_router(berth):
    (a,) = berth.actors("process", "a")
    a.count()
    a.delete()
    reply = a.request()
    assert (reply.status, reply.json["reason"]) == (404, "NotFound")


def test_a_template_whose_program_cannot_start_fails_with_its_last_words(berth, runtime):
    broken = manifests.template(runtime, command=["sh", "-c", "echo no such setting >&2; exit 3"])
    broken["spec"]["recovery"] = {"maxFailures": 1}
    berth.apply(broken)
    a = berth.actor("a")

    assert "no such setting" in berth.wait("template", "counter", "Failed")["message"]
    reply = a.request()
    assert (reply.status, reply.json["reason"]) == (502, "TemplateFailed")

    berth.template(runtime)
    assert a.count() == 1


def test_a_template_that_asks_for_gvisor_never_falls_back(cluster, tmp_path):
    cluster.up(env={"BERTH_RUNSC": tmp_path / "no-runsc"})
    cluster.apply(manifests.template("gvisor"))

    status = cluster.status("template", "counter")
    assert (status["state"], status["reason"]) == ("Pending", "NoCapacity")
    assert "has no gvisor runtime" in cluster.cli("why", "template", "counter").stdout
    assert "No gvisor here" in cluster.node.output
    assert cluster.node.processes() == {}


@pytest.mark.gvisor
@pytest.mark.slow
def test_an_actor_that_outgrows_its_memory_is_rolled_back(berth):
    (a,) = berth.actors("gvisor", "a", resources={"memory": "32Mi"})
    a.count(2)
    a.suspend()
    a.count()

    with suppress(ConnectionError):
        a.request("POST", "/echo", bytes(256 << 20))

    eventually(lambda: "OutOfMemory" in a.events)
    assert a.count() == 3
