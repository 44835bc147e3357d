"""Each program is saved while it has connections open in both directions, and then killed."""

import pytest

from tests.programs.driver import Driver
from tests.programs.test_cycles import PROGRAMS


@pytest.mark.gvisor
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:nats.aio.transport")
@pytest.mark.timeout(480)
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.name())
async def test_a_program_comes_through_its_saves_whole(berth, network, program):
    async with Driver.started(berth, network["outside"], program, saveEvery="1s") as driver:
        await driver.cycle(Driver.crash, loaded=True)
        await driver.check_every_entry()
