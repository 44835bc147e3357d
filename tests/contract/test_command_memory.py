"""A command that passes its sandbox's memory limit is killed alone."""

import pytest

from berth.model.spec.tasks import Bounds
from tests.contract.guest import passive, serving

pytestmark = pytest.mark.gvisor

LIMITS = Bounds(memory="128Mi")
HOG = "python3 -S -c \"import time; kept = b'x' * (900 << 20); time.sleep(20)\""


async def test_the_command_is_told_why_and_the_others_live_on(gvisor):
    box = await passive(gvisor, limits=LIMITS)
    await box.run("exec cat", id="bystander", background=True, stdin=True)
    box = await passive(gvisor, await gvisor.suspend(box.attempt), limits=LIMITS)

    for _ in range(2):
        ran = await box.run(f"{HOG}; echo went on")
        assert (ran.code, ran.out_of_memory, ran.out) == (137, True, b"")

    assert (await box.commands())["bystander"]["running"]
    assert await box.says("python3 -S -c \"import time; kept = b'x' * (80 << 20); time.sleep(0.1)\"") == ""


async def test_an_actors_own_program_outlives_such_a_command(gvisor):
    actor = await serving(gvisor, limits=LIMITS)
    assert (await actor.run(HOG)).out_of_memory
    assert await gvisor.ask(actor.attempt, "1 + 1") == 2


async def test_a_daemon_that_a_command_has_left_is_killed_too(gvisor):
    box = await passive(gvisor, limits=LIMITS)
    await box.says(f"mkfifo /tmp/go /tmp/alive; (read _ </tmp/go; exec {HOG} >/tmp/alive) >/dev/null 2>&1 &")
    assert await box.says("echo >/tmp/go; cat /tmp/alive; echo here") == "here\n"


async def test_a_mapped_file_does_not_count(gvisor):
    box = await passive(gvisor, limits=Bounds(memory="48Mi"))
    script = "import mmap, time; f = open('/big'); m = mmap.mmap(f.fileno(), 0, prot=1); m.find(b'x'); time.sleep(0.1)"
    assert await box.says(f'head -c 100M /dev/zero >/big; python3 -S -c "{script}"') == ""
