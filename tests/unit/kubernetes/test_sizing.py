"""How many nodes a group gets for what waits."""

import random
from collections import Counter

import pytest

from berth.kubernetes.sizing import UNKNOWN, Group, Member, size, with_observed_runtimes
from berth.model.api.needs import WORKER, Choice, Need, Needs, NodeRoom, Part
from berth.model.names import HOSTNAME_LABEL

PROCESS = frozenset({"process"})


def group(name="g", cpu=4, **fields):
    return Group(name=name, **{"min": 0, "max": 10, "capacity": {"cpu": cpu}, "runtimes": PROCESS} | fields)


def part(cpu, count=1, *, selector=(), tolerations=(), runtime="process", within=None, claims=()):
    choices = [Choice(selector=dict(selector), tolerations=tolerations)]
    return Part(count=count, claims={"cpu": cpu, **dict(claims)}, runtime=runtime, choices=choices, within=within)


def need(cpu, count=1, copies=1, **fields):
    return Need(parts=[part(cpu, count, **fields)], copies=copies)


def node(name, cpu=4, **fields):
    return NodeRoom(name=name, free={"cpu": cpu}, runtimes=PROCESS, **fields)


def members(*names, **fields):
    return [Member(name=name, group="g", **fields) for name in names]


def sized(groups, *waiting, pods=(), nodes=()):
    return size(groups, pods, Needs(waiting=list(waiting), nodes=list(nodes)))


@pytest.mark.parametrize(
    ("waiting", "added"),
    [
        (need(1, copies=9), 3),
        (need(3, copies=99), 10),
        (need(4, count=10), 10),
        (need(4, count=11), 0),
        (need(5), 0),
        (need(1, runtime="gvisor"), 0),
        (need(1, selector={"disk": "ssd"}), 0),
        (need(1, claims={"nvidia.com/gpu": 1}), 0),
        (need(0, copies=3, claims={"port/80": 1}), 3),
        (need(0, copies=2, claims={WORKER + "default": 1}), 2),
        (need(1, count=4, within=HOSTNAME_LABEL), 1),
        (need(1, count=5, within=HOSTNAME_LABEL), 0),
    ],
)
def test_a_group_grows_only_for_whole_workloads_that_it_could_run(waiting, added):
    assert sized([group()], waiting).add["g"] == added


def test_work_goes_to_one_group_that_suits_it():
    groups = [group("a", taints={"gpu": ""}), group("b"), group("c", cpu=8)]
    assert sized(groups, need(4), need(8)).add == {"b": 1, "c": 1}
    assert sized(groups, need(4, tolerations=("gpu",))).add == {"a": 1}


def test_a_gang_counts_the_free_room_and_the_pods_on_their_way_and_keeps_them():
    sizes = sized([group()], need(4, count=4), pods=members("up", "coming", idle_s=99), nodes=[node("up"), node("own")])
    assert (sizes.add, sizes.idle, sizes.retire) == ({"g": 1}, set(), [])


def test_a_gang_for_one_zone_gets_another_pod_when_one_lands_elsewhere():
    groups, gang = [group(labels={"zone": UNKNOWN})], need(4, count=2, within="zone")
    east, west = members("a", labels={"zone": "east"}), members("b", labels={"zone": "west"})
    assert sized(groups, gang, pods=east + members("b")).add == {}
    assert sized(groups, gang, pods=east + west).add == {"g": 1}


def test_the_margin_is_on_top_of_what_waits_and_a_cordoned_node_is_no_part_of_it():
    nodes = [node("busy", 0, busy=True), node("cordoned", open=False)]
    assert sized([group(margin=2)], need(4), pods=members("busy", "cordoned"), nodes=nodes).add == {"g": 3}


def test_pods_that_never_came_go_first_and_then_the_longest_idle():
    pods = members("old", idle_s=90) + members("newer", idle_s=70) + members("pending", idle_s=60)
    nodes = [node("old"), node("newer")]
    assert sized([group(margin=1, idle_s=60)], pods=pods, nodes=nodes).retire == ["pending", "old"]
    assert sized([group(margin=1, idle_s=100)], pods=pods, nodes=nodes).retire == []


def test_a_group_does_not_grow_for_a_runtime_that_its_nodes_turn_out_to_lack():
    hopeful = group(runtimes=frozenset({"process", "gvisor"}))
    assert sized([with_observed_runtimes(hopeful, [node("a")])], need(1, runtime="gvisor")).add == {}


def random_case(dice):
    groups, pods, nodes = [], [], []
    for name in "abc"[: dice.randint(1, 3)]:
        low, cpu = dice.randint(0, 2), dice.choice([2, 4, 8])
        bounds = {"min": low, "max": low + dice.randint(0, 8), "margin": dice.randint(0, 2), "idle_s": 50}
        groups.append(group(name, cpu, labels={"in": name, "zone": UNKNOWN}, **bounds))
        for index in range(dice.randint(0, 5)):
            labels = dice.choice([None, {"in": name, "zone": dice.choice("xy")}])
            pods.append(Member(name=f"{name}-{index}", group=name, idle_s=dice.randint(0, 99), labels=labels))
            if labels and dice.random() < 0.8:
                used = dice.choice([0, dice.randint(1, cpu)])
                nodes.append(node(pods[-1].name, cpu - used, labels=labels, busy=used > 0, open=dice.random() < 0.9))

    def any_part():
        selector = dice.choice([{}, {}, {"in": dice.choice("abc")}])
        return part(dice.randint(1, 9), dice.randint(1, 4), selector=selector, within=dice.choice([None, None, "zone"]))

    waiting = [
        Need(parts=[any_part() for _ in range(dice.randint(1, 2))], copies=dice.randint(1, 3))
        for _ in range(dice.randint(0, 4))
    ]
    return groups, pods, nodes, waiting


@pytest.mark.parametrize("seed", range(10))
def test_any_sizing_keeps_its_bounds_spares_busy_nodes_and_does_not_overshoot(seed):
    dice = random.Random(seed)
    for _ in range(100):
        groups, pods, nodes, waiting = random_case(dice)
        sizes = sized(groups, *waiting, pods=pods, nodes=nodes)

        had = Counter(pod.group for pod in pods)
        retired = Counter(pod.group for pod in pods if pod.name in sizes.retire)
        for each in groups:
            assert each.min <= had[each.name] + sizes.add[each.name] - retired[each.name]
            assert had[each.name] + sizes.add[each.name] <= max(each.max, had[each.name])
            assert not (sizes.add[each.name] and retired[each.name])
        assert set(sizes.retire) <= sizes.idle & {pod.name for pod in pods if pod.idle_s >= 50}
        assert not sizes.idle & {each.name for each in nodes if each.busy or not each.open}
        assert sized(groups, *waiting, need(9), pods=pods, nodes=nodes) == sizes

        added = [Member(name=f"new-{n}", group=name) for n, name in enumerate(sizes.add.elements())]
        assert sized(groups, *waiting, pods=pods + added, nodes=nodes).add == {}
