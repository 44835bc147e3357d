import pytest

from berth.kinds.actor.record import Source
from berth.kinds.actor.requests import (
    MAX_NAMED_SNAPSHOTS,
    ForkAsked,
    KeepAwakeAsked,
    NameAsked,
    RollBackAsked,
    SuspendAsked,
    UnnameAsked,
)
from berth.kinds.actor.wakes import Operation
from berth.model.api.status import State
from berth.model.errors import Conflict, NotFound
from berth.model.names import Kind
from tests.sim.harness.cluster import document, task


def saved_at(berth, count, name="a", template="counter"):
    actor = berth.actor(name, template)
    berth.count_to(actor, count)
    berth.suspend(actor)
    berth.until(lambda: actor.status.snapshot.stored)
    return actor


def fork(berth, actor, name, snapshot=None):
    berth.server.step(ForkAsked(actor.key, name, snapshot))
    return berth.thing(Kind.ACTOR, name)


def test_forks_share_one_snapshot_and_outlive_their_source(berth, node):
    actor = saved_at(berth, 5)
    files = set(berth.server.snapshots)
    twins = [fork(berth, actor, f"twin{n}") for n in range(3)]
    berth.delete(actor)
    berth.settle()
    assert set(berth.server.snapshots) == files
    assert [berth.call(twin).count for twin in (*twins, twins[0])] == [6, 6, 6, 7]


def test_a_fork_takes_no_name_that_is_in_use(berth, node):
    actor = saved_at(berth, 1)
    saved_at(berth, 1, "b")
    berth.service("web")
    for name in ("B", "web"):
        with pytest.raises(Conflict, match="already exists"):
            fork(berth, actor, name)


def test_a_brief_suspend_leaves_a_snapshot_and_wakes_again(berth, node):
    actor = berth.actor()
    berth.count_to(actor, 3)
    assert berth._operate(SuspendAsked(actor.key, briefly=True), Operation.SUSPEND) is None
    berth.until(lambda: actor.state is State.RUNNING and actor.status.snapshot.stored)
    assert berth.call(fork(berth, actor, "twin")).count == 4


def test_a_rollback_goes_to_its_name_and_loses_nothing(berth, node):
    actor = saved_at(berth, 2)
    berth.server.step(NameAsked(actor.key, "Early"))
    for count in (4, 6, 8):
        berth.count_to(actor, count)
        berth.suspend(actor)
    berth.count_to(actor, 10)
    assert berth._operate(RollBackAsked(actor.key, "early"), Operation.SUSPEND) is None
    assert berth.call(fork(berth, actor, "twin", "early")).count == 3
    berth.resume(actor, Source.PREVIOUS)
    assert berth.call(actor).count == 11
    berth._operate(RollBackAsked(actor.key, "early"), Operation.SUSPEND)
    berth.server.step(UnnameAsked(actor.key, "early"))
    assert berth.call(actor).count == 3
    with pytest.raises(NotFound, match='no snapshot "early"'):
        fork(berth, actor, "late", "early")


def test_named_snapshots_are_bounded(berth, node):
    actor = saved_at(berth, 1)
    for n in (*range(MAX_NAMED_SNAPSHOTS), 0):
        berth.server.step(NameAsked(actor.key, f"s{n}"))
    with pytest.raises(Conflict, match="Delete one first"):
        berth.server.step(NameAsked(actor.key, "more"))


def test_an_actor_that_is_kept_awake_is_not_frozen_or_evicted_and_comes_back(berth, node):
    berth.pool(workers=1)
    berth.template(idle={"freezeAfter": "1s", "suspendAfter": "2s"}).becomes(State.READY)
    actor, rival = berth.actor(), berth.actor("rival")
    berth.server.step(KeepAwakeAsked(actor.key, 100))
    first = actor.becomes(State.RUNNING).attempt
    assert (berth.call(rival).status, actor.state, actor.attempt) == (503, State.RUNNING, first)
    berth.wait(20)
    node.host.kill(first)
    berth.until(lambda: actor.state is State.RUNNING and actor.attempt != first)
    actor.becomes(State.SUSPENDED, within_s=100)
    assert actor.status.awake_until is None


@pytest.mark.parametrize(("field", "lives_s"), [("lifetime", 30), ("deleteAfterIdle", 50)])
def test_an_actor_is_deleted_when_its_time_is_up_even_from_the_store(berth, node, field, lives_s):
    berth.template(**{field: "30s"}).becomes(State.READY)
    actor, born_at = berth.actor(), berth.world.now
    berth.call(actor)
    berth.wait(20)
    berth.suspend(actor)
    berth.server.crash(1)
    berth.until(lambda: not actor.exists)
    assert lives_s <= berth.world.now - born_at < lives_s + 3


@pytest.mark.parametrize("template", ["python", "base", "code-interpreter-v1"])
def test_a_built_in_template_is_made_on_first_use(berth, template):
    berth.apply(*(document("Actor", name, template=template) for name in "ab"))
    assert berth.thing(Kind.ACTOR_TEMPLATE, template).status.actors == 2


@pytest.mark.parametrize(("memory", "upgraded"), [("256Mi", True), ("512Mi", False)])
def test_a_python_template_of_the_first_release_gains_a_volume_unless_it_was_changed(berth, node, memory, upgraded):
    program = {"passive": True, "resources": {"memory": memory}, "limits": {"memory": "4Gi", "processes": 1024}}
    old = document("Actor", "old", template="python")
    berth.apply(document("ActorTemplate", "python", task=program), old)
    berth.call(berth.apply(old))

    new = berth.actor("new", "python")

    assert bool(berth.call(new).process.launch.volumes) is upgraded
    assert berth.call(berth.apply(old)).count == 2


def test_a_disk_only_actor_wakes_under_the_newest_template_that_works(berth, node):
    def template(script):
        return berth.apply(document("ActorTemplate", "disk", task=task(script) | {"durable": "/data"}))

    template("serve").becomes(State.READY)
    actor = saved_at(berth, 2, template="disk")
    template("missing").becomes(State.FAILED)
    assert (berth.call(actor).count, actor.becomes(State.RUNNING).status.template_generation) == (3, 1)
    berth.suspend(actor)
    template("serve v2").becomes(State.READY)
    assert (berth.call(actor).count, actor.becomes(State.RUNNING).status.template_generation) == (4, 3)
