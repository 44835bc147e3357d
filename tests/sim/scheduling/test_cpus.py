import pytest
from msgspec import to_builtins

from berth.cli.render.cpus import draw
from berth.model.api.status import Reason, State
from berth.model.cpus import Core, CpuLayout
from berth.model.errors import Invalid
from berth.model.names import Kind
from tests.sim.harness.cluster import document, task

# A simulated node has four cores of two threads, n and n + 4. The first two are NUMA node 0.


def cpus_of(thing):
    return sorted(instance.exclusive_cpus for instance in thing.status.instances)


def test_members_get_disjoint_cores_and_the_rest_wait_for_them(berth, node):
    berth.cpu_pools(exclusive="0-3")
    gang = berth.pinned("gang", exclusive=2, spec={"count": 2}).becomes(State.RUNNING)
    assert cpus_of(gang) == ["0-1", "2-3"]
    late = berth.pinned("late", exclusive=1)
    assert late.status.reason is Reason.NO_CAPACITY
    assert "cpupool/exclusive=1" in late.status.message
    berth.delete(gang)
    late.becomes(State.RUNNING)


def test_strict_waits_where_preferred_spans_two_numa_nodes(berth, node):
    berth.cpu_pools(exclusive="1-2", default="0,4")
    strict = berth.pinned("strict", numa="strict", exclusive=2)
    assert "one NUMA node" in strict.status.message
    assert cpus_of(berth.pinned("loose", exclusive=2).becomes(State.RUNNING)) == ["1-2"]


def test_a_held_core_joins_its_new_pool_only_when_it_is_let_go(berth, node):
    pools = berth.cpu_pools(exclusive="1", default="0,4")
    holder = berth.pinned(exclusive=1).becomes(State.RUNNING)
    berth.cpu_pools(exclusive="2", default="0-1,4-5").becomes(State.READY)
    assert (pools.status.reason, cpus_of(holder), node.host.layout.default) == (Reason.CORES_HELD, ["1"], (0, 4))
    berth.delete(holder)
    berth.until(lambda: node.host.layout.default == (0, 1, 4, 5))
    assert pools.becomes(State.READY).status.reason is None


def test_a_default_pool_whose_cores_are_all_held_borrows_free_ones(berth, node):
    berth.cpu_pools(exclusive="1", default="0")
    holder = berth.pinned(exclusive=1).becomes(State.RUNNING)
    berth.cpu_pools(exclusive="0,2-3", default="1").becomes(State.READY)
    assert node.host.layout.default == (0, 4)
    all_three = berth.pinned("three", exclusive=3)
    assert all_three.status.reason is Reason.NO_CAPACITY
    berth.delete(holder)
    assert cpus_of(all_three.becomes(State.RUNNING)) == ["0,2-3"]


def test_a_core_that_is_lent_is_not_drawn_as_free(berth, node, capsys):
    def drawing():
        draw(iter([{"metadata": {"name": "n1"}, "status": to_builtins(berth.thing(Kind.NODE, "n1").status)}]))
        return capsys.readouterr().out

    berth.cpu_pools(exclusive="0-3")
    berth.pinned(exclusive=1).becomes(State.RUNNING)
    assert "NUMA 0   #.\n" in drawing()
    berth.cpu_pools(exclusive="1-3", default="0").becomes(State.READY)
    assert "CPU 1,5 is lent to the default pool until held cores are released.\n  NUMA 0   #d\n" in drawing()


def test_deleting_the_pools_frees_every_core_but_those_held(berth, node):
    pools = berth.cpu_pools(exclusive="1", default="0")
    holder = berth.pinned(exclusive=1).becomes(State.RUNNING)
    berth.delete(pools)
    berth.until(lambda: node.host.layout.default == (0, 2, 3, 4, 6, 7))
    berth.delete(holder)
    berth.until(lambda: node.host.layout == CpuLayout())


def test_with_no_default_pool_other_tasks_and_the_shared_pool_have_one_budget(berth):
    berth.add_node("n1", cpu="2", cores=(Core((0,)), Core((1,))))
    berth.cpu_pools(exclusive="1", shared="0")
    plain = berth.job("plain", "serve", {"cpu": "600m"}).becomes(State.RUNNING)
    shared = berth.pinned(shared="500m")
    assert shared.status.reason is Reason.NO_CAPACITY
    berth.delete(plain)
    shared.becomes(State.RUNNING)


def test_a_node_of_exclusive_pools_takes_no_other_task(berth, node):
    berth.cpu_pools(exclusive="0-3")
    assert "has only exclusive CPU pools" in berth.job().status.message


def test_a_queue_counts_cores_and_preempts_for_them(berth, node):
    berth.cpu_pools(exclusive="0-2", default="3")
    berth.queue(within="lowerPriority", **{"cpupool/exclusive": "2"})
    low = berth.pinned("low", exclusive=2, spec={"queue": "q"}).becomes(State.RUNNING)
    assert berth.pinned("peer", exclusive=1, spec={"queue": "q"}).status.reason is Reason.WAITING_FOR_QUOTA
    berth.pinned("high", exclusive=2, spec={"queue": "q", "priority": 1}).becomes(State.RUNNING)
    assert low.status.evictions == 1


def test_holders_keep_their_cores_through_a_restart_of_the_server(berth, node):
    berth.cpu_pools(exclusive="0-1", default="3")
    first = berth.pinned("first", exclusive=1).becomes(State.RUNNING)
    berth.server.crash(1)
    berth.until(lambda: berth.thing(Kind.NODE, "n1").state is State.READY)
    assert (cpus_of(berth.pinned("second", exclusive=1).becomes(State.RUNNING)), cpus_of(first)) == (["1"], ["0"])


def test_the_most_particular_selector_wins(berth):
    berth.add_node("a", {"type": "dpdk"})
    berth.add_node("b")
    general, special = berth.cpu_pools("all", shared="0"), berth.cpu_pools("dpdk", {"type": "dpdk"}, exclusive="0")
    assert (general.status.nodes, special.status.nodes) == (["b"], ["a"])


def test_a_node_that_joins_later_and_does_not_suit_has_no_pools(berth):
    pools = berth.cpu_pools(exclusive="9")
    berth.add_node("n1")
    assert (pools.state, pools.status.reason) == (State.FAILED, Reason.POOLS_UNFIT)
    assert "lacks CPU 9" in berth.thing(Kind.NODE, "n1").status.message


@pytest.mark.parametrize(
    ("pools", "words"),
    [
        ({"exclusive": "7-9"}, 'Node "n1" lacks CPU 8-9'),
        ({"exclusive": "1", "shared": "5"}, 'CPUs 1,5 as siblings, which are split between "exclusive" and "shared"'),
    ],
)
def test_pools_that_do_not_suit_a_node_are_refused_and_the_old_ones_stay(berth, node, pools, words):
    berth.cpu_pools(exclusive="2", default="0").becomes(State.READY)
    with pytest.raises(Invalid, match=words):
        berth.cpu_pools(**pools)
    assert cpus_of(berth.pinned(exclusive=1).becomes(State.RUNNING)) == ["2"]


def test_a_fraction_of_an_exclusive_core_is_refused_whichever_comes_second(berth, node):
    waiting = berth.pinned(exclusive="1500m")
    with pytest.raises(Invalid, match=r'Job "pinned" waits for this pool, and "1500m" is a fraction of a core'):
        berth.cpu_pools(exclusive="0-1")
    berth.delete(waiting)
    berth.cpu_pools(exclusive="0-1")
    halves = [{"command": ["serve"], "pool": "exclusive", "cpus": "500m"}] * 2
    with pytest.raises(Invalid, match=r'cpuPools.exclusive: "500m" is a fraction of a core'):
        berth.apply(document("Job", "j", task={"cpuPools": {"exclusive": 1}, "processes": halves}))


def test_an_idle_actor_gives_its_core_to_one_that_is_wanted(berth, node):
    berth.cpu_pools(exclusive="0", default="1")
    berth.apply(document("ActorTemplate", "counter", task=task() | {"cpuPools": {"exclusive": 1}})).becomes(State.READY)
    one, other = berth.actor("one"), berth.actor("other")
    assert [berth.call(actor).count for actor in (one, other, one)] == [1, 1, 2]
