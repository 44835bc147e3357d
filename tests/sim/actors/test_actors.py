"""Actors' stories, on the real cores and fake hosts."""

import pytest

from berth.agent.machine.effects import Checkpoint, Destroy, Start
from berth.agent.machine.events import LeaveAsked
from berth.kinds.actor import wakes
from berth.kinds.actor.record import Source
from berth.kinds.actor.requests import ResumeAsked
from berth.model.api.status import Reason, State
from berth.model.errors import Conflict, Invalid
from berth.model.names import Kind
from tests.sim.harness.cluster import LEASE_S, document


def saved_actor(berth, name="a", count=5):
    actor = berth.actor(name)
    berth.count_to(actor, count)
    assert berth.suspend(actor) is None
    return actor


def test_an_actor_is_born_suspended_and_keeps_its_memory(berth, node):
    actor = berth.actor()
    assert actor.state is State.SUSPENDED

    berth.count_to(actor, 3)
    berth.suspend(actor)

    berth.until(lambda: actor.key not in berth.server.cluster.objects)
    assert berth.call(actor).count == 4


def test_requests_that_wait_together_share_one_wake(berth, node):
    actor = berth.actor()
    started = len(node.host.starts)

    requests = [berth.send(actor) for _ in range(20)]
    berth.until(lambda: all(request.status for request in requests))

    assert sorted(request.count for request in requests) == list(range(1, 21))
    assert len(node.host.starts) == started + 1


def test_failed_restore_crashes_the_actor_and_frees_the_worker(berth, node):
    berth.pool(workers=1)
    actor, other = saved_actor(berth), berth.actor("b")
    node.host.fail_next(Start, Reason.RESTORE_FAILED, "exit status 128", times=2)

    assert berth.call(actor).status == 502
    assert (actor.state, actor.status.reason) == (State.CRASHED, Reason.RESTORE_FAILED)
    assert "exit status 128" in actor.status.message
    assert berth.busy_workers() == 0
    assert berth.call(other).status == 200
    assert berth.call(actor).status == 502
    assert berth.resume(actor) is None
    assert berth.call(actor).count == 6


def test_one_failed_restore_goes_unnoticed_by_the_request(berth, node):
    actor = saved_actor(berth)
    node.host.fail_next(Start, Reason.RESTORE_FAILED)

    assert berth.call(actor).count == 6


def test_a_restore_that_hangs_ends_in_crashed_with_nobody_waiting(berth, node):
    actor = saved_actor(berth)
    node.host.fail_next(Start, None, times=2)

    assert berth.call(actor).status == 503
    assert actor.becomes(State.CRASHED, within_s=300).status.reason is Reason.RESTORE_FAILED


def test_a_killed_sandbox_rolls_back_and_says_so(berth, node):
    actor = saved_actor(berth)
    berth.count_to(actor, 7)

    node.host.kill(actor.attempt)

    assert actor.becomes(State.SUSPENDED).status.reason is Reason.ROLLED_BACK
    assert "RolledBack" in actor.events
    assert berth.call(actor).count == 6
    assert actor.status.rollbacks == 1


def test_a_suspend_during_which_the_sandbox_dies_does_not_claim_success(berth, node):
    actor = saved_actor(berth)
    berth.count_to(actor, 7)
    node.host.fail_next(Checkpoint, None)
    berth.world.later(1, node.host.kill, actor.attempt)

    assert "Rolled back" in berth.suspend(actor).message
    assert berth.call(actor).count == 6


def test_a_failed_checkpoint_leaves_the_actor_running(berth, node):
    actor = berth.actor()
    berth.count_to(actor, 3)
    node.host.fail_next(Checkpoint, message="No space left on device")

    assert "No space left" in berth.suspend(actor).message
    assert (actor.state, actor.status.reason) == (State.RUNNING, Reason.SUSPEND_FAILED)
    assert berth.call(actor).count == 4


def test_failing_to_delete_an_old_snapshot_fails_no_suspend(berth, node):
    actor = saved_actor(berth, count=1)
    first = actor.status.snapshot.id
    node.host.fail_next("discard", times=2)

    for count in (2, 3):
        berth.count_to(actor, count)
        assert berth.suspend(actor) is None

    berth.wait(1)
    assert first in node.host.snapshots
    berth.until(lambda: first not in node.host.snapshots)


def test_resume_can_go_back_one_snapshot_or_start_afresh(berth, node):
    actor = saved_actor(berth, count=2)
    berth.count_to(actor, 5)
    berth.suspend(actor)
    unfit = actor.status.snapshot.id
    node.host.fail_next(Start, Reason.SNAPSHOT_UNFIT, "another CPU")

    assert berth.call(actor).reason == Reason.SNAPSHOT_UNFIT
    assert berth.resume(actor, Source.PREVIOUS) is None
    assert berth.call(actor).count == 3
    assert unfit in node.host.snapshots

    with pytest.raises(Conflict, match="Suspend it first"):
        berth.resume(actor, Source.FRESH)
    berth.suspend(actor)
    assert berth.resume(actor, Source.FRESH) is None
    assert berth.call(actor).count == 1


def test_an_unfit_golden_snapshot_is_retaken_and_crashes_nobody(berth, node):
    template, actor = berth.template(start="clone").becomes(State.READY), berth.actor()
    golden = template.status.snapshot.id
    node.host.fail_next(Start, Reason.SNAPSHOT_UNFIT, "the host was upgraded")

    assert berth.call(actor).count == 1
    assert template.becomes(State.READY).status.snapshot.id != golden


def test_three_actors_share_two_workers_for_a_hundred_rounds(berth, node):
    berth.pool(workers=2)
    actors = [berth.actor(name) for name in "abc"]

    for turn in range(1, 101):
        assert [berth.call(actor).count for actor in actors] == [turn] * 3


def test_the_least_recently_used_idle_actor_is_evicted(berth, node):
    berth.pool(workers=3)
    a, b, c, d = (berth.actor(name) for name in "abcd")
    for actor in (a, b, c, b, a):
        berth.call(actor)
    berth.send(c, takes_s=20)

    berth.call(d)

    assert [actor.state for actor in (a, b, c)] == [State.RUNNING, State.SUSPENDED, State.RUNNING]


def test_eviction_makes_room_in_memory_too_and_takes_the_fewest(berth):
    berth.add_node("n1", memory="1Gi")
    berth.pool("other", workers=5)
    berth.template("small", resources={"memory": "128Mi"}, pool="other").becomes(State.READY)
    berth.template("large", resources={"memory": "768Mi"}).becomes(State.READY)
    small, large, newcomer = berth.actor("s", "small"), berth.actor("l", "large"), berth.actor("n", "large")
    berth.call(small)
    berth.call(large)

    assert berth.call(newcomer).status == 200
    assert (small.state, large.state) == (State.RUNNING, State.SUSPENDED)


def test_a_full_pool_and_line_do_not_disturb_running_actors(berth, node, monkeypatch):
    monkeypatch.setattr(wakes, "MAX_WAITING_ACTORS", 2)
    berth.pool(workers=1)
    holder, *waiting, late = (berth.actor(name) for name in "abcd")
    berth.send(holder, takes_s=100)
    holder.becomes(State.RUNNING)
    requests = [berth.send(actor) for actor in waiting]
    waiting[-1].becomes(State.PENDING)

    assert berth.call(late).status == 503
    assert berth.call(holder).status == 200
    assert "no free worker" in waiting[0].status.message
    berth.until(lambda: all(request.status for request in requests))
    assert {(request.status, request.reason) for request in requests} == {(503, Reason.NO_CAPACITY)}
    assert waiting[0].becomes(State.SUSPENDED).status.reason is None


def test_a_pool_that_shrinks_suspends_its_idle_actors(berth, node):
    actors = [berth.actor(name) for name in "abc"]
    for actor in actors:
        berth.call(actor)

    berth.pool(workers=1)
    berth.settle()

    assert [actor.state for actor in actors] == [State.SUSPENDED, State.SUSPENDED, State.FROZEN]


def test_an_idle_actor_freezes_then_suspends_and_thaws_without_the_server(berth, node):
    berth.template(idle={"freezeAfter": "1s", "suspendAfter": "10s"}).becomes(State.READY)
    actor = berth.actor()
    berth.call(actor)
    actor.becomes(State.FROZEN, within_s=1.1)

    berth.server.crash(restart_after_s=1)
    request = berth.send(actor)
    berth.wait(0.01)

    assert request.count == 2
    actor.becomes(State.SUSPENDED, within_s=11)


def test_a_server_killed_mid_resume_leaves_one_instance(berth, node):
    actor = saved_actor(berth)
    request = berth.send(actor)
    actor.becomes(State.RESUMING)

    berth.server.crash(restart_after_s=1)
    berth.until(lambda: request.status, within_s=3)

    assert request.count == 6
    assert len(node.host.processes) == 1


def test_a_cut_off_actor_is_frozen_and_then_recovered_with_its_memory(berth, node):
    actor = saved_actor(berth)
    berth.count_to(actor, 7)
    process = node.host.processes[actor.attempt]

    node.cut_off = True
    assert actor.becomes(State.SUSPENDED).status.reason is Reason.NODE_LOST
    assert process.frozen
    assert not node.router.serving()
    assert berth.thing(Kind.NODE, "n1").state is State.UNKNOWN

    node.cut_off = False
    assert berth.call(actor).count == 8
    assert (actor.status.reason, actor.status.rollbacks) == (None, 0)


def test_a_server_outage_longer_than_the_lease_loses_nothing(berth, node):
    actor = berth.actor()
    berth.count_to(actor, 3)

    berth.server.crash(restart_after_s=10 * LEASE_S)
    berth.wait(10 * LEASE_S)

    assert berth.call(actor).count == 4
    assert "RolledBack" not in actor.events


def test_delete_returns_though_the_node_cannot_clean_up(berth, node):
    actor = berth.actor()
    berth.call(actor)
    attempt = actor.attempt
    node.host.fail_next(Destroy, times=9)

    berth.delete(actor)

    assert berth.thing(Kind.NODE, "n1").status.lost == [attempt]
    assert berth.busy_workers() == 0


def test_a_leaving_node_saves_its_actors(berth, node):
    actor = berth.actor()
    berth.count_to(actor, 7)

    node.tell(LeaveAsked())
    berth.until(lambda: node.machine is None)

    assert (actor.state, actor.status.reason, node.host.processes) == (State.SUSPENDED, None, {})
    node.start()
    assert berth.call(actor).count == 8


def test_a_node_that_leaves_while_cut_off_saves_its_actors_all_the_same(berth, node):
    actor = berth.actor()
    berth.count_to(actor, 7)
    node.cut_off = True
    actor.becomes(State.SUSPENDED)

    node.tell(LeaveAsked())
    berth.until(lambda: node.machine is None)
    berth.heal()

    assert berth.call(actor).count == 8


def test_changing_or_deleting_a_template_leaves_its_actors_alone(berth, node):
    old = berth.actor("old")
    template = berth.template(script="serve v2").becomes(State.READY)
    new = berth.actor("new")
    berth.delete(template)

    commands = [node.host.processes[berth.call(actor).attempt].launch.task.command for actor in (old, new)]

    assert commands == [("serve",), ("serve", "v2")]
    assert "image" in node.retained


def test_actors_of_a_broken_template_say_so_and_follow_its_mending(berth, node):
    template = berth.template(script="missing")
    actor = berth.actor()
    assert actor.status.reason is Reason.WAITING_FOR_TEMPLATE

    assert berth.call(actor).status == 502
    assert (template.state, actor.status.reason) == (State.FAILED, Reason.TEMPLATE_FAILED)

    berth.template(script="serve")
    assert berth.call(actor).status == 200


def test_a_template_for_gvisor_never_falls_back(berth):
    node = berth.add_node("n1", runtimes=["process"])

    status = berth.template().status

    assert (status.state, status.reason) == (State.PENDING, Reason.NO_CAPACITY)
    assert "no gvisor runtime" in status.message
    assert node.host.starts == []


def test_an_apply_that_is_refused_changes_nothing(berth, node):
    berth.actor("Taken")
    fine = document("Actor", "fine", template="counter")

    with pytest.raises(Invalid, match='Did you mean "counter"'):
        berth.apply(fine, document("Actor", "b", template="countre"))
    with pytest.raises(Invalid, match="whatever their letter case"):
        berth.apply(fine, document("Actor", "taken", template="counter"))

    assert not berth.thing(Kind.ACTOR, "fine").exists


def test_deleting_an_actor_answers_all_who_wait_for_it(berth, node):
    berth.pool(workers=0)
    actor = berth.actor()
    request = berth.send(actor)
    berth.server.step(ResumeAsked(actor.key))
    berth.wait(1)

    berth.delete(actor)
    berth.wait(1)

    assert request.status == 404
    assert "was deleted" in berth.server.conclusions[-1].error.message


def test_a_fresh_start_that_fails_leaves_the_actor_as_it_was(berth, node):
    actor = saved_actor(berth, count=3)
    berth.template(script="missing").becomes(State.FAILED)

    assert "has failed" in berth.resume(actor, Source.FRESH).message
    assert berth.call(actor).count == 4
    berth.suspend(actor)
    berth.template(script="serve v3").becomes(State.READY)
    assert berth.call(actor).count == 5


def test_a_snapshot_is_restored_under_the_spec_that_it_was_taken_with(berth, node):
    actor = saved_actor(berth, count=3)
    berth.template(script="serve v2").becomes(State.READY)
    berth.resume(actor, Source.FRESH)
    berth.suspend(actor)

    berth.resume(actor, Source.PREVIOUS)

    assert node.host.processes[actor.attempt].launch.task.command == ("serve",)
    assert (berth.call(actor).count, actor.status.template_generation) == (4, 1)


def test_a_template_whose_snapshot_cannot_be_taken_fails(berth, node):
    node.host.fail_next(Checkpoint, times=2)

    assert berth.template(recovery={"maxFailures": 2}).becomes(State.FAILED).status.reason is Reason.SUSPEND_FAILED


def test_an_actor_whose_pool_is_gone_says_so(berth, node):
    pool = berth.pool("p", workers=1)
    berth.template(pool="p").becomes(State.READY)
    actor = berth.actor()

    berth.delete(pool)

    assert '"p" does not exist' in actor.status.message
