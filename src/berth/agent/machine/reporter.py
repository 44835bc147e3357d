"""Keeps the server up to date: tasks' reports, which actors are idle or wanted, and stream workers' samples.

It remembers what has been sent on the current connection, and sends only what has changed.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from berth.agent.machine.context import Context, RepeatWake, Timer
from berth.agent.machine.events import DemandChanged
from berth.agent.machine.link import Link, LinkState
from berth.agent.machine.task.task import Task
from berth.model.api.streams import Sample
from berth.model.attempts import Phase
from berth.model.link.messages import WAKE_REPEAT_S, Report, Reports, Samples, Usage, Wake

REPORT_PAUSE_PER_TASK_S = 0.0001
"""A node with many tasks batches its reports, since each costs the server a plan of the whole workload."""
SAMPLES_PAUSE_S = 0.25
"""Samples are batched for this long, except a worker's first, for which its peers wait."""


class WakeRequests:
    """Asks the server to wake the hosts that requests wait for, and repeats that for as long as they wait."""

    def __init__(self, context: Context, link: Link) -> None:
        self._context, self._link = context, link
        self._wanted: dict[str, Wake] = {}
        self.due: dict[str, None] = {}

    def demand_changed(self, event: DemandChanged) -> None:
        if event.wanted:
            self._wanted[event.host] = Wake(event.host, event.authorized, event.stranger)
            self.due[event.host] = None
        else:
            self._wanted.pop(event.host, None)
            self.due.pop(event.host, None)
            self._context.timers.set(RepeatWake(event.host), None)

    def repeat(self, host: str) -> None:
        if host in self._wanted:
            self.due[host] = None

    def repeat_all(self) -> None:
        self.due |= dict.fromkeys(sorted(self._wanted))

    def send_due(self) -> None:
        for host in self.due:
            self._link.send(self._wanted[host])
            self._context.set_timer(RepeatWake(host), WAKE_REPEAT_S)
        self.due = {}


class Reporter:
    def __init__(self, context: Context, link: Link, wakes: WakeRequests, tasks: Mapping[str, Task]) -> None:
        self._context, self._link, self._wakes, self._tasks = context, link, wakes, tasks
        self._used: dict[str, Task] = {}
        """Actors used since the server last heard of their use. Unlike the rest, this outlasts a connection."""
        self.reset()

    def reset(self) -> list[Report]:
        """Begin a new connection. Returns the reports for its hello."""
        self._reported = {task.id: task.report() for task in self._tasks.values()}
        self._unreported: dict[str, Task] = {}
        self._quiet_until = 0.0
        self._reported_idle: set[str] = set()
        self._samples: dict[str, Sample] = {}
        return list(self._reported.values())

    def forget(self, attempt: str) -> None:
        for table in (self._used, self._reported, self._unreported):
            table.pop(attempt, None)

    def note_use(self, task: Task) -> bool:
        """True if the actor has become idle, and the server does not know that."""
        self._used[task.id] = task
        return not (task.activity.busy or task.id in self._reported_idle or self._link.state is LinkState.DOWN)

    def note_sample(self, sample: Sample) -> None:
        if self._link.state is LinkState.DOWN or (task := self._tasks.get(sample.attempt)) is None:
            return
        # Any request counts as a subscriber, for a program that does not count its own.
        if task.activity.busy and not sample.figures.subscribers:
            sample = replace(sample, figures=replace(sample.figures, subscribers=1))
        self._samples[task.id] = sample
        if sample.cpu_millis is None:
            self.send_samples()
        elif self._context.timers.get(Timer.SAMPLES) is None:
            self._context.set_timer(Timer.SAMPLES, SAMPLES_PAUSE_S)

    def send_changes(self, driven: dict[str, Task]) -> None:
        """Reports of routed tasks go at once, since requests may be waiting on them."""
        self._unreported |= driven
        if self._context.now >= self._quiet_until or any(task.route.host for task in driven.values()):
            self._send_reports()
        self._context.timers.set(Timer.REPORT, self._quiet_until if self._unreported else None)
        newly_idle = {each: task for each, task in driven.items() if task.evictable and each not in self._reported_idle}
        self._used |= newly_idle
        if newly_idle or self._wakes.due:
            # A wake may evict, so the server first hears who has been used and who is busy.
            self.send_usage()

    def _send_reports(self) -> None:
        changed, tasks, self._unreported = [], self._unreported, {}
        for task in tasks.values():
            before, report = self._reported.get(task.id), task.report()
            if report == before:
                continue
            self._reported[task.id] = report
            changed.append(report)
            if before is None or (before.phase, before.ticket) != (report.phase, report.ticket):
                self._reported_idle.discard(task.id)
                if task.route.host and report.phase in (Phase.CHECKPOINTING, Phase.STOPPING):
                    self._wakes.repeat(task.route.host)
        if changed:
            self.send_samples()  # A worker's last counters are of no use after the report of its end.
            self._link.send(Reports(changed))
            self._quiet_until = self._context.now + len(self._tasks) * REPORT_PAUSE_PER_TASK_S

    def send_usage(self) -> None:
        if self._link.state is not LinkState.JOINED:
            return
        used, self._used = sorted(self._used.values(), key=lambda task: task.activity.last_used), {}
        idle = [task.id for task in used if task.evictable]
        busy = [task.id for task in used if not task.evictable and task.id in self._reported_idle]
        self._reported_idle.difference_update(busy)
        self._reported_idle.update(idle)
        if idle or busy:
            self._link.send(Usage(busy, idle))

    def send_samples(self) -> None:
        if self._samples:
            self._link.send(Samples(list(self._samples.values())))
            self._samples = {}
