"""Each program goes through every sort of interruption, idle and under load.

The variable `CYCLES` sets how many in all, and `PROGRAMS` names the programs.
"""

import itertools
import os

import pytest

from tests.programs import catalog
from tests.programs.driver import Driver

INTERRUPTIONS = (Driver.suspend, Driver.evict, Driver.drain, Driver.fork, Driver.down)
ROUND = list(itertools.product(INTERRUPTIONS, (False, True)))
CYCLES = int(os.environ.get("CYCLES") or len(ROUND))
PROGRAMS = catalog.named(os.environ.get("PROGRAMS", "").split())


@pytest.mark.gvisor
@pytest.mark.filterwarnings("ignore::DeprecationWarning:nats.aio.transport")
@pytest.mark.timeout(240 + 60 * CYCLES)
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.name())
async def test_a_program_sleeps_and_wakes_whole(berth, network, program):
    async with Driver.started(berth, network["outside"], program) as driver:
        for interruption, loaded in itertools.islice(itertools.cycle(ROUND), CYCLES):
            await driver.cycle(interruption, loaded=loaded)
        await driver.check_every_entry()
