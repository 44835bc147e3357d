"""Queues' stories, on the real cores and fake hosts."""

import pytest

from berth.agent.machine.effects import Checkpoint
from berth.model.api.status import Reason, State
from berth.model.errors import Invalid
from berth.model.names import Kind
from tests.sim.harness.cluster import document, task

LONG = "exit 0 10000"


@pytest.fixture
def node(berth):
    return berth.add_node("n1", cpu="100", memory="100Gi", tasks="200")


def submit(berth, name, cpu, queue="q", script=LONG, **spec):
    berth.wait(0.01)
    return berth.job(name, script, {"cpu": cpu}, queue=queue, **spec)


def usage(queue, resource="cpu"):
    return next((each.used, each.borrowed) for each in queue.status.usage if each.resource == resource)


def evictions(berth):
    return sum(event.reason == "Interrupted" for event in berth.server.events)


@pytest.mark.parametrize(
    ("own", "other", "reach"), [({}, {}, 21), ({"borrowingLimit": "1"}, {}, 10), ({}, {"lendingLimit": "1"}, 10)]
)
def test_a_queue_borrows_as_far_as_the_limits_allow(berth, node, own, other, reach):
    berth.queue("b", "team", spec={"quota": [{"resources": {"cpu": {"nominal": "12", **other}}}]})
    queue = berth.queue("q", "team", spec={"quota": [{"resources": {"cpu": {"nominal": "9", **own}}}]})

    jobs = [submit(berth, f"j{n}", "1") for n in range(25)]
    berth.settle()

    assert usage(queue) == (str(reach), str(reach - 9))
    assert (queue.status.running, queue.status.waiting) == (reach, 25 - reach)
    assert "it lacks 1" in jobs[-1].status.message


def test_a_job_that_can_never_fit_says_so_and_holds_up_nobody(berth, node):
    berth.queue(cpu="10", spec={"order": "strict"})

    status = submit(berth, "huge", "11").status

    assert (status.reason, "can never fit" in status.message) == (Reason.EXCEEDS_QUOTA, True)
    assert "can never fit" in submit(berth, "unqueued", "101", queue=None).status.message
    berth.job("wide", LONG, {"memory": "1Ti"}, queue="q")
    groups = [{"name": name, "task": task(LONG, cpu="6")} for name in "ab"]
    assert berth.apply(document("Job", "pair", groups=groups, queue="q")).status.reason is Reason.EXCEEDS_QUOTA
    submit(berth, "small", "1").becomes(State.RUNNING)


def test_strict_order_lets_a_large_job_through_a_flow_of_small_ones(berth, node):
    berth.queue(cpu="10", spec={"order": "strict"})
    for n in range(3):
        submit(berth, f"old{n}", "3", script=f"exit 0 {5 + n}")
    large = submit(berth, "large", "8")
    newer = [submit(berth, f"new{n}", "3") for n in range(3)]

    large.becomes(State.RUNNING, within_s=8)

    assert {job.state for job in newer} == {State.PENDING}


def test_a_queued_job_starts_when_unqueued_work_frees_the_node(berth, node):
    berth.queue(cpu="10")
    submit(berth, "filler", "100", queue=None, script="exit 0 5")
    job = submit(berth, "job", "1")

    assert (job.status.reason, usage(berth.thing(Kind.QUEUE, "q"))) == (Reason.NO_CAPACITY, ("0", "0"))
    job.becomes(State.RUNNING, within_s=6)


def test_a_job_short_of_quota_in_one_flavor_and_of_nodes_in_another_starts_when_a_node_joins(berth):
    quota = [{"flavor": name, "resources": {"cpu": {"nominal": cpu}}} for name, cpu in (("a", "0"), ("b", "4"))]
    flavors = (document("Flavor", name, nodeLabels={"kind": name}) for name in "ab")
    berth.apply(*flavors)
    berth.queue("lender", "team", spec={"quota": [{"flavor": "a", "resources": {"cpu": {"nominal": "1"}}}]})
    berth.queue("q", "team", spec={"quota": quota})
    berth.add_node("first", {"kind": "a"})
    submit(berth, "holder", "1", "lender").becomes(State.RUNNING)
    job = submit(berth, "job", "1")

    berth.add_node("second", {"kind": "b"})

    job.becomes(State.RUNNING, within_s=1)


def test_an_indexed_job_takes_its_turn_for_each_index(berth, node):
    berth.queue(cpu="2", spec={"order": "strict"})
    submit(berth, "indexed", "1", script="exit 0 1", count=2, completions=100).becomes(State.RUNNING)

    submit(berth, "important", "2", priority=1).becomes(State.RUNNING, within_s=3)


def test_a_gang_keeps_its_room_while_a_member_keeps_failing(berth, node):
    berth.queue(cpu="2")
    gang = submit(berth, "gang", "1", count=2).becomes(State.RUNNING)
    submit(berth, "waiting", "1")
    steady = gang.attempts[0]

    for _ in range(3):
        node.host.kill(gang.attempts[1])
        berth.wait(1)

    assert (gang.state, gang.attempts[0], len(gang.attempts)) == (State.RUNNING, steady, 2)


def test_usage_is_still_counted_when_its_resource_leaves_the_quota(berth, node):
    berth.queue("a", "team", cpu="1", memory="0")
    berth.queue("b", "team", cpu="1", memory="1Gi")
    borrower = berth.job("borrower", LONG, {"memory": "1Gi"}, queue="a").becomes(State.RUNNING)

    berth.queue("a", "team", cpu="1")
    owner = berth.job("owner", LONG, {"memory": "1Gi"}, queue="b")
    berth.settle()

    assert (borrower.state, owner.status.reason) == (State.RUNNING, Reason.WAITING_FOR_QUOTA)


def test_flavors_are_tried_in_order_and_bring_their_nodes(berth):
    berth.add_node("spot", {"kind": "spot"})
    berth.add_node("fixed", {"kind": "fixed"}, taints={"fixed": ""})
    quota = [{"flavor": name, "resources": {"cpu": {"nominal": "1"}}} for name in ("tainted", "spot", "fixed")]
    berth.apply(
        document("Flavor", "tainted", taints={"special": "yes"}),
        document("Flavor", "spot", nodeLabels={"kind": "spot"}),
        document("Flavor", "fixed", nodeLabels={"kind": "fixed"}, tolerations=["fixed"]),
        document("Queue", "q", quota=quota),
    )

    first, second = (submit(berth, name, "1").becomes(State.RUNNING) for name in ("first", "second"))

    assert [(job.status.flavors, job.nodes) for job in (first, second)] == [
        (["spot"], ["spot"]),
        (["fixed"], ["fixed"]),
    ]
    assert submit(berth, "special", "1", tolerations=["special"]).status.flavors == ["tainted"]


def test_flavors_of_different_resources_go_together(berth):
    for kind in ("spot", "fixed"):
        berth.add_node(kind, {"kind": kind})
        berth.apply(document("Flavor", kind, nodeLabels={"kind": kind}))
    quota = [{"flavor": name, "resources": {"cpu": {"nominal": "2"}}} for name in ("spot", "fixed")]
    quota.append({"flavor": "seats", "resources": {"tasks": {"nominal": "2"}}})
    berth.apply(document("Flavor", "seats"), document("Queue", "q", quota=quota))

    jobs = [submit(berth, name, cpu).becomes(State.RUNNING) for name, cpu in (("first", "2"), ("second", "1"))]

    assert [job.nodes for job in jobs] == [["spot"], ["fixed"]]
    assert submit(berth, "third", "1").status.reason is Reason.WAITING_FOR_QUOTA


def test_deleting_one_flavors_topology_frees_the_others_nodes_all_the_same(berth):
    berth.add_node("n1", {"rack": "r"})
    for name in "ab":
        berth.apply(document("Topology", name, levels=["rack"]), document("Flavor", name, topology=name))
        berth.queue(name, spec={"quota": [{"flavor": name, "resources": {"cpu": {"nominal": "4"}}}]})
    submit(berth, "first", "4", "b", "exit 0 2").becomes(State.RUNNING)

    berth.delete(berth.thing(Kind.TOPOLOGY, "a"))

    submit(berth, "second", "4", "b").becomes(State.RUNNING, within_s=3)
    assert 'Topology "a", which does not exist' in submit(berth, "third", "1", "a").status.message


def test_hold_admits_nothing_and_drain_evicts_too(berth, node):
    berth.queue("q", "team", cpu="10")
    running = submit(berth, "running", "1").becomes(State.RUNNING)

    berth.queue("team", spec={"stop": "hold"})
    assert (submit(berth, "held", "1").status.reason, running.state) == (Reason.QUEUE_STOPPED, State.RUNNING)
    berth.queue("team", spec={"stop": "drain"})
    running.becomes(State.PENDING)

    berth.queue("team")
    running.becomes(State.RUNNING)


def test_a_cycle_of_parents_and_a_closed_namespace_are_refused(berth):
    berth.queue("a", "b", spec={"namespaces": ["ml"]})

    with pytest.raises(Invalid, match="b -> a -> b"):
        berth.queue("b", "a")
    with pytest.raises(Invalid, match='no work from the namespace "default"'):
        berth.job(queue="a")


def test_services_actors_and_jobs_share_one_budget(berth, node):
    queue = berth.queue(cpu="2")
    berth.template(resources={"cpu": "1"}, queue="q").becomes(State.READY)
    berth.service(resources={"cpu": "1"}, queue="q").becomes(State.RUNNING)
    first, second = berth.actor("first"), berth.actor("second")
    berth.call(first)

    assert berth.call(second).status == 200
    assert (first.state, usage(queue)) == (State.SUSPENDED, ("2", "0"))
    assert submit(berth, "job", "1").status.reason is Reason.WAITING_FOR_QUOTA


class TestPreemption:
    @pytest.mark.parametrize("needs", [{"one": "x"}, {"one": "x", "other": "y"}])
    def test_what_waiting_work_depends_on_is_not_evicted_for_it(self, berth, node, needs):
        berth.queue(cpu=str(len(needs)), within="lowerPriority")
        for name in needs.values():
            submit(berth, name, "1").becomes(State.RUNNING)
        spec = {"task": task(LONG, cpu="1"), "queue": "q", "priority": 1}

        berth.apply(*(document("Job", name, dependsOn={on: "running"}, **spec) for name, on in needs.items()))
        berth.wait(10)

        assert evictions(berth) == 0
        assert {berth.thing(Kind.JOB, name).status.reason for name in needs} == {Reason.WAITING_FOR_QUOTA}

    @pytest.mark.parametrize("parent", [None, "team"])
    def test_two_queues_that_would_each_evict_what_the_other_depends_on_come_to_rest(self, berth, node, parent):
        for queue in "ab":
            berth.queue(queue, parent, cpu="1", within="lowerPriority")
            submit(berth, f"low-{queue}", "1", queue).becomes(State.RUNNING)
        spec = {"task": task(LONG, cpu="1"), "priority": 1}

        berth.apply(
            document("Job", "high-a", queue="a", dependsOn={"low-b": "running"}, **spec),
            document("Job", "high-b", queue="b", dependsOn={"low-a": "running"}, **spec),
        )
        berth.wait(10)

        assert evictions(berth) == 1
        assert {berth.thing(Kind.JOB, f"high-{queue}").status.state for queue in "ab"} == {State.RUNNING, State.PENDING}

    def test_what_another_queue_depends_on_is_spared_only_until_that_is_placed(self, berth, node):
        for queue in "ab":
            berth.queue(queue, cpu="1", within="lowerPriority")
            submit(berth, f"low-{queue}", "1", queue).becomes(State.RUNNING)
        spec = {"task": task(LONG, cpu="1"), "queue": "a", "priority": 2, "dependsOn": {"low-b": "running"}}

        berth.apply(
            document("Job", "high-a", **spec), document("Job", "high-b", task=spec["task"], queue="b", priority=1)
        )

        for queue in "ab":
            berth.thing(Kind.JOB, f"high-{queue}").becomes(State.RUNNING)

    def test_a_dependent_of_low_priority_shields_nothing(self, berth, node):
        berth.queue(cpu="1", within="lowerPriority")
        needed = submit(berth, "needed", "1").becomes(State.RUNNING)
        submit(berth, "dependent", "1", dependsOn={"needed": "running"})

        submit(berth, "high", "1", priority=1).becomes(State.RUNNING)

        assert needed.status.evictions == 1

    def test_it_takes_the_fewest_victims_and_tells_them_who_did_it(self, berth, node):
        berth.queue(cpu="10", within="lowerPriority")
        jobs = [submit(berth, f"low{n}", cpu) for n, cpu in enumerate("11314")]
        berth.settle()

        submit(berth, "high", "3", priority=1).becomes(State.RUNNING)

        assert [job.status.evictions for job in jobs] == [0, 0, 1, 0, 0]
        assert 'Preempted by Job "high"' in jobs[2].status.last_eviction
        assert jobs[2].status.failures == 0

    def test_nobody_is_evicted_unless_that_is_enough(self, berth, node):
        berth.queue(cpu="10", within="lowerPriority")
        submit(berth, "low", "3")
        submit(berth, "peer", "7", priority=1)

        submit(berth, "high", "4", priority=1)
        berth.settle()

        assert evictions(berth) == 0

    def test_a_queue_reclaims_what_it_lent_and_no_more(self, berth, node):
        berth.queue("q", "team", reclaim="any", cpu="4")
        other = berth.queue("other", "team", cpu="4")
        for n in range(4):
            submit(berth, f"guest{n}", "2", "other", priority=9)

        submit(berth, "owner", "4").becomes(State.RUNNING)
        greedy = submit(berth, "greedy", "2")
        berth.settle()

        assert (usage(other), greedy.state, evictions(berth)) == (("4", "0"), State.PENDING, 2)

    @pytest.mark.parametrize("owner", ["service", "elastic job"])
    def test_any_kind_of_work_gets_its_queues_own_quota_back(self, berth, node, owner):
        queue = berth.queue("q", "team", reclaim="any", cpu="4")
        berth.queue("other", "team", cpu="4")
        for n in range(8 if owner == "service" else 1):
            submit(berth, f"guest{n}", "1" if owner == "service" else "8", "other")
        berth.settle()

        if owner == "service":
            berth.service(resources={"cpu": "1"}, replicas=4, queue="q").becomes(State.RUNNING)
        else:
            submit(berth, "elastic", "1", count=8, minCount=2).becomes(State.RUNNING)

        assert int(usage(queue)[0]) >= 4

    def test_raising_a_running_jobs_priority_protects_it(self, berth, node):
        berth.queue(cpu="1", within="lowerPriority")
        submit(berth, "job", "1").becomes(State.RUNNING)
        submit(berth, "job", "1", priority=9)

        submit(berth, "rival", "1", priority=5)
        berth.settle()

        assert evictions(berth) == 0

    def test_fair_sharing_spares_a_queue_that_borrows_only_something_else(self, berth, node):
        for name, memory in (("a", "4Gi"), ("b", "0")):
            berth.queue(name, "team", reclaim="fairShare", cpu="4", memory=memory)
        berth.job("b", LONG, {"cpu": "4", "memory": "4Gi"}, queue="b").becomes(State.RUNNING)

        submit(berth, "a", "5", "a")
        berth.settle()

        assert evictions(berth) == 0

    def test_the_quota_of_a_job_whose_node_is_deleted_comes_back(self, berth, node):
        queue = berth.queue(cpu="4", within="lowerPriority")
        submit(berth, "low", "4").becomes(State.RUNNING)
        berth.add_node("n2")
        berth.delete_node(node)

        submit(berth, "high", "3", priority=1).becomes(State.RUNNING)

        assert usage(queue) == ("3", "0")

    @pytest.mark.parametrize("owned", ["0", "4"])
    def test_fair_sharing_evicts_just_enough_and_the_split_stays(self, berth, node, owned):
        berth.queue("team", cpu="8" if owned == "0" else "0")
        a, b = (berth.queue(name, "team", reclaim="fairShare", cpu=owned) for name in "ab")
        for n in range(4):
            submit(berth, f"a{n}", "2", "a")
        berth.settle()

        *_, fitting = (submit(berth, f"b{cpu}", cpu, "b") for cpu in "654")
        berth.wait(300)

        assert (fitting.state, evictions(berth), usage(a)[0], usage(b)[0]) == (State.RUNNING, 2, "4", "4")

    def test_weights_set_the_fair_split(self, berth, node):
        berth.queue("team", cpu="8")
        light = berth.queue("light", "team", reclaim="fairShare")
        heavy = berth.queue("heavy", "team", reclaim="fairShare", spec={"weight": "3"})
        for queue in ("light", "heavy"):
            for n in range(8):
                submit(berth, f"{queue}{n}", "1", queue)
        berth.wait(60)

        assert (usage(light)[0], usage(heavy)[0]) == ("2", "6")

    def test_a_job_that_keeps_coming_back_starts_no_loop(self, berth, node):
        for name, cpu in (("a", "150m"), ("b", "150m"), ("c", "0")):
            berth.queue(name, "team", "lowerPriority", "fairShare", cpu=cpu)
        submit(berth, "large", "250m", "a")
        berth.service("renewing", resources={"cpu": "50m"}, queue="c").becomes(State.RUNNING)

        submit(berth, "more", "50m", "a")
        berth.wait(30)
        early = evictions(berth)
        berth.wait(300)

        assert evictions(berth) == early

    def test_a_preempted_actor_is_suspended_with_its_memory(self, berth, node):
        berth.queue(cpu="1", within="lowerPriority")
        berth.template(resources={"cpu": "1"}, queue="q").becomes(State.READY)
        actor = berth.actor()
        berth.count_to(actor, 3)

        submit(berth, "urgent", "1", script="exit 0 2", priority=1).becomes(State.RUNNING)

        assert (berth.call(actor).count, actor.status.rollbacks) == (4, 0)

    @pytest.mark.parametrize(("fails", "progress"), [(False, 42), (True, 0)])
    def test_a_job_may_be_checkpointed_and_go_on_from_there(self, berth, node, fails, progress):
        berth.queue(cpu="1", within="lowerPriority")
        program = task(LONG, cpu="1") | {"runtime": "gvisor"}
        job = berth.apply(document("Job", "low", task=program, queue="q", onPreemption="checkpoint"))
        node.host.processes[job.becomes(State.RUNNING).attempt].memory = 42
        if fails:
            node.host.fail_next(Checkpoint)

        submit(berth, "high", "1", script="exit 0 2", priority=1).becomes(State.SUCCEEDED)

        assert node.host.processes[job.becomes(State.RUNNING).attempt].memory == progress


def test_an_alias_and_a_priority_class_are_followed_whenever_they_come(berth, node):
    berth.queue("shared", within="lowerPriority", cpu="1")
    low = berth.job("low", "serve", {"cpu": "1"}, queue="mine")
    assert low.status.reason is Reason.QUEUE_UNUSABLE
    berth.apply(document("QueueAlias", "mine", queue="shared"), document("PriorityClass", "urgent", value=0))
    low.becomes(State.RUNNING)
    high = berth.job("high", "serve", {"cpu": "1"}, queue="mine", priorityClass="urgent")
    assert high.status.reason is Reason.WAITING_FOR_QUOTA
    berth.apply(document("PriorityClass", "urgent", value=9))
    high.becomes(State.RUNNING)
