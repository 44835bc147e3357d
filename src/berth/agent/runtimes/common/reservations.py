"""What a task has reserved of its node, and so what is never taken from it."""

from contextlib import suppress
from pathlib import Path

from berth.model.attempts import Launch
from berth.model.quantities import CPU, MEMORY, amount
from berth.model.spec.tasks import Task

OVERHEAD_BYTES = 64 << 20
"""Added to a sandbox's memory for the sentry, the gofer and the runsc commands beside them."""
CONTAINER_OVERHEAD_BYTES = 32 << 20
"""And for each container of a pod, which has a gofer and an exit recorder of its own."""
OVERSHOOT_BYTES = 128 << 20
"""What a command can take between passing a limit and being killed."""

_MAX_OOM_SCORE = 1000


def memory_request(task: Task) -> int:
    return amount(MEMORY, task.resources.get(MEMORY, "0"))


def guaranteed_bytes(task: Task) -> int:
    """A task that asks for no memory is promised none, not even for gVisor."""
    if not ((request := memory_request(task)) and task.runtime_can.isolated):
        return request
    return request + OVERHEAD_BYTES + (1 + len(task.companions) if task.others else 0) * CONTAINER_OVERHEAD_BYTES


def may_overrun(task: Task) -> bool:
    return not task.memory_limit or amount(MEMORY, task.memory_limit) > memory_request(task)


def cpu_millis(launch: Launch) -> int:
    if launch.pinning:
        return 1000 * len(launch.pinning.whole.exclusive) + launch.pinning.whole.shared_millis
    return amount(CPU, launch.task.resources.get(CPU, "0"))


def headroom_bytes(offered_bytes: int) -> int:
    """The last of a node's memory, which is no task's to overrun into: it buys the time to make one give way."""
    return max(min(OVERSHOOT_BYTES, offered_bytes // 4), offered_bytes // 50)


def oom_score(task: Task, offered_bytes: int | None) -> int:
    """Linux adds so many thousandths of all memory to a process's own, and kills the one with the greatest sum.

    With this score, that is the one furthest beyond its task's request, and never one of Berth's daemons.
    """
    if not (offered_bytes and may_overrun(task)):
        return 0
    return max(1, _MAX_OOM_SCORE - _MAX_OOM_SCORE * memory_request(task) // offered_bytes)


def set_oom_score(pid: int, score: int) -> None:
    """Of a process that has yet to start others, which inherit it."""
    if score:
        with suppress(OSError):  # The agent's own is higher, and may not be lowered.
            Path(f"/proc/{pid}/oom_score_adj").write_text(str(score))
