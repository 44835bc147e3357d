"""A node stays within the memory that it offers, and what gives way is what has overrun."""

import shlex

import pytest

from tests import hosts
from tests.e2e.harness import manifests
from tests.e2e.harness.waiting import eventually

pytestmark = pytest.mark.gvisor

OFFERED = 768 << 20
FORCED = 1 << 20
"""Linux lets a few pages past any limit, such as those of a process that is exiting."""


def holding(mebibytes, mark="/tmp/held"):
    script = f"import time; kept = [b'x' * (1 << 20) for _ in range({mebibytes})]; open('{mark}', 'w')"
    return ["python3", "-S", "-c", f"{script}; time.sleep(50)"]


def hold(box, mebibytes):
    command = box.start(holding(mebibytes))
    box.exec("until [ -e /tmp/held ]; do sleep 0.05; done", check=True)
    return command


def is_running(box, command):
    return next(each.running for each in box.commands() if each.id == command.id)


def peak_bytes(node):
    """Of all its tasks together, with their page cache, as the kernel has seen it."""
    groups = [each for each in hosts.cgroups(node.installation) if each.name.endswith("-tasks")]
    (peak,) = (
        file for each in groups for name in ("max_usage_in_bytes", "peak") if (file := each / f"memory.{name}").exists()
    )
    return int(peak.read_text())


@pytest.fixture
def small(cluster):
    cluster.up("--capacity", f"memory={OFFERED}")
    return cluster


def test_a_sandbox_that_reserves_256_and_uses_1200_on_a_node_of_768_loses_that_command_alone(small):
    modest, greedy = (small.client.actors.create(name, namespace=name) for name in ("modest", "greedy"))
    within, bystander = hold(modest, 150), greedy.start("exec sleep 50")

    ran = greedy.exec(holding(1200))

    assert (ran.exit_code, ran.out_of_memory) == (137, True)
    assert (is_running(modest, within), is_running(greedy, bystander)) == (True, True)
    assert peak_bytes(small.node) <= OFFERED + FORCED
    assert 'Actor "greedy/greedy" held' in eventually(
        lambda: "short of memory" in small.node.output and small.node.output
    )


@pytest.mark.slow
def test_what_is_free_can_be_used_and_the_page_cache_is_no_overrun(small):
    box = small.client.actors.create("box")
    kept = hold(box, 450)
    box.exec("head -c 900M /dev/zero >/var/big && cat /var/big >/dev/null && rm /var/big", check=True)
    assert is_running(box, kept)
    assert peak_bytes(small.node) <= OFFERED + FORCED


@pytest.mark.slow
def test_a_task_with_no_command_to_lose_is_killed_and_told_why(small, runtime):
    script = shlex.join(holding(1200, "held"))
    small.apply(manifests.job("hog", script, runtime=runtime, resources={"memory": "256Mi"}, limits={"memory": "4Gi"}))

    message = small.wait("job", "hog", "Failed")["message"]

    assert "its node ran short of memory, and it held more than the 256Mi that it reserves" in message


@pytest.mark.slow
def test_a_frozen_actor_that_has_overrun_is_suspended_and_loses_nothing(small):
    task = {"passive": True, "resources": {"memory": "64Mi"}, "limits": {"memory": "4Gi"}}
    small.apply(
        manifests.document("ActorTemplate", "lazy", {"task": task, "idle": {"freezeAfter": "500ms"}, "warm": 0})
    )
    sleeper = small.client.actors.create("sleeper", template="lazy")
    kept = hold(sleeper, 480)  # With what the other reserves, well over what the node offers.
    small.wait("actor", "sleeper", "Frozen")

    other = small.client.actors.create("other")
    other.exec("true", check=True)

    small.wait("actor", "sleeper", "Suspended")
    hold(other, 200)
    other.delete()
    assert is_running(sleeper, kept)


@pytest.mark.slow
def test_with_the_agent_down_the_kernel_keeps_the_bound_and_chooses_what_has_overrun(small, tmp_path):
    def job(name, mebibytes, request):
        take = shlex.join(holding(mebibytes, tmp_path / f"{name}.held"))
        script = f"{manifests.until_exists(tmp_path / name)}; exec {take}"
        return manifests.job(name, script, resources={"memory": request}, limits={"memory": "4Gi"})

    small.apply(job("large", 450, "512Mi"), job("greedy", 1200, "32Mi"))
    small.wait("job", "greedy", "Running")
    (tmp_path / "large").touch()
    eventually((tmp_path / "large.held").exists)
    attempt = small.status("job", "greedy")["instances"][0]["attempt"]

    small.node.kill()
    (tmp_path / "greedy").touch()
    eventually(lambda: not small.node.processes(attempt))

    assert peak_bytes(small.node) <= OFFERED + FORCED
    small.node.start()
    assert "its node ran short of memory" in small.wait("job", "greedy", "Failed")["message"]
    assert small.status("job", "large")["state"] == "Running"
