"""Every interruption and every program, at least once and under load. `test_cycles` has every pair of them."""

import pytest

from tests.programs import catalog
from tests.programs.catalog import Chromium, Java, Jupyter, Node, Postgres, Redis, Uvicorn
from tests.programs.driver import Driver

IN_TEST_OPEN_CONNECTIONS = (Node, Jupyter)
COSTLY = (Chromium, Java)
PROGRAMS = [
    pytest.param(program, id=program.name(), marks=[pytest.mark.slow] if program in COSTLY else [])
    for program in catalog.named([])
    if program not in IN_TEST_OPEN_CONNECTIONS
]
INTERRUPTIONS = {
    Uvicorn: (Driver.suspend, Driver.down),
    Postgres: (Driver.drain,),
    Redis: (Driver.evict, Driver.fork),
    Java: (Driver.fork,),
}
"""Any other program is suspended."""


@pytest.mark.gvisor
@pytest.mark.filterwarnings("ignore::DeprecationWarning:nats.aio.transport")
@pytest.mark.timeout(480)
@pytest.mark.parametrize("program", PROGRAMS)
async def test_a_busy_program_comes_through_whole(berth, network, program):
    async with Driver.started(berth, network["outside"], program) as driver:
        for interruption in INTERRUPTIONS.get(program, (Driver.suspend,)):
            await driver.cycle(interruption, loaded=True)
        await driver.check_every_entry()
