"""A rollout moves a template's actors to its newest revision."""

import pytest

from berth.agent.machine.effects import Start
from berth.core.status.explain import explain
from berth.kinds.actor.record import Source
from berth.kinds.actor.requests import NameAsked, RollBackAsked
from berth.kinds.actor.revisions import revisions
from berth.kinds.actor.rollout_requests import RolloutAsked
from berth.kinds.service.handlers import ServiceRestartAsked
from berth.kinds.stream.handlers import StreamRestartAsked
from berth.model.api.status import Reason, State
from berth.model.errors import Conflict
from tests.sim.harness.cluster import AWAKE, document, task


def revise(berth, script="serve v2", **fields):
    return berth.apply(document("ActorTemplate", "counter", task=task(script) | fields, idle=AWAKE)).becomes(
        State.READY
    )


def roll_out(berth, template, *, wipe=True, **options):
    plan = (event := RolloutAsked(template.key, wipe=wipe, **options)).plan(berth.server.cluster)
    berth.server.step(event)
    return plan


def finish(berth, template):
    berth.until(lambda: template.status.reason is not Reason.UPDATING, within_s=200)


def awake(berth, count):
    actors = [berth.actor(f"a{number}") for number in range(count)]
    for actor in actors:
        berth.call(actor)
    return actors


def asleep(berth, name="sleeper"):
    berth.count_to(actor := berth.actor(name), 3)
    berth.suspend(actor)
    berth.settle()
    return actor


def test_a_sleeping_actor_is_not_touched_and_moves_at_its_next_wake(berth, node):
    actor = asleep(berth)
    row = berth.server.rows[actor.key]

    roll_out(berth, template := revise(berth))
    finish(berth, template)
    assert berth.server.rows[actor.key] == row
    assert (actor.status.revision, actor.status.next_revision) == (1, 2)

    request = berth.call(actor)
    berth.settle()
    assert (request.count, request.process.launch.task.command) == (1, ("serve", "v2"))
    assert (actor.status.revision, actor.status.next_revision, actor.status.rollbacks) == (2, None, 0)


def test_an_actor_with_no_volume_is_wiped_only_if_that_is_asked_or_it_has_never_run(berth, node):
    sleeper, unused, (running,) = asleep(berth), berth.actor("unused"), awake(berth, 1)

    (move,) = roll_out(berth, template := revise(berth), wipe=False).moves
    berth.wait(100)

    assert (move.skipped, move.actors, move.keeps) == (True, 3, [])
    assert [berth.call(each).count for each in (sleeper, running, unused)] == [4, 2, 1]
    berth.settle()
    assert [each.status.revision for each in (sleeper, running, unused)] == [1, 1, 2]
    assert (template.status.updated, template.status.reason) == (1, None)


def test_awake_actors_move_a_few_at_a_time_and_no_request_fails(berth, node):
    berth.pool(workers=12)
    actors, requests, away = awake(berth, 12), [], set()
    before = [node.host.processes[each.attempt] for each in actors]
    roll_out(berth, template := revise(berth))

    while template.status.reason is Reason.UPDATING:
        requests.append(berth.send(actors[len(requests) % 12], takes_s=0.3))
        for _ in range(10):
            berth.wait(0.01)
            away.add(sum(each.state is not State.RUNNING for each in actors))

    berth.until(lambda: all(each.status for each in requests))
    assert {each.status for each in requests} == {200}
    assert {each.status.revision for each in actors} == {2}
    assert 1 < max(away) <= 3
    assert {each.code for each in before} == {143}


def test_a_frozen_actor_is_thawed_for_its_signal_and_a_long_request_is_waited_for(berth, node):
    berth.template(idle={"freezeAfter": "1s", "suspendAfter": "never"}).becomes(State.READY)
    busy, frozen = awake(berth, 2)
    template, process = revise(berth), node.host.processes[frozen.becomes(State.FROZEN).attempt]
    request = berth.send(busy, takes_s=40)
    berth.wait(5)

    roll_out(berth, template)
    finish(berth, template)

    assert (request.status, process.code, process.frozen) == (200, 143, False)
    assert [each.status.revision for each in (busy, frozen)] == [2, 2]


def test_a_start_that_fails_stops_the_rollout_and_the_waiting_request_is_served_as_before(berth, node):
    first, second = asleep(berth, "a"), asleep(berth, "b")
    roll_out(berth, template := revise(berth))
    node.host.fail_next(Start, Reason.START_FAILED, "it cannot read its data")

    assert [berth.call(each).count for each in (first, second)] == [4, 4]
    assert template.status.reason is Reason.ROLLOUT_FAILED
    assert "it cannot read its data" in template.status.message

    roll_out(berth, template)
    finish(berth, template)
    assert [each.status.revision for each in (first, second)] == [2, 2]


def test_a_revision_that_dies_soon_after_it_is_ready_reaches_one_actor_and_is_undone(berth, node):
    sleeper, actors = asleep(berth), awake(berth, 4)
    attempts = {each.key: each.attempt for each in actors}
    roll_out(berth, template := revise(berth, "exit 1 3"))
    berth.wait(30)
    assert template.status.reason is Reason.ROLLOUT_FAILED
    (victim,) = (each for each in actors if each.status.revision == 2)

    roll_out(berth, template, undo=True)
    finish(berth, template)

    assert berth.call(victim).process.launch.task.command == ("serve",)
    assert all(each.attempt == attempts[each.key] for each in actors if each is not victim)
    assert berth.call(sleeper).count == 4
    assert (template.status.revision, template.status.updated, template.status.reason) == (1, 5, None)
    assert berth.server.view(template.key).spec.task.command == ("serve",)


def test_a_finished_rollout_can_be_undone_although_no_actor_has_the_old_revision(berth, node):
    (actor,) = awake(berth, 1)
    roll_out(berth, template := revise(berth))
    finish(berth, template)
    for _ in range(3):
        berth.suspend(actor)
        berth.call(actor)
    berth.server.crash(1)
    berth.until(lambda: True)

    roll_out(berth, template, undo=True)
    finish(berth, template)

    assert actor.status.revision == 1
    assert len(revisions(berth.server.cluster)) == 2


def test_there_is_no_undo_without_an_earlier_revision(berth, node):
    with pytest.raises(Conflict, match="no earlier revision"):
        roll_out(berth, revise(berth), undo=True)


def test_a_rollout_waits_for_the_trial_run_and_ends_with_a_spec_that_never_worked(berth, node):
    (actor,) = awake(berth, 1)
    roll_out(berth, berth.template(script="hang"))
    berth.wait(20)
    revise(berth)
    berth.wait(20)

    assert (berth.call(actor).count, actor.status.revision) == (2, 1)


def test_an_actor_that_returns_with_its_node_after_the_rollout_is_moved_too(berth, node):
    (actor,) = awake(berth, 1)
    template = revise(berth)
    node.cut_off = True
    actor.becomes(State.SUSPENDED)
    roll_out(berth, template)
    berth.wait(5)

    node.cut_off = False

    berth.until(lambda: actor.status.revision == 2)
    assert "Recovered" in actor.events


def test_a_crashed_actor_gets_the_new_revision(berth, node):
    berth.template(recovery={"maxFailures": 1}).becomes(State.READY)
    node.host.kill(berth.call(actor := berth.actor()).attempt, 1)
    actor.becomes(State.CRASHED)

    roll_out(berth, revise(berth))

    assert berth.call(actor).status == 200
    assert actor.becomes(State.RUNNING).status.revision == 2


@pytest.mark.parametrize("way", ["previous", "named"])
def test_an_actor_that_a_user_takes_back_stays_there(berth, node, way):
    actor = asleep(berth)
    berth.server.step(NameAsked(actor.key, "early"))
    roll_out(berth, revise(berth))
    berth.call(actor)

    if way == "named":
        berth.server.step(RollBackAsked(actor.key, "early"))
        actor.becomes(State.SUSPENDED)
    else:
        berth.suspend(actor)
        berth.resume(actor, Source.PREVIOUS)
    berth.wait(100)

    assert (berth.call(actor).count, actor.status.revision) == (4, 1)


@pytest.mark.parametrize("update", ["replace", "rolling"])
def test_a_service_is_restarted_and_scaling_does_not_call_that_off(berth, node, update):
    before = (service := berth.service(replicas=2, update=update).becomes(State.RUNNING)).attempts

    berth.server.step(ServiceRestartAsked(service.key))
    berth.service(replicas=3, update=update)
    berth.settle()

    assert len(set(service.attempts) - set(before)) == len(service.attempts) == 3


def test_a_stream_is_restarted(berth, node):
    before = (stream := berth.stream(a=2).becomes(State.RUNNING)).attempts

    berth.server.step(StreamRestartAsked(stream.key))
    berth.settle()

    assert len(set(stream.attempts) - set(before)) == len(stream.attempts) == 2


def why(berth, thing):
    return explain(berth.server.cluster, berth.server.view(thing.key), berth.server.stored(thing.key))


def test_the_advice_names_the_template_as_one_since_a_bare_name_is_a_service(berth, node):
    actor, template = asleep(berth), revise(berth)
    assert "`berth rollout restart template counter`" in why(berth, template).advice

    roll_out(berth, template)
    node.host.fail_next(Start, Reason.START_FAILED)
    berth.call(actor)

    assert "`berth rollout undo template counter`" in why(berth, template).advice


def test_a_changed_env_alone_does_not_wipe_an_actor_with_no_volume_and_why_says_what_applies_it(berth, node):
    template = revise(berth)
    berth.call(berth.actor(env={"A": "1"}))
    actor = berth.actor(env={"A": "2"})
    berth.settle()

    assert [(move.actors, move.skipped) for move in roll_out(berth, template, wipe=False).moves] == [(1, True)]
    assert any("`berth actor resume a --fresh`" in line for line in why(berth, actor).lines)

    berth.suspend(actor)
    berth.resume(actor, Source.FRESH)
    assert berth.call(actor).process.launch.task.env == {"A": "2"}
