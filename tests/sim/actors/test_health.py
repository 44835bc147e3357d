"""Actors that wake and do not answer, or keep exiting; and those that only seem to."""

import math

import pytest

from berth.agent.machine.effects import Checkpoint
from berth.agent.machine.events import LeaveAsked
from berth.agent.machine.task.health import BUSY_FACTOR
from berth.core.status.explain import explain
from berth.kinds.actor.handlers import SOUND_AFTER_S
from berth.kinds.actor.record import Source
from berth.kinds.actor.requests import KeepAwakeAsked, SuspendAsked
from berth.kinds.actor.wakes import Operation
from berth.model.api.status import Reason, State
from tests.sim.harness.cluster import AWAKE, document
from tests.sim.harness.host import Condition

PATIENCE_S = 120
"""The default `startTimeout`."""
HUNG = Condition(stuck_until=math.inf)


@pytest.fixture
def new_actor(berth, node):
    """An actor that was saved at 1 and at 2, and is asleep."""

    def make(idle=(), task=(), **spec):
        task = {"runtime": "gvisor", "command": ["serve"], **dict(task)}
        berth.apply(document("ActorTemplate", "counter", task=task, idle=dict(idle), **spec)).becomes(State.READY)
        actor = berth.actor()
        for count in (1, 2):
            berth.count_to(actor, count)
            berth.suspend(actor)
        return actor

    return make


def afflict(berth, node, actor, condition):
    berth.resume(actor)
    node.host.processes[actor.attempt].condition = condition


def ask_briefly(node, actor):
    return node.request(actor.key.host, patience_s=5)


def advice(berth, actor):
    return explain(berth.server.cluster, berth.server.view(actor.key), berth.server.stored(actor.key)).advice


def until_given_up_on(berth, node, actor):
    ask_briefly(node, actor)
    actor.becomes(State.UNRESPONSIVE, within_s=20)
    berth.until(lambda: actor.state in (State.SUSPENDED, State.CRASHED), within_s=PATIENCE_S)


def test_an_actor_that_answers_is_never_probed(berth, node, new_actor):
    actor = new_actor()
    for _ in range(20):
        berth.call(actor)
        berth.wait(4)
    assert node.host.probes == 0


def test_a_restore_that_no_request_follows_is_checked_once(berth, node, new_actor):
    actor = new_actor(AWAKE)
    berth.resume(actor)
    assert node.host.probes == 0
    berth.wait(600)
    assert (node.host.probes, actor.state) == (1, State.RUNNING)


def test_a_restore_that_hangs_is_found_without_any_request(berth, node, new_actor):
    actor = new_actor()
    afflict(berth, node, actor, HUNG)
    assert actor.becomes(State.UNRESPONSIVE, within_s=20).status.reason is Reason.NOT_ANSWERING
    assert "berth actor suspend a" in advice(berth, actor)


@pytest.mark.parametrize("idle", [{}, AWAKE, {"freezeAfter": "0s"}])
def test_a_hung_actor_is_suspended_then_crashed_and_goes_back_to_its_last_good_snapshot(berth, node, new_actor, idle):
    actor = new_actor(idle, recovery={"maxFailures": 4})
    berth.count_to(actor, 3)
    afflict(berth, node, actor, HUNG)

    for state in (*[State.SUSPENDED] * 3, State.CRASHED):
        until_given_up_on(berth, node, actor)
        assert (actor.state, actor.status.reason, berth.busy_workers()) == (state, Reason.NOT_ANSWERING, 0)
        assert "--previous" in advice(berth, actor)

    assert berth.call(actor).status == 502
    berth.resume(actor, Source.PREVIOUS)
    assert (berth.call(actor).count, actor.status.reason) == (3, Reason.NOT_ANSWERING)
    berth.until(lambda: actor.status.reason is None)


def test_clients_that_keep_trying_do_not_keep_a_hung_actor_running(berth, node, new_actor):
    actor = new_actor(recovery={"maxFailures": 1})
    afflict(berth, node, actor, HUNG)
    for _ in range(PATIENCE_S + 15):
        ask_briefly(node, actor)
        berth.wait(1)
    assert actor.state is State.CRASHED


def test_going_back_twice_gets_past_a_snapshot_that_itself_hangs(berth, node, new_actor):
    actor = new_actor({"freezeAfter": "0s"})
    afflict(berth, node, actor, HUNG)
    berth.suspend(actor)  # Nobody has noticed.
    until_given_up_on(berth, node, actor)

    berth.resume(actor, Source.PREVIOUS)
    until_given_up_on(berth, node, actor)

    berth.resume(actor, Source.PREVIOUS)
    assert berth.call(actor).count == 3


def test_suspends_that_come_before_any_verdict_push_out_no_good_snapshot(berth, node, new_actor):
    actor = new_actor()
    afflict(berth, node, actor, HUNG)
    node.request(actor.key.host, patience_s=0)
    for _ in range(4):
        berth.suspend(actor)
        berth.resume(actor)
    berth.suspend(actor)

    berth.resume(actor, Source.PREVIOUS)
    assert berth.call(actor).count == 3


def test_a_long_poll_is_no_sign_of_a_hang(berth, node, new_actor):
    actor = new_actor()
    poll = berth.send(actor, takes_s=2 * BUSY_FACTOR * PATIENCE_S)
    berth.until(lambda: poll.status, within_s=poll.takes_s + 10)
    assert (poll.count, Reason.NOT_ANSWERING in actor.events) == (3, False)


def test_a_program_that_is_busy_with_one_long_request_gets_to_answer_it(berth, node, new_actor):
    actor = new_actor()
    afflict(berth, node, actor, Condition(stuck_until=berth.world.now + 20 * PATIENCE_S))
    attempt, request = actor.attempt, berth.send(actor)

    actor.becomes(State.UNRESPONSIVE)
    berth.until(lambda: request.status, within_s=20 * PATIENCE_S)

    assert (request.count, actor.becomes(State.RUNNING).attempt, actor.status.reason) == (3, attempt, None)


def test_a_client_that_waits_for_ever_does_not_keep_a_hung_actor_for_ever(berth, node, new_actor):
    actor = new_actor()
    afflict(berth, node, actor, HUNG)
    request = berth.send(actor)
    actor.becomes(State.SUSPENDED, within_s=BUSY_FACTOR * PATIENCE_S + 20)
    assert request.status == 502


def test_a_busy_program_whose_client_has_left_keeps_its_memory_and_needs_no_help(berth, node, new_actor):
    actor = new_actor()
    berth.count_to(actor, 7)
    afflict(berth, node, actor, Condition(stuck_until=berth.world.now + PATIENCE_S + 30))
    until_given_up_on(berth, node, actor)

    assert berth.call(actor).count == 8
    berth.until(lambda: actor.status.reason is None)
    berth.suspend(actor)
    assert len(berth.server.stored(actor.key).snapshots) == 2


def test_a_program_that_a_suspend_would_restart_is_given_the_long_wait_if_it_is_never_to_sleep(berth, node, new_actor):
    actor = new_actor(AWAKE, {"runtime": "process"})
    afflict(berth, node, actor, HUNG)
    ask_briefly(node, actor)
    berth.wait((BUSY_FACTOR - 1) * PATIENCE_S)
    assert actor.state is State.UNRESPONSIVE
    actor.becomes(State.SUSPENDED, within_s=2 * PATIENCE_S)


def test_a_passive_sandbox_is_never_judged(berth, node, new_actor):
    actor = new_actor(AWAKE, {"passive": True, "command": []})
    afflict(berth, node, actor, HUNG)
    ask_briefly(node, actor)
    berth.wait(2 * PATIENCE_S)
    assert (actor.state, node.host.probes) == (State.RUNNING, 0)


def test_a_hung_actor_that_cannot_be_saved_is_not_killed(berth, node, new_actor):
    actor = new_actor(AWAKE)
    afflict(berth, node, actor, HUNG)
    node.host.fail_next(Checkpoint, times=3)
    attempt = actor.attempt
    berth.until(lambda: actor.status.reason is Reason.SUSPEND_FAILED, within_s=2 * PATIENCE_S)
    assert (actor.state, actor.attempt) == (State.UNRESPONSIVE, attempt)
    assert actor.becomes(State.SUSPENDED).status.rollbacks == 0


@pytest.mark.parametrize("restarted", ["agent", "server", "node"])
def test_a_hang_is_not_forgotten_over_a_restart(berth, node, new_actor, restarted):
    actor = new_actor(AWAKE)
    afflict(berth, node, actor, HUNG)
    actor.becomes(State.UNRESPONSIVE)
    if restarted == "node":
        node.tell(LeaveAsked())
    else:
        (node if restarted == "agent" else berth.server).crash(1)
    assert actor.becomes(State.SUSPENDED, within_s=PATIENCE_S + 10).status.reason is Reason.NOT_ANSWERING


@pytest.mark.parametrize("exits_after_s", [0.5, 60])
@pytest.mark.parametrize("woken_by", ["call", "resume"])
def test_a_snapshot_whose_every_wake_exits_ends_crashed(berth, node, new_actor, exits_after_s, woken_by):
    actor = new_actor(recovery={"maxFailures": 3})
    afflict(berth, node, actor, Condition(exits_after_s=exits_after_s))
    berth.suspend(actor)

    for rollbacks in (1, 2, 3):
        assert actor.state is State.SUSPENDED
        getattr(berth, woken_by)(actor)
        berth.until(lambda rollbacks=rollbacks: actor.status.rollbacks == rollbacks, within_s=70)

    assert (actor.state, actor.status.reason, berth.call(actor).status) == (State.CRASHED, Reason.EXITED, 502)
    assert "--previous" in advice(berth, actor)
    berth.resume(actor, Source.PREVIOUS)
    assert berth.call(actor).count == 3


@pytest.mark.parametrize("between", ["a save", "a long run"])
def test_exits_that_are_not_in_a_row_crash_nobody(berth, node, new_actor, between):
    actor = new_actor(AWAKE, recovery={"maxFailures": 2})
    for _ in range(3):
        berth.resume(actor)
        node.host.kill(actor.attempt)
        actor.becomes(State.SUSPENDED)
        berth.resume(actor)
        if between == "a save":
            berth.suspend(actor)
        else:
            berth.wait(SOUND_AFTER_S + 1)
            node.host.kill(actor.attempt)
        actor.becomes(State.SUSPENDED)
    assert "Crashed" not in actor.events


def test_keep_awake_outlasts_a_brief_suspend_that_fails(berth, node, new_actor):
    actor = new_actor({"freezeAfter": "1s", "suspendAfter": "2s"})
    berth.server.step(KeepAwakeAsked(actor.key, 100))
    actor.becomes(State.RUNNING)
    node.host.fail_next(Checkpoint)
    assert berth._operate(SuspendAsked(actor.key, briefly=True), Operation.SUSPEND)
    berth.wait(90)
    assert actor.state is State.RUNNING
