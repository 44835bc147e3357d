"""Runs each action on its attempt's runtime, with the CPUs, the snapshot and the port forwards that it needs."""

import asyncio
import logging
import socket
from collections.abc import Set
from contextlib import nullcontext, suppress

from msgspec.structs import replace

from berth.agent.executor.cpu_shares import CpuShares
from berth.agent.executor.launches import Launches
from berth.agent.executor.memory import MemoryMonitor
from berth.agent.executor.monitors import Monitors
from berth.agent.executor.outbound import OutboundChanges
from berth.agent.executor.storage import Storage
from berth.agent.host import HostError, NotStarted
from berth.agent.link.uplink import Uplink
from berth.agent.machine import events
from berth.agent.machine.effects import (
    Action,
    AwaitReady,
    Checkpoint,
    CheckReady,
    CheckWork,
    Destroy,
    Start,
    Stop,
    TakeSave,
)
from berth.agent.machine.entries import Entry
from berth.agent.machine.events import Recovered, Tell
from berth.agent.monitoring import progress
from berth.agent.names.callees import Callees
from berth.agent.names.cluster_names import ClusterNames
from berth.agent.network.port_forwards import API, PortForwards, variables_for
from berth.agent.runtimes.base import Runtime, WouldCutConnection
from berth.agent.runtimes.common.cpu_assignment import CpuAssigner
from berth.agent.storage import logs
from berth.model.api.status import Reason
from berth.model.attempts import MAX_MESSAGE_CHARS, Address, Ending, Launch, Phase, Snapshot, save_number
from berth.model.cpus import CpuLayout
from berth.model.errors import NotFound, Unavailable
from berth.model.link.calls import Inventory, TaskUsage
from berth.model.link.messages import NodeProblem
from berth.model.quantities import seconds
from berth.net.addresses import LOOPBACK, ServerAddress
from berth.router.errors import HttpError
from berth.router.upstream.guest import GUEST_FAILED
from berth.system.cancellation import uninterrupted
from berth.system.logs import about

log = logging.getLogger(__name__)

MAX_STARTS_AT_ONCE = 8
"""Of plain processes. A start keeps the loop busy for a moment, and the router must get its turns in between."""
EXIT_WAIT_S = 0.1
"""How long a failed checkpoint waits to hear whether the task died with it."""


class Executor:
    def __init__(
        self,
        launches: Launches,
        assigner: CpuAssigner,
        port_forwards: PortForwards,
        names: ClusterNames,
        callees: Callees,
        uplink: Uplink,
        tell: Tell,
    ) -> None:
        self.home, self._runtimes, self._launches = launches.home, launches.runtimes, launches
        self._assigner, self._port_forwards, self._uplink, self._tell = assigner, port_forwards, uplink, tell
        self._disks, self._names, self._callees = launches.disks, names, callees
        self.monitors = Monitors(launches, tell)
        self.outbound = OutboundChanges(launches, self.restored, tell)
        self.storage = Storage(launches, uplink.request, tell)
        self._has_layout = asyncio.Event()
        self._starting = asyncio.Semaphore(MAX_STARTS_AT_ONCE)
        self._actions: dict[str, asyncio.Task[events.Result]] = {}
        self._restores: dict[str, asyncio.Task[events.Result]] = {}
        self._frozen: set[str] = set()
        self._adopted: set[str] = set()
        """Those that an earlier agent began, until this one first saves them."""
        self._closed = False
        self._cpu_shares = CpuShares(launches.cgroups)
        self.memory = MemoryMonitor(launches, self.monitors, self._frozen.__contains__, tell)

    def runtime_of(self, attempt: str) -> Runtime:
        if attempt not in self._launches:
            raise HostError("the task has stopped")
        return self._launches.runtime_of(self._launches[attempt])

    async def recover(self, entries: list[Entry]) -> list[Recovered]:
        """Match the journal with the host, at the agent's start."""
        self.home.logs.mkdir(mode=0o700, exist_ok=True)
        await self._disks.recover()
        found = {attempt for runtime in self._runtimes.values() for attempt in await runtime.recover()}
        self.storage.recover()
        unknown = sorted(found - {entry.attempt for entry in entries})
        return [await self._adopt(entry) for entry in entries] + [Recovered(Entry(attempt=each)) for each in unknown]

    async def _adopt(self, entry: Entry) -> Recovered:
        if (launch := entry.launch) is None or entry.phase is Phase.ENDED:
            return Recovered(entry)
        if launch.runtime not in self._runtimes:
            raise HostError(
                f"{launch.workload} is still running on {launch.runtime}, which this agent cannot use. "
                "`berth doctor` says how to mend that."
            )
        self._admit(launch)
        self._adopted.add(launch.attempt)
        self._disks.adopt(launch)
        if launch.pinning:
            with suppress(HostError):  # It was refused at its start too, and is about to be removed.
                self._assigner.reserve(launch.attempt, launch.pinning.held)
        if entry.snapshot and save_number(entry.snapshot.id):
            self._disks.note_still(launch.attempt, entry.snapshot.id)
            return Recovered(entry)  # Adopting would thaw it, and it must take no step beyond its suspend.
        address = await self._runtimes[launch.runtime].adopt(await self._complete(entry.amend(launch)))
        if address:
            self._callees.add(launch, address, self._runtimes[launch.runtime].entrance(launch.attempt))
        snapshot = self.storage.snapshots.find(entry.attempt) if launch.can_checkpoint else None
        if snapshot and launch.volumes and self._runtimes[launch.runtime].pids(launch.attempt):
            await self._disks.seal(launch, snapshot.id, final=True)  # The agent before may have died short of this.
        return Recovered(entry, address, snapshot)

    def _admit(self, launch: Launch) -> None:
        self._dismiss(launch.attempt)
        self._launches[launch.attempt] = launch
        self.memory.add(launch)
        self._cpu_shares.add(launch)

    def _dismiss(self, attempt: str) -> Launch | None:
        if launch := self._launches.pop(attempt, None):
            self.memory.remove(launch)
            self._cpu_shares.remove(launch)
        return launch

    # Actions.

    def begin(self, attempt: str, action: Action) -> None:
        task = self._actions[attempt] = asyncio.create_task(self._perform(attempt, action))
        if isinstance(action, Start) and action.launch.restores_memory:
            self._restores[attempt] = task
        # A callback, since a task that is cancelled before its first step runs none of its own code.
        task.add_done_callback(lambda _: self._report(attempt))

    def cancel(self, attempt: str) -> None:
        self._actions[attempt].cancel()

    async def _perform(self, attempt: str, action: Action) -> events.Result:
        match action:
            case Start(launch):
                with self._cpu_shares.waking(launch):
                    return await self._start(launch)
            case AwaitReady(launch, address):
                await self.monitors.target(launch, address).await_ready()
            case CheckReady(launch, address):
                return await self.monitors.probe_actor(launch, address)
            case CheckWork(launch):
                return await self._launches.runtime_of(launch).work(attempt)
            case Checkpoint(launch):
                self.monitors.stop_probing(attempt)
                return await self._checkpoint(launch)
            case TakeSave(launch, snapshot):
                self.monitors.stop_probing(attempt)
                return await self._save(launch, snapshot)
            case Stop(launch):
                self.monitors.stop_probing(attempt)
                self._disks.note_still(attempt, None)
                await self._launches.runtime_of(launch).stop(attempt, seconds(launch.task.stop_grace))
            case Destroy(launch):
                await self._destroy(attempt, launch)
        return None

    async def _start(self, launch: Launch) -> Address:
        self._admit(launch)
        if self._launches.pools:
            self._launches.pools.make_room()
        progress.listen(lambda made: self._tell(events.StartProgressed(launch.attempt, made)), launch.start_timeout_s)
        await self._has_layout.wait()
        if launch.pinning:
            self._assigner.reserve(launch.attempt, launch.pinning.held)
        await self._disks.attach(launch)
        for layer in sorted(launch.task.layers):
            await self.storage.layers.fetch(layer)
        if launch.restore:
            await self.storage.fetch(launch.restore)
        runtime, complete = self._launches.runtime_of(launch), await self._complete(launch)
        async with nullcontext() if launch.can_checkpoint or launch.task.image or launch.task.init else self._starting:
            address = await runtime.start(complete)
        self._callees.add(launch, address, runtime.entrance(launch.attempt))
        return address

    async def _complete(self, launch: Launch) -> Launch:
        """Add what only this node knows."""
        ports = {host: await self._port_forwards.open(host) for host in _forwarded_hosts(launch)}
        variables = self._assigner.variables(launch)
        for service in launch.services_needed:
            variables |= variables_for(service, ports[service.host])
        if launch.task.api:
            server = ServerAddress(LOOPBACK, ports[API], tls=True) if API in ports else self._uplink.server
            variables["BERTH_SERVER"] = server.url
        if launch.actor:
            launch = replace(launch, alarm_url=await self._port_forwards.alarm_url(launch.attempt))
        if caller := await self._names.caller_of(launch):
            launch = replace(launch, caller=caller)
        return launch.completed(variables, tuple(ports.values()))

    async def _checkpoint(self, launch: Launch) -> Snapshot:
        try:
            snapshot = await self._launches.runtime_of(launch).checkpoint(launch.attempt, launch.attempt)
        except HostError:
            await asyncio.wait([self.monitors.exits[launch.attempt]], timeout=EXIT_WAIT_S)
            raise
        with suppress(asyncio.CancelledError):  # It is too late: the snapshot is there, and the task cannot go on.
            await uninterrupted(self._disks.seal(launch, snapshot.id, final=True))
        self.storage.note_saved(launch, snapshot)
        return snapshot

    async def _save(self, launch: Launch, name: str) -> Snapshot | events.PutOff:
        attempt = launch.attempt

        async def written() -> bool:
            await self._disks.seal(launch, name, final=False)
            self._tell(events.SaveWritten(attempt))
            self._disks.note_still(attempt, name if attempt in self._frozen else None)
            return attempt in self._frozen

        if attempt in self._adopted:
            await self.storage.vacate(name)
            self._adopted.remove(attempt)
        self._launches.saves[attempt] = name
        self._disks.note_still(attempt, None)
        try:
            snapshot = await self._launches.runtime_of(launch).save(attempt, name, written)
        except WouldCutConnection as objection:
            return events.PutOff(str(objection))
        except BaseException:
            self._disks.note_still(attempt, None)
            if attempt in self._frozen:  # A save that fails leaves its task thawed.
                with suppress(HostError):
                    self.set_frozen(launch, True)
            raise
        self.storage.note_saved(launch, snapshot)
        return snapshot

    async def _destroy(self, attempt: str, launch: Launch | None) -> None:
        self._callees.remove(attempt)
        await self.monitors.forget(attempt)
        await self.outbound.forget(attempt)
        for name, runtime in self._runtimes.items():
            if launch is None or launch.runtime is name:
                await runtime.destroy(attempt)
        await self._disks.release(attempt)
        self._assigner.unreserve(attempt)
        self._restores.pop(attempt, None)
        self._frozen.discard(attempt)
        self._adopted.discard(attempt)
        self._launches.saves.pop(attempt, None)
        if (gone := self._dismiss(attempt)) and _forwarded_hosts(gone):
            self._port_forwards.retain({host for each in self._launches.values() for host in _forwarded_hosts(each)})
        if gone and (gone.can_checkpoint or gone.restore):
            self.storage.cache.mark_dirty()
        logs.cap(self.home.log(attempt))
        if gone:
            self.storage.logs.note_ended(attempt, gone.workload.namespace)

    def _report(self, attempt: str) -> None:
        task = self._actions.pop(attempt)
        if self._closed:
            return
        if task.cancelled():
            self._tell(events.ActionCancelled(attempt, self._launches.last_output(attempt)))
        elif error := task.exception():
            self._tell(events.ActionFailed(attempt, self._failure(attempt, error)))
        else:
            self._tell(events.ActionSucceeded(attempt, task.result()))

    def _failure(self, attempt: str, error: BaseException) -> Ending:
        bug = None if isinstance(error, HostError | OSError) else error
        message = self._launches.redact(attempt, repr(error) if bug else str(error))
        log.warning("Attempt %s: %s", attempt, message, exc_info=bug, extra=about(attempt=attempt))
        if isinstance(error, NotStarted) and (output := self._launches.last_output(attempt)):
            message = f"{message} Its last output:\n{output}"
        reason = error.reason if isinstance(error, HostError) else Reason.HOST_ERROR
        if reason is Reason.RESTORE_FAILED and (snapshot := self._launches[attempt].restore):
            self.storage.fetches.mark_suspect(snapshot.id)
        return Ending(reason, message[:MAX_MESSAGE_CHARS])

    # What takes no action slot.

    async def restored(self, attempt: str) -> None:
        """A restored program may run before its snapshot's checksum is known. Returns when that is, or raises."""
        if (start := self._restores.get(attempt)) is None:
            return
        await asyncio.wait([start])
        if start.cancelled() or start.exception():
            raise Unavailable("This actor was not restored.")

    def set_layout(self, layout: CpuLayout | None) -> None:
        """Nothing starts until there is a layout, or it might run on another task's cores."""
        self._assigner.set_layout(layout)
        if layout is not None:
            self._has_layout.set()

    def forbid(self, hosts: Set[str]) -> None:
        for runtime in self._runtimes.values():
            runtime.forbid({*hosts, self._uplink.server.host})

    def set_frozen(self, launch: Launch, frozen: bool) -> None:
        runtime = self._launches.runtime_of(launch)
        (self._frozen.add if frozen else self._frozen.discard)(launch.attempt)
        if not frozen:
            self._disks.note_still(launch.attempt, None)
        (runtime.freeze if frozen else runtime.thaw)(launch.attempt)

    async def call_guest(self, attempt: str) -> socket.socket:
        """For the router: a connection to the guest of an actor that is running here."""
        try:
            if (launch := self._launches.get(attempt)) is None:
                raise HostError("The actor has stopped.")
            return await self._launches.runtime_of(launch).call_guest(attempt)
        except HostError as error:
            raise HttpError(502, GUEST_FAILED, str(error)) from None

    def housekeep(self) -> None:
        self._cpu_shares.sample()
        for attempt, message in list(self._assigner.correct_drift(self.monitors.is_running)):
            log.warning("Attempt %s: %s", attempt, message, extra=about(attempt=attempt))
            self._tell(events.DriftCorrected(attempt, message))
        self._tell(events.ProblemsSeen(self._problems()))
        for attempt in self._launches:
            logs.cap(self.home.log(attempt))

    def _problems(self) -> list[NodeProblem]:
        parts = (self._port_forwards, self.storage.uploads, self._assigner)
        return [problem for part in parts for problem in part.problems.values()]

    async def usage(self, attempt: str) -> TaskUsage:
        if (launch := self._launches.get(attempt)) is None:
            raise NotFound("The task has stopped.")
        runtime, volumes = self._launches.runtime_of(launch), self._disks.of_attempt(attempt).values()

        def measure() -> TaskUsage:
            own = runtime.usage(attempt)
            return replace(own, disk_bytes=own.disk_bytes + sum(disk.used_bytes() for disk in volumes))

        return await asyncio.to_thread(measure)

    async def inventory(self) -> Inventory:
        attempts: dict[str, list[str]] = {}
        for runtime in self._runtimes.values():
            for attempt, things in (await runtime.inventory()).items():
                attempts.setdefault(attempt, []).extend(things)
        unowned = (
            attempts.pop("", []) + await asyncio.to_thread(self.storage.unused_packs) + await self._disks.store.leaks()
        )
        snapshots = await asyncio.to_thread(self.storage.snapshots_held)
        logged = await asyncio.to_thread(self.storage.logged_attempts)
        return Inventory(
            unowned=unowned,
            attempts=attempts,
            snapshots=snapshots,
            logs=logged,
            troubles=self._problems(),
            disks=await asyncio.to_thread(self._disks.store.ids),
            owners=self._launches.owners(),
        )

    async def close(self) -> None:
        """Stop acting. Tasks run on, and the next agent settles whatever is left half done."""
        self._closed = True
        for task in self._actions.values():
            task.cancel()
        await asyncio.gather(*self._actions.values(), self.monitors.close(), return_exceptions=True)
        self._cpu_shares.close()
        await self.outbound.close()
        await self.storage.close()
        for runtime in self._runtimes.values():
            await runtime.close()
        await self._disks.close()
        self._names.close()


def _forwarded_hosts(launch: Launch) -> list[str]:
    """Only a sandbox has no way of its own to the server."""
    to_api = [API] if launch.task.api and launch.task.runtime_can.own_network else []
    return [key.host for key in launch.services_needed] + to_api
