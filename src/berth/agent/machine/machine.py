"""Routes each event to the part that it concerns, and applies the server's orders.

An event only records facts and marks tasks dirty. Every step then drives the dirty tasks, and reports what changed.
"""

from typing import assert_never

from msgspec.structs import replace

from berth.agent.machine import effects, events
from berth.agent.machine.context import Context, RepeatWake, Timer, TimerKey
from berth.agent.machine.entries import Entry, Membership
from berth.agent.machine.link import Link, LinkState
from berth.agent.machine.reporter import Reporter, WakeRequests
from berth.agent.machine.table import TaskTable
from berth.agent.machine.volumes import Volumes
from berth.model.attempts import Phase, attempt_of
from berth.model.link import messages
from berth.model.link.messages import SNAPSHOT, Arrival, Artifact, NodeInfo, Order, Want
from berth.model.timeouts import stretched

DISCARD_RETRY_S = 5.0
LAST_UPLOADS_TIMEOUT_S = stretched(120.0)
"""How long a leaving node waits for its snapshots, and its volumes' copies, to reach the server."""


class Machine:
    def __init__(self, info: NodeInfo, membership: Membership) -> None:
        self.info = info
        self.membership = membership
        self._context = context = Context()
        self._table = TaskTable(context)
        self.tasks = self._table.tasks
        self._link = Link(context)
        self._volumes = Volumes(context, self._link, self._table)
        self._wakes = WakeRequests(context, self._link)
        self._reporter = Reporter(context, self._link, self._wakes, self.tasks)
        self._remote_hosts: dict[str, None] = {}
        """The hosts that have routes to other nodes. Those outlive a link, as services must."""
        self._pending_uploads: set[str] = set()
        self._failed_discards: list[Artifact] = []
        self._problems: list[messages.NodeProblem] = []
        self.awaited_bytes = 0
        self.log_limits: dict[str, int] = {}
        """Both as the server last said in `Renewed`."""

    @property
    def joined(self) -> bool:
        return self._link.state is LinkState.JOINED

    @property
    def leaving(self) -> bool:
        return self._context.leaving

    @property
    def has_left(self) -> bool:
        """Leaving is over: each task has ended, which the server knows if it is in reach, or could not be saved."""
        if not self._context.leaving:
            return False
        if self._pending_uploads - {each.subject for each in self._problems if each.hopeless}:
            return False
        offline = self._link.state is LinkState.DOWN
        if self._volumes.awaits_copies and not offline:
            return False
        return all(
            task.left_unsaved or task.restart.on_standby or (task.phase is Phase.ENDED and offline)
            for task in self.tasks.values()
        )

    def next_alarm(self) -> float | None:
        return self._context.timers.earliest()

    def step(self, event: events.Event, now: float) -> list[effects.Effect]:
        context = self._context
        context.now = now
        if not isinstance(event, events.UseChanged):
            self._handle(event)
        elif not self._note_use(event):
            return []
        self._drive_and_report()
        emitted, context.effects = context.effects, []
        return emitted

    def _note_use(self, event: events.UseChanged) -> bool:
        """False if there is nothing more to do, as for nearly every request."""
        if (task := self.tasks.get(event.attempt)) is None:
            return False
        task.activity.used(event.busy)
        newly_idle = task.suspendable and self._reporter.note_use(task)
        concerns_save = task.saves.note_use()
        if concerns_save and task.saves.next_in_line:
            self._reporter.send_usage()  # Another is next in line now, and should be saved.
        needs_alarm = newly_idle or (task.activity.work.watched and not event.busy)
        if task.entry.phase is Phase.RUNNING and not (task.execution.frozen or needs_alarm or concerns_save):
            return False
        self._table.mark_dirty(task)
        return True

    def _drive_and_report(self) -> None:
        driven = self._table.drive()
        self._volumes.drive()
        if self.joined:
            self._reporter.send_changes(driven)
            self._wakes.send_due()

    def _handle(self, event: events.Event) -> None:
        match event:
            case events.FrameArrived():
                self._receive(event.frame)
            case _ if isinstance(event, events.TaskEvent):
                if task := self.tasks.get(event.attempt):
                    self._table.mark_dirty(task).handle(event)
            case events.DemandChanged():
                self._wakes.demand_changed(event)
                self._table.demand_changed(event)
            case events.TimePassed():
                for key in self._context.timers.expire(self._context.now):
                    self._timer_fired(key)
            case events.DiscardEnded():
                self._discard_ended(event)
            case events.VolumeCopied():
                self._volumes.copied(event.report)
            case events.ProblemsSeen():
                self._note_problems(event.problems)
            case events.VitalsChanged():
                self._send_heartbeat()
            case events.ReleasesSeen():
                self._note_releases(event)
            case events.Sampled():
                self._reporter.note_sample(event.sample)
            case events.CallFailed():
                self._link.send(messages.CallFailed(event.call))
            case events.DriftCorrected():
                self._link.send(messages.CpusDrifted(event.attempt, event.message))
            case events.Booted():
                self._remote_hosts = dict.fromkeys(event.remote_hosts)
                for found in event.recovered:
                    self._table.add(found.entry, journaled=True).recover(found)
            case events.LinkOpened():
                self._say_hello()
            case events.LinkClosed():
                self._link_closed()
            case events.LeaveAsked():
                self._leave()
            case events.NodeRemoved():
                self._hang_up()
                self._leave()
                for task in self.tasks.values():
                    task.ordered(Order(task.id, Want.STOP, at_once=task.has_data))

    def _timer_fired(self, key: TimerKey) -> None:
        match key:
            case Timer.HEARTBEAT:
                self._link.schedule_heartbeat()
                self._reporter.send_usage()
                self._send_heartbeat()
            case Timer.FENCE:
                self._set_fenced(True)
            case Timer.HANG_UP:
                self._hang_up()
            case Timer.RETRY_DISCARD:
                self._context.emit(effects.Discard(self._failed_discards))
                self._failed_discards = []
            case Timer.REPORT:
                pass  # Every step ends by sending what is due.
            case Timer.SAMPLES:
                self._reporter.send_samples()
            case Timer.ABANDON_UPLOADS:
                self._context.set_timer(key, LAST_UPLOADS_TIMEOUT_S)
                self._pending_uploads.clear()
                self._volumes.stop_awaiting()
            case RepeatWake():
                self._wakes.repeat(key.host)
            case str():
                self._table.timer_fired(key, self.info.capacity)
            case _:
                assert_never(key)

    def _note_problems(self, problems: list[messages.NodeProblem]) -> None:
        self._problems = problems[: messages.MAX_TROUBLES]
        for problem in problems:
            if problem.hopeless and (task := self.tasks.get(attempt_of(problem.subject))):
                self._table.mark_dirty(task).saves.found_damaged(problem.subject)

    def _note_releases(self, event: events.ReleasesSeen) -> None:
        """A change between hello and welcome could not be sent. It will be seen again."""
        if event.releases != self.info.releases and self._link.state is not LinkState.AWAITING_WELCOME:
            self.info = replace(self.info, releases=event.releases)
            self._link.send(messages.ReleasesChanged(event.releases))

    def _discard_ended(self, event: events.DiscardEnded) -> None:
        if event.gone:
            self._link.send(messages.Discarded(event.gone))
        if event.failed:
            self._failed_discards = sorted({*self._failed_discards, *event.failed})
            if self._context.timers.get(Timer.RETRY_DISCARD) is None:
                self._context.set_timer(Timer.RETRY_DISCARD, DISCARD_RETRY_S)

    def _leave(self) -> None:
        self._context.leaving = True
        self._link.send(messages.Leaving())
        self._context.set_timer(Timer.ABANDON_UPLOADS, LAST_UPLOADS_TIMEOUT_S)
        for task in self.tasks.values():
            self._table.mark_dirty(task).node_leaves()

    # The link.

    def _say_hello(self) -> None:
        known, reports, hosts = self.membership, self._reporter.reset(), list(self._remote_hosts)
        hello = messages.Hello(self.info, known.cluster, known.era, known.revision, self._context.now, reports, hosts)
        self._link.opened(hello)

    def _send_heartbeat(self) -> None:
        self._link.send(messages.Heartbeat(self._context.now, self._problems, revision=self.membership.revision))

    def _hang_up(self) -> None:
        if self._link.state is not LinkState.DOWN:
            self._link_closed()
            self._context.emit(effects.HangUp())

    def _link_closed(self) -> None:
        for task in self.tasks.values():
            if task.restart.on_standby and self.joined:
                self._table.mark_dirty(task)
        self._link.closed()
        self._pending_uploads.clear()

    def _receive(self, frame: messages.ServerFrame) -> None:
        if self._link.state is LinkState.DOWN:
            return
        match self._link.sequencer.admit(frame.seq), frame.message:
            case Arrival.REPEAT, _:
                pass
            case Arrival.GAP, _:
                self._hang_up()
            case _, messages.Welcome() as welcome:
                self._welcomed(welcome)
            case _, messages.Orders() as orders:
                self._apply(orders)
            case _, messages.Renewed() as renewed:
                self._link.note_time(renewed.server_time)
                self.awaited_bytes, self.log_limits = renewed.awaited_bytes, renewed.log_limits
                self._renew_lease(renewed.stamp)
            case _, messages.Rejected() as rejected:
                self._context.emit(effects.GiveUp(rejected.message))
            case _, (messages.WakeDelayed() | messages.WakeRefused() | messages.Guarded()) as news:
                self._context.emit(effects.NotifyWaiters(news))

    def _welcomed(self, welcome: messages.Welcome) -> None:
        everything = welcome.everything
        outdated = everything.revision < self.membership.revision and not welcome.overrules
        if self.membership.cluster not in (None, welcome.cluster) or outdated:
            message = "The server's orders are another cluster's, or older than this node's last."
            self._context.emit(effects.GiveUp(message))
            return
        self._link.welcomed(welcome.lease_s)
        self._link.note_time(welcome.server_time)
        self.membership = Membership(welcome.cluster)
        self._sweep({*everything.standby, *everything.coming, *(order.attempt for order in everything.orders)})
        self._volumes.welcomed(everything)
        self._context.emit(effects.SetListings(everything.listings, whole=True))
        self._apply(replace(everything, listings={}))
        self._renew_lease(welcome.stamp)
        self._link.schedule_heartbeat()
        self._table.mark_all_dirty()
        self._wakes.repeat_all()
        if self._context.leaving:
            self._link.send(messages.Leaving())

    def _renew_lease(self, stamp: float) -> None:
        until = self._link.renew_lease(stamp)
        self._set_fenced(until <= self._context.now)
        # Orders that came with the lease must close their routes before it opens any.
        self._drive_and_report()
        self._context.emit(effects.RenewRoutes(until))

    def _set_fenced(self, fenced: bool) -> None:
        if fenced != self._context.fenced:
            self._context.fenced = fenced
            self._table.mark_all_dirty()

    # The server's orders.

    def _apply(self, orders: messages.Orders) -> None:
        emit = self._context.emit
        self.membership = Membership(self.membership.cluster, orders.era, orders.revision)
        emit(effects.WriteMembership(self.membership))
        if orders.cluster_hosts is not None:
            emit(effects.ForbidHosts(orders.cluster_hosts))
        if orders.listings:
            emit(effects.SetListings(orders.listings))
        if orders.layout is not None:
            emit(effects.SetCpuLayout(orders.layout))
            self._link.send(messages.LayoutApplied(orders.layout))
        self._apply_to_tasks(orders)
        if files := self._volumes.take(orders):
            emit(effects.Discard(files))
        if orders.retain is not None:
            emit(effects.Retain(orders.retain))
            self._narrow_ended(orders.retain)
        if orders.standby or (orders.retain is not None and any(t.restart.on_standby for t in self.tasks.values())):
            self._drive_and_report()  # The journal comes first, since a Quota is then shown to be in force.
            self._send_heartbeat()
        if orders.upload:
            emit(effects.Upload(orders.upload))
        self._pending_uploads.update(orders.upload)
        self._pending_uploads -= {*orders.copied, *(each.id for each in orders.discard if each.sort == SNAPSHOT)}
        if orders.tcp_ports is not None:
            emit(effects.PublishPorts(orders.tcp_ports))
        for host, endpoints in orders.endpoints.items():
            self._remote_hosts.pop(host, None)
            if endpoints:
                self._remote_hosts[host] = None
            emit(effects.SetRemoteRoutes(host, endpoints))
        if orders.sites is not None:
            emit(effects.SetSites(orders.sites))
            if orders.sites.version:
                self._link.send(messages.SitesApplied(orders.sites.version))

    def _apply_to_tasks(self, orders: messages.Orders) -> None:
        for order in orders.orders:
            task = self.tasks.get(order.attempt) or self._table.add(Entry(attempt=order.attempt, launch=order.launch))
            self._table.mark_dirty(task).ordered(order)
            if order.awake_s:
                self._reporter.note_use(task)
        for attempt in orders.settled:
            self._forget(attempt)
        for task in filter(None, map(self.tasks.get, orders.standby)):
            if task.phase is Phase.ENDED:
                self._table.mark_dirty(task).stand_by()
            else:
                self._forget(task.id)
        if any(order.awake_s for order in orders.orders):
            self._reporter.send_usage()

    def _narrow_ended(self, marks: frozenset[str]) -> None:
        """The server orders no change to a replica that has ended, and yet the node may run that again."""
        for task in self.tasks.values():
            if task.phase is Phase.ENDED and task.entry.launch and task.launch.restarts_on_node:
                self._table.mark_dirty(task).narrow_outbound(marks)

    def _sweep(self, desired: set[str]) -> None:
        for attempt in [attempt for attempt in self.tasks if attempt not in desired]:
            self._forget(attempt)

    def _forget(self, attempt: str) -> None:
        """The server has no such attempt. If it has not ended here, it is stopped, and reported once more."""
        if (task := self.tasks.get(attempt)) is None:
            return
        if task.phase is Phase.ENDED:
            self._table.remove(attempt)
            self._reporter.forget(attempt)
        else:
            self._table.mark_dirty(task).ordered(Order(attempt, Want.STOP))
