"""What a sandbox's files and memory cost, and what is left when it passes a limit."""

import pytest

from tests.e2e.harness.waiting import eventually

pytestmark = pytest.mark.gvisor

TASK = {"runtime": "gvisor", "image": "host", "passive": True, "limits": {"memory": "64Mi", "disk": "160Mi"}}
SMALL = {"apiVersion": "berth/v1", "kind": "ActorTemplate", "metadata": {"name": "small"}, "spec": {"task": TASK}}
HOG = "import time; kept = b'x' * (900 << 20); time.sleep(20)"
MIB = 1 << 20


def packed_bytes(node):
    files = (path.stat() for path in node.node_folder.glob("snapshots/.packed/**/*") if path.is_file())
    return sum({status.st_ino: status.st_size for status in files}.values())


@pytest.mark.shares_berth
def test_a_sandbox_outlives_its_limits_and_says_which_one_it_met(berth):
    berth.apply(SMALL)
    box = berth.client.actors.create("box", template="small")
    bystander = box.start(["sleep", "600"])

    assert "No space left" in box.exec("yes >/tmp/big").stderr
    assert int(box.exec("stat -c %s /tmp/big; rm /tmp/big; echo again >/tmp/small", check=True).stdout) > 150 * MIB
    assert box.exec(["python3", "-c", HOG]).out_of_memory
    told = berth.cli("actor", "exec", "box", "--", "python3", "-c", HOG, code=137)

    assert "memory limit" in told.stderr
    assert [each.id for each in box.commands() if each.running] == [bystander.id]


@pytest.mark.parametrize(("forks", "size_mib"), [(2, 8), pytest.param(10, 51, marks=pytest.mark.slow)])
def test_forks_that_change_a_byte_each_store_little(berth, forks, size_mib):
    def settled_bytes():
        eventually(lambda: not any(berth.node.node_folder.glob("snapshots/*/origin.json")))
        return packed_bytes(berth.node)

    box = berth.client.actors.create("box")
    box.exec(f"for f in here /opt-file; do head -c {size_mib}M /dev/urandom >$f; done", check=True)
    box.suspend(durable=True)
    before = settled_bytes()

    for number in range(forks):
        fork = box.fork(f"fork{number}")
        fork.exec(f"for f in here /opt-file; do printf x | dd of=$f bs=1 seek={number}M conv=notrunc; done", check=True)
        fork.suspend(durable=True)

    assert before > 2 * size_mib * MIB
    assert settled_bytes() - before < (2 + forks / 2) * MIB  # A pack is trimmed once, for all of them.
