"""Bringing dormant objects back to the core when their time has come. They are in no memory, and so on no timer."""

import asyncio
from contextlib import suppress

from berth.core.events import ObjectsDue
from berth.model.errors import Unavailable
from berth.server.control import Control
from berth.system.clock import epoch_now

PERIOD_S = 1.0
AT_ONCE = 200


async def keep_looking(control: Control) -> None:
    while True:
        pause_s = PERIOD_S
        with suppress(Unavailable):
            if due := await control.store.due(epoch_now(), AT_ONCE):
                await control.submit(ObjectsDue(due))
                await control.committed()
                pause_s = 0 if len(due) == AT_ONCE else PERIOD_S
        await asyncio.sleep(pause_s)
