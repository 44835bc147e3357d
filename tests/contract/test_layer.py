"""A sandbox's own files are on disk, and have a size."""

import pytest

from berth.model.spec.tasks import Bounds, Mount
from tests.contract.guest import passive
from tests.contract.test_volumes import volume

pytestmark = pytest.mark.gvisor


async def test_past_the_limit_a_write_fails_and_works_again_after_a_delete(gvisor):
    limits = Bounds(disk="16Mi")
    box = await passive(gvisor, limits=limits)
    await box.says("head -c 10M /dev/urandom >/first")
    before = await box.says("cksum /first")
    box = await passive(gvisor, await gvisor.suspend(box.attempt), limits=limits)

    refused = await box.run("head -c 10M /dev/zero >/tmp/second")
    assert (refused.code, b"No space left" in refused.err) == (1, True)
    assert (await box.says("df -BM --output=size,avail /")).split()[2:] == ["16M", "0M"]
    await box.says("for i in $(seq 300); do echo again >/third; done 2>/dev/null; true")

    box = await passive(gvisor, await gvisor.suspend(box.attempt), limits=limits)
    assert await box.says("rm /tmp/second; head -c 5M /dev/zero >/usr/third && cksum /first") == before


async def test_files_may_be_several_times_the_memory_limit(gvisor):
    limits = Bounds(memory="48Mi")
    box = await passive(gvisor, limits=limits)
    before = await box.says("yes | head -c 150M >/tmp/a; yes no | head -c 150M >/b; cksum /tmp/a /b")
    assert gvisor.runtime.snapshot_contents(box.attempt) > 300 << 20

    box = await passive(gvisor, await gvisor.suspend(box.attempt), limits=limits)
    assert await box.says("cksum /tmp/a /b") == before


@pytest.mark.parametrize(("user", "capabilities"), [("0", "00000000a00405fb"), ("nobody", "0000000000000000")])
async def test_neither_a_program_nor_its_probe_gains_anything_from_the_prelude(gvisor, user, capabilities):
    script = "grep -E 'Cap(Prm|Eff|Bnd)' /proc/$$/status; ls -A / | grep berth; echo x >/tmp/x"
    script += "; test -w /dev/stdout && echo ready; sleep 60"
    attempt = await gvisor.script(script, user=user, **volume(gvisor))
    assert gvisor.log(attempt).split()[1::2] == [capabilities] * 3
    assert gvisor.log(attempt).split()[6:] == ["ready"]
    assert await gvisor.runtime.probe(attempt, ["grep", "x", "/tmp/x"])
    assert not await gvisor.runtime.probe(attempt, ["mount", "-t", "tmpfs", "none", "/tmp"])
    assert not await gvisor.runtime.probe(attempt, ["grep", "-E", "CapEff:.*[2367abef].{5}$", "/proc/self/status"])


async def test_a_program_is_found_in_a_mount_on_the_path(gvisor, tmp_path):
    (tools := tmp_path / "tools").mkdir()
    (tools / "greet").write_text('#!/bin/sh\necho "$1, $WHO"')
    (tools / "greet").chmod(0o755)
    mounts, env = (Mount(host=str(tools), path="/opt/tools"),), {"PATH": "/bin:/opt/tools", "WHO": "you"}
    ending, output = await gvisor.run("greet", "hello", mounts=mounts, env=env)
    assert (ending.code, output) == (0, "hello, you\n")
