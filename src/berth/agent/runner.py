"""The shell around the agent's machine: it feeds in events, and hands each effect to the part that does it."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import assert_never

from msgspec.structs import replace

from berth.agent.host import Host
from berth.agent.journal import Journal
from berth.agent.link.calls import reply_to
from berth.agent.link.tunnels import Tunnels, call_guest
from berth.agent.link.uplink import Uplink
from berth.agent.machine import actions, effects, events
from berth.agent.machine.entries import Entry
from berth.agent.machine.machine import Machine
from berth.agent.monitoring.metrics import Gauges
from berth.agent.runtimes.base import HostError, Runtime, Site
from berth.agent.runtimes.common.cpu_assignment import Pinner
from berth.model.api.status import Reason
from berth.model.attempts import Ending
from berth.model.errors import BerthError
from berth.model.link.messages import Guarded, Heartbeat, NodeFrame, NodeInfo, WakeRefused
from berth.model.spec.tasks import RuntimeName
from berth.router.routing.table import RouteTable
from berth.system.clock import AlarmClock, uptime
from berth.system.logs import about

log = logging.getLogger(__name__)


class Runner:
    def __init__(
        self,
        site: Site,
        runtimes: dict[RuntimeName, Runtime],
        pinner: Pinner,
        journal: Journal,
        uplink: Callable[..., Uplink],
    ) -> None:
        self.uplink: Uplink = uplink(self.tell, lambda call: reply_to(call, self.host, self.tunnels))
        self.host: Host = Host(site, runtimes, pinner, self.uplink, self.tell)
        self.routes = RouteTable(self)
        self.routes.call_guest = partial(call_guest, self.host)
        self.routes.renew(0)
        self.gauges = Gauges(site, self.routes)
        self.leaving = False
        self.tunnels: Tunnels = Tunnels(self.routes, self.uplink.open_tunnel)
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
        membership = self._journal.membership()
        self.host.arrange(self._journal.layout())
        try:
            survivors = await self.host.survey(self._journal.entries())
        except HostError as error:
            raise BerthError(str(error)) from error
        self._machine = Machine(info, membership)
        remembered = self.host.doors.remote
        for host, endpoints in remembered.items():
            self.routes.set_remote(host, endpoints)
        self.tell(events.Booted(survivors, remote_hosts=list(remembered)))

    @property
    def linked(self) -> bool:
        return self._machine is not None and self._machine.joined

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
            self._take_stock(machine)

    def _take_stock(self, machine: Machine) -> None:
        self._alarm.set(machine.next_alarm())
        if machine.joined:
            self.joined.set()
        if machine.has_left:
            stranded = ", ".join(str(task.launch.workload) for task in machine.tasks.values() if task.left_unsaved)
            error_text = f"{stranded} could not be suspended, and stays alive until Berth starts again."
            self._finish(BerthError(error_text) if stranded else None)

    def _finish(self, error: Exception | None) -> None:
        self.halt()
        self._effects.clear()
        if self.finished.done():
            return
        if error:
            self.finished.set_exception(error)
        else:
            self.finished.set_result(None)

    def make_rounds(self) -> None:
        self.host.make_rounds()
        self._tell_traffic()

    # What the router tells.

    def _tell_traffic(self, host: str | None = None) -> None:
        for attempt, activity in self.routes.take_activity(host).items():
            self.tell(events.TrafficSeen(attempt, *activity))

    def busy(self, attempt: str) -> None:
        self.tell(events.UseChanged(attempt, True))

    def idle(self, attempt: str) -> None:
        self.tell(events.UseChanged(attempt, False))

    def wanted(self, host: str) -> None:
        self.tell(events.DemandChanged(host, True))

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
            case effects.WriteEntry() | effects.DeleteEntry() | effects.WriteMembership() | effects.SetFrozen():
                self._try(effect)
            case effects.SetCpuLayout():
                self.host.arrange(effect.layout)
                self._try(effect)
            case effects.OpenRoute(host, attempt, address, exclusive, guard, booting):
                self.routes.open(host, attempt, address, exclusive, guard, self.gauges.take_tier(attempt), booting)
            case effects.HoldRoute():
                self.routes.hold(effect.host, effect.attempt)
            case effects.CloseRoute():
                self.routes.close(effect.host, effect.attempt)
            case effects.SetRemoteRoutes():
                self.routes.set_remote(effect.host, effect.endpoints)
                self.host.doors.note_remote(effect.host, effect.endpoints)
            case effects.PublishPorts():
                self.host.doors.publish(effect.ports)
            case effects.ForbidHosts():
                self.host.forbid(effect.hosts)
            case effects.Upload():
                self.host.transfers.upload(effect.snapshots)
            case effects.Monitor():
                self.host.monitor(effect.launch, effect.address, effect.ready)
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
                self.host.cancel(effect.attempt)
            case effects.Watch():
                self.host.watch(effect.launch)
            case effects.Discard():
                self.host.discard(effect.leftovers)
            case effects.Retain():
                self.host.retain(effect.wanted)
            case effects.HangUp():
                self.uplink.hang_up()
            case effects.GiveUp():
                raise BerthError(effect.message)
            case _:
                assert_never(effect)

    def _send(self, frame: NodeFrame) -> None:
        if isinstance(frame.message, Heartbeat):
            frame = replace(frame, message=replace(frame.message, vitals=self.gauges.take_vitals()))
        self.uplink.send(frame)

    def _begin(self, effect: effects.Begin) -> None:
        if isinstance(effect.action, actions.Start):
            self.gauges.starting(effect.action.launch)
        elif isinstance(effect.action, actions.Destroy):
            self.gauges.take_tier(effect.attempt)
        elif isinstance(effect.action, actions.Checkpoint):
            self._tell_traffic(effect.action.launch.workload.host)
        if isinstance(effect.action, actions.Start) and not self._journal.holds(effect.attempt):
            ending = Ending(Reason.HOST_ERROR, "Its node cannot write its journal. Is the disk full?")
            self.tell(events.ActionFailed(effect.attempt, ending))
        else:
            self.host.begin(effect.attempt, effect.action)

    def _try(
        self,
        effect: effects.WriteEntry
        | effects.DeleteEntry
        | effects.WriteMembership
        | effects.SetCpuLayout
        | effects.SetFrozen,
    ) -> None:
        """These may fail without harm: recovery copes with an entry that is behind, and a dead task exits anyway."""
        try:
            match effect:
                case effects.WriteEntry():
                    _trace(effect.entry)
                    self._journal.record(effect.entry)
                case effects.DeleteEntry():
                    self._journal.forget(effect.attempt)
                case effects.WriteMembership():
                    self._journal.remember(effect.membership)
                case effects.SetCpuLayout():
                    self._journal.record_layout(effect.layout)
                case effects.SetFrozen():
                    self.host.set_frozen(effect.launch, effect.frozen)
                    if not effect.frozen:
                        self.routes.thawed(effect.launch.workload.host, effect.launch.attempt)
        except (OSError, HostError) as error:
            log.warning("%s failed: %s", type(effect).__name__, error)


def _trace(entry: Entry) -> None:
    if log.isEnabledFor(logging.DEBUG):
        key, reason = entry.launch.workload if entry.launch else None, entry.ending.reason if entry.ending else None
        fields = about(key, attempt=entry.attempt, phase=entry.phase, reason=reason)
        log.debug("Attempt %s is %s here.", entry.attempt, entry.phase, extra=fields)
