import json

from tests.vm.image import ROOT

POOLS = (ROOT / "examples/cpus.yaml").read_text().partition("\n---\n")[0]
# Affinity alone would let it have both.
ESCAPING = "taskset -p 3 $$ >/dev/null; grep Cpus_allowed_list /proc/$$/status"


def test_a_task_cannot_leave_its_cpu_pool(start):
    berth = start("login")
    berth.apply(POOLS)
    for name, task, cpu in [
        ("process", {"cpuPools": {"fast": 1}}, "1"),
        ("container", {"cpuPools": {"fast": 1}, "image": "localhost/busybox"}, "1"),
        ("sharing", {"cpuPools": {"common": "500m"}}, "0"),
    ]:
        spec = {"task": task | {"command": ["sh", "-c", ESCAPING]}}
        berth.apply(json.dumps({"apiVersion": "berth/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}))
        assert berth.run(f"berth logs --follow job {name}").split() == ["Cpus_allowed_list:", cpu], name


def test_a_sandbox_is_confined_to_its_cpu_pool(start, vm):
    berth = start("login")
    berth.apply(POOLS)
    task = {"runtime": "gvisor", "image": "host", "cpuPools": {"fast": 1}, "command": ["sleep", "3600"]}
    berth.apply(
        json.dumps({"apiVersion": "berth/v1", "kind": "Service", "metadata": {"name": "s"}, "spec": {"task": task}})
    )
    assert vm.run("cat /sys/fs/cgroup/system.slice/berth-*.scope/berth-*-gvisor-*/0/cpuset.cpus.effective") == "1"
