"""Automatic saves, as users meet them: what a crash costs, and that no request or connection is the worse for one."""

import random
import time
from contextlib import closing
from http.client import HTTPConnection
from threading import Event

import pytest

from berth.agent.runtimes.gvisor.releases.runsc import find_runsc
from tests.e2e.harness import manifests
from tests.e2e.harness.machine import is_stopped, kill_each
from tests.e2e.harness.scraping import scrape
from tests.e2e.harness.waiting import PATIENCE_S, eventually

OFTEN = {"saveEvery": "200ms"}


def keep_counting(berth, actor, counts, enough):
    """On one connection, with no pause and no retry."""
    with closing(HTTPConnection(*berth.router, timeout=PATIENCE_S)) as connection:
        while not enough.is_set():
            connection.request("POST", "/count", headers={"Host": actor.host})
            with connection.getresponse() as response:
                assert response.status == 200, response.read()
                response.read()
            counts.append(time.time())


def why(berth, actor):
    return " ".join(berth.client.why("actor", actor.name)["lines"])


@pytest.mark.shares_berth
def test_an_actor_that_is_never_idle_is_saved_with_no_request_failed_and_a_kill_goes_back_to_that(berth, runtime):
    (a,) = berth.actors(runtime, "a", spec=OFTEN)
    a.count()
    counts, enough = [], Event()
    users = [berth.meanwhile(keep_counting, berth, a, counts, enough) for _ in range(3)]
    try:
        eventually(lambda: len(counts) > 10)
        a.until_saved()
    finally:
        enough.set()
    for user in users:
        user.result()
    assert a.count() == len(counts) + 2
    saved_at = a.saved_at
    assert "It was saved" in why(berth, a)
    assert scrape(berth.node)("berth_pool_unsaved_seconds", pool="counter") > 0

    kill_each(berth.node.processes(a.attempt))

    assert "its save of" in a.wait("Suspended")["message"]
    assert a.count() > sum(at <= saved_at for at in counts) + 1 > 10


@pytest.mark.slow
@pytest.mark.gvisor
@pytest.mark.shares_berth
def test_the_actor_that_is_next_in_line_is_saved_and_gives_way_with_that_save(berth):
    a, b = berth.actors("gvisor", "a", "b", workers=1)
    a.count(3)
    attempt = a.attempt
    eventually(lambda: a.state == "Frozen" and a.saved_at and not a.status.get("unsavedSince"))
    assert all(map(is_stopped, berth.node.processes(attempt)))
    assert "has not run since" in why(berth, a)

    assert b.count() == 1

    assert a.wait("Suspended")["snapshot"]["id"].startswith(f"{attempt}-")
    assert (a.ask()["inMemory"], a.status["rollbacks"]) == (4, 0)


@pytest.mark.gvisor
@pytest.mark.slow
def test_an_open_stream_is_never_cut_for_a_save(berth):
    (a,) = berth.actors("gvisor", "a", spec=OFTEN)
    with a.listening() as events:
        assert (next(events), a.count(), next(events)) == (0, 1, 1)
        if find_runsc().saves_open_connections:
            a.until_saved()
        else:
            eventually(lambda: "put off: a request, a command or a WebSocket is open" in why(berth, a))
        assert (a.count(), next(events)) == (2, 2)
    a.until_saved()


@pytest.mark.gvisor
@pytest.mark.slow
def test_a_sandbox_is_saved_between_its_commands_and_under_a_detached_one(berth):
    berth.apply(manifests.document("ActorTemplate", "shell", {"task": {"runtime": "gvisor", "passive": True}} | OFTEN))
    berth.wait("template", "shell", "Ready")
    actor, sandbox = berth.actor("a", "shell"), berth.client.actors.named("a")
    sandbox.exec(["sh", "-c", "echo kept >/tmp/note; sleep 999 >/dev/null 2>&1 &"])
    actor.until_saved()
    assert sandbox.exec(["cat", "/tmp/note"]).stdout == "kept\n"

    kill_each(berth.node.processes(actor.attempt))
    actor.wait("Suspended")

    assert sandbox.exec(["sh", "-c", "cat /tmp/note /proc/*/comm"]).stdout.split().count("sleep") == 1
    assert sandbox.exec(["cat", "/tmp/note"]).stdout == "kept\n"


@pytest.mark.slow
def test_killing_berth_during_a_save_loses_nothing_and_leaks_nothing(berth, runtime):
    (a,) = berth.actors(runtime, "a", spec=OFTEN)
    partial, moments = berth.node.node_folder / "snapshots/.partial", random.Random(1)
    for count in range(1, 6):
        assert a.ask()["inMemory"] == count
        deadline = time.monotonic() + PATIENCE_S
        while not any(partial.glob("*-*")):  # Too brief for `eventually` to see.
            assert time.monotonic() < deadline
            time.sleep(0.001)
        time.sleep(moments.uniform(0, 0.08))  # This picks the moment, and waits for nothing.
        berth.node.kill()
        berth.node.start()
    assert (a.ask()["inMemory"], a.status["rollbacks"]) == (6, 0)
    a.until_saved()
