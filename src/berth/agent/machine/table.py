"""The node's tasks: which of them must be driven, and the order of their starts and stops.

The server usually keeps that order. The node keeps it when it restarts replicas itself, and when it shuts down.
Launches of different generations can depend on each other, so a wait here could be circular: `Turn` bounds it.
A wait for a disk or a host folder has no bound here, and is never circular: only a task that has begun holds one.
"""

from berth.agent.machine.context import Context
from berth.agent.machine.effects import DeleteEntry
from berth.agent.machine.entries import Entry
from berth.agent.machine.events import DemandChanged
from berth.agent.machine.task import endings, restarts
from berth.agent.machine.task.task import Task
from berth.core.lifecycle import Cause
from berth.model.attempts import Phase
from berth.model.quantities import Amounts

_ANY = ""
"""The lock of an attempt that is known by its id alone."""


class TaskTable:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.tasks: dict[str, Task] = {}
        self._dirty: dict[str, Task] = {}
        self._waiting: dict[str, Task] = {}
        """Those that wait for another task to start or stop."""
        self._stopping: dict[str, Task] = {}
        """Actors, by host."""
        self._by_lock: dict[str, dict[str, Task]] = {}
        self.has_had_volumes = False

    def add(self, entry: Entry, *, journaled: bool = False) -> Task:
        task = Task(entry, self._context, self._is_blocked, self._is_locked_out, journaled=journaled)
        self.tasks[entry.attempt] = task
        for lock in _locks(entry):
            self._by_lock.setdefault(lock, {})[task.id] = task
        self.has_had_volumes |= bool(entry.launch and entry.launch.volumes)
        if entry.launch is None:
            task.end(Cause.EXITED, endings.UNKNOWN_HERE)
        return self.mark_dirty(task)

    def remove(self, attempt: str) -> None:
        for lock in _locks(self.tasks[attempt].entry):
            del self._by_lock[lock][attempt]
            if not self._by_lock[lock]:
                del self._by_lock[lock]
        for table in (self.tasks, self._dirty, self._waiting):
            table.pop(attempt, None)
        self._dirty |= self._waiting
        self._context.timers.set(attempt, None)
        self._context.emit(DeleteEntry(attempt))

    def mark_dirty(self, task: Task) -> Task:
        self._dirty[task.id] = task
        return task

    def mark_all_dirty(self) -> None:
        self._dirty |= self.tasks

    def demand_changed(self, event: DemandChanged) -> None:
        if event.wanted and (task := self._stopping.get(event.host)):
            self.mark_dirty(task).wanted_again()

    def timer_fired(self, attempt: str, capacity: Amounts) -> None:
        task = self.mark_dirty(self.tasks[attempt])
        if task.restart_at is None or task.restart_at > self._context.now:
            return
        others = [each.launch for each in self.tasks.values() if each.entry.launch and each.phase is not Phase.ENDED]
        if task.restart.on_standby and not restarts.has_room(task.launch, others, capacity):
            task.restart.wait_for_room()
        else:
            self.add(task.restart.next_run(task.entry))

    def drive(self) -> dict[str, Task]:
        """Drive the dirty tasks, and then those whose turn has come. Returns them all."""
        driven, self._dirty = self._dirty, {}
        for task in driven.values():
            self._drive(task)
        while driven and (unblocked := [task for task in self._waiting.values() if self._may_go(task)]):
            for task in unblocked:
                self._drive(driven.setdefault(task.id, task))
        while turns := self._context.save_slots.take_turns():
            for attempt in turns:
                self._drive(driven.setdefault(attempt, self.tasks[attempt]))
        return driven

    def _drive(self, task: Task) -> None:
        self._context.timers.set(task.id, task.drive())
        if task.suspendable and (host := task.route.host):
            if task.phase is Phase.STOPPING:
                self._stopping[host] = task
            elif self._stopping.get(host) is task:
                del self._stopping[host]
        self._waiting.pop(task.id, None)
        if task.turn.waiting:
            self._waiting[task.id] = task

    def locking(self, lock: str) -> list[Task]:
        """The tasks that write to a disk or a host folder when they run, or may, for all that is known."""
        return [*self._by_lock.get(lock, {}).values(), *self._by_lock.get(_ANY, {}).values()]

    def _may_go(self, task: Task) -> bool:
        return not (self._is_blocked(task) or self._is_locked_out(task))

    def _is_locked_out(self, task: Task) -> bool:
        if task.phase is not Phase.STARTING or not self._by_lock:
            return False
        return any(other.has_begun and other is not task for lock in task.launch.locks for other in self.locking(lock))

    def _is_blocked(self, task: Task) -> bool:
        if task.entry.launch is None or task.entry.ending:
            return False
        others = (other for other in self.tasks.values() if other is not task and other.entry.launch)
        if self._context.leaving:
            return task.phase is Phase.RUNNING and any(_stops_before(other, task) for other in others)
        return task.launch.restarts_on_node and any(_goes_before(other, task) for other in others)


def _locks(entry: Entry) -> list[str]:
    return entry.launch.locks if entry.launch else [_ANY]


def _stops_before(other: Task, task: Task) -> bool:
    return task.launch.workload in other.launch.after and other.phase is not Phase.ENDED


def _goes_before(other: Task, task: Task) -> bool:
    key = other.launch.workload
    if key == task.launch.workload:
        # The server gave this one up while the node was away, and it may still hold the service's files or ports.
        return task.launch.fixed_to_node and other.phase is Phase.STOPPING and task.entry.restarts == 0
    if task.entry.restarts and key in task.launch.after:
        return other.phase in (Phase.STARTING, Phase.STOPPING) or other.restart_at is not None
    return False
