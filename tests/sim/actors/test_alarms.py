"""Alarms fire at least once, and cost nothing while their actor sleeps."""

import pytest

from berth.kinds.actor import alarms
from berth.kinds.actor.alarms import MAX_ALARMS, MAX_TRIES
from berth.kinds.actor.requests import AlarmAsked, CancelAlarmAsked
from berth.model.api.status import State
from berth.model.errors import Conflict, NotFound


def set_alarm(berth, actor, delay_s, name="tick", path="/tick"):
    berth.server.step(AlarmAsked(actor.key, name, delay_s, path))
    berth.until(lambda: True)
    return berth.world.now + delay_s


def fired(berth):
    return [alarm.name for alarm, _ in berth.courier.answered]


def test_an_alarm_wakes_an_actor_that_was_out_of_memory_and_fires_once(berth, node):
    actor = berth.actor()
    at = set_alarm(berth, actor, 100)
    berth.wait(98)
    assert actor.key not in berth.server.cluster.objects
    assert [each.name for each in actor.status.alarms] == ["tick"]

    berth.until(lambda: not actor.status.alarms)
    berth.wait(30)

    ((_, fired_at),) = berth.courier.answered
    assert at - 0.1 <= fired_at < at + 3
    assert actor.state is State.RUNNING


def test_an_alarm_reaches_an_actor_that_is_frozen(berth, node):
    berth.template(idle={"freezeAfter": "1s", "suspendAfter": "never"}).becomes(State.READY)
    attempt = berth.call(actor := berth.actor()).attempt
    set_alarm(berth, actor, 20)
    actor.becomes(State.FROZEN)

    berth.until(lambda: fired(berth))

    assert berth.courier.answered[0][0].attempt == attempt


@pytest.mark.parametrize("victim", ["server", "agent"])
@pytest.mark.parametrize("after_s", [0, 1, 1.02, 1.05, 1.1, 1.3])
def test_an_alarm_outlasts_a_crash_at_any_moment(berth, node, victim, after_s):
    set_alarm(berth, actor := berth.actor(), 1)
    berth.wait(after_s)

    (berth.server if victim == "server" else node).crash(8)

    berth.until(lambda: not actor.status.alarms)
    assert fired(berth)


def test_a_refused_alarm_is_retried_with_a_bound_and_then_shown(berth, node):
    set_alarm(berth, actor := berth.actor(), 0, path="/broken")

    berth.until(lambda: "AlarmFailed" in actor.events, within_s=600)
    berth.suspend(actor)
    berth.wait(400)

    (alarm,) = actor.status.alarms
    assert (alarm.failed, alarm.failures, alarm.problem) == (True, MAX_TRIES, "It got 500.")
    assert (len(fired(berth)), actor.state) == (MAX_TRIES, State.SUSPENDED)


def test_an_alarm_can_be_moved_or_cancelled(berth, node):
    actor = berth.actor()
    for name, delay_s in (("moved", 5), ("cancelled", 5), ("moved", 50)):
        set_alarm(berth, actor, delay_s, name)
    berth.server.step(CancelAlarmAsked(actor.key, "cancelled"))
    with pytest.raises(NotFound):
        berth.server.step(CancelAlarmAsked(actor.key, "cancelled"))

    berth.wait(40)
    assert actor.state is State.SUSPENDED
    berth.wait(20)
    assert fired(berth) == ["moved"]


def test_an_alarm_that_is_set_again_while_it_fires_stays(berth, node):
    berth.call(actor := berth.actor())
    set_alarm(berth, actor, 0)
    berth.server.step(AlarmAsked(actor.key, "tick", 10, "/tick"))

    berth.wait(20)

    assert fired(berth) == ["tick", "tick"]


def test_an_actor_has_a_bounded_number_of_alarms(berth, node):
    actor = berth.actor()
    for number in range(MAX_ALARMS):
        set_alarm(berth, actor, 1000, f"a{number}")

    with pytest.raises(Conflict, match="the most"):
        set_alarm(berth, actor, 1000)
    set_alarm(berth, actor, 2000, "a0")


def test_the_alarm_of_a_crashed_actor_waits_until_it_is_resumed(berth, node):
    berth.template(recovery={"maxFailures": 1}).becomes(State.READY)
    node.host.kill(berth.call(actor := berth.actor()).attempt, 1)
    set_alarm(berth, actor.becomes(State.CRASHED), 1)
    berth.wait(30)
    assert "crashed" in actor.status.alarms[0].problem
    assert berth.server.stored(actor.key).due_at is None

    berth.resume(actor)

    berth.until(lambda: fired(berth))


def test_a_crowd_of_alarms_waits_in_the_store_and_all_fire(berth, node, monkeypatch):
    monkeypatch.setattr(alarms, "MAX_WAITING_ACTORS", 2)
    pool = berth.pool(workers=1)
    actors = [berth.actor(f"a{number}") for number in range(8)]
    for actor in actors:
        set_alarm(berth, actor, 5, actor.key.name)

    def all_have_fired():
        assert pool.status.waiting <= 2
        return len(set(fired(berth))) == len(actors)

    berth.until(all_have_fired, within_s=120)
