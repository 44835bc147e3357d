"""What a namespace's work is charged to, and what its Quota bounds."""

import pytest

from berth.agent.machine.events import Exited
from berth.core.events import DeleteAsked
from berth.core.tenants import charging
from berth.kinds.actor.requests import ForkAsked, NameAsked
from berth.model.api.status import Reason, State
from berth.model.errors import Invalid, OverQuota
from berth.model.names import Key, Kind
from berth.model.quantities import MEMORY, amount
from tests.sim.harness.cluster import Thing, document, task
from tests.sim.harness.tenants import Tenant

SANDBOX = {"runtime": "gvisor"}
DATA = {"volumes": [{"path": "/data", "size": "1Gi"}]}


@pytest.fixture
def shop(berth, node):
    return Tenant(berth, "shop")


def states(berth, things):
    berth.wait(3)
    return [each.state for each in things]


def used(queue):
    return {each.resource: each.used for each in queue.status.usage}


def test_work_that_names_no_queue_is_charged_to_the_queue_that_lists_its_namespace(berth, shop):
    berth.queue("all", spec={"namespaces": ["shop", "lab"]}, tasks="9")
    own = berth.queue("own", spec={"namespaces": ["shop"]}, tasks="1")
    jobs = [shop.job("a"), shop.job("b"), shop.job("c", queue="all"), berth.job("elsewhere", "serve")]

    assert states(berth, jobs) == [State.RUNNING, State.PENDING, State.RUNNING, State.RUNNING]
    assert used(own) == {"tasks": "1"}
    assert 'It is charged to Queue "own", as that lists its namespace.' in shop.why(jobs[1])


WAYS_ROUND = {
    "no queue": lambda shop: shop.job("more"),
    "a queue that lists nobody": lambda shop: shop.job("more", queue="open"),
    "an alias": lambda shop: shop.apply("QueueAlias", "small", queue="open") and shop.job("more", queue="small"),
    "a priority class": lambda shop: shop.job("more", priorityClass="top"),
    "requests of zero": lambda shop: shop.job("more", fields={"resources": {"cpu": "0", "memory": "0"}}),
    "a service": lambda shop: shop.apply("Service", "more", task=task()),
    "a stream": lambda shop: shop.apply("Stream", "more", stages=[{"name": "a", "task": task()}]),
    "a cron job": lambda shop: shop.apply("CronJob", "more", schedule="* * * * *", job={"task": task()}),
    "a trial run": lambda shop: shop.template(start="clone"),
    "a built-in sandbox": lambda shop: shop.apply("Actor", "more", template="base"),
}


@pytest.mark.parametrize("way", WAYS_ROUND)
def test_there_is_no_way_round_a_quotas_queue(berth, node, shop, way):
    berth.queue("open")
    berth.apply(document("PriorityClass", "top", value=1000))
    small = berth.queue("small", cpu="1")
    shop.quota(queue="small")
    first = shop.job("first", fields={"resources": {"cpu": "1"}})

    WAYS_ROUND[way](shop)
    berth.wait(65 if way == "a cron job" else 3)

    assert (node.host.starts, small.status.waiting) == ([first.attempt], 1)


def test_it_may_name_another_queue_that_lists_it(berth, shop):
    berth.queue("small", spec={"namespaces": ["lab"]}, tasks="1")
    extra = berth.queue("extra", spec={"namespaces": ["shop"]}, tasks="1")
    shop.quota(queue="small")
    jobs = [shop.job("a", queue="small"), shop.job("b", queue="extra"), shop.job("c")]

    assert states(berth, jobs) == [State.RUNNING, State.RUNNING, State.PENDING]
    assert used(extra) == {"tasks": "1"}
    with pytest.raises(Invalid, match="a namespace has one queue"):
        shop.quota("second", queue="extra")


def test_it_is_charged_what_it_could_use_and_held_to_that(berth, node, shop):
    small = berth.queue("small", cpu="3", memory="3Gi")
    shop.quota(queue="small")
    [actor] = shop.actors(1, SANDBOX)
    launch = berth.call(actor).process.launch
    raised = SANDBOX | {"resources": {"cpu": "100m", "memory": "64Mi"}, "limits": {"memory": "2Gi"}}
    shop.keep_awake(actor)
    jobs = [shop.job("a", fields=raised), shop.job("b", fields=raised)]

    assert states(berth, jobs) == [State.RUNNING, State.PENDING]
    assert used(small) == {"cpu": "1100m", "memory": "2560Mi"}
    assert (launch.task.ceilings, launch.actor.warm) == (charging.CEILINGS, 0)
    assert "charged what it could use: memory=2Gi" in shop.why(jobs[1])


def test_a_cpu_pool_is_no_way_round_a_quota_of_cpus(berth, shop):
    berth.cpu_pools(exclusive="1-3", default="0")
    berth.queue("small", cpu="1")
    shop.quota(queue="small")
    jobs = [shop.job(name, fields={"cpuPools": {"exclusive": 1}}) for name in "ab"]

    assert states(berth, jobs) == [State.RUNNING, State.PENDING]


def test_a_new_quota_counts_what_runs_and_moves_what_waits(berth, shop):
    small, large = berth.queue("small", tasks="1"), berth.queue("large", tasks="9")
    berth.queue("held", spec={"stop": "hold"})
    jobs = [shop.job("a"), shop.job("b"), shop.job("c", queue="held")]
    assert states(berth, jobs) == [State.RUNNING, State.RUNNING, State.PENDING]

    quota = shop.quota(queue="small")
    berth.wait(1)
    berth.server.crash(0.1)
    assert states(berth, jobs) == [State.RUNNING, State.RUNNING, State.PENDING]
    assert (used(small), jobs[2].status.reason) == ({"tasks": "2"}, Reason.WAITING_FOR_QUOTA)

    shop.quota(queue="large")
    assert states(berth, jobs) == [State.RUNNING] * 3
    assert (used(small), used(large)) == ({"tasks": "0"}, {"tasks": "3"})

    berth.delete(quota)
    assert used(large) == {"tasks": "0"}


def test_actors_are_bounded_asleep_and_as_forks_and_across_a_restart(berth, shop):
    first, _ = shop.actors(2)
    quota = shop.quota(actors=3)
    berth.server.step(ForkAsked(first.key, "fork"))
    berth.wait(1)
    berth.server.crash(0.1)
    berth.settle()

    assert not any(key.kind is Kind.ACTOR for key in berth.server.cluster.objects)
    with pytest.raises(OverQuota, match=r"allows 3 actors, awake or asleep\. It has 3"):
        shop.apply("Actor", "more", template="counter")
    with pytest.raises(OverQuota):
        berth.server.step(ForkAsked(first.key, "more"))
    assert (quota.status.usage.actors, quota.status.reason) == (3, Reason.EXCEEDS_QUOTA)
    shop.apply("Actor", first.key.name, template="counter", lifetime="1d")
    berth.actor("of-another-namespace")

    berth.delete(first)
    with pytest.raises(OverQuota, match="no room for 2 more"):
        berth.apply(*(shop.document("Actor", name, template="counter") for name in "xy"))
    shop.apply("Actor", "more", template="counter")


def test_over_its_storage_it_gets_nothing_new_and_loses_nothing(berth, shop):
    old, spare, unborn = shop.actors(3, SANDBOX)
    for actor in (old, spare):
        berth.count_to(actor, 2)
        berth.suspend(actor)
    berth.settle()
    stored_bytes = shop.usage.storage.used_bytes
    berth.server.crash(0.1)
    berth.settle()
    assert shop.usage.storage.parts["snapshots"] == stored_bytes >= 2 * old.status.snapshot.size_bytes > 0
    shop.quota(storage=str(stored_bytes))

    for refused in (
        lambda: shop.apply("Actor", "more", template="counter"),
        lambda: shop.apply("Volume", "more", size="64Mi"),
        lambda: berth.server.step(ForkAsked(old.key, "more")),
        lambda: berth.server.step(NameAsked(old.key, "more")),
    ):
        with pytest.raises(OverQuota, match="of storage"):
            refused()
    shop.keep_awake(unborn)
    berth.until(lambda: unborn.status.reason is Reason.EXCEEDS_QUOTA)
    assert berth.call(old).count == 3
    assert berth.suspend(old) is None
    assert berth.call(old).count == 4

    berth.delete(old)
    unborn.becomes(State.RUNNING)


def test_volumes_count_at_their_size_whoever_makes_them(berth, shop):
    shop.quota(storage="3584Mi")
    volume = shop.apply("Volume", "v", size="1Gi")
    with pytest.raises(OverQuota, match="no room for 3Gi more"):
        shop.apply("Volume", "v", size="4Gi")
    service = shop.apply("Service", "db", replicas=3, task=task() | SANDBOX | DATA)
    berth.wait(10)

    assert (len(service.attempts), service.status.reason) == (2, Reason.EXCEEDS_QUOTA)
    berth.delete(volume)
    berth.until(lambda: len(service.attempts) == 3)

    berth.server.step(DeleteAsked(service.key, volumes=True))
    berth.until(lambda: not Thing(berth, Key.of(Kind.VOLUME, "db-0-data", "shop")).exists)
    assert shop.usage.storage.used_bytes == 0


def test_a_queue_that_a_quota_names_is_only_for_that_namespace_and_those_that_it_lists(berth, shop):
    lab, small = Tenant(berth, "lab"), berth.queue("small", tasks="1")
    early = [lab.job(name, queue="small") for name in "ab"]
    assert states(berth, early) == [State.RUNNING, State.PENDING]

    quota = shop.quota(queue="small")
    own = shop.job("own")

    assert states(berth, [*early, own]) == [State.RUNNING, State.PENDING, State.RUNNING]
    assert (early[1].status.reason, used(small)) == (Reason.QUEUE_UNUSABLE, {"tasks": "1"})
    lab.apply("QueueAlias", "alias", queue="small")
    for name in ("small", "alias"):
        with pytest.raises(Invalid, match='takes no work from the namespace "lab"'):
            lab.job("late", queue=name)

    berth.queue("small", spec={"namespaces": ["lab"]}, tasks="3")
    assert (states(berth, early), used(small)) == ([State.RUNNING] * 2, {"tasks": "3"})
    berth.queue("small", tasks="3")
    assert used(small) == {"tasks": "1"}
    berth.delete(quota)
    assert used(small) == {"tasks": "2"}


def test_a_task_that_passes_the_limit_which_a_quota_gave_it_is_told_of_that(berth, node, shop):
    berth.queue("small", memory="2Gi")
    shop.quota(queue="small")
    job = shop.job("hungry", recovery={"maxFailures": 1}).becomes(State.RUNNING)

    node.tell(Exited(job.attempt, 137, exceeded=Reason.OUT_OF_MEMORY))

    message = job.becomes(State.FAILED).status.message
    assert "more than 512Mi of memory, the limit that its namespace's Quota" in message
    assert "`resources.memory`" in message


@pytest.mark.parametrize(("room", "held_to"), [("300Mi", 300), ("2Gi", 512), ("8Gi", 2048), ("64Gi", 4096)])
def test_a_built_in_sandbox_is_held_to_what_suits_a_quotas_queue(berth, shop, room, held_to):
    small = berth.queue("small", cpu="500m", memory=room)
    shop.quota(queue="small")
    box = shop.apply("Actor", "box", template="base")

    assert berth.resume(box) is None

    task = berth.server.cluster.attempts[box.attempt].launch.task
    assert task.memory_limit_bytes == amount(MEMORY, used(small)["memory"]) == held_to << 20
    assert used(small)["cpu"] == "500m"


@pytest.mark.parametrize("whose", ["its own", "its template's", "no queue"])
def test_who_waits_for_an_actor_that_can_never_fit_is_refused_at_once(berth, shop, whose):
    berth.queue("small", memory="2Gi")
    shop.quota(queue="missing" if whose == "no queue" else "small")
    large = {"limits": {"memory": "4Gi"}}
    if whose == "its own":
        actor = shop.apply("Actor", "box", template="base", **large)
    else:
        shop.template(fields=SANDBOX | large)
        actor = shop.apply("Actor", "box", template="counter")
    berth.wait(10)
    cause = 'Queue "missing" does not exist' if whose == "no queue" else 'Queue "small" can have at most 2Gi'

    request = berth.send(actor)
    berth.until(lambda: request.status, within_s=1)
    assert request.status == 502
    assert cause in berth.resume(actor).message

    berth.queue("missing" if whose == "no queue" else "small", memory="4Gi")
    berth.wait(10)
    assert berth.resume(actor) is None
