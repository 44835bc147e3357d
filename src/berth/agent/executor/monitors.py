"""Observes running tasks: their exits, their probes and their heartbeats."""

import asyncio
import logging
import signal
from functools import partial

from msgspec.structs import replace

from berth.agent.executor.launches import Launches
from berth.agent.host import HostError
from berth.agent.machine.events import Exited, LivenessFailed, ReadinessChanged, Sampled, Tell
from berth.agent.monitoring import probes, sampling
from berth.agent.runtimes.base import Exit
from berth.agent.runtimes.common.reservations import may_overrun
from berth.model.api.status import Reason
from berth.model.attempts import MAX_MESSAGE_CHARS, Address, Launch
from berth.model.spec.tasks import Probe
from berth.system.cancellation import TaskSet
from berth.system.logs import about

log = logging.getLogger(__name__)


class Monitors:
    def __init__(self, launches: Launches, tell: Tell) -> None:
        self._launches, self._tell = launches, tell
        self._all = TaskSet(log)
        self.exits: dict[str, asyncio.Task[None]] = {}
        """The watch on each attempt that has been launched. It is done once the exit has been reported."""
        self._probing: dict[str, list[asyncio.Task[None]]] = {}
        self._actor_probes: dict[str, probes.ActorProbe] = {}

    def is_running(self, attempt: str) -> bool:
        return attempt in self.exits

    def watch(self, launch: Launch) -> None:
        self.exits[launch.attempt] = self._all.start(self._await_exit(launch, launch.attempt))

    async def _await_exit(self, launch: Launch, attempt: str) -> None:
        try:
            ended = await self._launches.runtime_of(launch).wait(attempt)
        except (HostError, OSError) as error:
            # A task that cannot be watched could die unnoticed, so it counts as gone and is cleaned up.
            log.warning("Attempt %s cannot be watched: %s", attempt, error, extra=about(attempt=attempt))
            ended = Exit(None)
        cgroup = self._launches.cgroup_of(launch) if ended.exceeded is Reason.OUT_OF_MEMORY else None
        gave_way = bool(cgroup and may_overrun(launch.task) and not cgroup.reached_memory_limit())
        self._tell(Exited(attempt, ended.code, ended.exceeded, self._launches.last_output(attempt), gave_way=gave_way))

    def evict(self, attempt: str) -> bool:
        """Have a task removed at once, for the sake of its memory. False if it does not run."""
        if not ((watch := self.exits.get(attempt)) and not watch.cancelling() and watch.cancel()):
            return False
        output = self._launches.last_output(attempt)
        self._tell(Exited(attempt, 128 + signal.SIGKILL, Reason.OUT_OF_MEMORY, output, gave_way=True))
        return True

    async def look_at_volumes(self) -> None:
        """A task whose volume has failed would run on, and fail at every write."""
        watched = dict(self.exits)
        for attempt, volume in (await self._launches.disks.look()).items():
            if (watch := watched.get(attempt)) and watch.cancel():
                self._tell(Exited(attempt, None, failed_volume=volume))

    def target(self, launch: Launch, address: Address) -> probes.Target:
        return probes.Target(launch, address, partial(self._launches.runtime_of(launch).probe, launch.attempt))

    async def probe_actor(self, launch: Launch, address: Address) -> bool:
        probe = probes.ActorProbe(self.target(launch, address))
        return await self._actor_probes.setdefault(launch.attempt, probe).passes()

    def start_probing(self, launch: Launch, address: Address, ready: bool) -> None:
        attempt, target, launches = launch.attempt, self.target(launch, address), self._launches

        async def readiness(probe: Probe) -> None:
            async for healthy in target.health_changes(probe, ready):
                self._tell(ReadinessChanged(attempt, healthy))

        async def liveness(probe: Probe) -> None:
            await anext(target.health_changes(probe, True))
            self._tell(LivenessFailed(attempt, launches.last_output(attempt)))

        async def heartbeats() -> None:
            async for sample in sampling.samples(launch, address, partial(launches.runtime_of(launch).pids, attempt)):
                if error := sample.figures.last_error:
                    shown = launches.safe_output(attempt, error)[-MAX_MESSAGE_CHARS:]
                    sample = replace(sample, figures=replace(sample.figures, last_error=shown))
                self._tell(Sampled(sample))
            self._tell(LivenessFailed(attempt, launches.last_output(attempt), heartbeat=True))

        wanted = ((readiness, launch.task.ready), (liveness, launch.task.live))
        self._probing[attempt] = [self._all.start(follow(probe)) for follow, probe in wanted if probe]
        if launch.sampled:
            self._probing[attempt].append(self._all.start(heartbeats()))

    def stop_probing(self, attempt: str) -> list[asyncio.Task[None]]:
        if probe := self._actor_probes.pop(attempt, None):
            probe.close()
        probing = self._probing.pop(attempt, [])
        for each in probing:
            each.cancel()
        return probing

    async def forget(self, attempt: str) -> None:
        observers = self.stop_probing(attempt)
        if watch := self.exits.pop(attempt, None):
            watch.cancel()
            observers.append(watch)
        await asyncio.gather(*observers, return_exceptions=True)

    async def close(self) -> None:
        await self._all.close()
        for probe in self._actor_probes.values():
            probe.close()
