import os

import pytest

from berth.agent.fingerprint.capacity import NVIDIA_GPU, find_gpus, host_capacity
from berth.model.errors import Invalid

V1 = "4:memory:/a/b\n2:cpu,cpuacct:/a/b\n0::/\n"


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def with_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return with_files


def cards(*minors):
    return {f"dev/nvidia{minor}": "" for minor in minors} | {"dev/nvidiactl": "", "dev/nvidia-uvm": ""}


@pytest.mark.parametrize(
    "files",
    [
        pytest.param(
            {
                "proc/self/cgroup": "0::/a/b\n",
                "sys/fs/cgroup/a/memory.max": f"{64 << 20}\n",
                "sys/fs/cgroup/a/b/memory.max": "max\n",
                "sys/fs/cgroup/a/cpu.max": "max 100000\n",
                "sys/fs/cgroup/a/b/cpu.max": "50000 100000\n",
            },
            id="v2",
        ),
        pytest.param(
            {
                "proc/self/cgroup": V1,
                "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{64 << 20}\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "25000\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "50000\n",
            },
            id="v1 in a container",
        ),
    ],
)
def test_the_tightest_cgroup_limit_bounds_what_is_offered(host, files):
    assert host_capacity(host(files)) == {"cpu": 500, "memory": 64 << 20, "tasks": 1000}


def test_a_cgroup_without_limits_leaves_the_whole_host(host):
    whole = host_capacity(host({}))
    unlimited = {
        "proc/self/cgroup": V1,
        "sys/fs/cgroup/memory/a/b/memory.limit_in_bytes": "9223372036854771712\n",
        "sys/fs/cgroup/cpu,cpuacct/a/b/cpu.cfs_quota_us": "-1\n",
        "sys/fs/cgroup/cpu,cpuacct/a/b/cpu.cfs_period_us": "100000\n",
    }
    assert host_capacity(host(unlimited)) == whole
    assert whole["cpu"] == len(os.sched_getaffinity(0)) * 1000


def test_a_container_offers_only_the_gpus_that_it_was_given(host):
    root = host({f"proc/driver/nvidia/gpus/0000:0{slot}:00.0/information": "" for slot in range(4)})
    assert find_gpus(host_capacity(root), root) == ("0", "1", "2", "3")
    host(cards(2, 3))
    assert find_gpus(host_capacity(root), root) == ("0", "1")


@pytest.mark.parametrize(
    ("chosen", "names"),
    [("2, 0", ("2", "0")), ("", ()), ("1,-1,2", ("1",)), ("0,7", ("0",)), ("1,1", ("1",)), ("GPU-8f", ("GPU-8f",))],
)
def test_the_agents_own_variable_narrows_its_gpus(host, monkeypatch, chosen, names):
    root = host(cards(0, 1, 2))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    capacity = host_capacity(root)
    assert (capacity.get(NVIDIA_GPU, 0), find_gpus(capacity, root)) == (len(names), names)


def test_declared_gpus_are_believed_when_none_is_found(host):
    assert find_gpus({"gpu": 1, "example.com/gpu": 2, "egpu": 5}, host({})) == ("0", "1", "2")


def test_more_gpus_than_the_host_has_cannot_be_offered(host):
    root = host(cards(0, 1))
    with pytest.raises(Invalid, match=r"offers 3 GPUs \(gpu=1, nvidia.com/gpu=2\).* at most 2"):
        find_gpus(host_capacity(root) | {"gpu": 1}, root)
