"""What tasks may reach and use: outbound rules, doors behind a firewall, and CPU pools."""

import pytest

from tests.vm.image import ROOT
from tests.vm.installation import SANDBOX, TASKS, manifest
from tests.vm.machine import eventually

ALLOWED, OTHER = "203.0.113.2", "203.0.113.3"
WORLD = f"""
ip netns add world
ip link add world type veth peer name eth0 netns world
ip address add 203.0.113.1/24 dev world
ip link set world up
ip -n world address add {ALLOWED}/24 dev eth0
ip -n world address add {OTHER}/24 dev eth0
ip -n world link set eth0 up
mkdir -p /srv/world
echo answered >/srv/world/index.html
systemd-run --quiet --collect --unit=world -p NetworkNamespacePath=/run/netns/world busybox httpd -f -h /srv/world
"""
FIREWALLS = {
    "ufw": ("ufw --force enable", "ufw disable"),
    "firewalld": ("systemctl start firewalld; firewall-cmd --state", "systemctl stop firewalld"),
}
SERVICE = """
apiVersion: berth/v1
kind: Service
metadata: {name: web}
spec:
  task:
    command: [sh, -c, "echo answered >index.html; exec busybox httpd -f -p $PORT"]
    ready: {tcp: true}
"""
POOLS = (ROOT / "examples/cpus.yaml").read_text().partition("\n---\n")[0]
# Affinity alone would let it have both.
ESCAPING = "taskset -p 3 $$ >/dev/null; grep Cpus_allowed_list /proc/$$/status"


def call(address):
    return f"curl --silent --max-time 300 http://{address}/; [ $? != 7 ] || echo refused"


@pytest.fixture
def _pools(berth):
    berth.apply(POOLS)
    yield
    berth.run("berth delete -f -", given=POOLS)


@pytest.fixture
def _world(vm):
    vm.run(WORLD)
    yield
    vm.run("systemctl stop world; ip netns delete world")


@pytest.mark.usefixtures("_world")
def test_a_sandbox_calls_only_what_its_rule_allows_and_mounts_nothing_on_the_host(berth, vm):
    mounts = vm.mounts()
    said = berth.job("caller", f"{call(ALLOWED)}; {call(OTHER)}", task=SANDBOX | {"outbound": [ALLOWED]})
    assert (said, vm.mounts()) == (["answered", "refused"], mounts)


@pytest.mark.parametrize("firewall", FIREWALLS)
def test_a_sandbox_reaches_its_dependency_whichever_firewall_the_host_has(berth, vm, firewall):
    enable, disable = FIREWALLS[firewall]
    berth.apply(SERVICE)
    vm.run(enable)
    try:
        assert berth.job(firewall, call("$WEB_ADDR"), task=SANDBOX, dependsOn={"web": "running"}) == ["answered"]
    finally:
        vm.run(disable)


def test_an_idle_node_outlasts_the_killing_of_what_holds_its_scope(berth, vm):
    berth.run("berth delete -f -", given=SERVICE, check=False)
    holders = "cat /sys/fs/cgroup/system.slice/berth-*.scope/berth-agent/cgroup.procs 2>/dev/null"
    vm.run(f'old=$({holders}); kill $old; until new=$({holders}) && [ "${{new:-$old}}" != $old ]; do sleep 1; done')
    assert berth.run("berth run -- echo ran") == "ran"
    eventually(lambda: vm.run("systemctl list-units --state=active --no-legend 'berth-*-shutdown.service'"))


@pytest.mark.usefixtures("_pools")
def test_a_task_on_any_runtime_cannot_leave_its_cpu_pool(berth, vm):
    for name, task, cpu in [
        ("process", {"cpuPools": {"fast": 1}}, "1"),
        ("container", {"cpuPools": {"fast": 1}, "image": "localhost/busybox"}, "1"),
        ("sharing", {"cpuPools": {"common": "500m"}}, "0"),
    ]:
        assert berth.job(name, ESCAPING, task=task) == [f"Cpus_allowed_list:\t{cpu}"], name

    sandbox = manifest("Service", "sandbox", task=SANDBOX | {"cpuPools": {"fast": 1}, "command": ["sleep", "3600"]})
    berth.apply(sandbox)
    assert vm.run(f"cat {TASKS}/ns-default/berth-*-gvisor-*/0/cpuset.cpus.effective") == "1"
    berth.run("berth delete -f -", given=sandbox)
