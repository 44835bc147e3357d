"""What the server tells a supplier of nodes."""

import pytest

from berth.core.scheduling.needs import needs
from berth.model.api.status import Reason, State
from berth.model.errors import Unavailable
from tests.sim.cluster.test_restoring import back_up, confirm, restore
from tests.sim.harness.cluster import LEASE_S


def wanted(berth):
    berth.settle()
    found = needs(berth.server.cluster)
    assert needs(berth.server.cluster) == found
    return [(need.copies, [(part.count, part.claims["cpu"]) for part in need.parts]) for need in found.waiting]


def test_only_as_much_as_has_quota_asks_for_nodes(berth):
    berth.queue(cpu="5")
    for n in range(4):
        berth.job(f"j{n}", resources={"cpu": "2"}, queue="q")
    berth.job("huge", resources={"cpu": "6"}, queue="q")
    berth.job("astray", resources={"cpu": "1"}, queue="missing")

    assert wanted(berth) == [(2, [(1, 2000)])]


def test_work_behind_the_head_of_a_strict_queue_that_lacks_quota_asks_for_none(berth):
    berth.add_node("n1", cpu="3")
    berth.queue(cpu="5", spec={"order": "strict"})
    for name, cpu in (("running", "3"), ("head", "4"), ("behind", "1")):
        berth.wait(0.01)
        berth.job(name, "exit 0 10000", {"cpu": cpu}, queue="q")
    berth.add_node("n2", cpu="4")

    assert wanted(berth) == []


def test_actors_ask_for_no_more_than_their_pool_has_workers(berth):
    berth.add_node("n1", cpu="1")
    berth.pool(workers=1)
    berth.template(resources={"cpu": "1"}).becomes(State.READY)
    berth.job("hog", "exit 0 10000", {"cpu": "1"}).becomes(State.RUNNING)
    for name in "ab":
        berth.send(berth.actor(name))
    berth.wait(1)

    assert [need.copies for need in needs(berth.server.cluster).waiting] == [1]


def test_a_gang_asks_whole_and_spends_nothing_however_slow_its_nodes_are(berth):
    gang = berth.job(resources={"cpu": "2"}, count=2, recovery={"maxFailures": 1})
    berth.add_node("n1", cpu="2")
    berth.wait(3600)
    assert (wanted(berth), gang.status.reason, gang.attempts) == ([(1, [(2, 2000)])], Reason.NO_CAPACITY, [])

    berth.add_node("n2", cpu="2")

    gang.becomes(State.SUCCEEDED)
    assert wanted(berth) == []


def test_a_restored_database_calls_no_node_idle_until_it_is_confirmed(berth, node):
    restore(berth, back_up(berth))
    with pytest.raises(Unavailable, match="restored from a backup"):
        needs(berth.server.cluster)
    berth.wait(3 * LEASE_S)
    confirm(berth)
    assert wanted(berth) == []
