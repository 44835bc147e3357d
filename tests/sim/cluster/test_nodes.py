"""Whom a node obeys, and whom the server lets in."""

from msgspec.structs import replace

from berth.model.api.status import State
from berth.model.link import messages
from berth.model.link.messages import Orders, Welcome
from tests.sim.harness.cluster import Berth
from tests.sim.harness.node import Node


def running_job():
    berth = Berth()
    node = berth.add_node("n1")
    backup = dict(berth.server.rows)
    berth.job(script="exit 0 1000").becomes(State.RUNNING)
    return berth, node, backup


def restart_with(berth, rows):
    berth.server.crash()
    berth.server.rows = rows
    berth.server.live = set(rows)
    berth.server.start()


def test_an_empty_database_does_not_wipe_a_node():
    berth, node, _ = running_job()

    restart_with(berth, {})
    berth.until(lambda: node.refusal)

    assert "another cluster" in node.refusal
    assert [process.alive for process in node.host.processes.values()] == [True]


def test_an_older_database_does_not_wipe_a_node():
    berth, node, backup = running_job()

    restart_with(berth, backup)
    berth.until(lambda: node.refusal)

    assert "older" in node.refusal
    assert [process.alive for process in node.host.processes.values()] == [True]


def test_an_older_database_is_refused_even_after_it_has_moved_on():
    berth, node, backup = running_job()
    node.cut_off = True
    restart_with(berth, backup)
    for n in range(50):
        berth.config(value=str(n))

    node.cut_off = False
    berth.until(lambda: node.refusal)

    assert [process.alive for process in node.host.processes.values()] == [True]


def test_a_node_that_merely_reconnects_costs_no_write(berth, node):
    berth.service().becomes(State.RUNNING)
    berth.settle()
    rows = dict(berth.server.rows)

    berth.server.crash(restart_after_s=1)
    berth.wait(10)

    assert node.machine.joined
    assert berth.server.rows == rows


def test_large_launches_come_in_several_frames_and_all_start(berth, node, monkeypatch):
    monkeypatch.setattr(messages, "LAUNCH_CHARS_PER_FRAME", 1500)
    node.cut_off = True
    service = berth.service(replicas=10, env={"LARGE": "x" * 1000})
    berth.wait(1)

    node.cut_off = False
    service.becomes(State.RUNNING)

    arrived = [event.frame.message for _, who, event in berth.world.trace if who == "n1" and hasattr(event, "frame")]
    orders = [each.everything if isinstance(each, Welcome) else each for each in arrived]
    assert max(len(each.orders) for each in orders if isinstance(each, Orders)) == 2
    assert len(node.host.starts) == 10


def test_a_second_agent_cannot_take_a_name_in_use(berth, node):
    job = berth.job(script="exit 0 1000").becomes(State.RUNNING)
    attempt = job.attempt

    impostor = Node(berth.world, berth.server, replace(node.info, installation="another"), {}, berth.referee.auditor)
    berth.until(lambda: impostor.refusal)

    assert "Another agent" in impostor.refusal
    assert node.machine.joined
    assert job.attempt == attempt


def test_what_the_journal_has_lost_is_swept_by_name(berth, node):
    job = berth.job(script="exit 0 1000").becomes(State.RUNNING)
    first = job.attempt

    node.crash(restart_after_s=1)
    node.journal.clear()
    berth.wait(2)
    berth.settle()

    assert list(node.host.processes) == [job.attempt] != [first]
