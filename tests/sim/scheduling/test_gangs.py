"""Gangs' and schedules' stories, on the real cores and fake hosts."""

from datetime import UTC, datetime

import pytest

from berth.agent.machine.effects import AwaitReady
from berth.model.api.status import Reason, State
from berth.model.names import HOSTNAME_LABEL, Kind
from tests.sim.harness.cluster import Berth, document, task

LONG = "exit 0 10000"
WHOLE_NODE = {"cpu": "4"}


def environments(berth):
    processes = (each for node in berth.nodes.values() for each in node.host.processes.values() if each.alive)
    return sorted((each.launch.task.env for each in processes), key=lambda env: int(env["RANK"]))


def racks(berth, **sizes):
    berth.apply(document("Topology", "default", levels=["rack", HOSTNAME_LABEL]))
    for rack, size in sizes.items():
        for n in range(size):
            berth.add_node(f"{rack}{n}", {"rack": rack})


def test_members_of_all_groups_know_their_rank_and_their_leader(berth, node):
    groups = [{"name": "leader", "task": task(LONG)}, {"name": "workers", "count": 2, "task": task(LONG)}]
    berth.apply(document("Job", "job", groups=groups)).becomes(State.RUNNING)

    told = environments(berth)

    ranks = [(env["RANK"], env["BERTH_GROUP"], env["BERTH_GROUP_INDEX"]) for env in told]
    assert ranks == [("0", "leader", "0"), ("1", "workers", "0"), ("2", "workers", "1")]
    assert len({(env["MASTER_ADDR"], env["MASTER_PORT"], env["WORLD_SIZE"]) for env in told}) == 1


def test_two_groups_of_one_wait_for_a_node_that_takes_one_task(berth):
    node = berth.add_node("n1", tasks="1")

    job = berth.apply(document("Job", "job", groups=[{"name": name, "task": task(LONG)} for name in "ab"]))
    berth.settle()

    assert (job.status.reason, node.host.starts) == (Reason.NO_CAPACITY, [])


def test_min_count_takes_as_many_as_fit(berth):
    berth.add_node("n1", cpu="100")
    berth.queue(cpu="9")

    job = berth.job(resources={"cpu": "1"}, count=20, minCount=5, queue="q").becomes(State.RUNNING)

    assert [env["WORLD_SIZE"] for env in environments(berth)] == ["9"] * 9
    assert job.becomes(State.SUCCEEDED).status.succeeded == 9


def test_indexes_are_worked_through_so_many_at_a_time(berth, node):
    job, seen, check = berth.job(count=2, completions=7), [], berth.world.after_each_step
    berth.world.after_each_step = lambda: (check(), seen.append([env["RANK"] for env in environments(berth)]))

    job.becomes(State.SUCCEEDED)

    assert (max(map(len, seen)), len(node.host.starts)) == (2, 7)
    assert {rank for ranks in seen for rank in ranks} == set("0123456")


def test_a_gang_that_is_not_ready_in_time_gives_everything_back(berth, node):
    queue = berth.queue(cpu="4")
    node.host.fail_next(AwaitReady, None)
    probed = task(LONG, cpu="2") | {"ready": {"tcp": True}}
    gang = berth.apply(document("Job", "gang", task=probed, count=2, queue="q", recovery={"startTimeout": "5s"}))
    waiting = berth.job("waiting", "exit 0 3", {"cpu": "1"}, queue="q")

    gang.becomes(State.PENDING, within_s=6)

    assert (gang.status.reason, gang.status.instances) == (Reason.REQUEUED, [])
    assert waiting.becomes(State.RUNNING, within_s=1)
    assert queue.status.usage[0].used == "1"
    gang.becomes(State.RUNNING)


def test_a_required_domain_is_the_smallest_that_fits_or_the_nearest_is_named(berth):
    racks(berth, a=4, b=2, c=1)

    fitting = berth.job("fitting", LONG, WHOLE_NODE, count=2, topology={"required": "rack"})
    too_large = berth.job("large", LONG, WHOLE_NODE, count=5, topology={"required": "rack"})

    assert fitting.nodes == ["b0", "b1"]
    assert "rack=a, has room for 4" in too_large.status.message


def test_groups_share_a_required_domain(berth):
    racks(berth, a=2, b=3)
    groups = [{"name": name, "count": count, "task": task(LONG, cpu="4")} for name, count in (("l", 1), ("w", 2))]

    job = berth.apply(document("Job", "job", groups=groups, topology={"required": "rack"}))

    assert job.nodes == ["b0", "b1", "b2"]


def test_groups_share_a_domain_of_a_tainted_flavor(berth):
    berth.add_node("n1", {"rack": "a"}, taints={"gpu": ""})
    berth.apply(document("Flavor", "gpu", tolerations=["gpu"]))
    berth.queue(spec={"quota": [{"flavor": "gpu", "resources": {"cpu": {"nominal": "4"}}}]})
    groups = [{"name": name, "task": task(LONG, cpu="1")} for name in "ab"]

    berth.apply(document("Job", "job", groups=groups, queue="q", topology={"required": "rack"})).becomes(State.RUNNING)


def test_groups_are_packed_so_that_the_next_one_fits(berth):
    for name in ("n1", "n2"):
        berth.add_node(name, cpu="6")
    groups = [{"name": f"g{cpu}", "count": 6 // cpu, "task": task(LONG, cpu=str(cpu))} for cpu in (2, 3)]

    berth.apply(document("Job", "job", groups=groups)).becomes(State.RUNNING)


def test_only_the_members_of_lost_nodes_move_and_they_stay_in_the_domain(berth):
    racks(berth, a=8, b=2)
    job = berth.job("job", LONG, WHOLE_NODE, count=6, topology={"required": "rack"}).becomes(State.RUNNING)
    before = job.status.instances

    for lost in before[:2]:
        berth.nodes[lost.node].crash()
    berth.until(lambda: job.state is State.RUNNING and not {each.attempt for each in before[:2]} & set(job.attempts))

    assert job.attempts[2:] == [each.attempt for each in before[2:]]
    assert {name[0] for name in job.nodes} == {"a"}


def test_a_gang_that_cannot_be_repaired_requeues_and_others_go_on(berth):
    racks(berth, a=2, b=1)
    gang = berth.job("gang", LONG, WHOLE_NODE, count=2, topology={"required": "rack"}).becomes(State.RUNNING)
    berth.nodes["a1"].crash()
    berth.delete_node(berth.nodes["a1"])

    berth.job("other", LONG, WHOLE_NODE).becomes(State.RUNNING)

    assert gang.becomes(State.PENDING).status.instances == []
    assert "no room for the members that it has lost" in gang.status.last_eviction


def test_with_repair_gang_one_failure_restarts_all(berth, node):
    job = berth.job(script=LONG, count=3, repair="gang").becomes(State.RUNNING)
    before = job.attempts
    node.host.kill(before[0], 0)
    berth.until(lambda: job.status.succeeded == 1)

    node.host.kill(before[1])
    job.becomes(State.PENDING)

    assert len(set(job.becomes(State.RUNNING).attempts) - set(before)) == 3


def test_the_time_limit_adds_up_across_a_suspend(berth, node):
    job = berth.job(script=LONG, timeLimit="10s").becomes(State.RUNNING)
    berth.wait(6)
    berth.job(script=LONG, timeLimit="10s", suspend=True).becomes(State.SUSPENDED)
    berth.wait(100)

    berth.job(script=LONG, timeLimit="10s").becomes(State.RUNNING)

    assert job.becomes(State.FAILED, within_s=5).status.reason is Reason.TIME_LIMIT


def test_a_finished_job_is_cleaned_up_after_its_time_even_across_a_restart(berth, node):
    job = berth.job(deleteAfter="1m").becomes(State.SUCCEEDED)
    berth.server.crash(restart_after_s=1)

    berth.wait(55)
    assert job.exists
    berth.until(lambda: not job.exists, within_s=10)


@pytest.mark.parametrize(("overlap", "active", "starts"), [("skip", 1, 1), ("replace", 1, 3), ("allow", 3, 3)])
def test_a_schedule_follows_its_overlap_policy(berth, node, overlap, active, starts):
    cron = berth.apply(document("CronJob", "tick", schedule="* * * * *", overlap=overlap, job={"task": task(LONG)}))

    berth.wait(cron.status.next_at.timestamp() - berth.world.now + 130)

    assert (len(cron.status.active), len(node.host.processes), len(node.host.starts)) == (active, active, starts)


def test_a_schedule_keeps_its_time_zone_and_only_so_many_finished_jobs(berth, node):
    spec = {"schedule": "*/5 9 * * *", "timeZone": "Asia/Kolkata", "keep": 2, "job": {"task": task("exit 0 1")}}
    cron = berth.apply(document("CronJob", "morning", **spec))
    berth.settle()
    first = cron.status.next_at
    assert (first.hour, first.minute) == (3, 30)

    berth.server.crash(restart_after_s=first.timestamp() - berth.world.now + 400)
    node.crash(restart_after_s=first.timestamp() - berth.world.now + 400)
    berth.wait(first.timestamp() - berth.world.now + 1000)

    assert len(node.host.starts) == 3
    assert len(cron.status.finished) == sum(key[0] is Kind.JOB for key in berth.server.rows) == 2


def test_a_schedule_does_not_fire_again_in_the_hour_that_is_repeated():
    berth = Berth()
    berth.world.now = datetime(2027, 11, 7, 6, 10, tzinfo=UTC).timestamp()
    spec = {"schedule": "30 1 * * *", "timeZone": "America/New_York", "job": {"task": task()}}

    status = berth.apply(document("CronJob", "nightly", **spec)).status

    assert (status.next_at, status.active) == (datetime(2027, 11, 8, 6, 30, tzinfo=UTC), [])
