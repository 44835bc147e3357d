"""Carries out the machine's actions on the real host, and turns each outcome back into an event."""

import asyncio
import logging
import socket
from collections.abc import Callable, Coroutine, Set
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from berth.agent.link.uplink import Uplink
from berth.agent.machine.actions import Action, AwaitReady, Checkpoint, CheckReady, Destroy, Start, Stop
from berth.agent.machine.entries import Entry
from berth.agent.machine.events import (
    ActionCancelled,
    ActionFailed,
    ActionSucceeded,
    DriftCorrected,
    Event,
    Exited,
    LivenessFailed,
    ProblemsSeen,
    ReadinessChanged,
    Recovered,
    Sampled,
    StartProgressed,
)
from berth.agent.monitoring import probes, sampling
from berth.agent.network.port_forwards import API, Doors, variables_for
from berth.agent.runtimes.base import Exit, HostError, NotStarted, Runtime, Site
from berth.agent.runtimes.common import progress
from berth.agent.runtimes.common.cpu_assignment import Pinner
from berth.agent.storage import gc, logs
from berth.agent.storage.cache import SnapshotCache
from berth.agent.storage.transfers import Transfers
from berth.model.api.status import Reason
from berth.model.api.streams import KEY_VARIABLE
from berth.model.attempts import MAX_MESSAGE_CHARS, Address, Ending, Launch, Phase, Secrets, Snapshot
from berth.model.cpus import CpuLayout
from berth.model.link.calls import Census
from berth.model.link.messages import SNAPSHOT, Leftover, Trouble
from berth.model.quantities import seconds
from berth.model.spec.tasks import Probe, RuntimeName
from berth.net.addresses import LOOPBACK, ServerAddress
from berth.snapshots.local import SnapshotFolder
from berth.system.logs import about

log = logging.getLogger(__name__)

MAX_STARTS_AT_ONCE = 8
"""Of plain processes. A start keeps the loop busy for a moment, and the router must get its turns in between."""
EXIT_NEWS_S = 0.1
"""How long a failed checkpoint waits to hear whether the task died with it."""
DISCARD_DELAY_S = 0.2
"""Garbage is usually made on the way to a wake, which should have the disk and the CPU to itself."""


_ISSUED = {"BERTH_TOKEN", KEY_VARIABLE}


class Host:
    doors: Doors
    """Set before the survey. They need the router, which needs the runner that this is a part of."""

    def __init__(
        self,
        site: Site,
        runtimes: dict[RuntimeName, Runtime],
        pinner: Pinner,
        uplink: Uplink,
        tell: Callable[[Event], None],
    ) -> None:
        self.site, self.runtimes = site, runtimes
        self._pinner, self._arranged = pinner, asyncio.Event()
        self._snapshots = SnapshotFolder(site.snapshots)
        self.transfers = Transfers(self._snapshots, uplink.request)
        self._uplink, self._tell = uplink, tell
        self._launches: dict[str, Launch] = {}
        self._actor_probes: dict[str, probes.ActorProbe] = {}
        self._starting = asyncio.Semaphore(MAX_STARTS_AT_ONCE)
        self._monitors: dict[str, list[asyncio.Task[None]]] = {}
        self._actions: dict[str, asyncio.Task[Address | Snapshot | bool | None]] = {}
        self._watches: dict[str, asyncio.Task[None]] = {}
        self._chores: set[asyncio.Task[Any]] = set()
        self._tidying = asyncio.Lock()
        self.cache = SnapshotCache(self._snapshots, uplink.request, self._snapshots_in_use, self._tidying)
        self._closed = False

    async def survey(self, entries: list[Entry]) -> list[Recovered]:
        """Match the journal with the host, at the agent's start."""
        self.site.logs.mkdir(mode=0o700, exist_ok=True)
        found = {attempt for runtime in self.runtimes.values() for attempt in await runtime.recover()}
        self._snapshots.clear_partial()
        strays = sorted(found - {entry.attempt for entry in entries})
        return [await self._find(entry) for entry in entries] + [Recovered(Entry(attempt=each)) for each in strays]

    async def _find(self, entry: Entry) -> Recovered:
        if (launch := entry.launch) is None or entry.phase is Phase.ENDED:
            return Recovered(entry)
        if launch.runtime not in self.runtimes:
            raise HostError(
                f"{launch.workload} is still running on {launch.runtime}, which this agent cannot use. "
                "`berth doctor` says how to mend that."
            )
        self._launches[launch.attempt] = launch
        if launch.pinning:
            with suppress(HostError):  # It was refused at its start too, and is about to be removed.
                self._pinner.hold(launch.attempt, launch.pinning.held)
        address = await self.runtimes[launch.runtime].adopt(await self._complete(launch))
        return Recovered(entry, address, self._snapshots.find(entry.attempt) if launch.can_checkpoint else None)

    # Actions.

    def begin(self, attempt: str, action: Action) -> None:
        task = self._actions[attempt] = asyncio.create_task(self._perform(attempt, action))
        # A callback, since a task that is cancelled before its first step runs none of its own code.
        task.add_done_callback(lambda _: self._report(attempt))

    def cancel(self, attempt: str) -> None:
        self._actions[attempt].cancel()

    async def _perform(self, attempt: str, action: Action) -> Address | Snapshot | bool | None:
        match action:
            case Start(launch):
                return await self._start(launch)
            case AwaitReady(launch, address):
                await probes.await_ready(self._runtime(launch), launch, address)
            case CheckReady(launch, address):
                probe = probes.ActorProbe(self._runtime(launch), launch, address)
                return await self._actor_probes.setdefault(attempt, probe).passes()
            case Checkpoint(launch):
                self._stop_monitoring(attempt)
                return await self._checkpoint(launch)
            case Stop(launch):
                self._stop_monitoring(attempt)
                await self._runtime(launch).stop(attempt, seconds(launch.task.stop_grace))
            case Destroy(launch):
                await self._destroy(attempt, launch)
        return None

    async def _start(self, launch: Launch) -> Address:
        self._launches[launch.attempt] = launch
        progress.listen(lambda made: self._tell(StartProgressed(launch.attempt, made)), launch.start_timeout_s)
        await self._arranged.wait()
        if launch.pinning:
            self._pinner.hold(launch.attempt, launch.pinning.held)
        if launch.restore:
            await self._fetch(launch.restore)
        runtime, complete = self._runtime(launch), await self._complete(launch)
        async with nullcontext() if launch.actor or launch.task.image or launch.task.init else self._starting:
            return await runtime.start(complete)

    async def _fetch(self, snapshot: Snapshot) -> None:
        await self.cache.use(snapshot.id)
        await self.transfers.fetch(snapshot)
        self.cache.stir()

    async def _complete(self, launch: Launch) -> Launch:
        ports = {host: await self.doors.open(host) for host in _doors_needed(launch)}
        known_here = self._pinner.variables(launch)
        for service in launch.services_needed:
            known_here |= variables_for(service, ports[service.host])
        if launch.task.api:
            server = ServerAddress(LOOPBACK, ports[API], tls=True) if API in ports else self._uplink.server
            known_here["BERTH_SERVER"] = server.url
        return launch.completed(known_here, tuple(ports.values()))

    async def _checkpoint(self, launch: Launch) -> Snapshot:
        try:
            return await self._runtime(launch).checkpoint(launch.attempt, launch.attempt)
        except HostError:
            await asyncio.wait([self._watches[launch.attempt]], timeout=EXIT_NEWS_S)
            raise

    async def _destroy(self, attempt: str, launch: Launch | None) -> None:
        observers = self._stop_monitoring(attempt)
        if watch := self._watches.pop(attempt, None):
            watch.cancel()
            observers.append(watch)
        await asyncio.gather(*observers, return_exceptions=True)
        for name, runtime in self.runtimes.items():
            if launch is None or launch.runtime is name:
                await runtime.destroy(attempt)
        self._pinner.let_go(attempt)
        if (gone := self._launches.pop(attempt, None)) and _doors_needed(gone):
            self.doors.retain({host for each in self._launches.values() for host in _doors_needed(each)})
        if gone and (gone.can_checkpoint or gone.restore):
            self.cache.stir()
        self._cap_log(attempt)

    def _report(self, attempt: str) -> None:
        task = self._actions.pop(attempt)
        if self._closed:
            return
        if task.cancelled():
            self._tell(ActionCancelled(attempt, self._last_output(attempt)))
        elif error := task.exception():
            expected = isinstance(error, HostError | OSError)
            message = self._without_secrets(attempt, str(error) if expected else repr(error))
            log.warning(
                "Attempt %s: %s", attempt, message, exc_info=None if expected else error, extra=about(attempt=attempt)
            )
            if isinstance(error, NotStarted) and (output := self._last_output(attempt)):
                message = f"{message} Its last output:\n{output}"
            reason = error.reason if isinstance(error, HostError) else Reason.HOST_ERROR
            if reason is Reason.RESTORE_FAILED and (snapshot := self._launches[attempt].restore):
                self.transfers.doubt(snapshot.id)
            self._tell(ActionFailed(attempt, Ending(reason, message[:MAX_MESSAGE_CHARS])))
        else:
            self._tell(ActionSucceeded(attempt, task.result()))

    def _last_output(self, attempt: str) -> str:
        return self._fit_to_show(attempt, logs.last_output(self.site.log(attempt)))

    def _fit_to_show(self, attempt: str, output: str) -> str:
        """A program may print a user's secret in any form, so then no output goes into a status or an event."""
        launch = self._launches.get(attempt)
        if launch and (launch.secrets.env.keys() - _ISSUED or launch.secrets.files or launch.secrets.companions):
            return "(It has secrets, so its output is only in `berth logs`.)"
        return self._without_secrets(attempt, output)

    def _without_secrets(self, attempt: str, text: str) -> str:
        secrets = launch.secrets if (launch := self._launches.get(attempt)) else Secrets()
        for value in sorted(secrets.texts, key=len, reverse=True):
            text = text.replace(value, "(secret)") if value else text
        return text

    # Observing.

    def watch(self, launch: Launch) -> None:
        async def until_exit() -> None:
            try:
                ended = await self._runtime(launch).wait(launch.attempt)
            except (HostError, OSError) as error:
                # A task that cannot be watched could die unnoticed, so it counts as gone and is cleaned up.
                log.warning(
                    "Attempt %s cannot be watched: %s", launch.attempt, error, extra=about(attempt=launch.attempt)
                )
                ended = Exit(None)
            self._tell(Exited(launch.attempt, ended.code, ended.exceeded, self._last_output(launch.attempt)))

        self._watches[launch.attempt] = self._chore(until_exit())

    def monitor(self, launch: Launch, address: Address, ready: bool) -> None:
        attempt, runtime = launch.attempt, self._runtime(launch)

        async def readiness(probe: Probe) -> None:
            async for well in probes.verdicts(probe, runtime, launch, address, ready):
                self._tell(ReadinessChanged(attempt, well))

        async def liveness(probe: Probe) -> None:
            await anext(probes.verdicts(probe, runtime, launch, address, True))
            self._tell(LivenessFailed(attempt, self._last_output(attempt)))

        async def heartbeats() -> None:
            async for sample in sampling.samples(launch, address, partial(runtime.pids, attempt)):
                if error := sample.figures.last_error:
                    shown = self._fit_to_show(attempt, error)[-MAX_MESSAGE_CHARS:]
                    sample = replace(sample, figures=replace(sample.figures, last_error=shown))
                self._tell(Sampled(sample))
            self._tell(LivenessFailed(attempt, self._last_output(attempt), heartbeat=True))

        wanted = ((readiness, launch.task.ready), (liveness, launch.task.live))
        self._monitors[attempt] = [self._chore(follow(probe)) for follow, probe in wanted if probe]
        if launch.worker:
            self._monitors[attempt].append(self._chore(heartbeats()))

    def _stop_monitoring(self, attempt: str) -> list[asyncio.Task[None]]:
        if probe := self._actor_probes.pop(attempt, None):
            probe.close()
        monitors = self._monitors.pop(attempt, [])
        for monitor in monitors:
            monitor.cancel()
        return monitors

    def is_running(self, attempt: str) -> bool:
        return attempt in self._watches

    def arrange(self, layout: CpuLayout | None) -> None:
        """Nothing starts until there is a layout, or it might run on another task's cores."""
        self._pinner.arrange(layout)
        if layout is not None:
            self._arranged.set()

    def forbid(self, hosts: Set[str]) -> None:
        for runtime in self.runtimes.values():
            runtime.forbid({*hosts, self._uplink.server.host})

    async def call_guest(self, attempt: str) -> socket.socket:
        """A connection to the guest of an actor that is running here, on which a request may be sent."""
        if (launch := self._launches.get(attempt)) is None:
            raise HostError("The actor has stopped.")
        return await self._runtime(launch).call_guest(attempt)

    def set_frozen(self, launch: Launch, frozen: bool) -> None:
        runtime = self._runtime(launch)
        (runtime.freeze if frozen else runtime.thaw)(launch.attempt)

    def _runtime(self, launch: Launch) -> Runtime:
        if launch.runtime not in self.runtimes:
            raise HostError(f"This node has no {launch.runtime} runtime.")
        return self.runtimes[launch.runtime]

    # Tidying.

    def discard(self, leftovers: list[Leftover]) -> None:
        async def later() -> None:
            await asyncio.sleep(DISCARD_DELAY_S)
            for leftover in leftovers:
                if leftover.sort == SNAPSHOT:
                    await self.transfers.forget(leftover.id)
            async with self._tidying:
                self._tell(await asyncio.to_thread(gc.remove, self.site, leftovers))
            self.cache.stir()

        self._chore(later())

    def _snapshots_in_use(self) -> set[str]:
        """A sandbox may read its snapshot long after its start. One that is being taken bears its attempt's id."""
        return {*self._launches, *(launch.restore.id for launch in self._launches.values() if launch.restore)}

    def retain(self, wanted: Set[str]) -> None:
        async def in_turn() -> None:
            async with self._tidying:
                for runtime in self.runtimes.values():
                    await runtime.retain(wanted)

        self._chore(in_turn())
        self.cache.reconnected()  # Every new link begins with this order.

    @property
    def troubles(self) -> list[Trouble]:
        return [*self.doors.troubles, *self.transfers.troubles.values(), *self._pinner.troubles]

    def make_rounds(self) -> None:
        for attempt, story in list(self._pinner.inspect(self.is_running)):
            log.warning("Attempt %s: %s", attempt, story, extra=about(attempt=attempt))
            self._tell(DriftCorrected(attempt, story))
        self._tell(ProblemsSeen(self.troubles))
        for attempt in self._launches:
            self._cap_log(attempt)

    def _cap_log(self, attempt: str) -> None:
        with suppress(OSError):  # The next pass tries again.
            logs.cap(self.site.log(attempt))

    async def census(self) -> Census:
        attempts: dict[str, list[str]] = {}
        for runtime in self.runtimes.values():
            for attempt, things in (await runtime.census()).items():
                attempts.setdefault(attempt, []).extend(things)
        snapshots = await asyncio.to_thread(lambda: [*self._snapshots.ids(), *self._snapshots.partial_ids()])
        logged = await asyncio.to_thread(gc.logged, self.site)
        return Census(
            unowned=attempts.pop("", []), attempts=attempts, snapshots=snapshots, logs=logged, troubles=self.troubles
        )

    def _chore(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def ended(task: asyncio.Task[None]) -> None:
            self._chores.discard(task)
            if not task.cancelled() and (error := task.exception()):
                log.error("A background step failed", exc_info=error)

        task = asyncio.create_task(work)
        self._chores.add(task)
        task.add_done_callback(ended)
        return task

    async def close(self) -> None:
        """Stop acting. Tasks run on, and whatever is left half done is the next agent's to settle."""
        self._closed = True
        pending = [*self._actions.values(), *self._chores]
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        for probe in self._actor_probes.values():
            probe.close()
        await self.transfers.close()
        for runtime in self.runtimes.values():
            await runtime.close()


def _doors_needed(launch: Launch) -> list[str]:
    """Only a sandbox has no way of its own to the server."""
    to_api = [API] if launch.task.api and launch.runtime is RuntimeName.GVISOR else []
    return [key.host for key in launch.services_needed] + to_api
