"""The agent's core: the link, the lease and the node's tasks. One event in, a list of effects out."""

from enum import Enum, auto
from typing import NamedTuple, assert_never

from msgspec.structs import replace

from berth.agent.machine import endings, ordering, restarts
from berth.agent.machine.entries import Entry, Membership
from berth.agent.machine.events import (
    ActionCancelled,
    ActionFailed,
    ActionSucceeded,
    Arrange,
    Booted,
    DemandChanged,
    Discard,
    DiscardEnded,
    Dismissed,
    DriftMended,
    Effect,
    Exited,
    Forbid,
    Forget,
    FrameArrived,
    GiveUp,
    HangUp,
    Input,
    LeaveAsked,
    LinkClosed,
    LinkOpened,
    LivenessFailed,
    PublishPorts,
    ReadinessChanged,
    ReleasesSeen,
    Remember,
    RenewRoutes,
    Retain,
    Sampled,
    Send,
    SetRemoteRoutes,
    StartProgressed,
    TellWaiters,
    TimePassed,
    TrafficSeen,
    TroublesSeen,
    Upload,
    UseChanged,
)
from berth.agent.machine.task import Moment, Task
from berth.core.lifecycle import Cause
from berth.core.timers import Timers
from berth.model.api.streams import Sample
from berth.model.attempts import Phase
from berth.model.link import messages
from berth.model.link.messages import (
    SNAPSHOT,
    Arrival,
    FromNode,
    Leftover,
    NodeFrame,
    NodeInfo,
    Numbering,
    Order,
    Report,
    Want,
)
from berth.model.timeouts import stretched

LEASE_SHARE = 0.9
"""A node acts on this much of its lease, so that it has frozen its actors before the server replaces them."""
HEARTBEATS_PER_LEASE = 5
WELCOME_TIMEOUT_S = stretched(30.0)
DISCARD_RETRY_S = 5.0
LAST_COPIES_TIMEOUT_S = stretched(120.0)
"""How long a leaving node waits for its snapshots to reach the server."""
REPORT_PAUSE_PER_TASK_S = 0.0001
"""A node with many tasks gathers its reports, since each costs the server a plan of the whole workload."""


SAMPLES_PAUSE_S = 0.25
"""Samples are gathered for this long, except a worker's first, for which its peers wait."""


class Chore(Enum):
    HEARTBEAT = auto()
    FENCE = auto()
    HANG_UP = auto()
    DISCARD = auto()
    REPORT = auto()
    SAMPLES = auto()
    ABANDON_COPIES = auto()


class WakeOf(NamedTuple):
    host: str


class Session:
    """One connection, and what the server has been told on it."""

    def __init__(self) -> None:
        self.numbering = Numbering()
        self.welcomed = False
        self.reported: dict[str, Report] = {}
        self.unreported: dict[str, Task] = {}
        self.quiet_until = 0.0
        self.told_idle: set[str] = set()
        self.uncopied: set[str] = set()
        self.samples: dict[str, Sample] = {}


class Machine:
    def __init__(self, info: NodeInfo, membership: Membership) -> None:
        self.info = info
        self.membership = membership
        self.tasks: dict[str, Task] = {}
        self._moment = Moment(
            must_wait=lambda task: ordering.must_wait(task, self.tasks.values(), self._moment.leaving)
        )
        self._timers: Timers[Chore | WakeOf | str] = Timers()
        self._session: Session | None = None
        self._lease_s = 0.0

        self._stirred: dict[str, Task] = {}
        self._used: dict[str, Task] = {}
        """Actors used since the server last heard of their use."""
        self._waiting: dict[str, Task] = {}
        self._following: dict[str, None] = {}
        """The hosts that have routes to other nodes. Those outlive a link, as services must."""
        self._wanted: dict[str, bool] = {}
        """The hosts that requests wait for, and whether one of those has passed its guard."""
        self._to_wake: dict[str, None] = {}
        self._undiscarded: list[Leftover] = []
        self._troubles: list[messages.Trouble] = []

    @property
    def joined(self) -> bool:
        return self._session is not None and self._session.welcomed

    @property
    def has_left(self) -> bool:
        """Leaving is over: every task is stranded, or has ended and, if the server is in reach, is on record."""
        if not self._moment.leaving:
            return False
        if self._session and self._session.uncopied - {each.subject for each in self._troubles if each.hopeless}:
            return False
        return all(
            task.stranded or task.on_standby or (task.phase is Phase.ENDED and self._session is None)
            for task in self.tasks.values()
        )

    def next_alarm(self) -> float | None:
        return self._timers.earliest()

    def step(self, event: Input, now: float) -> list[Effect]:
        moment = self._moment
        moment.now = now
        if not isinstance(event, UseChanged):
            self._handle(event)
        elif self._note_use(event):
            return []
        self._drive_tasks()
        effects, moment.effects = moment.effects, []
        return effects

    def _note_use(self, event: UseChanged) -> bool:
        """True if nothing else need be done, as for nearly every request."""
        if (task := self.tasks.get(event.attempt)) is None:
            return True
        task.busy, task.last_used, task.awaited_until = event.busy, self._moment.now, 0
        news = False
        if task.actor:
            self._used[event.attempt] = task
            news = not (event.busy or self._session is None or event.attempt in self._session.told_idle)
        if task.entry.phase is Phase.RUNNING and not (task.frozen or news):
            return True
        self._stirred[event.attempt] = task
        return False

    def _handle(self, event: Input) -> None:
        match event:
            case FrameArrived():
                self._receive(event.frame)
            case ActionSucceeded() | ActionFailed() | ActionCancelled():
                self._stir(self.tasks[event.attempt]).action_ended(event)
            case Exited() | StartProgressed() | TrafficSeen() | ReadinessChanged() | LivenessFailed():
                if task := self.tasks.get(event.attempt):
                    self._observe(self._stir(task), event)
            case DemandChanged():
                self._change_demand(event)
            case TimePassed():
                for alarm in self._timers.expire(self._moment.now):
                    self._sound(alarm)
            case DiscardEnded():
                self._discard_ended(event)
            case TroublesSeen():
                self._troubles = event.troubles[: messages.MAX_TROUBLES]
            case ReleasesSeen():
                self._note_releases(event)
            case Sampled():
                self._note_sample(event.sample)
            case DriftMended():
                self._tell(messages.Drifted(event.attempt, event.message))
            case Booted():
                self._following = dict.fromkeys(event.following)
                for found in event.survivors:
                    self._adopt(found.entry, recorded=True).survived(found)
            case LinkOpened():
                self._say_hello()
            case LinkClosed():
                self._lose_link()
            case LeaveAsked():
                self._leave()
            case Dismissed():
                self._hang_up()
                self._leave()
                for task in self.tasks.values():
                    task.ordered(Order(task.id, Want.STOP))

    @staticmethod
    def _observe(task: Task, event: Exited | StartProgressed | TrafficSeen | ReadinessChanged | LivenessFailed) -> None:
        match event:
            case TrafficSeen():
                task.traffic_seen(event)
            case StartProgressed():
                task.progressed(event.progress)
            case Exited():
                task.exited(event)
            case ReadinessChanged():
                task.readiness_changed(event.ready)
            case LivenessFailed():
                task.end(Cause.STOP_ASKED, endings.unhealthy(task.launch, event))

    def _note_releases(self, event: ReleasesSeen) -> None:
        """A change between hello and welcome could not be told. It will be seen again."""
        if event.releases != self.info.releases and (self.joined or self._session is None):
            self.info = replace(self.info, releases=event.releases)
            self._tell(messages.Equipped(event.releases))

    def _leave(self) -> None:
        self._moment.leaving = True
        self._tell(messages.Leaving())
        self._timers.set(Chore.ABANDON_COPIES, self._moment.now + LAST_COPIES_TIMEOUT_S)
        for task in self.tasks.values():
            self._stir(task).node_leaves()

    def _sound(self, alarm: Chore | WakeOf | str) -> None:
        match alarm:
            case Chore.HEARTBEAT:
                self._timers.set(alarm, self._moment.now + self._lease_s / HEARTBEATS_PER_LEASE)
                self._tell_usage()
                self._tell(messages.Heartbeat(self._moment.now, self._troubles))
            case Chore.FENCE:
                self._set_fenced(True)
            case Chore.HANG_UP:
                self._hang_up()
            case Chore.DISCARD:
                self._emit(Discard(self._undiscarded))
                self._undiscarded = []
            case Chore.REPORT:
                pass  # Every step ends by sending what is due.
            case Chore.SAMPLES:
                self._tell_samples()
            case Chore.ABANDON_COPIES:
                self._timers.set(alarm, self._moment.now + LAST_COPIES_TIMEOUT_S)
                if self._session:
                    self._session.uncopied.clear()
            case WakeOf():
                self._to_wake[alarm.host] = None
            case str():
                task = self._stir(self.tasks[alarm])
                if task.restart_at is not None and task.restart_at <= self._moment.now:
                    self._restart(task)
            case _:
                assert_never(alarm)

    def _restart(self, task: Task) -> None:
        others = [each.launch for each in self.tasks.values() if each.entry.launch and each.phase is not Phase.ENDED]
        if task.on_standby and not restarts.has_room(task.launch, others, self.info.capacity):
            task.crowded_until = self._moment.now + restarts.LOOK_FOR_ROOM_S
        else:
            self._adopt(restarts.next_run(task.entry, task.ran_s))

    # The link.

    def _say_hello(self) -> None:
        session = self._session = Session()
        session.reported = {task.id: task.report() for task in self.tasks.values()}
        known, reports = self.membership, list(session.reported.values())
        hello = messages.Hello(
            self.info, known.cluster, known.era, known.revision, self._moment.now, reports, list(self._following)
        )
        self._emit(Send(NodeFrame(session.numbering.stamp(), hello)))
        self._timers.set(Chore.HANG_UP, self._moment.now + WELCOME_TIMEOUT_S)

    def _hang_up(self) -> None:
        if self._session:
            self._lose_link()
            self._emit(HangUp())

    def _lose_link(self) -> None:
        if self.joined:
            self._moment.alone_since = self._moment.now
            self._stirred |= {each: task for each, task in self.tasks.items() if task.on_standby}
        self._session = None

    def _tell(self, message: FromNode) -> None:
        if (session := self._session) and session.welcomed:
            self._emit(Send(NodeFrame(session.numbering.stamp(), message)))

    def _receive(self, frame: messages.ServerFrame) -> None:
        if self._session is None:
            return
        match self._session.numbering.admit(frame.seq), frame.message:
            case Arrival.REPEAT, _:
                pass
            case Arrival.GAP, _:
                self._hang_up()
            case _, messages.Welcome() as welcome:
                self._welcomed(self._session, welcome)
            case _, messages.Orders() as orders:
                self._obey(self._session, orders)
            case _, messages.Renewed() as renewed:
                self._renew(renewed.stamp)
            case _, messages.Rejected() as rejected:
                self._emit(GiveUp(rejected.message))
            case _, (messages.WakeDelayed() | messages.WakeRefused() | messages.Guarded()) as news:
                self._emit(TellWaiters(news))

    def _welcomed(self, session: Session, welcome: messages.Welcome) -> None:
        everything = welcome.everything
        outdated = everything.revision < self.membership.revision and not welcome.overrules
        if self.membership.cluster not in (None, welcome.cluster) or outdated:
            self._emit(GiveUp("The server's orders are another cluster's, or older than this node's last."))
            return
        session.welcomed, self._lease_s, self._moment.alone_since = True, welcome.lease_s, None
        self.membership = Membership(welcome.cluster)
        self._sweep({*everything.standby, *everything.coming, *(order.attempt for order in everything.orders)})
        self._obey(session, everything)
        self._renew(welcome.stamp)
        self._timers.set(Chore.HEARTBEAT, self._moment.now + self._lease_s / HEARTBEATS_PER_LEASE)
        self._stirred |= self.tasks
        self._to_wake |= dict.fromkeys(sorted(self._wanted))
        if self._moment.leaving:
            self._tell(messages.Leaving())

    def _sweep(self, desired: set[str]) -> None:
        for attempt in [attempt for attempt in self.tasks if attempt not in desired]:
            self._forget(attempt)

    def _obey(self, session: Session, orders: messages.Orders) -> None:
        self.membership = Membership(self.membership.cluster, orders.era, orders.revision)
        self._emit(Remember(self.membership))
        if orders.cluster_hosts is not None:
            self._emit(Forbid(orders.cluster_hosts))
        if orders.layout is not None:
            self._emit(Arrange(orders.layout))
            self._tell(messages.Arranged(orders.layout))
        for order in orders.orders:
            task = self.tasks.get(order.attempt) or self._adopt(Entry(attempt=order.attempt, launch=order.launch))
            self._stir(task).ordered(order)
            if order.awake_s:
                self._used[task.id] = task
        for attempt in orders.settled:
            self._forget(attempt)
        for task in filter(None, map(self.tasks.get, orders.standby)):
            if task.phase is Phase.ENDED:
                self._stir(task).stand_by()
            else:
                self._forget(task.id)
        if any(order.awake_s for order in orders.orders):
            self._tell_usage()
        if orders.discard:
            self._emit(Discard(orders.discard))
        if orders.retain is not None:
            self._emit(Retain(orders.retain))
        if orders.upload:
            self._emit(Upload(orders.upload))
        session.uncopied.update(orders.upload)
        session.uncopied.difference_update(orders.copied, (each.id for each in orders.discard if each.sort == SNAPSHOT))
        if orders.tcp_ports is not None:
            self._emit(PublishPorts(orders.tcp_ports))
        for host, endpoints in orders.endpoints.items():
            self._following.pop(host, None)
            if endpoints:
                self._following[host] = None
            self._emit(SetRemoteRoutes(host, endpoints))

    def _renew(self, stamp: float) -> None:
        until = stamp + self._lease_s * LEASE_SHARE
        self._timers.set(Chore.HANG_UP, self._moment.now + self._lease_s)
        self._timers.set(Chore.FENCE, until)
        self._set_fenced(until <= self._moment.now)
        # Orders that came with the lease must close their routes before it opens any.
        self._drive_tasks()
        self._emit(RenewRoutes(until))

    def _set_fenced(self, fenced: bool) -> None:
        if fenced != self._moment.fenced:
            self._moment.fenced = fenced
            self._stirred |= self.tasks

    # Tasks.

    def _adopt(self, entry: Entry, *, recorded: bool = False) -> Task:
        task = self.tasks[entry.attempt] = Task(entry, self._moment, recorded=recorded)
        if entry.launch is None:
            task.end(Cause.EXITED, endings.UNKNOWN_HERE)
        return self._stir(task)

    def _forget(self, attempt: str) -> None:
        """The server has no such attempt. If it has not ended here, it is removed, and reported once more."""
        if (task := self.tasks.get(attempt)) is None:
            return
        if task.phase is not Phase.ENDED:
            self._stir(task).ordered(Order(attempt, Want.STOP))
            return
        for table in (self.tasks, self._stirred, self._used, self._waiting):
            table.pop(attempt, None)
        if self._session:
            self._session.reported.pop(attempt, None)
            self._session.unreported.pop(attempt, None)
        self._stirred |= self._waiting
        self._timers.set(attempt, None)
        self._emit(Forget(attempt))

    def _stir(self, task: Task) -> Task:
        self._stirred[task.id] = task
        return task

    def _drive_tasks(self) -> None:
        stirred, self._stirred = self._stirred, {}
        for task in stirred.values():
            self._drive(task)
        # Those that wait their turn come last, and again for as long as one of them gets it.
        while stirred and (turns := [task for task in self._waiting.values() if not self._moment.must_wait(task)]):
            for task in turns:
                self._drive(stirred.setdefault(task.id, task))
        if (session := self._session) is None or not session.welcomed:
            return
        session.unreported |= stirred
        if self._moment.now >= session.quiet_until or any(task.host for task in stirred.values()):
            self._tell_reports(session)
        self._timers.set(Chore.REPORT, session.quiet_until if session.unreported else None)
        newly_idle = {each: task for each, task in stirred.items() if task.evictable and each not in session.told_idle}
        self._used |= newly_idle
        if newly_idle or self._to_wake:
            # A wake may evict, so the server first hears who has been used and who is busy.
            self._tell_usage()
        for host in self._to_wake:
            self._tell(messages.Wake(host, self._wanted.get(host, False)))
            self._timers.set(WakeOf(host), self._moment.now + messages.WAKE_REPEAT_S)
        self._to_wake = {}

    def _drive(self, task: Task) -> None:
        self._timers.set(task.id, task.drive())
        self._waiting.pop(task.id, None)
        if task.waiting:
            self._waiting[task.id] = task

    def _tell_reports(self, session: Session) -> None:
        news, tasks, session.unreported = [], session.unreported, {}
        for task in tasks.values():
            before, report = session.reported.get(task.id), task.report()
            if report == before:
                continue
            session.reported[task.id] = report
            news.append(report)
            if before is None or (before.phase, before.ticket) != (report.phase, report.ticket):
                session.told_idle.discard(task.id)
                if task.host in self._wanted and report.phase in (Phase.CHECKPOINTING, Phase.STOPPING):
                    self._to_wake[task.host] = None
        if news:
            self._tell_samples()  # A worker's last counters are of no use after the report of its end.
            self._tell(messages.Reports(news))
            session.quiet_until = self._moment.now + len(self.tasks) * REPORT_PAUSE_PER_TASK_S

    def _tell_usage(self) -> None:
        if (session := self._session) is None or not session.welcomed:
            return
        used, self._used = sorted(self._used.values(), key=lambda task: task.last_used), {}
        idle = [task.id for task in used if task.evictable]
        busy = [task.id for task in used if not task.evictable and task.id in session.told_idle]
        session.told_idle.difference_update(busy)
        session.told_idle.update(idle)
        if idle or busy:
            self._tell(messages.Usage(busy, idle))

    def _note_sample(self, sample: Sample) -> None:
        if self._session is None or (task := self.tasks.get(sample.attempt)) is None:
            return
        # Any request counts as a subscriber, for a program that does not count its own.
        if task.busy and not sample.figures.subscribers:
            sample = replace(sample, figures=replace(sample.figures, subscribers=1))
        self._session.samples[task.id] = sample
        if sample.cpu_millis is None:
            self._tell_samples()
        elif self._timers.get(Chore.SAMPLES) is None:
            self._timers.set(Chore.SAMPLES, self._moment.now + SAMPLES_PAUSE_S)

    def _tell_samples(self) -> None:
        if (session := self._session) and session.samples:
            self._tell(messages.Samples(list(session.samples.values())))
            session.samples = {}

    def _change_demand(self, event: DemandChanged) -> None:
        host = event.host
        if event.wanted:
            self._wanted[host] = event.vouched
            self._to_wake[host] = None
        else:
            self._wanted.pop(host, None)
            self._to_wake.pop(host, None)
            self._timers.set(WakeOf(host), None)

    def _discard_ended(self, event: DiscardEnded) -> None:
        if event.gone:
            self._tell(messages.Discarded(event.gone))
        if event.failed:
            self._undiscarded = sorted({*self._undiscarded, *event.failed})
            self._timers.set(Chore.DISCARD, self._timers.get(Chore.DISCARD) or self._moment.now + DISCARD_RETRY_S)

    def _emit(self, effect: Effect) -> None:
        self._moment.effects.append(effect)
