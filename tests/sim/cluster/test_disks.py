"""A node whose disk is nearly full: who is told, and where work goes."""

from berth.agent.machine.effects import Checkpoint
from berth.core.status.explain import explain
from berth.model.api.status import Reason, State
from berth.model.names import Kind


def set_disk(berth, node, *, pressure):
    node.set_disk(pressure=pressure)
    berth.until(lambda: berth.server.cluster.nodes[node.name].disks == node.disks)


def why(berth, thing):
    found = explain(berth.server.cluster, berth.server.view(thing.key), berth.server.stored(thing.key))
    return "\n".join(found.lines)


def test_work_goes_to_a_full_node_only_when_no_other_has_room(berth):
    nodes = [berth.add_node(f"n{number}", cpu="2") for number in range(12)]
    for node in nodes[:-1]:
        set_disk(berth, node, pressure=True)

    jobs = [berth.job(f"j{number}", "serve", {"cpu": "1"}).becomes(State.RUNNING) for number in range(3)]

    assert [job.nodes == ["n11"] for job in jobs] == [True, True, False]
    assert ["/data" in why(berth, job) for job in jobs] == [False, False, True]


def test_an_actor_wakes_away_from_its_snapshot_if_that_disk_is_full(berth):
    nodes, actor = {name: berth.add_node(name) for name in ("n1", "n2")}, berth.actor()
    berth.count_to(actor, 2)
    (home,) = actor.nodes
    berth.suspend(actor)
    berth.until(lambda: actor.status.snapshot.stored)
    set_disk(berth, nodes[home], pressure=True)

    assert berth.call(actor).count == 3
    assert actor.nodes != [home]


def test_a_job_that_waits_for_an_actor_that_cannot_be_saved_names_the_disk_and_runs_once_it_has_room(berth, node):
    berth.queue(within="lowerPriority", cpu="1")
    berth.template(resources={"cpu": "1"}, queue="q").becomes(State.READY)
    actor = berth.actor()
    berth.count_to(actor, 2)
    set_disk(berth, node, pressure=True)
    node.host.fail_next(Checkpoint, message="No space left on device")

    job = berth.job("urgent", "serve", {"cpu": "1"}, queue="q", priority=10)
    berth.until(lambda: job.status.reason is Reason.DISK_PRESSURE)

    assert 'On node "n1": The disk at /data is full' in job.status.message
    assert "/data" in why(berth, actor)
    set_disk(berth, node, pressure=False)
    job.becomes(State.RUNNING)


def test_a_cordoned_node_names_its_disk_too_and_a_new_link_costs_no_write(berth, node):
    shown = berth.thing(Kind.NODE, "n1")
    set_disk(berth, node, pressure=False)
    set_disk(berth, node, pressure=True)
    assert (shown.state, shown.status.reason) == (State.READY, Reason.DISK_PRESSURE)
    berth.wait(10)
    revision = berth.server.cluster.identity.revision

    node.crash(restart_after_s=1)
    berth.until(lambda: not berth.server.cluster.nodes.under_pressure)
    berth.until(lambda: berth.server.cluster.nodes.under_pressure)

    berth.wait(1)
    assert (berth.server.cluster.identity.revision, shown.events.count("DiskPressure")) == (revision, 1)
    berth.drain(node)
    assert (shown.status.reason, why(berth, shown).count("/data")) == (Reason.CORDONED, 1)
