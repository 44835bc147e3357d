"""Actors with volumes. A fake program writes at each cold start and each request, and its memory counts requests."""

import pytest

from berth.agent.machine.effects import Start
from berth.kinds.actor import undos
from berth.kinds.actor.record import Source
from berth.kinds.actor.requests import ForkAsked, HoldAsked, NameAsked, RollBackAsked, SuspendAsked, UnnameAsked
from berth.kinds.actor.rollout_requests import RolloutAsked
from berth.kinds.actor.wakes import Operation
from berth.kinds.volume.requests import DiskOffered
from berth.model.api.status import Reason, State
from berth.model.errors import Conflict, Invalid
from berth.model.names import Kind
from berth.server.operations.volumes.files import require_no_memory
from tests.sim.harness.cluster import AWAKE, document, task

DATA = {"path": "/data", "size": "1Gi"}


def template(berth, script="serve", name="counter", spec=(), **fields):
    program = task(script) | (fields or {"volumes": [DATA]})
    return berth.apply(document("ActorTemplate", name, task=program, idle=AWAKE, **dict(spec))).becomes(State.READY)


def state_of(berth, actor):
    """Its memory and its writes, with one more request."""
    request = berth.call(actor)
    assert request.status == 200
    (attachment,) = request.process.launch.volumes
    (disk,) = filter(None, (node.host.disks.get(attachment.disk) for node in berth.nodes.values()))
    berth.wait(0.1)
    return request.count, disk.files.writes


def counted_to(berth, count):
    berth.count_to(actor := berth.actor(), count)
    return actor


def capture(berth, actor, event):
    """As the server does for a fork or a named snapshot."""

    def is_copied():
        record = berth.server.stored(actor.key)
        return record.latest and record.latest.stored and all(each.current for each in record.volumes)

    berth.server.step(HoldAsked(actor.key, "hold", 60))
    berth.server.step(SuspendAsked(actor.key, briefly=True))
    berth.until(is_copied, within_s=3)
    berth.server.step(event)
    berth.server.step(HoldAsked(actor.key, "hold"))


def roll_back(berth, actor, name):
    berth.server.step(RollBackAsked(actor.key, name))
    berth.until(lambda: "WentBack" in actor.events and actor.state is State.SUSPENDED)


def test_a_crash_keeps_the_volume_and_starts_afresh_without_failing_the_request(berth, node):
    template(berth)
    berth.suspend(actor := counted_to(berth, 2))
    berth.count_to(actor, 4)

    node.host.kill(actor.attempt)

    assert state_of(berth, actor) == (1, 7)
    assert (actor.status.reason, actor.status.saved_at) == (Reason.VOLUME_CHANGED, None)
    assert "It had stopped: It exited with code 137" in actor.status.message


@pytest.mark.parametrize("source", [Source.LATEST, Source.PREVIOUS])
def test_a_sandbox_whose_volume_has_changed_keeps_the_files_of_its_snapshot_and_says_so(berth, node, source):
    template(berth, passive=True, command=[], volumes=[DATA])
    berth.suspend(actor := counted_to(berth, 2))
    kept = berth.server.stored(actor.key).latest.snapshot
    berth.count_to(actor, 4)
    if source is Source.LATEST:
        node.host.kill(actor.attempt)
    else:
        berth.suspend(actor)
        berth.resume(actor, source)

    launch = berth.call(actor).process.launch

    assert (launch.restore, launch.salvages, actor.status.reason) == (kept, True, Reason.VOLUME_CHANGED)
    assert "its commands are ended. It keeps its volumes, and its other files as they were at" in actor.status.message
    berth.suspend(actor)
    assert not berth.call(actor).process.launch.salvages


def test_a_crash_after_a_save_keeps_the_memory_too(berth, node):
    template(berth)
    actor = counted_to(berth, 3)
    berth.until(lambda: actor.status.saved_at)

    node.host.kill(actor.attempt)

    assert state_of(berth, actor) == (4, 5)


@pytest.mark.parametrize("source", [Source.PREVIOUS, Source.FRESH])
def test_no_resume_takes_a_volume_back(berth, node, source):
    template(berth)
    for count in (2, 4):
        berth.suspend(actor := counted_to(berth, count))

    assert berth.resume(actor, source) is None

    assert state_of(berth, actor) == (1, 7)


def test_an_unfit_snapshot_leaves_the_volume_for_a_fresh_start(berth, node):
    template(berth)
    berth.suspend(actor := counted_to(berth, 2))
    node.host.fail_next(Start, Reason.SNAPSHOT_UNFIT)
    assert berth.call(actor).status == 502

    berth.resume(actor, Source.FRESH)

    assert state_of(berth, actor) == (1, 5)


def test_a_fork_has_the_memory_and_the_volume_of_one_instant_while_requests_wait(berth, node):
    template(berth)
    actor = counted_to(berth, 3)
    with pytest.raises(Conflict, match="written since"):
        berth.server.step(ForkAsked(actor.key, "twin"))
    requests = []
    berth.world.later(0.02, lambda: requests.append(berth.send(actor)))

    capture(berth, actor, ForkAsked(actor.key, "twin"))

    berth.until(lambda: requests[0].status == 200)
    assert state_of(berth, actor) == (5, 6)
    berth.delete(actor)
    berth.add_node("n2")
    berth.drain(node)
    assert state_of(berth, berth.thing(Kind.ACTOR, "twin")) == (4, 5)


def test_a_hold_that_nobody_ends_runs_out(berth, node):
    template(berth)
    berth.suspend(actor := counted_to(berth, 1))
    berth.server.step(HoldAsked(actor.key, "hold", 10))
    request = berth.send(actor)
    berth.wait(5)
    assert (request.status, actor.status.reason) == (None, Reason.WAITING_FOR_VOLUME)

    berth.until(lambda: request.status == 200)


def test_a_rollback_takes_the_volume_back_and_can_be_undone(berth, node):
    template(berth)
    capture(berth, actor := counted_to(berth, 2), NameAsked(actor.key, "early"))
    berth.count_to(actor, 6)

    roll_back(berth, actor, "early")
    berth.resume(actor, Source.PREVIOUS)
    assert state_of(berth, actor) == (7, 8)

    roll_back(berth, actor, "early")
    assert state_of(berth, actor) == (3, 4)
    berth.server.step(ForkAsked(actor.key, "twin", "early"))
    berth.server.step(UnnameAsked(actor.key, "early"))
    berth.suspend(actor)
    berth.server.step(UnnameAsked(actor.key, "undo-1"))
    berth.settle()
    assert len(berth.server.stored(actor.key).volumes) == len(node.host.disks) == 1
    assert state_of(berth, berth.thing(Kind.ACTOR, "twin")) == (3, 4)


def test_a_rollback_can_be_undone_after_a_look_at_what_it_gave(berth, node):
    template(berth)
    capture(berth, actor := counted_to(berth, 2), NameAsked(actor.key, "early"))
    berth.count_to(actor, 6)
    roll_back(berth, actor, "early")
    assert state_of(berth, actor) == (3, 4)

    berth.resume(actor, Source.PREVIOUS)

    assert state_of(berth, actor) == (7, 8)


def test_a_sleeping_actor_leaves_memory_and_its_volume_goes_with_it(berth, node):
    template(berth)
    berth.suspend(actor := counted_to(berth, 1))
    berth.settle()
    assert actor.key not in berth.server.cluster.objects

    berth.delete(actor)

    berth.until(lambda: not (node.host.disks or node.host.snapshots or berth.server.snapshots))


def test_a_durable_folder_is_a_volume_that_no_crash_and_no_new_path_takes_back(berth, node):
    template(berth, durable="/data")
    berth.suspend(actor := counted_to(berth, 2))
    _, writes = state_of(berth, actor)

    node.host.kill(actor.attempt)
    berth.referee.forgive(actor.key)
    assert (actor.becomes(State.SUSPENDED).status.rollbacks, actor.status.reason) == (0, Reason.EXITED)
    template(berth, durable="/moved")

    assert state_of(berth, actor)[1] == writes + 2
    assert (actor.status.revision, actor.status.unsaved_since) == (2, None)


def test_a_rollout_needs_no_wipe_and_keeps_what_was_written_at_the_signal(berth, node):
    template(berth)
    actor = counted_to(berth, 3)
    key = template(berth, "serve v2").key

    (move,) = RolloutAsked(key).plan(berth.server.cluster).moves
    berth.server.step(RolloutAsked(key))
    berth.until(lambda: actor.status.revision == 2)

    assert (move.skipped, move.keeps) == (False, ["/data"])
    assert state_of(berth, actor) == (1, 7)


def test_a_rollout_that_would_leave_a_volume_behind_needs_a_wipe(berth, node):
    template(berth)
    counted_to(berth, 1)
    key = template(berth, volumes=[DATA | {"path": "/other"}]).key

    (move,) = RolloutAsked(key).plan(berth.server.cluster).moves

    assert (move.skipped, move.leaves) == (True, ["/data"])


def test_actors_that_write_to_one_named_volume_take_turns(berth, node):
    berth.apply(document("Volume", "v", size="1Gi"))
    template(berth, volumes=[{"path": "/data", "volume": "v"}])
    first, second = berth.actor("a"), berth.actor("b")

    assert [state_of(berth, each) for each in (first, second, first)] == [(1, 2), (1, 4), (1, 6)]
    assert second.state is State.SUSPENDED


def test_a_trial_run_reads_a_named_volume_as_it_is_and_writes_to_none(berth, node):
    berth.apply(document("Volume", "v", size="1Gi"))
    template(berth, volumes=[{"path": "/data", "volume": "v"}])
    state_of(berth, berth.actor())
    (disk,) = berth.call(berth.actor()).process.launch.volumes
    program = task("hang") | {"volumes": [{"path": "/data", "volume": "v", "readOnly": True}]}

    reader = berth.apply(document("ActorTemplate", "reader", task=program)).becomes(State.STARTING)

    assert berth.server.cluster.attempts[reader.attempt].launch.volumes[0].disk == disk.disk
    assert node.host.disks[disk.disk].files.writes == 3


def test_a_program_with_a_volume_is_no_clone(berth, node):
    assert template(berth, spec={"start": "clone"}).status.snapshot is None
    with pytest.raises(Invalid, match="durable folder's volume"):
        template(berth, durable="/a", volumes=[DATA | {"name": "durable"}])


@pytest.fixture(params=[[DATA], []], ids=["volume", "none"])
def at_six(berth, node, request):
    """An actor that has counted to 6, with the snapshots s2 and s4."""
    template(berth, volumes=request.param)
    for count in (2, 4):
        berth.suspend(actor := counted_to(berth, count))
        capture(berth, actor, NameAsked(actor.key, f"s{count}"))
    return counted_to(berth, 6)


def go_to(berth, actor, *names):
    for name in names:
        assert berth._operate(RollBackAsked(actor.key, name), Operation.SUSPEND) is None


@pytest.mark.parametrize("looks", [False, True])
def test_rollbacks_in_a_row_keep_the_undo_of_the_first(berth, node, at_six, looks):
    go_to(berth, at_six, "s2", "s2", "s4")
    if looks:
        assert berth.call(at_six).count == 5

    berth.resume(at_six, Source.PREVIOUS)

    if berth.server.stored(at_six.key).volumes:
        assert state_of(berth, at_six) == (7, 8)
    else:
        assert berth.call(at_six).count == 7
    with pytest.raises(Conflict, match="is awake"):
        berth.resume(at_six, Source.PREVIOUS)
    berth.delete(at_six)
    berth.until(lambda: not (node.host.disks or node.host.snapshots or berth.server.snapshots))


def test_a_rollback_after_new_work_is_undone_to_that_work(berth, node, at_six):
    go_to(berth, at_six, "s2")
    berth.count_to(at_six, 3)
    go_to(berth, at_six, "s4")

    berth.resume(at_six, Source.PREVIOUS)

    assert berth.call(at_six).count == 4


def test_looking_through_snapshots_keeps_the_newest_work(berth, node, at_six):
    for name in ("s2", "s4") * 4:
        go_to(berth, at_six, name)
        assert berth.call(at_six).count == int(name[1]) + 1
    berth.settle()
    assert (len(at_six.status.snapshots), len(node.host.disks) <= 2) == (2 + undos.MAX_KEPT, True)

    go_to(berth, at_six, "undo-1")

    if berth.server.stored(at_six.key).volumes:
        assert state_of(berth, at_six) == (7, 8)
    else:
        assert berth.call(at_six).count == 7
    berth.delete(at_six)
    berth.until(lambda: not (node.host.disks or node.host.snapshots or berth.server.snapshots))


@pytest.mark.parametrize("asleep", [False, True])
def test_a_rollout_applies_an_actors_changed_variables_and_restarts_no_other(berth, node, asleep):
    key = template(berth).key
    changed, same, later = (berth.actor(name, env={"A": "1"}) for name in "abc")
    for each in (changed, same, later):
        berth.count_to(each, 2)
        if asleep:
            berth.suspend(each)
    berth.actor("a", env={"A": "2"})
    berth.settle()

    (move,) = RolloutAsked(key).plan(berth.server.cluster).moves
    berth.server.step(RolloutAsked(key))
    berth.wait(1)
    berth.actor("c", env={"A": "2"})
    berth.wait(20)

    requests = [berth.call(each) for each in (changed, same, later, changed)]
    found = [(each.count, each.process.launch.task.env["A"]) for each in requests]
    assert (move.actors, move.skipped, found) == (1, False, [(1, "2"), (3, "1"), (3, "1"), (2, "2")])


def review_copy(berth, thing):
    record = berth.server.stored(thing.key)
    (volume,) = record.volumes
    require_no_memory(berth.server.cluster, record, volume)


@pytest.mark.parametrize("fields", [{"durable": "/data"}, {"runtime": "process", "volumes": [DATA | {"path": "data"}]}])
def test_a_copy_in_is_refused_only_if_it_would_void_memory(berth, node, fields):
    template(berth)
    template(berth, name="forgetful", **fields)
    actor, forgetful = berth.actor(), berth.actor("b", "forgetful")
    for each in (actor, forgetful):
        berth.call(each)
        berth.suspend(each)
    berth.settle()

    review_copy(berth, forgetful)
    with pytest.raises(Conflict, match=r"berth actor cp.*--discard-memory"):
        review_copy(berth, actor)


def test_a_copy_in_is_refused_for_a_checkpointed_job(berth, node):
    berth.queue(within="lowerPriority", cpu="1")
    program = task(cpu="1") | {"runtime": "gvisor", "volumes": [DATA]}
    job = berth.apply(document("Job", "low", task=program, queue="q", onPreemption="checkpoint")).becomes(State.RUNNING)
    berth.job("high", "serve", {"cpu": "1"}, queue="q", priority=5).becomes(State.RUNNING)
    berth.wait(5)

    with pytest.raises(Conflict, match=r"start from its beginning.*--discard-memory"):
        review_copy(berth, job)


def test_a_disk_whose_copy_the_store_lacks_is_not_evicted(berth, node):
    def volume():
        (only,) = berth.server.stored(actor.key).volumes
        return only

    template(berth)
    berth.suspend(actor := counted_to(berth, 2))
    berth.until(lambda: volume().current)
    offer = DiskOffered(key=actor.key, node=volume().node, disk=volume().disk)

    (missing := berth.server.cluster.files.missing).add(volume().copy_id)
    berth.server.step(offer)
    berth.wait(1)
    assert (volume().disk, actor.status.reason) == (offer.disk, Reason.SNAPSHOT_MISSING)

    missing.clear()
    berth.server.step(offer)
    berth.until(lambda: volume().disk is None)
