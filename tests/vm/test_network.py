"""Sandboxes' calls: out, to a network namespace that the test makes, and to their doors, through hosts' firewalls."""

import json

import pytest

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


def sandboxed(berth, name, script, *, spec=(), **task):
    """What a job prints."""
    task |= {"runtime": "gvisor", "image": "host", "command": ["sh", "-c", script]}
    job = {"apiVersion": "berth/v1", "kind": "Job", "metadata": {"name": name}, "spec": {"task": task, **dict(spec)}}
    berth.apply(json.dumps(job))
    return berth.run(f"berth logs --follow job {name}").splitlines()


def call(address):
    return f"curl --silent --max-time 300 http://{address}/; [ $? != 7 ] || echo refused"


@pytest.fixture
def _world(vm):
    vm.run(WORLD)
    yield
    vm.run("systemctl stop world; ip netns delete world")


@pytest.mark.usefixtures("_world")
def test_a_sandbox_calls_only_what_its_rule_allows_and_mounts_nothing_on_the_host(start, vm):
    berth = start("login")
    mounts = vm.run("findmnt --list --noheadings --output TARGET")
    assert sandboxed(berth, "caller", f"{call(ALLOWED)}; {call(OTHER)}", outbound=[ALLOWED]) == ["answered", "refused"]
    assert sandboxed(berth, "denied", call(ALLOWED)) == ["refused"]
    assert vm.run("findmnt --list --noheadings --output TARGET") == mounts


def test_a_sandbox_reaches_its_dependency_whichever_firewall_the_host_has(start, vm):
    berth = start("login")
    berth.apply(SERVICE)
    for name, (enable, disable) in FIREWALLS.items():
        vm.run(enable)
        try:
            said = sandboxed(berth, name, call("$WEB_ADDR"), spec={"dependsOn": {"web": "running"}})
        finally:
            vm.run(disable)
        assert said == ["answered"], name
