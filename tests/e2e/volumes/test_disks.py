"""Services with a volume of their own, while programs, agents and disks fail."""

import re
from pathlib import Path

import pytest

from berth.agent.volumes import support
from tests import hosts
from tests.e2e.harness.cluster import SHORT_NODE_TIMEOUT
from tests.e2e.harness.faults import SmallDisk
from tests.e2e.harness.machine import kill_each
from tests.e2e.harness.manifests import document
from tests.e2e.harness.power import drop_unsynced
from tests.e2e.harness.waiting import eventually
from tests.e2e.services.test_podman import image

__all__ = ["image"]

pytestmark = pytest.mark.skipif(bool(support.obstacle()), reason="this host cannot mount disks")

LEDGER = """
busybox dd if=/dev/zero of=data/big bs=64K count=999; echo "room for $(busybox du -m data/big)"; busybox rm data/big
: >>data/rows; busybox sync data; echo "found $(busybox wc -l <data/rows)"
while :; do
    echo >>data/rows && busybox sync data/rows && echo "row $(busybox wc -l <data/rows)"; busybox sleep 0.05
done
"""


def ledger(size, **task):
    task = {"command": ["sh", "-c", LEDGER], "ready": {"exec": ["busybox", "true"]}, "stopGrace": "0s"} | task
    path = "/srv/data" if "image" in task else "data"
    return document("Service", "ledger", {"task": task | {"volumes": [{"path": path, "size": size}]}})


def last(berth, word):
    return int([0, *re.findall(rf"^{word} (\d+)$", berth.logs("service", "ledger"), re.MULTILINE)][-1])


def last_row_after_a_start_with(berth, rows):
    """Waits until it has started with at least so many rows, and has added one."""
    eventually(lambda: rows <= last(berth, "found") < last(berth, "row"))
    return last(berth, "row")


@pytest.mark.parametrize("runtime", ["process", pytest.param("podman", marks=[pytest.mark.podman, pytest.mark.slow])])
def test_a_service_keeps_each_synced_write_and_is_held_to_its_size(berth, runtime, request):
    task = {"runtime": runtime} | ({"image": request.getfixturevalue("image")} if runtime == "podman" else {})
    berth.apply(ledger("16Mi", **task))
    berth.wait("service", "ledger", "Running")
    row = last_row_after_a_start_with(berth, 0)
    assert re.search(r"No space left on device.*room for 16\b", berth.logs("service", "ledger"), re.DOTALL)

    berth.node.kill()
    kill_each(pid for pid, command in berth.node.processes().items() if command.startswith("sh -c \nbusybox dd"))
    berth.node.start()
    row = last_row_after_a_start_with(berth, row)

    berth.apply(ledger("32Mi", **task))
    eventually(lambda: re.search(r"room for 32\b", berth.logs("service", "ledger")))
    last_row_after_a_start_with(berth, row)

    berth.delete("service", "ledger")
    assert len(berth.node.disks()) == 1
    berth.delete("volume", *berth.names("volume"))
    eventually(lambda: not berth.node.disks() and not hosts.disks_in_use(berth.node.node_folder))


def test_a_service_goes_on_from_its_last_synced_write_after_a_disk_error_and_a_power_cut(berth):
    berth.apply(ledger("8Mi", runtime="process"))
    berth.wait("service", "ledger", "Running")
    row = last_row_after_a_start_with(berth, 0)

    (device,) = hosts.loop_devices(berth.node.node_folder.resolve())
    Path("/sys/fs/ext4", device, "trigger_fs_error").write_text("a test")
    eventually(lambda: "can be repaired" in berth.cli("events").stdout)
    row = last_row_after_a_start_with(berth, row)

    berth.node.lose_power()
    drop_unsynced(berth.node.node_folder)
    berth.node.start()
    last_row_after_a_start_with(berth, row)


@pytest.mark.slow
def test_sleeping_actors_disks_give_way_to_a_new_one_and_come_back_from_their_copies(cluster):
    def note(name, script):
        text = cluster.client.actors.named(name).exec(["sh", "-c", script], check=True).stdout
        cluster.client.actors.named(name).suspend(durable=True)
        return text

    def evicted():
        return [each["name"] for each in cluster.client.events(kind="actor") if each["reason"] == "DiskEvicted"]

    cluster.clean_ups.enter_context(SmallDisk(cluster.folder / "n1", "300m"))
    cluster.up(name="n1", node_timeout=SHORT_NODE_TIMEOUT)
    cluster.actors("process", *"abc", volumes=[{"path": "data", "size": "80Mi"}])
    for name in "abc":
        note(name, f"echo {name} >data/note")

    assert evicted() == ["a"]
    cluster.client.actors.named("b").delete()
    assert note("a", "cat data/note") == "a\n"
