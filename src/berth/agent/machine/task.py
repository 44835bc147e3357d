"""One attempt on its node.

Events only record facts. `drive` then compares the facts with what is wanted and issues whatever is missing, so
it is safe to call at any time, and a restarted agent recovers by the path that it always takes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec.structs import replace

from berth.agent.machine import endings, restarts
from berth.agent.machine.entries import Entry
from berth.agent.machine.events import (
    Action,
    ActionCancelled,
    ActionFailed,
    ActionSucceeded,
    AwaitReady,
    Begin,
    Cancel,
    Checkpoint,
    CheckReady,
    CloseRoute,
    Destroy,
    Effect,
    Exited,
    HoldRoute,
    Monitor,
    OpenRoute,
    Record,
    RetireRoute,
    SetFrozen,
    Start,
    Stop,
    Survivor,
    TrafficSeen,
    Watch,
)
from berth.agent.machine.health import Health
from berth.core.lifecycle import TRANSITIONS, Cause
from berth.model.api.status import Reason
from berth.model.attempts import ActorLaunch, Address, Ending, Guard, Launch, Phase, Progress, Silence, Snapshot
from berth.model.backoff import back_off_s
from berth.model.link.messages import CHECKPOINT_TIMEOUT_S, CLEAN_UP_TIMEOUT_S, Order, Report, Want
from berth.model.quantities import seconds, show_seconds
from berth.model.timeouts import stretched

EVICTION_DRAIN_S = 1.0
"""An actor whose requests take longer than this to finish is not idle, and declines to be evicted."""
DRAIN_S = 5.0
"""How long a suspend or a stop waits for requests in flight."""
WORKER_DRAIN_S = 1.0
"""The same for a stream's worker. Its subscribers never finish, and the stages before wait for it to be told."""
MIN_IDLE_CHECK_S = 0.05
FIRST_REQUEST_S = 1.0
MAX_TURN_WAIT_S = 60.0
CHECKPOINT_RETRY_S = 5.0
PROBE_MARGIN_S = 5.0
"""A probe has a timeout of its own, which comes first."""


class Gate(Enum):
    CLOSED = auto()
    HELD = auto()
    OPEN = auto()


@dataclass
class Moment:
    """The circumstances of one step, and the effects that it gathers."""

    now: float = 0
    fenced: bool = True
    """The lease has run out, so this node's actors may have successors."""
    leaving: bool = False
    alone_since: float | None = None
    """When the node lost the server, if it had it and has not got it back."""
    must_wait: Callable[["Task"], bool] = lambda _: False
    """Whether another task of this node has to start, or stop, first."""
    effects: list[Effect] = field(default_factory=list)


class Task:
    def __init__(self, entry: Entry, moment: Moment, *, recorded: bool) -> None:
        self.entry = entry
        self._recorded = entry if recorded else None
        self._moment = moment
        self._since = moment.now
        self.ran_s = 0.0
        """How long it had been in its phase when it began to stop."""
        self.on_standby = False
        """The server knows of its end, and will send a successor."""
        self.crowded_until = 0.0
        """It has found no room to restart in, and looks again then."""

        self._order = Order(entry.attempt, Want.RUN)
        self._ticket = 0
        """The last checkpoint order that has been dealt with."""
        self._checkpoint_error: str | None = None

        self._action: Action | None = None
        self._deadline: float | None = None
        """Of the action. None once it has been cancelled."""
        self._progress: Progress | None = None
        self._failures = 0
        self._retry_at = 0.0

        self._address: Address | None = None
        self._exit: Exited | None = None
        self._signalled = self._monitored = False
        self._gate = Gate.CLOSED
        self._turn_at = 0.0
        self.waiting = False
        """For another task, so that its turn must be looked at again whenever any task moves."""
        self.frozen = False

        self.busy = False
        self.last_used = moment.now
        self.awaited_until = 0.0
        self._awake_until = 0.0
        serves = self.actor and self.host and not self.launch.task.passive
        self._health = Health(self.launch) if serves else None

    @property
    def id(self) -> str:
        return self.entry.attempt

    @property
    def phase(self) -> Phase:
        return self.entry.phase

    @property
    def launch(self) -> Launch:
        assert self.entry.launch, "an attempt that is known by its name alone never runs"
        return self.entry.launch

    @property
    def actor(self) -> ActorLaunch | None:
        return self.entry.launch.actor if self.entry.launch else None

    @property
    def host(self) -> str | None:
        launch = self.entry.launch
        return launch.workload.host if launch and launch.routed else None

    @property
    def evictable(self) -> bool:
        resting = self._moment.now < max(self.awaited_until, self._retry_at, self._awake_until)
        return self.phase is Phase.RUNNING and self.actor is not None and not self.busy and not resting

    @property
    def stranded(self) -> bool:
        """The node is leaving, but this actor's memory could not be saved. It is left alive for the next agent."""
        return self._moment.leaving and self.phase is Phase.RUNNING and self._failures > 0

    @property
    def _silence(self) -> Silence:
        return self._health.silence if self._health else Silence.NONE

    @property
    def unwanted(self) -> bool:
        return self._order.want is Want.STOP

    @property
    def restart_at(self) -> float | None:
        """When the node will restart this replica itself, unless it first hears that the server knows of the end."""
        if self.unwanted or self._moment.leaving or not restarts.is_due(self.entry):
            return None
        since = self._moment.alone_since if self.on_standby else self._since
        return None if since is None else max(since + restarts.pause_s(self.entry, self.ran_s), self.crowded_until)

    def report(self) -> Report:
        return Report(
            attempt=self.id,
            phase=self.phase,
            started=self.entry.started,
            frozen=self.frozen,
            ticket=self._ticket,
            checkpoint_error=self._checkpoint_error,
            snapshot=self.entry.snapshot,
            ending=self.entry.ending,
            unready=self.entry.unready,
            restarts=self.entry.restarts,
            last_run=self.entry.last_run,
            progress=self._progress,
            answered=bool(self._health and self._health.answered),
            silence=self.entry.silence,
        )

    # Facts.

    def survived(self, found: Survivor) -> None:
        if self.phase is Phase.ENDED or self.entry.launch is None:
            return
        self.entry = replace(self.entry, setbacks=0)
        if found.address:
            self._launched(found.address)
        if self._health and self.entry.silence:
            self._health.adopted(self.entry.silence, self._moment.now)
        if found.snapshot and self.entry.ending is None:
            # The last agent finished the checkpoint, and no request has got past the gate since it began.
            self.entry = replace(self.entry, phase=Phase.CHECKPOINTING, started=True)
            self._checkpointed(found.snapshot)
        elif found.address is None:
            self.end(Cause.EXITED, endings.interrupted(self.entry))
        elif self.phase is Phase.CHECKPOINTING:
            self._advance(Cause.CHECKPOINT_FAILED)

    def ordered(self, order: Order) -> None:
        self._order, self._awake_until = order, self._moment.now + order.awake_s if order.awake_s else 0
        if order.withheld != self.entry.withheld:
            self.entry = replace(self.entry, withheld=order.withheld)

    def stand_by(self) -> None:
        self.on_standby, self._order = True, Order(self.id, Want.RUN)

    def exited(self, event: Exited) -> None:
        self._exit = event

    def progressed(self, progress: Progress | None) -> None:
        """A start's time counts from its last progress."""
        if isinstance(self._action, Start) and self._deadline is not None:
            self._progress, self._deadline = progress, self._deadline_for(self._action)

    def traffic_seen(self, traffic: TrafficSeen) -> None:
        if self._health:
            self._health.traffic_seen(traffic, self._moment.now)

    def readiness_changed(self, ready: bool) -> None:
        if self.phase is Phase.RUNNING:
            self.entry = replace(self.entry, unready=not ready)

    def node_leaves(self) -> None:
        """Whatever has failed before, a checkpoint is worth one more try."""
        self._failures, self._retry_at = 0, 0

    def action_ended(self, event: ActionSucceeded | ActionFailed | ActionCancelled) -> None:
        action, self._action = self._action, None
        progress, self._progress = self._progress, None
        match action, event:
            case Start(), ActionSucceeded(result=Address() as address):
                self._launched(address)
            case AwaitReady(), ActionSucceeded() if self.phase is Phase.STARTING:
                self._became_ready()
            case Start() | AwaitReady(), ActionFailed():
                self.end(Cause.EXITED, event.ending)
            case Start(), ActionCancelled() if progress:
                self.end(Cause.EXPIRED, endings.stalled(self.launch, progress))
            case Start() | AwaitReady(), ActionCancelled():
                self.end(Cause.EXPIRED, endings.start_timed_out(self.launch, self._address, event))
            case CheckReady(), ActionSucceeded(result=True) if self._health:
                self._health.found_well()
            case CheckReady(), ActionSucceeded(result=False) if self._health:
                self._health.probe_failed(self._moment.now, busy=self.busy)
            case Checkpoint(), ActionSucceeded(result=Snapshot() as snapshot):
                self._checkpointed(snapshot)
            case Checkpoint(), ActionFailed():
                self._checkpoint_failed(event.ending.message)
            case Checkpoint(), ActionCancelled():
                self._checkpoint_failed(f"It took longer than {show_seconds(CHECKPOINT_TIMEOUT_S)}.")
            case Destroy(), ActionSucceeded():
                self._advance(Cause.CLEANED_UP)
            case Destroy(), _:
                self._failures += 1
                self._retry_at = self._moment.now + back_off_s(self._failures + 1)

    def end(self, cause: Cause, ending: Ending) -> None:
        """Begin to stop. The first cause stands."""
        if self.entry.ending is None:
            self.ran_s = self._moment.now - self._since if self.phase is Phase.RUNNING else 0
            self._advance(cause, ending)
            self._retry_at = 0
            if self._action:
                self._cancel()

    def _launched(self, address: Address) -> None:
        self._address = address
        self._emit(Watch(self.launch))

    def _became_ready(self) -> None:
        self._advance(Cause.BECAME_READY)
        self.entry, self.last_used = replace(self.entry, started=True, unready=False), self._moment.now
        if self.actor and self.actor.awaited:
            self.awaited_until = self._moment.now + FIRST_REQUEST_S
        if self._health and self.launch.restores_memory:
            self._health.restored(self._moment.now)

    def _checkpointed(self, snapshot: Snapshot) -> None:
        if self.phase is Phase.CHECKPOINTING:
            self.entry = replace(self.entry, snapshot=snapshot, silence=self._silence)
            self.end(Cause.CHECKPOINTED, Ending(Reason.SUSPENDED, "Suspended."))

    def _checkpoint_failed(self, error: str | None) -> None:
        if self.phase is not Phase.CHECKPOINTING or self._exit:
            return
        self._advance(Cause.CHECKPOINT_FAILED)
        self._ticket, self._checkpoint_error = self._order.ticket, error
        if error:
            self._failures += 1
            self._retry_at = self._moment.now + CHECKPOINT_RETRY_S + back_off_s(self._failures, cap_s=300)

    def _advance(self, cause: Cause, ending: Ending | None = None) -> None:
        phase = TRANSITIONS[self.phase][cause]
        self.entry = replace(self.entry, phase=phase, ending=self.entry.ending or ending)
        self._since = self._moment.now

    # Decisions.

    def drive(self) -> float | None:
        """Do what the facts call for, and say when to look again."""
        self.waiting = False
        self._follow_events()
        action = None if self._action else self._next_action()
        if self.entry != self._recorded:
            self._recorded = self.entry
            self._emit(Record(self.entry))
        self._set_frozen(self._should_freeze())
        self._set_gate(destroying=isinstance(action or self._action, Destroy))
        watched = self.phase is Phase.RUNNING and (self.launch.service or self.launch.worker)
        if watched and self._address and not self._monitored:
            self._monitored = True
            self._emit(Monitor(self.launch, self._address, ready=not self.entry.unready))
        if action:
            self._action, self._deadline = action, self._deadline_for(action)
            self._emit(Begin(self.id, action))
        return min((at for at in self._alarms() if at > self._moment.now), default=None)

    def _follow_events(self) -> None:
        # A checkpoint may end the program on purpose, so an exit during one waits for its result.
        if self._exit and not isinstance(self._action, Checkpoint) and self.entry.ending is None:
            if self.phase is Phase.STARTING and not self._needs_probe():
                self._became_ready()
            self.end(Cause.EXITED, endings.exited(self.entry, self._exit))
        if self.unwanted:
            self.end(Cause.STOP_ASKED, Ending(Reason.STOPPED, "Stopped."))
        elif self._moment.leaving and not (self.actor and self.entry.started) and not self._must_wait():
            self.end(Cause.STOP_ASKED, Ending(Reason.NODE_LEFT, "Stopped: its node was shut down."))
        if self._action and self._deadline is not None and self._deadline <= self._moment.now:
            self._cancel()
        if isinstance(self._action, CheckReady) and (self._moment.fenced or self._must_checkpoint()):
            self._cancel()
        told = self._silence if self._silence >= Silence.UNRESPONSIVE else Silence.NONE
        if self.phase is Phase.RUNNING and told is not self.entry.silence:
            self.entry = replace(self.entry, silence=told)

    def _next_action(self) -> Action | None:
        if self.phase is Phase.STARTING:
            if self._address is None:
                return None if self._must_wait() else Start(self.launch)
            if self._needs_probe():
                return AwaitReady(self.launch, self._address)
            self._became_ready()
        if self.phase is Phase.RUNNING and self._must_checkpoint():
            self._advance(Cause.CHECKPOINT_ASKED)
        if self.phase is Phase.RUNNING and self._health and self._address and self._may_probe(self._health):
            self._health.probe_began(self._moment.now)
            return CheckReady(self.launch, self._address)
        if self.phase is Phase.CHECKPOINTING:
            if not self.busy or (self._drained() and self._must_suspend()):
                return Checkpoint(self.launch)
            if self._drained():
                self._checkpoint_failed(None)
        if self.phase is Phase.STOPPING and self._retry_at <= self._moment.now:
            if not self._deserves_grace():
                return Destroy(self.entry.launch)
            if not self.busy or self._drained():
                self._signalled = True
                return Stop(self.launch)
        return None

    def _must_wait(self) -> bool:
        self._turn_at = self._turn_at or self._moment.now + MAX_TURN_WAIT_S
        self.waiting = self._moment.now < self._turn_at and self._moment.must_wait(self)
        if not self.waiting:
            self._turn_at = 0
        return self.waiting

    def _needs_probe(self) -> bool:
        """Memory that was ready when it was saved is ready when it is restored."""
        launch = self.launch
        return not launch.restores_memory and bool(launch.actor or launch.service or launch.worker or launch.task.ready)

    def _deserves_grace(self) -> bool:
        """An actor that is stopped has been saved or is not wanted, so it has nothing to tidy up for."""
        return self._address is not None and not (self._exit or self._signalled or self.actor or self.entry.snapshot)

    def _asked_to(self, want: Want) -> bool:
        return self._order.want is want and self._order.ticket > self._ticket

    def _may_probe(self, health: Health) -> bool:
        """One that has nothing against it is neither thawed for the check of its restore, nor kept from freezing."""
        now = self._moment.now
        return health.probe_is_due(now) and not self._should_freeze() and (health.needs_cpu(now) or not self.frozen)

    def _must_checkpoint(self) -> bool:
        return self._must_suspend() or self._asked_to(Want.EVICT) or self._drowsy()

    def _must_suspend(self) -> bool:
        if self._silence is Silence.HUNG and self._retry_at <= self._moment.now and not self._moment.fenced:
            return True
        return self._asked_to(Want.SUSPEND) or bool(self.actor and self._moment.leaving and self._failures == 0)

    def _drain_ends_at(self) -> float:
        if self.entry.launch and self.entry.launch.worker:
            return self._since + WORKER_DRAIN_S
        return self._since + (DRAIN_S if self.phase is Phase.STOPPING or self._must_suspend() else EVICTION_DRAIN_S)

    def _drained(self) -> bool:
        return self._moment.now >= self._drain_ends_at()

    def _idle_for(self, period_s: float | None) -> bool:
        return period_s is not None and not self.busy and self._moment.now >= self._idle_from + period_s

    @property
    def _idle_from(self) -> float:
        return max(self.last_used, self._awake_until)

    def _drowsy(self) -> bool:
        actor = self.actor
        return bool(actor and self.evictable and not self._moment.fenced and self._idle_for(actor.suspend_after_s))

    def _should_freeze(self) -> bool:
        if self.actor is None or self._exit or self.phase in (Phase.STARTING, Phase.ENDED):
            return False
        if self.phase is Phase.RUNNING:
            in_doubt = self._health and self._health.needs_cpu(self._moment.now)
            probing = in_doubt or isinstance(self._action, CheckReady)
            return self._moment.fenced or (self._idle_for(self.actor.freeze_after_s) and not probing)
        return self.frozen and self.phase is Phase.STOPPING

    def _set_frozen(self, frozen: bool) -> None:
        if frozen != self.frozen:
            self.frozen = frozen
            if self._health and not frozen:
                self._health.thawed(self._moment.now)
            if self.phase is not Phase.ENDED:
                self._emit(SetFrozen(self.launch, frozen))

    def _set_gate(self, *, destroying: bool) -> None:
        if self.host is None or self._address is None:
            return
        barred = self._moment.fenced if self.actor else self.entry.unready or self.entry.withheld
        if destroying or self._exit or self.phase is Phase.ENDED:
            gate = Gate.HELD if self.phase is Phase.CHECKPOINTING else Gate.CLOSED
        elif self.phase is Phase.RUNNING and not barred:
            gate = Gate.OPEN
        else:
            gate = Gate.CLOSED if self._gate is Gate.CLOSED else Gate.HELD
        if gate is not self._gate:
            self._gate = gate
            self._emit(self._route_change(self.host, self._address))

    def _route_change(self, host: str, address: Address) -> Effect:
        match self._gate:
            case Gate.OPEN if self.actor:
                booting = not (self.launch.restores_memory or self.launch.task.ready or self.launch.task.passive)
                return OpenRoute(host, self.id, address, True, self.actor.guard, booting)
            case Gate.OPEN:
                return OpenRoute(host, self.id, address, False, Guard())
            case Gate.HELD:
                return HoldRoute(host, self.id) if self.actor else RetireRoute(host, self.id)
            case Gate.CLOSED:
                return CloseRoute(host, self.id)

    def _deadline_for(self, action: Action) -> float:
        match action:
            case Start():
                self._since = self._moment.now
                return self._since + self.launch.start_timeout_s
            case AwaitReady():
                return self._since + self.launch.start_timeout_s
            case CheckReady():
                return self._moment.now + stretched(seconds(self.launch.actor_probe.timeout) + PROBE_MARGIN_S)
            case Checkpoint():
                return self._moment.now + CHECKPOINT_TIMEOUT_S
            case Stop():
                return self._moment.now + seconds(self.launch.task.stop_grace) + 1
            case Destroy():
                return self._moment.now + CLEAN_UP_TIMEOUT_S

    def _alarms(self) -> list[float]:
        if self._action:
            return [] if self._deadline is None else [self._deadline]
        alarms = [self._retry_at, self.awaited_until, self._awake_until, self._turn_at, self.restart_at or 0]
        if self.phase in (Phase.CHECKPOINTING, Phase.STOPPING):
            alarms.append(self._drain_ends_at())
        if self.phase is Phase.RUNNING and self.actor:
            # Set even while it is busy, so that the end of a request never has to touch a timer.
            idle_from = self._moment.now + MIN_IDLE_CHECK_S if self.busy else self._idle_from
            periods = (self.actor.freeze_after_s, self.actor.suspend_after_s)
            alarms += [idle_from + period for period in periods if period is not None]
        if self.phase is Phase.RUNNING and self._health:
            alarms.append(self._health.probe_at or 0)
        return alarms

    def _cancel(self) -> None:
        if self._deadline is not None:
            self._deadline = None
            self._emit(Cancel(self.id))

    def _emit(self, effect: Effect) -> None:
        self._moment.effects.append(effect)
