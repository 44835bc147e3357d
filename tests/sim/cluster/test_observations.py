"""What the meters make of the core's outcomes, in a time that the test controls."""

import pytest

from berth.model.api.status import Reason, State
from berth.model.attempts import Phase
from berth.model.names import Kind
from berth.server.metrics.meters import Meters


@pytest.fixture
def meters(berth):
    meters, referee = Meters(), berth.server.on_commit
    berth.server.on_commit = lambda outcome: (referee(outcome), meters.record_outcome(outcome))
    return meters


def test_a_gang_waits_once_for_as_long_as_the_job_before_it_runs(berth, meters):
    berth.add_node("n1")
    berth.queue(cpu="3")
    berth.job("first", "exit 0 20", {"cpu": "1"}, queue="q").becomes(State.RUNNING)
    berth.job("gang", "exit 0 5", {"cpu": "1"}, queue="q", count=3).becomes(State.SUCCEEDED)
    berth.settle()

    waits, running = meters.queue_waits["q"], meters.phases[Kind.JOB, Phase.RUNNING]
    assert (waits.up_to(0.1), waits.up_to(30), waits.total_s) == (1, 2, pytest.approx(20, abs=1))
    assert (running.up_to(30), running.total_s) == (4, pytest.approx(20 + 3 * 5, abs=2))
    assert not +meters.resubmits


def test_a_lost_node_costs_a_resubmit_and_neither_an_update_nor_a_servers_restart_does(berth, meters):
    nodes = {name: berth.add_node(name) for name in ("n1", "n2")}
    berth.service().becomes(State.RUNNING)
    web = berth.service(env={"NEW": "yes"})
    berth.settle()
    nodes[lost := web.nodes[0]].cut_off = True
    berth.until(lambda: web.nodes not in ([], [lost]))
    berth.server.crash(restart_after_s=0.1)
    berth.until(lambda: web.state is State.RUNNING)

    assert +meters.resubmits == {(Kind.SERVICE, Reason.NODE_LOST): 1}
    assert +meters.endings == {(Kind.SERVICE, Reason.STOPPED): 1, (Kind.SERVICE, Reason.NODE_LOST): 1}
    berth.heal()
