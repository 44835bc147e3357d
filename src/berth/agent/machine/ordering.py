"""The order of starts and stops among one node's tasks, for the times when the server is not there to keep it.

Launches of different generations can name each other, so a wait here could be circular. The task bounds it.
"""

from collections.abc import Iterable

from berth.agent.machine.task import Task
from berth.model.attempts import Phase


def must_wait(task: Task, tasks: Iterable[Task], leaving: bool) -> bool:
    if task.entry.launch is None or task.entry.ending:
        return False
    others = (other for other in tasks if other is not task and other.entry.launch)
    if leaving:
        return task.phase is Phase.RUNNING and any(_stops_before(other, task) for other in others)
    return task.launch.service is not None and any(_goes_before(other, task) for other in others)


def _stops_before(other: Task, task: Task) -> bool:
    return task.launch.workload in other.launch.after and other.phase is not Phase.ENDED


def _goes_before(other: Task, task: Task) -> bool:
    service, key = task.launch.service, other.launch.workload
    if key == task.launch.workload:
        # The server gave this one up while the node was away, and it may still hold the service's files or ports.
        return bool(service and service.pinned) and other.phase is Phase.STOPPING and task.entry.restarts == 0
    if task.entry.restarts and key in task.launch.after:
        return other.phase in (Phase.STARTING, Phase.STOPPING) or other.restart_at is not None
    return False
