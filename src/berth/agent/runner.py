"""The shell around the agent's machine: it feeds in events, and hands each effect to the part that does it."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from typing import assert_never

from msgspec.structs import replace

from berth.agent.executor.calls import reply_to
from berth.agent.executor.disks import NodeDisks
from berth.agent.executor.executor import Executor
from berth.agent.executor.launches import Launches
from berth.agent.host import HostError
from berth.agent.journal import Journal
from berth.agent.link.tunnels import Tunnels
from berth.agent.link.uplink import JoinSettings, Uplink
from berth.agent.machine import effects, events
from berth.agent.machine.entries import Entry
from berth.agent.machine.machine import Machine
from berth.agent.monitoring.metrics import AgentMetrics
from berth.agent.names.callees import Callees
from berth.agent.names.cluster_names import ClusterNames
from berth.agent.network.alarm_relay import AlarmRelay
from berth.agent.network.api_relay import ApiRelay
from berth.agent.network.port_forwards import PortForwards
from berth.agent.network.sites import SavedSites
from berth.agent.runtimes.common.cpu_assignment import CpuAssigner
from berth.model.api.status import Reason
from berth.model.attempts import Ending, Launch
from berth.model.errors import BerthError
from berth.model.link.messages import Guarded, Heartbeat, NodeFrame, NodeInfo, WakeRefused
from berth.model.link.metrics import PoolUsage
from berth.router import limits
from berth.router.routing.table import RouteTable
from berth.router.server import Router
from berth.system.clock import AlarmClock, uptime
from berth.system.logs import about

log = logging.getLogger(__name__)


class Runner:
    def __init__(
        self,
        launches: Launches,
        assigner: CpuAssigner,
        names: ClusterNames,
        journal: Journal,
        settings: JoinSettings,
        bind_host: str,
    ) -> None:
        home = launches.home
        self.uplink: Uplink = Uplink(
            settings, self.tell, lambda call: reply_to(call, self.executor, self.tunnels, self.routes)
        )
        self.routes: RouteTable = RouteTable(self, limits.for_this_process())
        self.router = Router(self.routes)
        self.sites = SavedSites(home.folder, self.routes.sites, self.router.certificates)
        self.sites.load()
        redirect = next(filter(None, (runtime.redirect for runtime in launches.runtimes.values())), None)
        self.routes.callees = callees = Callees(self.routes)
        api = ApiRelay(lambda: self.uplink.server, callees.namespace_at)
        alarms = AlarmRelay(home.folder, self.uplink, lambda attempt: self.executor.restored(attempt))
        self.port_forwards = PortForwards(self.router, api, home.folder, bind_host, redirect, alarms)
        self._names, names.router, self.routes.sites.directory = names, self.router, names.directory
        names.failed_calls.report = lambda call: self.tell(events.CallFailed(call))
        self.routes.note_failed_call = names.failed_calls.note
        self.executor: Executor = Executor(
            launches, assigner, self.port_forwards, names, callees, self.uplink, self.tell
        )
        self.routes.call_guest = self.executor.call_guest
        self.routes.renew(0)
        self.tunnels: Tunnels = Tunnels(self.routes, self.uplink.open_tunnel)
        self.metrics = AgentMetrics(home, self.routes)
        self.disks = NodeDisks(launches)
        self._launches = launches
        self._headline: object = None
        self.leaving = False
        self.joined = asyncio.Event()
        self.finished: asyncio.Future[None] = asyncio.Future()
        """Done when the node has left. It holds an error if the agent cannot go on."""
        self._journal = journal
        self._machine: Machine | None = None
        self._effects: deque[effects.Effect] = deque()
        self._acting = False
        self._alarm = AlarmClock(uptime, lambda: self.tell(events.TimePassed()))

    async def boot(self, info: NodeInfo) -> None:
        self.routes.exposed = info.router_exposed
        if self._launches.pools:
            self._launches.pools.offer(info.capacity, self._launches)
        membership = self._journal.membership()
        self.executor.set_layout(self._journal.layout())
        try:
            recovered = await self.executor.recover(self._journal.entries())
        except HostError as error:
            raise BerthError(str(error)) from error
        self._machine = Machine(info, membership)
        remembered = self.port_forwards.remote
        for host, endpoints in remembered.items():
            self.routes.set_remote(host, endpoints)
        self.tell(events.Booted(recovered, remote_hosts=list(remembered)))

    @property
    def linked(self) -> bool:
        return self._machine is not None and self._machine.joined

    @property
    def awaited_bytes(self) -> int:
        return self._machine.awaited_bytes if self._machine else 0

    def leave(self) -> None:
        self.leaving = True
        self.tell(events.LeaveAsked())

    def halt(self) -> None:
        self._machine = None
        self._alarm.set(None)

    def tell(self, event: events.Event) -> None:
        """An effect may cause an event before it returns. That event's effects wait their turn."""
        if (machine := self._machine) is None:
            return
        try:
            self._effects.extend(machine.step(event, uptime()))
            if self._acting:
                return
            if not self._effects and type(event) is events.UseChanged:
                self._alarm.set(machine.next_alarm())
                return
            self._acting = True
            while self._effects:
                self._carry_out(self._effects.popleft())
            self._acting = False
        except Exception as error:
            # The machine and the host may disagree now. A new agent starts from what is really there.
            self._finish(error)
        if self._machine:
            self._after_step(machine)

    def _after_step(self, machine: Machine) -> None:
        self._alarm.set(machine.next_alarm())
        if machine.joined:
            self.joined.set()
        if machine.has_left:
            unsaved = ", ".join(str(task.launch.workload) for task in machine.tasks.values() if task.left_unsaved)
            error_text = f"{unsaved} could not be suspended, and stays alive until Berth starts again."
            self._finish(BerthError(error_text) if unsaved else None)

    def _finish(self, error: Exception | None) -> None:
        self.halt()
        self._effects.clear()
        if self.finished.done():
            return
        if error:
            self.finished.set_exception(error)
        else:
            self.finished.set_result(None)

    def housekeep(self) -> None:
        self.executor.housekeep()
        self._report_traffic()

    async def tend_logs(self) -> None:
        await self.executor.storage.tend_logs(self._machine.log_limits if self._machine else {})

    def review_vitals(self) -> None:
        """Have the server hear at once of a disk that fills or has room again, and of a change in the pools."""
        headline = self.linked, self._pool_usage(), [(disk.path, disk.pressure) for disk in self.disks.latest]
        # The server says how much of a namespace's logs it may keep only once it knows that there are any.
        logs = {each: size.bit_length() for each, size in self.executor.storage.logs.used.items() if size >> 19}
        if (headline, logs) != self._headline:
            self._headline = headline, logs
            self.tell(events.VitalsChanged())

    def _pool_usage(self) -> PoolUsage | None:
        return self._launches.pools.usage() if self._launches.pools else None

    # Calls from the router.

    def _report_traffic(self, host: str | None = None) -> None:
        for attempt, activity in self.routes.take_activity(host).items():
            self.tell(events.TrafficSeen(attempt, *activity))

    def busy(self, attempt: str) -> None:
        self.tell(events.UseChanged(attempt, True))

    def idle(self, attempt: str) -> None:
        self.tell(events.UseChanged(attempt, False))

    def wanted(self, host: str) -> None:
        self.tell(events.DemandChanged(host, True, stranger=self.routes.wanted_by_stranger(host)))

    def authorized(self, host: str) -> None:
        self.tell(events.DemandChanged(host, True, authorized=True))

    def unwanted(self, host: str) -> None:
        self.tell(events.DemandChanged(host, False))

    # Effects.

    def _carry_out(self, effect: effects.Effect) -> None:
        match effect:
            case effects.Send():
                self._send(effect.frame)
            case effects.Begin():
                self._begin(effect)
            case effects.WriteEntry(entry):
                _trace(entry)
                _best_effort(effect, lambda: self._journal.record(entry))
            case effects.DeleteEntry(attempt):
                _best_effort(effect, lambda: self._journal.forget(attempt))
            case effects.WriteMembership(membership):
                _best_effort(effect, lambda: self._journal.remember(membership))
            case effects.SetFrozen(launch, frozen):
                _best_effort(effect, lambda: self._set_frozen(launch, frozen))
            case effects.SetOutbound():
                self.executor.outbound.change(effect.launch, effect.change)
            case effects.SetCpuLayout(layout):
                self.executor.set_layout(layout)
                _best_effort(effect, lambda: self._journal.record_layout(layout))
            case effects.OpenRoute(host, attempt, address, exclusive, guard, booting):
                self.routes.open(host, attempt, address, exclusive, guard, self.metrics.take_tier(attempt), booting)
            case effects.HoldRoute():
                self.routes.hold(effect.host, effect.attempt, effect.suspending)
            case effects.CloseRoute():
                self.routes.close(effect.host, effect.attempt)
            case effects.SetRemoteRoutes():
                self.routes.set_remote(effect.host, effect.endpoints)
                self.port_forwards.note_remote(effect.host, effect.endpoints)
            case effects.SetListings():
                self._names.update(effect.listings, whole=effect.whole)
            case effects.PublishPorts():
                self.port_forwards.publish(effect.ports)
            case effects.SetSites():
                self.sites.apply(effect.changes)
            case effects.ForbidHosts():
                self.executor.forbid(effect.hosts)
            case effects.Upload():
                self.executor.storage.uploads.add(effect.snapshots)
            case effects.CopyVolume(order):
                self.executor.storage.copier.obey(order)
            case effects.RetainCopies(ordered):
                self.executor.storage.retain_copies(ordered)
            case effects.Monitor():
                self.executor.monitors.start_probing(effect.launch, effect.address, effect.ready)
            case effects.RenewRoutes():
                self.routes.renew(effect.until)
            case effects.NotifyWaiters(news):
                if isinstance(news, WakeRefused):
                    self.routes.refuse(news.host, news.status, news.reason, news.message)
                elif isinstance(news, Guarded):
                    self.routes.guard(news.host, news.guard)
                else:
                    self.routes.explain(news.host, news.reason, news.message)
            case effects.Cancel():
                self.executor.cancel(effect.attempt)
            case effects.Watch():
                self.executor.monitors.watch(effect.launch)
            case effects.Discard():
                self.executor.storage.discard(effect.artifacts)
            case effects.Retain():
                self.executor.storage.retain(effect.wanted)
            case effects.HangUp():
                self.uplink.hang_up()
            case effects.GiveUp():
                raise BerthError(effect.message)
            case _:
                assert_never(effect)

    def _send(self, frame: NodeFrame) -> None:
        if isinstance(frame.message, Heartbeat):
            vitals = self.metrics.take_vitals(self.disks.latest, self._pool_usage())
            vitals = replace(vitals, log_bytes=self.executor.storage.logs.used)
            frame = replace(frame, message=replace(frame.message, vitals=vitals))
        self.uplink.send(frame)

    def _begin(self, effect: effects.Begin) -> None:
        if isinstance(effect.action, effects.Start):
            self.metrics.starting(effect.action.launch)
        elif isinstance(effect.action, effects.Destroy):
            self.metrics.take_tier(effect.attempt)
        elif isinstance(effect.action, effects.Checkpoint | effects.TakeSave):
            self._report_traffic(effect.action.launch.workload.host)
        if isinstance(effect.action, effects.Start) and not self._journal.holds(effect.attempt):
            ending = Ending(Reason.HOST_ERROR, "Its node cannot write its journal. Is the disk full?")
            self.tell(events.ActionFailed(effect.attempt, ending))
        else:
            self.executor.begin(effect.attempt, effect.action)

    def _set_frozen(self, launch: Launch, frozen: bool) -> None:
        self.executor.set_frozen(launch, frozen)
        if not frozen:
            self.routes.thawed(launch.workload.host, launch.attempt)


def _best_effort(effect: effects.Effect, work: Callable[[], None]) -> None:
    """These may fail without harm: recovery copes with an entry that is behind, and a dead task exits anyway."""
    try:
        work()
    except (OSError, HostError) as error:
        log.warning("%s failed: %s", type(effect).__name__, error)


def _trace(entry: Entry) -> None:
    if log.isEnabledFor(logging.DEBUG):
        key, reason = entry.launch.workload if entry.launch else None, entry.ending.reason if entry.ending else None
        fields = about(key, attempt=entry.attempt, phase=entry.phase, reason=reason)
        log.debug("Attempt %s is %s here.", entry.attempt, entry.phase, extra=fields)
