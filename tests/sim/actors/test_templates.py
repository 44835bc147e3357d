"""How a template's new actors begin."""

import pytest
from msgspec.structs import replace

from berth.kinds.actor.revisions import revisions
from berth.kinds.actor.spec import Start
from berth.model.api.status import State
from berth.model.attempts import current_mark
from tests.sim.harness.cluster import AWAKE, document, task


def launch_of(berth, node, actor):
    berth.call(actor)
    return node.host.processes[actor.attempt].launch.actor


def ready(berth, fields, **spec):
    manifest = document("ActorTemplate", "counter", task={"runtime": "gvisor"} | fields, idle=AWAKE, **spec)
    return berth.apply(manifest).becomes(State.READY)


def test_a_node_is_told_which_actor_owns_what_it_saves(berth, node):
    berth.template().becomes(State.READY)
    attempt = berth.call(berth.actor()).attempt
    assert node.host.processes[attempt].launch.owner == berth.server.cluster.attempts[attempt].owner


def test_by_default_each_actor_boots_and_the_trial_run_leaves_nothing(berth, node):
    template = berth.template().becomes(State.READY)
    berth.until(lambda: not node.host.snapshots)

    assert template.status.snapshot is None
    assert launch_of(berth, node, berth.actor()).restore is None


@pytest.mark.parametrize(("fields", "spec"), [(task("serve"), {"start": "clone"}), ({"passive": True}, {})])
def test_clones_and_passive_actors_begin_from_the_golden_snapshot(berth, node, fields, spec):
    golden = ready(berth, fields, **spec).status.snapshot

    launch = launch_of(berth, node, berth.actor())

    assert (launch.restore.id, launch.golden) == (golden.id, True)


@pytest.mark.parametrize(("spec", "warm"), [({}, 2), ({"warm": 0}, 0), ({"warm": 5}, 5)])
def test_a_new_actor_tells_its_node_how_many_instances_to_keep_warm(berth, node, spec, warm):
    ready(berth, task("serve"), **spec)

    assert launch_of(berth, node, berth.actor()).warm == warm


def test_an_actor_with_a_snapshot_or_a_wider_rule_than_its_programs_takes_no_warm_instance(berth, node):
    ready(berth, task("serve"))
    saved, ruled = berth.actor(), berth.apply(document("Actor", "b", template="counter", outbound="allow"))
    berth.call(saved)
    berth.suspend(saved)

    assert [launch_of(berth, node, actor).warm for actor in (saved, ruled)] == [0, 0]


def test_a_golden_snapshot_that_is_stored_for_a_template_that_boots_is_dropped(berth, node):
    berth.template(start="clone").becomes(State.READY)
    (revision,) = revisions(berth.server.cluster).values()
    revision.spec = replace(revision.spec, start=Start.BOOT)

    assert launch_of(berth, node, berth.actor()).restore is None
    berth.server.crash()
    berth.server.start()
    berth.until(lambda: not node.host.snapshots)


def test_nodes_learn_which_revisions_still_get_new_actors(berth, node):
    first = launch_of(berth, node, berth.actor()).revision
    assert current_mark(first) in node.retained

    template = berth.template(warm=3).becomes(State.READY)
    second = launch_of(berth, node, berth.actor("b")).revision
    assert node.retained >= {first, second, current_mark(second)}
    assert current_mark(first) not in node.retained

    berth.delete(template)
    berth.until(lambda: current_mark(second) not in node.retained)
    assert node.retained >= {first, second}
