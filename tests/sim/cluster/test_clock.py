"""The time of day is set while the server runs."""

import pytest

from berth.core.events import ClockSet
from berth.model.api.status import State
from tests.sim.harness.cluster import document, task

DAY_S = 86_400
LONG = "exit 0 10000"


def set_clock(berth, time_of_day):
    berth.server.step(ClockSet(time_of_day - berth.world.now))


def cron(berth, schedule):
    return berth.apply(document("CronJob", "tick", schedule=schedule, job={"task": task("exit 0 1")}))


def stream(berth, schedule):
    return berth.stream(spec={"schedule": schedule, "timeLimit": "1s"}, a=1)


each_kind = pytest.mark.parametrize("scheduled", [cron, stream])


@each_kind
@pytest.mark.parametrize("days", [0, -1, -400])
def test_a_schedule_is_due_by_the_new_time(berth, node, scheduled, days):
    workload = scheduled(berth, "0 3 * * *")
    tick = workload.status.next_at.timestamp() + days * DAY_S

    set_clock(berth, tick - 10.3)

    berth.wait(9)
    assert (workload.status.next_at.timestamp(), len(node.host.starts)) == (tick, 0)
    berth.wait(5)
    assert (workload.status.next_at.timestamp(), len(node.host.starts)) == (tick + DAY_S, 1)


@each_kind
def test_of_the_ticks_that_are_stepped_over_one_is_run(berth, node, scheduled):
    workload = scheduled(berth, "0 3 * * *")
    tick = workload.status.next_at.timestamp()

    set_clock(berth, tick + 5.5 * DAY_S)

    berth.wait(60)
    assert (workload.status.next_at.timestamp(), len(node.host.starts)) == (tick + 6 * DAY_S, 1)


@each_kind
def test_a_step_back_does_not_repeat_the_last_tick(berth, node, scheduled):
    tick = scheduled(berth, "0 3 * * *").status.next_at.timestamp()
    for _ in range(2):
        set_clock(berth, tick - 5)
        berth.wait(30)
    assert len(node.host.starts) == 1


@pytest.mark.parametrize("step_s", [DAY_S, -DAY_S])
def test_leases_time_limits_and_ages_are_not_moved(berth, node, step_s):
    job = berth.apply(document("Job", "bounded", timeLimit="1m", task=task(LONG))).becomes(State.RUNNING)
    (before,) = job.status.instances

    set_clock(berth, berth.world.now + step_s)

    berth.wait(50)
    (after,) = job.status.instances
    assert (after.attempt, after.state) == (before.attempt, State.RUNNING)
    assert (after.since - before.since).total_seconds() == pytest.approx(step_s, abs=0.01)
    job.becomes(State.FAILED, within_s=20)
