"""Each program goes through the five interruptions in turn, under load and idle in turn, so ten cycles have every pair.

The variable `CYCLES` sets how many there are, and `PROGRAMS` names the programs.
"""

import os

import pytest

from tests.programs import catalog
from tests.programs.driver import Driver

INTERRUPTIONS = (Driver.suspend, Driver.evict, Driver.drain, Driver.fork, Driver.down)
CYCLES = int(os.environ.get("CYCLES") or len(INTERRUPTIONS))
PROGRAMS = catalog.named(os.environ.get("PROGRAMS", "").split())


@pytest.mark.gvisor
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:nats.aio.transport")
@pytest.mark.timeout(240 + 60 * CYCLES)
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.name())
async def test_a_program_sleeps_and_wakes_whole(berth, network, program):
    async with Driver.started(berth, network["outside"], program) as driver:
        for number in range(CYCLES):
            await driver.cycle(INTERRUPTIONS[number % len(INTERRUPTIONS)], loaded=number % 2 == 0)
        await driver.check_every_entry()
