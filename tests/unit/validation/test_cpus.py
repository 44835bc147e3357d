"""The rules for CPU pools, and for the tasks and queues that name them."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.formats.native import read_documents, write_document
from berth.model.errors import Invalid
from berth.model.names import Kind
from tests.unit.formats.test_native import anything, document, job, places, read, refusal

IMAGE = "registry.example/app:1"


def pool(cpus, sort="exclusive", **fields):
    return {"type": sort, "cpus": cpus, **fields}


def pools(**named):
    return document("CpuPools", {"pools": named}, namespace="team")


def process(pool="fast", **fields):
    return {"command": ["true"], "pool": pool, **fields}


def pinned(**task):
    return job(**{"cpuPools": {"fast": 2, "common": "500m"}, **task})


def split(*processes, **task):
    return pinned(**{"command": None, "processes": list(processes), **task})


def quota(*resources):
    return document("Queue", {"quota": [{"resources": {name: {"nominal": "1500m"} for name in resources}}]})


def test_pools_are_cluster_wide_with_folded_names_and_tidy_lists():
    manifest = read(pools(Zed=pool("8, 4,5"), all=pool(0, "shared")))
    assert [(name, each.cpus) for name, each in manifest.spec.pools.items()] == [("all", "0"), ("zed", "4-5,8")]
    assert manifest.metadata.namespace == "default"


def test_tasks_and_quotas_name_a_pool_in_any_letter_case():
    task = read(split(process("FAST"), cpuPools={"Fast": 1})).spec.task
    assert (task.cpu_pools, task.processes[0].pool) == ({"fast": "1"}, "fast")
    assert list(read(quota("CpuPool/Fast", "cpu")).spec.quota[0].resources) == ["cpu", "cpupool/fast"]


SOUND = [
    pools(a=pool("2-3", policy="multiThreaded"), b=pool(4), c=pool(1, "shared"), d=pool(0, "default")),
    pinned(numa="strict", runtime="gvisor", resources={"cpu": 1}),
    pinned(image=IMAGE, podmanOptions=["--network=none", "--cpu-shares=2"], ports=[{"host": 80, "container": 80}]),
    split(process(cpus=1), process(cpus=1), process("common")),
    split(process("common", cpus="100m"), image=IMAGE),
    job(image=IMAGE, env={"SHARED_CPUS": "1"}, podmanOptions=["--cpus=1"]),
    quota("cpupool/Fast"),
]


@pytest.mark.parametrize("sound", SOUND)
def test_a_sound_manifest_reads_back_as_itself(sound):
    assert read(write_document(read(sound))) == read(sound)


@pytest.mark.parametrize(
    ("faulty", "words"),
    [
        (pools(), "spec.pools: there is no pool"),
        (pools(**{f"p{n}": pool(n) for n in range(65)}), "65 pools. Use 64 at most"),
        (pools(**{"a/b": pool(1)}), '"a/b" is not a name'),
        (pools(a=pool(1), A=pool(2)), '"A" and "a" are one name'),
        (pools(a=pool(" ")), 'a.cpus: "" is not a list of CPUs'),
        (pools(a=pool("\x1b[2J")), r'"\x1b[2J" is not a list of CPUs'),
        (pools(a=pool("5-\n2")), "Write 2-5"),
        (pools(a=pool(0, "shared"), b=pool(1, "shared")), '"a" and "b" are both shared pools'),
        (pools(a=pool(0, "default"), b=pool(1, "default")), '"a" and "b" are both default pools'),
        (pools(a=pool("0-5"), B=pool("4-9", "shared")), '"B" and "a" both have CPUs 4-5'),
        (pools(a=pool(1, policy="multiThread")), '"multiThread" is not a choice. Did you mean "multiThreaded"?'),
        (pools(a=pool(1, "shared", policy="multiThreaded")), "a.policy: only an exclusive pool"),
        (pinned(cpuPools={"Fast": 0}), 'cpuPools.Fast: "0" asks for no CPU'),
        (pinned(cpuPools={"fast": -1}), "is negative"),
        (pinned(cpuPools={"fast": None}), "is not a quantity"),
        (pinned(cpuPools={"fast": 1, "FAST": 1}), "one name"),
        (job(resources={"CpuPool/fast": 1}), "Write `cpuPools: {fast: QUANTITY}`"),
        (job(numa="strict"), "task.numa: only exclusive cores"),
        (pinned(env={"CPU_POOLS": "x"}), "env.CPU_POOLS: Berth sets this"),
        (pinned(image=IMAGE, podmanOptions=["--rm", "--cpuset-mems=0"]), "podmanOptions[1]: --cpuset-mems would undo"),
        (pinned(image=IMAGE, podmanOptions=["--cpus", "1"]), "--cpus would undo"),
        (split(process(), command=["true"]), 'either "command" or "processes"'),
        (split(), "brings a command of its own"),
        (split(*[process("common", cpus="1m")] * 33), "33 processes. Use 32 at most"),
        (split(process(command=[]), image=IMAGE), "processes[0].command: a process needs a command"),
        (split(process(command=[" "])), "processes[0].command[0]: the program's name is empty"),
        (split(process(command=["a", "b" * 2**17])), "processes[0].command[1]: Linux passes"),
        (split(process(command=["a", "$(K)"]), env={"K": {"secret": "s", "key": "k"}}), "comes from a Secret"),
        (split(process("fats")), 'Did you mean "fast"?'),
        (split(process(), cpuPools=None), "Add `cpuPools: {fast: 1}`"),
        (split(process(cpus=0)), 'processes[0].cpus: "0" asks for no CPU'),
        (split(process(cpus=1), process()), 'processes[1].cpus: the processes take 3 of "fast", and the task has 2'),
        (split(process(), runtime="gvisor"), "any guest thread on any host thread"),
        (split(process(), image=IMAGE, ports=[{"host": 80, "container": 80}]), "no port to map"),
        (split(process(), image=IMAGE, podmanOptions=["--net=none"]), "--net cannot be used"),
        (split(process(), image=IMAGE, podmanOptions=["--name", "a"]), "--name cannot be used"),
        (quota("cpupool/"), "is written cpupool/NAME"),
        (quota("cpupool/a", "cpupool/A"), '"cpupool/a" is here twice'),
    ],
)
def test_a_fault_is_named(faulty, words):
    assert words in refusal(faulty).message


def test_a_node_on_paper_cannot_offer_a_pool():
    with pytest.raises(Invalid, match="comes from the CpuPools"):
        read_documents([document("Node", {"capacity": {"cpupool/fast": 2}})], also=[Kind.NODE])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(SOUND), st.integers(0, 1000), anything)
def test_any_value_in_any_field_is_read_stably_or_refused_printably(sound, place, value):
    changed = copy.deepcopy(sound)
    spots = list(places(changed))
    holder, key = spots[place % len(spots)]
    holder[key] = value
    try:
        manifest = read(changed)
    except Invalid as error:
        outcome = error.message.isprintable()
    else:
        outcome = read(write_document(manifest)) == manifest
    assert outcome
