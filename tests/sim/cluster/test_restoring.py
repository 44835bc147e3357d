"""A database that comes back from a backup, while its nodes have moved on."""

import msgspec
import pytest

from berth.core.events import ConfirmAsked, DeleteAsked
from berth.core.nodes import restoring
from berth.core.records.cluster import SERVER, NodeRecord
from berth.core.records.objects import Stored
from berth.core.snapshots.gc import files_of, files_of_live_work
from berth.core.volumes import recovery
from berth.model.api.status import Reason, State
from berth.model.errors import Conflict, Unavailable
from berth.model.link.messages import SNAPSHOT, Artifact
from berth.model.names import Key, Kind
from tests.sim.harness.cluster import LEASE_S


def back_up(berth):
    server = berth.server
    return dict(server.rows), set(server.live), dict(server.snapshots), berth.world.now


def restore(berth, backup, *, with_snapshots=True):
    server, (rows, live, snapshots, backup_at) = berth.server, backup
    server.crash()
    server.rows, server.live, incarnation = dict(rows), set(live), berth.world.new_id()
    nodes = {row_id.removeprefix("Node/") for row_id in rows if isinstance(server.stored(row_id), NodeRecord)}
    for row_id in rows:
        (row := server.stored(row_id)).mark_restored(backup_at, incarnation)
        if recovery.mark_restored(row, backup_at, nodes):
            server.live.add(row_id)
        server.rows[row_id] = msgspec.json.encode(row)
        berth.referee.forgive(row_id)
    server.snapshots.update(snapshots if with_snapshots else {})
    server.start()


def confirm(berth):
    """As the route does. Returns what the database did not know."""
    server, cluster = berth.server, berth.server.cluster
    records = [row for row in map(server.stored, server.rows) if isinstance(row, Stored)]
    kept = [*files_of_live_work(cluster), *(each for record in records for each in files_of(record))]
    nodes = [node for node in berth.nodes.values() if not node.cut_off]
    found = {node.name: restoring.Found(set(node.machine.tasks), node.host.files()) for node in nodes}
    found[SERVER] = restoring.Found(set(), {Artifact(SNAPSHOT, each) for each in server.snapshots})
    strays = restoring.unknown(cluster, found, kept)
    server.step(ConfirmAsked({holder: sorted(each.files) for holder, each in strays.items()}))
    return strays


def everything(berth):
    hosts = [node.host for node in berth.nodes.values()]
    alive = [{attempt for attempt, process in host.processes.items() if process.alive} for host in hosts]
    return alive, [host.files() for host in hosts], [list(host.starts) for host in hosts], set(berth.server.snapshots)


def saved_at(berth, actor, count):
    berth.count_to(actor, count)
    berth.suspend(actor)
    berth.settle()


def test_nothing_is_destroyed_or_started_until_the_restore_is_confirmed(berth):
    nodes = [berth.add_node("n1"), berth.add_node("n2")]
    actor, old = berth.actor(), berth.service("old").becomes(State.RUNNING)
    saved_at(berth, actor, 3)
    backup, old_attempt = back_up(berth), old.attempt
    for count in (5, 7):
        saved_at(berth, actor, count)
    berth.count_to(actor, 9)
    new = berth.service("new").becomes(State.RUNNING)
    later = {actor.attempt, new.attempt}
    berth.settle()

    restore(berth, backup)
    before, rows = everything(berth), dict(berth.server.rows)
    berth.wait(LEASE_S)
    berth.send(actor)
    berth.wait(100)
    berth.server.crash(restart_after_s=1)
    berth.wait(100)

    assert (everything(berth), berth.server.rows) == (before, rows)
    assert all(node.machine and not node.refusal for node in nodes)
    with pytest.raises(Conflict, match="restore --confirm"):
        berth.server.step(DeleteAsked(Key.of(Kind.NODE, "n1"), force=True))

    strays = confirm(berth)
    berth.settle()

    assert {attempt for each in strays.values() for attempt in each.attempts} == later
    assert (old.attempt, new.exists) == (old_attempt, False)
    assert (actor.status.reason, "backup" in actor.status.message) == (Reason.ROLLED_BACK, True)
    assert berth.call(actor).count == 4


def test_it_cannot_be_confirmed_while_a_lease_from_the_earlier_server_may_last(berth, node):
    restore(berth, back_up(berth))

    with pytest.raises(Unavailable):
        confirm(berth)
    berth.wait(LEASE_S + 1)
    confirm(berth)


def test_an_actor_whose_snapshot_is_gone_crashes_and_says_why(berth, node):
    actor = berth.actor()
    saved_at(berth, actor, 1)
    backup = back_up(berth)
    for count in (2, 3):
        saved_at(berth, actor, count)
    berth.server.on_commit = lambda outcome: None  # The referee would object to the missing snapshot.

    restore(berth, backup, with_snapshots=False)
    berth.wait(LEASE_S + 1)
    confirm(berth)

    assert Reason.RESTORE_FAILED in berth.resume(actor).message
    assert actor.state is State.CRASHED


def test_an_actor_that_was_awake_in_the_backup_and_has_slept_since_is_rolled_back_openly(berth, node):
    actor = berth.actor()
    saved_at(berth, actor, 2)
    berth.count_to(actor, 3)
    berth.settle()
    backup = back_up(berth)
    saved_at(berth, actor, 5)

    restore(berth, backup)
    berth.wait(LEASE_S + 1)
    confirm(berth)
    berth.settle()

    assert (actor.status.rollbacks, berth.call(actor).count) == (1, 3)


def test_an_attempt_that_was_only_assigned_in_the_backup_is_not_launched_twice(berth, node):
    job = berth.job()
    berth.until(lambda: True)
    backup = back_up(berth)
    job.becomes(State.SUCCEEDED)
    berth.settle()

    restore(berth, backup)
    berth.wait(LEASE_S + 1)
    confirm(berth)
    job.becomes(State.SUCCEEDED)

    assert len(set(node.host.starts)) == len(node.host.starts) == 2


def test_a_node_that_was_away_is_taken_in_later_and_a_second_confirmation_removes_its_files(berth, node):
    berth.settle()
    backup = back_up(berth)
    berth.service(resources={"cpu": "4"}).becomes(State.RUNNING)
    node.cut_off = True
    restore(berth, backup)
    berth.wait(LEASE_S + 1)
    confirm(berth)
    successor = berth.service("successor", resources={"cpu": "4"})
    berth.wait(30)

    node.cut_off = False
    successor.becomes(State.RUNNING)

    assert list(node.host.processes) == [successor.attempt]
    assert len(confirm(berth)["n1"].files) == 1
    berth.settle()


def test_a_database_that_was_never_restored_has_nothing_to_confirm(berth, node):
    with pytest.raises(Conflict, match="nothing to confirm"):
        berth.server.step(ConfirmAsked({}))
