"""Actors that stay awake while anything in them is at work."""

import pytest

from berth.agent.machine import events
from berth.agent.machine.effects import CheckWork
from berth.core.status.explain import explain
from berth.kinds.actor.requests import ForkAsked
from berth.model.api.status import Reason, State
from berth.model.errors import Invalid
from berth.model.names import Kind
from tests.sim.harness.cluster import document, task
from tests.sim.harness.host import Condition

IDLE = {"freezeAfter": "2s", "suspendAfter": "10s", "awakeWhileAtWork": True}


@pytest.fixture(autouse=True)
def _template(berth, node):
    berth.template(idle=IDLE).becomes(State.READY)


def at_work(berth, for_s, name="a"):
    """An actor whose last request has left a command running."""
    actor = berth.actor(name)
    berth.call(actor).process.condition = Condition(works_until=berth.world.now + for_s)
    return actor


def why(berth, actor):
    cluster = berth.server.cluster
    return " ".join(explain(cluster, berth.server.view(actor.key), berth.server.stored(actor.key)).lines)


def runs_undisturbed(berth, actor, for_s):
    process = berth.nodes[actor.nodes[0]].host.processes[actor.attempt]
    return not berth.world.run(for_s, lambda: process.frozen or not process.alive) and actor.state is State.RUNNING


def test_work_keeps_it_awake_and_its_idle_times_count_from_the_end_of_that(berth, node):
    actor, began = at_work(berth, 200), berth.world.now

    assert runs_undisturbed(berth, actor, 199)
    assert "at work: make (pid 7)" in why(berth, actor)
    assert actor.status.saved_at

    actor.becomes(State.FROZEN)
    assert 202 <= berth.world.now - began < 206
    assert actor.status.work is None
    actor.becomes(State.SUSPENDED)
    berth.settle()
    assert actor.state is State.SUSPENDED


def test_one_with_nothing_at_work_is_asked_once_and_sleeps_on_time(berth, node):
    berth.count_to(actor := berth.actor(), 20)
    used_at, asked = berth.world.now, node.host.probes

    actor.becomes(State.FROZEN)
    assert berth.world.now - used_at < 2.5
    actor.becomes(State.SUSPENDED)
    assert node.host.probes - asked == 1


@pytest.mark.parametrize("daemon", ["server", "agent"])
def test_work_outlasts_a_restart(berth, node, daemon):
    actor = at_work(berth, 100)
    attempt = actor.attempt

    (node if daemon == "agent" else berth.server).crash(1)
    berth.wait(10)

    assert runs_undisturbed(berth, actor, 60)
    assert (actor.attempt, actor.status.work) == (attempt, "make (pid 7)")


@pytest.mark.parametrize("after_s", [0, 5])
def test_work_goes_on_elsewhere_after_a_drain_and_an_idle_actor_stays_asleep(berth, node, after_s):
    berth.call(idle := berth.actor("idle"))
    other = berth.add_node("other")
    berth.drain(other)
    actor = at_work(berth, 100)
    berth.uncordon(other)
    berth.wait(after_s)

    berth.drain(node)

    berth.until(lambda: actor.state is State.RUNNING and actor.nodes == ["other"])
    assert runs_undisturbed(berth, actor, 30)
    assert idle.state is State.SUSPENDED


def test_work_goes_on_when_its_node_is_started_again(berth, node):
    actor = at_work(berth, 100)
    node.tell(events.LeaveAsked())
    berth.until(lambda: node.machine is None and actor.state is State.PENDING)
    assert "stands still" in why(berth, actor)

    node.start()

    assert runs_undisturbed(berth, actor.becomes(State.RUNNING), 30)


def test_work_goes_on_from_its_last_save_when_its_node_is_lost(berth, node):
    actor = at_work(berth, 300)
    berth.until(lambda: actor.status.saved_at, within_s=90)
    berth.add_node("other")

    node.crash()
    node.host.reboot()

    berth.until(lambda: actor.state is State.RUNNING and actor.nodes == ["other"])


def test_work_that_crashes_its_sandbox_is_not_run_again_unasked(berth, node):
    actor = at_work(berth, 300)
    berth.until(lambda: actor.status.saved_at, within_s=90)

    node.host.kill(actor.attempt)
    berth.wait(60)

    assert actor.state is State.SUSPENDED


def test_a_suspend_stops_work_but_a_fork_of_it_goes_on(berth, node):
    actor = at_work(berth, 100)
    assert berth.suspend(actor) is None
    berth.until(lambda: actor.status.snapshot.stored)

    berth.server.step(ForkAsked(actor.key, "twin"))

    assert runs_undisturbed(berth, berth.thing(Kind.ACTOR, "twin").becomes(State.RUNNING), 30)
    assert actor.state is State.SUSPENDED
    assert "stands still" in why(berth, actor)


@pytest.mark.parametrize("known_idle", [False, True])
def test_a_full_pool_evicts_no_work_and_says_so_to_those_who_wait(berth, node, known_idle):
    berth.pool(workers=1)
    if known_idle:
        berth.call(berth.actor())
        berth.wait(1.5)
    actor, waiting = at_work(berth, 20), berth.actor("b")
    request = berth.send(waiting)

    assert runs_undisturbed(berth, actor, 15)
    assert waiting.status.reason is Reason.NO_CAPACITY
    assert "1 of its pool's actors is at work" in waiting.status.message

    berth.until(lambda: request.status, within_s=10)
    assert request.status == 200


def test_a_guest_that_does_not_answer_is_not_taken_for_idle(berth, node):
    berth.call(actor := berth.actor())
    node.host.fail_next(CheckWork, reason=None, times=3)

    assert runs_undisturbed(berth, actor, 15)
    assert "does not say" in why(berth, actor)
    actor.becomes(State.SUSPENDED)


def test_a_plain_process_cannot_have_it(berth):
    with pytest.raises(Invalid, match="awakeWhileAtWork"):
        berth.apply(document("ActorTemplate", "plain", task=task() | {"runtime": "process"}, idle=IDLE))
