"""No activity moves a deadline, no request ends a pause, and neither costs memory while the actor sleeps."""

import pytest

from berth.agent.machine.effects import Checkpoint
from berth.core.status.explain import explain
from berth.formats.native import read_documents
from berth.kinds.actor.calls import CallArrived
from berth.kinds.actor.requests import AlarmAsked, DeadlineAsked, ForkAsked, KeepAwakeAsked, PauseAsked
from berth.model.api.status import Reason, State
from berth.model.errors import Conflict, Invalid
from berth.model.names import Kind
from tests.sim.harness.cluster import AWAKE, document

PAUSES = {"after": "100s", "then": "pause"}


def is_paused(actor):
    return (actor.state, actor.status.reason) == (State.SUSPENDED, Reason.PAUSED)


def test_requests_do_not_move_a_deadline_and_a_user_does(berth, node):
    actor = berth.actor(deadline={"after": "20s"})
    berth.wait(15)
    berth.call(actor)
    berth.server.step(DeadlineAsked(actor.key, 30))
    berth.server.step(DeadlineAsked(actor.key, 1, only_later=True))
    berth.wait(28)
    assert berth.call(actor).count == 2

    berth.until(lambda: not actor.exists, within_s=5)


@pytest.mark.parametrize("awake", [False, True])
@pytest.mark.parametrize("crash_at_s", [None, 50, 99, 100.01, 100.05])
def test_at_its_deadline_an_actor_is_paused_with_its_memory_until_it_is_resumed(berth, node, awake, crash_at_s):
    actor = berth.actor(deadline=PAUSES)
    if crash_at_s:
        berth.world.later(crash_at_s, berth.server.crash, 3)
    berth.count_to(actor, 3)
    if not awake:
        berth.suspend(actor)
    berth.wait(95)
    assert (actor.status.reason, actor.key in berth.server.cluster.objects) == (None, awake)

    berth.until(lambda: is_paused(actor) and "Paused" in actor.events, within_s=15)
    berth.settle()
    berth.server.step(CallArrived(actor.key, node.name))

    assert berth.call(actor).status == 502
    assert is_paused(actor)
    assert actor.key not in berth.server.cluster.objects
    assert berth.resume(actor) is None
    assert berth.call(actor).count == 4
    berth.wait(98)
    assert actor.state is State.RUNNING
    berth.until(lambda: is_paused(actor), within_s=5)


def test_a_request_resumes_an_actor_that_allows_it_and_starts_a_new_deadline(berth, node):
    berth.call(actor := berth.actor(deadline=PAUSES, autoResume=True))
    berth.until(lambda: is_paused(actor), within_s=110)
    berth.wait(1000)

    assert berth.call(actor).count == 2

    berth.wait(98)
    assert actor.state is State.RUNNING
    berth.until(lambda: is_paused(actor), within_s=5)


def test_a_pause_stops_the_deadline_and_is_kept_only_for_so_long(berth, node):
    berth.call(actor := berth.actor(deadline={"after": "20s"}, deleteAfterPause="100s"))
    assert berth.pause(actor) is None
    with pytest.raises(Conflict, match="is paused"):
        berth.server.step(DeadlineAsked(actor.key, 5))
    berth.server.crash(3)
    berth.wait(95)

    lines = explain(berth.server.cluster, berth.server.view(actor.key), berth.server.stored(actor.key)).lines
    assert any("If it stays paused, it is deleted in" in line for line in lines)
    berth.until(lambda: not actor.exists, within_s=10)


def test_the_time_of_a_resumed_actor_counts_from_when_it_runs(berth, node):
    berth.pool(workers=0)
    actor = berth.actor(deadline=PAUSES)
    berth.world.later(150, lambda: berth.pool(workers=1))

    assert berth.resume(actor, run_for_s=10) is None

    berth.wait(9)
    assert actor.state is State.RUNNING
    berth.until(lambda: is_paused(actor), within_s=3)


def test_neither_alarms_nor_keeping_awake_wake_a_paused_actor(berth, node):
    berth.call(actor := berth.actor(deadline=PAUSES))
    berth.server.step(KeepAwakeAsked(actor.key, 1000))
    berth.server.step(AlarmAsked(actor.key, "tick", 150, "/tick"))
    berth.wait(300)
    assert is_paused(actor)
    assert not berth.courier.answered

    berth.resume(actor)

    berth.until(lambda: berth.courier.answered)


def test_a_pause_that_fails_leaves_the_actor_running_and_a_deadline_tries_again(berth, node):
    berth.count_to(actor := berth.actor(deadline=PAUSES), 2)
    berth.wait(70)
    berth.call(actor)
    node.host.fail_next(Checkpoint, message="No space left on device")

    assert "No space left" in berth.pause(actor).message

    assert (actor.status.paused_at, berth.call(actor).count) == (None, 4)
    berth.until(lambda: is_paused(actor), within_s=40)


def test_a_paused_fork_outlives_its_source_and_can_be_replaced_and_forked(berth, node):
    def keep(count):
        berth.count_to(source, count)
        berth.suspend(source)
        berth.until(lambda: source.status.snapshot.stored)
        berth.server.step(ForkAsked(source.key, "kept", manifest=plain, paused=True))

    source, kept = berth.actor(deadline={"after": "100s"}), berth.thing(Kind.ACTOR, "kept")
    (plain,) = read_documents([document("Actor", "kept", template="counter")])
    keep(2)
    keep(5)
    berth.until(lambda: not source.exists, within_s=110)
    berth.server.step(ForkAsked(kept.key, "child"))

    assert berth.call(berth.thing(Kind.ACTOR, "child")).count == 6
    assert is_paused(kept)
    with pytest.raises(Conflict, match="is in use"):
        berth.server.step(ForkAsked(kept.key, "child", paused=True))
    berth.clear_away()


@pytest.mark.parametrize("by_deadline", [False, True])
def test_a_pause_that_ends_commands_restores_only_files_and_only_once(berth, node, by_deadline):
    def salvages():
        assert berth.resume(actor) is None
        return node.host.processes[actor.attempt].launch.salvages

    berth.apply(document("ActorTemplate", "box", task={"passive": True}, idle=AWAKE)).becomes(State.READY)
    actor = berth.actor(template="box", deadline=PAUSES | {"endCommands": by_deadline}, autoResume=True)
    assert not salvages()
    if not by_deadline:
        berth.server.step(PauseAsked(actor.key, end_commands=True))
    berth.until(lambda: is_paused(actor), within_s=110)
    berth.server.crash(1)

    assert berth.call(actor).status == 502
    assert salvages()
    berth.pause(actor)
    assert not salvages()


def test_an_actor_that_has_a_program_cannot_end_its_commands(berth, node):
    with pytest.raises(Invalid, match="only a `passive` task"):
        berth.actor(deadline=PAUSES | {"endCommands": True})
    with pytest.raises(Invalid, match="has a program of its own"):
        berth.server.step(PauseAsked(berth.actor().key, end_commands=True))
