"""Automatic saves: when they are made, what they spare a wake, and what a crash goes back to."""

import math
from itertools import pairwise

import pytest

from berth.agent.machine import events
from berth.agent.machine.effects import Checkpoint, TakeSave
from berth.agent.machine.events import LeaveAsked
from berth.agent.machine.save_slots import LEISURELY
from berth.agent.machine.task.saves import MAX_SHARE, REST_S, SETTLE_S
from berth.core.status.explain import explain
from berth.kinds.actor.record import Source
from berth.model.api.status import State
from berth.model.link.messages import NodeProblem
from tests.sim.harness.host import Condition, Pull

SOON_FROZEN = {"freezeAfter": "10s", "suspendAfter": "never"}


def actor_of(berth, name="a", **template):
    berth.template(**template).becomes(State.READY)
    return berth.actor(name)


def why(berth, actor):
    server = berth.server
    return " ".join(explain(server.cluster, server.view(actor.key), server.stored(actor.key)).lines)


def until_saved(berth, actor, within_s=30):
    now = berth.world.now
    berth.until(lambda: actor.status.saved_at and actor.status.saved_at.timestamp() >= now - 0.02, within_s)


def keep_calling(berth, actor, duration_s, takes_s=0.25, every_s=0.1):
    """Its requests overlap, so it is never idle."""
    requests = []
    for _ in range(round(duration_s / every_s)):
        requests.append(berth.send(actor, takes_s))
        berth.wait(every_s)
    return requests


def crash(node, actor):
    node.host.kill(actor.attempt)
    actor.becomes(State.SUSPENDED)


def is_clean(actor):
    return actor.state is State.FROZEN and actor.status.unsaved_since is None


def withhold_copies(berth, monkeypatch):
    monkeypatch.setattr(berth.server, "take_copy", lambda *_: False)


# When.


def test_an_actor_that_has_gone_idle_is_saved_once_and_a_crash_loses_nothing(berth, node):
    actor = actor_of(berth, saveEvery="never")
    berth.count_to(actor, 5)
    assert (actor.status.saved_at, "has not been saved yet" in why(berth, actor)) == (None, True)

    berth.wait(600)
    assert (node.host.saves, actor.state, actor.status.snapshot) == ([f"{actor.attempt}-1"], State.RUNNING, None)

    crash(node, actor)
    assert "Rolled back to its save of" in actor.status.message
    assert berth.call(actor).count == 6


def test_a_chatty_client_causes_no_save(berth, node):
    keep_calling(berth, actor_of(berth), 50, takes_s=0.002, every_s=SETTLE_S * 0.8)
    assert node.host.saves == []


@pytest.mark.parametrize("cuts_connections", [False, True])
def test_an_actor_that_is_never_idle_loses_at_most_save_every(berth, node, cuts_connections):
    node.host.cuts_connections = cuts_connections
    actor = actor_of(berth, saveEvery="20s")
    requests = keep_calling(berth, actor, 50)
    berth.wait(1)
    assert ({request.status for request in requests}, len(node.host.saves)) == ({200}, 2)

    crash(node, actor)
    assert berth.call(actor).count > len(requests) - 20 / 0.1


def test_saves_take_a_bounded_share_of_a_busy_actors_time(berth, node):
    node.host.save_takes_s = 1
    actor = actor_of(berth, saveEvery="1s")
    keep_calling(berth, actor, 300, takes_s=0.002, every_s=0.5)

    written = [at for at, _, what in berth.world.trace if isinstance(what, events.SaveWritten)]
    assert (len(written) > 3, "saves get 2% of its time" in why(berth, actor)) == (True, True)
    assert actor.status.save_problem is None
    assert (
        min(later - earlier for earlier, later in pairwise(written)) >= node.host.save_takes_s / 10 / MAX_SHARE * 0.98
    )


@pytest.mark.parametrize("freeze_after", ["10s", "never"])
def test_a_long_pause_does_not_put_off_the_save_of_an_actor_that_has_come_to_rest(berth, node, freeze_after):
    node.host.save_takes_s = 10
    actor = actor_of(berth, idle={"freezeAfter": freeze_after, "suspendAfter": "never"}, saveEvery="never")
    for _ in range(3):
        berth.call(actor)
        until_saved(berth, actor, within_s=REST_S + 12)


def test_a_frozen_actor_is_saved_as_it_freezes_and_then_left_alone(berth, node):
    actor = actor_of(berth, idle=SOON_FROZEN)
    berth.call(actor)
    berth.wait(9)
    assert (actor.state, actor.status.unsaved_since is None) == (State.RUNNING, False)

    berth.until(lambda: is_clean(actor))
    saves = list(node.host.saves)
    berth.wait(3600)

    assert (node.host.saves, node.host.processes[actor.attempt].still_since) == (saves, saves[-1])
    assert "has not run since" in why(berth, actor)


def test_saves_wait_for_a_wake_but_not_for_ever(berth, node):
    first, second = actor_of(berth), berth.actor("b")
    berth.call(first)
    node.host.pull = Pull(20)
    berth.send(second)

    berth.wait(SETTLE_S + 1)
    assert node.host.saves == []
    berth.wait(LEISURELY.at_most_s)
    assert (len(node.host.saves), second.state) == (1, State.RESUMING)
    node.host.pull = None


def test_many_that_fall_idle_at_once_are_saved_a_few_at_a_time(berth, node):
    """The fake node asserts the bound."""
    actors = [berth.actor(f"a{number}") for number in range(12)]
    for actor in actors:
        berth.send(actor)
    berth.until(lambda: all(actor.status.saved_at for actor in actors), within_s=15)


# Giving way.


@pytest.mark.parametrize("way", ["suspend", "drain", "leave", "evict"])
def test_an_actor_that_has_not_run_since_its_save_gives_way_with_no_checkpoint(berth, node, way):
    berth.pool(workers=1)
    actor = actor_of(berth, idle=SOON_FROZEN)
    berth.count_to(actor, 3)
    berth.until(lambda: is_clean(actor))
    node.host.fail_next(Checkpoint, reason=None)

    match way:
        case "suspend":
            berth.suspend(actor)
        case "drain":
            berth.drain(node)
            berth.uncordon(node)
        case "leave":
            node.tell(LeaveAsked())
        case "evict":
            berth.call(berth.actor("b"))

    assert actor.becomes(State.SUSPENDED, within_s=1).status.snapshot.id == node.host.saves[-1]
    node.host._failures.clear()
    berth.wait(1)
    node.start()
    assert (berth.call(actor).count, actor.status.rollbacks) == (4, 0)


def test_a_failed_suspend_does_not_make_an_actor_younger(berth, node):
    actor = actor_of(berth, idle={"freezeAfter": "never", "suspendAfter": "20s"})
    berth.call(actor)
    berth.wait(1)
    since = actor.status.instances[0].since
    node.host.fail_next(Checkpoint)

    actor.becomes(State.SUSPENDING, within_s=30)
    actor.becomes(State.RUNNING)

    assert actor.status.instances[0].since == since


def test_a_request_after_the_save_is_in_the_suspend(berth, node):
    actor = actor_of(berth, idle=SOON_FROZEN)
    berth.call(actor)
    berth.until(lambda: is_clean(actor))

    berth.call(actor)
    attempt = actor.attempt
    berth.suspend(actor)

    assert (actor.status.snapshot.id, berth.call(actor).count) == (attempt, 3)


@pytest.mark.parametrize("short_of", ["workers", "memory"])
def test_only_the_next_in_line_is_frozen_early_and_only_while_another_could_want_its_place(berth, node, short_of):
    berth.pool(workers=2 if short_of == "workers" else 10)
    a = actor_of(berth, resources={"memory": "2Gi" if short_of == "memory" else "1Mi"})
    b = berth.actor("b")
    for actor in (a, b):
        berth.call(actor)
    berth.wait(20)
    assert (a.state, b.state) == (State.RUNNING, State.RUNNING)

    c = berth.actor("c")
    berth.until(lambda: is_clean(a), within_s=3)
    assert b.state is State.RUNNING

    berth.call(a)
    berth.until(lambda: is_clean(b), within_s=3)
    assert a.state is State.RUNNING

    berth.delete(c)
    b.becomes(State.RUNNING, within_s=1)


@pytest.mark.parametrize("memory", ["1Mi", "3Gi"])
def test_a_wake_waits_for_the_removal_of_its_victim_only_if_it_needs_the_room(berth, node, memory):
    berth.pool(workers=1)
    a, b = actor_of(berth, resources={"memory": memory}), berth.actor("b")
    berth.call(a)
    berth.until(lambda: is_clean(a))
    victim = a.attempt

    berth.send(b)
    berth.until(lambda: len(node.host.starts) == 3)

    assert (victim in node.host.processes, berth.busy_workers()) == (memory == "1Mi", 1)


def test_a_wake_in_a_full_pool_has_its_node_to_itself(berth, node):
    berth.pool(workers=2)
    a, b, c = actor_of(berth), berth.actor("b"), berth.actor("c")
    for actor in (a, b):
        berth.call(actor)
    berth.until(lambda: is_clean(a))
    berth.wait(1)
    victim, saves = a.attempt, list(node.host.saves)

    request = berth.send(c)
    berth.until(lambda: request.status or node.saving or victim not in node.host.processes)

    assert (request.status, node.host.saves) == (200, saves)
    berth.until(lambda: is_clean(b) and victim not in node.host.processes, within_s=1)


def test_an_eviction_in_mid_save_uses_that_save(berth, node):
    berth.pool(workers=1)
    node.host.save_takes_s = 1
    a, b = berth.actor("a"), berth.actor("b")
    berth.call(a)
    berth.until(lambda: node.saving)

    berth.call(b)

    assert [a.status.snapshot.id] == node.host.saves


# What stands in the way.


def test_a_save_that_would_cut_a_connection_is_put_off_and_holds_no_request_up(berth, node):
    node.host.cuts_connections = True
    actor = actor_of(berth, saveEvery="5s")
    socket = berth.send(actor, takes_s=40)
    berth.wait(3)
    for request in keep_calling(berth, actor, 30, takes_s=0.002):
        assert request.status == 200
    assert (node.host.saves, "put off: a connection is open" in why(berth, actor)) == ([], True)

    berth.until(lambda: socket.status == 200)
    until_saved(berth, actor)
    assert actor.status.save_problem is None


def test_a_frozen_actor_is_not_thawed_for_a_save_that_is_sure_to_be_put_off(berth, node):
    node.host.cuts_connections = True
    actor = actor_of(berth, idle=SOON_FROZEN)
    berth.call(actor).process.calls_out = True
    berth.wait(30)

    assert not berth.world.run(600, lambda: node.saving)
    assert actor.state is State.FROZEN


@pytest.mark.parametrize("failure", [{"action": TakeSave}, {"action": "sync"}, {"action": TakeSave, "reason": None}])
def test_a_failed_save_is_shown_and_tried_again_and_harms_no_request(berth, node, failure):
    actor = berth.actor()
    berth.call(actor)
    node.host.fail_next(**failure)
    berth.until(lambda: node.saving)

    assert berth.call(actor).count == 2
    berth.until(lambda: "SaveFailed" in actor.events)
    assert ("Its last save failed" in why(berth, actor), actor.status.saved_at) == (True, None)
    until_saved(berth, actor, within_s=1200)
    assert actor.status.save_problem is None


def test_a_hung_program_is_not_saved_over_its_last_good_save(berth, node):
    actor = actor_of(berth, saveEvery="5s")
    process = berth.call(actor).process
    until_saved(berth, actor)
    process.condition = Condition(stuck_until=math.inf)
    node.request(actor.key.host, patience_s=1)

    actor.becomes(State.UNRESPONSIVE)
    assert "put off until it answers" in why(berth, actor)
    crash(node, actor)
    assert berth.call(actor).count == 2


# What a crash goes back to.


def test_a_save_that_never_reached_the_server_neither_counts_nor_ties_the_actor_to_its_node(berth, node, monkeypatch):
    actor = berth.actor()
    berth.count_to(actor, 3)
    until_saved(berth, actor)
    saved_at, other = actor.status.saved_at, berth.add_node("n2")
    with monkeypatch.context() as patch:
        withhold_copies(berth, patch)
        berth.count_to(actor, 7)
        berth.wait(300)
        assert (len(node.host.saves), actor.status.saved_at) == (2, saved_at)
        assert "once it has been copied" in why(berth, actor)
        node.crash()
        node.host.reboot()

    assert berth.call(actor, via=other).count == 4


def test_the_last_save_outlives_a_suspend_that_is_lost_with_its_node(berth, node, monkeypatch):
    actor = berth.actor()
    berth.count_to(actor, 3)
    until_saved(berth, actor)
    other = berth.add_node("n2")
    with monkeypatch.context() as patch:
        withhold_copies(berth, patch)
        for count in (5, 7, 9):
            berth.count_to(actor, count)
            berth.suspend(actor)
        node.crash()
        berth.delete_node(node, force=True)

    assert berth.call(actor, via=other).count == 4


def test_the_loss_of_a_save_that_became_a_suspend_is_reported_for_its_attempt(berth, node, monkeypatch):
    actor = actor_of(berth, idle=SOON_FROZEN | {"freezeAfter": "1s"})
    with monkeypatch.context() as patch:
        withhold_copies(berth, patch)
        berth.call(actor)
        attempt, other = actor.attempt, berth.add_node("n2")
        berth.wait(15)
        berth.suspend(actor)
        assert berth.server.stored(actor.key).latest.snapshot.id.startswith(f"{attempt}-")
        node.crash()
        berth.delete_node(node, force=True)

    assert berth.call(actor, via=other).count == 1


def test_a_damaged_save_does_not_hold_up_the_next(berth, node, monkeypatch):
    actor, take_copy = berth.actor(), berth.server.take_copy
    monkeypatch.setattr(berth.server, "take_copy", lambda name, image: name.endswith("-1") or take_copy(name, image))
    berth.call(actor)
    berth.wait(10)

    node.tell(events.ProblemsSeen([NodeProblem(node.host.saves[0], "It is damaged.", hopeless=True)]))

    until_saved(berth, actor)


def test_a_node_that_was_given_up_for_lost_may_still_offer_its_save_as_the_suspend(berth, node):
    actor = actor_of(berth, idle=SOON_FROZEN)
    berth.count_to(actor, 3)
    berth.until(lambda: is_clean(actor))
    node.cut_off = True
    actor.becomes(State.SUSPENDED)
    node.cut_off = False
    berth.until(lambda: is_clean(actor))

    berth.suspend(actor)

    assert (actor.status.snapshot.id, actor.status.rollbacks) == (node.host.saves[-1], 0)
    assert berth.call(actor).count == 4


def test_saves_and_crashes_push_out_no_snapshot_of_the_users(berth, node):
    actor = actor_of(berth, recovery={"maxFailures": 10})
    for count in (1, 2):
        berth.count_to(actor, count)
        berth.suspend(actor)
    before = actor.status
    for _ in range(3):
        berth.call(actor)
        until_saved(berth, actor)
    assert (actor.status.snapshot.id, actor.status.previous_snapshot.id) == (
        before.snapshot.id,
        before.previous_snapshot.id,
    )

    for count in (6, 7, 8):
        crash(node, actor)
        assert berth.call(actor).count == count
        until_saved(berth, actor)
    berth.suspend(actor)

    berth.resume(actor, Source.PREVIOUS)
    assert berth.call(actor).count == 3


def test_a_save_that_caught_a_program_on_its_way_out_ends_crashed_with_a_way_back(berth, node):
    actor = berth.actor()
    berth.count_to(actor, 2)
    berth.suspend(actor)
    berth.call(actor).process.condition = Condition(exits_after_s=SETTLE_S + 3)
    until_saved(berth, actor)
    crash(node, actor)

    while actor.state is not State.CRASHED:
        berth.call(actor)
        berth.until(lambda: not actor.status.instances)
    assert len(node.host.saves) > 2

    berth.resume(actor, Source.PREVIOUS)
    assert berth.call(actor).count == 3


def test_a_save_that_its_agent_never_reported_is_deleted(berth, node):
    actor = actor_of(berth, saveEvery="never")
    berth.call(actor)
    berth.until(lambda: node.host.saves)
    node.cut_off = True
    berth.until(lambda: node.host.saves[0] in node.host.snapshots)
    node.crash()
    node.cut_off = False
    node.start()

    berth.suspend(actor)

    berth.settle()
    assert list(node.host.snapshots) == [actor.status.snapshot.id]
