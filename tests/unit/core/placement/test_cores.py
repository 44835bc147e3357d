"""Allocation of cores, on described machines."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.agent.fingerprint.cores import described_cores, host_cores, read_lscpu
from berth.core.placement.cores import choose, room_for
from berth.core.state.cpus import NodeCpus, arrange, divide
from berth.model.cpus import Core, Pin, show_cpus
from berth.model.errors import Invalid
from berth.model.spec.cluster_objects import CpuPool, CpuPoolsSpec, CpuPoolType
from berth.model.spec.tasks import Process, Task
from tests.paths import SHARED

PEER_FILES = SHARED / "peer-files/cpu-pooler"
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def machine(numa_nodes, caches, per_cache, threads, adjacent):
    count = numa_nodes * caches * per_cache
    return tuple(
        Core(
            tuple(core * threads + each if adjacent else core + each * count for each in range(threads)),
            numa=core // (caches * per_cache),
            cache=core // per_cache,
        )
        for core in range(count)
    )


def eighty_threads():
    if not PEER_FILES.exists():
        pytest.skip("CPU-Pooler's sample files are not beside this checkout")
    cores, nodes = ((PEER_FILES / f"fakelscpu.{name}").read_text().splitlines() for name in ("core", "node"))
    rows = (f"{core},{node.partition(',')[2]}" for core, node in zip(cores, nodes, strict=True) if core[0] != "#")
    return read_lscpu("\n".join(("# CPU,Core,Node", *rows)))


machines = st.builds(machine, st.integers(1, 4), st.integers(1, 3), st.integers(1, 5), st.integers(1, 4), st.booleans())


def spec_of(policy="singleThreaded", **cpus):
    return CpuPoolsSpec(
        pools={
            name: CpuPool(type=CpuPoolType(name.partition("_")[0]), cpus=show_cpus(each), policy=policy)
            for name, each in cpus.items()
            if each
        }
    )


def come_and_go(cores, data):
    free, holders = list(cores), []
    for _ in range(30):
        if holders and data.draw(st.booleans()):
            free = sorted(free + holders.pop(data.draw(st.integers(0, len(holders) - 1))))
            continue
        count = data.draw(st.integers(1, max(1, len(cores) // 3)))
        by_numa, by_cache = Counter(core.numa for core in free), Counter((core.numa, core.cache) for core in free)
        assert room_for({"p": free}, {"p": count}, strict=True) == sum(n // count for n in by_numa.values())
        if not room_for({"p": free}, {"p": count}, strict=False):
            assert len(free) < count
            continue
        taken = choose({"p": free}, {"p": count})["p"]
        assert len(set(taken) & set(free)) == len(taken) == count
        largest = sorted(by_numa.values(), reverse=True)
        fewest = next(n for n in range(1, len(largest) + 1) if sum(largest[:n]) >= count)
        assert len({core.numa for core in taken}) == fewest
        if max(by_cache.values()) >= count:
            [(numa, cache)] = {(core.numa, core.cache) for core in taken}
            roomy = {where: n for where, n in by_cache.items() if n >= count}
            assert by_numa[numa] == min(by_numa[each] for each, _ in roomy)
            assert by_cache[numa, cache] == min(n for (each, _), n in roomy.items() if each == numa)
        holders.append(taken)
        free = [core for core in free if core not in taken]


@seeded
@given(machines, st.data())
def test_cores_are_given_once_and_as_close_together_as_they_can_be(cores, data):
    come_and_go(cores, data)


def test_the_same_holds_on_a_machine_of_eighty_threads():
    cores = eighty_threads()
    assert (len(cores), {len(core.threads) for core in cores}, len({core.numa for core in cores})) == (40, {2}, 2)
    seeded(given(st.data())(lambda data: come_and_go(cores, data)))()


@seeded
@given(machines, st.data())
def test_strict_tasks_of_two_pools_get_as_many_places_as_were_counted(cores, data):
    in_a = data.draw(st.sets(st.sampled_from(cores)))
    free = {"a": sorted(in_a), "b": sorted(set(cores) - in_a)}
    wanted = {pool: data.draw(st.integers(1, 3)) for pool in free}
    for _ in range(room_for(free, wanted, strict=True)):
        taken = choose(free, wanted)
        assert len({core.numa for each in taken.values() for core in each}) == 1
        free = {pool: [core for core in free[pool] if core not in taken[pool]] for pool in free}
    assert room_for(free, wanted, strict=True) == 0


@seeded
@given(machines, st.data())
def test_whatever_the_pools_become_nothing_else_runs_on_a_core_that_is_or_may_be_held(cores, data):
    pools = {name: [] for name in ("exclusive_a", "exclusive_b", "shared", "default", None)}
    for core in cores:
        pools[data.draw(st.sampled_from(list(pools)))] += core.threads
    del pools[None]
    held = {cpu for core in data.draw(st.sets(st.sampled_from(cores), max_size=len(cores) - 1)) for cpu in core.threads}
    now = arrange(cores, divide(spec_of(**pools), cores), 1000, held, floating=True)
    to_give = {cpu for each in now.exclusive.values() for core in each for cpu in core.threads}
    assert now.layout.default
    assert now.layout.shared
    assert (held | to_give).isdisjoint({*now.layout.default, *now.layout.shared})


@pytest.mark.parametrize(
    ("policy", "first", "second"), [("singleThreaded", (2,), (4,)), ("multiThreaded", (2, 3), (4, 5))]
)
def test_processes_take_their_cores_in_order_with_siblings_as_the_policy_says(policy, first, second):
    cores, cpus = machine(1, 1, 3, 2, adjacent=True), NodeCpus()
    cpus.follow("p", spec_of(policy, exclusive=[2, 4], shared=[0, 1]), cores, 6000)
    asked = (("exclusive", "1"), ("shared", None), ("exclusive", "1"))
    processes = tuple(Process(command=("x",), pool=pool, cpus=text) for pool, text in asked)
    task = Task(cpu_pools={"exclusive": "2", "shared": "300m"}, processes=processes)
    pinning = cpus.pinning(task, {"exclusive": list(cores[1:])})
    assert pinning.parts == (Pin(first, numa=(0,)), Pin(shared_millis=300), Pin(second, numa=(0,)))
    assert (pinning.whole, pinning.held) == (Pin(first + second, 300, (0,)), (2, 3, 4, 5))


@settings(seeded, max_examples=15)
@given(machines)
def test_sysfs_and_lscpu_give_the_same_machine_whatever_its_numbering(tmp_path_factory, cores):
    sysfs, rows = tmp_path_factory.mktemp("sysfs"), ["# CPU,Core,Socket,Node,,L1d,L1i,L2,L3"]
    for number, core in enumerate(cores):
        sharers = [cpu for each in cores if each.cache == core.cache for cpu in each.threads]
        for cpu in core.threads:
            rows.append(f"{cpu},{number},0,{core.numa},,{number},{number},{number},{min(sharers)}")
            files = {"topology/thread_siblings_list": core.threads, f"node{core.numa}/cpulist": ()}
            files |= {"cache/index0/level": [1], "cache/index0/shared_cpu_list": core.threads}
            files |= {"cache/index3/level": [3], "cache/index3/shared_cpu_list": sharers}
            for name, cpus in files.items():
                (path := sysfs / f"cpu{cpu}" / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_text(f"{show_cpus(cpus)}\n")
    found = host_cores({cpu for core in cores for cpu in core.threads}, sysfs)
    assert found == read_lscpu("\r\n".join(rows))
    assert [(core.threads, core.numa) for core in found] == [(core.threads, core.numa) for core in cores]


@pytest.mark.parametrize(
    ("text", "words"),
    [("", "describes no CPU"), ("0,0", "line 1 names no new CPU"), ("# CPU\n0\n0", "line 3"), ("# CPU\n5", "CPU 5")],
)
def test_a_bad_description_is_refused(tmp_path, text, words):
    (tmp_path / "cpus").write_text(text)
    with pytest.raises(Invalid, match=words):
        described_cores(tmp_path / "cpus", {0, 1})
