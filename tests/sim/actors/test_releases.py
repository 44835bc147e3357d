"""Nodes with different releases of gVisor. A simulated host that is asked to restore without the release fails."""

import pytest
from msgspec.structs import replace

from berth.agent.machine.events import LeaveAsked, ReleasesSeen
from berth.core.status.explain import explain
from berth.model.api.status import Reason, State
from berth.model.names import Kind
from berth.model.releases import RuntimeReleases, release_of
from berth.model.runtimes import RuntimeName
from tests.sim.harness.cluster import AWAKE, document, task

DEBIANS, OLD, NEW = "0.0~20240729.0", "release-20240729.0", "release-20260817.0"
ON_GVISOR = {"runtime": "gvisor"}


def equip(berth, node, current, *others, **trouble):
    node.host.versions = [current, *others]
    releases = {RuntimeName.GVISOR: RuntimeReleases(current=release_of(current), others=others, **trouble)}
    node.info = replace(node.info, releases=releases)
    node.tell(ReleasesSeen(releases))
    berth.until(lambda: berth.server.cluster.nodes[node.name].record.info == node.info)
    return node


def template(berth, **spec):
    manifest = document("ActorTemplate", "counter", task=task("serve") | ON_GVISOR, idle=AWAKE, **spec)
    return berth.apply(manifest).becomes(State.READY)


def leave(berth, node):
    node.tell(LeaveAsked())
    berth.until(lambda: not berth.server.cluster.nodes[node.name].takes_work)


@pytest.fixture
def actor(berth, node):
    """Saved at 5 by Debian's build, on n1."""
    equip(berth, node, DEBIANS)
    template(berth)
    berth.count_to(actor := berth.actor(), 5)
    berth.suspend(actor)
    berth.settle()
    return actor


def test_an_actor_wakes_only_on_a_node_that_has_its_release_under_whichever_name(berth, node, actor):
    newer = equip(berth, berth.add_node("n2"), NEW)
    equip(berth, berth.add_node("n3"), NEW, OLD)
    leave(berth, node)

    assert berth.call(actor, via=newer).count == 6
    assert (actor.nodes, actor.status.snapshot.release) == (["n3"], OLD)


def test_an_actor_whose_release_no_node_has_waits_with_the_mend_and_then_goes_on(berth, node, actor):
    equip(berth, node, NEW)
    request = berth.send(actor)
    berth.wait(1)

    assert (actor.state, actor.status.reason) == (State.PENDING, Reason.NO_CAPACITY)
    assert f'"n1" lacks gvisor {OLD}' in actor.status.message
    assert "`berth setup --release 20240729.0`" in actor.status.message
    assert berth.call(berth.actor("new")).count == 1

    equip(berth, node, NEW, OLD)

    berth.until(lambda: request.count)
    assert request.count == 6


def test_a_checkpointed_job_waits_for_its_release_too(berth, node):
    equip(berth, node, OLD)
    berth.queue(cpu="1", within="lowerPriority")
    program = task("serve", cpu="1") | ON_GVISOR
    job = berth.apply(document("Job", "low", task=program, queue="q", onPreemption="checkpoint"))
    node.host.processes[job.becomes(State.RUNNING).attempt].memory = 42
    urgent = berth.job("high", "exit 0 20", {"cpu": "1"}, queue="q", priority=1).becomes(State.RUNNING)
    equip(berth, node, NEW)
    urgent.becomes(State.SUCCEEDED)
    berth.wait(5)
    assert "berth setup --release" in job.status.message

    equip(berth, node, NEW, OLD)

    assert node.host.processes[job.becomes(State.RUNNING).attempt].memory == 42


def test_after_an_upgrade_the_golden_snapshot_is_taken_again_so_that_no_new_actor_gets_the_old_release(berth, node):
    equip(berth, node, OLD)
    cloning = template(berth, start="clone")

    equip(berth, node, NEW, OLD)

    assert cloning.becomes(State.READY).status.snapshot.release == NEW
    berth.call(actor := berth.actor())
    assert node.host.processes[actor.attempt].launch.restore.needs.runtime_version == NEW


def test_in_the_middle_of_an_upgrade_a_new_actor_starts_cold_where_the_golden_snapshot_is_old(berth, node):
    equip(berth, node, OLD)
    cloning = template(berth, start="clone")
    golden = cloning.status.snapshot.id
    newer = equip(berth, berth.add_node("n2"), NEW, OLD)
    berth.service(node="n1", replicas=20).becomes(State.RUNNING)

    berth.call(actor := berth.actor())

    assert newer.host.processes[actor.attempt].launch.restore is None
    assert cloning.status.snapshot.id == golden


def test_a_golden_snapshot_stays_while_no_node_is_there_to_judge_it(berth, node):
    equip(berth, node, OLD)
    cloning = template(berth, start="clone")
    leave(berth, node)
    assert cloning.status.snapshot.release == OLD


def test_a_node_says_what_its_release_puts_at_risk_until_it_is_upgraded(berth, node):
    def why():
        return explain(berth.server.cluster, berth.server.view(berth.thing(Kind.NODE, "n1").key), None)

    equip(berth, node, OLD, risks={"epoll": "It restores epoll wrongly."}, mend="Upgrade it.")
    assert (why().state, why().lines) == (State.READY, ["It restores epoll wrongly."])
    assert "Upgrade it." in why().advice

    equip(berth, node, NEW)
    assert (why().lines, why().advice) == (["Nothing is wrong, and nothing is waiting."], None)


def test_an_actor_says_that_it_stays_on_an_old_release(berth, node):
    def why():
        berth.call(actor)
        record = berth.server.cluster.objects[actor.key]
        return " ".join(explain(berth.server.cluster, berth.server.view(actor.key), record).lines)

    equip(berth, node, OLD)
    template(berth)
    berth.call(actor := berth.actor())
    berth.suspend(actor)
    assert "stays on" not in why()

    equip(berth, node, NEW, OLD)
    assert f"It stays on gVisor {OLD}" in why()
