"""Random trees of queues and fixed sets of jobs, checked at every step against a model that shares no code."""

from collections import Counter
from itertools import combinations

import pytest

from berth.model.api.status import State
from tests.sim.harness.cluster import Berth

LEAVES = {"a": "left", "b": "left", "c": "root", "d": "root"}
PARENTS = LEAVES | {"left": "root", "root": None}


class Model:
    """Usage is within limits if each queue's surplus, passed up the tree, is allowed at each level."""

    def __init__(self, limits):
        self.limits = limits

    def balance(self, queue, usage):
        """What a queue has to spare for its parent, negative if it borrows; None if it is beyond a limit."""
        limits = self.limits[queue]
        below = [self.balance(child, usage) for child, parent in PARENTS.items() if parent == queue]
        if None in below:
            return None
        spare = limits["nominal"] + sum(below) - usage[queue]
        if spare < -limits.get("borrowingLimit", 0 if queue == "root" else 10**6):
            return None
        return min(spare, limits.get("lendingLimit", spare))

    def allows(self, usage):
        return self.balance("root", usage) is not None


def random_tree(berth, pick):
    limits = {}
    for name, parent in PARENTS.items():
        limits[name] = {"nominal": pick(range(7) if name in LEAVES else [0, 0, 2])}
        if parent:
            limits[name] |= pick([{}, {}, {"borrowingLimit": pick(range(4))}])
        if name in LEAVES:
            limits[name] |= pick([{}, {}, {"lendingLimit": pick(range(limits[name]["nominal"] + 1))}])
        berth.queue(
            name,
            parent,
            pick(["never", "lowerPriority", "lowerOrNewerEqualPriority"]),
            pick(["never", "lowerPriority", "any", "fairShare", "fairShare"]),
            {"quota": [{"resources": {"cpu": limits[name]}}], "weight": pick(["0", "1", "1", "2"])},
        )
    return Model(limits)


def held(berth):
    usage = Counter()
    for attempt in berth.server.cluster.attempts.values():
        usage[attempt.queue] += attempt.claims["cpu"] // 1000
    return usage


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_limits_hold_gangs_are_whole_and_evictions_end(first):
    for seed in range(first, first + 10):
        berth = Berth(seed)
        pick, check = berth.world.random.choice, berth.world.after_each_step
        for n in range(3):
            berth.add_node(f"n{n}", cpu=pick("468"))
        model = random_tree(berth, pick)

        def within_limits(berth=berth, model=model, check=check, seed=seed):
            check()
            assert model.allows(held(berth)), f"seed {seed}: {held(berth)} is beyond {model.limits}"

        berth.world.after_each_step = within_limits
        jobs = {}
        for n in range(14):
            shape = pick(list(LEAVES)), pick([1, 1, 2, 3]), pick([1, 1, 2, 3])
            job = berth.job(
                f"j{n}", "serve", {"cpu": str(shape[1])}, queue=shape[0], count=shape[2], priority=pick([0, 1, 2])
            )
            jobs[job] = shape
            berth.wait(pick([0.001, 0.5]))
        berth.wait(20)
        evicted = sum(job.status.evictions for job in jobs)
        berth.wait(20)

        assert sum(job.status.evictions for job in jobs) == evicted, f"seed {seed}: evictions go on"
        nodes = berth.server.cluster.nodes.values()
        for job, (queue, cpu, count) in jobs.items():
            assert len(job.attempts) == (count if job.state is State.RUNNING else 0), f"seed {seed}: part of a gang"
            room = sum((node.record.info.capacity["cpu"] - node.used["cpu"]) // (cpu * 1000) for node in nodes)
            fits = room >= count and model.allows(held(berth) + Counter({queue: cpu * count}))
            assert job.state is State.RUNNING or not fits, f"seed {seed}: {job.key} waits though it fits"


@pytest.mark.parametrize("seed", range(30))
def test_as_few_are_evicted_as_any_set_that_would_do(seed):
    berth = Berth(seed)
    pick = berth.world.random.choice
    berth.add_node("n1", cpu="100")
    sizes = [pick(range(1, 6)) for _ in range(6)]
    free, wanted = pick(range(3)), pick(range(1, 16))
    berth.queue(cpu=str(sum(sizes) + free), within="lowerPriority")
    low = [berth.job(f"low{n}", "serve", {"cpu": str(cpu)}, queue="q") for n, cpu in enumerate(sizes)]
    berth.settle()

    berth.job("high", "serve", {"cpu": str(wanted)}, queue="q", priority=1)
    berth.settle()

    enough = (n for n in range(7) for some in combinations(sizes, n) if sum(some) + free >= wanted)
    assert sum(job.status.evictions for job in low) == next(enough, 0)


@pytest.mark.parametrize("seed", range(20))
def test_a_queue_that_reclaims_is_never_kept_from_its_own_quota(seed):
    berth = Berth(seed)
    pick = berth.world.random.choice
    berth.add_node("n1", cpu="100", memory="100Gi", tasks="100")
    owned = {name: {"cpu": pick(range(2, 7)), "memory": pick(range(2, 7))} for name in "abc"}
    for name, own in owned.items():
        order = {"order": pick(["bestEffort", "strict"])}
        berth.queue(name, "team", "never", "any", order, cpu=str(own["cpu"]), memory=f"{own['memory']}Gi")

    # Two queues take all that they can, in work of every shape. Then the third asks for no more than it owns.
    for n in range(8):
        resources = {"cpu": pick("123"), "memory": f"{pick('123')}Gi"}
        if pick([True, False]):
            berth.service(f"s{n}", resources=resources, replicas=pick([1, 3]), queue=pick("ab"), priority=9)
        else:
            berth.job(f"j{n}", "serve", resources, count=3, minCount=pick([1, 3]), queue=pick("ab"), priority=9)
    berth.wait(10)
    count, small = min(owned["c"].values()), {"cpu": "1", "memory": "1Gi"}
    if pick([True, False]):
        owner = berth.service("owner", resources=small, replicas=count, queue="c")
    else:
        owner = berth.job("owner", "serve", small, count=count, queue="c")

    assert len(owner.becomes(State.RUNNING).attempts) == count
