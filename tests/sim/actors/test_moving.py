"""Work that moves between nodes: copies of snapshots, drains, and nodes that are lost or deleted."""

import pytest

from berth.agent.machine.effects import Checkpoint
from berth.agent.machine.events import LeaveAsked, ProblemsSeen
from berth.model.api.status import Reason, State
from berth.model.errors import BerthError, Conflict
from berth.model.link.messages import NodeProblem
from berth.model.names import Kind


@pytest.fixture
def actor(berth, node):
    """On n1, saved at 5, and awake at 7."""
    actor = berth.actor()
    berth.count_to(actor, 5)
    berth.suspend(actor)
    berth.count_to(actor, 7)
    berth.settle()
    return actor


@pytest.fixture
def other(berth, actor):
    return berth.add_node("n2")


def test_a_request_may_enter_at_any_node(berth, actor, other):
    assert berth.call(actor, via=other).count == 8

    berth.suspend(actor)
    berth.settle()

    assert berth.call(actor, via=other).count == 9
    assert actor.nodes == ["n1"]


def test_an_actor_whose_node_is_full_wakes_on_another(berth, actor, other):
    berth.suspend(actor)
    berth.service(node="n1", replicas=20).becomes(State.RUNNING)

    assert berth.call(actor).count == 8
    assert actor.nodes == ["n2"]


def test_an_actor_whose_node_dies_goes_on_from_its_snapshot_and_says_so(berth, node, actor, other):
    node.crash()
    node.host.reboot()

    assert berth.call(actor, via=other).count == 6
    assert actor.status.reason is Reason.NODE_LOST
    assert "RolledBack" in actor.events


def test_a_cut_off_actor_is_never_served_from_two_places(berth, node, actor, other):
    node.cut_off = True

    assert berth.call(actor, via=other).count == 6
    stale = berth.send(actor, via=node)
    berth.wait(1)
    assert stale.status is None

    node.cut_off = False
    berth.until(lambda: stale.status)
    assert stale.count == 7


@pytest.mark.parametrize("how", ["drain", "leave"])
def test_after_a_drain_or_a_shutdown_an_actor_goes_on_from_where_it_was(berth, node, actor, other, how):
    if how == "drain":
        berth.drain(node)
    else:
        node.tell(LeaveAsked())
        berth.until(lambda: node.machine is None)
    node.crash()
    berth.delete_node(node)

    assert berth.call(actor, via=other).count == 8
    assert actor.status.rollbacks == 0


def test_a_drain_says_so_if_an_actor_cannot_be_saved(berth, node, actor):
    node.host.fail_next(Checkpoint)

    with pytest.raises(BerthError, match="could not be suspended"):
        berth.drain(node)
    assert berth.call(actor).count == 8


def test_a_drain_moves_replicas_one_at_a_time(berth, node):
    service = berth.service(replicas=3).becomes(State.RUNNING)
    berth.add_node("n2")
    ready, check = [], berth.world.after_each_step
    berth.world.after_each_step = lambda: (check(), service.exists and ready.append(service.status.ready))

    berth.drain(node)

    assert (min(ready), service.becomes(State.RUNNING).nodes) == (2, ["n2"] * 3)


def test_a_drain_fails_for_a_snapshot_that_can_never_be_copied(berth, node, actor):
    berth.server.take_copy = lambda *_: True
    berth.suspend(actor)
    snapshot = actor.status.snapshot.id
    node.tell(ProblemsSeen([NodeProblem(snapshot, "It is damaged.", hopeless=True)]))

    with pytest.raises(BerthError, match="It is damaged"):
        berth.drain(node)


def test_a_shutdown_does_not_wait_for_a_snapshot_that_can_never_be_copied(berth, node, actor):
    berth.server.take_copy = lambda *_: True
    berth.suspend(actor)
    node.tell(LeaveAsked())
    berth.wait(5)
    assert node.machine

    node.tell(ProblemsSeen([NodeProblem(actor.status.snapshot.id, "It is missing.", hopeless=True)]))
    berth.wait(1)

    assert node.machine is None


def test_a_drain_does_not_vouch_for_a_silent_node(berth, node):
    berth.service().becomes(State.RUNNING)
    node.cut_off = True

    with pytest.raises(BerthError, match="has not confirmed"):
        berth.drain(node)


def test_a_server_restarted_with_a_shorter_lease_waits_out_the_longer(berth, node, actor, other):
    berth.server.crash()
    berth.server.lease_s = 60
    berth.server.start()
    berth.settle()
    berth.wait(1)
    node.cut_off = True

    berth.server.crash()
    berth.server.lease_s = 5
    berth.server.start()

    assert berth.call(actor, via=other).status == 503
    actor.becomes(State.SUSPENDED)
    assert berth.call(actor, via=other).count == 6


def test_draining_spends_no_budget(berth, node):
    other = berth.add_node("n2")
    service = berth.service(recovery={"maxFailures": 3})

    for leaving, staying in [(node, other), (other, node)] * 3:
        berth.drain(leaving)
        assert service.becomes(State.RUNNING).nodes == [staying.name]
        berth.uncordon(leaving)


def test_an_only_copy_is_dropped_only_by_force(berth, node, actor, other):
    with pytest.raises(Conflict, match="only copy"):
        berth.delete_node(node)
    berth.suspend(actor)
    node.crash()
    assert not actor.status.snapshot.stored
    berth.until(lambda: berth.server.cluster.nodes["n1"].link is None)
    waiting = berth.send(actor, via=other)
    assert 'only on node "n1"' in actor.becomes(State.PENDING).status.message
    with pytest.raises(Conflict, match="only copy"):
        berth.delete_node(node)

    berth.delete_node(node, force=True)
    berth.until(lambda: waiting.status)

    assert (waiting.count, actor.status.rollbacks) == (6, 1)
    assert not berth.thing(Kind.NODE, "n1").exists


def test_a_deleted_node_that_joins_again_brings_nothing_along(berth, node, actor, other):
    service = berth.service(node="n1").becomes(State.RUNNING)
    old = service.attempt

    berth.delete_node(node, force=True)
    berth.wait(5)
    berth.settle()

    assert list(node.host.processes) == service.attempts != [old]
    assert node.host.snapshots == {}


def test_a_template_says_that_it_waits_for_the_copy_of_its_golden_snapshot(berth, node, monkeypatch):
    with monkeypatch.context() as full_disk:
        full_disk.setattr(berth.server, "take_copy", lambda *_: False)
        template = berth.template(start="clone")
        berth.wait(10)
        assert template.status.state is State.STARTING
        assert "being copied to the server" in template.status.message

    assert template.becomes(State.READY).status.message is None


def test_a_node_that_shares_the_servers_folder_copies_nothing(berth):
    berth.add_node("n1", shares_store=True)
    actor = berth.actor()
    berth.call(actor)

    berth.suspend(actor)

    assert actor.status.snapshot.stored
    assert actor.key not in berth.server.cluster.objects


@pytest.mark.parametrize("server_restarts", [False, True])
def test_what_a_deleted_node_later_writes_to_the_servers_folder_goes_when_it_returns(berth, server_restarts):
    node = berth.add_node("n1", shares_store=True)
    actor = berth.actor()
    berth.call(actor)
    attempt, node.cut_off = actor.attempt, True
    berth.thing(Kind.NODE, "n1").becomes(State.UNKNOWN)
    berth.delete_node(node)
    berth.wait(1)
    node.tell(LeaveAsked())
    berth.until(lambda: attempt in berth.server.snapshots and not node.machine)
    if server_restarts:
        berth.server.crash()

    berth.heal()
    berth.settle()

    assert attempt not in berth.server.snapshots
    assert not berth.server.cluster.files.outstanding
