"""One attempt on its node: its journal entry, its phase, and the choice of its next action.

Events only record facts. `drive` then compares the facts with what is wanted and issues whatever is missing, so
it is safe to call at any time, and a restarted agent recovers by the path that it always takes.
"""

from collections.abc import Callable

from msgspec.structs import replace

from berth.agent.machine import effects, events
from berth.agent.machine.context import Context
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
from berth.agent.machine.events import ActionCancelled, ActionFailed, ActionSucceeded
from berth.agent.machine.task import endings, work
from berth.agent.machine.task.activity import Activity
from berth.agent.machine.task.current_action import CurrentAction
from berth.agent.machine.task.facts import Execution, Orders, Turn
from berth.agent.machine.task.health import Health
from berth.agent.machine.task.restarts import LocalRestart
from berth.agent.machine.task.route import Route
from berth.agent.machine.task.saves import Saves, Stage
from berth.core.lifecycle import TRANSITIONS, Cause
from berth.model.api.status import Reason
from berth.model.attempts import DRAIN_S, Address, Ending, Launch, Phase, Silence, Snapshot
from berth.model.destinations import permitted
from berth.model.link.messages import CHECKPOINT_TIMEOUT_S, Order, Report, Want
from berth.model.quantities import show_seconds

EVICTION_DRAIN_S = 1.0
"""An actor whose requests take longer than this to finish is not idle, and declines to be evicted."""
RESTART_DRAIN_S = 15.0
"""Requests that come meanwhile wait for this, the stop and the next start, and must not run out of time."""
REMOVAL_PAUSE_S, MAX_REMOVAL_DELAY_S = 0.1, 0.75
"""Removing an evicted actor would slow the wake that has taken its worker, so it waits for that to end."""


class Task:
    def __init__(
        self,
        entry: Entry,
        context: Context,
        blocked: Callable[["Task"], bool],
        locked_out: Callable[["Task"], bool],
        *,
        journaled: bool,
    ) -> None:
        self.id, self.entry = entry.attempt, entry
        self._journaled = entry if journaled else None
        self._phase_since = context.now
        self._context, self._blocked, self._locked_out = context, blocked, locked_out

        actor = entry.launch.actor if entry.launch else None
        self.suspendable = actor is not None
        """It is suspended when idle, evicted or shut down, and frozen while its node is fenced."""
        self.execution = Execution()
        self.activity = Activity(context, actor, entry.work)
        self.saves = Saves(entry.attempt, entry.launch, context, self.activity)
        self.route = Route(context, entry.launch)
        self.restart = LocalRestart(context)
        self.turn = Turn()
        self._removal_waits_until = 0.0
        self._memory_wanted = False
        self._orders = Orders(Order(entry.attempt, Want.RUN))
        self._current = CurrentAction(entry.attempt, context)
        self._health = Health(self.launch) if actor and self.route.host and not self.launch.task.passive else None

    @property
    def phase(self) -> Phase:
        return self.entry.phase

    @property
    def launch(self) -> Launch:
        assert self.entry.launch, "an attempt that is known by its id alone never runs"
        return self.entry.launch

    @property
    def has_begun(self) -> bool:
        """Something of it may be on the host."""
        if self.phase is Phase.STARTING:
            return bool(self.execution.address or self._current.action)
        return self.phase is not Phase.ENDED

    @property
    def has_data(self) -> bool:
        """It writes to a volume or a host folder, which the cluster gives up when it deletes the node."""
        return bool(self.entry.launch and self.entry.launch.locks)

    @property
    def evictable(self) -> bool:
        return self.suspendable and self.phase is Phase.RUNNING and not self.activity.in_use and self._current.may_retry

    @property
    def left_unsaved(self) -> bool:
        """The node is leaving, but this actor's checkpoint failed. It is left alive for the next agent."""
        return self._context.leaving and self.phase is Phase.RUNNING and self._current.failures > 0

    @property
    def restart_at(self) -> float | None:
        return None if self._orders.latest.want is Want.STOP else self.restart.due_at(self.entry, self._phase_since)

    @property
    def _restarts(self) -> bool:
        """Never once it is saved: it must take no step beyond its suspend."""
        return self._orders.latest.gracefully and self.entry.snapshot is None and not self._context.fenced

    @property
    def _silence(self) -> Silence:
        return self._health.silence if self._health else Silence.NONE

    def report(self) -> Report:
        return Report(
            attempt=self.id,
            phase=self.phase,
            started=self.entry.started,
            frozen=self.execution.frozen or (self.saves.stage is Stage.WRITING and self.saves.was_frozen),
            ticket=self._orders.answered_ticket,
            checkpoint_error=self._orders.checkpoint_error,
            snapshot=self.entry.snapshot,
            ending=self.entry.ending,
            unready=self.entry.unready,
            restarts=self.entry.restarts,
            last_run=self.entry.last_run,
            progress=self._current.progress,
            answered=bool(self._health and self._health.answered),
            silence=self.entry.silence,
            save=self.saves.latest,
            clean=self.saves.clean,
            save_problem=self.saves.hindrance,
            outbound=self.execution.outbound,
            work=self.entry.work,
        )

    # Facts.

    def recover(self, found: events.Recovered) -> None:
        if self.phase is Phase.ENDED or self.entry.launch is None:
            return
        self.entry = replace(self.entry, consecutive_failures=0)
        if found.address:
            self._launched(found.address)
        if self._health and self.entry.silence:
            self._health.adopted(self.entry.silence, self._context.now)
        if found.snapshot and self.entry.ending is None:
            # The last agent finished the checkpoint, and the route has been held since that began.
            self.entry = replace(self.entry, phase=Phase.CHECKPOINTING, started=True)
            self._checkpointed(found.snapshot)
        elif found.address is None:
            self.end(Cause.EXITED, endings.interrupted(self.entry))
        elif self.phase is Phase.CHECKPOINTING:
            self._advance(Cause.CHECKPOINT_FAILED)

    def ordered(self, order: Order) -> None:
        self._orders.latest = order
        if order.want is Want.RUN:  # The server awaits no answer, perhaps because an earlier agent gave one.
            self._orders.answered_ticket = max(self._orders.answered_ticket, order.ticket)
        self.activity.keep_awake(order.awake_s)
        self.saves.ordered(order)
        if order.withheld != self.entry.withheld:
            self.entry = replace(self.entry, withheld=order.withheld)
        if order.outbound and order.outbound != self.entry.outbound:
            self.entry, self.execution.outbound = replace(self.entry, outbound=order.outbound), None

    def wanted_again(self) -> None:
        """A request waits for its successor, which cannot start until it is removed."""
        if self._removal_waits_until:
            self._current.retry_at = self._removal_waits_until = 0

    def stand_by(self) -> None:
        self.restart.on_standby, self._orders.latest = True, Order(self.id, Want.RUN)

    def narrow_outbound(self, marks: frozenset[str]) -> None:
        asked = self.entry.amend(self.launch).task.outbound
        if (rule := permitted(asked, self.launch.workload.namespace, marks)) != asked:
            self.entry = replace(self.entry, launch=self.launch.with_outbound(rule), outbound=None)

    def node_leaves(self) -> None:
        """Whatever has failed before, a checkpoint is worth one more try."""
        self._current.failures, self._current.retry_at = 0, 0

    def handle(self, event: events.TaskEvent) -> None:
        match event:
            case ActionSucceeded() | ActionFailed() | ActionCancelled():
                self._action_ended(event)
            case events.TrafficSeen():
                self.saves.traffic_seen(event)
                if self._health:
                    self._health.traffic_seen(event, self._context.now)
            case events.SaveWritten():
                self._current.save_written()
                self.saves.written(suspect=self._silence is not Silence.NONE)
            case events.StartProgressed():
                self._current.progressed(event.progress)
            case events.OutboundSet() if self.entry.outbound and self.entry.outbound.number == event.report.number:
                self.execution.outbound = event.report
            case events.Exited():
                self.execution.exit = event
            case events.MemoryWanted():
                self._memory_wanted = self._memory_wanted or self.evictable
            case events.ReadinessChanged() if self.phase is Phase.RUNNING:
                self.entry = replace(self.entry, unready=not event.ready)
            case events.LivenessFailed():
                self.end(Cause.STOP_ASKED, endings.unhealthy(self.launch, event))

    def _action_ended(self, event: events.ActionEnded) -> None:
        action, progress = self._current.action, self._current.progress
        self._current.clear()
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
                self.end(Cause.EXPIRED, endings.start_timed_out(self.launch, self.execution.address, event))
            case CheckReady(), ActionSucceeded(result=True) if self._health:
                self._health.found_healthy()
            case CheckReady(), ActionSucceeded(result=False) if self._health:
                self._health.probe_failed(self._context.now, busy=self.activity.busy)
            case CheckWork(), ActionSucceeded(result=str() as found):
                self._work_checked(found)
            case CheckWork(), _ if self._context.fenced and self.phase is Phase.RUNNING:
                self.activity.work.check_abandoned()
            case CheckWork(), _:
                self._work_checked(self.entry.work or work.UNKNOWN)
            case Checkpoint(), ActionSucceeded(result=Snapshot() as snapshot):
                self._checkpointed(snapshot)
            case Checkpoint(), ActionFailed():
                self._checkpoint_failed(event.ending.message)
            case Checkpoint(), ActionCancelled():
                self._checkpoint_failed(f"It took longer than {show_seconds(CHECKPOINT_TIMEOUT_S)}.")
            case TakeSave(), _:
                self.saves.ended(event)
            case Destroy(), ActionSucceeded():
                self._advance(Cause.CLEANED_UP)
            case Destroy(), _:
                self._current.back_off_destroy()

    def end(self, cause: Cause, ending: Ending) -> None:
        """Begin to stop. The first cause stands."""
        if self.entry.ending is None:
            self.restart.ran_s = self._context.now - self._phase_since if self.phase is Phase.RUNNING else 0
            self._advance(cause, ending)
            self._current.retry_at = 0
            self._current.cancel()

    def _launched(self, address: Address) -> None:
        self.execution.address = address
        self._context.emit(effects.Watch(self.launch))

    def _became_ready(self) -> None:
        self._advance(Cause.BECAME_READY)
        self.entry = replace(self.entry, started=True, unready=False)
        self.activity.became_ready()
        self.saves.became_ready()
        if self._health and self.launch.restores_memory:
            self._health.restored(self._context.now)

    def _work_checked(self, found: str) -> None:
        self.activity.work.check_ended(found)
        self.entry = replace(self.entry, work=found)

    def _checkpointed(self, snapshot: Snapshot) -> None:
        if self.phase is Phase.CHECKPOINTING:
            self.entry = replace(self.entry, snapshot=snapshot, silence=self._silence)
            self.end(Cause.CHECKPOINTED, endings.SUSPENDED_FOR_MEMORY if self._memory_wanted else endings.SUSPENDED)
            if self.saves.clean and self._orders.latest.only_worker_wanted:
                self._current.retry_at = self._context.now + REMOVAL_PAUSE_S
                self._removal_waits_until = self._context.now + MAX_REMOVAL_DELAY_S

    def _checkpoint_failed(self, error: str | None) -> None:
        """With no error, the task has declined an eviction because it is busy."""
        if self.phase is not Phase.CHECKPOINTING or self.execution.exit:
            return
        self._advance(Cause.CHECKPOINT_FAILED)
        self._memory_wanted = False
        self._orders.answered_ticket, self._orders.checkpoint_error = self._orders.latest.ticket, error
        if error:
            self._current.back_off_checkpoint()

    def _advance(self, cause: Cause, ending: Ending | None = None) -> None:
        self.entry = replace(self.entry, phase=TRANSITIONS[self.phase][cause], ending=self.entry.ending or ending)
        self._phase_since = self._context.now

    # Decisions.

    def drive(self) -> float | None:
        """Do what the facts call for, and say when to look again. The journal is written before the host is touched."""
        self.turn.waiting = False
        self._follow_facts()
        action = None if self._current.action else self._next_action()
        if self.entry != self._journaled:
            self._journaled = self.entry
            self._context.emit(effects.WriteEntry(self.entry))
        self._set_frozen(self._should_freeze())
        gone = self.execution.exit is not None or isinstance(action or self._current.action, Destroy)
        paused, suspending = self.saves.holds_route, isinstance(action or self._current.action, Checkpoint)
        self.route.update(self.entry, self.execution.address, gone=gone, paused=paused, suspending=suspending)
        self._start_monitoring()
        if not gone:
            self._set_outbound()
        if self.suspendable:
            self._context.save_slots.note_foreground(self.id, self._is_awaited(), self._context.now)
        if action:
            self._current.begin(action)
        return min((at for at in self._alarms() if at and at > self._context.now), default=None)

    def _follow_facts(self) -> None:
        # A checkpoint may end the program on purpose, so an exit during one waits for its result.
        if self.execution.exit and not isinstance(self._current.action, Checkpoint) and self.entry.ending is None:
            if self.phase is Phase.STARTING and not _must_prove_ready(self.launch):
                self._became_ready()
            self.end(Cause.EXITED, endings.exited(self.entry, self.execution.exit))
        if self._orders.latest.want is Want.STOP:
            self.end(Cause.STOP_ASKED, Ending(Reason.STOPPED, "Stopped."))
        elif self._context.leaving and not (self.suspendable and self.entry.started) and not self._must_wait():
            self.end(Cause.STOP_ASKED, Ending(Reason.NODE_LEFT, "Stopped: its node was shut down."))
        self._current.cancel_if_late()
        if isinstance(self._current.action, Stop) and self._orders.latest.at_once:
            self._current.cancel()
        if isinstance(self._current.action, CheckReady) and (self._context.fenced or self._must_checkpoint()):
            self._current.cancel()
        reported = self._silence if self._silence >= Silence.UNRESPONSIVE else Silence.NONE
        if self.phase is Phase.RUNNING and reported is not self.entry.silence:
            self.entry = replace(self.entry, silence=reported)

    def _next_action(self) -> Action | None:
        address, busy = self.execution.address, self.activity.busy
        if self.phase is Phase.STARTING:
            if address is None:
                self.turn.waiting = self._locked_out(self) or self._must_wait()
                return None if self.turn.waiting else Start(self.entry.amend(self.launch))
            if _must_prove_ready(self.launch):
                return AwaitReady(self.launch, address)
            self._became_ready()
        if self.phase is Phase.RUNNING and self._must_checkpoint():
            self._advance(Cause.CHECKPOINT_ASKED)
        if snapshot := self.saves.begin_if_due(allowed=self._may_save(), frozen=self.execution.frozen):
            return TakeSave(self.launch, snapshot)
        if self.phase is Phase.RUNNING and self._health and address and self._may_probe(self._health):
            self._health.probe_began(self._context.now)
            self._context.save_slots.leave(self.id)  # Or it would hold up the line while it cannot take its turn.
            return CheckReady(self.launch, address)
        if self.phase is Phase.RUNNING and self._may_check_work():
            return self._check_work()
        if self.phase is Phase.CHECKPOINTING and self.saves.clean and self.saves.latest and not busy:
            self._checkpointed(self.saves.latest.snapshot)
        if self.phase is Phase.CHECKPOINTING:
            if not busy or (self._drain_is_over() and self._must_suspend()):
                return self._checkpoint_unless_at_work()
            if self._drain_is_over():
                self._checkpoint_failed(None)
        if self._removal_waits_until and self._current.may_retry:
            self._put_off_removal()
        if self.phase is Phase.STOPPING and self._current.may_retry:
            if not self._deserves_grace():
                return Destroy(self.entry.launch)
            if not busy or self._drain_is_over():
                self.execution.signalled = True
                return Destroy(self.launch) if self.launch.task.passive else Stop(self.launch)
        return None

    def _may_check_work(self) -> bool:
        due_at = self.activity.work_check_at
        return (
            due_at is not None and due_at <= self._context.now and not (self._context.fenced or self.saves.holds_route)
        )

    def _check_work(self) -> CheckWork:
        self.activity.work.check_began()
        self._context.save_slots.leave(self.id)
        return CheckWork(self.launch)

    def _checkpoint_unless_at_work(self) -> Action | None:
        """Work declines an eviction. A suspend goes ahead, but the server must know whether to wake it again."""
        its_work = self.activity.work
        if (its_work.possible or self.activity.busy) and its_work.watched and its_work.checked_at < self._phase_since:
            return self._check_work()
        if its_work.found and not self._must_suspend():
            self._checkpoint_failed(None)
            return None
        return Checkpoint(self.launch)

    def _put_off_removal(self) -> None:
        quiet_from = self._context.save_slots.quiet_from or self._context.now + REMOVAL_PAUSE_S
        self._current.retry_at = min(quiet_from, self._removal_waits_until)
        if self._current.may_retry:
            self._removal_waits_until = 0

    def _is_awaited(self) -> bool:
        if self.phase is Phase.RUNNING:  # An order to give way waits for the save that is under way.
            return self._orders.asks(Want.EVICT) or self._orders.asks(Want.SUSPEND)
        return self.phase in (Phase.STARTING, Phase.CHECKPOINTING)

    def _must_wait(self) -> bool:
        return self.turn.must_wait(self._blocked(self), self._context.now)

    def _deserves_grace(self) -> bool:
        """An actor that is stopped has been saved or is not wanted, so it has nothing to tidy up for, as a rule."""
        running = self.execution.address and not (self.execution.exit or self.execution.signalled)
        if not running or self._orders.latest.at_once:
            return False
        return self._restarts or not (self.suspendable or self.entry.snapshot)

    def _may_save(self) -> bool:
        if not self.suspendable or self.phase is not Phase.RUNNING or self._context.fenced or self._context.leaving:
            return False
        return self.saves.holds_route or not (self._health and self._health.may_be_hung(busy=self.activity.busy))

    def _may_probe(self, health: Health) -> bool:
        """An actor that is not suspect is neither thawed for the check of its restore, nor kept from freezing."""
        now, frozen = self._context.now, self.execution.frozen
        due = health.probe_is_due(now) and not self.saves.holds_route
        return due and not self._should_freeze() and (health.needs_cpu(now) or not frozen)

    def _must_checkpoint(self) -> bool:
        if self._must_suspend() or self._orders.asks(Want.EVICT):
            return True
        is_due = self._memory_wanted or self.activity.idle_for(self.activity.suspend_after_s)
        return not self._context.fenced and is_due and self.evictable

    def _must_suspend(self) -> bool:
        """Unlike an eviction, a suspend goes ahead even if requests are still in flight after the drain."""
        if self._silence is Silence.HUNG and self._current.may_retry and not self._context.fenced:
            return True
        shutting_down = self.suspendable and self._context.leaving and self._current.failures == 0
        return shutting_down or self._orders.asks(Want.SUSPEND)

    def _drain_ends_at(self) -> float:
        forced = self.phase is Phase.STOPPING or self._must_suspend()
        drain_s = self.entry.launch.drain_s if self.entry.launch else DRAIN_S
        if self._restarts:
            return self._phase_since + RESTART_DRAIN_S
        return self._phase_since + (drain_s if forced else EVICTION_DRAIN_S)

    def _drain_is_over(self) -> bool:
        return self._context.now >= self._drain_ends_at()

    def _should_freeze(self) -> bool:
        if not self.suspendable or self.execution.exit or self.saves.stage is Stage.WRITING:
            return False
        if self.phase is Phase.RUNNING:
            if self.entry.outbound and not (self.execution.outbound or self._context.fenced):
                # Its relay cannot start while it is frozen. But it takes no step before it has been cut off.
                return self.execution.frozen and not self.entry.outbound.rule.allow
            suspect = self._health and self._health.needs_cpu(self._context.now)
            probing = suspect or isinstance(self._current.action, CheckReady)
            # One that could be evicted at any moment need not wait for `freezeAfter`.
            giving_way = self.saves.still and (self.saves.next_in_line or self._must_checkpoint())
            early = giving_way and not self.activity.in_use
            idle = early or self.activity.idle_for(self.activity.freeze_after_s)
            return self._context.fenced or (idle and not probing)
        if self.phase is Phase.CHECKPOINTING:
            return self.saves.still and not self.activity.busy
        return self.execution.frozen and self.phase is Phase.STOPPING and not self._restarts

    def _set_frozen(self, frozen: bool) -> None:
        if not frozen:
            self.saves.note_running()
        if frozen != self.execution.frozen:
            self.execution.frozen = frozen
            if self._health and not frozen:
                self._health.thawed(self._context.now)
            if self.phase is not Phase.ENDED:
                self._context.emit(effects.SetFrozen(self.launch, frozen))

    def _set_outbound(self) -> None:
        change = self.entry.outbound
        if change and change != self.execution.outbound_asked and self.entry.launch and self.phase is not Phase.ENDED:
            self.execution.outbound_asked = change
            self._context.emit(effects.SetOutbound(self.launch, change))

    def _start_monitoring(self) -> None:
        wanted = self.phase is Phase.RUNNING and self.launch.replicated
        if wanted and self.execution.address and not self.execution.monitored:
            self.execution.monitored = True
            self._context.emit(effects.Monitor(self.launch, self.execution.address, ready=not self.entry.unready))

    def _alarms(self) -> list[float | None]:
        if self._current.action:
            return [self._current.deadline]
        running = self.phase is Phase.RUNNING
        alarms = [self._current.retry_at, self.turn.deadline, self.restart_at, *self.activity.alarms(running=running)]
        if self.phase in (Phase.CHECKPOINTING, Phase.STOPPING):
            alarms.append(self._drain_ends_at())
        if running:
            alarms += [self.saves.alarm, self.activity.work_check_at]
        if running and self._health:
            alarms.append(self._health.probe_at)
        return alarms


def _must_prove_ready(launch: Launch) -> bool:
    """Memory that was ready when it was saved is ready when it is restored."""
    return not launch.restores_memory and bool(launch.long_running or launch.replicated or launch.task.ready)
