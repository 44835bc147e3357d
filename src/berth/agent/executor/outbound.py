"""Changes the outbound rules of tasks that have been launched. A change that fails is tried until it is replaced."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from berth.agent.executor.launches import Launches
from berth.agent.host import HostError
from berth.agent.machine.events import OutboundSet, Tell
from berth.model.attempts import MAX_MESSAGE_CHARS, Launch, OutboundChange, OutboundReport
from berth.model.backoff import delays
from berth.model.errors import Unavailable
from berth.model.quantities import show_seconds
from berth.model.timeouts import stretched
from berth.system.cancellation import TaskSet

TIMEOUT_S = stretched(20.0)
_RETRY_S, _MAX_RETRY_S = 1.0, 30.0

log = logging.getLogger(__name__)


class OutboundChanges:
    def __init__(self, launches: Launches, restored: Callable[[str], Awaitable[None]], tell: Tell) -> None:
        self._launches, self._restored, self._tell = launches, restored, tell
        self._all = TaskSet(log)
        self._latest: dict[str, asyncio.Task[None]] = {}

    def change(self, launch: Launch, change: OutboundChange) -> None:
        if earlier := self._latest.get(launch.attempt):
            earlier.cancel()
        self._latest[launch.attempt] = self._all.start(self._change(launch, change))

    async def forget(self, attempt: str) -> None:
        if latest := self._latest.pop(attempt, None):
            latest.cancel()
            await asyncio.wait([latest])

    async def close(self) -> None:
        await self._all.close()

    async def _change(self, launch: Launch, change: OutboundChange) -> None:
        pauses = delays(_RETRY_S, _MAX_RETRY_S)
        while True:
            problem = await self._try(launch, change)
            self._tell(OutboundSet(launch.attempt, OutboundReport(change.number, problem)))
            if problem is None:
                return
            await asyncio.sleep(next(pauses))

    async def _try(self, launch: Launch, change: OutboundChange) -> str | None:
        try:
            if change.rule.allow:  # Memory that has not been checked yet gets no network.
                await self._restored(launch.attempt)
            async with asyncio.timeout(TIMEOUT_S):
                await self._launches.runtime_of(launch).set_outbound(launch.attempt, change.rule)
        except TimeoutError:
            return f"Setting the rule took longer than {show_seconds(TIMEOUT_S)}."
        except (HostError, Unavailable) as error:
            return str(error)[:MAX_MESSAGE_CHARS]
        return None
