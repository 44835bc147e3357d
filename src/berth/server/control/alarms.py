"""Carries the alarms that the core fires to their actors' nodes, and the answers back."""

import logging
from contextlib import suppress

from berth.core.state.outcome import Fire
from berth.kinds.actor.alarms import AlarmAnswered
from berth.model.errors import BerthError, Unavailable
from berth.model.link.calls import ALARM_TIMEOUT_S, AlarmFired
from berth.server.control.loop import ControlLoop
from berth.system.cancellation import TaskSet

log = logging.getLogger(__name__)


class AlarmCourier:
    def __init__(self, control: ControlLoop) -> None:
        self._control, self._calls = control, TaskSet(log)

    def carry(self, fire: Fire) -> None:
        self._calls.start(self._call(fire))

    async def close(self) -> None:
        await self._calls.close()

    async def _call(self, fire: Fire) -> None:
        try:
            result = await self._control.ask(fire.node, fire.alarm, AlarmFired, ALARM_TIMEOUT_S)
        except Unavailable:
            result = AlarmFired(missed=True)
        with suppress(BerthError):  # The alarm is still stored, and the server fires it again once it has recovered.
            await self._control.submit(AlarmAnswered(fire.key, fire.alarm, result))
