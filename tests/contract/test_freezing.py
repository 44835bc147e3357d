"""The cgroup freezer interrupts whatever gVisor waits in, which must cost a sandbox none of its processes."""

from types import SimpleNamespace

import pytest

from berth.agent.linux import seccomp
from berth.agent.linux.spawn import spawn
from berth.agent.runtimes.common.tasks import await_frozen
from tests.contract.guest import passive

pytestmark = pytest.mark.gvisor


async def test_a_sandbox_goes_on_however_often_it_is_frozen_between_two_steps(gvisor):
    guest = await passive(gvisor)
    cgroup = gvisor.runtime._attempts[guest.attempt].cgroup

    for _ in range(20):
        for _ in range(5):
            gvisor.runtime.freeze(guest.attempt)
            await await_frozen(cgroup, "sandbox")
            gvisor.runtime.thaw(guest.attempt)
        assert await guest.says("echo on") == "on\n"


async def test_a_freeze_that_misses_a_process_is_asked_for_again():
    asked = []
    group = SimpleNamespace(freeze=lambda: asked.append(True), is_frozen=lambda: len(asked) > 1)

    group.freeze()
    await await_frozen(group, "sandbox")

    assert len(asked) == 2


async def test_only_what_is_started_for_a_sandbox_has_the_filter():
    async def filters(**options):
        child = spawn(("grep", "^Seccomp_filters:", "/proc/self/status"), **options)
        child.release()
        return int((await child.outcome()).output.split()[1])

    assert await filters(through=seccomp.without_notifications) == await filters() + 1
